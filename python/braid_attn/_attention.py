"""Attention over one stream of tokens or several."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, overload

import torch
from torch import Tensor

from . import _ops
from ._autocast import autocast
from ._cache import KV, KVCache, require_store
from ._checks import require, require_causal, require_precision, require_scale, require_some, require_strided
from ._encoding import encode, encode_shifts
from ._ops.joint_problem import DROP, KEEP, KEEP_IN_CACHE
from ._range_mask import RangeMask, table_of
from ._stream import Stream, ropes_of

Mask = Tensor | RangeMask | Sequence[RangeMask]


def split_mask(mask: Mask | None, samples: int) -> tuple[Tensor | None, list[Tensor]]:
    """The dense mask, or the tables of the RangeMasks."""
    if mask is None:
        return None, []
    if isinstance(mask, Tensor):
        require_strided("mask", mask)
        return mask, []
    if isinstance(mask, RangeMask):
        return None, [table_of(mask)]
    expected = "a RangeMask, a list of one for each sample, or a 4-D tensor"
    require("mask", mask, (list, tuple), expected)
    for item in mask:
        require("mask", item, RangeMask, expected)
    if len(mask) != samples:
        raise ValueError(f"mask: got {len(mask)} RangeMasks for a batch of {samples}; expected one for each")
    return None, [table_of(item) for item in mask]


def _require_past(past: Iterable[KV]) -> list[KV]:
    require("past", past, Iterable, "an iterable of KV")
    pieces = []
    for piece in past:  # torch 2.6 cannot compile list(cache).
        require("past", piece, KV, "an iterable of KV")
        pieces.append(piece)
    return pieces


def _attend(
    streams: list[Stream],
    past: list[KV],
    mask: Mask | None,
    causal: bool,
    keep: list[int],
    scale: float | None,
    return_lse: bool,
    precision: str,
) -> list[Tensor]:
    """The results of the simplest op that can say all this."""
    pieces: list[KV | Stream] = [*past, *streams]
    transforms = [(stream.q_norm, ropes_of(stream)[0]) for stream in streams]
    transforms += [(None, None)] * len(past)
    transforms += [(stream.k_norm, ropes_of(stream)[1]) for stream in streams]
    plain = (
        autocast([stream.q for stream in streams]),
        autocast([piece.k for piece in pieces]),
        autocast([piece.v for piece in pieces]),
        *encode(transforms),
        scale,
        return_lse,
    )
    row_masks = [stream.query_mask for stream in streams] + [piece.key_mask for piece in pieces]
    is_open = mask is None and not causal and all(rows is None for rows in row_masks)
    if is_open and precision == "exact" and not (past or any(keep)):
        return _ops.attention(*plain)

    dense_mask, tables = split_mask(mask, streams[0].q.shape[0])
    shifts = encode_shifts([piece.shift for piece in past] + [None] * len(streams))
    masked = (*plain, row_masks, *shifts, [DROP] * len(past) + keep, causal, dense_mask)
    if precision == "8bit":
        return _ops.ranged_attention_8bit(*masked, tables) if tables else _ops.masked_attention_8bit(*masked)
    return _ops.ranged_attention(*masked, tables) if tables else _ops.masked_attention(*masked)


def _kept_pieces(streams: list[Stream], tensors: list[Tensor]) -> list[KV]:
    """``tensors`` are the k and v of each stream in turn."""
    pieces = []
    for index, stream in enumerate(streams):
        key_mask = None if stream.key_mask is None else stream.key_mask.to(torch.bool, copy=True)
        pieces.append(KV(tensors[2 * index].detach(), tensors[2 * index + 1].detach(), key_mask=key_mask))
    return pieces


@overload
def joint_attention(
    streams: Iterable[Stream],
    *,
    mask: Mask | None = ...,
    causal: bool = ...,
    past: Iterable[KV] = ...,
    store: list[KV] | KVCache | None = ...,
    scale: float | None = ...,
    return_lse: Literal[False] = ...,
    precision: str = ...,
) -> tuple[Tensor, ...]: ...
@overload
def joint_attention(
    streams: Iterable[Stream],
    *,
    mask: Mask | None = ...,
    causal: bool = ...,
    past: Iterable[KV] = ...,
    store: list[KV] | KVCache | None = ...,
    scale: float | None = ...,
    return_lse: Literal[True],
    precision: str = ...,
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]: ...
def joint_attention(
    streams: Iterable[Stream],
    *,
    mask: Mask | None = None,
    causal: bool = False,
    past: Iterable[KV] = (),
    store: list[KV] | KVCache | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    precision: str = "exact",
) -> tuple[Tensor, ...] | tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Every stream's queries attend to the keys of ``past`` and of all streams, with nothing concatenated.

    Keys are numbered through ``past`` and then the streams, and queries through the streams. A query sees the
    keys that all the masks allow.

    Args:
        streams: They share their batch, heads, head dims, dtype and device.
        mask: A `RangeMask`, a list of one for each sample, or a bool or additive tensor that broadcasts to
            ``[B, H, Sq, Sk]``, as in ``scaled_dot_product_attention``.
        causal: Hides the keys after each query, with the last query facing the last key.
        past: Cached keys and values, which are read where they lie.
        store: Receives a compact, detached `KV` for each stream with ``keep``, once the call has succeeded.
        scale: Multiplies the logits; ``D ** -0.5`` by default.
        return_lse: Also return the natural log of each softmax denominator.
        precision: ``"8bit"`` is faster, and errs by a few percent. It needs a Hopper GPU, 16-bit tensors and
            head dims up to 128, and has no gradient. What ``store`` receives is exact either way.

    Returns:
        One contiguous ``[B, Sq, H, Dv]`` output for each stream. With ``return_lse``, those and one fp32
        ``[B, H, Sq]`` LSE for each stream. A row with no key gives 0 and -inf.
    """
    streams = require_some("streams", streams, Stream)
    require_scale(scale)
    require_precision(precision)
    require_store(store)
    fate = DROP if store is None else KEEP_IN_CACHE if isinstance(store, KVCache) else KEEP
    keep = [fate if stream.keep else DROP for stream in streams]
    pieces = _require_past(past)
    results = _attend(streams, pieces, mask, require_causal(causal), keep, scale, return_lse, precision)

    count = len(streams)
    if store is not None:
        kept = results[2 * count if return_lse else count :]
        store.extend(_kept_pieces([stream for stream in streams if stream.keep], kept))
    outs = tuple(results[:count])
    return (outs, tuple(results[count : 2 * count])) if return_lse else outs


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Mask | None = ...,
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
    mask: Mask | None = ...,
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
    mask: Mask | None = None,
    key_mask: Tensor | None = None,
    query_mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    precision: str = "exact",
) -> Tensor | tuple[Tensor, Tensor]:
    """``softmax(q @ k.T * scale) @ v`` for each head: a `joint_attention` of one `Stream`.

    Returns:
        The ``[B, Sq, H, Dv]`` output. With ``return_lse``, that and the fp32 ``[B, H, Sq]`` LSE.
    """
    streams = [Stream(q, k, v, key_mask=key_mask, query_mask=query_mask)]
    if not return_lse:
        return joint_attention(streams, mask=mask, causal=causal, scale=scale, precision=precision)[0]
    outs, lses = joint_attention(
        streams, mask=mask, causal=causal, scale=scale, return_lse=True, precision=precision
    )
    return outs[0], lses[0]
