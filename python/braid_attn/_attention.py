"""Attention over one stream of tokens or several."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Literal, overload

import torch
from torch import Tensor

from . import _ops
from ._checks import require, require_activations, require_some
from ._encoding import encode
from ._transforms import Norm, Rope, require_norm, require_rope


@dataclass(frozen=True, eq=False)
class Stream:
    """One kind of token, such as text or image, in a joint attention.

    Attributes:
        q: ``[B, Sq, H, D]``.
        k: ``[B, Sk, Hkv, D]``, where ``Hkv`` divides ``H``. ``Sq`` and ``Sk`` may differ, or be 0.
        v: The shape of ``k``.
        q_norm: Applied to ``q`` before the rotation.
        k_norm: Applied to ``k`` before the rotation.
        rope: One rotation for both ``q`` and ``k``, or a pair ``(q_rope, k_rope)``.
        key_mask: Not implemented; must be ``None``.
        query_mask: Not implemented; must be ``None``.
        keep: Whether a call's ``store`` receives this stream's keys and values.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    _: KW_ONLY
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    rope: Rope | tuple[Rope | None, Rope | None] | None = None
    key_mask: Tensor | None = None
    query_mask: Tensor | None = None
    keep: bool = True

    def __post_init__(self) -> None:
        require_activations("q", self.q)
        require_activations("k", self.k)
        require_activations("v", self.v)
        require_norm("q_norm", self.q_norm)
        require_norm("k_norm", self.k_norm)
        for rope in _ropes(self):
            require_rope("rope", rope)


def _ropes(stream: Stream) -> tuple[Rope | None, Rope | None]:
    if not isinstance(stream.rope, (tuple, list)):
        return stream.rope, stream.rope
    if len(stream.rope) != 2:
        raise ValueError(f"rope: got {len(stream.rope)} items; expected a Rope or a pair (q_rope, k_rope)")
    return stream.rope[0], stream.rope[1]


def _autocast(tensors: list[Tensor]) -> list[Tensor]:
    """Casts as ``scaled_dot_product_attention`` does under autocast."""
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return [x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors]


def _refuse_if(given: bool, name: str, accepted: str) -> None:
    if given:
        raise NotImplementedError(f"{name}: was given, but is not implemented; only {accepted} is accepted")


@overload
def joint_attention(
    streams: Iterable[Stream],
    *,
    mask: Tensor | None = ...,
    causal: bool = ...,
    past: Iterable[object] = ...,
    store: object = ...,
    scale: float | None = ...,
    return_lse: Literal[False] = ...,
    precision: str = ...,
) -> tuple[Tensor, ...]: ...
@overload
def joint_attention(
    streams: Iterable[Stream],
    *,
    mask: Tensor | None = ...,
    causal: bool = ...,
    past: Iterable[object] = ...,
    store: object = ...,
    scale: float | None = ...,
    return_lse: Literal[True],
    precision: str = ...,
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]: ...
def joint_attention(
    streams: Iterable[Stream],
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    past: Iterable[object] = (),
    store: object = None,
    scale: float | None = None,
    return_lse: bool = False,
    precision: str = "exact",
) -> tuple[Tensor, ...] | tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Every stream's queries attend to the keys of all streams, with nothing concatenated.

    Args:
        streams: They share their batch, heads, head dim, dtype and device.
        scale: Multiplies the logits; ``D ** -0.5`` by default.
        return_lse: Also return the natural log of each softmax denominator.
        mask, causal, past, store, precision: Not implemented; any but the default raises.

    Returns:
        One contiguous ``[B, Sq, H, D]`` output for each stream. With ``return_lse``, those and one fp32
        ``[B, H, Sq]`` LSE for each stream. A row with no key gives 0 and -inf.
    """
    streams = require_some("streams", streams, Stream)
    require("scale", scale, (float, int, torch.SymFloat, type(None)), "a number or None")
    require("past", past, Iterable, "an iterable")
    if precision not in ("exact", "8bit"):
        raise ValueError(f"precision: got {precision!r}; expected 'exact'")
    _refuse_if(precision != "exact", "precision", "'exact'")
    _refuse_if(mask is not None, "mask", "None")
    _refuse_if(causal, "causal", "False")
    _refuse_if(len(tuple(past)) > 0, "past", "()")
    _refuse_if(store is not None, "store", "None")
    for stream in streams:
        _refuse_if(stream.key_mask is not None, "key_mask", "None")
        _refuse_if(stream.query_mask is not None, "query_mask", "None")

    transforms = [(stream.q_norm, _ropes(stream)[0]) for stream in streams]
    transforms += [(stream.k_norm, _ropes(stream)[1]) for stream in streams]
    results = _ops.attention(
        _autocast([stream.q for stream in streams]),
        _autocast([stream.k for stream in streams]),
        _autocast([stream.v for stream in streams]),
        *encode(transforms),
        scale,
        return_lse,
    )
    outs = tuple(results[: len(streams)])
    return (outs, tuple(results[len(streams) :])) if return_lse else outs


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = ...,
    key_mask: Tensor | None = ...,
    query_mask: Tensor | None = ...,
    causal: bool = ...,
    scale: float | None = ...,
    return_lse: Literal[False] = ...,
    precision: str = ...,
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = ...,
    key_mask: Tensor | None = ...,
    query_mask: Tensor | None = ...,
    causal: bool = ...,
    scale: float | None = ...,
    return_lse: Literal[True],
    precision: str = ...,
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    key_mask: Tensor | None = None,
    query_mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    precision: str = "exact",
) -> Tensor | tuple[Tensor, Tensor]:
    """``softmax(q @ k.T * scale) @ v`` for each head: a `joint_attention` of one `Stream`.

    Returns:
        The ``[B, Sq, H, D]`` output. With ``return_lse``, that and the fp32 ``[B, H, Sq]`` LSE.
    """
    streams = [Stream(q, k, v, key_mask=key_mask, query_mask=query_mask)]
    if not return_lse:
        return joint_attention(streams, mask=mask, causal=causal, scale=scale, precision=precision)[0]
    outs, lses = joint_attention(
        streams, mask=mask, causal=causal, scale=scale, return_lse=True, precision=precision
    )
    return outs[0], lses[0]
