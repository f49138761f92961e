"""The autograd rule of Braid's ops.

This replaces ``register_autograd``, which overlooks lists of optional tensors, and forward mode.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._torch_compat import DispatchKeySet, are_function_transforms_active, is_forward_mode
from .call import new_like

Arguments = tuple[Any, ...]
Gradients = Sequence[Tensor | None]

# Maps op arguments that get no gradient to the names that users know them by.
_PUBLIC_NAMES = {"tables": "rope", "shifts": "shift"}


def tensors_in(arguments: Arguments) -> list[Tensor]:
    items = (item for value in arguments for item in (value if isinstance(value, list) else (value,)))
    return [item for item in items if isinstance(item, Tensor)]


class _ArgumentSpec:
    """An op's arguments without their tensors. Autograd holds those, to check, offload or recompute them."""

    def __init__(self, arguments: Arguments) -> None:
        # For each tensor: the index of its argument, and its index there if that is a list.
        self.places: list[tuple[int, int | None]] = []
        for number, value in enumerate(arguments):
            if isinstance(value, list):
                self.places += [
                    (number, index) for index, item in enumerate(value) if isinstance(item, Tensor)
                ]
            elif isinstance(value, Tensor):
                self.places.append((number, None))
        self._arguments = arguments
        self._arguments = self.filled([None] * len(self.places))

    def filled(self, values: Sequence[Any]) -> Arguments:
        arguments = [value.copy() if isinstance(value, list) else value for value in self._arguments]
        for (number, index), item in zip(self.places, values, strict=True):
            if index is None:
                arguments[number] = item
            else:
                arguments[number][index] = item
        return tuple(arguments)


class Saved(NamedTuple):
    """What a backward rule is given."""

    arguments: Arguments
    extras: Sequence[Tensor]  # What the forward rule saved beside the arguments.
    gradients: Gradients  # None for a result that was not used. At least one was.
    wanted: Mapping[str, Any]  # The arguments by name, with a bool in place of each tensor.


def _refuse_second_derivative(_: Saved) -> NoReturn:
    raise NotImplementedError("create_graph: Braid has no second derivatives; only first ones are provided")


class Derivative(NamedTuple):
    """An op's autograd rules. The default raises, so that a gradient is never silently missing."""

    backward: Callable[[Saved], Mapping[str, Any]] = _refuse_second_derivative  # Gives gradients by name.
    # Takes the context, the op and its arguments. Returns the op's results, and more tensors to save.
    forward: Callable[..., tuple[Any, Sequence[Tensor]]] = lambda _, run, arguments: (run(*arguments), ())
    unread: tuple[str, ...] = ()  # The arguments that the backward rule does not need.


def saveable(x: Tensor) -> Tensor:
    """Autograd refuses a tensor that was made in inference mode, as cached tables often are."""
    if not x.is_inference():
        return x
    return x[tuple(slice(1 if stride == 0 else None) for stride in x.stride())].clone().expand(x.shape)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> Any:
        ctx.names, ctx.derivative, run, arguments = call
        results, extras = ctx.derivative.forward(ctx, run, arguments)
        ctx.spec = _ArgumentSpec(arguments)
        unread = ctx.derivative.unread
        saved = [
            None if ctx.names[number] in unread else saveable(x)
            for (number, _), x in zip(ctx.spec.places, tensors, strict=True)
        ]
        ctx.save_for_backward(*saved, *extras)
        ctx.set_materialize_grads(False)
        return tuple(results) if isinstance(results, list) else results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(gradient is None for gradient in gradients):
            return (None,) * len(ctx.needs_input_grad)
        spec, saved, needed = ctx.spec, ctx.saved_tensors, ctx.needs_input_grad[1:]
        wanted = dict(zip(ctx.names, spec.filled(needed), strict=False))
        found = ctx.derivative.backward(
            Saved(spec.filled(saved[: len(needed)]), saved[len(needed) :], gradients, wanted)
        )

        results = []
        for (number, index), is_needed in zip(spec.places, needed, strict=True):
            name = ctx.names[number]
            gradient = found[name][index] if name in found and index is not None else found.get(name)
            if is_needed and gradient is None:
                raise NotImplementedError(
                    f"{_PUBLIC_NAMES.get(name, name)}: requires a gradient, which Braid does not provide "
                    "for rotations and masks; detach it"
                )
            results.append(gradient)
        return None, *results


def autograd_rule(
    name: str, names: list[str], run_below: Callable[..., Any], derivative: Derivative
) -> Callable[..., Any]:
    """``names`` are those of the op's arguments. ``run_below`` takes the dispatch keys before them."""

    def rule(keys: DispatchKeySet, *arguments: Any) -> Any:
        run = partial(run_below, keys)
        tensors = tensors_in(arguments)
        if is_forward_mode() and any(
            forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
        ):
            raise NotImplementedError(f"braid.{name} has no forward-mode gradient; detach its inputs")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            if are_function_transforms_active():
                raise NotImplementedError(
                    f"braid.{name} has no gradient under torch.func; use torch.autograd"
                )
            apply: Callable[..., Any] = _Differentiated.apply
            return apply((names, derivative, run, arguments), *tensors)
        return run(*arguments)

    return rule


def or_zeros(gradient: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if gradient is None else gradient


def new_gradients(tensors: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Tensor]:
    """An op cannot return None, so it returns only the gradients that are wanted."""
    return [new_like(x) for x, is_wanted in zip(tensors, wanted, strict=True) if x is not None and is_wanted]


def with_nones(gradients: Iterator[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """Undoes `new_gradients`: returns a list with None for each gradient that was not wanted."""
    return [next(gradients) if is_wanted else None for is_wanted in wanted]
