"""The ops of joint attention. Each takes the arguments of the one before it, and more."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._encoding import Tables
from .call import Call, new_lse, range_table
from .registration import define_op

_PLAIN = (
    "Tensor[] q, Tensor[] k, Tensor[] v, Tensor?[] tables, int[] kinds, float[] eps, "
    "float? scale, bool return_lse"
)
_MASKED = (
    f"{_PLAIN}, Tensor?[] row_masks, Tensor?[] shifts, int[] shift_layouts, int[] keep, "
    "bool causal, Tensor? mask"
)
_RANGED = f"{_MASKED}, Tensor[] ranges"

# What becomes of a key piece.
DROP, KEEP, KEEP_IN_CACHE = 0, 1, 2


def refuse_recomputation() -> None:
    if torch._C._current_graph_task_id() != -1:
        raise NotImplementedError(
            "store: checkpoint recomputation would write the KVCache a second time; store to a list in the "
            "checkpointed function, and extend the cache outside it"
        )


class _Arguments(NamedTuple):
    """The transforms and ``row_masks`` are those of the query pieces, then those of the key pieces."""

    q: list[Tensor]
    k: list[Tensor]
    v: list[Tensor]
    tables: Tables
    kinds: list[int]
    eps: list[float]
    scale: float | None
    return_lse: bool
    row_masks: Sequence[Tensor | None] = ()
    shifts: Sequence[Tensor | None] = ()
    shift_layouts: Sequence[int] = ()
    keep: Sequence[int] = ()  # For each key piece, one of the constants above.
    causal: bool = False
    mask: Tensor | None = None
    ranges: Sequence[Tensor] = ()


def _allocate(given: _Arguments) -> list[Tensor]:
    """The outputs of the query pieces, their LSEs if asked for, and k and v of each piece to keep."""
    results = [piece.new_empty(piece.shape) for piece in given.q]
    if given.return_lse:
        results += [new_lse(piece) for piece in given.q]
    for index, kept in enumerate(given.keep):
        if kept:
            results += [piece.new_empty(piece.shape) for piece in (given.k[index], given.v[index])]
    return results


def _run(given: _Arguments) -> list[Tensor]:
    if KEEP_IN_CACHE in given.keep:
        refuse_recomputation()
    results = _allocate(given)
    call = Call(given.q[0].device)
    count = len(given.q)
    transforms = given.tables, given.kinds, given.eps
    row_masks = given.row_masks
    queries = [
        (
            call.view("q", q),
            call.transform("q_norm", index, *transforms),
            call.view("out", results[index]),
            call.view("lse", results[count + index]) if given.return_lse else None,
            call.optional_view("query_mask", row_masks[index]) if row_masks else None,
        )
        for index, q in enumerate(given.q)
    ]

    kept = iter(results[2 * count if given.return_lse else count :])
    keys: list[_native.Keys] = []
    for index, (k, v) in enumerate(zip(given.k, given.v, strict=True)):
        mask = shift = target = None
        if row_masks:
            mask = call.optional_view("key_mask", row_masks[count + index])
            cos, sin = given.shifts[2 * index : 2 * index + 2]
            shift = call.rope("shift", cos, sin, given.shift_layouts[index])
            if given.keep[index]:
                target = call.view("k", next(kept)), call.view("v", next(kept))
        transform = call.transform("k_norm", count + index, *transforms)
        keys.append((call.view("k", k), call.view("v", v), transform, mask, shift, target))

    ranges = [range_table(table) for table in given.ranges]
    masks = given.causal, ranges, call.optional_view("mask", given.mask), None
    _native.attention(queries, keys, given.scale, masks, call.context())
    return results


def _define(name: str, arguments: str, *, ends_on_host: bool = False) -> Callable[..., list[Tensor]]:
    op: Callable[..., list[Tensor]] = define_op(
        f"{name}({arguments}) -> Tensor[]",
        lambda *given: _run(_Arguments(*given)),
        lambda *given: _allocate(_Arguments(*given)),
        ends_on_host=ends_on_host,
    )
    return op


attention = _define("attention", _PLAIN)
masked_attention = _define("masked_attention", _MASKED)
ranged_attention = _define("ranged_attention", _RANGED, ends_on_host=True)
