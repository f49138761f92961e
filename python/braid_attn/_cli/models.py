"""diffusers transformers with random weights, and one denoising step's inputs for each."""

import copy
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Size:
    heads: int
    blocks: int  # Of each kind.
    text_rows: int
    side: int  # The image is side x side tokens.


@dataclass(frozen=True)
class Step:
    model: Any
    inputs: dict[str, Any]

    def __call__(self) -> torch.Tensor:
        sample: torch.Tensor = self.model(**self.inputs, return_dict=False)[0]
        return sample


def _build(class_name: str, device: torch.device, dtype: torch.dtype, **config: Any) -> Any:
    try:
        import diffusers
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("this needs diffusers: pip install diffusers") from error
    with device:
        model = getattr(diffusers, class_name)(**config)
    for name, parameter in model.named_parameters():
        if ".attn.norm_" in name:  # They start as ones, which would hide a norm that was skipped or swapped.
            torch.nn.init.uniform_(parameter, 0.5, 2.0)
    return torch.nn.Module.to(model, dtype).eval()


def _inputs(size: Size, text_width: int, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    return {
        "hidden_states": torch.randn(1, size.side**2, 64, device=device, dtype=dtype),
        "encoder_hidden_states": torch.randn(1, size.text_rows, text_width, device=device, dtype=dtype),
        "timestep": torch.full((1,), 0.5, device=device, dtype=dtype),
    }


def flux(size: Size, device: torch.device, dtype: torch.dtype) -> Step:
    blocks = {"num_layers": size.blocks, "num_single_layers": size.blocks}
    model = _build("FluxTransformer2DModel", device, dtype, num_attention_heads=size.heads, **blocks)
    axis = torch.arange(size.side, device=device, dtype=torch.float32)
    positions = {
        "img_ids": torch.cartesian_prod(axis[:1], axis, axis),
        "txt_ids": torch.zeros(size.text_rows, 3, device=device),
    }
    inputs = _inputs(size, model.config.joint_attention_dim, device, dtype)
    pooled = torch.randn(1, model.config.pooled_projection_dim, device=device, dtype=dtype)
    return Step(model, {**inputs, **positions, "pooled_projections": pooled})


def qwen_image(size: Size, device: torch.device, dtype: torch.dtype) -> Step:
    model = _build(
        "QwenImageTransformer2DModel", device, dtype, num_attention_heads=size.heads, num_layers=size.blocks
    )
    inputs = _inputs(size, model.config.joint_attention_dim, device, dtype)
    return Step(model, {**inputs, "img_shapes": [[(1, size.side, size.side)]]})


def on_braid(step: Step) -> Step:
    """The same step through a copy of the model that attends through Braid."""
    from ..diffusers import enable

    model = copy.deepcopy(step.model)
    enable(model)
    return Step(model, step.inputs)


def in_float32(step: Step) -> Step:
    """The same step through a copy of the model, with weights and inputs widened."""
    inputs = {name: x.float() if isinstance(x, torch.Tensor) else x for name, x in step.inputs.items()}
    return Step(torch.nn.Module.float(copy.deepcopy(step.model)), inputs)
