"""Puts GELU in the epilogue of its GEMM while a block is compiled, which the compiler does not do."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module, Parameter, functional
from torch.overrides import TorchFunctionMode

from ..._interception import is_differentiating
from ..._torch_compat import constant_in_graphs, has_hooks, is_exporting
from . import _operations

_16_BITS = torch.bfloat16, torch.float16


@constant_in_graphs
def _has_epilogue(device: torch.device) -> bool:
    return _operations.has_fast_epilogue(device) and not torch.is_autocast_enabled(device.type)


def _is_stock(module: Module) -> bool:
    """Other code may write to a tensor in ways that a mode does not see."""
    is_known = type(module).__module__.startswith(("torch.nn.modules.", "diffusers.models."))
    return is_known and not has_hooks(module) and "forward" not in module.__dict__


def gains_from_epilogues(block: Module, arguments: Iterable[object]) -> bool:
    """For a call of a block. The epilogue has no gradient."""
    if not is_dynamo_compiling() or torch.is_grad_enabled() or is_differentiating():
        return False
    if is_exporting():  # On a CPU, that op has the other form of GELU.
        return False
    rows = [x for x in arguments if isinstance(x, Tensor)]
    if len(rows) == 0 or rows[0].dtype not in _16_BITS or not _has_epilogue(rows[0].device):
        return False
    return all([_is_stock(module) for child in block.children() for module in child.modules()])  # noqa: C419


def _is_plain_projection(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    is_plain = type(x) is Tensor and type(weight) is Parameter and type(bias) is Parameter
    return is_plain and x.dim() == 3 and x.dtype in _16_BITS


class EpilogueMode(TorchFunctionMode):
    """Computes a result again from the operands of the call before, whose result is then dead code.

    It remembers only the last call, so nothing can have written to those operands in between.
    """

    def __init__(self) -> None:
        super().__init__()
        self.projection: tuple[Tensor, Any] | None = None  # A result of `linear`, and its arguments.
        self.join: tuple[Tensor, Any] | None = None  # The same for `cat`.
        self.activated: Tensor | None = None

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options, projection, join = options or {}, self.projection, self.join
        if function is not Tensor.unsqueeze:  # FLUX shapes its gate between the join and the projection.
            self.projection = self.join = None
        if not is_dynamo_compiling():  # After a graph break, dead code would run.
            return function(*arguments, **options)
        if function is Tensor.unflatten:  # From here, the compiler cannot trace the method.
            return torch.unflatten(*arguments, **options)
        is_gelu = function is functional.gelu and options.get("approximate") == "tanh"
        if is_gelu and projection is not None and arguments[0] is projection[0]:
            self.activated = _operations.gemm_with_gelu(*projection[1])
            return self.activated
        is_projection = function is functional.linear and not options and _is_plain_projection(*arguments)
        if is_projection and join is not None and arguments[0] is join[0]:
            (first, second), weight = join[1], arguments[1]
            of_first, of_second = weight.split([first.shape[2], second.shape[2]], 1)
            return functional.linear(first, of_first, arguments[2]) + functional.linear(second, of_second)

        result = function(*arguments, **options)
        if is_projection:
            self.projection = result, arguments
        elif function is torch.cat and self._ends_in_activation(*arguments, **options):
            self.join = result, arguments[0]
        return result

    def _ends_in_activation(self, tensors: Any, dim: int = 0, **others: Any) -> bool:
        """Whether a single-stream block joins the channels of its attention and its MLP."""
        if others or dim not in (2, -1) or len(tensors) != 2 or self.activated is None:
            return False
        return tensors[1] is self.activated and tensors[0].dtype == tensors[1].dtype
