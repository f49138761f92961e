"""Checks of Python types. Shapes are checked in C++.

Most run in every call of a layer, so they build nothing until they have found a fault.
"""

import operator
from collections.abc import Iterable
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

MAX_HEAD_DIM = 512
MAX_8BIT_HEAD_DIM = 128
MAX_SPARSE_HEAD_DIM = 128
MIN_SPARSE_KEYS = 8192
PRECISIONS = "exact", "8bit"

_NUMBERS: Any = float, int, torch.SymFloat
_FARTHEST = 2**62  # This is beyond any key, and still fits an op's integers.
_COUNTS: Any = int, torch.SymInt
_FLAGS = bool, int, type(None)
ITERABLES = list, tuple, Iterable  # isinstance is slow for the abstract class, so it comes last.


def wrong_type(name: str, value: object, expected: str) -> TypeError:
    kind = type(value)
    got = f"torch.nn.{kind.__name__}" if kind.__module__.startswith("torch.nn.modules") else kind.__name__
    return TypeError(f"{name}: got {got}; expected {expected}")


def require(name: str, value: object, kinds: type | tuple[type, ...], expected: str) -> None:
    if not isinstance(value, kinds):
        raise wrong_type(name, value, expected)


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise wrong_type(name, value, "a tensor")


def require_strided(name: str, value: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise wrong_type(name, value, "a tensor")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name}: got a sparse or nested tensor; expected a strided one")


def require_optional(name: str, value: Tensor | None) -> None:
    if value is not None:
        require_strided(name, value)


def require_integer(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or (isinstance(value, Tensor) and value.is_floating_point()):
        raise wrong_type(name, value, "an integer")
    number = operator.index(value)
    if abs(number) >= 2**63:
        raise ValueError(f"{name}: got {number}; expected an integer of at most 64 bits")
    return number


def require_activations(name: str, value: Tensor) -> None:
    require_strided(name, value)
    if value.ndim != 4:
        raise ValueError(f"{name}: has shape {list(value.shape)}; expected [B, S, H, D]")


def require_number(name: str, value: Any, expected: str = "a number") -> float:
    """Python's own number, also for one of NumPy's. It stays symbolic in a compiled graph."""
    if isinstance(value, _NUMBERS):
        number: float = value
        return number
    require(name, value, Real, expected)
    return float(value)


def require_scale(scale: object) -> float | None:
    return None if scale is None else require_number("scale", scale, "a number or None")


def require_precision(precision: object) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f"precision: got {precision!r}; expected 'exact' or '8bit'")


def _is_numpy_scalar(value: Any) -> bool:
    return type(value).__module__ == "numpy" and value.ndim == 0


def require_causal(causal: object) -> bool:
    if not isinstance(causal, _FLAGS) and not _is_numpy_scalar(causal):
        raise wrong_type("causal", causal, "True or False")
    return bool(causal)


def require_count(name: str, value: Any) -> int:
    """An integer that stays symbolic in a compiled graph."""
    count: int = value if isinstance(value, _COUNTS) else require_integer(name, value)
    return count


def _require_side(side: Any) -> int | None:
    if side is None:
        return None
    keys = require_count("window", side)
    if keys < -1:
        raise ValueError(f"window: reaches {keys} keys; expected 0 or more, or None or -1 for an open side")
    return None if keys == -1 else min(keys, _FARTHEST)


def require_window(window: Any) -> tuple[int | None, int | None]:
    """How many keys a query sees before and after the one that it faces, with None for all."""
    if not isinstance(window, (list, tuple)) and getattr(window, "ndim", 0) == 0:
        window = window, window
    if len(window) != 2:
        raise ValueError(f"window: got {len(window)} items; expected a pair (before, after), or one integer")
    return _require_side(window[0]), _require_side(window[1])


def require_softcap(softcap: Any) -> float:
    return float(require_number("softcap", softcap, "a number or None"))


def require_sparse(sparse: Any) -> float | None:
    """The share, or None if it is all pairs."""
    if sparse is None:
        return None
    if isinstance(sparse, bool) or not isinstance(sparse, (float, int, torch.SymFloat, Real)):
        raise wrong_type("sparse", sparse, "a share such as 0.15, or None")
    share = float(sparse)
    if not 0 < share <= 1:
        raise ValueError(f"sparse: got {sparse}; expected a share above 0, and at most 1")
    return None if share == 1 else share


def require_rows(name: str, rows: slice) -> list[int]:
    """The start and stop of a slice, which may count from the end."""
    require(name, rows, slice, "a slice or None")
    if rows.step not in (None, 1):
        raise ValueError(f"{name}: has step {rows.step}; expected adjacent rows")
    start = 0 if rows.start is None else require_count(name, rows.start)
    return [start, _FARTHEST if rows.stop is None else require_count(name, rows.stop)]


def require_some(name: str, values: Iterable[T], kind: type[T]) -> list[T]:
    """The items of ``values``, of which there must be at least one."""
    if not isinstance(values, ITERABLES):
        raise wrong_type(name, values, f"a list of {kind.__name__}")
    items = list(values)
    if not items:
        raise ValueError(f"{name}: is empty; expected at least one {kind.__name__}")
    for index, item in enumerate(items):
        if not isinstance(item, kind):
            raise wrong_type(f"{name}[{index}]", item, f"a {kind.__name__}")
    return items
