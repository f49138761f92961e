"""Turns torch tensors into what the native module takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from .. import _encoding

if TYPE_CHECKING:
    from .._native import Context, Norm, NormGradients, Pair, Rope, Table, Transform, View

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = {dtype: number for number, dtype in enumerate(_FLOATS + _INTEGERS)}
_NORM_KINDS = {_encoding.RMS_NORM: 0, _encoding.LAYER_NORM: 1}
_LAYOUTS = {_encoding.INTERLEAVED: 0, _encoding.HALF: 1}
NO_LIMITS = None, None, 0.0  # No window and no softcap.


def range_table(table: torch.Tensor) -> Table:
    if not table.is_cpu or table.dtype != torch.int32 or table.dim() != 1 or not table.is_contiguous():
        raise ValueError(
            f"mask: a RangeMask's table is {table.dtype} on {table.device}; it must stay int32 on the CPU"
        )
    return table.data_ptr(), len(table)


class Call:
    """One native call on one device. It keeps the call's scratch memory and copies alive."""

    __slots__ = ("_device", "_kept")

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kept: list[torch.Tensor] = []

    def context(self) -> Context:
        gpu = self._device.index
        if self._device.type == "cpu":
            return -1, 0, torch.get_num_threads(), self._allocate
        return gpu, torch._C._cuda_getCurrentRawStream(gpu), 0, self._allocate

    def view(self, name: str, tensor: torch.Tensor) -> View:
        if tensor.device != self._device:
            raise ValueError(f"{name}: is on {tensor.device}; expected {self._device}, like the first tensor")
        dtype = DTYPES.get(tensor.dtype)
        if dtype is None:
            raise TypeError(
                f"{name}: is {tensor.dtype}; expected bfloat16, float16 or float32, "
                "or for a mask or an index, bool, uint8 or a signed integer"
            )
        if tensor.is_neg():  # The imaginary part of a conjugate view: its sign is not in its memory.
            tensor = self._keep(tensor.resolve_neg())
        return tensor.data_ptr(), dtype, tensor.shape, tensor.stride()

    def optional_view(self, name: str, tensor: torch.Tensor | None) -> View | None:
        return None if tensor is None else self.view(name, tensor)

    def transform(
        self, norm_name: str, index: int, tables: _encoding.Tables, kinds: list[int], eps: list[float]
    ) -> Transform:
        """Decodes transform number ``index``."""
        norm_kind, layout = kinds[index * _encoding.KINDS_EACH : (index + 1) * _encoding.KINDS_EACH]
        weight, bias, cos, sin = tables[index * _encoding.TABLES_EACH : (index + 1) * _encoding.TABLES_EACH]
        norm: Norm | None = None
        if norm_kind != _encoding.ABSENT:
            affine = self.optional_view(norm_name, weight), self.optional_view(norm_name, bias)
            norm = _NORM_KINDS[norm_kind], *affine, eps[index]
        return norm, self.rope("rope", cos, sin, layout)

    def rope(self, name: str, cos: torch.Tensor | None, sin: torch.Tensor | None, layout: int) -> Rope | None:
        if cos is None or sin is None:
            return None
        if cos.stride() != sin.stride() or cos.is_neg() or sin.is_neg():
            cos, sin = (self._keep(table.resolve_neg().contiguous()) for table in (cos, sin))
        return self.view(name, cos), self.view(name, sin), _LAYOUTS[layout]

    def norm_gradients(self, index: int, gradients: _encoding.Tables) -> NormGradients:
        """Of transform number ``index``, where ``gradients`` are laid out as the tables are."""
        first = index * _encoding.TABLES_EACH
        return self.optional_view("weight", gradients[first]), self.optional_view(
            "bias", gradients[first + 1]
        )

    def parts(self, outs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor]) -> list[Pair]:
        return [(self.view("outs", a), self.view("lses", b)) for a, b in zip(outs, lses, strict=True)]

    def _allocate(self, size: int) -> int:
        return self._keep(torch.empty(size, dtype=torch.uint8, device=self._device)).data_ptr()

    def _keep(self, tensor: torch.Tensor) -> torch.Tensor:
        self._kept.append(tensor)
        return tensor


def new_output(q: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """The rows and heads of ``q``, in the width of ``v``."""
    shape = list(q.shape)
    shape[-1] = v.shape[-1]
    return q.new_empty(shape)


def new_lse(like: torch.Tensor) -> torch.Tensor:
    """For ``[..., S, H, D]``."""
    *samples, rows, heads, _ = like.shape
    return like.new_empty((*samples, heads, rows), dtype=torch.float32)
