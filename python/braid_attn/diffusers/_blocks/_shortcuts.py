"""Modules whose own ``forward`` would be slow on deferred tensors, or would hide what it computes.

A shortcut takes such a module, which has no hooks, and its input. It returns None if the module is to be
called as any other.
"""

from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

from diffusers.models.normalization import RMSNorm as DiffusersRMSNorm
from torch import nn
from torch.nn import functional

from ..._torch_compat import convolution_of
from ..._transforms import RMSNorm
from .._patches import is_defined_in
from ._deferred import Deferred, defer
from ._expressions import Beside
from ._rules import FUNCTIONS, may_defer_projection, may_rearrange_gemms, normalize
from ._value import Value

Shortcut = Callable[[Any, Deferred], Value | None]


def _rms_norm(module: Any, x: Deferred) -> Value | None:
    """diffusers spells this norm out in elementary operations."""
    if module.bias is not None:
        return None
    weight = defer(module.weight)
    return normalize(RMSNorm, x, weight, None, module.eps, (x if weight is None else weight).dtype)


def _layer_norm(module: nn.LayerNorm, x: Deferred) -> Value | None:
    rule = FUNCTIONS.get(functional.layer_norm)
    return rule and rule(x, module.normalized_shape, defer(module.weight), defer(module.bias), module.eps)


def _dropout(module: nn.Dropout, x: Deferred) -> Value | None:
    return None if module.training and module.p > 0 else x


def _has_plain_weight(module: Any) -> bool:
    """A quantised one is a subclass, which may compute and return anything."""
    return type(module.weight) is nn.Parameter


def _linear(module: nn.Linear, x: Deferred) -> Value | None:
    """It does not write to its input, and keeps no reference to its result."""
    if not (x.is_native and _has_plain_weight(module)):
        return None
    if module.bias is not None and may_defer_projection(x, module.in_features, module.out_features):
        deferred: Value = module(x)
        return deferred
    if isinstance(join := x.expression, Beside) and join.is_only_a_copy() and may_rearrange_gemms(x):
        return Deferred(join.projected(module.weight, module.bias))
    out = Deferred(module(x.tensor()))
    out.is_unshared = True
    return out


def _embed_patches(module: nn.Conv3d, x: Deferred) -> Value | None:
    """A convolution whose windows tile its input is one GEMM, which leaves each patch's channels adjacent."""
    is_tiling = (module.stride, module.padding, module.dilation) == (module.kernel_size, (0, 0, 0), (1, 1, 1))
    if not (is_tiling and module.groups == 1 and x.is_native and x.ndim == 5 and _has_plain_weight(module)):
        return None
    if not is_defined_in(convolution_of(module), "torch"):
        return None
    windows = x.tensor()
    for axis, size in enumerate(module.kernel_size, 2):
        windows = windows.unfold(axis, size, size)
    patches = windows.movedim(1, 4).flatten(4)
    return Deferred(functional.linear(patches, module.weight.flatten(1), module.bias).movedim(4, 1))


SHORTCUTS: dict[type, Shortcut] = {
    DiffusersRMSNorm: _rms_norm,
    nn.LayerNorm: _layer_norm,
    nn.Dropout: _dropout,
    nn.Linear: _linear,
    nn.Conv3d: _embed_patches,
}


def are_shortcuts_valid() -> bool:
    """Whether the functions that those modules call are still torch's."""
    are_builtin = all(type(each) is BuiltinFunctionType for each in (functional.linear, functional.conv3d))
    return are_builtin and is_defined_in(functional.dropout, "torch")
