"""Registers a function as a ``braid::`` torch op."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from .autograd import Derivative, autograd_rule, tensors_in

_LIBRARY = torch.library.Library("braid", "DEF")


def _with_shortcut(op: Any) -> Callable[..., Any]:
    """Goes straight past the rule where it would do nothing, which saves a trip from C++ to Python."""

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or forward_ad._current_level >= 0:
            return op(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    return call


def define_op(
    schema: str,
    run: Callable[..., Any],
    allocate: Callable[..., Any],
    derivative: Derivative | None = None,
    *,
    ends_on_host: bool = False,
) -> Any:
    """``allocate`` makes the op's outputs, which is all that tracing needs.

    With ``ends_on_host``, the last argument is on the CPU wherever the others are, and is read at each call.
    The compiler must then keep the op out of its own CUDA graphs, which would replay the first value.
    """
    name = schema.partition("(")[0]
    tags = [torch.Tag.pt2_compliant_tag]
    if ends_on_host and hasattr(torch.Tag, "cudagraph_unsafe"):  # Until it had one, any CPU input did this.
        tags.append(torch.Tag.cudagraph_unsafe)

    def fake(*arguments: Any) -> Any:
        # One tensor on the meta device sends a whole call here, and its outputs would never be written.
        devices = {str(tensor.device) for tensor in tensors_in(arguments[:-1] if ends_on_host else arguments)}
        if len(devices) > 1:
            raise ValueError(
                f"braid.{name}: got tensors on {' and '.join(sorted(devices))}; expected one device"
            )
        return allocate(*arguments)

    _LIBRARY.define(schema, tags=tags)
    op = getattr(torch.ops.braid, name).default
    for key in ("CPU", "CUDA"):
        _LIBRARY.impl(name, run, key)
    _LIBRARY.impl(name, autograd_rule(op, derivative or Derivative()), "Autograd", with_keyset=True)
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    return _with_shortcut(op)
