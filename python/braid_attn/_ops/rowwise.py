"""The ops that treat each row alone."""

from torch import Tensor

from .. import _native
from .._encoding import Tables
from .call import new_like, new_lse
from .registration import define_op
from .rowwise_backward import GatedResidualDerivative, MergeDerivative, ModulateDerivative, NormRopeDerivative


def _allocate_like(first: Tensor, *_: object) -> Tensor:
    return new_like(first)


def _run_norm_rope(x: Tensor, tables: Tables, kinds: list[int], eps: list[float]) -> Tensor:
    out = new_like(x)
    _native.norm_rope(x, (tables, kinds, eps), out)
    return out


def _allocate_merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return new_like(outs[0]), new_lse(outs[0])


def _run_merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    out, lse = _allocate_merge(outs, lses)
    _native.merge(outs, lses, out, lse)
    return out, lse


def _run_modulate(
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    index: Tensor | None,
    tables: Tables,
    kinds: list[int],
    eps: list[float],
) -> Tensor:
    out = new_like(x)
    _native.modulate(x, shift, scale, index, (tables, kinds, eps), out)
    return out


def _run_gated_residual(residual: Tensor, update: Tensor, gate: Tensor, index: Tensor | None) -> Tensor:
    out = new_like(residual)
    _native.gated_residual(residual, update, gate, index, out)
    return out


norm_rope = define_op(
    "norm_rope(Tensor x, Tensor?[] tables, int[] kinds, float[] eps) -> Tensor",
    _run_norm_rope,
    _allocate_like,
    NormRopeDerivative(),
)
merge = define_op(
    "merge(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)", _run_merge, _allocate_merge, MergeDerivative()
)
modulate = define_op(
    "modulate(Tensor x, Tensor shift, Tensor scale, Tensor? index, Tensor?[] tables, int[] kinds, "
    "float[] eps) -> Tensor",
    _run_modulate,
    _allocate_like,
    ModulateDerivative(),
)
gated_residual = define_op(
    "gated_residual(Tensor residual, Tensor update, Tensor gate, Tensor? index) -> Tensor",
    _run_gated_residual,
    _allocate_like,
    GatedResidualDerivative(),
)
