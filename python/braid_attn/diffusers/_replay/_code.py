"""Notes which code a module's ``forward`` reaches, and whether any of it has been replaced since."""

import sys
from collections.abc import Iterable
from itertools import repeat
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Module

from .._detection import names_in
from ._values import UnrecordableError

# Other code may keep state of its own, or launch a kernel that torch does not see.
_KNOWN = {"torch", "diffusers", "braid_attn", "numpy", *sys.stdlib_module_names}
_WRAPPERS = "torch._dynamo.", "functools.", "unittest."  # They call code that is not theirs.
_FOLLOWED = "diffusers.models.", "torch.nn.modules."


def _origin_of(code: Any) -> str:
    """``functools.wraps`` copies ``__module__``, but not the globals."""
    if isinstance(code, FunctionType):
        return f"{code.__globals__.get('__name__')}."
    return f"{getattr(code, '__module__', None) or type(code).__module__}."


def _is_scope(value: object) -> bool:
    """Whether code may call through it, as in ``functional.silu`` or ``Flux2Modulation.split``."""
    return isinstance(value, ModuleType) or (
        isinstance(value, type) and _origin_of(value).startswith(_FOLLOWED)
    )


def require_known(code: Any) -> None:
    origin = _origin_of(code)
    if origin.partition(".")[0] not in _KNOWN or origin.startswith(_WRAPPERS):
        raise UnrecordableError(f"it runs code from {origin}")


class CodeSnapshot:
    """The globals and methods that the ``forward`` or ``__call__`` of some classes may look up."""

    def __init__(self, kinds: Iterable[type]) -> None:
        self._owners: list[Any] = []
        self._names: list[str] = []
        self._seen: set[tuple[int, str]] = set()
        for kind in kinds:
            require_known(kind)
            if issubclass(kind, Module) and kind.__call__ is not Module.__call__:
                raise UnrecordableError(f"{kind.__name__} has its own __call__")
            self._watch(kind, "__call__", kind, follows=not issubclass(kind, Module))
            for base in kind.__mro__:  # For `super().forward`, and the stock class of a fused block.
                if base is kind or "forward" in vars(base):
                    self._watch(base, "forward", kind)
        self._values = self._read()

    def is_current(self) -> bool:
        return self._read() == self._values

    def _read(self) -> list[object]:
        return list(map(getattr, self._owners, self._names, repeat(None)))

    def _note(self, owner: object, name: str) -> Any:
        self._owners.append(owner)
        self._names.append(name)
        return getattr(owner, name, None)

    def _watch(self, owner: object, name: str, kind: type, *, follows: bool = True) -> None:
        """``kind`` is the class whose method looks the name up."""
        if (id(owner), name) in self._seen:
            return
        self._seen.add((id(owner), name))
        value = self._note(owner, name)
        if isinstance(value, (list, dict, set)):
            raise UnrecordableError(f"it reads {name}, whose contents may change")
        while callable(value):
            require_known(value)
            if follows and isinstance(value, FunctionType) and _origin_of(value).startswith(_FOLLOWED):
                self._follow(value, kind)
            value = getattr(value, "__wrapped__", None)

    def _follow(self, function: FunctionType, kind: type) -> None:
        for name in ("__code__", "__defaults__", "__kwdefaults__"):  # IPython's autoreload replaces these.
            self._note(function, name)
        names = names_in(function)
        scopes: list[Any] = [sys.modules[function.__globals__["__name__"]]]
        bases = [base for base in kind.__mro__ if base is kind or base.__module__ == scopes[0].__name__]
        for name in names:
            if any(name in vars(base) for base in bases):
                self._watch(kind, name, kind)
            if hasattr(Tensor, name):
                self._watch(Tensor, name, kind)
        for scope in scopes:
            for name in names & vars(scope).keys():
                self._watch(scope, name, kind, follows=scope is scopes[0] or isinstance(scope, type))
                if _is_scope(value := vars(scope)[name]) and value not in scopes:
                    scopes.append(value)
