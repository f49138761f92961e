"""Where everything lies in the buffers of one Ulysses exchange.

At *home* a rank has its own rows of all heads, as a message for each rank. *Away* it has all the ranks' rows
of its own heads. Both are flat buffers of bytes, and are laid out as ``src/common/parcel.h`` describes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from .. import _native
from .._ops.call import DTYPES
from ._heads import Block
from ._team import Lane, Spread

if TYPE_CHECKING:
    from .._native import Route, View

EXACT, EIGHT_BIT = 0, 1

ALIGNMENT = 16


class Format(NamedTuple):
    """The tensors that travel together are called fields."""

    dtype: torch.dtype
    samples: int
    group: int  # How many heads a tensor has for each key head.
    head_dims: tuple[int, ...]  # One for each field.
    codings: tuple[int, ...]  # One for each field.


class Shipment:
    """Each rank's first block travels in the first lane, its second in the second, and so on."""

    def __init__(
        self, form: Format, blocks: Sequence[Sequence[Block]], rows: Sequence[int], rank: int
    ) -> None:
        """``blocks`` and ``rows`` have an entry for each rank."""
        self.format = form
        self.blocks = blocks[rank]
        self._head_bytes = [
            _native.head_bytes(coding, DTYPES[form.dtype], head_dim)
            for coding, head_dim in zip(form.codings, form.head_dims, strict=True)
        ]
        self._messages: list[tuple[range, int]] = []  # At home: the heads, and where they begin.
        self.outward: list[Lane] = []
        self.home_bytes = self.away_bytes = 0

        def message_bytes(lane: int, source: int, target: int) -> int:
            if lane >= len(blocks[target]) or source not in blocks[target][lane].sources:
                return 0
            return self._bytes_of(blocks[target][lane].heads, rows[source])

        for lane in range(max(map(len, blocks))):
            home = Spread(self.home_bytes, [message_bytes(lane, rank, other) for other in range(len(rows))])
            away = Spread(self.away_bytes, [message_bytes(lane, other, rank) for other in range(len(rows))])
            self.outward.append(Lane(home, away))
            for target, size in enumerate(home.sizes):
                if size > 0:
                    self._messages.append((blocks[target][lane].heads, self.home_bytes))
                self.home_bytes += size
            self.away_bytes = away.stop
        self.homeward = [Lane(away, home) for home, away in self.outward]
        self.rows = [sum(rows[source] for source in block.sources) for block in self.blocks]
        self._messages.sort(key=lambda message: (message[0].start, message[0].stop))

    def home_routes(self, field: int, first_row: int) -> list[Route]:
        """For a tensor whose rows begin at ``first_row`` of this rank's."""
        routes = []
        for heads, start in self._messages:
            offset, position = self._place(heads, field)
            start += self._bytes_of(heads, first_row) + offset
            routes.append((start, position, heads.start * self.format.group, heads.stop * self.format.group))
        return routes

    def away_routes(self, lane: int, field: int) -> list[Route]:
        heads = self.blocks[lane].heads
        offset, position = self._place(heads, field)
        return [(self.outward[lane].received.start + offset, position, 0, len(heads) * self.format.group)]

    def away_view(self, lane: int, field: int, heads: range | None = None) -> View:
        """Some or all of the heads in an exact field, as ``[B, S, H, D]``, if the buffer is at address 0."""
        dtype, samples, group, head_dims, _ = self.format
        head_dim = head_dims[field]
        [(start, position, _, _)] = self.away_routes(lane, field)
        heads = heads or self.blocks[lane].heads
        start += (heads.start - self.blocks[lane].heads.start) * group * self._head_bytes[field]
        stride = position // dtype.itemsize
        shape = samples, self.rows[lane], len(heads) * group, head_dim
        return start, DTYPES[dtype], shape, (stride, samples * stride, head_dim, 1)

    def _place(self, heads: range, field: int) -> tuple[int, int]:
        """Where a field begins in each position of a message, and the size of the position."""
        sizes = [
            -(-len(heads) * self.format.group * size // ALIGNMENT) * ALIGNMENT for size in self._head_bytes
        ]
        return sum(sizes[:field]), sum(sizes)

    def _bytes_of(self, heads: range, rows: int) -> int:
        return rows * self.format.samples * self._place(heads, 0)[1]


def view_in(buffer: torch.Tensor, view: View) -> View:
    offset, dtype, shape, strides = view
    return buffer.data_ptr() + offset, dtype, shape, strides
