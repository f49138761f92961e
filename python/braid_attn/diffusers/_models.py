"""One small processor for each model. Their arguments are those of the processors that they replace."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._rowwise import norm_rope
from .._stream import Stream, ropes_of
from .._transforms import Rope
from ._blocks._call import join_activated
from ._plain import plain_processor_for
from ._processor import (
    IMAGE,
    TEXT,
    FusedProcessor,
    UnsupportedError,
    or_stock,
    project_out,
    with_keys_prepared,
)
from ._sharding import ROWS_ATTRIBUTE
from ._support import unsupported_streams


def _doubled_rope(
    tables: tuple[Tensor, Tensor] | None, states: Tensor, rows: slice = slice(None)
) -> Rope | None:
    """From tables that hold each angle twice."""
    if tables is None:
        return None
    cos, sin = tables
    if cos.device != states.device or sin.device != states.device:
        cos, sin = cos.to(states.device), sin.to(states.device)
    return Rope(cos[rows, ::2], sin[rows, ::2])


def _repeated_rope(tables: tuple[Tensor, Tensor] | None, states: Tensor) -> Rope | None:
    """From tables that hold all the angles, and then all of them again."""
    if tables is None:
        return None
    cos, sin = (table.to(states.device)[:, : table.shape[1] // 2] for table in tables)
    return Rope(cos, sin, "half")


def _mask_for_all_heads(mask: Tensor | None, samples: int) -> Tensor | None:
    """What diffusers' ``prepare_attention_mask`` gives, without a copy for each head."""
    if mask is None:
        return None
    if mask.dim() < 2 or mask.shape[0] != samples or mask.shape[1:-2].numel() != 1:
        raise UnsupportedError("the mask has other samples than its input, or an axis of heads")
    return mask.reshape(samples, 1, -1, mask.shape[-1])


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
        rope = partial(_doubled_rope, image_rotary_emb, hidden_states)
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
        rope = _doubled_rope(image_rotary_emb, hidden_states)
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
        rope = _doubled_rope(image_rotary_emb, hidden_states)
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
        image = self.stream(attn, IMAGE, hidden_states, _doubled_rope(image_rotary_emb, hidden_states))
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
        rope = _repeated_rope(rotary_emb, hidden_states)
        stream = self.stream(attn, IMAGE, hidden_states, rope, fused=attn.fused_projections)
        return project_out(attn, self.attend(attn, [stream], attention_mask)[0])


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
        rope = _doubled_rope(image_rotary_emb, hidden_states)
        text = self.stream(attn, IMAGE, encoder_hidden_states, None)
        video = self.cross_stream(
            attn, hidden_states, None, (rope, None) if attn.is_cross_attention else rope
        )
        mask = _mask_for_all_heads(attention_mask, video.k.shape[0])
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
        rope = _repeated_rope(image_rotary_emb, hidden_states)
        stream = self.cross_stream(attn, hidden_states, encoder_hidden_states, rope)
        return project_out(attn, self.attend(attn, [stream], attention_mask)[0])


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
        return self.attend(attn, [stream], _mask_for_all_heads(mask, stream.k.shape[0]))[0]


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
