"""Balances a ring under a mask that gives some shards more work than others, as a causal one does.

Before the ring, one all-to-all deals each shard out to all the ring's ranks, in stripes. Every rank then has
rows from all along the sequence, and so about the same work in every round.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._range_mask import RangeMask
from ._communicator import AllToAll, Communicator, Splits, Wait
from ._segments import Lengths, segments_of, starts_of, stripe_of

# Striping sends q, k, v and the output once more, which must save the busiest rank at least this much.
MAX_IMBALANCE = 1.1

_RESOLUTION = 128  # The work is estimated from a picture of the mask with so many pixels on each side.


def _work_of_bands(table: bytes | None, causal: bool, queries: int, keys: int) -> list[int]:
    """The work of each of some equal bands of queries. It is in integers, so that all ranks agree."""
    height, width = min(queries, _RESOLUTION), min(keys, _RESOLUTION)
    pixels = [[1] * width] * height
    if table is not None:
        mask = RangeMask._of(torch.frombuffer(bytearray(table), dtype=torch.int32))
        pixels = mask._pixels(height, width).tolist()
    reaches = [(band + 1) * queries // height + keys - queries if causal else keys for band in range(height)]
    return [sum(row[: max(reach, 0) * width // keys]) for row, reach in zip(pixels, reaches, strict=True)]


@functools.lru_cache(maxsize=64)
def _is_unbalanced(tables: tuple[bytes, ...], causal: bool, lengths: Lengths, keys: int, ring: int) -> bool:
    starts, size = starts_of(map(sum, lengths)), len(lengths[0]) // ring
    queries = starts[-1]
    samples = [_work_of_bands(table, causal, queries, keys) for table in tables or [None]]
    bands = [*map(sum, zip(*samples, strict=True)), 0]

    def work_before(row: int) -> int:
        band, rest = divmod(row * (len(bands) - 1), queries)
        return sum(bands[:band]) * queries + bands[band] * rest

    groups = (segments_of(lengths, starts, range(rank * size, (rank + 1) * size)) for rank in range(ring))
    works = [sum(work_before(each.run()[1]) - work_before(each.start) for each in own) for own in groups]
    return max(works) * ring > MAX_IMBALANCE * sum(works)


def needs_stripes(ranges: Sequence[Tensor], causal: bool, lengths: Lengths, keys: int, ring: int) -> bool:
    """``lengths`` are those of the queries."""
    if ring == 1 or not (causal or ranges) or keys == 0 or not any(map(any, lengths)):
        return False
    tables = tuple(ctypes.string_at(table.data_ptr(), table.nbytes) for table in ranges)
    return _is_unbalanced(tables, causal, lengths, keys, ring)


class Stripes:
    """The all-to-all of the queries, or of the keys. Tensors are ``[B, S, ...]``."""

    def __init__(self, comm: Communicator, lengths: Lengths, shard: int) -> None:
        self._comm, ranks = comm, range(comm.size)
        size = len(lengths[0]) // comm.size
        peers = [stream[shard % size :: size] for stream in lengths]

        def stripes(source: int, target: int) -> list[slice]:
            return [stripe_of(stream[source], comm.size, source, target) for stream in peers]

        self._stripes = [stripes(comm.rank, target) for target in ranks]
        self._sent_rows = [_count(each) for each in self._stripes]
        self._received_rows = [_count(stripes(source, comm.rank)) for source in ranks]

    def deal(self, streams: Sequence[Tensor]) -> Wait:
        """Sends this rank's rows. The result has its stripes of all shards, each stream by stream."""
        parts = [x[:, rows] for each in self._stripes for x, rows in zip(streams, each, strict=True)]
        sent = torch.cat([part.transpose(0, 1) for part in parts])
        return self._exchange(sent, self._sent_rows, self._received_rows)

    def collect(self, striped: Tensor) -> list[Tensor]:
        """The inverse of `deal`: a contiguous tensor for each stream."""
        received = self._exchange(striped.transpose(0, 1), self._received_rows, self._sent_rows)()
        places = [(stream, rows) for each in self._stripes for stream, rows in enumerate(each)]
        parts = received.split([rows.stop - rows.start for _, rows in places], 1)
        streams: list[list[Tensor]] = [[] for _ in self._stripes[0]]
        for (stream, _), part in sorted(zip(places, parts, strict=True), key=lambda pair: pair[0][1].start):
            streams[stream].append(part)
        return [torch.cat(each, 1).contiguous() for each in streams]

    def _exchange(self, rows_first: Tensor, sent_rows: list[int], received_rows: list[int]) -> Wait:
        shape = rows_first.shape[1:]
        sent, received = (
            Splits(0, [n * math.prod(shape) for n in rows]) for rows in (sent_rows, received_rows)
        )
        wait = self._comm.all_to_all(
            rows_first.contiguous().view(-1), rows_first.new_empty(received.stop), [AllToAll(sent, received)]
        )
        return lambda: wait().view(sum(received_rows), *shape).transpose(0, 1)


def _count(stripes: list[slice]) -> int:
    return sum(rows.stop - rows.start for rows in stripes)
