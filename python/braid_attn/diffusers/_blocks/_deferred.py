"""The stand-in for a tensor on which a block's ``forward`` runs. Only that code ever sees one."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ._rules import FUNCTIONS, METHODS
from ._value import Value

_BINARY = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"
_OTHERS = "matmul", "rmatmul", "eq", "ne", "lt", "le", "gt", "ge", "neg", "invert", "getitem", "len", "bool"
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in _BINARY)}
_OPERATORS = [
    *_IN_PLACE,
    *(f"__{name}__" for name in (*_BINARY, *_OTHERS)),
    *(f"__r{name}__" for name in _BINARY),
]


def defer(value: Any, readers: list[weakref.ref[Value]] | None = None) -> Any:
    """With a stand-in for each tensor, also within a tuple."""
    if isinstance(value, Tensor):
        return Deferred(value, readers)
    return tuple([defer(item, readers) for item in value]) if type(value) is tuple else value


def computed(value: Any, read: Callable[[Value], Tensor] = Value.tensor) -> Any:
    """With a tensor for each stand-in. A container that holds none stays the same object."""
    kind = type(value)
    if kind is Deferred:
        return read(value)
    if kind is tuple or kind is list:
        items = [computed(item, read) for item in value]
        return value if all(map(operator.is_, items, value)) else kind(items)
    if kind is dict and value:
        items = [computed(item, read) for item in value.values()]
        return (
            value if all(map(operator.is_, items, value.values())) else dict(zip(value, items, strict=True))
        )
    return value


def call_with_tensors(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Calls code of which nothing is known."""
    return defer(function(*computed(arguments, Value.writable), **computed(options, Value.writable)))


def _run(
    name: str, function: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """Runs an operation of torch's, whose results may be views of its first argument."""
    writes = (
        name in _IN_PLACE
        or (name[-1] == "_" and name[0] != "_")
        or "out" in options
        or options.get("inplace")
    )
    read = Value.writable if writes else Value.tensor
    result = function(*computed(arguments, read), **computed(options, read))
    return defer(result, arguments[0].readers if arguments and type(arguments[0]) is Deferred else None)


def _call_method(name: str, self: Deferred, /, *arguments: Any, **options: Any) -> Any:
    rule = METHODS.get(name)
    if rule is not None and (result := rule(self, *defer(arguments), **options)) is not None:
        return result
    return _run(name, getattr(type(self.tensor()), name), (self, *arguments), options)


class Deferred(Value):
    """What no rule defers, torch computes at once."""

    __slots__ = ()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> Any:
        if callable(getattr(Tensor, name, None)):
            return partial(_call_method, name, self)
        return defer(getattr(self.tensor(), name), self.readers)

    def __iter__(self) -> Any:
        return iter(self.unbind())

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        rule, options = FUNCTIONS.get(function), options or {}
        if rule is not None and arguments:
            result = rule(*defer(arguments), **{name: defer(each) for name, each in options.items()})
            if result is not None:
                return result
        return _run(function.__name__, function, arguments, options)


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: _call_method(name, self, *arguments)


for _name in _OPERATORS:
    setattr(Deferred, _name, _operator(_name))
