"""Registers functions as ``braid::`` torch ops, and calls them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.compiler import is_compiling

from .._native import is_plain
from .._torch_compat import (
    DispatchKeySet,
    OpOverload,
    are_ops_observed,
    argument_names,
    below_autograd,
    is_forward_mode,
    redispatch_below_autograd,
    register_vmap,
)
from .autograd import Arguments, Derivative, autograd_rule, tensors_in
from .batching import batching_rule
from .duals import note_trace

Result = TypeVar("Result")

_LIBRARY = torch.library.Library("braid", "DEF")
HAS_CUDA_GRAPH_TAG = hasattr(torch.Tag, "cudagraph_unsafe")  # Before it, any CPU input had its effect.

# For each op, the function that skips the dispatcher where it can. It takes all the op's arguments.
DIRECT_CALLS: dict[Callable[..., Any], Callable[..., Any]] = {}


def can_skip_dispatcher(arguments: Arguments) -> bool:
    """Whether a trip through torch's dispatcher would change nothing and go unseen."""
    if is_compiling() or are_ops_observed():
        return False
    return is_plain(arguments, torch.is_grad_enabled())


def dispatch(op: Callable[..., Result], arguments: Arguments) -> Result:
    """Calls the op, and skips its autograd rule where that has nothing to do."""
    if is_compiling():
        note_trace()
        return op(*arguments)
    if is_forward_mode() or torch.is_grad_enabled():
        return op(*arguments)
    with below_autograd():
        return op(*arguments)


def register(
    schema: str,
    run: Callable[..., Any],
    allocate: Callable[..., Any],
    derivative: Derivative | None = None,
    *,
    has_samples: bool = False,
    is_captured: bool = True,
    host_argument: str | None = None,
) -> OpOverload:
    """``allocate`` makes the op's outputs, which is all that tracing needs.

    ``has_samples`` says whether ``vmap`` can fold its axis into theirs, and ``is_captured`` whether the
    compiler may put the op in its own CUDA graphs. ``host_argument`` is on the CPU wherever the others are.
    """
    full_name = schema.partition("(")[0]
    name, _, overload = full_name.partition(".")
    tags = [torch.Tag.pt2_compliant_tag]
    if not is_captured and HAS_CUDA_GRAPH_TAG:
        tags.append(torch.Tag.cudagraph_unsafe)
    _LIBRARY.define(schema, tags=tags)
    op: OpOverload = getattr(getattr(torch.ops.braid, name), overload or "default")
    names = argument_names(op)

    def fake(*arguments: Any) -> Any:
        # One tensor on the meta device sends a whole call here, and its outputs would never be written.
        on_device = tuple(
            x for x, its_name in zip(arguments, names, strict=False) if its_name != host_argument
        )
        devices = {str(tensor.device) for tensor in tensors_in(on_device)}
        if len(devices) > 1:
            raise ValueError(
                f"braid.{name}: got tensors on {' and '.join(sorted(devices))}; expected one device"
            )
        return allocate(*arguments)

    def run_below(keys: DispatchKeySet, *arguments: Any) -> Any:
        return (
            run(*arguments)
            if can_skip_dispatcher(arguments)
            else redispatch_below_autograd(op, keys, *arguments)
        )

    def call(*arguments: Any) -> Any:
        return run(*arguments) if can_skip_dispatcher(arguments) else dispatch(op, arguments)

    DIRECT_CALLS[op] = call
    for key in ("CPU", "CUDA"):
        _LIBRARY.impl(full_name, run, key)
    rule = autograd_rule(names, run_below, derivative or Derivative())
    _LIBRARY.impl(full_name, rule, "Autograd", with_keyset=True)
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    if has_samples:
        register_vmap(op, batching_rule(op, allocate), _LIBRARY)
    return op


def register_decomposition(schema: str, decomposition: Callable[..., Any]) -> None:
    """An op that only calls others, and so has their gradients, shapes, tags and FLOPs."""
    _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    for key in ("CompositeImplicitAutograd", "FuncTorchVmapMode"):
        _LIBRARY.impl(schema.partition("(")[0], decomposition, key)


def define_op(
    schema: str,
    run: Callable[..., Any],
    allocate: Callable[..., Any],
    derivative: Derivative | None = None,
    *,
    has_samples: bool = True,
) -> Any:
    """Registers an op, and returns the function that calls it."""
    return DIRECT_CALLS[register(schema, run, allocate, derivative, has_samples=has_samples)]
