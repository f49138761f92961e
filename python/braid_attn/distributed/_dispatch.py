"""How a call reaches the engine: directly, or from a compiled graph as an op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

from .. import _ops
from .._attention import joint_attention
from .._encoding import Tables, decode
from .._range_mask import RangeMask
from .._stream import Stream
from . import _engine
from ._arguments import read_lengths
from ._eager import never_compiled
from ._header import assume, confer
from ._request import Request, check_alone, is_differentiated
from ._team import Group, Mesh, group_named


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
    return list(
        joint_attention(
            request.streams,
            mask=mask,
            causal=request.causal,
            scale=request.scale,
            precision=request.precision,
        )
    )


def run_op(
    precision: str,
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
    mesh = Mesh.of(group_named(ring_group), group_named(ulysses_group))
    lengths = None
    if shard_lengths is not None:
        pairs = list(zip(shard_lengths[::2], shard_lengths[1::2], strict=True))
        lengths = [pairs[first : first + mesh.size] for first in range(0, len(pairs), mesh.size)]
    with torch.no_grad():
        return attend_now(
            mesh, lambda: Request(streams, replicated, ranges, causal, scale, transport, precision), lengths
        )


# Other ranks wait for this one even if its own results are empty or unused, so the op must stay in the graph.
for _op in (torch.ops.braid.distributed_attention, torch.ops.braid.distributed_attention_8bit):
    _register_effectful_op(_op.default, _EffectType.ORDERED)

_attend_outside_graph = never_compiled(attend_now)


def attend(mesh: Mesh, make_request: Callable[[], Request], shard_lengths: Any) -> list[Tensor]:
    """With gradients a graph breaks, since only the other ranks know the sizes of what is saved."""
    if not torch.compiler.is_compiling():
        return attend_now(mesh, make_request, shard_lengths)
    request = make_request()
    given = request.arguments()
    if is_differentiated(given):
        return _attend_outside_graph(mesh, lambda: request, shard_lengths)

    lengths = None
    if shard_lengths is not None:
        by_stream = read_lengths(shard_lengths, request.replicated, mesh.size)
        lengths = [count for shards in by_stream for pair in shards or () for count in pair]
    names = [team.group.group_name if isinstance(team, Group) else None for team in (mesh.ring, mesh.ulysses)]
    options = request.replicated, request.scale, request.causal, *names, lengths, request.transport
    streams = given.q, given.k, given.v, given.tables, given.kinds, given.eps, given.row_masks
    op = _ops.distributed_attention if request.precision == "exact" else _ops.distributed_attention_8bit
    return list(op(*streams, *options, request.ranges))
