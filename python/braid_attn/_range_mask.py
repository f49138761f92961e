"""Masks that are known on the host, and made of ranges."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._checks import require, require_integer
from ._picture import Pictured
from ._torch_compat import mark_dynamic, outside_function_transforms, pytree, register_pytree_flatten_spec


def _integers(name: str, values: Any, count: int | None = None) -> list[int]:
    values = values.tolist() if hasattr(values, "tolist") else values
    expected = "integers" if count is None else f"{count} integers"
    require(name, values, Iterable, expected)
    numbers = [require_integer(name, value) for value in values]
    if count is not None and len(numbers) != count:
        raise ValueError(f"{name}: got {numbers}; expected {expected}")
    return numbers


def _to_tensor(table: bytearray) -> Tensor:
    with outside_function_transforms():  # The host reads it, and a tensor that they wrap has no memory.
        tensor = torch.frombuffer(table, dtype=torch.int32).clone()
    mark_dynamic(tensor, 0)
    return tensor


class RangeMask(Pictured):
    """The union of ``(q_start, q_stop, k_start, k_stop)`` blocks, in which those queries see those keys.

    Blocks may overlap, and begin and end at any row. They are sorted out once, here, so build a mask once and
    give it to every layer, on any device. It enters a compiled graph as a tensor: build it outside the graph,
    and a new one does not recompile.
    """

    def __init__(self, blocks: Iterable[Sequence[int]], q_len: int, k_len: int) -> None:
        require("blocks", blocks, Iterable, "a list of (q_start, q_stop, k_start, k_stop)")
        lengths = require_integer("q_len", q_len), require_integer("k_len", k_len)
        self._table = _to_tensor(_native.unite_blocks([_integers("blocks", b, 4) for b in blocks], *lengths))

    @classmethod
    def _of(cls, table: Tensor) -> RangeMask:
        mask = cls.__new__(cls)
        mask._table = table
        return mask

    @classmethod
    def block_causal(
        cls, chunk_sizes: Iterable[int], window: int | None = None, sink: int = 0, past: int = 0
    ) -> RangeMask:
        """Each chunk sees itself and the chunks before it.

        Args:
            chunk_sizes: The rows of each chunk.
            window: How many chunks each sees, its own included; all of them by default.
            sink: How many leading chunks stay visible once the window has passed them.
            past: How many keys come before the first chunk. Every query sees them.
        """
        table = _native.block_causal(
            _integers("chunk_sizes", chunk_sizes),
            None if window is None else require_integer("window", window),
            require_integer("sink", sink),
            require_integer("past", past),
        )
        return cls._of(_to_tensor(table))

    @classmethod
    def sliding_window(
        cls, length: int, before: int, after: int, *, front: int = 0, rear: int = 0
    ) -> RangeMask:
        """Each of ``length`` rows sees itself, the ``before`` rows before it and the ``after`` rows after it.

        ``front`` and ``rear`` add rows at either end, such as text, that see all rows and are seen by all.
        """
        given = {"length": length, "before": before, "after": after, "front": front, "rear": rear}
        return cls._of(
            _to_tensor(_native.sliding_window(*(require_integer(*item) for item in given.items())))
        )

    @classmethod
    def neighborhood(
        cls,
        shape: Sequence[int],
        tile: Sequence[int],
        window: Sequence[int],
        *,
        front: int = 0,
        rear: int = 0,
    ) -> RangeMask:
        """Each tile of a video sees the tiles around it. The tokens must lie in `tile_order`.

        Args:
            shape: The video's frames, height and width, in tokens.
            tile: A tile's, in tokens. Those at the far edges may be smaller.
            window: The neighborhood's, in tiles. At an edge it moves inwards, and keeps its size.
            front, rear: Rows at either end, such as text, that see all rows and are seen by all.
        """
        table = _native.neighborhood(
            _integers("shape", shape, 3),
            _integers("tile", tile, 3),
            _integers("window", window, 3),
            require_integer("front", front),
            require_integer("rear", rear),
        )
        return cls._of(_to_tensor(table))

    @staticmethod
    def tile_order(shape: Sequence[int], tile: Sequence[int]) -> Tensor:
        """Indices that lay a video's tokens tile by tile: ``x[:, order]``, undone by ``order.argsort()``."""
        shape, tile = _integers("shape", shape, 3), _integers("tile", tile, 3)
        if min(shape) < 0 or min(tile) < 1:
            raise ValueError(f"shape, tile: got {shape} and {tile}; expected sizes of at least 0 and 1")
        tile_of_token = torch.zeros((), dtype=torch.int64)
        for length, size in zip(shape, tile, strict=True):
            tile_of_token = tile_of_token[..., None] * length + torch.arange(length) // size
        return tile_of_token.flatten().argsort(stable=True)

    @property
    def q_len(self) -> int:
        return self._measure()[0]

    @property
    def k_len(self) -> int:
        return self._measure()[1]

    @property
    def density(self) -> float:
        """The share of pairs that are visible."""
        q_len, k_len, pairs = self._measure()
        return pairs / max(q_len * k_len, 1)

    def to_dense(self) -> Tensor:
        """Bool ``[q_len, k_len]`` on the CPU. Attention never builds this."""
        return self._pixels(self.q_len, self.k_len) != 0

    def __repr__(self) -> str:
        return f"<RangeMask of {self.q_len} queries x {self.k_len} keys, density {self.density:.3g}>"

    def _measure(self) -> tuple[int, int, int]:
        return _native.measure_mask(self._table)

    def _draw(self, size: int, aspect: int) -> Tensor:
        return self._pixels(*self._fit(self.q_len, self.k_len, size, aspect))

    def _pixels(self, height: int, width: int) -> Tensor:
        pixels = torch.empty(height, width, dtype=torch.uint8, device="cpu")
        _native.draw_mask(self._table, pixels.data_ptr(), height, width)
        return pixels


def table_of(mask: RangeMask) -> Tensor:
    return mask._table


# These let a mask be an input of an exported program, which stores its public name and, pickled among the
# example inputs, its table. A table is checked whenever it is used, so loading one is safe.
RangeMask.__module__ = "braid_attn"
torch.serialization.add_safe_globals([RangeMask])
register_pytree_flatten_spec(RangeMask, lambda mask, _: [table_of(mask)])
pytree.register_pytree_node(
    RangeMask,
    lambda mask: ([table_of(mask)], None),
    lambda tables, _: RangeMask._of(*tables),
    serialized_type_name="braid_attn.RangeMask",
    flatten_with_keys_fn=lambda mask: ([(pytree.GetAttrKey("_table"), table_of(mask))], None),
)
