"""The processors of FLUX, Qwen-Image, Z-Image and SD3."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from ..._stream import Stream
from ..._transforms import Rope
from .._blocks._call import join_activated
from .._plain import plain_processor_for
from .._processor import (
    IMAGE,
    TEXT,
    FusedProcessor,
    or_stock,
    project_out,
)
from .._sharding import ROWS_ATTRIBUTE
from ._tables import doubled_rope


class FluxProcessor(FusedProcessor):
    """Text comes first. One pair of tables covers text and image."""

    projects_single_stream = False

    @or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        rope = partial(doubled_rope, image_rotary_emb, hidden_states)
        text_rows = 0 if encoder_hidden_states is None else encoder_hidden_states.shape[1]
        stream = partial(self.stream, attn, fused=attn.fused_projections)
        image = stream(IMAGE, hidden_states, rope(slice(text_rows, None)))
        if encoder_hidden_states is None:
            [out] = self.attend(attn, [image], attention_mask)
            return project_out(attn, out) if self.projects_single_stream else out
        text = stream(TEXT, encoder_hidden_states, rope(slice(text_rows)))
        return self.attend_and_project(attn, text, image, attention_mask)


class Flux2Processor(FluxProcessor):
    """As FLUX.1's, but a layer always projects its output."""

    projects_single_stream = True


class Flux3Processor(FusedProcessor):
    """One stream, which its block has joined."""

    @or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        rope = doubled_rope(image_rotary_emb, hidden_states)
        stream = self.stream(attn, IMAGE, hidden_states, rope, fused=attn.fused_projections)
        return project_out(attn, self.attend(attn, [stream], attention_mask)[0])


class Flux2SingleProcessor(FusedProcessor):
    """One projection feeds the attention and the MLP, and one takes both their outputs."""

    @or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        projected = attn.to_qkv_mlp_proj(hidden_states)

        # Under tensor parallelism a rank has the same share of each part.
        whole = 3 * attn.inner_dim + attn.mlp_hidden_dim * attn.mlp_mult_factor
        width = projected.shape[-1] * attn.inner_dim // whole
        *qkv, hidden = projected.split([width] * 3 + [projected.shape[-1] - 3 * width], dim=-1)
        rope = doubled_rope(image_rotary_emb, hidden_states)
        [out] = self.attend(
            attn, [self.stream_of(attn, qkv, (attn.norm_q, attn.norm_k), rope)], attention_mask
        )
        result: Tensor = attn.to_out(join_activated(out, attn.mlp_act_fn, hidden))
        return result


class QwenImageProcessor(FusedProcessor):
    """Text comes first. Each stream has its own complex table."""

    text_branch = TEXT
    is_fused = False

    @or_stock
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
        stream = partial(self.stream, attn, fused=self.is_fused)
        image = stream(IMAGE, hidden_states, image_rope)
        text = stream(self.text_branch, encoder_hidden_states, text_rope, key_mask=encoder_hidden_states_mask)
        return self.attend_and_project(attn, text, image, attention_mask)


class QwenImage21Processor(FusedProcessor):
    """The first step of a run, which fills the cache in segments, keeps its own steps and runs as plain."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.plain = plain_processor_for(self.replaced)

    @or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        rotary_emb: Tensor | None = None,
        layer_cache: Any = None,
        kv_cache_mode: str | None = None,
        cache_write_slice: slice | None = None,
        segments: Any = None,
        key_valid: Tensor | None = None,
    ) -> Tensor:
        if segments is not None or kv_cache_mode == "extract":
            if getattr(attn, ROWS_ATTRIBUTE, None) is not None:
                raise NotImplementedError(
                    "model: is parallelized, and Qwen-Image 2.1's prefix needs all rows"
                )
            options = layer_cache, kv_cache_mode, cache_write_slice, segments, key_valid
            out: Tensor = self.plain(attn, hidden_states, attention_mask, rotary_emb, *options)
            return out
        rope = None if rotary_emb is None else Rope.from_complex(rotary_emb)
        image = self.stream(attn, IMAGE, hidden_states, rope)
        if layer_cache is None or kv_cache_mode != "cached":
            return project_out(attn, self.attend(attn, [image], attention_mask)[0])
        prefix = Stream(image.q[:, :0], *layer_cache.get())
        return project_out(attn, self.attend(attn, [prefix, image], attention_mask, text=0)[1])


class ZImageProcessor(FusedProcessor):
    """One stream, with a complex table for each sample."""

    is_fused = False

    @or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        freqs_cis: Tensor | None = None,
    ) -> Tensor:
        stream = self.project(attn, hidden_states, freqs_cis)
        return project_out(attn, self.attend(attn, [stream], attention_mask)[0])

    def project(self, attn: Any, states: Tensor, freqs_cis: Tensor | None) -> Stream:
        rope = None if freqs_cis is None else Rope.from_complex(freqs_cis)
        return self.stream(attn, IMAGE, states, rope, fused=self.is_fused)


class SD3Processor(FusedProcessor):
    """Text comes last, and nothing is rotated. The stock processor ignores its mask."""

    @or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        image = self.stream(attn, IMAGE, hidden_states, None)
        if encoder_hidden_states is None:
            return project_out(attn, self.attend(attn, [image], None)[0])
        text = self.stream(attn, TEXT, encoder_hidden_states, None)
        image_out, text_out = self.attend(attn, [image, text], None, text=1)
        return project_out(attn, image_out), text_out if attn.context_pre_only else attn.to_add_out(text_out)
