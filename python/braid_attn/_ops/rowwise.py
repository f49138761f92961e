"""The ops that treat each row alone."""

from torch import Tensor

from .. import _native
from .._encoding import Tables
from .call import Call, new_lse
from .registration import define_op
from .rowwise_backward import GatedResidualDerivative, MergeDerivative, ModulateDerivative, NormRopeDerivative


def _allocate_like(first: Tensor, *_: object) -> Tensor:
    return first.new_empty(first.shape)


def _run_norm_rope(x: Tensor, tables: Tables, kinds: list[int], eps: list[float]) -> Tensor:
    out = _allocate_like(x)
    call = Call(x.device)
    transform = call.transform("norm", 0, tables, kinds, eps)
    _native.norm_rope(call.view("x", x), transform, call.view("out", out), call.context())
    return out


def _allocate_merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return _allocate_like(outs[0]), new_lse(outs[0])


def _run_merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    out, lse = _allocate_merge(outs, lses)
    call = Call(out.device)
    _native.merge(call.parts(outs, lses), call.view("out", out), call.view("lse", lse), call.context())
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
    out = _allocate_like(x)
    call = Call(x.device)
    operands = call.view("x", x), call.view("shift", shift), call.view("scale", scale)
    norm, _ = call.transform("norm", 0, tables, kinds, eps)
    _native.modulate(
        *operands, call.optional_view("index", index), norm, call.view("out", out), call.context()
    )
    return out


def _run_gated_residual(residual: Tensor, update: Tensor, gate: Tensor, index: Tensor | None) -> Tensor:
    out = _allocate_like(residual)
    call = Call(residual.device)
    operands = call.view("residual", residual), call.view("update", update), call.view("gate", gate)
    _native.gated_residual(
        *operands, call.optional_view("index", index), call.view("out", out), call.context()
    )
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
