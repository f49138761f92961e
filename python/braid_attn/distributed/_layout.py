"""The buffer layouts and work assignment of a call, which depend only on its shapes and are cached."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import torch

from .._checks import MIN_SPARSE_KEYS
from ._all_to_all import EIGHT_BIT, EXACT, AllToAllLayout, Format, cut_view
from ._head_groups import count_groups, in_groups
from ._heads import Block, keep_heads_whole, share_heads
from ._segments import (
    Lengths,
    Segment,
    in_order,
    segments_of,
    starts_of,
    striped_lengths,
    striped_segments_of,
)

if TYPE_CHECKING:
    from .._native import Placement, Route, View


class Geometry(NamedTuple):
    dtype: torch.dtype
    samples: int
    heads: int
    key_heads: int
    head_dim: int
    value_dim: int
    query_lengths: Lengths
    key_lengths: Lengths  # All 0 for a replicated stream.
    replicated_keys: tuple[int | None, ...]  # For each stream, its number of keys if it is replicated.
    ulysses_size: int
    shard: int
    is_compressed: bool
    past_keys: tuple[int, ...]  # For each piece of the past.
    stores: bool
    sparse: float | None
    has_block_mask: bool
    is_striped: bool
    groups: int | None  # Of heads, if the user has chosen their number.


class BufferLayouts(NamedTuple):
    """The all-to-all layouts of the queries, the outputs, or the keys and values, and of their gradients."""

    wire: AllToAllLayout  # The layout that is sent.
    working: AllToAllLayout  # The one that attention reads. It is `wire` unless that is compressed.
    routes: list[list[list[Route]]]  # The sequence-sharded routes of each field and stream.


class QueryPiece(NamedTuple):
    """The views' addresses are offsets into the working buffers."""

    stream: int  # That of its first row.
    rows: slice  # Among those of its block.
    q: View
    out: View


class KeyPiece(NamedTuple):
    """The views' addresses are offsets into the buffer of a ring shard."""

    stream: int  # That of its first row.
    rows: slice  # Among the sharded keys, which are numbered shard by shard.
    k: View
    v: View


class BlockKeys(NamedTuple):
    """The keys that one block meets with one ring shard, after any past."""

    pieces: list[KeyPiece | int]  # An integer is the index of a replicated stream.
    placement: Placement


class RingShard(NamedTuple):
    """The keys and values of one Ulysses group, for this rank's heads."""

    size: int  # In bytes.
    block_keys: list[BlockKeys]  # One for each block.


class Layout:
    """In its buffers, rows are ordered by shard, and within a shard by stream.

    Attention mostly takes a buffer as one piece. But a `BlockMask` and ``sparse`` need the order of one
    device, so for them it takes each stream's part of each shard as a piece.
    """

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        size = geometry.ulysses_size
        self._ring_rank, self._rank = divmod(geometry.shard, size)
        ring_size = self._ring_size = len(geometry.query_lengths[0]) // size
        # Of the tensors that are packed.
        self.query_lengths, self.key_lengths = (
            striped_lengths(lengths, ring_size) if geometry.is_striped else lengths
            for lengths in (geometry.query_lengths, geometry.key_lengths)
        )
        self.query_rows = [sum(rows) for rows in zip(*self.query_lengths, strict=True)]
        self.key_rows = [sum(rows) for rows in zip(*self.key_lengths, strict=True)]
        self._query_starts = starts_of(map(sum, geometry.query_lengths))
        streams = zip(geometry.key_lengths, geometry.replicated_keys, strict=True)
        self._key_starts = starts_of(
            (sum(rows) + (replicated or 0) for rows, replicated in streams), sum(geometry.past_keys)
        )
        self.query_count, self.key_count = self._query_starts[-1], self._key_starts[-1]
        self.sparse = geometry.sparse if self.key_count >= MIN_SPARSE_KEYS else None
        self._is_in_order = self.sparse is not None or geometry.has_block_mask

        self.group = geometry.heads // max(geometry.key_heads, 1)  # The query heads of a key head.
        shares, self.stages = self._assign_heads(ring_size)
        self.blocks = shares[self._rank]
        self._key_shares = [[Block(heads, range(size)) for heads, _ in blocks] for blocks in shares]

        coding = EIGHT_BIT if geometry.is_compressed else EXACT
        query_format = Format(geometry.dtype, geometry.samples, self.group, (geometry.head_dim,), (coding,))
        out_format = query_format._replace(head_dims=(geometry.value_dim,))
        key_format = query_format._replace(
            group=1,
            head_dims=(geometry.head_dim, geometry.value_dim),
            codings=(EXACT, EXACT if geometry.stores else coding),
        )
        self.queries = self._buffer_layouts(query_format, shares, self.query_lengths)
        self.outs = self._buffer_layouts(out_format, shares, self.query_lengths)
        self.keys = self._buffer_layouts(key_format, self._key_shares, self.key_lengths)
        blocks = range(len(self.blocks))
        self.query_views, self.out_views = (
            [each.working.head_sharded_view(block, 0) for block in blocks]
            for each in (self.queries, self.outs)
        )
        self.query_pieces = [self._query_pieces(block) for block in blocks]
        self.ring_shards = [self._ring_shard(ring_rank) for ring_rank in range(ring_size)]
        self.ring_bytes = max(shard.size for shard in self.ring_shards)

    def shards_of(self, ring_rank: int) -> range:
        return range(ring_rank * self.geometry.ulysses_size, (ring_rank + 1) * self.geometry.ulysses_size)

    @functools.cached_property
    def keys_by_stream(self) -> list[list[KeyPiece]]:
        """For each block, the pieces of this rank's ring shard in the order of one device."""
        segments = in_order(self._key_segments(self._ring_rank))
        blocks = range(len(self.blocks))
        return [self._key_pieces(self.keys.working, block, self._ring_rank, segments) for block in blocks]

    def _assign_heads(self, ring_size: int) -> tuple[list[list[Block]], list[range]]:
        """Each rank's blocks, and the stages: the numbers of the blocks that are sent and run together."""
        geometry, rows = self.geometry, self.query_count * self.group
        if geometry.has_block_mask or geometry.stores or geometry.past_keys:
            shares = keep_heads_whole(geometry.key_heads, geometry.ulysses_size)
        else:
            shares = share_heads(geometry.key_heads, geometry.ulysses_size, rows // ring_size)
        if ring_size > 1 or geometry.groups == 1 or not any(shares):  # A ring passes all heads at once.
            return shares, [range(max(map(len, shares)))]
        count = geometry.groups or count_groups(shares, geometry.samples * rows, self.key_count, self.sparse)
        shares = [in_groups(blocks, count) for blocks in shares]
        return shares, [range(block, block + 1) for block in range(max(map(len, shares)))]

    def _buffer_layouts(self, form: Format, shares: list[list[Block]], lengths: Lengths) -> BufferLayouts:
        rows = [sum(stream[shard] for stream in lengths) for shard in self.shards_of(self._ring_rank)]
        exact = form._replace(codings=(EXACT,) * len(form.codings))
        working = AllToAllLayout(exact, shares, rows, self._rank)
        wire = working if form == exact else AllToAllLayout(form, shares, rows, self._rank)
        first_rows = starts_of(stream[self.geometry.shard] for stream in lengths)[:-1]
        fields = range(len(form.codings))
        return BufferLayouts(
            wire, working, [[wire.seq_sharded_routes(field, row) for row in first_rows] for field in fields]
        )

    def _segments(self, lengths: Lengths, stream_starts: list[int], shards: range) -> list[Segment]:
        if self.geometry.is_striped:
            return striped_segments_of(lengths, stream_starts, shards, self._ring_size)
        return segments_of(lengths, stream_starts, shards)

    def _query_segments(self, block: int) -> list[Segment]:
        sources = self.blocks[block].sources
        shards = self.shards_of(self._ring_rank)[sources.start : sources.stop]
        segments = self._segments(self.geometry.query_lengths, self._query_starts, shards)
        return in_order(segments) if self._is_in_order else segments

    def _key_segments(self, ring_rank: int) -> list[Segment]:
        return self._segments(self.geometry.key_lengths, self._key_starts, self.shards_of(ring_rank))

    def _as_pieces(self, segments: list[Segment]) -> list[Segment]:
        if self._is_in_order and segments:
            return segments
        return [Segment(0, 0, 0, sum(segment.length for segment in segments))]

    def _query_pieces(self, block: int) -> list[QueryPiece]:
        views, itemsize = (self.query_views[block], self.out_views[block]), self.geometry.dtype.itemsize
        return [
            QueryPiece(each.stream, each.rows(), *(cut_view(view, each.rows(), itemsize) for view in views))
            for each in self._as_pieces(self._query_segments(block))
        ]

    def _key_pieces(
        self, keys: AllToAllLayout, block: int, ring_rank: int, segments: list[Segment]
    ) -> list[KeyPiece]:
        views = [keys.head_sharded_view(block, field) for field in range(2)]
        first, itemsize = sum(self.key_rows[: self.shards_of(ring_rank).start]), self.geometry.dtype.itemsize
        return [
            KeyPiece(
                each.stream, each.rows(first), *(cut_view(view, each.rows(), itemsize) for view in views)
            )
            for each in segments
        ]

    def _ring_shard(self, ring_rank: int) -> RingShard:
        geometry, shards = self.geometry, self.shards_of(ring_rank)
        rows = self.key_rows[shards.start : shards.stop]
        keys = AllToAllLayout(self.keys.working.format, self._key_shares, rows, self._rank)
        segments = self._key_segments(ring_rank)
        replicated = {  # They join only the round of this rank's own shard, so they count once.
            stream: (self._key_starts[stream], self._key_starts[stream + 1])
            for stream, count in enumerate(geometry.replicated_keys)
            if count is not None and ring_rank == self._ring_rank
        }
        key_runs = [*(segment.run() for segment in segments), *replicated.values()]
        if self._is_in_order:
            segments, key_runs = in_order(segments), sorted(key_runs)
        key_runs.insert(0, (0, self._key_starts[0]))  # The past.

        block_keys = []
        for block in range(len(self.blocks)):
            pieces: list[KeyPiece | int] = [
                *self._key_pieces(keys, block, ring_rank, self._as_pieces(segments)),
                *replicated,
            ]
            if self._is_in_order:
                pieces.sort(key=stream_of)
            query_runs = [segment.run() for segment in self._query_segments(block)]
            block_keys.append(BlockKeys(pieces, (self.query_count, self.key_count, query_runs, key_runs)))
        return RingShard(keys.head_sharded_bytes, block_keys)


def stream_of(piece: KeyPiece | int) -> int:
    return piece if isinstance(piece, int) else piece.stream


layout_of = functools.lru_cache(maxsize=64)(Layout)
