"""The torch function mode that collects the operands which `_local_attention` compares."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from types import FrameType
from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .._ops.registration import register
from .._torch_compat import (
    at_each_level,
    constant_in_graphs,
    keep_in_order,
    outside_function_modes,
    outside_function_transforms,
    remove_function_mode,
)
from ._local_attention import Operands
from ._sharding import Sharding

_PRODUCTS = "matmul", "linalg_matmul", "rmatmul", "mm", "bmm", "einsum", "tensordot", "inner"
_PRODUCTS_WITH_ADDEND = "addmm", "addbmm", "baddbmm"
_REDUCTIONS = (
    torch.std_mean,
    torch.var_mean,
    *(getattr(owner, name) for owner in (torch, Tensor) for name in ("sum", "mean", "std", "var", "amax")),
)
# What the wrapper of a Triton or C++ kernel asks of torch, which does not see the kernel itself.
_RAW_ACCESS = "data_ptr", "stride", "numpy", "array", "dlpack", "empty", "empty_like", "new_empty"
_MAX_HEAD_DIM = 256  # Three wider tensors of one shape are rather those of a fused element-wise kernel.

# Dynamo cannot guard an enum that a constant function returns.
_Kind = Literal["attention", "product", "reduction", "custom op", "raw access"]


@functools.lru_cache(maxsize=4096)
def _classify(func: Any) -> tuple[str, _Kind | None]:
    name = getattr(func, "__name__", "").partition(".")[0].strip("_")
    namespace = str(getattr(func, "__module__", "")).removeprefix("torch._ops.")
    if namespace == "braid":
        return "braid.attention", "attention" if name == "attention" else None
    if "attention" in name and (namespace == "aten" or namespace.startswith("torch")):
        return name, "attention"
    if name in _PRODUCTS + _PRODUCTS_WITH_ADDEND:
        return name, "product"
    if func in _REDUCTIONS:
        return name, "reduction"
    if type(func).__module__.startswith(("torch._ops", "torch._higher")) and namespace != "aten":
        return name, "custom op"
    return name, "raw access" if name in _RAW_ACCESS else None


@constant_in_graphs
def _classify_in_graph(func: Any) -> tuple[str, _Kind | None]:
    return _classify(func)


def _tensors_in(values: Sequence[Any]) -> list[Tensor]:
    items = [item for value in values for item in (value if isinstance(value, (list, tuple)) else [value])]
    return [x for x in items if isinstance(x, Tensor)]


def _keys_among(arguments: Sequence[Any]) -> list[Tensor]:
    """The second tensor, if the first three have the shapes of q, k and v."""
    tensors = [x for x in arguments if isinstance(x, Tensor)][:3]
    if len(tensors) < 3:
        return []
    q, k, v = tensors
    fits = q.dim() == k.dim() >= 3 and k.shape[:-1] == v.shape[:-1]
    # x, cos and sin fit too, but tables are broadcast over heads.
    fits = fits and all(own > 1 or other == 1 for own, other in zip(k.shape, q.shape, strict=True))
    return [k] if fits and q.shape[-1] == k.shape[-1] <= _MAX_HEAD_DIM else []


def _callers() -> Iterator[FrameType]:
    """The frames between the mode and the nearest call of a module, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != torch.nn.Module.__module__:
        if frame.f_code.co_name != "__torch_function__" and frame.f_globals is not globals():
            yield frame
        frame = frame.f_back


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _kernel_call() -> tuple[str, list[Tensor]]:
    """The name and the keys of a running function that has been given q, k and v."""
    for frame in _callers():
        code = frame.f_code
        if _package_of(frame) == "braid_attn":
            break
        if code.co_argcount >= 3:
            values = frame.f_locals
            if keys := _keys_among([values.get(name) for name in code.co_varnames[: code.co_argcount]]):
                return code.co_name, keys
    return "", []


def _may_combine_rows(operands: list[Tensor], result: list[int], own: list[int]) -> bool:
    """Of a product, or of a reduction, which has one operand. ``own`` has the shards' lengths."""
    counts = {*own, *map(sum, combinations(own, 2))} - {0, 1}

    def row_axes(shape: Sequence[int]) -> int:
        """A first axis may join the samples and the rows."""
        is_first = any(size % count == 0 for size in shape[:1] for count in counts)
        return is_first + sum(size in counts for size in shape[1:])

    if len(operands) > 1:
        return any(row_axes(shape) != 1 for shape in [*(x.shape for x in operands), result])
    # A statistic of all channels is left alone, since caches and logs take those.
    *outer, channels = operands[0].shape
    return not counts.isdisjoint(outer[1:]) and result[-1:] == [channels] and not row_axes(result[:-1])


class _ThreadState(threading.local):
    operands: Operands | None = None


_thread = _ThreadState()


def _note(name: str, operands: list[Tensor], result: list[int] | None, own: list[int]) -> None:
    """``result`` is the shape of a product or a reduction. Without it, the ``operands`` are keys."""
    if _thread.operands is None:
        return
    with outside_function_modes(), outside_function_transforms():
        plain = [at_each_level(x)[-1] for x in operands if type(x) is Tensor and x.layout == torch.strided]
        plain = [x for x in plain if x.dim() > 1 and not x.is_meta]
        is_product = result is not None and len(operands) > 1
        pairs = list(combinations(plain, 2) if is_product else zip(plain, plain, strict=True))
        if pairs and (result is None or _may_combine_rows(plain, result, own)):
            for pair in pairs:
                _thread.operands.add(name, *pair)


_note_in_graph = register(
    "note_operands(str name, Tensor[] operands, SymInt[]? result, SymInt[] own) -> ()",
    _note,
    lambda *_: None,
    is_captured=False,
)
keep_in_order(_note_in_graph)


class OperandMode(TorchFunctionMode):
    """It costs the host a Python call for each op, so it is on only for models that run unknown code."""

    def __init__(self, sharding: Sharding) -> None:
        self._sharding = sharding

    def begin(self) -> None:
        self.end()  # No hook runs after an interrupt.
        _thread.operands = self._sharding.operands
        self.__enter__()  # type: ignore[no-untyped-call]

    def end(self) -> None:
        remove_function_mode(self)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, is_traced = kwargs or {}, is_dynamo_compiling()
        if func is Tensor.unflatten:  # From here, torch.compile cannot trace the method.
            func = torch.unflatten
        result = func(*args, **kwargs)
        if is_traced and func not in _REDUCTIONS and len(_tensors_in([*args, *kwargs.values()])) < 2:
            return result
        name, kind = _classify_in_graph(func) if is_traced else _classify(func)
        if kind is None:
            return result

        given, shape = [*args, *(value for key, value in kwargs.items() if key != "out")], None
        if kind == "attention":
            operands = _tensors_in([kwargs["key"]] if "key" in kwargs else given[1:2])
        elif kind in ("product", "reduction") and (results := _tensors_in([result])):
            operands, shape = _tensors_in(given)[name in _PRODUCTS_WITH_ADDEND :], list(results[0].shape)
        elif kind == "raw access" and not is_traced:
            name, operands = _kernel_call()
        else:
            operands = _keys_among(given)
        operands = [x for x in operands if not isinstance(x, torch.nn.Parameter)]
        sharding = self._sharding  # An op could not read it: a graph changes it only once it has run.
        if len(operands) > (kind == "product") and sharding.is_sharded:
            own = [sharding.own_count(sequence, rows) for sequence, rows in sharding.lengths.items()]
            if is_traced:
                _note_in_graph(name, [x.detach() for x in operands], shape, own)
            else:
                frames = (each for each in _callers() if _package_of(each) not in ("torch", "braid_attn"))
                _note(
                    next((f"{name} in {each.f_code.co_name}" for each in frames), name), operands, shape, own
                )
        return result
