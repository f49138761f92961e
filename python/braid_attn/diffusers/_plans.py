"""The registry of plans, and those that come with Braid.

diffusers has plans for FLUX.1 and Qwen-Image too, but they leave a ControlNet's hints whole.
"""

from __future__ import annotations

from .._checks import require
from ._diffusers_plan import plan_from_diffusers
from ._plan import Gather, Plan, Split, StockPlan

_IMAGE, _TEXT = Split("image"), Split("text")
_IMAGE_TABLE = Split("image", 0)

_FLUX = StockPlan(
    inputs={
        "": {
            "hidden_states": _IMAGE,
            "encoder_hidden_states": _TEXT,
            "img_ids": Split("image", -2),
            "txt_ids": Split("text", -2),
            "controlnet_block_samples": _IMAGE,
            "controlnet_single_block_samples": _IMAGE,
        }
    },
    attention={
        "transformer_blocks.*.attn": ("text", "image"),
        "single_transformer_blocks.*.attn": ("text", "image"),
    },
    outputs={"proj_out": Gather("image")},
)

# The model makes its tables for as many rows as it sees, so the split waits for the first block.
_QWEN_IMAGE = StockPlan(
    inputs={
        "": {"controlnet_block_samples": _IMAGE},
        "transformer_blocks.0": {"hidden_states": _IMAGE, "encoder_hidden_states": _TEXT},
        "transformer_blocks.*": {
            "encoder_hidden_states_mask": _TEXT,
            "modulate_index": Split("image", optional=True),
        },
    },
    attention={"transformer_blocks.*.attn": ("text", "image")},
    outputs={"pos_embed": (_IMAGE_TABLE, Split("text", 0)), "proj_out": Gather("image")},
)

# A ControlNet borrows the refiners, and adds its hints between them. So each refiner takes and gives whole
# rows, which serves the model with and without one.
_JOINED = Split("joined")
_Z_IMAGE = StockPlan(
    inputs={
        "": {"controlnet_block_samples": _JOINED},
        "noise_refiner.*": {"x": _IMAGE, "freqs_cis": _IMAGE, "noise_mask": _IMAGE},
        "context_refiner.*": {"x": _TEXT, "freqs_cis": _TEXT},
        "layers.0": {"x": _JOINED},
        "layers.*": {"freqs_cis": _JOINED, "noise_mask": _JOINED},
        "all_final_layer.*": {"noise_mask": _JOINED},
    },
    attention={
        "noise_refiner.*.attention": ("image",),
        "context_refiner.*.attention": ("text",),
        "layers.*.attention": ("joined",),
    },
    outputs={
        "noise_refiner.*": Gather("image"),
        "context_refiner.*": Gather("text"),
        "all_final_layer.*": Gather("joined"),
    },
)

# Nunchaku 1.2 overrides `forward` with that of diffusers 0.36, which has no hints and no noise masks.
_NUNCHAKU_Z_IMAGE = StockPlan(
    inputs={
        "noise_refiner.*": {"x": _IMAGE, "freqs_cis": _IMAGE},
        "context_refiner.*": {"x": _TEXT, "freqs_cis": _TEXT},
        "layers.0": {"x": _JOINED},
        "layers.*": {"freqs_cis": _JOINED},
    },
    attention=_Z_IMAGE.attention,
    outputs=_Z_IMAGE.outputs,
)

# Each layer stacks its hint on those before it.
_Z_IMAGE_CONTROLNET = StockPlan(
    inputs={"control_layers.0": {"c": _JOINED, "x": _JOINED}, "control_layers.*": {"freqs_cis": _JOINED}},
    attention={"control_layers.*.attention": ("joined",)},
    outputs={"control_layers.-1": Gather("joined", -2)},
)

# In HunyuanVideo's image-to-video blocks, the first frame has a timestep of its own.
_FIRST_FRAME = {"num_tokens": Split("image", optional=True)}
_HUNYUAN = StockPlan(
    inputs={
        "transformer_blocks.0": {"hidden_states": _IMAGE, "encoder_hidden_states": _TEXT},
        "transformer_blocks.*": _FIRST_FRAME,
        "single_transformer_blocks.*": _FIRST_FRAME,
    },
    attention={
        "transformer_blocks.*.attn": ("image", "text"),
        "single_transformer_blocks.*.attn": ("image", "text"),
    },
    outputs={"rope": _IMAGE_TABLE, "proj_out": Gather("image")},
)

_HUNYUAN_VIDEO_15 = StockPlan(
    inputs={
        "transformer_blocks.0": {"hidden_states": _IMAGE, "encoder_hidden_states": _TEXT},
        "transformer_blocks.*": {"attention_mask": _TEXT},
    },
    attention={"transformer_blocks.*.attn": ("image", "text")},
    outputs=_HUNYUAN.outputs,
)

# Nunchaku's models are subclasses of these, with the same paths.
_PLANS: dict[type | str, Plan] = {
    "FluxTransformer2DModel": _FLUX,
    "QwenImageTransformer2DModel": _QWEN_IMAGE,
    "ZImageTransformer2DModel": _Z_IMAGE,
    "ZImageControlNetModel": _Z_IMAGE_CONTROLNET,
    "HunyuanVideoTransformer3DModel": _HUNYUAN,
    "HunyuanImageTransformer2DModel": _HUNYUAN,
    "HunyuanVideo15Transformer3DModel": _HUNYUAN_VIDEO_15,
}


def register_plan(model_class: type | str, plan: Plan) -> None:
    """Has `parallelize` use ``plan`` for a class, or the name of one, and for its subclasses.

    A later plan for a class replaces an earlier one.
    """
    require("model_class", model_class, (type, str), "a class or its name")
    require("plan", plan, Plan, "a braid.diffusers.Plan")
    _PLANS[model_class] = plan


def plan_for(model: object) -> Plan | None:
    keys = (key for base in type(model).__mro__ for key in (base, base.__name__))
    plan = next((_PLANS[key] for key in keys if key in _PLANS), None) or plan_from_diffusers(model)
    return _NUNCHAKU_Z_IMAGE if plan is _Z_IMAGE and hasattr(model, "register_rope_hook") else plan


def planned_classes() -> list[str]:
    return sorted(key if isinstance(key, str) else key.__name__ for key in _PLANS)
