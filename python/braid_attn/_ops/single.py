"""The ops of attention over one q, k and v, in a batch or packed, and their backward passes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._checks import PRECISIONS
from .autograd import Arguments, Derivative, Gradients, or_zeros
from .call import NO_SHIFTS, NO_TRANSFORMS, new_like, new_lse, new_output
from .registration import define_op

if TYPE_CHECKING:
    from .._native import Problem

_NO_NORM = None, None


class _Single(NamedTuple):
    """With boundaries, the tensors have no axis of samples."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    causal: bool
    scale: float | None
    return_lse: bool
    before: int | None = None
    after: int | None = None
    softcap: float = 0.0
    deterministic: bool = False

    def allocate(self) -> list[Tensor]:
        out = new_output(self.q, self.v)
        return [out, new_lse(self.q)] if self.return_lse else [out]

    def problem(self, out: Tensor, *lses: Tensor) -> Problem:
        of_q, of_k = self.cu_seqlens_q, self.cu_seqlens_k
        segments = None if of_q is None or of_k is None else (of_q, of_k)
        return (
            ([self.q], [self.k], [self.v]),
            ([out], lses, (), ()),
            NO_TRANSFORMS,
            NO_SHIFTS,
            ((), self.causal, (), None, segments),
            (self.before, self.after, self.softcap),
            self.scale,
            PRECISIONS.index("exact"),
        )


def _allocate(*arguments: Any) -> list[Tensor]:
    return _Single(*arguments).allocate()


def _run(*arguments: Any) -> list[Tensor]:
    given = _Single(*arguments)
    results = given.allocate()
    _native.attention(given.problem(*results), given.q)
    return results


def _allocate_backward(*arguments: Any) -> list[Tensor]:
    return [new_like(x) for x in arguments[4:7]]


def _run_backward(
    out: Tensor, lse: Tensor, out_gradient: Tensor, lse_gradient: Tensor | None, *arguments: Any
) -> list[Tensor]:
    results = _allocate_backward(out, lse, out_gradient, lse_gradient, *arguments)
    given = _Single(*arguments)
    of_q, of_k, of_v = results
    _native.attention_backward(
        given.problem(out, lse),
        [(out_gradient, lse_gradient, of_q, _NO_NORM)],
        [(of_k, of_v, _NO_NORM)],
        given.deterministic or torch.are_deterministic_algorithms_enabled(),
        out,
    )
    return results


class _SingleDerivative(Derivative):
    def __init__(self, op: Callable[..., list[Tensor]]) -> None:
        self._op = op

    def forward(
        self, ctx: Any, run: Callable[..., Any], arguments: Arguments
    ) -> tuple[Any, Sequence[Tensor]]:
        given = _Single(*arguments)
        out, lse = run(*given._replace(return_lse=True)[: len(arguments)])
        return [out, lse] if given.return_lse else [out], (out, lse)

    def backward(
        self, arguments: Arguments, extras: Sequence[Tensor], gradients: Gradients, wanted: Mapping[str, Any]
    ) -> Mapping[str, Tensor]:
        out, lse = extras
        lse_gradient = gradients[1] if len(gradients) > 1 else None
        found = self._op(out, lse, or_zeros(gradients[0], out), lse_gradient, *arguments)
        return dict(zip("qkv", found, strict=True))


def _define(name: str, boundaries: str, more: str = "") -> tuple[Any, Any]:
    """An op, and that of its backward pass."""
    arguments = (
        f"Tensor q, Tensor k, Tensor v, {boundaries} cu_seqlens_q, {boundaries} cu_seqlens_k, bool causal, "
        f"float? scale, bool return_lse{more}"
    )
    results = "Tensor out, Tensor lse, Tensor out_gradient, Tensor? lse_gradient"
    backward = define_op(
        f"{name}_backward({results}, {arguments}) -> Tensor[]", _run_backward, _allocate_backward
    )
    return define_op(
        f"{name}({arguments}) -> Tensor[]", _run, _allocate, _SingleDerivative(backward)
    ), backward


varlen_attention, _ = _define("varlen_attention", "Tensor")
local_attention, local_attention_backward = _define(
    "local_attention", "Tensor?", ", SymInt? before, SymInt? after, float softcap, bool deterministic"
)
