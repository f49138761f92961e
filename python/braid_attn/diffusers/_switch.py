"""Swaps a model's attention processors for Braid's, and back."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch

from .._checks import MAX_HEAD_DIM
from ._catalog import fused_processor_for
from ._dispatcher import uses_diffusers_parallelism
from ._plain import PlainProcessor, calls_attention, plain_processor_for
from ._processor import IMAGE, FusedProcessor, require_one_device
from ._report import Report


def _named_models(model: Any) -> dict[torch.nn.Module, str]:
    if isinstance(model, torch.nn.Module):
        return {model: ""}
    if not isinstance(getattr(model, "components", None), dict):
        raise TypeError(f"model: got {type(model).__name__}; expected a diffusers model or pipeline")
    return {part: name for name, part in model.components.items() if isinstance(part, torch.nn.Module)}


def models_in(model: Any) -> list[torch.nn.Module]:
    """A model itself, or each model of a pipeline."""
    return list(_named_models(model))


def _has_processor(module: torch.nn.Module) -> bool:
    return hasattr(module, "set_processor") and hasattr(module, "processor")


def attention_layers(model: Any) -> Iterator[Any]:
    return (module for root in models_in(model) for module in root.modules() if _has_processor(module))


def _obstacle_to_plain(layer: Any) -> str | None:
    name = type(layer.processor).__name__
    if not calls_attention(type(layer.processor), "__call__"):
        return f"{name} calls neither torch's attention nor diffusers' dispatcher"
    if uses_diffusers_parallelism(layer.processor):
        return f"{name} runs under diffusers' own context parallelism"
    head_dim = getattr(layer, "inner_dim", 0) // getattr(layer, "heads", 1)
    return (
        f"its head dim is {head_dim}, and Braid takes up to {MAX_HEAD_DIM}"
        if head_dim > MAX_HEAD_DIM
        else None
    )


def _choose_processor(layer: Any, path: str, report: Report) -> Any:
    present = layer.processor
    is_braids = isinstance(present, (FusedProcessor, PlainProcessor))
    name = type(present.replaced if is_braids else present).__name__
    fused = present if isinstance(present, FusedProcessor) else fused_processor_for(present)
    if fused is not None:
        require_one_device(present)
        report.fused[path] = f"in place of {name}"
        return fused
    if not is_braids and (obstacle := _obstacle_to_plain(layer)):
        report.untouched[path] = obstacle
        return present
    report.plain[path] = f"{name} has no fused form"
    return present if is_braids else plain_processor_for(present)


def _choose_processors(model: Any, report: Report) -> dict[Any, Any]:
    chosen: dict[Any, Any] = {}
    for root, name in _named_models(model).items():
        left_before = len(report.untouched)
        for path, module in root.named_modules(prefix=name):
            if _has_processor(module):
                chosen[module] = chosen.get(module) or _choose_processor(module, path, report)
            elif calls_attention(type(module), "forward"):
                report.untouched[path] = "it attends without a processor"
        if name and len(report.untouched) == left_before and not any(map(_has_processor, root.modules())):
            report.untouched[name] = "it has no attention layer of diffusers"
    return chosen


def enable(model: Any) -> Report:
    """Makes the attention layers in ``model`` attend through Braid, and reports what became of each.

    ``model`` is a diffusers model or pipeline. No weight and no other model is touched. Enabling again
    changes only the layers that have been given other processors since.

    Raises:
        NotImplementedError: If ``model`` has no layer that Braid can run, or one that it would fuse uses
            diffusers' own context parallelism. The model is then left as it was.
    """
    report = Report()
    chosen = _choose_processors(model, report)
    if not report.fused and not report.plain:
        reasons = f" ({'; '.join(sorted(set(report.untouched.values())))})" if report.untouched else ""
        raise NotImplementedError(
            f"model: {type(model).__name__} has no attention layer that Braid can run{reasons}"
        )

    foreign = {
        type(processor).__name__
        for layer, processor in chosen.items()
        if not isinstance(processor, (FusedProcessor, PlainProcessor))
        and getattr(layer, IMAGE.q_norm, None) is not None  # Unlike a VAE's, this layer is a transformer's.
    }
    if foreign:
        warnings.warn(
            f"Braid leaves the layers that use {', '.join(sorted(foreign))} as they are", stacklevel=2
        )
    for layer, processor in chosen.items():
        layer.processor = processor  # Nunchaku's set_processor takes only the names of its own.
    return report


def disable(model: Any) -> None:
    """Gives each layer of ``model`` the very processor that `enable` took from it."""
    for layer in attention_layers(model):
        if isinstance(layer.processor, (FusedProcessor, PlainProcessor)):
            layer.processor = layer.processor.replaced
