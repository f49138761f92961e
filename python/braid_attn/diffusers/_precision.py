"""Each layer's precision. It is kept on the layer, so it outlasts changes of the processor."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from .._checks import MAX_8BIT_HEAD_DIM, require, require_precision

_ATTRIBUTE = "_braid_precision"


def precision_of(layer: Any) -> str:
    precision: str = getattr(layer, _ATTRIBUTE, "exact")
    return precision


def set_precision(layer: Any, precision: str) -> None:
    if precision == "exact":
        vars(layer).pop(_ATTRIBUTE, None)
    else:
        setattr(layer, _ATTRIBUTE, precision)


def head_dim_of(layer: Any) -> int:
    """0 if the layer does not say."""
    head_dim: int = getattr(layer, "inner_dim", 0) // getattr(layer, "heads", 1)
    return head_dim


def choose_precisions(layers: dict[str, Any], asked: str | Mapping[str, str]) -> dict[Any, str]:
    """``layers`` go by their paths. The last pattern that matches one counts."""
    require("precision", asked, (str, Mapping), "'exact', '8bit', or a dict of those by the paths of layers")
    chosen = dict.fromkeys(layers.values(), "exact")
    for pattern, precision in ({"*": asked} if isinstance(asked, str) else asked).items():
        require("precision", pattern, str, "the paths of layers as its keys")
        require_precision(precision)
        matches = [layer for path, layer in layers.items() if fnmatchcase(path, pattern)]
        if not matches:
            raise ValueError(
                f"precision: {pattern!r} matches no layer that Braid runs; "
                f"expected a path such as {next(iter(layers))!r}, perhaps with *"
            )
        chosen |= {layer: precision for layer in matches if head_dim_of(layer) <= MAX_8BIT_HEAD_DIM}
    return chosen
