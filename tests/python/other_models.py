"""Tiny models that have no plan for context parallelism, with a batch of padded prompts."""

import torch

from tiny_models import AXES, COMMON, DIM, HEADS, WIDTH, Subject, build, latents, prompt


def padded_prompt():
    return dict(zip(("encoder_hidden_states", "encoder_attention_mask"), prompt(7), strict=True))


def image(*shape):
    return {"hidden_states": torch.randn(2, *shape), "timestep": torch.tensor([3, 500])}


def flux2():
    sizes = {
        "in_channels": 8,
        "joint_attention_dim": 24,
        "timestep_guidance_channels": 8,
        "axes_dims_rope": (4,) * 4,
    }
    model = build("Flux2Transformer2DModel", **COMMON, **sizes, num_single_layers=2)
    states, live = prompt(7)
    mask = torch.cat([live.bool(), torch.ones(2, 35, dtype=torch.bool)], 1)[:, None, None]
    ids = {"img_ids": torch.randint(9, (35, 4)).float(), "txt_ids": torch.randint(9, (7, 4)).float()}
    inputs = {
        "encoder_hidden_states": states,
        "guidance": torch.rand(2),
        "joint_attention_kwargs": {"attention_mask": mask},
    }
    return Subject(model, {**latents(35), **ids, **inputs})


def hunyuan_video_15():
    sizes = {
        "in_channels": 2,
        "out_channels": 2,
        "text_embed_dim": 24,
        "text_embed_2_dim": 24,
        "image_embed_dim": 8,
    }
    model = build(
        "HunyuanVideo15Transformer3DModel", **COMMON, **sizes, num_refiner_layers=1, rope_axes_dim=AXES
    )
    second = {f"{name}_2": x for name, x in padded_prompt().items()}
    inputs = {"timestep": torch.rand(2) * 100, "image_embeds": torch.zeros(2, 3, 8)}
    return Subject(model, {**image(2, 2, 3, 5), **padded_prompt(), **second, **inputs})


def sd35():
    sizes = {"sample_size": 8, "in_channels": 2, "joint_attention_dim": 24, "caption_projection_dim": WIDTH}
    model = build(
        "SD3Transformer2DModel",
        **COMMON,
        **sizes,
        pooled_projection_dim=8,
        qk_norm="rms_norm",
        dual_attention_layers=(0,),
    )
    return Subject(
        model,
        {**image(2, 8, 8), "encoder_hidden_states": prompt(7)[0], "pooled_projections": torch.randn(2, 8)},
    )


def cogvideox():
    sizes = {"in_channels": 2, "time_embed_dim": 8, "text_embed_dim": 24, "max_text_seq_length": 7}
    model = build("CogVideoXTransformer3DModel", **COMMON, **sizes, use_rotary_positional_embeddings=True)
    angles = torch.rand(2 * 3 * 4, DIM // 2).repeat_interleave(2, 1) * 6
    return Subject(
        model,
        {
            **image(2, 2, 6, 8),
            "encoder_hidden_states": prompt(7)[0],
            "image_rotary_emb": [angles.cos(), angles.sin()],
        },
    )


def ltx_video():
    model = build(
        "LTXVideoTransformer3DModel", **COMMON, in_channels=8, cross_attention_dim=WIDTH, caption_channels=24
    )
    return Subject(model, {**latents(30), **padded_prompt(), "num_frames": 2, "height": 3, "width": 5})


def pixart():
    sizes = {
        "attention_head_dim": 72,
        "sample_size": 8,
        "cross_attention_dim": HEADS * 72,
        "caption_channels": 24,
    }
    model = build("PixArtTransformer2DModel", **COMMON | sizes)
    return Subject(model, {**image(4, 8, 8), **padded_prompt()})


def dit():
    model = build("DiTTransformer2DModel", **COMMON, sample_size=8, num_embeds_ada_norm=10)
    return Subject(model, {**image(4, 8, 8), "class_labels": torch.tensor([1, 7])})


def lumina2():
    sizes = {
        "hidden_size": 4 * DIM,
        "num_attention_heads": 4,
        "num_kv_heads": 2,
        "axes_dim_rope": AXES,
        "cap_feat_dim": 24,
    }
    model = build(
        "Lumina2Transformer2DModel", **sizes, in_channels=2, num_layers=2, num_refiner_layers=1, multiple_of=8
    )
    return Subject(model, {**image(2, 6, 8), **padded_prompt()})


def unet():
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
    model = build(
        "UNet2DConditionModel", **blocks, block_out_channels=(32,), layers_per_block=1, cross_attention_dim=24
    )
    return Subject(model, {"sample": torch.randn(2, 4, 6, 6), "timestep": torch.rand(2), **padded_prompt()})


FUSED = [flux2, hunyuan_video_15, sd35, cogvideox, ltx_video]
PLAIN = [pixart, dit, lumina2, unet]
