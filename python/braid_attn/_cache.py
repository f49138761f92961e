"""Keys and values that are kept from one call for later ones."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._checks import require, require_activations, require_integer, require_optional
from ._ops.call import DTYPES
from ._ops.uncaptured_copy import to_keep
from ._recomputation import GenerationStamped, using
from ._transforms import Rope, require_rope


@dataclass(frozen=True, eq=False)
class KV(GenerationStamped):
    """A piece of a cache.

    Attributes:
        k: ``[B, S, Hkv, D]``, after norm and RoPE, with any strides.
        v: ``[B, S, Hkv, Dv]``.
        shift: A rotation that ``k`` still lacks, with tables of one position that serve all its rows.
        key_mask: ``[B, S]``, bool or integer. No query sees a key where it is 0.
        dense: Whether ``sparse`` leaves these keys exact.
    """

    k: Tensor
    v: Tensor
    shift: Rope | None = None
    key_mask: Tensor | None = None
    dense: bool = False

    def __post_init__(self) -> None:
        require_activations("k", self.k)
        require_activations("v", self.v)
        require_rope("shift", self.shift)
        require_optional("key_mask", self.key_mask)
        self._stamp()


class KVCache:
    """One layer's pieces: the pinned ones, and then the latest ``window`` of the others, or all of them.

    Give it to `joint_attention` as ``past``, as ``store`` or as both. No method copies or changes keys or
    values, and one that raises leaves the cache as it was.
    """

    def __init__(self, window: int | None = None) -> None:
        if window is not None and require_integer("window", window) < 0:
            raise ValueError(f"window: got {window}; expected 0 or more pieces, or None for all")
        self._window = window
        # These lists are replaced and never changed, so a copy of the cache may share them.
        self._pinned: list[KV] = []
        self._rolling: list[KV] = []

    @property
    def window(self) -> int | None:
        return self._window

    def __iter__(self) -> Iterator[KV]:
        with using(self):
            return iter(self._pinned + self._rolling)

    def __len__(self) -> int:
        with using(self):
            return len(self._pinned) + len(self._rolling)

    def __getstate__(self) -> dict[str, Any]:
        with using(self):
            return dict(vars(self))

    def __repr__(self) -> str:
        pinned, rolling = ([piece.k.shape[1] for piece in part] for part in (self._pinned, self._rolling))
        return f"<KVCache of {pinned} pinned rows and {rolling} others, window={self._window}>"

    def pin(self, kv: KV) -> None:
        """Adds a piece that is never evicted or shifted, such as the prompt's."""
        with using(self, writes=True):
            self._require_compatible([kv])
            self._pinned = [*self._pinned, kv]

    def append(self, kv: KV) -> None:
        """Adds a piece, and evicts the oldest if there are then more than ``window``."""
        self.extend([kv])

    def extend(self, pieces: Iterable[KV]) -> None:
        """Appends all the pieces, or none."""
        pieces = list(pieces)
        with using(self, writes=True):
            self._require_compatible(pieces)
            rolling = self._rolling + pieces
            evicted = 0 if self._window is None else max(len(rolling) - self._window, 0)
            self._rolling = rolling[evicted:]

    def shift(self, rope: Rope) -> None:
        """Turns the keys of every piece that is not pinned by ``rope``, a rotation of one position.

        The turn is composed, in fp32, with any that a piece already waits for, and attention applies it.
        """
        require("rope", rope, Rope, "a Rope of one position")
        with using(self, writes=True):
            for piece in self._rolling:
                _require_shift_fits("rope", rope, piece.k)
            self._rolling = [
                KV(kv.k, kv.v, _compose(kv.shift, rope), kv.key_mask, kv.dense) for kv in self._rolling
            ]

    def clear(self) -> None:
        """Removes all pieces, the pinned ones too."""
        with using(self, writes=True):
            self._pinned, self._rolling = [], []

    def _contents(self) -> Sequence[KV | None]:
        return *self._pinned, None, *self._rolling

    def _restore(self, contents: Sequence[Any]) -> None:
        pinned = contents.index(None)
        self._pinned, self._rolling = list(contents[:pinned]), list(contents[pinned + 1 :])

    def _require_compatible(self, pieces: list[KV]) -> None:
        """Raises now for a piece that attention would reject later, when it could no longer be removed."""
        for piece in pieces:
            require("kv", piece, KV, "a KV")
            _require_consistent(piece)
            first = (self._pinned + self._rolling + pieces)[0]
            if _kind_of(piece.k) != _kind_of(first.k):
                raise ValueError(f"kv: is {_describe(piece.k)}, but the cache holds {_describe(first.k)}")
            if piece.v.shape[3] != first.v.shape[3]:
                raise ValueError(
                    f"v: has head dim {piece.v.shape[3]}, but the cache holds values of {first.v.shape[3]}"
                )


def _kind_of(x: Tensor) -> tuple[object, ...]:
    return x.shape[0], x.shape[2], x.shape[3], x.dtype, x.device


def _describe(x: Tensor) -> str:
    return f"[{x.shape[0]}, S, {x.shape[2]}, {x.shape[3]}] in {x.dtype} on {x.device}"


def _require_consistent(piece: KV) -> None:
    k, v, mask = piece.k, piece.v, piece.key_mask
    if (v.shape[:3], v.dtype, v.device) != (k.shape[:3], k.dtype, k.device):
        raise ValueError(
            f"v: is {_describe(v)} with S = {v.shape[1]}; "
            f"expected {_describe(k)} with S = {k.shape[1]}, like k, in all but the head dim"
        )
    if mask is not None:
        if mask.is_floating_point() or mask.dtype not in DTYPES:
            raise TypeError(f"key_mask: is {mask.dtype}; expected bool, uint8 or a signed integer")
        if tuple(mask.shape) not in ((k.shape[0], k.shape[1]), (1, k.shape[1])) or mask.device != k.device:
            raise ValueError(
                f"key_mask: is {list(mask.shape)} on {mask.device}; "
                f"expected {list(k.shape[:2])} on {k.device}"
            )
    if piece.shift is not None:
        _require_shift_fits("shift", piece.shift, k)


def _with_all_axes(table: Tensor) -> Tensor:
    """Returns a view of a RoPE table as ``[B, S, H, P]``."""
    return table[None, :, None] if table.dim() == 2 else table[:, :, None] if table.dim() == 3 else table


def _require_shift_fits(name: str, shift: Rope, k: Tensor) -> None:
    cos, sin = shift.cos, shift.sin
    if not cos.is_floating_point() or cos.dtype not in DTYPES or sin.dtype != cos.dtype:
        raise TypeError(f"{name}: cos is {cos.dtype} and sin is {sin.dtype}; expected one floating dtype")
    fits = 2 <= cos.dim() <= 4 and sin.shape == cos.shape and cos.device == sin.device == k.device
    if fits:
        samples, positions, heads, pairs = _with_all_axes(cos).shape
        fits = positions == 1 and samples in (1, k.shape[0]) and heads in (1, k.shape[2])
        fits = fits and 2 * pairs <= k.shape[3]
    if not fits:
        raise ValueError(
            f"{name}: has cos {list(cos.shape)} on {cos.device} and sin {list(sin.shape)} on {sin.device}; "
            f"expected one position, [1, P], [B, 1, P] or [B, 1, H, P], for keys of {_describe(k)}"
        )


def _compose(first: Rope | None, second: Rope) -> Rope:
    """The product of two rotations. Its tables are new, so the caller may overwrite its own."""
    if first is None:
        cos, sin = (table.to(torch.float32, copy=True) for table in (second.cos, second.sin))
        return Rope(to_keep(cos), to_keep(sin), second.layout)
    if (first.layout, first.cos.shape[-1]) != (second.layout, second.cos.shape[-1]):
        raise ValueError(
            f"rope: has {second.cos.shape[-1]} {second.layout} pairs, but a piece waits for a shift of "
            f"{first.cos.shape[-1]} {first.layout} pairs; they must agree"
        )
    tables = [table.float() for table in (first.cos, first.sin, second.cos, second.sin)]
    if first.cos.dim() != second.cos.dim():
        tables = [_with_all_axes(table) for table in tables]
    cos, sin, next_cos, next_sin = tables
    return Rope(
        to_keep(cos * next_cos - sin * next_sin), to_keep(sin * next_cos + cos * next_sin), second.layout
    )
