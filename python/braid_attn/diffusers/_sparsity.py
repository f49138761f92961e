"""Each layer's sparsity, and whether a call can use it. It is kept on the layer, as the precision is."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._checks import MAX_SPARSE_HEAD_DIM
from .._interception import count_fallback, is_differentiating
from .._recomputation import running_checkpoints
from .._stream import Stream
from ..compat._sdpa_support import is_causal_bias, needs_gradient
from ._exact import is_held_exact
from ._model_call import ModelCall
from ._plan import AnyOrder
from ._schedule import DENSE, SPARSE
from ._sharding import JointRows, SparseRows, part_of
from ._text_rows import TextRows

UNKNOWN_TEXT = "it is not known which of its rows are text"
TEXT_IN_KEYS = "a call's queries and keys are different rows, with text among them"

_ATTRIBUTE, _REASON_ATTRIBUTE = "_braid_sparsity", "_braid_why_exact"


@dataclasses.dataclass(frozen=True)
class Sparsity:
    share: float
    call: ModelCall
    needs_text_rows: bool  # Whether the model's text is among the rows of its self-attention.

    @property
    def text_rows(self) -> TextRows | None:
        return self.call.text_rows


def sparsity_of(layer: Any) -> Sparsity | None:
    return getattr(layer, _ATTRIBUTE, None)


def set_sparsity(layer: Any, sparsity: Sparsity) -> None:
    setattr(layer, _ATTRIBUTE, sparsity)


def set_exact(layer: Any, reason: str | None = None) -> None:
    """There is a reason if the layer was to be sparse."""
    for name in (_ATTRIBUTE, _REASON_ATTRIBUTE):
        vars(layer).pop(name, None)
    if reason is not None:
        setattr(layer, _REASON_ATTRIBUTE, reason)


def sparsity_note(layer: Any) -> str:
    """What the report adds for a layer."""
    sparsity, reason = sparsity_of(layer), vars(layer).get(_REASON_ATTRIBUTE)
    if sparsity is not None:
        return f"; sparse at {sparsity.share:g}"
    return "" if reason is None else f"; exact, since {reason}"


def stay_exact(reason: str) -> None:
    count_fallback(reason, "runs a sparse layer exactly", topic="sparse: ")


def sparsity_now(layer: Any) -> Sparsity | None:
    """For a call made now."""
    sparsity = sparsity_of(layer)
    if sparsity is None or is_held_exact(layer):
        return None
    verdict = SPARSE if sparsity.call.schedule is None else sparsity.call.verdict
    if verdict not in (DENSE, SPARSE):
        stay_exact(verdict)
    return sparsity if verdict == SPARSE else None


def is_key_mask(mask: Tensor, keys: int) -> bool:
    """Whether a mask that broadcasts to ``[..., H, Sq, Sk]`` hides the same keys from all of a sample."""
    if is_causal_bias(mask) or mask.dtype != torch.bool or mask.dim() == 0 or mask.shape[-1] != keys:
        return False
    axes = range(max(mask.dim() - 3, 0), mask.dim() - 1)
    return all([mask.shape[axis] == 1 or mask.stride(axis) == 0 for axis in axes])  # noqa: C419 (for Dynamo)


def _will_be_differentiated(tensors: Sequence[Tensor]) -> bool:
    """A reentrant checkpoint runs its forward pass without gradients."""
    if torch.is_grad_enabled() or is_dynamo_compiling() or is_differentiating():
        return needs_gradient(tensors)
    return bool(running_checkpoints())


def reason_to_be_exact(tensors: Sequence[Tensor], *, takes_mask: bool, knows_text: bool) -> str | None:
    """``tensors`` are a q, a k and a v, and then any others that the call reads."""
    if _will_be_differentiated(tensors):
        return "a call needs gradients"
    if max(tensors[0].shape[-1], tensors[2].shape[-1]) > MAX_SPARSE_HEAD_DIM:
        return f"a head dim is above {MAX_SPARSE_HEAD_DIM}"
    if not takes_mask:
        return "a call has a mask other than a bool for each key"
    return None if knows_text else UNKNOWN_TEXT


def _tensors_of(stream: Stream) -> list[Tensor]:
    norms = [norm for norm in (stream.q_norm, stream.k_norm) if norm is not None]
    return [stream.q, stream.k, stream.v, *[norm.weight for norm in norms if norm.weight is not None]]


def _with_key_mask(streams: list[Stream], mask: Tensor) -> list[Stream]:
    parts = mask[:, 0, 0].expand(streams[0].k.shape[0], -1).split([each.k.shape[1] for each in streams], 1)
    return [part_of(each, slice(None), part) for each, part in zip(streams, parts, strict=True)]


def sparse_rows(
    sparsity: Sparsity | None, rows: JointRows, streams: list[Stream], text: int | None = None
) -> SparseRows | None:
    """For a layer whose rows are divided among ranks. ``text`` is as for `sparse_streams`."""
    if sparsity is None:
        return None
    place: int | TextRows | None = sparsity.text_rows if len(rows.sequences) == 1 else text
    if isinstance(rows.sequences, AnyOrder):
        stay_exact(UNKNOWN_TEXT)
        return None
    if text is None and "text" in rows.sequences:
        place = rows.sequences.index("text")
    tensors = [x for stream in streams for x in _tensors_of(stream)]
    knows_text = place is not None or not sparsity.needs_text_rows
    if reason := reason_to_be_exact(tensors, takes_mask=True, knows_text=knows_text):
        stay_exact(reason)
        return None
    return SparseRows(sparsity.share, place)


def sparse_streams(
    sparsity: Sparsity, streams: list[Stream], mask: Tensor | None, text: int | None
) -> list[Stream] | None:
    """The streams of a sparse call, which takes no mask, or None. A single one may become two.

    ``text`` is the index of the stream of text, if there is one.
    """
    reason = reason_to_be_exact(
        [x for stream in streams for x in _tensors_of(stream)],
        takes_mask=mask is None or is_key_mask(mask, sum([each.k.shape[1] for each in streams])),
        knows_text=text is not None or sparsity.text_rows is not None or not sparsity.needs_text_rows,
    )
    if reason is not None:
        stay_exact(reason)
        return None
    if mask is not None:
        streams = _with_key_mask(streams, mask)
    if text is not None:
        return [*streams[:text], part_of(streams[text], slice(None), dense=True), *streams[text + 1 :]]
    if sparsity.text_rows is None:
        return streams
    is_first, rows = sparsity.text_rows.is_first, sparsity.text_rows.among(streams[0].q.shape[1])
    boundary = rows.stop if is_first else rows.start
    return [
        part_of(streams[0], slice(boundary), dense=is_first),
        part_of(streams[0], slice(boundary, None), dense=not is_first),
    ]
