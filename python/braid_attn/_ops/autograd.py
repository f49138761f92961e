"""The autograd rule of Braid's ops.

This replaces ``register_autograd``, which overlooks lists of optional tensors, forward mode and
``torch.func``.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .._torch_compat import (
    DispatchKeySet,
    applier_at_one_level,
    are_function_transforms_active,
    is_forward_mode,
    run_for_lower_levels,
)
from .call import new_like
from .duals import has_tangent, make_dual, may_have_tangents, unpack

Arguments = tuple[Any, ...]
Gradients = Sequence[Tensor | None]
# Takes the op and its arguments, some of them dual tensors. Returns the op's results, as dual tensors.
TangentRule = Callable[[Callable[..., Any], Arguments], Any]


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


def refuse_second_derivative(*_: object) -> NoReturn:
    raise NotImplementedError(
        "Braid has no second derivatives; detach a tangent, or a gradient from create_graph, before "
        "differentiating what depends on it, and use torch.func.jvp in place of torch.autograd.functional.jvp"
    )


class Derivative(NamedTuple):
    """An op's autograd rules. The defaults raise, so that a derivative is never silently missing."""

    backward: Callable[[Saved], Mapping[str, Any]] = refuse_second_derivative  # Gives gradients by name.
    # Takes the context, the op and its arguments. Returns the op's results, and more tensors to save.
    forward: Callable[..., tuple[Any, Sequence[Tensor]]] = lambda _, run, arguments: (run(*arguments), ())
    unread: tuple[str, ...] = ()  # The arguments that the backward rule does not need.
    tangents: TangentRule = refuse_second_derivative
    # Moves out of the op, and into others, what the backward rule cannot differentiate.
    prepare: Callable[[Arguments], Arguments] = lambda arguments: arguments


def saveable(x: Tensor) -> Tensor:
    """Autograd refuses a tensor that was made in inference mode, as cached tables often are."""
    if not x.is_inference():
        return x
    return x[tuple(slice(1 if stride == 0 else None) for stride in x.stride())].clone().expand(x.shape)


def _gradients(ctx: Any, gradients: Gradients) -> list[Tensor | None]:
    """One for each tensor among the op's arguments."""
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
            raise NotImplementedError(f"{name}: requires a gradient, which Braid does not provide; detach it")
        results.append(gradient)
    return results


def _gradients_with_nan_tangents(ctx: Any, gradients: Gradients) -> list[Tensor | None]:
    """For a backward pass within a ``dual_level``, where torch also propagates the tangents of gradients.

    Those are second derivatives, and nearly always unused. So they are NaN, which fails only a caller who
    reads them.
    """
    results = _gradients(ctx, [None if x is None else unpack(x)[0] for x in gradients])
    return [None if x is None else make_dual(x, torch.full_like(x, torch.nan)) for x in results]


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> Any:
        ctx.names, ctx.derivative, ctx.had_tangents, run, arguments = call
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
        in_dual_level = is_forward_mode() and not are_function_transforms_active()
        if in_dual_level and (ctx.had_tangents or any(map(has_tangent, gradients))):
            return None, *_gradients_with_nan_tangents(ctx, gradients)
        return None, *_gradients(ctx, gradients)


_apply_at_one_level = applier_at_one_level(_Differentiated)


def autograd_rule(
    names: list[str], run_below: Callable[..., Any], derivative: Derivative
) -> Callable[..., Any]:
    """``names`` are those of the op's arguments. ``run_below`` takes the dispatch keys before them."""

    def record(keys: DispatchKeySet, had_tangents: bool, *arguments: Any) -> Any:
        """Runs the op on tensors that have no tangents, and adds it to autograd's graph."""
        run = partial(run_below, keys)
        tensors = tensors_in(arguments)
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            return run(*arguments)
        if (prepared := derivative.prepare(arguments)) is not arguments:
            arguments, tensors = prepared, tensors_in(prepared)
        apply: Callable[..., Any] = _Differentiated.apply
        if are_function_transforms_active():
            apply, run = _apply_at_one_level, partial(run_for_lower_levels, run)
        return apply((names, derivative, had_tangents, run, arguments), *tensors)

    def rule(keys: DispatchKeySet, *arguments: Any) -> Any:
        if may_have_tangents() and any(map(has_tangent, tensors_in(arguments))):
            return derivative.tangents(partial(record, keys, True), arguments)
        return record(keys, False, *arguments)

    return rule


def or_zeros(gradient: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if gradient is None else gradient


def new_gradients(tensors: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Tensor]:
    """An op cannot return None, so it returns only the gradients that are wanted."""
    return [new_like(x) for x, is_wanted in zip(tensors, wanted, strict=True) if x is not None and is_wanted]


def with_nones(gradients: Iterator[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """Undoes `new_gradients`: returns a list with None for each gradient that was not wanted."""
    return [next(gradients) if is_wanted else None for is_wanted in wanted]
