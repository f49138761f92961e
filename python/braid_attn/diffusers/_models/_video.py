"""The processors of Hunyuan, Wan, MiniMax-H3, CogVideoX and Cosmos."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ..._stream import Stream, ropes_of
from ..._transforms import Rope
from .._processor import (
    IMAGE,
    TEXT,
    FusedProcessor,
    or_stock,
    project_out,
    with_keys_prepared,
)
from ._tables import doubled_rope, mask_for_all_heads, repeated_rope


class HunyuanProcessor(FusedProcessor):
    """Text comes last, and is not rotated. In a single block it shares the image's weights."""

    @or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        image = self.stream(attn, IMAGE, hidden_states, doubled_rope(image_rotary_emb, hidden_states))
        if encoder_hidden_states is None:
            return self.attend(attn, [image], attention_mask)[0], None
        text = self.stream(attn, IMAGE if attn.add_q_proj is None else TEXT, encoder_hidden_states, None)
        image_out, text_out = self.attend(attn, [image, text], attention_mask, text=1)
        return (
            image_out if attn.to_out is None else project_out(attn, image_out),
            text_out if attn.to_add_out is None else attn.to_add_out(text_out),
        )


class HunyuanVideo15Processor(HunyuanProcessor):
    """Its mask covers the last rows, and hides them as queries too, so it becomes two row masks."""

    def attend(
        self, attn: Any, streams: list[Stream], mask: Tensor | None, *, text: int | None = None
    ) -> list[Tensor]:
        if mask is not None:
            *others, last = streams
            live = torch.nn.functional.pad(mask.bool(), (last.q.shape[1] - mask.shape[1], 0), value=True)
            live = live.expand(last.q.shape[0], -1)
            streams = [*others, dataclasses.replace(last, key_mask=live, query_mask=live)]
        return super().attend(attn, streams, None, text=text)


class WanProcessor(FusedProcessor):
    """Self-attention, or cross-attention to text. An image before the text is attended to apart."""

    norms_across_heads = True
    text_rows = 512

    @or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        rope = None if rotary_emb is None else Rope(rotary_emb[0][..., ::2], rotary_emb[1][..., 1::2])
        context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        image = None
        if attn.add_k_proj is not None:
            image_rows = context.shape[1] - self.text_rows
            image, context = context[:, :image_rows], context[:, image_rows:]

        if attn.fused_projections and not attn.is_cross_attention:
            q, k, v = attn.to_qkv(hidden_states).chunk(3, dim=-1)
        else:
            q = attn.to_q(hidden_states)
            k, v = self._keys_and_values(attn, context, "to_k", "to_v", "to_kv")
        stream = self.stream_of(attn, (q, k, v), (attn.norm_q, attn.norm_k), rope)
        [out] = self.attend(attn, [with_keys_prepared(attn, stream)], attention_mask)
        if image is not None:
            k, v = self._keys_and_values(attn, image, "add_k_proj", "add_v_proj", "to_added_kv")
            stream = self.stream_of(attn, (q, k, v), (attn.norm_q, attn.norm_added_k), rope)
            out = (
                out
                + self.attend(attn, [dataclasses.replace(stream, rope=(ropes_of(stream)[0], None))], None)[0]
            )
        return project_out(attn, out)

    @staticmethod
    def _keys_and_values(attn: Any, states: Tensor, k: str, v: str, fused: str) -> tuple[Tensor, ...]:
        if attn.fused_projections:
            return tuple(getattr(attn, fused)(states).chunk(2, dim=-1))
        return getattr(attn, k)(states), getattr(attn, v)(states)


class MiniMaxH3Processor(FusedProcessor):
    """One stream, of which only some channels are rotated."""

    @or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        rotary_emb: tuple[Tensor, Tensor] | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        rope = repeated_rope(rotary_emb, hidden_states)
        stream = self.stream(attn, IMAGE, hidden_states, rope, fused=attn.fused_projections)
        return project_out(attn, self.attend(attn, [stream], attention_mask)[0])


class CogVideoXProcessor(FusedProcessor):
    """Text comes first, shares the video's weights, and is not rotated."""

    @or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        rope = doubled_rope(image_rotary_emb, hidden_states)
        text = self.stream(attn, IMAGE, encoder_hidden_states, None)
        video = self.cross_stream(
            attn, hidden_states, None, (rope, None) if attn.is_cross_attention else rope
        )
        mask = mask_for_all_heads(attention_mask, video.k.shape[0])
        text_out, video_out = self.attend(attn, [text, video], mask, text=0)
        return project_out(attn, video_out), project_out(attn, text_out)


class CosmosProcessor(FusedProcessor):
    """Self-attention, or cross-attention to text."""

    @or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        rope = repeated_rope(image_rotary_emb, hidden_states)
        stream = self.cross_stream(attn, hidden_states, encoder_hidden_states, rope)
        return project_out(attn, self.attend(attn, [stream], attention_mask)[0])
