"""The ``braid::`` torch ops.

Their names and schemas are stored in exported programs. An op may gain trailing arguments with defaults, and
may change in no other way.
"""

import torch
from torch import Tensor

from . import _native
from ._call import Call
from ._encoding import Tables
from ._registration import define_op


def _new_lse(like: Tensor) -> Tensor:
    samples, rows, heads, _ = like.shape
    return like.new_empty((samples, heads, rows), dtype=torch.float32)


def _allocate_attention(
    q: list[Tensor],
    k: list[Tensor],
    v: list[Tensor],
    tables: Tables,
    kinds: list[int],
    eps: list[float],
    scale: float | None,
    return_lse: bool,
) -> list[Tensor]:
    outs = [piece.new_empty(piece.shape) for piece in q]
    return outs + [_new_lse(piece) for piece in q] if return_lse else outs


def _run_attention(
    q: list[Tensor],
    k: list[Tensor],
    v: list[Tensor],
    tables: Tables,
    kinds: list[int],
    eps: list[float],
    scale: float | None,
    return_lse: bool,
) -> list[Tensor]:
    results = _allocate_attention(q, k, v, tables, kinds, eps, scale, return_lse)
    call = Call(q[0].device)
    count = len(q)
    queries = [
        (
            call.view("q", q[index]),
            call.transform("q_norm", index, tables, kinds, eps),
            call.view("out", results[index]),
            call.view("lse", results[count + index]) if return_lse else None,
        )
        for index in range(count)
    ]
    keys = [
        (
            call.view("k", k[index]),
            call.view("v", v[index]),
            call.transform("k_norm", count + index, tables, kinds, eps),
        )
        for index in range(len(k))
    ]
    _native.attention(queries, keys, scale, call.context())
    return results


def _allocate_norm_rope(x: Tensor, tables: Tables, kinds: list[int], eps: list[float]) -> Tensor:
    return x.new_empty(x.shape)


def _run_norm_rope(x: Tensor, tables: Tables, kinds: list[int], eps: list[float]) -> Tensor:
    out = _allocate_norm_rope(x, tables, kinds, eps)
    call = Call(x.device)
    transform = call.transform("norm", 0, tables, kinds, eps)
    _native.norm_rope(call.view("x", x), transform, call.view("out", out), call.context())
    return out


def _allocate_merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty(outs[0].shape), _new_lse(outs[0])


def _run_merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    out, lse = _allocate_merge(outs, lses)
    call = Call(out.device)
    parts = [(call.view("outs", a), call.view("lses", b)) for a, b in zip(outs, lses, strict=True)]
    _native.merge(parts, call.view("out", out), call.view("lse", lse), call.context())
    return out, lse


# The transforms are those of the query pieces, then those of the key pieces. The results are the outputs of
# the query pieces, then their LSEs if asked for.
attention = define_op(
    "attention(Tensor[] q, Tensor[] k, Tensor[] v, Tensor?[] tables, int[] kinds, float[] eps, "
    "float? scale, bool return_lse) -> Tensor[]",
    _run_attention,
    _allocate_attention,
)
norm_rope = define_op(
    "norm_rope(Tensor x, Tensor?[] tables, int[] kinds, float[] eps) -> Tensor",
    _run_norm_rope,
    _allocate_norm_rope,
)
merge = define_op("merge(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)", _run_merge, _allocate_merge)
