"""How norms and rotations pass through a torch op, which takes only tensors and numbers.

Exported programs store this encoding, so it may grow but never change. Each transform takes

- four ``tables``: weight, bias, cos and sin, or ``None``;
- two ``kinds``: the norm and the layout, from the constants below;
- one ``eps``.

Each shift takes two tables, cos and sin, and one layout.
"""

from collections.abc import Iterable

import torch

from ._transforms import LayerNorm, Norm, RMSNorm, Rope

TRANSFORM_SCHEMA = "Tensor?[] tables, int[] kinds, float[] eps"
TABLES_EACH = 4
KINDS_EACH = 2

ABSENT = 0
RMS_NORM, LAYER_NORM = 1, 2
INTERLEAVED, HALF = 1, 2

Tables = list[torch.Tensor | None]
Encoded = tuple[Tables, list[int], list[float]]


def encode(transforms: Iterable[tuple[Norm | None, Rope | None]]) -> Encoded:
    tables: Tables = []
    kinds: list[int] = []
    eps: list[float] = []
    for norm, rope in transforms:
        if isinstance(norm, RMSNorm):
            tables += (norm.weight, None)
            kinds.append(RMS_NORM)
        elif norm is None:
            tables += (None, None)
            kinds.append(ABSENT)
        else:
            tables += (norm.weight, norm.bias)
            kinds.append(LAYER_NORM)
        eps.append(0.0 if norm is None else float(norm.eps))
        _append_rope(rope, tables, kinds)
    return tables, kinds, eps


def untransformed() -> Encoded:
    """Encodes no transform of q or k. It is no constant, as the compiler makes a global's floats dynamic."""
    return [None] * (2 * TABLES_EACH), [ABSENT] * (2 * KINDS_EACH), [0.0, 0.0]


def decode(tables: Tables, kinds: list[int], eps: list[float]) -> list[tuple[Norm | None, Rope | None]]:
    transforms: list[tuple[Norm | None, Rope | None]] = []
    for index, own_eps in enumerate(eps):
        weight, bias, cos, sin = tables[index * TABLES_EACH : (index + 1) * TABLES_EACH]
        kind, layout = kinds[index * KINDS_EACH : (index + 1) * KINDS_EACH]
        norms: dict[int, Norm] = {
            RMS_NORM: RMSNorm(weight, own_eps),
            LAYER_NORM: LayerNorm(weight, bias, own_eps),
        }
        transforms.append((norms.get(kind), _decode_rope(cos, sin, layout)))
    return transforms


def encode_shifts(shifts: Iterable[Rope | None]) -> tuple[Tables, list[int]]:
    tables: Tables = []
    layouts: list[int] = []
    for shift in shifts:
        _append_rope(shift, tables, layouts)
    return tables, layouts


def decode_shifts(tables: Tables, layouts: list[int]) -> list[Rope | None]:
    return list(map(_decode_rope, tables[::2], tables[1::2], layouts))


def affine_wanted(wanted: Iterable[bool | None]) -> list[bool]:
    """Clears the flags of cos and sin, since the kernels give only the gradients of weights and biases."""
    return [bool(flag) and index % TABLES_EACH < 2 for index, flag in enumerate(wanted)]


def _decode_rope(cos: torch.Tensor | None, sin: torch.Tensor | None, layout: int) -> Rope | None:
    if cos is None or sin is None:
        return None
    return Rope(cos, sin, "half" if layout == HALF else "interleaved")


def _append_rope(rope: Rope | None, tables: Tables, kinds: list[int]) -> None:
    if rope is None:
        tables += (None, None)
        kinds.append(ABSENT)
    else:
        tables += (rope.cos, rope.sin)
        kinds.append(HALF if rope.layout == "half" else INTERLEAVED)
