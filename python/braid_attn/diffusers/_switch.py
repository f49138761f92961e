"""Swaps a model's attention processors for Braid's, and back."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch

from ._models import fused_processor_for
from ._processor import IMAGE, FusedProcessor, require_one_device


def models_in(model: Any) -> list[torch.nn.Module]:
    """A model itself, or each model of a pipeline."""
    if isinstance(model, torch.nn.Module):
        return [model]
    if not isinstance(getattr(model, "components", None), dict):
        raise TypeError(f"model: got {type(model).__name__}; expected a diffusers model or pipeline")
    return list(
        dict.fromkeys(part for part in model.components.values() if isinstance(part, torch.nn.Module))
    )


def attention_layers(model: Any) -> Iterator[Any]:
    for root in models_in(model):
        for module in root.modules():
            if hasattr(module, "set_processor") and hasattr(module, "processor"):
                yield module


def enable(model: Any) -> None:
    """Makes the transformers in ``model`` attend through Braid.

    ``model`` is a diffusers model or pipeline. No weight and no other model is touched, and enabling twice
    changes nothing. A layer with a processor that is not its model's default, such as an IP-Adapter's, keeps
    it, with a warning.

    Raises:
        NotImplementedError: If ``model`` has no layer that Braid can run, or uses diffusers' own context
            parallelism. The model is then left as it was.
    """
    replacements, foreign, served = [], set(), False
    for layer in attention_layers(model):
        if (fused := fused_processor_for(layer.processor)) is not None:
            require_one_device(layer.processor)
            replacements.append((layer, fused))
        elif isinstance(layer.processor, FusedProcessor):
            served = True
        elif getattr(layer, IMAGE.q_norm, None) is not None:  # Unlike a VAE's, this layer is a transformer's.
            foreign.add(type(layer.processor).__name__)

    if not replacements and not served:
        found = f" (it has {', '.join(sorted(foreign))})" if foreign else ""
        raise NotImplementedError(
            f"model: {type(model).__name__} has no attention layer that Braid can run{found}; "
            "expected FLUX.1, Qwen-Image, Z-Image, Wan, HunyuanVideo, HunyuanImage or MiniMax-H3 with their "
            "default processors"
        )
    if foreign:
        warnings.warn(
            f"Braid leaves the layers that use {', '.join(sorted(foreign))} as they are", stacklevel=2
        )
    for layer, processor in replacements:
        layer.processor = processor  # Nunchaku's set_processor takes only the names of its own.


def disable(model: Any) -> None:
    """Gives each layer of ``model`` the very processor that `enable` took from it."""
    for layer in attention_layers(model):
        if isinstance(layer.processor, FusedProcessor):
            layer.processor = layer.processor.replaced
