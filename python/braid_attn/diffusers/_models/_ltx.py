"""The processors of LTX and LTX-2."""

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
    project_out,
)
from .._sharding import ROWS_ATTRIBUTE
from ._tables import mask_for_all_heads


class LTXProcessor(FusedProcessor):
    """Self-attention, or cross-attention. Each head has its own angles."""

    norms_across_heads = True

    @or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        stream = self.cross_stream(
            attn, hidden_states, encoder_hidden_states, self.rope(attn, image_rotary_emb)
        )
        return project_out(attn, self.attend_to(attn, stream, attention_mask))

    def rope(self, attn: Any, tables: tuple[Tensor, Tensor] | None) -> Rope | None:
        """From ``[B, S, H * D]`` with each angle twice, or for LTX-2's split RoPE, ``[B, H, S, D / 2]``."""
        if tables is None:
            return None
        is_split = getattr(attn, "rope_type", None) == "split"
        if tables[0].dim() != (4 if is_split else 3):
            raise UnsupportedError("a table of RoPE has other axes than the model gives it")
        if is_split:
            return Rope(tables[0].transpose(1, 2), tables[1].transpose(1, 2), "half")
        cos, sin = (table.unflatten(-1, (-1, self.head_dim(attn)))[..., ::2] for table in tables)
        return Rope(cos, sin)

    def attend_to(self, attn: Any, stream: Stream, mask: Tensor | None) -> Tensor:
        return self.attend(attn, [stream], mask_for_all_heads(mask, stream.k.shape[0]))[0]


class LTX2Processor(LTXProcessor):
    """Keys may have angles of their own, and each head a gate."""

    @or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        query_rotary_emb: tuple[Tensor, Tensor] | None = None,
        key_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        stream = self.project(attn, hidden_states, encoder_hidden_states, query_rotary_emb, key_rotary_emb)
        return self.gate_and_project(attn, hidden_states, self.attend_to(attn, stream, attention_mask))

    def project(self, attn: Any, states: Tensor, context: Tensor | None, *tables: Any) -> Stream:
        q_rope, k_rope = (self.rope(attn, each) for each in tables)
        rope = q_rope if q_rope is None or k_rope is None else (q_rope, k_rope)
        stream = self.cross_stream(attn, states, context, rope)
        if context is None or getattr(attn, ROWS_ATTRIBUTE, None) is None:
            return stream
        # Only the keys are divided among ranks, so the queries part from them, and from the stream's tables.
        q_rope, k_rope = ropes_of(stream)
        q = norm_rope(stream.q, stream.q_norm, q_rope)
        return Stream(q, stream.k, stream.v, k_norm=stream.k_norm, rope=(None, k_rope))

    def gate_and_project(self, attn: Any, states: Tensor, out: Tensor) -> Tensor:
        if getattr(attn, "to_gate_logits", None) is not None:
            gates = 2 * attn.to_gate_logits(states).sigmoid()
            out = (out.unflatten(2, (attn.heads, -1)) * gates[..., None]).flatten(2)
        return project_out(attn, out)


class LTX2PerturbedProcessor(LTX2Processor):
    """Guidance mixes the values into the result, or takes them alone."""

    @or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        query_rotary_emb: tuple[Tensor, Tensor] | None = None,
        key_rotary_emb: tuple[Tensor, Tensor] | None = None,
        perturbation_mask: Tensor | None = None,
        all_perturbed: bool | None = None,
    ) -> Tensor:
        if all_perturbed is None:
            all_perturbed = perturbation_mask is not None and not perturbation_mask.any()
        if all_perturbed:
            context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
            return self.gate_and_project(attn, hidden_states, attn.to_v(context))
        stream = self.project(attn, hidden_states, encoder_hidden_states, query_rotary_emb, key_rotary_emb)
        out = self.attend_to(attn, stream, attention_mask)
        if perturbation_mask is not None:
            out = torch.lerp(stream.v.flatten(2), out, perturbation_mask)
        return self.gate_and_project(attn, hidden_states, out)
