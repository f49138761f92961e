"""The blocks, output layers and models that are fused, each with the small calls on which it is checked.

Classes are named and not imported, since not all are in every release.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch


def _each(names: str, value: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split(), value)


C = 16
ROWS, TEXT = (2, 5, C), (2, 3, C)

# The arguments of constructors and of `forward`, by their names. A tuple is the shape of a random tensor.
# Any other argument has its default, or else is None.
SIZES = {
    **_each("dim hidden_size model_dim model_dim_a audio_dim time_dim time_dim_a time_embed_dim", C),
    **_each("ffn_dim ff_dim ff_dim_a cross_attention_dim audio_cross_attention_dim adaln_lora_dim", C),
    **_each("attention_head_dim audio_attention_head_dim head_dim head_dim_a", C),
    **_each("num_attention_heads audio_num_attention_heads num_heads n_heads n_kv_heads", 1),
    **_each("norm_eps qk_norm_eps", 1e-5),
    "mlp_ratio": 2,
    "cross_attn_norm": True,
}
INPUTS = {
    **_each("hidden_states control_hidden_states audio_hidden_states x c visual_embed vis", ROWS),
    **_each("encoder_hidden_states audio_encoder_hidden_states text_embed aud text_v text_a", TEXT),
    **_each("temb time_embed embedded_timestep adaln_input token_replace_emb", (2, C)),
    "adaln_indices": torch.tensor([0, 5, 5, 2, 1], device="cpu"),
    "num_tokens": 2,
}


@dataclass(frozen=True)
class Sample:
    """What a small call has beside `SIZES` and `INPUTS`.

    Attributes:
        is_joint: Whether the block's attention returns the text too, if it is given any.
    """

    inputs: Mapping[str, Any] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    is_joint: bool = False


_SINGLE = [Sample()]
_JOINT = [Sample(is_joint=True)]
_WAN = [Sample({"temb": (2, 6, C)})]
_Z_IMAGE = [Sample(config={"modulation": each}) for each in (True, False)]
_LTX2_TABLES = {
    "temb": 6,
    "temb_audio": 6,
    "temb_ca_scale_shift": 4,
    "temb_ca_audio_scale_shift": 4,
    "temb_ca_gate": 1,
    "temb_ca_audio_gate": 1,
}

_TRANSFORMERS = {
    "wan.WanTransformerBlock": [*_WAN, Sample({"temb": (2, 5, 6, C)})],
    "wan_vace.WanVACETransformerBlock": _WAN,
    "wan_animate.WanTransformerBlock": _WAN,
    "wan_animate_2.WanAnimate2TransformerBlock": _WAN,
    "chronoedit.WanTransformerBlock": _WAN,
    "skyreels_v2.SkyReelsV2TransformerBlock": [*_WAN, Sample({"temb": (2, 6, 5, C)})],
    "flux.FluxTransformerBlock": _JOINT,
    "flux.FluxSingleTransformerBlock": _SINGLE,
    "chroma.ChromaTransformerBlock": [Sample({"temb": (2, 12, C)}, is_joint=True)],
    "chroma.ChromaSingleTransformerBlock": [Sample({"temb": (2, 3, C)})],
    "flux2.Flux2TransformerBlock": [
        Sample({"temb_mod_img": (2, 6 * C), "temb_mod_txt": (2, 6 * C)}, is_joint=True)
    ],
    "flux2.Flux2SingleTransformerBlock": [Sample({"temb_mod": (2, 3 * C)})],
    "flux3.Flux3ModeTransformerBlock": [Sample({"temb_mod": (2, 1, 3 * C)})],
    "flux3.Flux3SingleTransformerBlock": [
        Sample({"temb_mod": (2, 1, 3 * C), "temb_mod_context": (2, 1, 3 * C)})
    ],
    "qwenimage.QwenImageTransformerBlock": _JOINT,
    "qwenimage21.QwenImage21TransformerBlock": [Sample({"modulation": (2, 4 * C)})],
    "z_image.ZImageTransformerBlock": _Z_IMAGE,
    "hunyuan_video.HunyuanVideoTransformerBlock": _JOINT,
    "hunyuan_video.HunyuanVideoSingleTransformerBlock": _JOINT,
    "hunyuan_video.HunyuanVideoTokenReplaceTransformerBlock": _JOINT,
    "hunyuan_video.HunyuanVideoTokenReplaceSingleTransformerBlock": _JOINT,
    "hunyuan_video15.HunyuanVideo15TransformerBlock": _JOINT,
    "hunyuanimage.HunyuanImageTransformerBlock": _JOINT,
    "hunyuanimage.HunyuanImageSingleTransformerBlock": _JOINT,
    "minimax_h3.MiniMaxH3TransformerBlock": _SINGLE,
    "minimax_h3_image.MiniMaxH3ImageTransformerBlock": _SINGLE,
    "ltx.LTXVideoTransformerBlock": [Sample({"temb": (2, 1, 6 * C)})],
    "ltx2.LTX2VideoTransformerBlock": [Sample({name: (2, 1, n * C) for name, n in _LTX2_TABLES.items()})],
    "kandinsky.Kandinsky5TransformerEncoderBlock": _SINGLE,
    "kandinsky.Kandinsky5TransformerDecoderBlock": _SINGLE,
    "kandinsky6.Kandinsky6TransformerEncoderBlock": _SINGLE,
    "kandinsky6.Kandinsky6FusedTransformerDecoderBlock": [Sample({"time_embed": [(2, C), (2, C)]})],
    "cosmos.CosmosTransformerBlock": [Sample({"temb": (2, 3 * C)})],
}

BLOCKS: dict[str, list[Sample]] = {
    **{f"diffusers.models.transformers.transformer_{name}": each for name, each in _TRANSFORMERS.items()},
    "diffusers.models.transformers.cogvideox_transformer_3d.CogVideoXBlock": _JOINT,
    "diffusers.models.controlnets.controlnet_z_image.ZImageTransformerBlock": _Z_IMAGE,
    "diffusers.models.controlnets.controlnet_z_image.ZImageControlTransformerBlock": _Z_IMAGE,
    "diffusers.models.attention.JointTransformerBlock": [
        Sample(config=config, is_joint=True)
        for config in ({"use_dual_attention": True}, {"context_pre_only": True})
    ],
}

# The blocks whose GELU stays in the epilogue of its GEMM under `torch.compile` too.
COMPILED_WITH_EPILOGUES = {
    f"diffusers.models.transformers.transformer_{name}"
    for name in (
        "flux.FluxTransformerBlock",
        "flux.FluxSingleTransformerBlock",
        "qwenimage.QwenImageTransformerBlock",
        "wan.WanTransformerBlock",
    )
}

# The modules that hold the row-wise work after a model's last block.
OUTPUT_LAYERS = {
    "diffusers.models.normalization.AdaLayerNormContinuous": [
        Sample(
            {"conditioning_embedding": (2, C)},
            {**_each("embedding_dim conditioning_embedding_dim", C), "norm_type": norm},
        )
        for norm in ("layer_norm", "rms_norm")
    ],
    "diffusers.models.transformers.transformer_z_image.FinalLayer": [
        Sample({"c": (2, C)}, {"out_channels": 4})
    ],
}

_VIDEO = {"hidden_states": (2, 2, 2, 4, 4), "timestep": (2,)}
_WAN_SIZES = {
    **_each("text_dim freq_dim image_dim rope_max_seq_len", C),
    **_each("in_channels out_channels vace_in_channels", 2),
    "num_layers": 1,
    "vace_layers": [0],
}
_WAN_MODEL = [
    Sample(_VIDEO, _WAN_SIZES),
    Sample(
        {**_VIDEO, "timestep": (2, 8), "encoder_hidden_states_image": TEXT, "return_dict": False}, _WAN_SIZES
    ),
]

# The models that do such work in their own `forward`.
MODELS = {
    f"diffusers.models.transformers.transformer_{name}": each
    for name, each in {
        "wan.WanTransformer3DModel": _WAN_MODEL,
        "chronoedit.ChronoEditTransformer3DModel": _WAN_MODEL,
        "wan_vace.WanVACETransformer3DModel": [
            Sample({**_VIDEO, "control_hidden_states": (2, 2, 1, 4, 4)}, _WAN_SIZES)
        ],
    }.items()
}

# The models whose `forward` runs on real tensors, and is only recorded and replayed.
REPLAYED_MODELS = {
    f"diffusers.models.transformers.transformer_{name}"
    for name in ("flux.FluxTransformer2DModel", "z_image.ZImageTransformer2DModel")
}

FUSED = BLOCKS | OUTPUT_LAYERS | MODELS

# An activation within an attention layer is checked as a block is.
SAMPLES = FUSED | {"diffusers.models.transformers.transformer_flux2.Flux2SwiGLU": _SINGLE}

# The submodules that hold row-wise work, by the names of their classes in torch or diffusers.
INLINED = {
    *("LayerNorm", "FP32LayerNorm", "RMSNorm"),
    *("AdaLayerNormZero", "AdaLayerNormZeroSingle", "AdaLayerNormContinuous", "SD35AdaLayerNormZeroX"),
    *("ChromaAdaLayerNormZeroPruned", "ChromaAdaLayerNormZeroSinglePruned"),
    *("HunyuanVideoTokenReplaceAdaLayerNormZero", "HunyuanVideoTokenReplaceAdaLayerNormZeroSingle"),
    *("CogVideoXLayerNormZero", "CosmosAdaLayerNormZero"),
    *("GELU", "SiLU", "SwiGLU", "Flux2SwiGLU", "Flux3SwiGLU"),
    *("FeedForward", "Flux2FeedForward", "Flux3FeedForward", "Kandinsky5FeedForward"),
    "QwenImage21SwiGLUFeedForward",
}


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"
