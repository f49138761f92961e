"""The op of attention over a packed batch."""

from torch import Tensor

from .. import _native
from .call import Call, new_lse
from .registration import define_op


def _allocate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    causal: bool,
    scale: float | None,
    return_lse: bool,
) -> list[Tensor]:
    out = q.new_empty(q.shape)
    return [out, new_lse(q)] if return_lse else [out]


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    causal: bool,
    scale: float | None,
    return_lse: bool,
) -> list[Tensor]:
    results = _allocate(q, k, v, cu_seqlens_q, cu_seqlens_k, causal, scale, return_lse)
    call = Call(q.device)

    def one_sample(name: str, tensor: Tensor) -> "_native.View":
        address, dtype, shape, strides = call.view(name, tensor)
        return address, dtype, (1, *shape), (0, *strides)

    lse = one_sample("lse", results[1]) if return_lse else None
    queries = one_sample("q", q), (None, None), one_sample("out", results[0]), lse, None
    keys = one_sample("k", k), one_sample("v", v), (None, None), None, None, None
    segments = call.view("cu_seqlens_q", cu_seqlens_q), call.view("cu_seqlens_k", cu_seqlens_k)
    _native.attention([queries], [keys], scale, (causal, (), None, segments), call.context())
    return results


varlen_attention = define_op(
    "varlen_attention(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, bool causal, "
    "float? scale, bool return_lse) -> Tensor[]",
    _run,
    _allocate,
)
