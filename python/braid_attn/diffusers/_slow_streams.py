"""Leaves to torch a fused layer's cross-attention, if torch is faster in it. Braid still runs the norms."""

from collections.abc import Sequence

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._interception import count_fallback
from .._ops.one_call import as_one_call
from .._rowwise import norm_rope
from .._stream import Stream, ropes_of
from .._torch_compat import TORCH_SDPA
from ..compat._sdpa_support import Arguments
from ..compat._slow_cases import slow_call


def slow_stream(streams: Sequence[Stream], mask: Tensor | None) -> str | None:
    """The reason, for an exact call on one device. RoPE, joins and row masks would cost torch more passes."""
    stream = streams[0]
    q_rope, k_rope = ropes_of(stream)
    if len(streams) > 1 or q_rope is not None or k_rope is not None:
        return None
    if stream.key_mask is not None or stream.query_mask is not None:
        return None
    q, k, v = (x.transpose(1, 2) for x in (stream.q, stream.k, stream.v))
    return slow_call(Arguments(q, k, v, mask), in_layer=True)


def counted_sdpa(reason: str, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """For ``[B, S, H, D]``."""
    count_fallback(reason)
    return TORCH_SDPA(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask).transpose(1, 2)


# A recording has it as one call, so that each replay is counted too.
_recordable_sdpa = as_one_call(counted_sdpa)


def attend_on_torch(reason: str, stream: Stream, mask: Tensor | None) -> Tensor:
    q = stream.q if stream.q_norm is None else norm_rope(stream.q, stream.q_norm)
    k = stream.k if stream.k_norm is None else norm_rope(stream.k, stream.k_norm)
    return (counted_sdpa if is_dynamo_compiling() else _recordable_sdpa)(reason, q, k, stream.v, mask)
