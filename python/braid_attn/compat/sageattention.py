"""The interface of SageAttention 2.

Its functions differ in how they quantise, and Braid has one way, so arguments that choose one are ignored.
They run in 8 bits where Braid can and exactly elsewhere. After `install`, its settings hold instead.
"""

from typing import Any

from torch import Tensor

from .._attention import attention
from .._checks import require_activations, require_causal, require_optional
from ._approximation import Approximation, installed
from ._options import Options, refuse
from ._problem import Problem
from ._sequences import Sequences
from ._value_checks import ValueChecks

__version__ = "2.2.0"
__all__ = [
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
]

_Result = Tensor | tuple[Tensor, Tensor]


def _approximation() -> Approximation:
    return Approximation("8bit") if installed.value is None else installed.value


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    **_tuning: Any,
) -> _Result:
    """Attention on ``[B, H, S, D]`` (``"HND"``) or ``[B, S, H, D]`` (``"NHD"``). The LSE is ``[B, H, S]``.

    Programs call this in place of torch's SDPA, so it honours ``attn_mask`` and ``scale``, which
    SageAttention drops. As there, the first query faces the first key.
    """
    if tensor_layout not in ("HND", "NHD"):
        raise ValueError(f"tensor_layout: got {tensor_layout!r}; expected 'HND' or 'NHD'")
    refuse(dropout_p=dropout_p)
    require_optional("attn_mask", attn_mask)
    for name, x in (("q", q), ("k", k), ("v", v)):
        require_activations(name, x)
    if tensor_layout == "HND":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    mask = None if attn_mask is None else attn_mask[(None,) * (4 - attn_mask.dim())]
    window = None
    if require_causal(is_causal):
        queries = q.shape[1]
        k, v, mask = k[:, :queries], v[:, :queries], None if mask is None else mask[..., :queries]
        window = None, queries - k.shape[1]

    tensors = (q, k, v) if mask is None else (q, k, v, mask)
    precision, sparse = _approximation().for_call(tensors, has_mask=mask is not None or window is not None)
    out, lse = attention(
        q,
        k,
        v,
        mask=mask,
        window=window,
        scale=scale if sm_scale is None else sm_scale,
        return_lse=True,
        precision=precision,
        sparse=sparse,
    )
    if tensor_layout == "HND":
        out = out.transpose(1, 2).contiguous()
    return (out, lse) if return_lse else out


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    **options: Any,
) -> _Result:
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask=attn_mask, **options)


def sageattn_qk_int8_pv_fp16_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    **options: Any,
) -> _Result:
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **options)


sageattn_qk_int8_pv_fp8_cuda = sageattn_qk_int8_pv_fp16_cuda


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    **options: Any,
) -> _Result:
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **options)


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **_tuning: Any,
) -> Tensor:
    """Attention on ``[total, H, D]``. With ``is_causal``, each sequence has as many queries as keys."""
    options = Options.of(sm_scale, is_causal, (-1, -1), 0.0)
    problem = Problem(q, k, v, options, Sequences(cu_seqlens_q), Sequences(cu_seqlens_k))
    checks = ValueChecks()
    if options.causal:
        lengths = cu_seqlens_k.diff()
        checks.require(
            "the number of keys",
            lengths,
            lengths == cu_seqlens_q.diff(),
            "that of the queries, with is_causal",
        )
    return checks.mark(problem.attend(_approximation())[0])[0]
