"""Attention over one stream of tokens or several."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import torch
from torch import Tensor

from ._autocast import autocast, is_autocasting
from ._block_mask import BlockMask
from ._cache import KV, KVCache
from ._checks import (
    ITERABLES,
    require,
    require_activations,
    require_causal,
    require_optional,
    require_precision,
    require_rows,
    require_scale,
    require_softcap,
    require_some,
    require_sparse,
    require_strided,
    require_window,
    wrong_type,
)
from ._encoding import Encoded, Tables, encode, encode_shifts, untransformed
from ._ops import joint
from ._ops.problem import Problem
from ._ops.uncaptured_copy import to_keep
from ._range_mask import RangeMask, table_of
from ._recomputation import SEQUENCES, using
from ._stream import Stream, ropes_of
from ._transforms import Norm, Rope

if TYPE_CHECKING:
    from typing_extensions import Unpack

Mask = Tensor | BlockMask | RangeMask | Sequence[RangeMask]
Window = int | Sequence[int | None]
# q, k, v, their transforms, and the masks of the queries and of the keys, as a Problem lists them.
_Pieces = tuple[list[Tensor], list[Tensor], list[Tensor], Encoded, Tables | None, Tables | None]


class _Options(TypedDict, total=False):
    """The keyword arguments that the overloads share."""

    mask: Mask | None
    causal: bool
    window: Window | None
    scale: float | None
    softcap: float | None
    precision: str
    sparse: float | None


class _JointOptions(_Options, total=False):
    past: Iterable[KV] | None
    store: list[KV] | KVCache | None


class _SingleOptions(_Options, total=False):
    key_mask: Tensor | None
    query_mask: Tensor | None
    dense_rows: slice | None


def split_mask(
    mask: Tensor | RangeMask | Sequence[RangeMask] | None, samples: int
) -> tuple[Tensor | None, list[Tensor]]:
    """Returns the dense mask or None, and the tables of the RangeMasks."""
    if mask is None:
        return None, []
    if isinstance(mask, Tensor):
        require_strided("mask", mask)
        return mask, []
    if isinstance(mask, RangeMask):
        return None, [table_of(mask)]
    expected = "a RangeMask, a list of one for each sample, a BlockMask, or a 4-D tensor"
    require("mask", mask, (list, tuple), expected)
    for item in mask:
        require("mask", item, RangeMask, expected)
    if len(mask) != samples:
        raise ValueError(f"mask: got {len(mask)} RangeMasks for a batch of {samples}; expected one for each")
    return None, [table_of(item) for item in mask]


def require_past(past: Iterable[KV]) -> list[KV]:
    require("past", past, ITERABLES, "an iterable of KV")
    if isinstance(past, SEQUENCES):
        with using(past):
            return _require_pieces(past)
    pieces = _require_pieces(past)
    if isinstance(past, KVCache):
        return pieces
    with using(pieces):
        return pieces


def _require_pieces(past: Iterable[KV]) -> list[KV]:
    pieces = []
    for piece in past:  # torch 2.6 cannot compile list(cache).
        if not isinstance(piece, KV):
            raise wrong_type(f"past[{len(pieces)}]", piece, "a KV")
        pieces.append(piece)
    return pieces


def store_pieces(store: list[KV] | KVCache, pieces: list[KV]) -> None:
    if isinstance(store, KVCache):
        store.extend(pieces)
    else:
        with using(store, writes=True):
            store.extend(pieces)


def _attend(
    pieces: _Pieces,
    mask: Mask | None,
    causal: bool,
    window: Window | None,
    scale: float | None,
    softcap: float | None,
    return_lse: bool,
    precision: str,
    sparse: float | None,
    dense_rows: list[int] | None,
    past: Sequence[KV] = (),
    keep: list[bool] | None = None,
) -> list[Tensor]:
    """``pieces`` and ``keep`` must already include the pieces of ``past``."""
    q, k, v, (tables, kinds, eps), query_masks, key_masks = pieces
    scale = require_scale(scale)
    if is_autocasting(q[0]):
        q, k, v = autocast(q), autocast(k), autocast(v)
    # Only what differs from its default, as the host's time grows with every argument.
    options: dict[str, Any] = {}
    if isinstance(mask, BlockMask):
        options.update(block_indices=mask.indices, block_counts=mask.counts)
        options.update(block_shape=list(mask.block), key_blocks=mask.key_blocks)
    elif mask is not None:
        dense_mask, ranges = split_mask(mask, q[0].shape[0])
        options.update(mask=dense_mask, ranges=ranges or None)
    if causal is not False:
        options["causal"] = require_causal(causal)
    if window is not None:
        options["window_before"], options["window_after"] = require_window(window)
    if softcap is not None:
        options["softcap"] = require_softcap(softcap)
    if precision != "exact":
        require_precision(precision)
        options["precision"] = precision
    if sparse is not None or dense_rows is not None:
        options.update(sparse=require_sparse(sparse), dense_rows=dense_rows)
    if past:
        shifts = [piece.shift for piece in past] + [None] * len(q)
        options["shifts"], options["shift_layouts"] = encode_shifts(shifts)
    if keep is not None:
        options["keep"] = keep
    return joint.attention(
        Problem(q, k, v, tables, kinds, eps, scale, bool(return_lse), query_masks, key_masks, **options)
    )


def _unless_all_none(masks: Tables) -> Tables | None:
    """torch's dispatcher takes over a microsecond for each list that it passes on."""
    for mask in masks:
        if mask is not None:
            return masks
    return None


def flatten_streams(streams: list[Stream], past: Sequence[KV] = ()) -> _Pieces:
    q, k, v, query_masks, key_masks = [], [], [], [], []
    of_queries: list[tuple[Norm | None, Rope | None]] = []
    of_keys: list[tuple[Norm | None, Rope | None]] = []
    for piece in past:
        k.append(piece.k)
        v.append(piece.v)
        of_keys.append((None, None))
        key_masks.append(piece.key_mask)
    for stream in streams:
        q_rope, k_rope = ropes_of(stream)
        q.append(stream.q)
        k.append(stream.k)
        v.append(stream.v)
        of_queries.append((stream.q_norm, q_rope))
        of_keys.append((stream.k_norm, k_rope))
        query_masks.append(stream.query_mask)
        key_masks.append(stream.key_mask)
    return q, k, v, encode(of_queries + of_keys), _unless_all_none(query_masks), _unless_all_none(key_masks)


def _dense_rows(streams: list[Stream], past: Sequence[KV]) -> list[int]:
    """A slice of all rows or of none, for each query piece and then each key piece."""
    bounds: list[int] = []
    for dense in [x.dense for x in streams] + [x.dense for x in past] + [x.dense for x in streams]:
        bounds += require_rows("dense", slice(None if dense else 0))
    return bounds


def _kept_pieces(streams: list[Stream], tensors: list[Tensor]) -> list[KV]:
    """``tensors`` are the k and v of each stream in turn."""
    pieces = []
    for index, stream in enumerate(streams):
        key_mask = None if stream.key_mask is None else to_keep(stream.key_mask.to(torch.bool, copy=True))
        k, v = tensors[2 * index].detach(), tensors[2 * index + 1].detach()
        pieces.append(KV(k, v, key_mask=key_mask, dense=stream.dense))
    return pieces


@overload
def joint_attention(
    streams: Iterable[Stream], *, return_lse: Literal[False] = ..., **options: Unpack[_JointOptions]
) -> tuple[Tensor, ...]: ...
@overload
def joint_attention(
    streams: Iterable[Stream], *, return_lse: Literal[True], **options: Unpack[_JointOptions]
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]: ...
def joint_attention(
    streams: Iterable[Stream],
    *,
    mask: Mask | None = None,
    causal: bool = False,
    window: Window | None = None,
    past: Iterable[KV] | None = None,
    store: list[KV] | KVCache | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    precision: str = "exact",
    sparse: float | None = None,
) -> tuple[Tensor, ...] | tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Every stream's queries attend to the keys of ``past`` and of all streams, with nothing concatenated.

    Keys are numbered through ``past`` and then the streams, and queries through the streams. A query sees the
    keys that all the masks allow.

    Args:
        streams: They share their batch, heads, head dims, dtype and device.
        mask: A `BlockMask`; a `RangeMask`, or a list of one for each sample; or a bool or additive tensor
            that broadcasts to ``[B, H, Sq, Sk]``, as in ``scaled_dot_product_attention``.
        causal: Hides the keys after each query, with the last query facing the last key.
        window: ``(before, after)``: how many keys a query sees on each side of the one that it faces, as for
            ``causal``. ``None`` or -1 leaves a side open, and one integer serves both.
        past: Cached keys and values, which are read where they lie.
        store: Receives a compact, detached `KV` for each stream with ``keep``, once the call has succeeded.
        scale: Multiplies the logits; ``D ** -0.5`` by default.
        softcap: Turns each logit ``x`` into ``softcap * tanh(x / softcap)``, before ``mask`` is added.
        return_lse: Also return the natural log of each softmax denominator.
        precision: ``"8bit"`` is faster, and errs by a few percent. It takes 16-bit tensors and head dims up
            to 128, and no softcap or gradient. A call too short to gain runs exactly, as do all on the CPU.
            What ``store`` receives is exact.
        sparse: The share of the pairs of queries and keys to compute exactly, such as 0.15 for video.
            Summaries stand in for the rest, apart from ``dense`` streams. It takes head dims up to 128, and
            no ``mask``, ``causal``, ``window``, softcap or gradient. Under 8192 keys, a call runs exactly.

    Returns:
        One contiguous ``[B, Sq, H, Dv]`` output for each stream. With ``return_lse``, those and one fp32
        ``[B, H, Sq]`` LSE for each stream. A row with no key gives 0 and -inf.
    """
    streams = require_some("streams", streams, Stream)
    past = [] if past is None else require_past(past)
    keep = None
    if store is not None:
        require("store", store, (list, KVCache), "a list, a KVCache or None")
        keep = [False] * len(past) + [bool(stream.keep) for stream in streams]
    pieces = flatten_streams(streams, past)
    dense = None if sparse is None else _dense_rows(streams, past)
    results = _attend(
        pieces, mask, causal, window, scale, softcap, return_lse, precision, sparse, dense, past, keep
    )

    count = len(streams)
    if store is not None:
        kept = results[2 * count if return_lse else count :]
        store_pieces(store, _kept_pieces([stream for stream in streams if stream.keep], kept))
    outs = tuple(results[:count])
    return (outs, tuple(results[count : 2 * count])) if return_lse else outs


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = ..., **options: Unpack[_SingleOptions]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[_SingleOptions]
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
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    precision: str = "exact",
    sparse: float | None = None,
    dense_rows: slice | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """``softmax(q @ k.T * scale) @ v`` for each head: a `joint_attention` of one `Stream`.

    Args:
        dense_rows: In self-attention, the rows that ``sparse`` leaves exact, as it does a ``dense`` stream.

    Returns:
        The ``[B, Sq, H, Dv]`` output. With ``return_lse``, that and the fp32 ``[B, H, Sq]`` LSE.
    """
    require_activations("q", q)
    require_activations("k", k)
    require_activations("v", v)
    require_optional("key_mask", key_mask)
    require_optional("query_mask", query_mask)
    query_masks: Tables | None = None if query_mask is None else [query_mask]
    key_masks: Tables | None = None if key_mask is None else [key_mask]
    pieces = [q], [k], [v], untransformed(), query_masks, key_masks
    dense = None if dense_rows is None else 2 * require_rows("dense_rows", dense_rows)
    if dense is not None and q.shape[1] != k.shape[1]:
        raise ValueError(
            f"dense_rows: came with {q.shape[1]} queries and {k.shape[1]} keys; expected self-attention, "
            "or else a dense Stream in joint_attention"
        )
    results = _attend(pieces, mask, causal, window, scale, softcap, return_lse, precision, sparse, dense)
    return (results[0], results[1]) if return_lse else results[0]
