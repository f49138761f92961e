"""Norms and rotary embeddings, as descriptions that Braid's kernels apply on the way in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

from ._checks import require_number, require_tensor, wrong_type


def _require_affine(name: str, value: object) -> None:
    if value is not None and not isinstance(value, torch.Tensor):
        raise wrong_type(name, value, "a tensor or None")


def _require_eps(norm: RMSNorm | LayerNorm) -> None:
    if not isinstance(norm.eps, (float, int)):
        object.__setattr__(norm, "eps", require_number("eps", norm.eps))


@dataclass(frozen=True, eq=False)
class RMSNorm:
    """``x / sqrt(mean(x ** 2) + eps) * weight``, in fp32.

    A weight of shape ``[D]`` or ``None`` normalises each head alone; ``[H * D]`` normalises across heads.
    """

    weight: torch.Tensor | None
    eps: float

    def __post_init__(self) -> None:
        _require_affine("weight", self.weight)
        _require_eps(self)


@dataclass(frozen=True, eq=False)
class LayerNorm:
    """``(x - mean(x)) / sqrt(var(x) + eps) * weight + bias``, in fp32.

    ``weight`` and ``bias`` are ``[D]`` to normalise each head alone, or ``[H * D]`` to normalise across
    heads. Either may be ``None``; if both are, each head is normalised alone.
    """

    weight: torch.Tensor | None
    bias: torch.Tensor | None
    eps: float

    def __post_init__(self) -> None:
        _require_affine("weight", self.weight)
        _require_affine("bias", self.bias)
        _require_eps(self)


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns pairs of channels: ``(x, y) -> (x * cos - y * sin, x * sin + y * cos)``.

    The tables are ``[S, P]``, ``[B, S, P]`` or ``[B, S, H, P]``, with one entry for each of ``P`` pairs, in
    any floating dtype and with any strides. ``B`` and ``H`` may be 1. Pair ``p`` is channels ``2p, 2p + 1``
    in the ``"interleaved"`` layout and ``p, p + P`` in the ``"half"`` layout. Channels from ``2P`` on pass
    through.
    """

    cos: torch.Tensor
    sin: torch.Tensor
    layout: Literal["interleaved", "half"] = "interleaved"

    def __post_init__(self) -> None:
        require_tensor("cos", self.cos)
        require_tensor("sin", self.sin)
        if self.layout not in ("interleaved", "half"):
            raise ValueError(f"layout: got {self.layout!r}; expected 'interleaved' or 'half'")

    @classmethod
    def from_complex(cls, freqs: torch.Tensor) -> Rope:
        """The interleaved rotation that multiplies pairs by the complex table ``freqs``."""
        require_tensor("freqs", freqs)
        if not freqs.is_complex():
            raise TypeError(f"freqs: is {freqs.dtype}; expected a complex dtype")
        parts = torch.view_as_real(freqs.resolve_conj())
        return cls(parts[..., 0], parts[..., 1])


Norm = RMSNorm | LayerNorm


def require_norm(name: str, norm: object) -> None:
    if norm is not None and not isinstance(norm, (RMSNorm, LayerNorm)):
        raise wrong_type(name, norm, "a braid RMSNorm or LayerNorm, or None")


def require_rope(name: str, rope: object) -> None:
    if rope is not None and not isinstance(rope, Rope):
        raise wrong_type(name, rope, "a Rope or None")
