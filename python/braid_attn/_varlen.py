"""Attention over a packed batch."""

from typing import Literal, overload

from torch import Tensor

from ._autocast import autocast
from ._checks import require_causal, require_scale, require_strided
from ._ops import joint
from ._ops.problem import single_problem


@overload
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    causal: bool = ...,
    scale: float | None = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...
@overload
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    causal: bool = ...,
    scale: float | None = ...,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention within each segment of a packed batch. Segments do not affect each other in any way.

    Args:
        q: ``[total_q, H, D]``.
        k: ``[total_k, Hkv, D]``.
        v: ``[total_k, Hkv, Dv]``.
        cu_seqlens_q, cu_seqlens_k: The ``N + 1`` boundaries of the segments, as integers on the same device.
            They must ascend, from 0 to the number of rows.
        causal: Hides the keys after each query, with a segment's last query facing its last key.

    Returns:
        The ``[total_q, H, Dv]`` output. With ``return_lse``, that and the fp32 ``[H, total_q]`` LSE. A row
        outside every segment gives 0 and -inf.
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        require_strided(name, tensor)
        if tensor.dim() != 3:
            raise ValueError(f"{name}: has shape {list(tensor.shape)}; expected [total, H, D]")
    require_strided("cu_seqlens_q", cu_seqlens_q)
    require_strided("cu_seqlens_k", cu_seqlens_k)
    scale = require_scale(scale)
    q, k, v = autocast([q, k, v])
    segments = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    problem = single_problem(q, k, v, scale, bool(return_lse), causal=require_causal(causal), **segments)
    results = joint.attention(problem)
    return (results[0], results[1]) if return_lse else results[0]
