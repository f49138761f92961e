"""The torch calls that may be recorded, by name. Any other keeps a ``forward`` from being replayed.

None writes to a tensor that other code can read, and the shapes of their results follow from those of their
operands. A ``forward`` that makes only these calls therefore cannot branch on the elements of a tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# They give no tensor, and their answers follow from the signature of the call.
QUERIES = {
    *("shape", "size", "ndim", "dim", "numel", "__len__", "stride", "is_contiguous", "layout", "is_nested"),
    *("dtype", "is_floating_point", "is_complex", "device", "is_cuda"),
}

# By the signature, they return their operand either always or never.
CONVERSIONS = {"to", "type_as", "float", "bfloat16", "bool", "contiguous", "flatten", "dropout"}

_ON_TENSORS = {
    *("add", "sub", "mul", "div", "neg", "pow", "__rsub__", "__rdiv__", "__rpow__", "__eq__", "outer"),
    *("exp", "sin", "cos", "tanh", "sigmoid", "rsqrt", "silu", "gelu", "layer_norm", "rms_norm", "linear"),
    *("cat", "concat", "stack", "meshgrid", "pad_sequence", "index_select", "to", "type_as"),
    # Braid's own, beside its ops.
    *("gemm_with_gelu", "project_joined", "activate_reusing_input", "join_rows", "counted_sdpa"),
}
# A tensor after the first operand would be read as a size or an axis.
_ON_ONE_TENSOR = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "unfold", "view_as_real"),
    *("T", "transpose", "permute", "movedim", "chunk", "split", "unbind", "repeat", "repeat_interleave"),
    *("float", "bfloat16", "bool", "contiguous", "resolve_conj", "mean", "pad", "new_ones"),
}


def name_of(function: Any) -> str:
    """For the getter of a property, that of the property."""
    name: str = function.__name__
    return function.__self__.__name__ if name == "__get__" else name


def view_in_place_of(name: str, arguments: Sequence[Any], operands: Sequence[Tensor]) -> str | None:
    """If the call only copies one tensor, as it may for a batch of one: what to append to that for a view."""
    if len(operands) != 1 or name not in ("cat", "pad_sequence") or not operands[0].is_contiguous():
        return None
    is_batch_first = len(arguments) > 1 and arguments[1] is True
    return "" if name == "cat" else "[None]" if is_batch_first else None


def may_record(name: str, arguments: Sequence[Any], operands: Sequence[Tensor]) -> bool:
    """``operands`` are all the tensors of the call."""
    if name == "__getitem__":
        return all(index.dtype in (torch.int32, torch.int64) for index in operands[1:])
    if name == "where":
        return len(arguments) == 3
    if name in ("arange", "zeros", "ones"):
        return not operands
    return name in _ON_TENSORS or (name in _ON_ONE_TENSOR and len(operands) == 1)
