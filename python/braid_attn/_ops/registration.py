"""Registers a function as a ``braid::`` torch op."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

_LIBRARY = torch.library.Library("braid", "DEF")


def _tensors_in(arguments: tuple[Any, ...]) -> list[Tensor]:
    items = (item for value in arguments for item in (value if isinstance(value, list) else (value,)))
    return [item for item in items if isinstance(item, Tensor)]


class _RefuseBackward(torch.autograd.Function):
    """Ties an op's results to its inputs, so that asking for a gradient raises instead of giving none."""

    @staticmethod
    def forward(ctx: Any, name: str, run: Callable[[], Any], *_: Tensor) -> Any:
        ctx.op_name = name
        results = run()
        return tuple(results) if isinstance(results, list) else results

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError(
            f"braid.{ctx.op_name} has no backward pass; run it under torch.no_grad(), or detach its result"
        )


def _autograd_rule(name: str, op: Any) -> Callable[..., Any]:
    """Stands in for ``register_autograd``, which overlooks lists of optional tensors, and forward mode."""

    def rule(keys: torch._C.DispatchKeySet, *arguments: Any) -> Any:
        def run() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

        if forward_ad._current_level >= 0 and any(
            forward_ad.unpack_dual(tensor).tangent is not None for tensor in _tensors_in(arguments)
        ):
            raise NotImplementedError(f"braid.{name} has no forward-mode gradient; detach its inputs")
        if torch.is_grad_enabled():
            tensors = [tensor for tensor in _tensors_in(arguments) if tensor.requires_grad]
            if tensors:
                refuse: Callable[..., Any] = _RefuseBackward.apply
                return refuse(name, run, *tensors)
        return run()

    return rule


def _with_shortcut(op: Any) -> Callable[..., Any]:
    """Goes straight past the rule where it would do nothing, which saves a trip from C++ to Python."""

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or forward_ad._current_level >= 0:
            return op(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    return call


def define_op(
    schema: str, run: Callable[..., Any], allocate: Callable[..., Any], *, ends_on_host: bool = False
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
        devices = {
            str(tensor.device) for tensor in _tensors_in(arguments[:-1] if ends_on_host else arguments)
        }
        if len(devices) > 1:
            raise ValueError(
                f"braid.{name}: got tensors on {' and '.join(sorted(devices))}; expected one device"
            )
        return allocate(*arguments)

    _LIBRARY.define(schema, tags=tags)
    op = getattr(torch.ops.braid, name).default
    for key in ("CPU", "CUDA"):
        _LIBRARY.impl(name, run, key)
    _LIBRARY.impl(name, _autograd_rule(name, op), "Autograd", with_keyset=True)
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    return _with_shortcut(op)
