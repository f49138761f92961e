"""The stand-in for ``self`` with which a block's ``forward`` runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import MethodType
from typing import Any

from diffusers.utils import BaseOutput
from torch import Tensor
from torch.nn import Module

from ..._torch_compat import has_hooks, is_compiled, modules_in
from .._patches import is_defined_in
from ._deferred import Deferred, call_with_tensors, computed, defer
from ._shortcuts import SHORTCUTS

# The classes whose code may run on deferred tensors, each with the `forward` that was checked.
Inlined = Mapping[type, Callable[..., Any]]


def reason_to_call(module: Module, inlined: Inlined) -> str | None:
    """Why running the checked ``forward`` of the module's class would not be the same as calling it."""
    if has_hooks(module):
        return "it has hooks"
    kind = type(module)
    if "forward" in module.__dict__ or inlined.get(kind) is not kind.forward:
        return "its forward has been replaced"
    return "it is compiled" if is_compiled(module) else None


class ModuleView:
    """Has the module's attributes. Inlined submodules run on deferred tensors, and others are called."""

    __slots__ = "_inlined", "_module"
    _inlined: Inlined
    _module: Any

    def __init__(self, module: Module, inlined: Inlined) -> None:
        _set_module(self, module)
        _set_inlined(self, inlined)

    def __getattr__(self, name: str) -> Any:
        value: Any = modules_in(self._module).get(name)
        if value is None or name in vars(self._module):
            value = getattr(self._module, name)
        if isinstance(value, Module):
            return ModuleView(value, self._inlined)
        if type(value) in (list, tuple) and value and all(isinstance(each, Module) for each in value):
            return [ModuleView(each, self._inlined) for each in value]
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
        if inlined_in := vars(kind).get("_braid_inlined"):  # It is a fused block, within a model.
            if (inlined := inlined_in(module, (*arguments, *options.values()))) is not None:
                return _run_deferred(kind.stock_class.forward, module, inlined, arguments, options)
        elif kind in self._inlined and not reason_to_call(module, self._inlined):
            if (shortcut := SHORTCUTS.get(kind)) is None:
                return kind.forward(self, *arguments, **options)
            is_one_input = len(arguments) == 1 and not options and type(arguments[0]) is Deferred
            if is_one_input and (result := shortcut(module, arguments[0])) is not None:
                return result
        return call_with_tensors(module, *arguments, **options)


# These bypass its `__setattr__`, which sets the module's attributes.
_set_module, _set_inlined = (vars(ModuleView)[name].__set__ for name in ("_module", "_inlined"))


def _as_argument(value: Any) -> Any:
    """A tensor is deferred, but not one within a container."""
    if type(value) is Deferred:
        return value
    return Deferred(value) if isinstance(value, Tensor) else computed(value, Deferred.writable)


def _run_deferred(
    forward: Callable[..., Any],
    block: Module,
    inlined: Inlined,
    arguments: Sequence[Any],
    options: dict[str, Any],
) -> Any:
    named = {name: _as_argument(each) for name, each in options.items()}
    return forward(ModuleView(block, inlined), *map(_as_argument, arguments), **named)


def run_fused(
    forward: Callable[..., Any], block: Module, inlined: Inlined, /, *arguments: Any, **options: Any
) -> Any:
    """``forward(block, *arguments, **options)``, in as few passes over memory as its code allows."""
    result = _run_deferred(forward, block, inlined, arguments, options)
    return type(result)(**computed(dict(result))) if isinstance(result, BaseOutput) else computed(result)
