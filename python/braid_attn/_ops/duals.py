"""Reads and makes the dual tensors of forward mode.

A compiled graph enters a ``dual_level`` without telling Python. So these name the level, which is always 0.
"""

from torch import Tensor
from torch.autograd import forward_ad

from .._torch_compat import are_function_transforms_active, constant_in_graphs, is_forward_mode


class _Process:
    has_traced_forward_mode = False


@constant_in_graphs
def note_trace() -> None:
    """To be called whenever the compiler traces an op."""
    _Process.has_traced_forward_mode |= is_forward_mode()


def may_have_tangents() -> bool:
    """A test that is much cheaper than a look at each tensor."""
    return is_forward_mode() or _Process.has_traced_forward_mode or are_function_transforms_active()


def unpack(x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The primal and the tangent. A tensor that has no tangent is returned itself."""
    primal, tangent = (x, None) if x.is_inference() else forward_ad.unpack_dual(x, level=0)
    return x if tangent is None else primal, tangent


def has_tangent(x: Tensor | None) -> bool:
    return x is not None and unpack(x)[1] is not None


def make_dual(primal: Tensor, tangent: Tensor) -> Tensor:
    dual: Tensor = forward_ad.make_dual(primal, tangent, level=0)
    return dual
