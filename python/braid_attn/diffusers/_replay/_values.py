"""The Python values on which a recording may depend."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

IMMUTABLE = frozenset({type(None), type(...), bool, int, float, str, torch.Size, torch.dtype, torch.device})


class UnrecordableError(Exception):
    """A replay might not do what the code would."""


def signature_of(value: Any, tensors: list[Tensor]) -> Hashable:
    """All of an argument but the elements of its tensors, which are appended to ``tensors``."""
    kind: Any = type(value)
    if kind is float:  # 0.0 equals -0.0, and NaN equals nothing.
        return kind, value.hex()
    if kind in IMMUTABLE:
        return kind, value
    if kind is Tensor and value.layout is torch.strided and not value.is_nested:
        tensors.append(value)
        return value.shape, value.stride(), value.dtype, value.device
    if kind is tuple or kind is list:
        return kind, *[signature_of(item, tensors) for item in value]
    if kind is dict:
        return kind, *[signature_of(item, tensors) for item in (*value, *value.values())]
    raise UnrecordableError(f"an argument is a {kind.__name__}")
