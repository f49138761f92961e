"""The processors of Nunchaku's quantised models."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor

from ..._stream import Stream
from .._processor import (
    TEXT,
    FusedProcessor,
    or_stock,
)
from .._sharding import ROWS_ATTRIBUTE
from ._image import QwenImageProcessor, ZImageProcessor


class NunchakuFluxProcessor(FusedProcessor):
    """Nunchaku's projection applies norm and RoPE itself, from packed tables: image, then text."""

    @or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Any = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        from nunchaku.ops.fused import fused_qkv_norm_rottary as project

        tables = image_rotary_emb if isinstance(image_rotary_emb, tuple) else (image_rotary_emb,)
        image = project(hidden_states, attn.to_qkv, attn.norm_q, attn.norm_k, tables[0]).chunk(3, dim=-1)
        if encoder_hidden_states is None:  # A single block keeps its share of the output projection here.
            out: Tensor = attn.to_out(self.attend(attn, [self.stream_of(attn, image)], attention_mask)[0])
            return out
        norms = attn.norm_added_q, attn.norm_added_k
        text = project(encoder_hidden_states, attn.add_qkv_proj, *norms, tables[1]).chunk(3, dim=-1)
        return self.attend_and_project(
            attn, self.stream_of(attn, text), self.stream_of(attn, image), attention_mask
        )


class NunchakuQwenImageProcessor(QwenImageProcessor):
    text_branch = dataclasses.replace(TEXT, fused_projection="add_qkv_proj")
    is_fused = True


class NunchakuZImageProcessor(ZImageProcessor):
    """Since Nunchaku 1.2, one module projects and applies norm and RoPE, from a table that a hook packs."""

    is_fused = True

    def project(self, attn: Any, states: Tensor, freqs_cis: Tensor | None) -> Stream:
        if not hasattr(attn, "fused_module"):
            return super().project(attn, states, freqs_cis)
        # A batch's shard of the table is a copy, and the hook would mistake it for an earlier one at the same
        # address. The kernel also reads a batch's table rightly only at multiples of 256 rows.
        if states.shape[0] > 1 and getattr(attn, ROWS_ATTRIBUTE, None) is not None:
            raise NotImplementedError(
                f"model: Nunchaku's Z-Image is parallelized, and got {states.shape[0]} samples; expected 1"
            )
        return self.stream_of(attn, attn.fused_module(states, freqs_cis).chunk(3, dim=-1))
