"""The processors of Kandinsky 5 and 6."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._rowwise import norm_rope
from ..._stream import Stream, ropes_of
from ..._transforms import Rope
from .._processor import (
    FusedProcessor,
    UnsupportedError,
    or_stock,
)
from .._support import unsupported_streams


class KandinskyProcessor(FusedProcessor):
    """Its modules have names of their own, and its tables hold a 2 x 2 matrix for each pair."""

    def head_dim(self, attn: Any) -> int:
        width: int = attn.query_norm.normalized_shape[0]
        return width

    def project(self, attn: Any, states: Tensor, context: Tensor | None, *tables: Tensor | None) -> Stream:
        context = states if context is None else context
        if (
            states.dim() != 3
            or context.dim() != 3
            or any(x is not None and x.dim() not in (5, 6) for x in tables)
        ):
            raise UnsupportedError("an input is not a batch of sequences")
        batched = (x if x is None or x.dim() == 6 else x[None] for x in tables)
        q_rope, k_rope = (None if x is None else Rope(x[..., 0, 0], x[..., 1, 0]) for x in batched)
        projections = attn.to_query(states), attn.to_key(context), attn.to_value(context)
        return self.stream_of(attn, projections, (attn.query_norm, attn.key_norm), (q_rope, k_rope))


class Kandinsky5Processor(KandinskyProcessor):
    """The stock processor normalises in fp32, and rounds what it rotates to bf16, whatever the dtype."""

    default_eps = torch.finfo(torch.float32).eps

    @or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        rotary_emb: Tensor | None = None,
        sparse_params: Any = None,
    ) -> Tensor:
        if sparse_params is not None:
            raise UnsupportedError("the mask is one of flex attention")
        stream = self.project(attn, hidden_states, encoder_hidden_states, rotary_emb, rotary_emb)
        if rotary_emb is not None and stream.q.dtype != torch.bfloat16:
            if reason := unsupported_streams([stream], None):
                raise UnsupportedError(reason)
            parts = zip((stream.q, stream.k), (stream.q_norm, stream.k_norm), ropes_of(stream), strict=True)
            q, k = (norm_rope(*part).bfloat16().to(stream.v.dtype) for part in parts)
            stream = Stream(q, k, stream.v)
        out: Tensor = attn.out_layer(self.attend(attn, [stream], None)[0])
        return out


class Kandinsky6Processor(KandinskyProcessor):
    @or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        rotary_emb: Tensor | None = None,
        rotary_emb_kv: Tensor | None = None,
        attn_mask: Tensor | None = None,
    ) -> Tensor:
        stream = self.project(attn, hidden_states, encoder_hidden_states, rotary_emb, rotary_emb_kv)
        out: Tensor = attn.out_layer(self.attend(attn, [stream], attn_mask)[0])
        return out
