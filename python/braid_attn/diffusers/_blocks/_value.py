"""A tensor of a block, which may not have been computed yet."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor

Self = TypeVar("Self", bound="Value")

_PLAIN_TYPES = Tensor, torch.nn.Parameter
NATIVE_DTYPES = torch.bfloat16, torch.float32, torch.float16


class Expression:
    """How to compute a value from others, which are its fields."""

    def compute(self, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def read_only(self) -> Tensor | None:
        """The result, if it can be had more cheaply by code that will not write to it."""
        return None

    def fits_epilogue(self) -> bool:
        """Whether the GEMM of its operand can compute it, and need not store that operand."""
        return False

    def operands(self) -> Iterable[object]:
        """Its values, among other things."""
        return self.__dict__.values()


class Value:
    """Holds a tensor, or else an expression.

    Attributes:
        is_native: Whether Braid's kernels can read it.
        is_unshared: Whether its tensor is new, and has not been given to any other code.
        readers: The values whose expressions read it. Views of one tensor share the list.
    """

    __slots__ = (
        "__weakref__",
        "_tensor",
        "device",
        "dtype",
        "expression",
        "is_native",
        "is_unshared",
        "readers",
        "shape",
    )

    def __init__(self, tensor: Tensor, readers: list[weakref.ref[Value]] | None = None) -> None:
        self._tensor: Tensor | None = tensor
        self.expression: Expression | None = None
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        self.is_native = type(tensor) in _PLAIN_TYPES and self.dtype in NATIVE_DTYPES and 0 not in self.shape
        self.is_unshared = False
        self.readers = [] if readers is None else readers

    def derive(
        self: Self, expression: Expression, dtype: torch.dtype, shape: torch.Size | None = None
    ) -> Self:
        """A deferred value on the same device, and by default of the same shape."""
        value = object.__new__(type(self))
        value._tensor, value.expression, value.is_native, value.readers = None, expression, True, []
        value.shape, value.dtype, value.device, value.is_unshared = (
            shape or self.shape,
            dtype,
            self.device,
            False,
        )
        reader: weakref.ref[Value] = weakref.ref(value)
        for operand in expression.operands():
            if isinstance(operand, Value):
                operand.readers.append(reader)
        return value

    def settle(self, tensor: Tensor) -> None:
        """Takes the result of its expression, and lets go of the operands."""
        self._tensor, self.expression = tensor, None

    def tensor(self) -> Tensor:
        if self.expression is not None:
            self.settle(self.expression.compute(self.dtype))
        self.is_unshared = False
        assert self._tensor is not None
        return self._tensor

    def has_plain_type(self) -> bool:
        return self.expression is not None or type(self._tensor) is Tensor

    def readable(self) -> Tensor:
        """For a kernel, which only reads it, and is fast only if its channels are adjacent."""
        tensor = None if self.expression is None else self.expression.read_only()
        if tensor is None:
            tensor = self.tensor()
        return tensor if tensor.stride(-1) == 1 else tensor.contiguous()

    def writable(self) -> Tensor:
        """For code that may write to it in place. Whatever still has to read it does so first."""
        tensor = self.tensor()
        while self.readers:
            reference = self.readers.pop()
            _run_epilogues_of(reference())  # That may end the reader.
            if (reader := reference()) is not None:
                reader.tensor()
        return tensor


def _run_epilogues_of(value: Value | None) -> None:
    for reference in () if value is None else value.readers:
        reader = reference()
        if reader is not None and reader.expression is not None and reader.expression.fits_epilogue():
            reader.tensor()
