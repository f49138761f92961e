"""Swaps a model's attention processors for Braid's, and back."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch

from ._models import PROCESSORS
from ._processor import IMAGE, FusedProcessor, require_one_device


def _attention_layers(model: Any) -> Iterator[Any]:
    """The modules that have a processor, in a model or in each model of a pipeline."""
    if isinstance(model, torch.nn.Module):
        roots = [model]
    elif isinstance(getattr(model, "components", None), dict):
        roots = [part for part in model.components.values() if isinstance(part, torch.nn.Module)]
    else:
        raise TypeError(f"model: got {type(model).__name__}; expected a diffusers model or pipeline")
    for root in roots:
        for module in root.modules():
            if hasattr(module, "set_processor") and hasattr(module, "processor"):
                yield module


def enable(model: Any) -> None:
    """Makes the FLUX.1 and Qwen-Image transformers in ``model`` attend through Braid.

    ``model`` is a diffusers model or pipeline. No weight and no other model is touched, and enabling twice
    changes nothing. A layer with a processor that is not its model's default, such as an IP-Adapter's, keeps
    it, with a warning.

    Raises:
        NotImplementedError: If ``model`` has no layer that Braid can run, or uses context parallelism. The
            model is then left as it was.
    """
    replacements, foreign, served = [], set(), False
    for layer in _attention_layers(model):
        current = type(layer.processor)
        if current in PROCESSORS:
            require_one_device(layer.processor)
            replacements.append((layer, PROCESSORS[current](layer.processor)))
        elif isinstance(layer.processor, FusedProcessor):
            served = True
        elif getattr(layer, IMAGE.q_norm, None) is not None:  # Unlike a VAE's, this layer is a transformer's.
            foreign.add(current.__name__)

    if not replacements and not served:
        found = f" (it has {', '.join(sorted(foreign))})" if foreign else ""
        raise NotImplementedError(
            f"model: {type(model).__name__} has no attention layer that Braid can run{found}; "
            "expected FLUX.1 or Qwen-Image with their default processors"
        )
    if foreign:
        warnings.warn(
            f"Braid leaves the layers that use {', '.join(sorted(foreign))} as they are", stacklevel=2
        )
    for layer, processor in replacements:
        layer.set_processor(processor)


def disable(model: Any) -> None:
    """Gives each layer of ``model`` the very processor that `enable` took from it."""
    for layer in _attention_layers(model):
        if isinstance(layer.processor, FusedProcessor):
            layer.set_processor(layer.processor.replaced)
