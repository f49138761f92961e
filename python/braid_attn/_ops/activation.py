"""The op of an MLP's activation, and its backward op."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import _native
from .autograd import Derivative, Saved, new_gradients, with_nones
from .call import NO_TRANSFORMS, new_like, new_output
from .one_call import as_one_call
from .registration import can_skip_dispatcher, define_op
from .tangents import tangents_by

GELU, GELU_TANH, SILU = range(3)  # Exported programs store these.
_FUNCTIONS: dict[int, Callable[[Tensor], Tensor]] = {
    GELU: functional.gelu,
    GELU_TANH: partial(functional.gelu, approximate="tanh"),
    SILU: functional.silu,
}

_ACTIVATE = "int function, Tensor x, Tensor? factor"


def _allocate(_function: int, x: Tensor, _factor: Tensor | None, prefix: Tensor | None) -> Tensor:
    return new_like(x) if prefix is None else new_output(x, prefix.shape[-1] + x.shape[-1])


def _run(function: int, x: Tensor, factor: Tensor | None, prefix: Tensor | None) -> Tensor:
    rest = out = _allocate(function, x, factor, prefix)
    if prefix is not None:
        start, rest = out.split_with_sizes([prefix.shape[-1], x.shape[-1]], -1)
        _native.modulate(prefix, None, None, None, NO_TRANSFORMS, start)  # With no table, this copies.
    _native.activate(function, x, factor, rest)
    return out


def _run_backward(
    gradient: Tensor, wanted: list[bool], function: int, x: Tensor, factor: Tensor | None
) -> list[Tensor]:
    results = new_gradients([x, factor], wanted)
    of_x, of_factor = with_nones(iter(results), wanted)
    _native.activate_backward(function, x, factor, gradient, (of_x, of_factor))
    return results


def _rule(saved: Saved) -> dict[str, Any]:
    function, x, factor, _ = saved.arguments
    gradient, wanted = saved.gradients[0], [saved.wanted["x"], bool(saved.wanted["factor"])]
    assert gradient is not None
    of_prefix, of_rest = gradient.split_with_sizes([gradient.shape[-1] - x.shape[-1], x.shape[-1]], -1)
    of_x, of_factor = with_nones(iter(_backward(of_rest, wanted, function, x, factor)), wanted)
    return {"x": of_x, "factor": of_factor, "prefix": of_prefix}


def _definition(function: int, x: Tensor, factor: Tensor | None, prefix: Tensor | None) -> Tensor:
    out = _FUNCTIONS[function](x.float())
    if factor is not None:
        out = out * factor
    return out if prefix is None else torch.cat([prefix.float(), out], -1)


# cat([prefix, function(x) * factor], -1), for [B, S, C] tensors.
activate = define_op(
    f"activate({_ACTIVATE}, Tensor? prefix) -> Tensor",
    _run,
    _allocate,
    Derivative(_rule, unread=("prefix",), tangents=tangents_by(_definition)),
)
_backward = define_op(
    f"activate_backward(Tensor gradient, bool[] wanted, {_ACTIVATE}) -> Tensor[]",
    _run_backward,
    lambda _, wanted, _function, x, factor: new_gradients([x, factor], wanted),
)


@as_one_call
def activate_reusing_input(function: int, x: Tensor, factor: Tensor | None) -> Tensor:
    """Overwrites ``x``, which is never read again, unless autograd or a tracer would see the op."""
    if not can_skip_dispatcher((x, factor)):
        out: Tensor = activate(function, x, factor, None)
        return out
    _native.activate(function, x, factor, x)
    return x
