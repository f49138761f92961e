"""How a call reaches the engine: directly, or from a compiled graph as an op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._attention import joint_attention, store_pieces
from .._block_mask import BlockMask
from .._cache import KV, KVCache
from .._encoding import Tables, decode
from .._range_mask import RangeMask
from .._stream import Stream
from .._torch_compat import group_named, on_trace_failure, trace_must_be_one_graph
from . import _comparison, _engine
from ._arguments import read_lengths
from ._communicator import GroupCommunicator, Mesh
from ._eager import never_compiled
from ._header import agree, comparison_on, share_error, shared_errors
from ._metadata import ShardInfo, metadata_of, values_of
from ._problems import block_mask_fields
from ._request import Request, check_locally, is_differentiated, require_transport

Store = list[KV] | KVCache | None


def attend_now(
    mesh: Mesh, make_request: Callable[[], Request], shard_lengths: Any, store: Store = None
) -> list[Tensor]:
    with shared_errors(mesh):
        _native.raise_device_error()
        request = make_request()
        differentiates = check_locally(request, mesh)
        info, metadata = ShardInfo.of(request), metadata_of(request, differentiates)
        if shard_lengths is not None:
            lengths = read_lengths(shard_lengths, request.replicated, mesh.size)
            info.require_lengths(lengths, mesh.shard)
            metadata["shard_lengths: the value"] = lengths
        if mesh.size == 1:
            return _attend_on_one_rank(request, store)
        if not _comparison.is_host(device := request.streams[0].q.device):
            comparison_on(mesh, device)  # A later capture needs it, and could not allocate it.
        operands = _engine.Operands.of(request, mesh, differentiates)
        values = values_of(request) if request.compares_values else {}
    for name, x in values.items():
        metadata[f"{name}: [dtype, shape]"] = [str(x.dtype), [*x.shape]]
    outs, kept = _engine.run(request, operands, mesh, agree(mesh, "attention", metadata, values, info))
    if store is not None:
        store_pieces(store, kept)
    return outs


def _attend_on_one_rank(request: Request, store: Store) -> list[Tensor]:
    masks = [RangeMask._of(table) for table in request.ranges]
    mask = masks[0] if len(masks) == 1 else masks or request.block_mask
    options: Any = {"causal": request.causal, "scale": request.scale, "precision": request.precision}
    options |= {"sparse": request.sparse, "past": request.past or None, "store": store}
    return list(joint_attention(request.streams, mask=mask, **options))


def run_op(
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
    compares_values: bool = True,
    precision: str = "exact",
    sparse: float | None = None,
    dense: list[bool] | None = None,
    block_indices: Tensor | None = None,
    block_counts: Tensor | None = None,
    block_shape: list[int] | None = None,
    key_blocks: int | None = None,
) -> list[Tensor]:
    def request() -> Request:
        count, transforms, streams = len(q), decode(tables, kinds, eps), []
        for index, qkv in enumerate(zip(q, k, v, strict=True)):
            (q_norm, q_rope), (k_norm, k_rope) = transforms[index::count]
            masks: Any = {"query_mask": row_masks[index], "key_mask": row_masks[count + index]}
            masks["dense"] = dense is not None and dense[index]
            streams.append(Stream(*qkv, q_norm=q_norm, k_norm=k_norm, rope=(q_rope, k_rope), **masks))
        block_mask = None
        if block_indices is not None and block_shape is not None:
            block_mask = BlockMask(block_indices, block_counts, block=block_shape, key_blocks=key_blocks)
        options = causal, scale, transport, precision, compares_values, sparse, block_mask
        return Request(streams, replicated, ranges, *options)

    mesh = Mesh.of(group_named(ring_group), group_named(ulysses_group))
    lengths = None
    if shard_lengths is not None:
        pairs = list(zip(shard_lengths[::2], shard_lengths[1::2], strict=True))
        lengths = [pairs[first : first + mesh.size] for first in range(0, len(pairs), mesh.size)]
    with torch.no_grad():
        return attend_now(mesh, request, lengths)


attend_outside_graph = never_compiled(attend_now)


def _attend_in_graph(
    mesh: Mesh, groups: Sequence[str | None], request: Request, shard_lengths: Any
) -> list[Tensor] | None:
    """Emits the op. Returns None if gradients are needed, as the saved sizes depend on the other ranks."""
    given = request.problem()
    if is_differentiated(given):
        return None
    require_transport(request.transport, mesh)
    lengths = None
    if shard_lengths is not None:
        by_stream = read_lengths(shard_lengths, request.replicated, mesh.size)
        lengths = [count for shards in by_stream for pair in shards or () for count in pair]
    options = request.replicated, request.scale, request.causal, *groups, lengths, request.transport
    row_masks = [each.query_mask for each in request.streams] + [each.key_mask for each in request.streams]
    streams = given.q, given.k, given.v, given.tables, given.kinds, given.eps, row_masks
    op = torch.ops.braid.distributed_attention.default
    dense = None if request.sparse is None else [bool(each.dense) for each in request.streams]
    later = request.ranges, request.compares_values, request.precision, request.sparse, dense
    return list(op(*streams, *options, *later, **block_mask_fields(request.block_mask, slice(None))))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def share_tracing_errors(ring_group: str | None, ulysses_group: str | None) -> bool:
    """Runs while Dynamo traces. If the trace fails, sends the error to the ranks that wait for a header.

    Returns:
        Whether the trace must be one graph. If not, the compiler runs eagerly what it cannot trace.
    """
    mesh = Mesh.of(group_named(ring_group), group_named(ulysses_group))
    if mesh.size > 1:
        on_trace_failure(partial(share_error, mesh))
    return trace_must_be_one_graph()


def attend(mesh: Mesh, make_request: Callable[[], Request], shard_lengths: Any) -> list[Tensor]:
    outs = None
    if torch.compiler.is_compiling():
        groups = [
            comm.group.group_name if isinstance(comm, GroupCommunicator) else None
            for comm in (mesh.ring, mesh.ulysses)
        ]
        if not torch.compiler.is_dynamo_compiling() or share_tracing_errors(*groups):
            outs = _attend_in_graph(mesh, groups, make_request(), shard_lengths)
        else:
            try:
                outs = _attend_in_graph(mesh, groups, make_request(), shard_lengths)
            except Exception:
                outs = None  # The graph may break, so the eager call raises it again, on all ranks.
    return attend_outside_graph(mesh, make_request, shard_lengths) if outs is None else outs
