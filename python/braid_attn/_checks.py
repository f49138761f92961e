"""Checks of Python types. Shapes are checked in C++."""

from collections.abc import Iterable
from typing import TypeVar

import torch

T = TypeVar("T")


def require(name: str, value: object, kinds: type | tuple[type, ...], expected: str) -> None:
    if not isinstance(value, kinds):
        raise TypeError(f"{name}: got {type(value).__name__}; expected {expected}")


def require_tensor(name: str, value: object) -> None:
    require(name, value, torch.Tensor, "a tensor")


def require_activations(name: str, value: torch.Tensor) -> None:
    require_tensor(name, value)
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name}: got a sparse or nested tensor; expected a strided one")
    if value.dim() != 4:
        raise ValueError(f"{name}: has shape {list(value.shape)}; expected [B, S, H, D]")


def require_some(name: str, values: Iterable[T], kind: type[T]) -> list[T]:
    """The items of ``values``, of which there must be at least one."""
    require(name, values, Iterable, f"a list of {kind.__name__}")
    items = list(values)
    if not items:
        raise ValueError(f"{name}: is empty; expected at least one {kind.__name__}")
    for item in items:
        require(name, item, kind, f"a list of {kind.__name__}")
    return items
