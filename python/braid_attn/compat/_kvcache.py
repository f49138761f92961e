"""Attention to a cache of fixed capacity, after appending to it in place."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .._checks import require_integer, require_strided
from ._options import Options
from ._problem import Problem
from ._rotation import Rotation, locate
from ._sequences import Sequences, require_one_each


def rotation_of(cos: Tensor | None, sin: Tensor | None, interleaved: bool) -> Rotation | None:
    if cos is None and sin is None:
        return None
    if cos is None or sin is None:
        raise ValueError("rotary_cos, rotary_sin: got only one of them; expected both or neither")
    return Rotation(cos, sin, interleaved)


@dataclass(frozen=True)
class Cache:
    k: Tensor
    v: Tensor
    lengths: Tensor | int | None  # The left padding counts.
    slots: Tensor | None  # Which of its samples each sequence has.
    left_padding: Tensor | None


@dataclass(frozen=True)
class Update:
    """New rows for a cache, if there are any."""

    k: Tensor | None
    v: Tensor | None
    rotation: Rotation | None = None  # Of these keys, and of the queries.
    boundaries: Tensor | None = None
    positions: Tensor | None = None  # Where each sequence's rotation starts, if not at its length.


def _require_like(name: str, x: Tensor, cache: Tensor) -> None:
    require_strided(name, x)
    if (x.dtype, x.device, x.shape[-2:]) != (cache.dtype, cache.device, cache.shape[-2:]):
        raise ValueError(
            f"{name}: is {x.dtype} {list(x.shape)} on {x.device}; expected it to end like the cache, "
            f"which is {cache.dtype} {list(cache.shape)} on {cache.device}"
        )


class _OpenCache:
    """A cache, as one call's sequences see it."""

    def __init__(self, cache: Cache, count: int) -> None:
        Sequences().check("k_cache", cache.k)
        Sequences().check("v_cache", cache.v)
        if cache.k.shape[:3] != cache.v.shape[:3]:
            raise ValueError(
                f"v_cache: has shape {list(cache.v.shape)}; "
                f"expected it to begin like k_cache, {list(cache.k.shape)}"
            )
        samples, self.capacity = cache.k.shape[:2]
        self.cache, self.count = cache, count
        require_one_each("cache_batch_idx", cache.slots, count)
        require_one_each("cache_leftpad", cache.left_padding, count)
        if cache.slots is None and samples < count:
            raise ValueError(f"k_cache: has {samples} samples; expected one for each of {count} sequences")
        slots = torch.arange(count, device=cache.k.device) if cache.slots is None else cache.slots
        self.slots = slots.long().clamp(0, samples - 1)

        lengths = self.capacity if cache.lengths is None else cache.lengths
        if not isinstance(lengths, Tensor):
            lengths = slots.new_full((count,), require_integer("cache_seqlens", lengths))
        require_one_each("cache_seqlens", lengths, count)
        self.lengths = lengths.long().clamp(0, self.capacity)

    def require_room(self, added: Tensor | int) -> None:
        """Where the lengths are on a GPU, this cannot know, and rows beyond the capacity are dropped."""
        lengths = self.capacity if self.cache.lengths is None else self.cache.lengths
        if isinstance(added, Tensor) and not added.is_cpu:
            added = 0
        needed = torch.as_tensor(lengths + added)
        if needed.is_cpu and needed.numel() > 0 and int(needed.max()) > self.capacity:
            raise ValueError(
                f"cache_seqlens: needs {int(needed.max())} rows, with any new ones; there are {self.capacity}"
            )

    def append(self, k: Tensor, v: Tensor, update: Update, positions: Tensor) -> None:
        layout = Sequences(update.boundaries)
        edges = layout.edges(k)
        k, v = layout.packed(k), layout.packed(v)
        if len(k) == 0 or self.capacity == 0:
            return

        # A row that is to be dropped repeats another's write, or writes what is there already.
        rows = torch.arange(len(k), device=k.device).clamp(edges[0], edges[-1] - 1)
        sequences, places = locate(edges, rows)
        lengths = self.lengths[sequences]
        targets = self.slots[sequences], (lengths + places).clamp(0, self.capacity - 1)
        places = targets[1] - lengths
        is_new = ((places >= 0) & (places < edges.diff()[sequences]))[:, None, None]
        sources = (edges[sequences] + places).clamp(0, len(k) - 1)
        k, v = k[sources], v[sources]
        if update.rotation is not None:
            k = update.rotation.apply(k, positions[sequences] + places)
        for cache, new in ((self.cache.k, k), (self.cache.v, v)):
            cache[targets] = torch.where(is_new, new, cache[targets])
        self.lengths = self.lengths + edges.diff()

    def attend(self, q: Tensor, queries: Sequences, options: Options) -> tuple[Tensor, Tensor]:
        cache = self.cache
        k, v = (x[: self.count] if cache.slots is None else x[self.slots] for x in (cache.k, cache.v))
        return Problem(q, k, v, options, queries, Sequences(None, self.lengths, cache.left_padding)).attend()


def _rotate_queries(
    q: Tensor, queries: Sequences, rotation: Rotation, positions: Tensor, in_order: bool
) -> Tensor:
    """Unless they are in order, all of a sequence's queries stand at its first new position."""
    rows = queries.packed(q)
    sequences, places = locate(queries.edges(q), torch.arange(len(rows), device=q.device))
    return rotation.apply(rows, positions[sequences] + (places if in_order else 0)).view(q.shape)


@torch.no_grad()
def attend_to_cache(
    q: Tensor, cache: Cache, update: Update, options: Options, queries: Sequences
) -> tuple[Tensor, Tensor]:
    """Every argument is checked before the cache is written."""
    queries.check("q", q)
    opened = _OpenCache(cache, queries.count(q))
    if update.k is None or update.v is None:
        if update.k is not None or update.v is not None or update.rotation is not None:
            raise ValueError("k, v: one or both are None; expected both, if there is either or a rotation")
        opened.require_room(0)
        return opened.attend(q, queries, options)

    layout = Sequences(update.boundaries)
    for name, new, kept in (("k", update.k, cache.k), ("v", update.v, cache.v)):
        layout.check(name, new)
        _require_like(name, new, kept)
    if layout.count(update.k) != opened.count or update.k.shape[:-1] != update.v.shape[:-1]:
        raise ValueError(
            f"k, v: have shapes {list(update.k.shape)} and {list(update.v.shape)}; "
            f"expected the same rows in both, of {opened.count} sequences"
        )
    opened.require_room(update.k.shape[1] if update.boundaries is None else update.boundaries.diff())
    require_one_each("rotary_seqlens", update.positions, opened.count)
    no_queries = queries.packed(q)[None, :0]
    Problem(no_queries, cache.k[:1], cache.v[:1], options).attend()  # Raises if q does not fit the cache.

    positions = opened.lengths if update.positions is None else update.positions
    if update.rotation is not None:
        if len(update.rotation.cos) < opened.capacity:
            raise ValueError(
                f"rotary_cos: has {len(update.rotation.cos)} positions; "
                f"expected the cache's {opened.capacity}"
            )
        q = _rotate_queries(q, queries, update.rotation, positions, options.is_local)
    opened.append(update.k, update.v, update, positions)
    return opened.attend(q, queries, options)
