"""The stand-in for a tensor on which a block's ``forward`` runs. Only that code ever sees one."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ._rules import FUNCTIONS, METHODS
from ._value import Value

Read = Callable[[Value], Tensor]

_BINARY = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"
_OTHERS = "matmul", "rmatmul", "eq", "ne", "lt", "le", "gt", "ge", "neg", "invert", "getitem", "len", "bool"
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in _BINARY)}
_OPERATORS = [
    *_IN_PLACE,
    *(f"__{name}__" for name in (*_BINARY, *_OTHERS)),
    *(f"__r{name}__" for name in _BINARY),
]
_CONTAINERS = tuple, list, dict


def defer(value: Any, readers: list[weakref.ref[Value]] | None = None) -> Any:
    """With a stand-in for each tensor, also within a tuple."""
    if type(value) is tuple:
        return tuple([Deferred(x, readers) if type(x) is Tensor else defer(x, readers) for x in value])
    return Deferred(value, readers) if isinstance(value, Tensor) else value


def _computed_items(items: Iterable[Any], read: Read) -> list[Any]:
    return [
        read(x) if type(x) is Deferred else computed(x, read) if type(x) in _CONTAINERS else x for x in items
    ]


def computed(value: Any, read: Read = Value.tensor) -> Any:
    """With a tensor for each stand-in. A container that holds none stays the same object."""
    kind = type(value)
    if kind not in _CONTAINERS:
        return read(value) if kind is Deferred else value
    before = value.values() if kind is dict else value
    items = _computed_items(before, read)
    if all(map(operator.is_, items, before)):
        return value
    return dict(zip(value, items, strict=True)) if kind is dict else kind(items)


def _call(function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any], read: Read) -> Any:
    return function(*_computed_items(arguments, read), **(options and computed(options, read)))


def call_with_tensors(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Calls code of which nothing is known."""
    return defer(_call(function, arguments, options, Value.writable))


def _is_in_place(name: str) -> bool:
    return name in _IN_PLACE or (name[-1] == "_" and name[0] != "_")


def _run(name: str, function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    """Runs an operation of torch's, whose results may be views of its first argument."""
    writes = _is_in_place(name) or "out" in options or options.get("inplace")
    result = _call(function, arguments, options, Value.writable if writes else Value.tensor)
    return defer(result, arguments[0].readers if arguments and type(arguments[0]) is Deferred else None)


def _method(name: str) -> Callable[..., Any]:
    rule, is_in_place = METHODS.get(name), _is_in_place(name)

    def method(self: Deferred, /, *arguments: Any, **options: Any) -> Any:
        if rule is not None:
            operands = arguments
            if len(arguments) > 1 or (arguments and isinstance(arguments[0], Tensor)):
                operands = tuple(map(defer, arguments))
            if (result := rule(self, *operands, **options)) is not None:
                return result
        function = getattr(type(tensor := self.tensor()), name)
        if options or is_in_place:
            return _run(name, function, (self, *arguments), options)
        return defer(function(tensor, *_computed_items(arguments, Value.tensor)), self.readers)

    return method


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
            return partial(_method(name), self)
        return defer(getattr(self.tensor(), name), self.readers)

    def __iter__(self) -> Any:
        return iter(self.unbind())

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        rule, options = FUNCTIONS.get(function), options or {}
        if rule is not None and arguments:
            result = rule(*map(defer, arguments), **{name: defer(each) for name, each in options.items()})
            if result is not None:
                return result
        return _run(function.__name__, function, arguments, options)


# Python looks operators up on the class. The others are frequent, and found sooner there.
for _name in {*_OPERATORS, *METHODS, "chunk"}:
    setattr(Deferred, _name, _method(_name))
