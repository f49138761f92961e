"""Tells from the shapes of an op's operands and result whether it may combine the rows of a shard."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

Shape = Sequence[int]


def _axes_of(count: int, shape: Shape) -> int:
    """How many axes may hold that many rows. A first axis may join the samples and the rows."""
    return sum(size % count == 0 for size in shape[:1]) + sum(size == count for size in shape[1:])


class RowAxes:
    """``own`` has the lengths of this rank's shards, and ``whole`` those of the model's inputs."""

    def __init__(self, own: Sequence[int], whole: set[int]) -> None:
        self._counts = {*own, *map(sum, combinations(own, 2))} - {0}
        self._telling = self._counts - {1}  # Any tensor may have an axis of 1.
        self._whole = whole

    def are_in(self, shape: Shape) -> bool:
        return not (self._telling or self._counts).isdisjoint(shape[:-1])

    def is_whole(self, shape: Shape) -> bool:
        """Whether it is that of a weight or a whole input, which dropout or rounding may make differ."""
        if len(shape) == 2:
            return not any(size % count == 0 for size in shape for count in self._telling)
        return not self._whole.isdisjoint(shape[1:]) and self._counts.isdisjoint(shape[1:])

    def may_be_combined(self, operands: Sequence[Shape], result: Shape) -> bool:
        """By a product, or by a reduction, which has one operand."""
        # A short shard may be as long as an axis of heads or channels, so the longest one decides.
        count = max((n for n in self._telling if any(_axes_of(n, shape) for shape in operands)), default=None)
        if len(operands) > 1:
            return count is None or any(_axes_of(count, shape) != 1 for shape in [*operands, result])
        # A statistic of all channels is left alone, since caches and quantisers take those.
        *outer, channels = operands[0]
        keeps_channels = list(result[-1:]) == [channels] and list(result) != outer
        return (
            count is not None and count in outer[1:] and keeps_channels and not _axes_of(count, result[:-1])
        )
