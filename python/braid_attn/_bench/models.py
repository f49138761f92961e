"""diffusers transformers with random weights, and one denoising step's inputs for each."""

from __future__ import annotations

import copy
import math
import re
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Size:
    heads: int
    blocks: int  # The number of each kind of block.
    text_rows: int
    side: int  # The image is side x side tokens, unless it has another.
    other_side: int | None = None
    frames: int = 1

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.frames, self.side, self.other_side or self.side

    @property
    def image_rows(self) -> int:
        return math.prod(self.grid)


@dataclass(frozen=True)
class Step:
    model: Any
    inputs: dict[str, Any]

    def __call__(self) -> torch.Tensor:
        samples: torch.Tensor | list[torch.Tensor] = self.model(**self.inputs, return_dict=False)[0]
        return samples[0]

    def gradients(self) -> torch.Tensor:
        """Those of a squared loss, end to end, for the parameters that are trained."""
        trained = [each for each in self.model.parameters() if each.requires_grad]
        with torch.enable_grad():
            found = torch.autograd.grad(self().float().square().mean(), trained)
        return torch.cat([each.flatten() for each in found])

    def copy(self) -> Step:
        return Step(copy.deepcopy(self.model), self.inputs)


def _build(class_name: str, device: torch.device, dtype: torch.dtype, **config: Any) -> Any:
    try:
        import diffusers
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("this needs diffusers: pip install diffusers") from error
    with device:
        model = getattr(diffusers, class_name)(**config)
    for name, parameter in model.named_parameters():
        # These start as ones, which would hide a norm that was skipped or swapped.
        if re.search(r"\.norm_(added_)?[qk]\.", name):
            torch.nn.init.uniform_(parameter, 0.5, 2.0)
    return torch.nn.Module.to(model, dtype).eval()


def _inputs(size: Size, text_width: int, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    return {
        "hidden_states": torch.randn(1, size.image_rows, 64, device=device, dtype=dtype),
        "encoder_hidden_states": torch.randn(1, size.text_rows, text_width, device=device, dtype=dtype),
        "timestep": torch.full((1,), 0.5, device=device, dtype=dtype),
    }


def flux(size: Size, device: torch.device, dtype: torch.dtype) -> Step:
    blocks = {"num_layers": size.blocks, "num_single_layers": size.blocks}
    model = _build("FluxTransformer2DModel", device, dtype, num_attention_heads=size.heads, **blocks)
    axes = (torch.arange(length, device=device, dtype=torch.float32) for length in size.grid)
    positions = {
        "img_ids": torch.cartesian_prod(*axes),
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
    return Step(model, {**inputs, "img_shapes": [[size.grid]]})


def _latents(size: Size, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    frames, height, width = size.grid
    return torch.randn(1, 16, frames, 2 * height, 2 * width, device=device, dtype=dtype)


def z_image(size: Size, device: torch.device, dtype: torch.dtype) -> Step:
    widths = {"dim": size.heads * 128, "n_heads": size.heads, "n_kv_heads": size.heads}
    model = _build(
        "ZImageTransformer2DModel", device, dtype, n_layers=size.blocks, n_refiner_layers=1, **widths
    )
    inputs = _inputs(size, model.config.cap_feat_dim, device, dtype)
    x = _latents(size, device, dtype)
    return Step(model, {"x": x, "t": inputs["timestep"], "cap_feats": inputs["encoder_hidden_states"]})


def wan(size: Size, device: torch.device, dtype: torch.dtype) -> Step:
    model = _build(
        "WanTransformer3DModel", device, dtype, num_attention_heads=size.heads, num_layers=size.blocks
    )
    inputs = _inputs(size, model.config.text_dim, device, dtype)
    return Step(model, {**inputs, "hidden_states": _latents(size, device, dtype)})


class _Lora(torch.nn.Module):
    def __init__(self, base: torch.nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = torch.nn.Linear(base.in_features, rank, bias=False).to(base.weight)
        self.up = torch.nn.Linear(rank, base.out_features, bias=False).to(base.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = self.base(x) + self.up(self.down(x))
        return out


def with_lora(step: Step, rank: int) -> Step:
    """Freezes the step's model, and gives each projection of its blocks a LoRA to train."""
    for path, module in list(step.model.requires_grad_(False).named_modules()):
        if "blocks." in path and isinstance(module, torch.nn.Linear):
            parent, _, name = path.rpartition(".")
            setattr(step.model.get_submodule(parent), name, _Lora(module, rank))
    return step


def on_braid(step: Step, **settings: Any) -> Step:
    """The same step through a copy of the model, which is enabled with these settings."""
    from ..diffusers import enable

    step = step.copy()
    enable(step.model, **settings)
    return step


def in_float32(step: Step) -> Step:
    """The same step through a copy of the model, with weights and inputs widened."""
    inputs = {name: x.float() if isinstance(x, torch.Tensor) else x for name, x in step.inputs.items()}
    return Step(torch.nn.Module.float(copy.deepcopy(step.model)), inputs)
