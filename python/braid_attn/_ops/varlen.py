"""The op of attention over a packed batch, and its backward pass."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .autograd import Arguments, Derivative, Gradients, or_zeros
from .call import Call, new_lse, new_output
from .registration import define_op

if TYPE_CHECKING:
    from .._native import Problem, View

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, bool causal, float? scale, "
    "bool return_lse"
)
_NO_NORM = None, None


def _one_sample(call: Call, name: str, tensor: Tensor) -> View:
    address, dtype, shape, strides = call.view(name, tensor)
    return address, dtype, (1, *shape), (0, *strides)


class _Packed(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    causal: bool
    scale: float | None
    return_lse: bool

    def problem(self, call: Call, out: Tensor, lse: Tensor | None = None) -> Problem:
        q, k, v = (_one_sample(call, name, x) for name, x in zip("qkv", self[:3], strict=True))
        lse_view = None if lse is None else _one_sample(call, "lse", lse)
        queries = q, (None, None), _one_sample(call, "out", out), lse_view, None
        segments = call.view("cu_seqlens_q", self.cu_seqlens_q), call.view("cu_seqlens_k", self.cu_seqlens_k)
        return (
            [queries],
            [(k, v, (None, None), None, None, None)],
            self.scale,
            (self.causal, (), None, segments),
        )


def _allocate(*arguments: Any) -> list[Tensor]:
    given = _Packed(*arguments)
    out = new_output(given.q, given.v)
    return [out, new_lse(given.q)] if given.return_lse else [out]


def _run(*arguments: Any) -> list[Tensor]:
    results = _allocate(*arguments)
    call = Call(results[0].device)
    _native.attention(_Packed(*arguments).problem(call, *results), call.context())
    return results


def _allocate_backward(*arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[4:7]]


def _run_backward(
    out: Tensor, lse: Tensor, out_gradient: Tensor, lse_gradient: Tensor | None, *arguments: Any
) -> list[Tensor]:
    results = _allocate_backward(out, lse, out_gradient, lse_gradient, *arguments)
    call = Call(out.device)
    of_q, of_k, of_v = (_one_sample(call, name, x) for name, x in zip("qkv", results, strict=True))
    of_lse = None if lse_gradient is None else _one_sample(call, "gradient of lse", lse_gradient)
    _native.attention_backward(
        _Packed(*arguments).problem(call, out, lse),
        [(_one_sample(call, "gradient of out", out_gradient), of_lse, of_q, _NO_NORM)],
        [(of_k, of_v, _NO_NORM)],
        torch.are_deterministic_algorithms_enabled(),
        call.context(),
    )
    return results


_backward = define_op(
    "varlen_attention_backward(Tensor out, Tensor lse, Tensor out_gradient, Tensor? lse_gradient, "
    f"{_ARGUMENTS}) -> Tensor[]",
    _run_backward,
    _allocate_backward,
)


class _PackedDerivative(Derivative):
    def forward(
        self, ctx: Any, run: Callable[..., Any], arguments: Arguments
    ) -> tuple[Any, Sequence[Tensor]]:
        given = _Packed(*arguments)
        out, lse = run(*given._replace(return_lse=True))
        return [out, lse] if given.return_lse else [out], (out, lse)

    def backward(
        self, arguments: Arguments, extras: Sequence[Tensor], gradients: Gradients, wanted: Mapping[str, Any]
    ) -> Mapping[str, Tensor]:
        out, lse = extras
        lse_gradient = gradients[1] if len(gradients) > 1 else None
        return dict(
            zip(
                "qkv", _backward(out, lse, or_zeros(gradients[0], out), lse_gradient, *arguments), strict=True
            )
        )


varlen_attention = define_op(
    f"varlen_attention({_ARGUMENTS}) -> Tensor[]", _run, _allocate, _PackedDerivative()
)
