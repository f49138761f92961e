"""The ops on rows of heads, and their backward ops.

``transform`` stands for an op's last three arguments: the tables, kinds and eps of _encoding.py.
"""

from typing import Any

from torch import Tensor

from .. import _native
from .._encoding import TRANSFORM_SCHEMA, affine_wanted, decode
from . import definitions
from .autograd import Derivative, Saved, new_gradients, or_zeros, with_nones
from .call import new_like, new_lse
from .registration import define_op
from .tangents import tangents_by


def _allocate_like(first: Tensor, *_: object) -> Tensor:
    return new_like(first)


def _run_norm_rope(x: Tensor, *transform: Any) -> Tensor:
    _native.norm_rope(x, transform, out := new_like(x))
    return out


def _allocate_norm_rope_backward(_: Tensor, wanted: list[bool], x: Tensor, *transform: Any) -> list[Tensor]:
    return new_gradients([x, *transform[0]], [True, *wanted])


def _run_norm_rope_backward(gradient: Tensor, wanted: list[bool], x: Tensor, *transform: Any) -> list[Tensor]:
    results = _allocate_norm_rope_backward(gradient, wanted, x, *transform)
    of_weight, of_bias, *_ = with_nones(iter(results[1:]), wanted)
    _native.norm_rope_backward(x, transform, gradient, results[0], (of_weight, of_bias))
    return results


def _norm_rope_rule(saved: Saved) -> dict[str, Any]:
    tables = affine_wanted(saved.wanted["tables"])
    of_x, *rest = _norm_rope_backward(saved.gradients[0], tables, *saved.arguments)
    of_tables = with_nones(iter(rest), tables)
    if any(saved.wanted["tables"][2:]):
        (gradient,), (x, *transform) = saved.gradients, saved.arguments
        ((norm, rope),) = decode(*transform)
        assert gradient is not None
        assert rope is not None
        of_tables[2:] = definitions.rope_gradients(gradient, x, norm, rope)
    return {"x": of_x, "tables": of_tables}


def _norm_rope_definition(x: Tensor, *transform: Any) -> Tensor:
    return definitions.norm_rope(x, *decode(*transform)[0])


norm_rope = define_op(
    f"norm_rope(Tensor x, {TRANSFORM_SCHEMA}) -> Tensor",
    _run_norm_rope,
    _allocate_like,
    Derivative(_norm_rope_rule, tangents=tangents_by(_norm_rope_definition)),
)
_norm_rope_backward = define_op(
    f"norm_rope_backward(Tensor gradient, bool[] wanted_tables, Tensor x, {TRANSFORM_SCHEMA}) -> Tensor[]",
    _run_norm_rope_backward,
    _allocate_norm_rope_backward,
)


def _allocate_merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return new_like(outs[0]), new_lse(outs[0])


def _run_merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    out, lse = _allocate_merge(outs, lses)
    _native.merge(outs, lses, out, lse)
    return out, lse


def _allocate_merge_backward(_: Tensor, __: Tensor, outs: list[Tensor], lses: list[Tensor]) -> list[Tensor]:
    return [new_like(x) for x in (*outs, *lses)]


def _run_merge_backward(
    of_out: Tensor, of_lse: Tensor, outs: list[Tensor], lses: list[Tensor]
) -> list[Tensor]:
    results = _allocate_merge_backward(of_out, of_lse, outs, lses)
    of_parts = list(zip(results[: len(outs)], results[len(outs) :], strict=True))
    _native.merge_backward(outs, lses, of_out, of_lse, of_parts)
    return results


def _merge_rule(saved: Saved) -> dict[str, Any]:
    outs, lses = saved.arguments
    results = _merge_backward(*map(or_zeros, saved.gradients, (outs[0], lses[0])), outs, lses)
    return {"outs": results[: len(outs)], "lses": results[len(outs) :]}


merge = define_op(
    "merge(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)",
    _run_merge,
    _allocate_merge,
    Derivative(_merge_rule, tangents=tangents_by(definitions.merge)),
)
_merge_backward = define_op(
    "merge_backward(Tensor out_gradient, Tensor lse_gradient, Tensor[] outs, Tensor[] lses) -> Tensor[]",
    _run_merge_backward,
    _allocate_merge_backward,
)
