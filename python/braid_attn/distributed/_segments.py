"""Where the rows in a rank's buffers lie among those of one device."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

Lengths = tuple[tuple[int, ...], ...]  # For each stream, the rows of each shard.


class Segment(NamedTuple):
    """Rows of one stream that are adjacent both on one device and in a buffer."""

    stream: int
    start: int  # As one device numbers rows.
    offset: int  # In the buffer.
    length: int

    def run(self) -> tuple[int, int]:
        return self.start, self.start + self.length

    def rows(self, first: int = 0) -> slice:
        """In a buffer whose rows are numbered from ``first``."""
        return slice(first + self.offset, first + self.offset + self.length)


def starts_of(lengths: Iterable[int], first: int = 0) -> list[int]:
    """The offset of each length, and then their end."""
    return list(itertools.accumulate(lengths, initial=first))


def segments_of(lengths: Lengths, stream_starts: list[int], shards: range) -> list[Segment]:
    """Those of a buffer that holds ``shards``, each stream by stream. None is empty."""
    segments, offset = [], 0
    for shard in shards:
        for index, (stream, start) in enumerate(zip(lengths, stream_starts, strict=False)):
            if stream[shard] > 0:
                segments.append(Segment(index, start + sum(stream[:shard]), offset, stream[shard]))
            offset += stream[shard]
    return segments


def stripe_of(rows: int, ring: int, source: int, target: int) -> slice:
    """The rows of a shard that go to ``target``. Every other shard is dealt backwards, to even them out."""
    index = ring - 1 - target if source % 2 else target
    return slice(rows * index // ring, rows * (index + 1) // ring)


def striped_segments_of(
    lengths: Lengths, stream_starts: list[int], shards: range, ring: int
) -> list[Segment]:
    """As `segments_of`, for shards that hold a stripe of each shard of their ring."""
    segments, offset, size = [], 0, len(lengths[0]) // ring
    starts = [starts_of(stream, start) for stream, start in zip(lengths, stream_starts, strict=False)]
    for shard in shards:
        target, first = divmod(shard, size)
        for source, origin in enumerate(range(first, ring * size, size)):
            for index, stream in enumerate(lengths):
                rows = stripe_of(stream[origin], ring, source, target)
                if length := rows.stop - rows.start:
                    segments.append(Segment(index, starts[index][origin] + rows.start, offset, length))
                    offset += length
    return segments


def striped_lengths(lengths: Lengths, ring: int) -> Lengths:
    """The rows of each shard after striping, which joins the streams."""
    starts, shards = [0] * len(lengths), range(len(lengths[0]))
    segments = (striped_segments_of(lengths, starts, range(shard, shard + 1), ring) for shard in shards)
    return (tuple(sum(segment.length for segment in each) for each in segments),)


def in_order(segments: list[Segment]) -> list[Segment]:
    """In the order of one device, and joined where a stream goes on in the buffer."""
    joined: list[Segment] = []
    for segment in sorted(segments):
        if joined and (joined[-1].stream, joined[-1].rows().stop) == (segment.stream, segment.offset):
            joined[-1] = joined[-1]._replace(length=joined[-1].length + segment.length)
        else:
            joined.append(segment)
    return joined
