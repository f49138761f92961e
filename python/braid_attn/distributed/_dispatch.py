"""How a call reaches the engine: directly, or from a compiled graph as an op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from .._attention import joint_attention
from .._encoding import Tables, decode
from .._ops.registration import define_op
from .._range_mask import RangeMask
from .._stream import Stream
from . import _engine
from ._request import Request, assume, check_alone, confer, is_differentiated, read_lengths
from ._team import Group, Mesh


def attend_now(mesh: Mesh, make_request: Callable[[], Request], shard_lengths: Any) -> list[Tensor]:
    if shard_lengths is None:
        request, differentiates, consensus = confer(mesh, make_request)
    else:
        request = make_request()
        differentiates = check_alone(request, mesh)
        consensus = assume(request, mesh, read_lengths(shard_lengths, request.replicated, mesh.size))
    if mesh.size > 1:
        return _engine.run(request, mesh, consensus, differentiates)
    masks = [RangeMask._of(table) for table in request.ranges]
    mask = masks[0] if len(masks) == 1 else masks or None
    return list(joint_attention(request.streams, mask=mask, causal=request.causal, scale=request.scale))


def _run(
    q: list[Tensor],
    k: list[Tensor],
    v: list[Tensor],
    tables: Tables,
    kinds: list[int],
    eps: list[float],
    row_masks: Tables,
    replicated: list[bool],
    scale: float | None,
    causal: bool,
    ring_group: str | None,
    ulysses_group: str | None,
    shard_lengths: list[int] | None,
    transport: str,
    ranges: list[Tensor],
) -> list[Tensor]:
    """Groups go by their names. ``shard_lengths`` is flat: by sharded stream, by shard, queries and then keys."""
    count, transforms = len(q), decode(tables, kinds, eps)
    streams = [
        Stream(
            *(field[index] for field in (q, k, v)),
            q_norm=transforms[index][0],
            k_norm=transforms[count + index][0],
            rope=(transforms[index][1], transforms[count + index][1]),
            query_mask=row_masks[index],
            key_mask=row_masks[count + index],
        )
        for index in range(count)
    ]
    mesh = Mesh.of(
        *(None if name is None else _resolve_process_group(name) for name in (ring_group, ulysses_group))
    )
    lengths = None
    if shard_lengths is not None:
        pairs = list(zip(shard_lengths[::2], shard_lengths[1::2], strict=True))
        lengths = [pairs[first : first + mesh.size] for first in range(0, len(pairs), mesh.size)]
    with torch.no_grad():
        return attend_now(
            mesh, lambda: Request(streams, replicated, ranges, causal, scale, transport), lengths
        )


_op = define_op(
    "distributed_attention(Tensor[] q, Tensor[] k, Tensor[] v, Tensor?[] tables, int[] kinds, float[] eps, "
    "Tensor?[] row_masks, bool[] replicated, float? scale, bool causal, str? ring_group, str? ulysses_group, "
    "SymInt[]? shard_lengths, str transport, Tensor[] ranges) -> Tensor[]",
    _run,
    lambda q, *_: [x.new_empty(x.shape) for x in q],
    ends_on_host=True,
)

_attend_outside_graph = torch.compiler.disable(attend_now)


def attend(mesh: Mesh, make_request: Callable[[], Request], shard_lengths: Any) -> list[Tensor]:
    """What the backward pass saves has sizes that only the other ranks know, so with gradients a graph breaks."""
    if not torch.compiler.is_compiling():
        return attend_now(mesh, make_request, shard_lengths)
    request = make_request()
    given = request.arguments()
    if is_differentiated(given):
        outs: list[Tensor] = _attend_outside_graph(mesh, lambda: request, shard_lengths)
        return outs

    lengths = None
    if shard_lengths is not None:
        streams = read_lengths(shard_lengths, request.replicated, mesh.size)
        lengths = [count for shards in streams for pair in shards or () for count in pair]
    names = [team.group.group_name if isinstance(team, Group) else None for team in (mesh.ring, mesh.ulysses)]
    options = request.replicated, request.scale, request.causal, *names, lengths, request.transport
    outs = _op(*given[:6], given.row_masks, *options, request.ranges)
    return outs
