"""Finds out from its code whether a module or a processor calls ``scaled_dot_product_attention``."""

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch.nn import Module

from .._torch_compat import TORCH_SDPA

_OF_TRANSFORMERS = "ALL_ATTENTION_FUNCTIONS"  # Its layers look their function up in this table.
_ATTENTION_NAMES = {
    "scaled_dot_product_attention",
    "multi_head_attention_forward",
    "dispatch_attention_fn",
    _OF_TRANSFORMERS,
}


def _code_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_within(constant)


def names_in(function: FunctionType) -> set[str]:
    """The globals and attributes that its code names."""
    return {name for code in _code_within(function.__code__) for name in code.co_names}


def _function_behind(value: Any) -> FunctionType | None:
    """Through methods and decorators."""
    if not isinstance(value, (FunctionType, staticmethod, classmethod)):
        return None
    function = inspect.unwrap(value if isinstance(value, FunctionType) else value.__func__)
    return function if isinstance(function, FunctionType) else None


def _names_reached(kind: type, method: str) -> set[str]:
    """The names in that method, and in the functions that it may call through its class or its imports."""
    found: set[str] = set()
    seen: set[FunctionType] = set()
    pending = [inspect.getattr_static(kind, method, None)]
    while pending:
        value = pending.pop()
        if value is TORCH_SDPA:  # It may have been imported under any name.
            found.add(TORCH_SDPA.__name__)
        function = _function_behind(value)
        if function is None or function in seen:
            continue
        seen.add(function)
        names = names_in(function)
        found |= names
        imported = [function.__globals__.get(name) for name in names]
        modules = [each for each in imported if isinstance(each, ModuleType) and not _is_torchs(each)]
        scopes = [function.__globals__, *map(vars, modules), *map(vars, kind.__mro__)]
        pending += [scope[name] for scope in scopes for name in names if name in scope]
    return found


def _is_torchs(module: ModuleType) -> bool:
    return module.__name__.partition(".")[0] == "torch"


def _holds_sdpa(instance: object) -> bool:
    return any(value is TORCH_SDPA for value in getattr(instance, "__dict__", {}).values())


class AttentionFinder:
    """Reads the code of each class once."""

    def __init__(self) -> None:
        self._names: dict[tuple[type, str], set[str]] = {}

    def _attention_names(self, instance: object, method: str) -> set[str]:
        key = type(instance), method
        if key not in self._names:
            self._names[key] = _names_reached(*key) & _ATTENTION_NAMES
        return self._names[key]

    def in_processor(self, processor: object) -> bool:
        return bool(self._attention_names(processor, "__call__")) or _holds_sdpa(processor)

    def in_forward(self, module: Module) -> bool:
        """Whether the module attends by itself. Its children do not count."""
        names = self._attention_names(module, "forward")
        if _OF_TRANSFORMERS in names:
            return getattr(getattr(module, "config", None), "_attn_implementation", None) == "sdpa"
        return bool(names) or _holds_sdpa(module)


def mentions(kind: type, word: str) -> bool:
    """Whether that string is an attribute of the class, or a constant or a name in one of its methods."""
    values: list[Any] = [value for base in kind.__mro__ for value in vars(base).values()]
    for function in filter(None, map(_function_behind, list(values))):
        for code in _code_within(function.__code__):
            values += [*code.co_consts, *code.co_names]
    items = [
        item for value in values for item in (value if isinstance(value, (tuple, frozenset)) else [value])
    ]
    return any(isinstance(item, str) and item.lower() == word for item in items)
