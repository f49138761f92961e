"""One small processor for each model. Their arguments are those of the processors that they replace."""

from __future__ import annotations

from typing import Any

from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from diffusers.models.transformers.transformer_qwenimage import QwenDoubleStreamAttnProcessor2_0
from torch import Tensor

from .._transforms import Rope
from ._processor import IMAGE, TEXT, FusedProcessor


class FluxProcessor(FusedProcessor):
    """Text comes first. One pair of tables covers text and image, and holds each angle twice."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        def rope(rows: slice) -> Rope | None:
            if image_rotary_emb is None:
                return None
            cos, sin = (table.to(hidden_states.device)[rows, ::2] for table in image_rotary_emb)
            return Rope(cos, sin)

        text_rows = 0 if encoder_hidden_states is None else encoder_hidden_states.shape[1]
        image = self.stream(
            attn, IMAGE, hidden_states, rope(slice(text_rows, None)), fused=attn.fused_projections
        )
        if encoder_hidden_states is None:
            return self.attend([image], attention_mask)[0]
        text = self.stream(
            attn, TEXT, encoder_hidden_states, rope(slice(text_rows)), fused=attn.fused_projections
        )
        return self.attend_and_project(attn, text, image, attention_mask)


class QwenImageProcessor(FusedProcessor):
    """Text comes first. Each stream has its own complex table."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        encoder_hidden_states_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        if encoder_hidden_states is None:
            raise ValueError("encoder_hidden_states: is None; Qwen-Image's attention needs the text stream")
        image_rope = text_rope = None
        if image_rotary_emb is not None:
            image_rope, text_rope = (Rope.from_complex(freqs) for freqs in image_rotary_emb)
        image = self.stream(attn, IMAGE, hidden_states, image_rope)
        text = self.stream(attn, TEXT, encoder_hidden_states, text_rope, key_mask=encoder_hidden_states_mask)
        return self.attend_and_project(attn, text, image, attention_mask)


# By the stock processor that each replaces.
PROCESSORS: dict[type, type[FusedProcessor]] = {
    FluxAttnProcessor: FluxProcessor,
    QwenDoubleStreamAttnProcessor2_0: QwenImageProcessor,
}
