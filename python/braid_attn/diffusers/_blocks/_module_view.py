"""The stand-in for ``self`` with which a block's ``forward`` runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import MethodType
from typing import Any

from diffusers.models.normalization import RMSNorm as DiffusersRMSNorm
from torch import Tensor
from torch.nn import Module

from ..._torch_compat import has_hooks, is_compiled
from ..._transforms import RMSNorm
from .._patches import is_defined_in
from ._deferred import Deferred, call_with_tensors, computed, defer
from ._rules import normalize

# The classes whose code may run on deferred tensors, each with the `forward` that was checked.
Inlined = Mapping[type, Callable[..., Any]]


def reason_to_call(module: Module, inlined: Inlined) -> str | None:
    """Why running the checked ``forward`` of the module's class would not be the same as calling it."""
    if has_hooks(module):
        return "it has hooks"
    if "forward" in vars(module) or inlined.get(type(module)) is not type(module).forward:
        return "its forward has been replaced"
    return "it is compiled" if is_compiled(module) else None


class ModuleView:
    """Has the module's attributes. Inlined submodules run on deferred tensors, and others are called."""

    __slots__ = "_inlined", "_module"
    _inlined: Inlined
    _module: Any

    def __init__(self, module: Module, inlined: Inlined) -> None:
        object.__setattr__(self, "_module", module)
        object.__setattr__(self, "_inlined", inlined)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if isinstance(value, Module):
            return ModuleView(value, self._inlined)
        if (
            isinstance(value, MethodType)
            and value.__self__ is self._module
            and is_defined_in(value.__func__, "diffusers")
        ):
            return MethodType(value.__func__, self)
        return partial(call_with_tensors, value) if callable(value) else defer(value)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, computed(value))

    def __iter__(self) -> Iterator[ModuleView]:
        return (ModuleView(child, self._inlined) for child in self._module)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        module, kind = self._module, type(self._module)
        if kind not in self._inlined or reason_to_call(module, self._inlined):
            return call_with_tensors(module, *arguments, **options)
        if kind is DiffusersRMSNorm:
            return self._rms_norm(*arguments, **options)
        return kind.forward(self, *arguments, **options)

    def _rms_norm(self, hidden_states: Any) -> Any:
        """diffusers spells this norm out in elementary operations."""
        weight, result = self.weight, None
        if isinstance(hidden_states, Deferred) and self.bias is None:
            dtype = (hidden_states if weight is None else weight).dtype
            result = normalize(RMSNorm, hidden_states, weight, None, self.eps, dtype)
        return call_with_tensors(self._module, hidden_states) if result is None else result


def run_fused(
    forward: Callable[..., Any], block: Module, inlined: Inlined, /, *arguments: Any, **options: Any
) -> Any:
    """``forward(block, *arguments, **options)``, in as few passes over memory as its code allows."""
    given = [Deferred(each) if isinstance(each, Tensor) else each for each in arguments]
    named = {name: Deferred(each) if isinstance(each, Tensor) else each for name, each in options.items()}
    return computed(forward(ModuleView(block, inlined), *given, **named))
