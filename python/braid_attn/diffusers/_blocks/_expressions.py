"""The expressions that may be deferred, and the kernels that compute them. Rows are ``[B, S, C]``."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..._encoding import encode
from ..._ops import activation, modulation
from ..._transforms import LayerNorm, Norm, RMSNorm
from ._operations import join_rows, project_joined, project_with_gelu
from ._value import Expression, Value


def _read(value: Value | None) -> Tensor | None:
    return None if value is None else value.readable()


@dataclass(eq=False)
class Widened(Expression):
    """A cast to fp32. Kernels compute in fp32 anyway, so they read the source."""

    source: Value

    def compute(self, dtype: torch.dtype) -> Tensor:
        return self.source.tensor().to(dtype)


@dataclass(eq=False)
class OnePlus(Expression):
    table: Value

    def compute(self, dtype: torch.dtype) -> Tensor:
        return self.table.tensor().to(dtype) + 1


@dataclass(eq=False)
class Gathered(Expression):
    """``table[index]``, for ``[T, C]`` and ``[S]``."""

    table: Value
    index: Value

    def compute(self, dtype: torch.dtype) -> Tensor:
        return self.table.tensor().index_select(0, self.index.tensor())


@dataclass(eq=False)
class Joined(Expression):
    """The rows of two streams. Single-stream blocks join what the block before them has split."""

    first: Value
    second: Value
    _rows: Tensor | None = None

    def compute(self, dtype: torch.dtype) -> Tensor:
        return torch.cat([self.first.tensor(), self.second.tensor()], 1)

    def read_only(self) -> Tensor:
        if self._rows is None:
            self._rows = join_rows(self.first.tensor(), self.second.tensor())
        return self._rows


@dataclass(eq=False)
class Beside(Expression):
    """The channels of both, as a single-stream block joins its attention and its MLP."""

    first: Value
    second: Value

    def compute(self, dtype: torch.dtype) -> Tensor:
        if isinstance(pending := self.second.expression, Activated):
            return pending.behind(self.first)
        return torch.cat([self.first.tensor(), self.second.tensor()], 2)

    def is_only_a_copy(self) -> bool:
        """Whether the pass that joins them would have no activation to compute."""
        return self.second.expression is None or self.second.expression.fits_epilogue()

    def projected(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        return project_joined(self.first.tensor(), self.second.tensor(), weight, bias)


@dataclass(eq=False)
class Projected(Expression):
    """``linear(source, weight, bias)``."""

    source: Value
    weight: Value
    bias: Value

    def compute(self, dtype: torch.dtype) -> Tensor:
        return functional.linear(self.source.tensor(), self.weight.tensor(), self.bias.tensor())

    def with_gelu(self) -> Tensor:
        return project_with_gelu(self.source.tensor(), self.weight.tensor(), self.bias.tensor())


@dataclass(eq=False)
class Activated(Expression):
    """``function(source) * factor``."""

    function: int
    source: Value
    factor: Value | None = None

    def compute(self, dtype: torch.dtype) -> Tensor:
        if isinstance(projection := self.source.expression, Projected):
            if self.fits_epilogue():
                return projection.with_gelu()
            self.source.settle(projection.compute(dtype))
            self.source.is_unshared = True
        if self.source.is_unshared and self._is_last_reader():
            source, factor = self.source.readable(), _read(self.factor)
            return activation.activate_reusing_input(self.function, source, factor)
        return self.behind(None)

    def fits_epilogue(self) -> bool:
        is_gelu = self.function == activation.GELU_TANH and self.factor is None
        return is_gelu and isinstance(self.source.expression, Projected)

    def _is_last_reader(self) -> bool:
        """Whether the source ends once this lets go of it: no variable or other expression holds it."""
        source, tensor = weakref.ref(self.source), self.source.tensor()
        del self.source
        held = source()
        self.source = Value(tensor) if held is None else held
        return held is None

    def behind(self, prefix: Value | None) -> Tensor:
        """With the channels of ``prefix`` before its own."""
        out: Tensor = activation.activate(
            self.function, self.source.readable(), _read(self.factor), _read(prefix)
        )
        return out


@dataclass(eq=False)
class Modulated(Expression):
    """``norm(source) * (1 + scale) + shift``. With no ``kind``, there is no norm."""

    source: Value
    kind: type[Norm] | None = None
    eps: float = 0.0
    weight: Value | None = None
    bias: Value | None = None
    scale: Value | None = None
    shift: Value | None = None

    def with_tables(self, scale: Value | None, shift: Value | None) -> Modulated:
        return Modulated(self.source, self.kind, self.eps, self.weight, self.bias, scale, shift)

    def is_bare_norm(self) -> bool:
        return self.scale is None and self.shift is None

    def norm(self) -> Norm | None:
        if self.kind is LayerNorm:
            return LayerNorm(_read(self.weight), _read(self.bias), self.eps)
        return None if self.kind is None else RMSNorm(_read(self.weight), self.eps)

    def compute(self, dtype: torch.dtype) -> Tensor:
        source, before = self.source, self.source.expression
        if self.kind is not None and isinstance(before, Updated) and before.residual.dtype == source.dtype:
            total, out = _residual_modulate(before.residual.readable(), before, self, dtype)
            source.settle(total)
            return out
        return _residual_modulate(source.readable(), None, self, dtype)[0]


@dataclass(eq=False)
class Gated(Expression):
    """``rows * gate``."""

    rows: Value
    gate: Value

    def compute(self, dtype: torch.dtype) -> Tensor:
        return self.rows.tensor().to(dtype) * self.gate.tensor()


@dataclass(eq=False)
class Updated(Expression):
    """``residual + norm(update) * gate``, where the norm is that of ``normed``."""

    residual: Value
    update: Value
    gate: Value | None = None
    normed: Modulated | None = None

    def operands(self) -> Iterable[object]:
        return self.residual, self.update, self.gate, *(() if self.normed is None else self.normed.operands())

    def compute(self, dtype: torch.dtype) -> Tensor:
        residual = self.residual.readable()
        if residual.dtype != dtype:
            residual = residual.to(dtype)
        if self.gate is None and self.normed is None and dtype in (self.update.dtype, torch.float32):
            return residual + self.update.readable()
        return _residual_modulate(residual, self, None, dtype)[0]


def _read_tables(tables: list[Value | None], rows: int) -> tuple[list[Tensor | None], Tensor | None]:
    """As the kernel takes them, with an index if all are gathered by the same one."""
    present = [table.expression for table in tables if table is not None]
    gathered = [each for each in present if isinstance(each, Gathered)] if any(present) else []
    if gathered and len(gathered) == len(present):
        index = gathered[0].index
        if index.shape[0] == rows and all(each.index is index for each in gathered):
            sources = (each.table.readable() for each in gathered)
            return [None if table is None else next(sources) for table in tables], index.tensor()
    tensors = map(_read, tables)
    return [x if x is None or x.dim() == 3 else x[(None,) * (3 - x.dim())] for x in tensors], None


def _residual_modulate(
    x: Tensor, first: Updated | None, second: Modulated | None, dtype: torch.dtype
) -> list[Tensor]:
    """Runs either or both in one pass, and gives a result for each. The last is in ``dtype``."""
    update = gate = shift = scale = update_norm = norm = None
    if first is not None:
        update, gate = first.update.readable(), first.gate
        update_norm = None if first.normed is None else first.normed.norm()
    if second is not None:
        shift, scale, norm = second.shift, second.scale, second.norm()
    tables, index = _read_tables([gate, shift, scale], x.shape[1])
    norms = encode([(update_norm, None), (norm, None)])
    results: list[Tensor] = modulation.residual_modulate(
        x, update, *tables, index, *norms, None if dtype == x.dtype else dtype
    )
    return results
