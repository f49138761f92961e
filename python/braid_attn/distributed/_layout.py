"""All that follows from the shapes of a call. It is worked out once for each."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import torch

from ._heads import Block, heads_of, share_heads
from ._shipment import EIGHT_BIT, EXACT, Format, Shipment

if TYPE_CHECKING:
    from .._native import Placement, Route, View

Lengths = tuple[tuple[int, ...], ...]  # For each stream, the rows of each shard.


class Geometry(NamedTuple):
    dtype: torch.dtype
    samples: int
    heads: int
    key_heads: int
    head_dim: int
    value_dim: int
    query_lengths: Lengths
    key_lengths: Lengths  # All 0 for a replicated stream.
    resident_keys: tuple[int, ...]  # For each stream, the keys that all ranks have, and that are never sent.
    ulysses_size: int
    shard: int
    is_compressed: bool


class Freight(NamedTuple):
    """Queries, or outputs, or keys and values; or their gradients."""

    wire: Shipment  # As they travel.
    working: Shipment  # As attention takes them. It is `wire` itself, unless that is compressed.
    routes: list[list[list[Route]]]  # At home, for each field and stream.


class Meeting(NamedTuple):
    """One block's queries and one ring shard's keys. The views count from the start of their buffers."""

    k: View
    v: View
    placement: Placement


class RingShard(NamedTuple):
    """The keys and values of one Ulysses group, for this rank's heads."""

    size: int  # In bytes.
    rows: slice  # Among the keys that travel, numbered shard by shard.
    meetings: list[Meeting]  # One for each block.


class Layout:
    """Rows of several shards lie shard by shard, and within a shard stream by stream."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        size = geometry.ulysses_size
        self._ring_rank, self._rank = divmod(geometry.shard, size)
        self.query_rows = [sum(rows) for rows in zip(*geometry.query_lengths, strict=True)]
        self.key_rows = [sum(rows) for rows in zip(*geometry.key_lengths, strict=True)]
        self._query_starts = _starts(map(sum, geometry.query_lengths))
        self._key_starts = _starts(
            sum(rows) + resident
            for rows, resident in zip(geometry.key_lengths, geometry.resident_keys, strict=True)
        )
        self.query_count, self.key_count = self._query_starts[-1], self._key_starts[-1]

        ring_size = len(self.query_rows) // size
        group = geometry.heads // max(geometry.key_heads, 1)
        shares = share_heads(geometry.key_heads, size, self.query_count * group // ring_size)
        self.blocks = shares[self._rank]
        self._key_shares = [[Block(heads_of(blocks), range(size))] if blocks else [] for blocks in shares]

        coding = EIGHT_BIT if geometry.is_compressed else EXACT
        query_format = Format(geometry.dtype, geometry.samples, group, (geometry.head_dim,), (coding,))
        out_format = query_format._replace(head_dims=(geometry.value_dim,))
        key_format = query_format._replace(
            group=1, head_dims=(geometry.head_dim, geometry.value_dim), codings=(EXACT, coding)
        )
        self.queries = self._freight(query_format, shares, geometry.query_lengths)
        self.outs = self._freight(out_format, shares, geometry.query_lengths)
        self.keys = self._freight(key_format, self._key_shares, geometry.key_lengths)
        self.query_views = [self.queries.working.away_view(lane, 0) for lane in range(len(self.blocks))]
        self.out_views = [self.outs.working.away_view(lane, 0) for lane in range(len(self.blocks))]
        self.ring_shards = [self._ring_shard(ring_rank) for ring_rank in range(ring_size)]
        self.ring_bytes = max(shard.size for shard in self.ring_shards)

    def shards_of(self, ring_rank: int) -> range:
        return range(ring_rank * self.geometry.ulysses_size, (ring_rank + 1) * self.geometry.ulysses_size)

    def _freight(self, form: Format, shares: list[list[Block]], lengths: Lengths) -> Freight:
        rows = [sum(stream[shard] for stream in lengths) for shard in self.shards_of(self._ring_rank)]
        exact = form._replace(codings=(EXACT,) * len(form.codings))
        working = Shipment(exact, shares, rows, self._rank)
        wire = working if form == exact else Shipment(form, shares, rows, self._rank)
        first_rows = _starts(stream[self.geometry.shard] for stream in lengths)[:-1]
        fields = range(len(form.codings))
        return Freight(
            wire, working, [[wire.home_routes(field, row) for row in first_rows] for field in fields]
        )

    def _ring_shard(self, ring_rank: int) -> RingShard:
        geometry, shards = self.geometry, self.shards_of(ring_rank)
        rows = self.key_rows[shards.start : shards.stop]
        keys = Shipment(self.keys.working.format, self._key_shares, rows, self._rank)
        key_runs = _runs(geometry.key_lengths, self._key_starts, shards)
        if ring_rank == self._ring_rank:
            residents = zip(self._key_starts, geometry.resident_keys, strict=False)
            key_runs += [(start, start + count) for start, count in residents]

        meetings = []
        for heads, sources in self.blocks:
            own_shards = self.shards_of(self._ring_rank)[sources.start : sources.stop]
            query_runs = _runs(geometry.query_lengths, self._query_starts, own_shards)
            placement = self.query_count, self.key_count, query_runs, key_runs
            meetings.append(Meeting(keys.away_view(0, 0, heads), keys.away_view(0, 1, heads), placement))
        first = sum(self.key_rows[: shards.start])
        return RingShard(keys.away_bytes, slice(first, first + sum(rows)), meetings)


def _starts(lengths: Iterable[int]) -> list[int]:
    """Where each begins, and where the last ends."""
    return list(itertools.accumulate(lengths, initial=0))


def _runs(lengths: Lengths, stream_starts: list[int], shards: range) -> list[tuple[int, int]]:
    """The rows of ``shards``, as one device would number them."""
    runs = []
    for shard in shards:
        for stream, stream_start in zip(lengths, stream_starts, strict=False):
            start = stream_start + sum(stream[:shard])
            runs.append((start, start + stream[shard]))
    return runs


layout_of = functools.lru_cache(maxsize=64)(Layout)
