"""Runs one distributed call: a Ulysses all-to-all, ring attention, and the all-to-all back.

A replicated stream's keys are never sent. Its queries are sharded like any others and their outputs are
gathered, so no rank repeats another's work and all get identical bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._cache import KV
from .._ops.call import new_output
from .._rowwise import norm_rope
from .._stream import ropes_of
from ._communicator import Mesh
from ._head_groups import requested_groups
from ._header import Agreement, agree_on_backward, either, nan_if, shared_errors
from ._layout import Geometry, Layout, layout_of
from ._metadata import ShardInfo
from ._problems import Buffers, Problems, ReplicatedKV, ReplicatedKVs
from ._request import Request, check_mask
from ._ring import Ring
from ._rows import cut_mask, cut_rope, divide, gather, gather_backward, gather_within, rows_of
from ._segments import Lengths
from ._store import kept_pieces
from ._striping import Stripes, needs_stripes
from ._ulysses import Fields, Gather, Payload, Scatter, Source, new_buffer, own_buffer


def _applied(source: Source) -> Source:
    return source if source.norm is None and source.rope is None else Source(norm_rope(*source))


@dataclass(frozen=True)
class _Pass:
    """Both passes of one call. Autograd keeps it, so it must hold no tensor that has a gradient."""

    mesh: Mesh
    ring: Ring
    replicated: list[bool]
    agreement: Agreement
    stripes: tuple[Stripes, Stripes, Stripes] | None  # Of q, k and v.

    def forward(
        self, fields: Fields, replicated_kvs: ReplicatedKVs, keeps_lse: bool
    ) -> tuple[list[Tensor], Buffers]:
        """``fields`` are q, k and v."""
        if self.stripes is not None:
            pairs = zip(self.stripes, fields, strict=True)
            waits = [stripes.deal([_applied(each).x for each in field]) for stripes, field in pairs]
            fields = [[Source(wait())] for wait in waits]
        outs, buffers = self._attend(fields, replicated_kvs, keeps_lse)
        if self.stripes is not None:
            outs = self.stripes[0].collect(*outs)
        return nan_if(self.agreement.mismatch, self._if_replicated(gather, outs)), buffers

    def backward(
        self, saved: Buffers, replicated_kvs: ReplicatedKVs, gradients: Sequence[Tensor]
    ) -> list[Tensor]:
        mismatch = either(self.agreement.mismatch, agree_on_backward(self.mesh, self.agreement.number))
        gradients = self._if_replicated(gather_backward, gradients)
        if self.stripes is not None:
            gradients = [self.stripes[0].deal(gradients)()]
        fields, of_replicated = self._differentiate(saved, replicated_kvs, gradients)
        if self.stripes is not None:
            pairs = zip(self.stripes, fields, strict=True)
            fields = [list(map(Source, stripes.collect(striped.x))) for stripes, [striped] in pairs]
        return nan_if(mismatch, _flattened([each for field in fields for each in field], of_replicated))

    def _attend(
        self, fields: Fields, replicated_kvs: ReplicatedKVs, keeps_lse: bool
    ) -> tuple[list[Tensor], Buffers]:
        """Each stage's transfers overlap the attention of the others."""
        layout, comm = self.ring.layout, self.mesh.ulysses
        device = fields[0][0].x.device
        own_queries = own_buffer(comm, layout.queries, fields[0])
        payloads = [Payload(layout.queries, fields[:1])] if own_queries is None else []
        payloads.append(Payload(layout.keys, fields[1:], self.ring.capacity))
        way_in = Scatter(comm, payloads, layout.stages, device)

        outs = [Source(new_output(q.x, fields[2][0].x.shape[3])) for q in fields[0]]
        # Saving a view of its own output would tie an autograd node to itself.
        own_out = None if keeps_lse else own_buffer(comm, layout.outs, outs)
        out = new_buffer(layout.outs.working.head_sharded_bytes, device) if own_out is None else own_out
        way_out = Gather(comm, [Payload(layout.outs, [outs])], [out])
        shapes = [(samples, heads, rows) for _, _, (samples, rows, heads, _), _ in layout.query_views]
        lses = [out.new_empty(shape, dtype=torch.float32) for shape in shapes if keeps_lse]

        for stage in layout.stages:
            arrived = way_in.wait(stage)
            queries = arrived[0] if own_queries is None else own_queries
            buffers = self.ring.attend(stage, Buffers(queries, out, arrived[-1], lses), replicated_kvs)
            way_out.send(stage)
        if own_out is None:
            way_out.finish()
        return [each.x for each in outs], buffers

    def _differentiate(
        self, saved: Buffers, replicated_kvs: ReplicatedKVs, gradients: Sequence[Tensor]
    ) -> tuple[Fields, ReplicatedKVs]:
        layout, comm, device = self.ring.layout, self.mesh.ulysses, saved.out.device
        blocks = range(layout.stages[-1].stop)
        payload = Payload(layout.outs, [list(map(Source, gradients))])
        [out_gradient] = Scatter(comm, [payload], [blocks], device).wait(blocks)
        *buffers, of_replicated = self.ring.differentiate(saved, out_gradient, replicated_kvs)

        geometry = layout.geometry

        def new_field(lengths: Lengths, heads: int, head_dim: int) -> list[Source]:
            shapes = [(geometry.samples, rows[geometry.shard], heads, head_dim) for rows in lengths]
            return [Source(gradients[0].new_empty(shape)) for shape in shapes]

        q = new_field(layout.query_lengths, geometry.heads, geometry.head_dim)
        k = new_field(layout.key_lengths, geometry.key_heads, geometry.head_dim)
        v = new_field(layout.key_lengths, geometry.key_heads, geometry.value_dim)
        way_out = Gather(comm, [Payload(layout.queries, [q]), Payload(layout.keys, [k, v])], buffers)
        way_out.send(blocks)
        way_out.finish()
        return [q, k, v], of_replicated

    def _if_replicated(self, move: Callable[..., Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        streams = zip(tensors, self.replicated, self.ring.layout.geometry.query_lengths, strict=True)
        return [move(self.mesh, x, 1, lengths) if replicated else x for x, replicated, lengths in streams]


def _flattened(sources: Sequence[Source], replicated_kvs: ReplicatedKVs) -> list[Tensor]:
    return [source.x for source in sources] + [x for k, v, _ in replicated_kvs.values() for x in (k, v)]


def _replicated_kvs(tensors: Sequence[Tensor], masks: dict[int, Tensor | None]) -> ReplicatedKVs:
    pieces = zip(tensors[::2], tensors[1::2], masks.values(), strict=True)
    return {stream: ReplicatedKV(*piece) for stream, piece in zip(masks, pieces, strict=True)}


class _Differentiated(torch.autograd.Function):
    """Takes every q, then every k, then every v, and then the k and v of each replicated stream.

    It appends the working buffer of the keys to ``keys``, since that is no result for autograd.
    """

    @staticmethod
    def forward(
        ctx: Any, run: _Pass, masks: dict[int, Tensor | None], keys: list[Tensor], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        count = len(run.ring.layout.geometry.query_lengths)
        fields = [list(map(Source, tensors[field * count : (field + 1) * count])) for field in range(3)]
        outs, buffers = run.forward(fields, _replicated_kvs(tensors[3 * count :], masks), keeps_lse=True)
        keys.append(buffers.keys)
        ctx.run, ctx.masks = run, masks
        # The caller's own tensors are saved only so that autograd raises if they are changed.
        watched = [x for x in run.ring.problems.callers_tensors() if not x.is_inference()]
        ctx.save_for_backward(*buffers[:3], *buffers.lses, *tensors[3 * count :], *watched)
        return tuple(outs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        with shared_errors(ctx.run.mesh):
            queries, out, keys, *rest = ctx.saved_tensors
        blocks = len(ctx.run.ring.layout.blocks)
        replicated_kvs = _replicated_kvs(rest[blocks : blocks + 2 * len(ctx.masks)], ctx.masks)
        saved = Buffers(queries, out, keys, rest[:blocks])
        return None, None, None, *ctx.run.backward(saved, replicated_kvs, gradients)


def _joined_masks(
    sources: Sequence[Source], masks: Sequence[Tensor | None], stripes: Stripes | None
) -> Tensor:
    """The row masks of all this rank's streams, as one uint8 ``[S, B]`` tensor."""
    parts = [
        x.new_ones(x.shape[:2], dtype=torch.bool) if mask is None else mask.bool().expand(x.shape[:2])
        for (x, _, _), mask in zip(sources, masks, strict=True)
    ]
    if stripes is not None:
        return stripes.deal([part.to(torch.uint8) for part in parts])().T
    return torch.cat(parts, 1).T.to(torch.uint8)


def _query_masks(mesh: Mesh, layout: Layout, own: Tensor | None) -> list[Tensor | None]:
    """The query mask of each block."""
    if own is None:
        return [None] * len(layout.blocks)
    lengths = [layout.query_rows[shard] for shard in layout.shards_of(mesh.ring.rank)]
    mask = gather_within(mesh.ulysses, own, lengths).T
    return [mask[:, sum(lengths[: ranks.start]) : sum(lengths[: ranks.stop])] for _, ranks in layout.blocks]


def _layout_for(request: Request, mesh: Mesh, info: ShardInfo) -> Layout:
    queries, keys, replicated_kvs = [], [], []
    for stream, shards in zip(request.streams, info.lengths, strict=True):
        pairs = shards or [(rows, 0) for rows in divide(stream.q.shape[1], mesh.size)]
        queries.append(tuple(rows for rows, _ in pairs))
        keys.append(tuple(rows for _, rows in pairs))
        replicated_kvs.append(None if shards else stream.k.shape[1])
    first, past = request.streams[0], tuple(piece.k.shape[1] for piece in request.past)
    key_count = sum(map(sum, keys)) + sum(filter(None, replicated_kvs)) + sum(past)
    check_mask(request, sum(map(sum, queries)), key_count)
    samples, _, heads, head_dim = first.q.shape
    geometry = Geometry(
        dtype=first.q.dtype,
        samples=samples,
        heads=heads,
        key_heads=first.k.shape[2],
        head_dim=head_dim,
        value_dim=first.v.shape[3],
        query_lengths=tuple(queries),
        key_lengths=tuple(keys),
        replicated_keys=tuple(replicated_kvs),
        ulysses_size=mesh.ulysses.size,
        shard=mesh.shard,
        is_compressed=request.transport == "8bit",
        past_keys=past,
        stores=bool(request.kept_streams()),
        sparse=request.sparse,
        has_block_mask=request.block_mask is not None,
        is_striped=needs_stripes(request.ranges, request.causal, tuple(queries), key_count, mesh.ring.size),
        groups=requested_groups(),
    )
    return layout_of(geometry)


class Operands(NamedTuple):
    """What a rank prepares locally. That may raise on one rank only, so it precedes the header."""

    # For each stream, the q, k, v, query mask and key mask of the rows that this rank sends.
    sent: list[tuple[Source, Source, Source, Tensor | None, Tensor | None]]
    replicated_kvs: dict[int, ReplicatedKV]
    differentiates: bool

    @classmethod
    def of(cls, request: Request, mesh: Mesh, differentiates: bool) -> Operands:
        operands = cls([], {}, differentiates)
        for index, (stream, replicated) in enumerate(zip(request.streams, request.replicated, strict=True)):
            q_rope, k_rope = ropes_of(stream)
            q, k = Source(stream.q, stream.q_norm, q_rope), Source(stream.k, stream.k_norm, k_rope)
            v, query_mask, key_mask = Source(stream.v), stream.query_mask, stream.key_mask
            if replicated:  # Only this rank's share of its queries is sent.
                if differentiates and key_mask is not None:
                    key_mask = key_mask.clone()  # The caller may change it before the backward pass.
                operands.replicated_kvs[index] = ReplicatedKV(_applied(k).x, v.x, key_mask)
                rows = rows_of(mesh.shard, divide(q.x.shape[1], mesh.size))
                q = Source(q.x[:, rows], q.norm, cut_rope(q_rope, rows))
                k, v = (Source(x[:, :0].detach()) for x in (stream.k, stream.v))
                query_mask, key_mask = cut_mask(query_mask, rows), None
            if differentiates:  # Autograd sees the norms and rotations as ops of their own.
                q, k = _applied(q), _applied(k)
            operands.sent.append((q, k, v, query_mask, key_mask))
        return operands


def run(
    request: Request, operands: Operands, mesh: Mesh, agreement: Agreement
) -> tuple[list[Tensor], list[KV]]:
    """The outputs, and the pieces to store."""
    info, replicated_kvs = ShardInfo.joined(agreement.parts), operands.replicated_kvs
    layout = _layout_for(request, mesh, info)
    of_queries, of_keys = (
        Stripes(mesh.ring, lengths, mesh.shard) if layout.geometry.is_striped else None
        for lengths in (layout.geometry.query_lengths, layout.geometry.key_lengths)
    )
    q, k, v, query_masks, key_masks = zip(*operands.sent, strict=True)

    # Masks take only a byte for each row, so they are gathered at once, before the keys.
    key_mask = None
    if info.masked_keys:
        key_mask = gather(mesh, _joined_masks(k, key_masks, of_keys), 0, layout.key_rows).T
    query_mask = _joined_masks(q, query_masks, of_queries) if info.masks_queries else None
    problems = Problems(
        layout,
        scale=request.scale,
        precision=request.precision,
        causal=request.causal,
        ranges=request.ranges,
        block_mask=request.block_mask,
        query_masks=_query_masks(mesh, layout, query_mask),
        key_mask=key_mask,
        dense=[stream.dense for stream in request.streams],
        past=request.past,
    )
    stripes = (of_queries, of_keys, of_keys) if of_queries and of_keys else None
    whole = _Pass(mesh, Ring(mesh.ring, layout, problems), request.replicated, agreement, stripes)
    if operands.differentiates:
        # All transfers are in one node, so a rank takes part in them whichever of its outputs it used.
        keys: list[Tensor] = []
        masks = {stream: piece.mask for stream, piece in replicated_kvs.items()}
        apply: Callable[..., tuple[Tensor, ...]] = _Differentiated.apply
        outs = list(apply(whole, masks, keys, *_flattened(q + k + v, replicated_kvs)))
    else:
        outs, buffers = whole.forward([q, k, v], replicated_kvs, keeps_lse=False)
        keys = [buffers.keys]
    if not layout.geometry.stores:
        return outs, []
    kept = kept_pieces(request.kept_streams(), problems, keys[0], replicated_kvs, info.masked_keys)
    nan_if(agreement.mismatch, [x for piece in kept for x in (piece.k, piece.v)])
    return outs, kept
