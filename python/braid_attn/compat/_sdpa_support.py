"""Decides whether Braid runs a call of ``scaled_dot_product_attention``.

Braid takes only calls that torch accepts. All others go to torch, which runs them or raises its own error.
Each function returns the reason to pass a call on, or None. Reasons are counted, so none holds a size.
"""

import functools
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._autocast import is_autocasting
from .._checks import MAX_8BIT_HEAD_DIM, MAX_HEAD_DIM, MAX_SPARSE_HEAD_DIM, require_number
from .._info import kernel
from .._interception import intercepting_mode, intercepting_tensor, is_differentiating
from .._torch_compat import at_each_level, constant_in_graphs, is_jit_tracing

_DTYPES = torch.float32, torch.bfloat16, torch.float16
_NUMBERS: Any = float, int, torch.SymFloat, Real
_MIN_SCALE, _MAX_SCALE = 1e-33, 1e38
WIDE_HEAD = f"a head dim is above {MAX_HEAD_DIM}"
_SHAPES = "the shapes do not fit together"


class Arguments(NamedTuple):
    """Those of torch's function, not yet checked."""

    query: Any
    key: Any
    value: Any
    attn_mask: Any = None
    dropout_p: Any = 0.0
    is_causal: Any = False
    scale: Any = None
    enable_gqa: Any = False


def is_causal_bias(mask: object) -> bool:
    """It has a variant and two lengths, and no entries. Importing its class would import the compiler."""
    return type(mask).__name__ == "CausalBias"


def dtype_under_autocast(x: Tensor) -> torch.dtype:
    if x.is_floating_point() and x.dtype != torch.float64 and is_autocasting(x):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def requires_grad(tensors: Sequence[Tensor]) -> bool:
    """Whether a backward pass may reach one, even from outside ``vmap`` or ``jvp``."""
    return torch.is_grad_enabled() and any(level.requires_grad for x in tensors for level in at_each_level(x))


def needs_gradient(tensors: Sequence[Tensor]) -> bool:
    """Or a tangent."""
    return is_differentiating() or requires_grad(tensors)


@functools.cache
def _ask_for_kernel(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return f"the device is {device.type}"
    try:
        kernel(device, torch.bfloat16, 64)
    except NotImplementedError as error:
        return f"Braid has no kernel for {device} ({error})"
    return None


@constant_in_graphs
def _missing_kernel(device: torch.device) -> str | None:
    return _ask_for_kernel(device)


def unsupported_trace() -> str | None:
    """The graphs of torch.jit are meant to run without Python."""
    return "torch.jit is tracing" if not is_dynamo_compiling() and is_jit_tracing() else None


def _unsupported_options(call: Arguments) -> str | None:
    if not isinstance(call.dropout_p, _NUMBERS) or call.dropout_p != 0:
        return "dropout_p is not 0"
    if not (isinstance(call.is_causal, bool) and isinstance(call.enable_gqa, bool)):
        return "is_causal or enable_gqa is not a bool"
    if call.is_causal and call.attn_mask is not None:  # Some of torch's kernels take both.
        return "attn_mask and is_causal are both set"
    scale = call.scale
    if scale is None or (
        isinstance(scale, _NUMBERS)
        and (scale == 0 or _MIN_SCALE < abs(require_number("scale", scale)) < _MAX_SCALE)
    ):
        return None
    return "scale is not a number in Braid's range"


def unsupported_tensors(tensors: Sequence[Any]) -> str | None:
    for x in tensors:
        if not isinstance(x, Tensor):
            return "an argument is not a tensor"
        if x.is_nested or x.layout != torch.strided:
            return "a tensor is nested or sparse"
        if x.device != tensors[0].device:
            return "the tensors are on different devices"
    dtype = dtype_under_autocast(tensors[0])
    if dtype not in _DTYPES:
        return f"the dtype is {dtype}"
    if any(dtype_under_autocast(x) != dtype for x in tensors[1:3]):
        return "query, key and value differ in dtype"
    return _missing_kernel(tensors[0].device)


def _broadcast(first: Sequence[int], second: Sequence[int]) -> list[int] | None:
    """Unlike ``torch.broadcast_shapes``, this does not raise, which a trace could not recover from."""
    sizes = []
    for axis in range(-max(len(first), len(second)), 0):
        one = first[axis] if axis >= -len(first) else 1
        other = second[axis] if axis >= -len(second) else 1
        if one != other and one != 1 and other != 1:
            return None
        sizes.append(other if one == 1 else one)
    return sizes


def _shape_of_scores(call: Arguments) -> list[int] | None:
    """None if torch would not combine these shapes."""
    q, k, v = call.query.shape, call.key.shape, call.value.shape
    if min(len(q), len(k), len(v)) < (3 if call.enable_gqa else 2) or q[-1] != k[-1] or k[-2] != v[-2]:
        return None
    of_keys, of_values = k[:-2], v[:-2]
    if call.enable_gqa:
        if q[-3] % k[-3] != 0 or q[-3] % v[-3] != 0:
            return None
        of_keys, of_values = (*k[:-3], q[-3]), (*v[:-3], q[-3])
    leading = _broadcast(q[:-2], of_keys)
    if leading is None or _broadcast(leading, of_values) is None:
        return None
    return [*leading, q[-2], k[-2]]


def unsupported_mask(mask: Tensor, query: Tensor, scores: list[int]) -> str | None:
    if is_causal_bias(mask):
        return None if [vars(mask)["seq_len_q"], vars(mask)["seq_len_kv"]] == scores[-2:] else _SHAPES
    if dtype_under_autocast(mask) not in (torch.bool, torch.float32, dtype_under_autocast(query)):
        return f"the mask's dtype is {mask.dtype}"
    if mask.dim() < 2 and query.dim() == 4:  # Only some of torch's kernels take it.
        return "the mask has under two axes"
    return None if _broadcast(mask.shape, scores) == scores else _SHAPES


def unsupported_in_8_bits(tensors: Sequence[Tensor]) -> str | None:
    """``tensors`` are q, k, v and perhaps a mask."""
    if dtype_under_autocast(tensors[0]) == torch.float32:
        return "8 bits do not take float32"
    if any(x.shape[-1] > MAX_8BIT_HEAD_DIM for x in tensors[:3]):
        return f"8 bits take head dims up to {MAX_8BIT_HEAD_DIM}"
    return "8 bits have no gradient" if needs_gradient(tensors) else None


def unsupported_when_sparse(tensors: Sequence[Tensor]) -> str | None:
    if any(x.shape[-1] > MAX_SPARSE_HEAD_DIM for x in tensors):
        return f"sparse attention takes head dims up to {MAX_SPARSE_HEAD_DIM}"
    return "sparse attention has no gradient" if needs_gradient(tensors) else None


def unsupported(call: Arguments, precision: str) -> str | None:
    tensors, mask = [call.query, call.key, call.value], call.attn_mask
    given = tensors if mask is None or is_causal_bias(mask) else [*tensors, mask]
    if reason := intercepting_mode() or intercepting_tensor(given):
        return reason
    if reason := unsupported_trace() or _unsupported_options(call) or unsupported_tensors(given):
        return reason
    if any(x.numel() == 0 for x in tensors):
        return "a tensor is empty"
    scores = _shape_of_scores(call)
    if scores is None:
        return _SHAPES
    if any(x.shape[-1] > MAX_HEAD_DIM for x in tensors):
        return WIDE_HEAD
    if mask is not None and (reason := unsupported_mask(mask, call.query, scores)):
        return reason
    return unsupported_in_8_bits(given) if precision == "8bit" else None
