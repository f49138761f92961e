"""The layout of the buffers of one Ulysses all-to-all.

In the *sequence-sharded* buffer, a rank has its own rows of all heads, as one message for each rank. In the
*head-sharded* buffer, it has every rank's rows of its own heads. Both are flat bytes, in the format that the
native ``pack`` writes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from .. import _native
from .._ops.call import DTYPES
from ._communicator import AllToAll, Splits
from ._heads import Block

if TYPE_CHECKING:
    from .._native import Route, View

EXACT, EIGHT_BIT = 0, 1

ALIGNMENT = 16


class Format(NamedTuple):
    """The element format of a message. The tensors that share a message, such as k and v, are its fields."""

    dtype: torch.dtype
    samples: int
    group: int  # How many heads a tensor has for each key head.
    head_dims: tuple[int, ...]  # One for each field.
    codings: tuple[int, ...]  # One for each field.


class AllToAllLayout:
    """The offsets in both buffers. Every rank's block ``i`` is sent in all-to-all number ``i``."""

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
        self._messages: list[tuple[range, int]] = []  # The heads and offset of each message.
        self.scatter_heads: list[AllToAll] = []
        self.seq_sharded_bytes = self.head_sharded_bytes = 0

        def message_bytes(index: int, source: int, target: int) -> int:
            if index >= len(blocks[target]) or source not in blocks[target][index].sources:
                return 0
            return self._bytes_of(blocks[target][index].heads, rows[source])

        ranks = range(len(rows))
        for index in range(max(map(len, blocks))):
            sent = Splits(self.seq_sharded_bytes, [message_bytes(index, rank, other) for other in ranks])
            received = Splits(self.head_sharded_bytes, [message_bytes(index, other, rank) for other in ranks])
            self.scatter_heads.append(AllToAll(sent, received))
            for target, size in enumerate(sent.sizes):
                if size > 0:
                    self._messages.append((blocks[target][index].heads, self.seq_sharded_bytes))
                self.seq_sharded_bytes += size
            self.head_sharded_bytes = received.stop
        self.gather_heads = [AllToAll(received, sent) for sent, received in self.scatter_heads]
        self.rows = [sum(rows[source] for source in block.sources) for block in self.blocks]
        self._messages.sort(key=lambda message: (message[0].start, message[0].stop))

    def seq_sharded_routes(self, field: int, first_row: int) -> list[Route]:
        """The pack routes of a tensor that begins at row ``first_row`` of this rank's rows."""
        routes = []
        for heads, start in self._messages:
            offset, position = self._place(heads, field)
            start += self._bytes_of(heads, first_row) + offset
            routes.append((start, position, heads.start * self.format.group, heads.stop * self.format.group))
        return routes

    def head_sharded_routes(self, block: int, field: int) -> list[Route]:
        heads = self.blocks[block].heads
        offset, position = self._place(heads, field)
        return [
            (
                self.scatter_heads[block].received.start + offset,
                position,
                0,
                len(heads) * self.format.group,
            )
        ]

    def head_sharded_view(self, block: int, field: int) -> View:
        """An exact field, as ``[B, S, H, D]``, if the buffer is at address 0."""
        dtype, samples, group, head_dims, _ = self.format
        head_dim = head_dims[field]
        [(start, position, _, _)] = self.head_sharded_routes(block, field)
        stride = position // dtype.itemsize
        shape = samples, self.rows[block], len(self.blocks[block].heads) * group, head_dim
        return start, DTYPES[dtype], shape, (stride, samples * stride, head_dim, 1)

    def _place(self, heads: range, field: int) -> tuple[int, int]:
        """Where a field begins in each position of a message, and the size of the position."""
        sizes = [
            -(-len(heads) * self.format.group * size // ALIGNMENT) * ALIGNMENT for size in self._head_bytes
        ]
        return sum(sizes[:field]), sum(sizes)

    def _bytes_of(self, heads: range, rows: int) -> int:
        return rows * self.format.samples * self._place(heads, 0)[1]


def cut_view(view: View, rows: slice, itemsize: int) -> View:
    offset, dtype, (samples, _, heads, channels), strides = view
    shape = samples, rows.stop - rows.start, heads, channels
    return offset + rows.start * strides[1] * itemsize, dtype, shape, strides


def tensor_in(buffer: torch.Tensor, view: View, dtype: torch.dtype) -> torch.Tensor:
    offset, _, shape, strides = view
    return buffer[offset:].view(dtype).as_strided(shape, strides)


def view_in(buffer: torch.Tensor, view: View) -> View:
    offset, dtype, shape, strides = view
    return buffer.data_ptr() + offset, dtype, shape, strides
