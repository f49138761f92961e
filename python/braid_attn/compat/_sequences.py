"""Attention between sequences that lie in a batch or packed, and may use only some of their rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _ops
from .._checks import require_optional, require_strided
from ._options import Options


def require_one_each(name: str, values: Tensor | None, count: int) -> None:
    require_optional(name, values)
    if values is not None and (values.shape != (count,) or values.is_floating_point()):
        raise ValueError(
            f"{name}: is {values.dtype} {list(values.shape)}; expected {count} integers, one a sequence"
        )


def unstack(name: str, x: Tensor, count: int) -> tuple[Tensor, ...]:
    require_strided(name, x)
    if x.dim() < 4 or x.shape[-3] != count:
        raise ValueError(f"{name}: has shape {list(x.shape)}; expected [..., {count}, H, D]")
    return x.unbind(-3)


@dataclass(frozen=True)
class Sequences:
    """Where the sequences lie in a tensor: ``[B, S, H, D]``, or with boundaries, ``[total, H, D]``."""

    boundaries: Tensor | None = None
    used: Tensor | None = None  # Each ends after this many of its rows.
    skipped: Tensor | None = None  # Each begins after this many.
    longest: int | None = None

    def check(self, name: str, x: Tensor) -> None:
        require_strided(name, x)
        require_optional("cu_seqlens", self.boundaries)
        rank, expected = (4, "[B, S, H, D]") if self.boundaries is None else (3, "[total, H, D]")
        if x.dim() != rank:
            raise ValueError(f"{name}: has shape {list(x.shape)}; expected {expected}")
        require_one_each(f"the used lengths of {name}", self.used, self.count(x))
        require_one_each(f"the left padding of {name}", self.skipped, self.count(x))

    def count(self, x: Tensor) -> int:
        return x.shape[0] if self.boundaries is None else self.boundaries.shape[0] - 1

    def packed(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1) if self.boundaries is None else x

    def edges(self, x: Tensor) -> Tensor:
        """The boundaries, once ``x`` is packed."""
        if self.boundaries is None:
            return torch.arange(x.shape[0] + 1, device=x.device) * x.shape[1]
        return self.boundaries.long()

    def spans(self, x: Tensor) -> Tensor:
        """``[N, 2]``: the first of those rows that each sequence uses, and their end."""
        edges = self.edges(x)
        first, end = edges[:-1], edges[1:]
        stops = end if self.used is None else (first + self.used).clamp(first, end)
        starts = first if self.skipped is None else (first + self.skipped).clamp(first, stops)
        return torch.stack([starts, stops], 1)


def _cut_into_chunks(queries: Tensor, keys: Tensor, chunk: int, longest: int) -> tuple[Tensor, Tensor]:
    """In each chunk, as in the whole, the last query faces the last key."""
    offsets = torch.arange((longest + chunk - 1) // chunk + 1, device=keys.device) * chunk
    key_cuts = torch.minimum(keys[:, :1] + offsets, keys[:, 1:])
    return torch.maximum(key_cuts - keys[:, 1:] + queries[:, 1:], queries[:, :1]), key_cuts


def _with_gaps(query_cuts: Tensor, key_cuts: Tensor) -> tuple[Tensor, Tensor]:
    """The rows between two sequences become a segment with no keys, and one with no queries."""
    return (
        torch.cat([query_cuts, query_cuts[:, :1].roll(-1, 0)], 1).flatten(),
        torch.cat([key_cuts, key_cuts[:, -1:]], 1).flatten(),
    )


class Problem:
    """Lowers all that to a plain batch or to segments, without reading the device's memory."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: Options,
        queries: Sequences | None = None,
        keys: Sequences | None = None,
    ) -> None:
        queries, keys = queries or Sequences(), keys or Sequences()
        for name, x, sequences in (("q", q, queries), ("k", k, keys), ("v", v, keys)):
            sequences.check(name, x)
        if queries.count(q) != keys.count(k) or k.shape[:-1] != v.shape[:-1]:
            raise ValueError(
                f"k, v: have shapes {list(k.shape)} and {list(v.shape)}, and {keys.count(k)} sequences; "
                f"expected the same rows and heads in both, and as many sequences as q, {queries.count(q)}"
            )
        self._shapes = q.shape, k.shape, v.shape
        self._options = options
        self._boundaries = queries.boundaries, keys.boundaries
        is_whole = queries.used is None and keys.used is None and keys.skipped is None
        if q.dim() != k.dim() or (queries.count(q) > 0 and (options.chunk > 0 or not is_whole)):
            cuts = queries.spans(q), keys.spans(k)
            if options.chunk > 0:
                longest = k.shape[-3] if keys.longest is None else keys.longest
                cuts = _cut_into_chunks(*cuts, options.chunk, longest)
            self._boundaries = _with_gaps(*cuts)
            q, k, v = queries.packed(q), keys.packed(k), keys.packed(v)
        self._tensors = q, k, v

    def attend(self) -> tuple[Tensor, Tensor]:
        """The output and the LSE, each laid out as for ``q``."""
        out, lse = _ops.local_attention(*self._arguments())
        if not self._has_packed_a_batch():
            return out, lse
        batch = self._shapes[0][:2]
        return out.unflatten(0, batch), lse.unflatten(1, batch).transpose(0, 1).contiguous()

    def differentiate(
        self, out: Tensor, lse: Tensor, out_gradient: Tensor, targets: tuple[Tensor | None, ...]
    ) -> Tensor:
        """Writes the gradients of q, k and v. ``out`` and ``lse`` may be those over more keys than these.

        Returns:
            Each row's product of its output with that output's gradient, laid out as the LSE.
        """
        with torch.no_grad():
            deltas: Tensor = torch.linalg.vecdot(out.float(), out_gradient.float()).transpose(-1, -2)
            if self._has_packed_a_batch():
                out, out_gradient, lse = (
                    out.flatten(0, 1),
                    out_gradient.flatten(0, 1),
                    lse.transpose(0, 1).flatten(1),
                )
            gradients = _ops.local_attention_backward(out, lse, out_gradient, None, *self._arguments())
            for target, gradient, shape in zip(targets, gradients, self._shapes, strict=True):
                if target is not None:
                    target.copy_(gradient.view(shape))
        return deltas

    def _has_packed_a_batch(self) -> bool:
        return self._tensors[0].dim() < len(self._shapes[0])

    def _arguments(self) -> tuple[Any, ...]:
        given = self._options
        limits = given.before, given.after, given.softcap
        return (
            *self._tensors,
            *self._boundaries,
            given.causal,
            given.scale,
            True,
            *limits,
            given.deterministic,
        )
