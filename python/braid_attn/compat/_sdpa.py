"""torch's ``scaled_dot_product_attention``, on Braid."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .._attention import attention
from .._autocast import autocast
from .._checks import require_precision
from .._torch_compat import TORCH_SDPA, disable_dynamo
from ._sdpa_record import pass_on, record
from ._sdpa_support import Arguments, is_causal_bias, unsupported
from ._slow_cases import slow_call

PATCHED = "torch.nn.functional.scaled_dot_product_attention has been replaced"


class Sparse(NamedTuple):
    """As ``sparse`` and ``dense_rows`` of `attention`. The call's mask must be a bool for each key."""

    share: float
    dense_rows: slice | None


def _as_batch(x: Tensor, samples: torch.Size) -> Tensor:
    """``[..., H, S, D]`` as ``[B, H, S, D]``."""
    if len(samples) == 1 and x.shape[:-3] == samples:
        return x
    inner = (1, *x.shape)[-3:]
    return x.expand(*samples, *inner).reshape(samples.numel(), *inner)


def _attend_from_top_left(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, attend: Callable[..., Tensor]
) -> Tensor:
    """torch's causal mask has the first query face the first key, and Braid's the last the last."""
    queries, keys = q.shape[1], k.shape[1]
    if mask is not None:
        mask = mask.expand(-1, -1, queries, keys)

    def part(rows: slice, seen: int, causal: bool) -> Tensor:
        window = None if mask is None else mask[:, :, rows, :seen]
        return attend(q[:, rows], k[:, :seen], v[:, :seen], mask=window, causal=causal)

    if queries <= keys:
        return part(slice(None), queries, True)
    return torch.cat([part(slice(keys), keys, True), part(slice(keys, None), keys, False)], 1)


def _with_equal_heads(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """torch broadcasts or groups the heads of each on its own."""
    if k.shape[1] == v.shape[1]:
        return k, v
    heads = k.shape[1] * v.shape[1] // math.gcd(k.shape[1], v.shape[1])
    k, v = (x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
    return k, v


def _result_follows_query(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> bool:
    """torch's fused kernels lay their result out as the query lies. Its other results are contiguous."""
    axes = -3 if enable_gqa or key.shape[-3:-2] == (1,) else -2
    return (
        (query.dim(), key.dim()) in ((3, 3), (4, 4))
        and query.shape[:axes] == key.shape[:axes]
        and key.shape[:-2] == value.shape[:-2]
        and query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
        and (query.is_cuda or query.shape[-1] == value.shape[-1])
        and (query.is_cuda or mask is None or (query.dim(), mask.dim()) != (4, 3))
        and (query.is_cuda or mask is None or not mask.requires_grad)
    )


def _laid_out_as(query: Tensor, out: Tensor) -> Tensor:
    if out.shape != query.shape or out.stride() == query.stride():
        return out
    like = torch.empty_like(query, dtype=out.dtype)
    return out if like.stride() == out.stride() else like.copy_(out)


def attend_as_torch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    precision: str = "exact",
    sparse: Sparse | None = None,
) -> Tensor:
    """Always runs on Braid. The shapes must be ones that torch accepts."""
    from_bottom_right = False
    if is_causal_bias(attn_mask):
        from_bottom_right = vars(attn_mask)["variant"].name == "LOWER_RIGHT"
        attn_mask, is_causal = None, not from_bottom_right
    elif attn_mask is not None:
        [attn_mask] = autocast([attn_mask])

    samples = query.shape[:-3]
    if not samples == key.shape[:-3] == value.shape[:-3]:
        samples = torch.broadcast_shapes(samples, key.shape[:-3], value.shape[:-3])
    q, k, v = (_as_batch(x, samples) for x in (query, key, value))
    k, v = _with_equal_heads(k, v)
    if q.shape[1] == 1:
        q = q.expand(-1, k.shape[1], -1, -1)
    shape = (*samples, *q.shape[1:3], v.shape[3])[-max(query.dim(), key.dim(), value.dim()) :]
    mask = None if attn_mask is None else _as_batch(torch.atleast_2d(attn_mask), samples)

    # Callers view the result as torch lays it out. With each head as a sample of its own, a contiguous
    # result takes no copy. But a sparse call spreads its share over the heads of a sample.
    heads_first = query.is_contiguous()
    flattens = all(x.shape[:2] == q.shape[:2] and (x.shape[0] == 1 or x.is_contiguous()) for x in (k, v))
    if heads_first and flattens and mask is None and sparse is None:
        q, k, v = (x.flatten(0, 1)[:, None] for x in (q, k, v))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    attend = partial(attention, scale=scale, precision=precision)
    if sparse is not None:
        key_mask = None if mask is None else mask[:, 0, 0]
        out = attend(q, k, v, key_mask=key_mask, sparse=sparse.share, dense_rows=sparse.dense_rows)
    elif is_causal:
        out = _attend_from_top_left(q, k, v, mask, attend)
    else:
        out = attend(q, k, v, mask=mask, causal=from_bottom_right)
    out = out.transpose(1, 2).reshape(shape)
    if heads_first or not _result_follows_query(query, key, value, attn_mask, enable_gqa):
        return out.contiguous()
    return _laid_out_as(query, out)


def serve(call: Arguments, precision: str, sparse: Sparse | None = None) -> Tensor:
    """Runs a call on Braid that `unsupported` has let through."""
    query, key, value, mask, _, is_causal, scale, enable_gqa = call
    out = attend_as_torch(
        query, key, value, mask, is_causal, scale, enable_gqa, precision=precision, sparse=sparse
    )
    record(None, query, key)
    return out


def foreign_sdpa() -> Any:
    """The function that another library has patched in for torch's, or None."""
    function: Any = functional.scaled_dot_product_attention
    if function is TORCH_SDPA:
        return None
    while isinstance(function, partial):
        function = function.func
    return None if function is scaled_dot_product_attention else function


@disable_dynamo  # Unlike torch.compiler.disable, it imports the compiler only when it is called.
def _is_running(function: Any) -> bool:
    """Whether it is among this thread's callers. Compiled code keeps only its name and file."""
    # The code of a decorator is shared with other functions, so look for the innermost one that is the patch.
    own = TORCH_SDPA, scaled_dot_product_attention
    function = inspect.unwrap(function, stop=lambda each: vars(each).get("__wrapped__") in own)
    code = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
    place = code and (code.co_filename, code.co_name)
    frame = inspect.currentframe()
    while frame is not None and (frame.f_code.co_filename, frame.f_code.co_name) != place:
        frame = frame.f_back
    return frame is not None


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    precision: str = "exact",
) -> Tensor:
    """As torch's, on ``[..., H, S, D]``.

    A call that Braid cannot run, or that another library would intercept, goes to torch's function.
    """
    require_precision(precision)
    call = Arguments(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    patch = foreign_sdpa()
    if patch is not None and not _is_running(patch):  # A patch may itself end in this function.
        reason, function = PATCHED, functional.scaled_dot_product_attention
    elif found := unsupported(call, precision) or slow_call(call):
        reason, function = found, TORCH_SDPA
    else:
        return serve(call, precision)
    options: dict[str, Any] = {"attn_mask": attn_mask, "dropout_p": dropout_p, "is_causal": is_causal}
    if scale is not None:  # A patch may not take these two.
        options["scale"] = scale
    if enable_gqa is not False:
        options["enable_gqa"] = enable_gqa
    out: Tensor = pass_on(reason, query, key, partial(function, query, key, value, **options))
    return out
