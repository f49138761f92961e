"""The ops that modulate rows and add to them, and their backward ops.

``tables``, ``kinds`` and ``eps`` are norms, as _encoding.py has them.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .. import _native
from .._encoding import (
    ABSENT,
    KINDS_EACH,
    TABLES_EACH,
    TRANSFORM_SCHEMA,
    Encoded,
    Tables,
    affine_wanted,
    decode,
)
from . import definitions
from .autograd import Arguments, Derivative, Saved, new_gradients, or_zeros, saveable, with_nones
from .call import NO_TRANSFORMS, new_like
from .registration import define_op
from .tangents import tangents_by

_MODULATE = f"Tensor x, Tensor shift, Tensor scale, Tensor? index, {TRANSFORM_SCHEMA}"
_GATE = "Tensor update, Tensor gate, Tensor? index"


def _allocate_like(first: Tensor, *_: object) -> Tensor:
    return new_like(first)


def _allocate_norm_backward(
    _: Tensor, __: Tensor | None, wanted: list[bool], *arguments: Any
) -> list[Tensor]:
    x, shift, scale, _index, tables, *_rest = arguments
    return new_gradients([x, shift, scale, *tables], wanted)


def _run_norm_backward(
    gradient: Tensor, bypass: Tensor | None, wanted: list[bool], *arguments: Any
) -> list[Tensor]:
    x, shift, scale, index = arguments[:4]
    results = _allocate_norm_backward(gradient, bypass, wanted, *arguments)
    of_x, of_shift, of_scale, of_weight, of_bias, *_ = with_nones(iter(results), wanted)
    gradients = gradient, of_x, of_shift, of_scale, (of_weight, of_bias), bypass
    _native.modulate_backward(x, shift, scale, index, arguments[4:], gradients)
    return results


# Of norm(x) * (1 + scale) + shift. `bypass` is added to the gradient of x.
_norm_backward = define_op(
    "norm_backward(Tensor gradient, Tensor? bypass, bool[] wanted, Tensor x, Tensor? shift, Tensor? scale, "
    f"Tensor? index, {TRANSFORM_SCHEMA}) -> Tensor[]",
    _run_norm_backward,
    _allocate_norm_backward,
)


def _norm_gradients(
    gradient: Tensor, bypass: Tensor | None, flags: Sequence[Any], *arguments: Any
) -> list[Tensor | None]:
    """Those of x, shift, scale and the norm's four tables, where ``flags`` ask for them."""
    wanted = [*map(bool, flags[:3]), *affine_wanted(flags[3:])]
    return with_nones(iter(_norm_backward(gradient, bypass, wanted, *arguments)), wanted)


def _allocate_update_backward(_: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    update, gate, _index, tables, *_rest = arguments
    return new_gradients([update, gate, *tables], wanted)


def _run_update_backward(gradient: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    update, gate, index = arguments[:3]
    results = _allocate_update_backward(gradient, wanted, *arguments)
    of_update, of_gate, of_weight, of_bias, *_ = with_nones(iter(results), wanted)
    _native.update_backward(
        update, gate, index, arguments[3:], (gradient, of_update, of_gate, (of_weight, of_bias))
    )
    return results


# Of norm(update) * gate.
_update_backward = define_op(
    "update_backward(Tensor gradient, bool[] wanted, Tensor update, Tensor? gate, Tensor? index, "
    f"{TRANSFORM_SCHEMA}) -> Tensor[]",
    _run_update_backward,
    _allocate_update_backward,
)


def _update_gradients(gradient: Tensor, flags: Sequence[Any], *arguments: Any) -> list[Tensor | None]:
    """Those of the update, the gate and the norm's four tables, where ``flags`` ask for them."""
    wanted = [*map(bool, flags[:2]), *affine_wanted(flags[2:])]
    return with_nones(iter(_update_backward(gradient, wanted, *arguments) if any(wanted) else []), wanted)


def _update_to_save(update: Tensor, gate: Tensor | None, *, has_norm: bool) -> Tensor:
    """With no norm and a frozen gate, as in LoRA training, only the update's shape and dtype are needed."""
    if has_norm or (gate is not None and gate.requires_grad):
        return saveable(update)
    return update.new_empty(size=update.shape[-1:]).expand(update.shape)


def _run_modulate(x: Tensor, shift: Tensor, scale: Tensor, index: Tensor | None, *norm: Any) -> Tensor:
    _native.modulate(x, shift, scale, index, norm, out := new_like(x))
    return out


def _modulate_rule(saved: Saved) -> dict[str, Any]:
    wanted = [
        *(saved.wanted[name] for name in ("x", "shift", "scale")),
        *affine_wanted(saved.wanted["tables"]),
    ]
    results = _modulate_backward(saved.gradients[0], wanted, *saved.arguments)
    of_x, of_shift, of_scale, *of_tables = with_nones(iter(results), wanted)
    return {"x": of_x, "shift": of_shift, "scale": of_scale, "tables": of_tables}


def _modulate_definition(x: Tensor, shift: Tensor, scale: Tensor, index: Tensor | None, *norm: Any) -> Tensor:
    return definitions.modulate(x, shift, scale, index, decode(*norm)[0][0])


modulate = define_op(
    f"modulate({_MODULATE}) -> Tensor",
    _run_modulate,
    _allocate_like,
    Derivative(_modulate_rule, tangents=tangents_by(_modulate_definition)),
)
_modulate_backward = define_op(
    f"modulate_backward(Tensor gradient, bool[] wanted, {_MODULATE}) -> Tensor[]",
    lambda gradient, *arguments: _run_norm_backward(gradient, None, *arguments),
    lambda gradient, *arguments: _allocate_norm_backward(gradient, None, *arguments),
)


def _run_gated_residual(residual: Tensor, update: Tensor, gate: Tensor, index: Tensor | None) -> Tensor:
    out = new_like(residual)
    _native.residual_modulate(residual, update, gate, None, None, index, NO_TRANSFORMS, out, None)
    return out


def _gated_residual_forward(
    _: Any, run: Callable[..., Tensor], arguments: Arguments
) -> tuple[Tensor, list[Tensor]]:
    return run(*arguments), [_update_to_save(*arguments[1:3], has_norm=False)]


def _run_gated_residual_backward(
    gradient: Tensor, wanted: list[bool], update: Tensor, gate: Tensor, index: Tensor | None
) -> list[Tensor]:
    results = new_gradients([update, gate], wanted)
    of_update, of_gate = with_nones(iter(results), wanted)
    _native.update_backward(update, gate, index, NO_TRANSFORMS, (gradient, of_update, of_gate, (None, None)))
    return results


def _gated_residual_rule(saved: Saved) -> dict[str, Any]:
    gradient, wanted = saved.gradients[0], [saved.wanted["update"], saved.wanted["gate"]]
    arguments = *saved.extras, *saved.arguments[2:]
    results = _gated_residual_backward(gradient, wanted, *arguments) if any(wanted) else []
    of_update, of_gate = with_nones(iter(results), wanted)
    return {"residual": gradient, "update": of_update, "gate": of_gate}


gated_residual = define_op(
    f"gated_residual(Tensor residual, {_GATE}) -> Tensor",
    _run_gated_residual,
    _allocate_like,
    Derivative(
        _gated_residual_rule,
        _gated_residual_forward,
        unread=("residual", "update"),
        tangents=tangents_by(definitions.gated_residual),
    ),
)
_gated_residual_backward = define_op(
    f"gated_residual_backward(Tensor gradient, bool[] wanted, {_GATE}) -> Tensor[]",
    _run_gated_residual_backward,
    lambda _, wanted, update, gate, _index: new_gradients([update, gate], wanted),
)


def _split_norms(tables: Tables, kinds: list[int], eps: list[float]) -> tuple[Encoded, Encoded]:
    """The update's norm, and the sum's."""
    first = tables[:TABLES_EACH], kinds[:KINDS_EACH], eps[:1]
    return first, (tables[TABLES_EACH:], kinds[KINDS_EACH:], eps[1:])


def _allocate_residual_modulate(x: Tensor, update: Tensor | None, *arguments: Any) -> list[Tensor]:
    kinds, _eps, dtype, *_ = *arguments[5:], None
    results = [] if update is None else [new_like(x)]
    if update is None or kinds[KINDS_EACH] != ABSENT:
        results.append(x.new_empty(size=x.shape, dtype=dtype))
    return results


def _run_residual_modulate(x: Tensor, update: Tensor | None, *arguments: Any) -> list[Tensor]:
    gate, shift, scale, index, tables, kinds, eps = arguments[:7]
    results = _allocate_residual_modulate(x, update, *arguments)
    if update is None:
        _native.modulate(x, shift, scale, index, _split_norms(tables, kinds, eps)[1], results[0])
    else:
        out = results[1] if len(results) > 1 else None
        _native.residual_modulate(x, update, gate, shift, scale, index, (tables, kinds, eps), results[0], out)
    return results


def _residual_modulate_forward(
    _: Any, run: Callable[..., list[Tensor]], arguments: Arguments
) -> tuple[list[Tensor], list[Tensor]]:
    """Saves the input of the modulation, if there is one, and then the update, if there is one."""
    results, (x, update, gate), kinds = run(*arguments), arguments[:3], arguments[7]
    if update is None:
        return results, [saveable(x)]
    return results, [*results[:-1], _update_to_save(update, gate, has_norm=kinds[0] != ABSENT)]


def _residual_modulate_rule(saved: Saved) -> dict[str, Any]:
    gate, shift, scale, index = saved.arguments[2:6]
    update_norm, sum_norm = _split_norms(*saved.arguments[6:9])
    wanted, has_update = saved.wanted, saved.wanted["update"] is not None
    of_sum = saved.gradients[0] if has_update else None
    absent: list[Tensor | None] = [None] * (2 + TABLES_EACH)
    of_shift, of_scale, *of_sum_norm = of_update, of_gate, *of_update_norm = absent
    if len(saved.gradients) > has_update:
        flags = [has_update or wanted["x"], wanted["shift"], wanted["scale"], *wanted["tables"][TABLES_EACH:]]
        of_out = or_zeros(saved.gradients[-1], saved.extras[0])
        of_sum, of_shift, of_scale, *of_sum_norm = _norm_gradients(
            of_out, of_sum, flags, saved.extras[0], shift, scale, index, *sum_norm
        )
    if gate is None and update_norm[1][0] == ABSENT:
        of_update = of_sum
    else:
        assert of_sum is not None
        flags = [wanted["update"], wanted["gate"], *wanted["tables"][:TABLES_EACH]]
        of_update, of_gate, *of_update_norm = _update_gradients(
            of_sum, flags, saved.extras[-1], gate, index, *update_norm
        )
    tables = [*of_update_norm, *of_sum_norm]
    return {
        "x": of_sum,
        "update": of_update,
        "gate": of_gate,
        "shift": of_shift,
        "scale": of_scale,
        "tables": tables,
    }


def _residual_modulate_definition(x: Tensor, update: Tensor | None, *arguments: Any) -> list[Tensor]:
    gate, shift, scale, index = arguments[:4]
    (update_norm, _), (sum_norm, _) = decode(*arguments[4:7])
    if update is None:
        return [definitions.modulate(x, shift, scale, index, sum_norm)]
    total = definitions.gated_residual(x, update, gate, index, update_norm)
    return (
        [total] if sum_norm is None else [total, definitions.modulate(total, shift, scale, index, sum_norm)]
    )


# Both of the above in one pass, where any part may be absent. It takes two norms, and returns
#   sum = x + first_norm(update) * gate,                     if there is an update, and
#   out = second_norm(sum) * (1 + scale) + shift, in dtype,  if there is a second norm or no update.
residual_modulate = define_op(
    "residual_modulate(Tensor x, Tensor? update, Tensor? gate, Tensor? shift, Tensor? scale, Tensor? index, "
    f"{TRANSFORM_SCHEMA}, ScalarType? dtype=None) -> Tensor[]",
    _run_residual_modulate,
    _allocate_residual_modulate,
    Derivative(
        _residual_modulate_rule,
        _residual_modulate_forward,
        unread=("x", "update"),
        tangents=tangents_by(_residual_modulate_definition),
    ),
)
