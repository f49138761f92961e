"""torch's ``scaled_dot_product_attention``, on Braid."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._attention import attention
from .._checks import require_optional, require_precision, require_strided
from ._options import refuse

_TORCH_SDPA = torch._C._nn.scaled_dot_product_attention


def _as_batch(x: Tensor, samples: torch.Size) -> Tensor:
    """``[..., H, S, D]`` as ``[B, H, S, D]``."""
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
    """As torch's, on ``[..., H, S, D]``, but without dropout and without a gradient for the mask."""
    refuse(dropout_p=dropout_p)
    for name, x in (("query", query), ("key", key), ("value", value)):
        require_strided(name, x)
        if x.dim() < 2:
            raise ValueError(f"{name}: has shape {list(x.shape)}; expected [..., S, D]")
    from_bottom_right = False
    if type(attn_mask).__name__ == "CausalBias":  # It has a variant, and no entries.
        from_bottom_right = vars(attn_mask)["variant"].name == "LOWER_RIGHT"
        attn_mask, is_causal = None, is_causal or not from_bottom_right
    require_optional("attn_mask", attn_mask)

    samples = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
    q, k, v = (_as_batch(x, samples) for x in (query, key, value))
    if q.shape[1] == 1:
        q = q.expand(-1, k.shape[1], -1, -1)
    if not enable_gqa and k.shape[1] not in (1, q.shape[1]):
        raise ValueError(f"key: has {k.shape[1]} heads; expected {q.shape[1]} or 1, or else enable_gqa")
    shape = (*samples, *q.shape[1:3], v.shape[3])[-max(query.dim(), key.dim(), value.dim()) :]
    mask = None if attn_mask is None else _as_batch(torch.atleast_2d(attn_mask), samples)

    # torch's result lies in memory as the query does, and callers view it so. With each head as a sample of
    # its own, that takes no copy.
    heads_first = query.is_contiguous()
    if heads_first and mask is None and q.shape[:2] == k.shape[:2] == v.shape[:2]:
        q, k, v = (x.flatten(0, 1)[:, None] for x in (q, k, v))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    attend = partial(attention, scale=scale, precision=precision)
    if is_causal:
        out = _attend_from_top_left(q, k, v, mask, attend)
    else:
        out = attend(q, k, v, mask=mask, causal=from_bottom_right)
    out = out.transpose(1, 2).reshape(shape)
    return out.contiguous() if heads_first else out


class _Replacement(TorchFunctionMode):
    def __init__(self, precision: str) -> None:
        super().__init__()
        self._precision = precision

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is _TORCH_SDPA:
            func = partial(scaled_dot_product_attention, precision=self._precision)
        elif func is Tensor.unflatten:  # From here, torch.compile cannot trace the method.
            func = torch.unflatten
        return func(*args, **(kwargs or {}))


def replace_sdpa(*, precision: str = "exact") -> AbstractContextManager[Any]:
    """Within this context, and on this thread, every call of torch's function runs on Braid."""
    require_precision(precision)
    return _Replacement(precision)
