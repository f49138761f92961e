"""The operations that treat each row alone."""

from collections.abc import Iterable

from torch import Tensor

from ._checks import require_activations, require_optional, require_some, require_strided
from ._encoding import encode
from ._ops import modulation, rowwise
from ._transforms import Norm, Rope, require_norm, require_rope


def norm_rope(x: Tensor, norm: Norm | None = None, rope: Rope | None = None) -> Tensor:
    """Normalises, then rotates ``x`` ``[B, S, H, D]`` in fp32, and rounds once to a contiguous tensor."""
    require_activations("x", x)
    require_norm("norm", norm)
    require_rope("rope", rope)
    out: Tensor = rowwise.norm_rope(x, *encode([(norm, rope)]))
    return out


def merge(outs: Iterable[Tensor], lses: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Combines attention over disjoint sets of keys into attention over all of them.

    Args:
        outs: One ``[B, S, H, D]`` output for each set.
        lses: Their fp32 ``[B, H, S]`` LSEs. Where one is -inf, its output is ignored, even if that is NaN.

    Returns:
        The combined output and LSE.
    """
    outs = require_some("outs", outs, Tensor)
    lses = require_some("lses", lses, Tensor)
    if len(outs) != len(lses):
        raise ValueError(f"lses: got {len(lses)} for {len(outs)} outs; expected one for each")
    for part in outs:
        require_activations("outs", part)
    out, lse = rowwise.merge(outs, lses)
    return out, lse


def modulate(
    x: Tensor, shift: Tensor, scale: Tensor, index: Tensor | None = None, norm: Norm | None = None
) -> Tensor:
    """``norm(x) * (1 + scale[index]) + shift[index]`` in fp32, rounded once to the dtype of ``x``.

    Args:
        x: ``[B, S, C]``, or ``[S, C]`` for one sample.
        shift, scale: ``[T, C]`` with an index. Without one, ``[B, C]`` or ``[B, S, C]``, where ``B`` and
            ``S`` may be 1. Each may have its own dtype.
        index: Integer ``[S]`` or ``[B, S]``. As in torch, a negative entry counts from the end.
        norm: Over ``C``.
    """
    for name, tensor in (("x", x), ("shift", shift), ("scale", scale)):
        require_strided(name, tensor)
    require_optional("index", index)
    require_norm("norm", norm)
    if x.dim() == 2:
        return modulate(x[None], shift, scale, index, norm)[0]
    out: Tensor = modulation.modulate(x, shift, scale, index, *encode([(norm, None)]))
    return out


def gated_residual(residual: Tensor, update: Tensor, gate: Tensor, index: Tensor | None = None) -> Tensor:
    """``residual + update * gate[index]`` in fp32, rounded once to the dtype of ``residual``.

    ``residual`` and ``update`` are shaped as `modulate`'s ``x``, and ``gate`` as its tables.
    """
    for name, tensor in (("residual", residual), ("update", update), ("gate", gate)):
        require_strided(name, tensor)
    require_optional("index", index)
    if residual.dim() == update.dim() == 2:
        return gated_residual(residual[None], update[None], gate, index)[0]
    out: Tensor = modulation.gated_residual(residual, update, gate, index)
    return out
