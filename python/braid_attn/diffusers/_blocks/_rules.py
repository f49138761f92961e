"""Which of torch's operations are deferred, and how each extends the expression of its operands.

A rule takes the operation's arguments, with values for tensors. It returns None if the operation must run.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._ops import activation
from ..._torch_compat import dispatch_modes, is_any_autocast_enabled
from ..._transforms import LayerNorm, Norm, RMSNorm
from . import _operations
from ._expressions import (
    Activated,
    Beside,
    Gated,
    Gathered,
    Joined,
    Modulated,
    OnePlus,
    Projected,
    Updated,
    Widened,
)
from ._value import NATIVE_DTYPES, Value

Rule = Callable[..., Value | None]

_MAX_NORM_CHANNELS = 16384
_GELU_BY_APPROXIMATION = {"none": activation.GELU, "tanh": activation.GELU_TANH}


def _is_native(x: object) -> bool:
    return isinstance(x, Value) and x.is_native


def _is_rows(x: Any) -> bool:
    return isinstance(x, Value) and x.is_native and len(x.shape) == 3


def _is_table_for(rows: Value, table: Value) -> bool:
    """Whether it has the channels of ``rows``, and broadcasts to them."""
    shape, its = rows.shape, table.shape
    if len(shape) != 3 or not 0 < len(its) <= 3:
        return False
    samples, length, channels = its if len(its) == 3 else (1, 1, *its)[-3:]
    return channels == shape[2] and length in (1, shape[1]) and samples in (1, shape[0])


def _promoted(a: Value, b: Value) -> torch.dtype:
    return a.dtype if a.dtype == b.dtype else torch.float32


def _narrow(x: Value) -> Value:
    """The same numbers, from before any cast to fp32."""
    return x.expression.source if isinstance(x.expression, Widened) else x


def _cast(x: Value, dtype: object = None, *others: object, **options: object) -> Value | None:
    if isinstance(dtype, torch.device) and dtype == x.device and not (others or options):
        return x
    if (
        others
        or options
        or not x.is_native
        or not isinstance(dtype, torch.dtype)
        or dtype not in NATIVE_DTYPES
    ):
        return None
    if dtype == x.dtype:
        return x
    if dtype == torch.float32:
        return x.derive(Widened(x), dtype)
    pending = x.expression
    is_rounded_by_kernel = isinstance(pending, Modulated) or (
        isinstance(pending, Updated) and pending.residual.dtype == dtype
    )
    return x.derive(pending, dtype) if pending and is_rounded_by_kernel and x.dtype == torch.float32 else None


def _float(x: Value, **options: object) -> Value | None:
    return _cast(x, torch.float32, **options)


def _type_as(x: Value, other: Value) -> Value | None:
    return _cast(x, other.dtype) if other.device == x.device else None


def normalize(
    kind: type[Norm], x: Value, weight: Any, bias: Any, eps: object, dtype: torch.dtype
) -> Value | None:
    """A norm over the channels, whose result is in ``dtype``."""
    if not (_is_rows(x) and x.shape[2] <= _MAX_NORM_CHANNELS and isinstance(eps, float) and eps > 0):
        return None
    for each in (weight, bias):
        if each is not None and not (_is_native(each) and each.shape == (x.shape[2],)):
            return None
    weight, bias = None if weight is None else _narrow(weight), None if bias is None else _narrow(bias)
    return x.derive(Modulated(_narrow(x), kind, eps, weight, bias), dtype)


@functools.cache
def _dtype_of_norm(
    function: Callable[..., Tensor], device: torch.device, dtype: torch.dtype, _autocast: object
) -> torch.dtype:
    """Autocast widens a norm or not, by the device and the version of torch."""
    return function(torch.empty(0, 1, device=device, dtype=dtype), (1,)).dtype


def _torch_norm(
    kind: type[Norm],
    function: Callable[..., Tensor],
    x: Any,
    shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: object = None,
) -> Value | None:
    if not _is_rows(x) or shape != x.shape[2:]:
        return None
    dtype = x.dtype
    if is_any_autocast_enabled():
        dtype = _dtype_of_norm(function, x.device, dtype, torch.is_autocast_enabled(x.device.type))
    return normalize(kind, x, weight, bias, eps, dtype)


def may_rearrange_gemms(x: Value) -> bool:
    """Whether projections of it may get an epilogue, or accumulate in place. Neither has a gradient."""
    if not _is_rows(x) or x.dtype == torch.float32:
        return False
    is_observed = torch.is_grad_enabled() or is_any_autocast_enabled() or dispatch_modes()
    return not is_observed and _operations.has_fast_epilogue(x.device)


def may_defer_projection(x: Value, in_channels: int, out_channels: int) -> bool:
    """Whether it may begin an MLP, whose GELU cuBLAS could apply in its epilogue."""
    return out_channels > in_channels and may_rearrange_gemms(x)


def _linear(x: Any, weight: Any = None, bias: Any = None, **options: object) -> Value | None:
    if options or not all(_is_native(each) and each.dtype == x.dtype for each in (x, weight, bias)):
        return None
    if len(weight.shape) != 2 or not may_defer_projection(x, weight.shape[1], weight.shape[0]):
        return None
    shape = torch.Size((*x.shape[:2], weight.shape[0]))
    out: Value = x.derive(Projected(x, weight, bias), x.dtype, shape)
    return out


def _activate(function: int | None, x: Value) -> Value | None:
    return x.derive(Activated(function, x), x.dtype) if function is not None and _is_rows(x) else None


def _gelu(x: Value, approximate: str = "none", **options: object) -> Value | None:
    return None if options else _activate(_GELU_BY_APPROXIMATION.get(approximate), x)


def _silu(x: Value, inplace: bool = False) -> Value | None:
    return None if inplace else _activate(activation.SILU, x)


def _bare_norm(x: Value) -> Modulated | None:
    return x.expression if isinstance(x.expression, Modulated) and x.expression.is_bare_norm() else None


def _rows_and_table(a: Any, b: Any, rank: Callable[[Value], int]) -> tuple[Value, Value] | None:
    """Orders the operands of a commutative operation. If both orders fit, rows have the higher rank."""
    if not (isinstance(a, Value) and isinstance(b, Value) and a.is_native and b.is_native):
        return None
    if a.shape == b.shape and rank(b) > rank(a):
        a, b = b, a
    return (a, b) if _is_table_for(a, b) else (b, a) if _is_table_for(b, a) else None


def _rank_as_multiplicand(x: Value) -> int:
    return -1 if isinstance(x.expression, OnePlus) else isinstance(x.expression, (Modulated, Activated))


def _multiply(a: Any, b: Any) -> Value | None:
    if (operands := _rows_and_table(a, b, _rank_as_multiplicand)) is None:
        return None
    (rows, table), dtype = operands, _promoted(a, b)
    pending = rows.expression
    if isinstance(table.expression, OnePlus):
        norm = _bare_norm(rows) or Modulated(_narrow(rows))
        return rows.derive(norm.with_tables(table.expression.table, None), dtype)
    if isinstance(pending, Activated) and pending.factor is None and (a.shape, a.dtype) == (b.shape, b.dtype):
        return rows.derive(Activated(pending.function, pending.source, table), dtype)
    return rows.derive(Gated(_narrow(rows), _narrow(table)), dtype)


def _rank_as_summand(x: Value) -> int:
    return isinstance(x.expression, (Modulated, Gated))


def _add_update(residual: Value, update: Value, dtype: torch.dtype) -> Value:
    gate = None
    if isinstance(pending := update.expression, Gated):
        update, gate = pending.rows, pending.gate
    normed = _bare_norm(update)
    source = _narrow(update) if normed is None else normed.source
    return residual.derive(Updated(_narrow(residual), source, gate, normed), dtype)


def _add_to_stacked_tables(offsets: Any, tables: Any) -> Value | None:
    """``offsets + tables.float()``, for ``[1, 1, N, C]`` and ``[B, S, N, C]``, as Wan 2.2 has them."""
    if not (_is_native(offsets) and _is_native(tables) and isinstance(tables.expression, Widened)):
        return None
    if len(tables.shape) != 4 or offsets.shape != (1, 1, *tables.shape[2:]):
        return None
    rows, shift = (Value(x.tensor().flatten(2)) for x in (tables.expression.source, offsets))
    total: Value = type(tables)(Modulated(rows, shift=shift).compute(torch.float32).view(tables.shape))
    return total


def _add(a: Any, b: Any) -> Value | None:
    if type(b) in (int, float) and b == 1 and _is_native(a):
        table: Value = a
        return table.derive(OnePlus(_narrow(table)), table.dtype)
    # Of two that have no expression, the first is taken for the residual.
    if (operands := _rows_and_table(b, a, _rank_as_summand)) is None:
        return _add_to_stacked_tables(a, b)
    (rows, other), dtype = operands, _promoted(a, b)
    pending, is_full = rows.expression, other.shape == rows.shape
    if isinstance(pending, Modulated) and pending.shift is None and not (is_full and pending.scale is None):
        return rows.derive(pending.with_tables(pending.scale, _narrow(other)), dtype)
    return _add_update(other, rows, dtype) if is_full else None


def _subscript(x: Value, key: object) -> Value | None:
    """``(1 + scale)[:, None]`` is ``1 + scale[:, None]``."""
    if not isinstance(x.expression, OnePlus):
        return None
    parts = key if isinstance(key, tuple) else (key,)
    if not all(part is None or isinstance(part, slice) for part in parts):
        return None
    table = type(x)(x.expression.table.tensor()[parts], x.expression.table.readers)
    return table.derive(OnePlus(table), x.dtype) if table.is_native else None


def _unsqueeze(x: Value, dim: object = None) -> Value | None:
    return _subscript(x, (slice(None), None)) if dim == 1 and x.shape else None


def _index_select(table: Value, dim: object = None, index: Any = None, **options: object) -> Value | None:
    is_lookup = table.is_native and len(table.shape) == 2 and dim == 0 and isinstance(index, Value)
    if options or not is_lookup or len(index.shape) != 1 or index.shape[0] == 0:
        return None
    return table.derive(Gathered(table, index), table.dtype, index.shape + table.shape[1:])


def _concatenate(tensors: Any, dim: object = 0, **options: object) -> Value | None:
    if (
        options
        or len(tensors) != 2
        or not all(map(_is_rows, tensors))
        or tensors[0].dtype != tensors[1].dtype
    ):
        return None
    first: Value = tensors[0]
    second: Value = tensors[1]
    if dim in (2, -1) and first.shape[:2] == second.shape[:2]:
        shape = torch.Size((*first.shape[:2], first.shape[2] + second.shape[2]))
        return first.derive(Beside(first, second), first.dtype, shape)
    if dim == 1 and first.shape[::2] == second.shape[::2]:
        samples, rows, channels = first.shape
        return first.derive(
            Joined(first, second), first.dtype, torch.Size((samples, rows + second.shape[1], channels))
        )
    return None


# By the name of a tensor's method.
METHODS: dict[str, Rule] = {
    "__add__": _add,
    "__radd__": _add,
    "__mul__": _multiply,
    "__rmul__": _multiply,
    "__getitem__": _subscript,
    "unsqueeze": _unsqueeze,
    "float": _float,
    "to": _cast,
    "type_as": _type_as,
    "index_select": _index_select,
}

FUNCTIONS: dict[Callable[..., Any], Rule] = {
    functional.layer_norm: functools.partial(_torch_norm, LayerNorm, functional.layer_norm),
    functional.rms_norm: functools.partial(_torch_norm, RMSNorm, functional.rms_norm),
    functional.linear: _linear,
    functional.gelu: _gelu,
    functional.silu: _silu,
    torch.cat: _concatenate,
}
