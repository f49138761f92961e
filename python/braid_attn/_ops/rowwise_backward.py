"""The backward passes of the ops that treat each row alone."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .. import _native
from .._encoding import Tables, affine_wanted
from .autograd import Arguments, Derivative, Gradients, new_gradients, or_zeros, spread
from .call import Call
from .registration import define_op


def _allocate_norm_rope(
    _: Tensor, wanted_tables: list[bool], x: Tensor, tables: Tables, *__: object
) -> list[Tensor]:
    return new_gradients([x, *tables], [True, *wanted_tables])


def _run_norm_rope(
    gradient: Tensor, wanted_tables: list[bool], x: Tensor, tables: Tables, kinds: list[int], eps: list[float]
) -> list[Tensor]:
    results = _allocate_norm_rope(gradient, wanted_tables, x, tables)
    call = Call(x.device)
    forward = call.view("x", x), call.transform("norm", 0, tables, kinds, eps)
    of_norm = call.norm_gradients(0, spread(iter(results[1:]), wanted_tables))
    _native.norm_rope_backward(
        *forward, call.view("gradient of out", gradient), call.view("x", results[0]), of_norm, call.context()
    )
    return results


_norm_rope = define_op(
    "norm_rope_backward(Tensor gradient, bool[] wanted_tables, Tensor x, Tensor?[] tables, int[] kinds, "
    "float[] eps) -> Tensor[]",
    _run_norm_rope,
    _allocate_norm_rope,
)


class NormRopeDerivative(Derivative):
    def backward(
        self, arguments: Arguments, extras: Sequence[Tensor], gradients: Gradients, wanted: Mapping[str, Any]
    ) -> Mapping[str, Tensor | Gradients]:
        tables = affine_wanted(wanted["tables"])
        of_x, *rest = _norm_rope(gradients[0], tables, *arguments)
        return {"x": of_x, "tables": spread(iter(rest), tables)}


def _allocate_merge(_: Tensor, __: Tensor, outs: list[Tensor], lses: list[Tensor]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (*outs, *lses)]


def _run_merge(
    out_gradient: Tensor, lse_gradient: Tensor, outs: list[Tensor], lses: list[Tensor]
) -> list[Tensor]:
    results = _allocate_merge(out_gradient, lse_gradient, outs, lses)
    call = Call(out_gradient.device)
    (of_result,) = call.parts([out_gradient], [lse_gradient])
    of_parts = call.parts(results[: len(outs)], results[len(outs) :])
    _native.merge_backward(call.parts(outs, lses), of_result, of_parts, call.context())
    return results


_merge = define_op(
    "merge_backward(Tensor out_gradient, Tensor lse_gradient, Tensor[] outs, Tensor[] lses) -> Tensor[]",
    _run_merge,
    _allocate_merge,
)


class MergeDerivative(Derivative):
    def backward(
        self, arguments: Arguments, extras: Sequence[Tensor], gradients: Gradients, wanted: Mapping[str, Any]
    ) -> Mapping[str, Gradients]:
        outs, lses = arguments
        results = _merge(*map(or_zeros, gradients, (outs[0], lses[0])), outs, lses)
        return {"outs": results[: len(outs)], "lses": results[len(outs) :]}


def _allocate_modulate(
    _: Tensor,
    wanted: list[bool],
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    __: Tensor | None,
    tables: Tables,
    *___: object,
) -> list[Tensor]:
    return new_gradients([x, shift, scale, *tables], wanted)


def _run_modulate(
    gradient: Tensor,
    wanted: list[bool],
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    index: Tensor | None,
    tables: Tables,
    kinds: list[int],
    eps: list[float],
) -> list[Tensor]:
    results = _allocate_modulate(gradient, wanted, x, shift, scale, index, tables)
    of_x, of_shift, of_scale, *of_tables = spread(iter(results), wanted)
    call = Call(x.device)
    operands = call.view("x", x), call.view("shift", shift), call.view("scale", scale)
    norm, _ = call.transform("norm", 0, tables, kinds, eps)
    gradients = (
        call.view("gradient of out", gradient),
        call.optional_view("x", of_x),
        call.optional_view("shift", of_shift),
        call.optional_view("scale", of_scale),
        call.norm_gradients(0, of_tables),
    )
    _native.modulate_backward(*operands, call.optional_view("index", index), norm, gradients, call.context())
    return results


_modulate = define_op(
    "modulate_backward(Tensor gradient, bool[] wanted, Tensor x, Tensor shift, Tensor scale, Tensor? index, "
    "Tensor?[] tables, int[] kinds, float[] eps) -> Tensor[]",
    _run_modulate,
    _allocate_modulate,
)


class ModulateDerivative(Derivative):
    def backward(
        self, arguments: Arguments, extras: Sequence[Tensor], gradients: Gradients, wanted: Mapping[str, Any]
    ) -> Mapping[str, Tensor | Gradients | None]:
        flags = [wanted["x"], wanted["shift"], wanted["scale"], *affine_wanted(wanted["tables"])]
        of_x, of_shift, of_scale, *of_tables = spread(iter(_modulate(gradients[0], flags, *arguments)), flags)
        return {"x": of_x, "shift": of_shift, "scale": of_scale, "tables": of_tables}


def _allocate_gated_residual(
    _: Tensor, wanted: list[bool], update: Tensor, gate: Tensor, *__: object
) -> list[Tensor]:
    return new_gradients([update, gate], wanted)


def _run_gated_residual(
    gradient: Tensor, wanted: list[bool], update: Tensor, gate: Tensor, index: Tensor | None
) -> list[Tensor]:
    results = _allocate_gated_residual(gradient, wanted, update, gate)
    of_update, of_gate = spread(iter(results), wanted)
    call = Call(update.device)
    operands = call.view("update", update), call.view("gate", gate), call.optional_view("index", index)
    gradients = (
        call.view("gradient of out", gradient),
        call.optional_view("update", of_update),
        call.optional_view("gate", of_gate),
    )
    _native.gated_residual_backward(*operands, gradients, call.context())
    return results


_gated_residual = define_op(
    "gated_residual_backward(Tensor gradient, bool[] wanted, Tensor update, Tensor gate, Tensor? index) "
    "-> Tensor[]",
    _run_gated_residual,
    _allocate_gated_residual,
)


class GatedResidualDerivative(Derivative):
    unread = ("residual",)

    def backward(
        self, arguments: Arguments, extras: Sequence[Tensor], gradients: Gradients, wanted: Mapping[str, Any]
    ) -> Mapping[str, Tensor | None]:
        flags = [wanted["update"], wanted["gate"]]
        results = _gated_residual(gradients[0], flags, *arguments[1:]) if any(flags) else []
        of_update, of_gate = spread(iter(results), flags)
        return {"residual": gradients[0], "update": of_update, "gate": of_gate}
