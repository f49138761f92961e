"""The operations that treat each row alone."""

from collections.abc import Iterable

from torch import Tensor

from . import _ops
from ._checks import require_activations, require_some
from ._encoding import encode
from ._transforms import Norm, Rope, require_norm, require_rope


def norm_rope(x: Tensor, norm: Norm | None = None, rope: Rope | None = None) -> Tensor:
    """Normalises, then rotates ``x`` ``[B, S, H, D]`` in fp32, and rounds once to a contiguous tensor."""
    require_activations("x", x)
    require_norm("norm", norm)
    require_rope("rope", rope)
    out: Tensor = _ops.norm_rope(x, *encode([(norm, rope)]))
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
    out, lse = _ops.merge(outs, lses)
    return out, lse
