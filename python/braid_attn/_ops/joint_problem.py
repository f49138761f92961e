"""The arguments that the ops of joint attention share, and the native problem that they describe."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from .._checks import PRECISIONS
from .._encoding import Tables
from .call import NO_LIMITS, Call, range_table

if TYPE_CHECKING:
    from .._native import Keys, Problem

# Each op takes the arguments of the one before it, and more.
PLAIN = (
    "Tensor[] q, Tensor[] k, Tensor[] v, Tensor?[] tables, int[] kinds, float[] eps, "
    "float? scale, bool return_lse"
)
MASKED = (
    f"{PLAIN}, Tensor?[] row_masks, Tensor?[] shifts, int[] shift_layouts, int[] keep, "
    "bool causal, Tensor? mask"
)
RANGED = f"{MASKED}, Tensor[] ranges"

# What becomes of a key piece.
DROP, KEEP, KEEP_IN_CACHE = 0, 1, 2


class JointArguments(NamedTuple):
    """The transforms and ``row_masks`` are those of the query pieces, then those of the key pieces."""

    q: list[Tensor]
    k: list[Tensor]
    v: list[Tensor]
    tables: Tables
    kinds: list[int]
    eps: list[float]
    scale: float | None
    return_lse: bool
    row_masks: Sequence[Tensor | None] = ()
    shifts: Sequence[Tensor | None] = ()
    shift_layouts: Sequence[int] = ()
    keep: Sequence[int] = ()  # For each key piece, one of the constants above.
    causal: bool = False
    mask: Tensor | None = None
    ranges: Sequence[Tensor] = ()
    precision: str = "exact"  # This one is in the name of the op.

    def leading_values(self) -> Tensor:
        """Those of the first stream, which set the width of all values and outputs."""
        return self.v[max(len(self.v) - len(self.q), 0)]

    def problem(
        self, call: Call, outs: Sequence[Tensor], lses: Sequence[Tensor], kept: Iterator[Tensor] | None
    ) -> Problem:
        """``lses`` may be empty. ``kept`` gives k and v of each piece to keep, if they are to be written."""
        count = len(self.q)
        transforms = self.tables, self.kinds, self.eps
        row_masks = self.row_masks
        queries = [
            (
                call.view("q", q),
                call.transform("q_norm", index, *transforms),
                call.view("out", outs[index]),
                call.view("lse", lses[index]) if lses else None,
                call.optional_view("query_mask", row_masks[index]) if row_masks else None,
            )
            for index, q in enumerate(self.q)
        ]

        keys: list[Keys] = []
        for index, (k, v) in enumerate(zip(self.k, self.v, strict=True)):
            mask = shift = target = None
            if row_masks:
                mask = call.optional_view("key_mask", row_masks[count + index])
                cos, sin = self.shifts[2 * index : 2 * index + 2]
                shift = call.rope("shift", cos, sin, self.shift_layouts[index])
                if kept is not None and self.keep[index]:
                    target = call.view("k", next(kept)), call.view("v", next(kept))
            transform = call.transform("k_norm", count + index, *transforms)
            keys.append((call.view("k", k), call.view("v", v), transform, mask, shift, target))

        ranges = [range_table(table) for table in self.ranges]
        masks = self.causal, ranges, call.optional_view("mask", self.mask), None
        return queries, keys, self.scale, masks, NO_LIMITS, PRECISIONS.index(self.precision)
