"""Puts a model's attention layers on Braid, and takes them off again."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch.nn import Module

from .._pipeline import named_models
from ._blocks._call import PROCESSORS_ATTRIBUTE
from ._blocks._choice import fuse_blocks
from ._denoiser import Denoiser
from ._detection import AttentionFinder
from ._fused_registry import fused_processor_for
from ._layer import adopt, release
from ._model_call import ModelCall
from ._paths import has_own_processor
from ._precision import choose_precisions, chosen_precision, set_precision
from ._processor import IMAGE, FusedProcessor, require_one_device
from ._replay._cache import forget_recordings
from ._report import Report
from ._sparse_choice import DENSE_STEPS, Shares, SparseChoice
from ._sparsity import set_exact, sparsity_note
from ._substitution import has_processor, is_braids, reason_to_keep, substitute
from ._support import slow_case_note


def _modules_of(model: Any) -> Iterator[Any]:
    return (module for root in named_models(model) for module in root.modules())


def layers_with_processors(model: Any) -> list[Any]:
    finder = AttentionFinder()
    return [module for module in _modules_of(model) if has_processor(module, finder)]


def _report_processor(layer: Any, path: str, finder: AttentionFinder, report: Report) -> None:
    present = layer.processor
    name = type(present.replaced if is_braids(present) else present).__name__
    if isinstance(present, FusedProcessor) or fused_processor_for(present) is not None:
        require_one_device(present)
        report.fused[path] = f"in place of {name}"
    elif not is_braids(present) and (reason := reason_to_keep(layer, present, finder)):
        report.untouched[path] = reason
    else:
        report.plain[path] = f"{name} has no fused form"


def _find_layers(model: Any, finder: AttentionFinder, report: Report) -> dict[str, Any]:
    """All the attention layers, by their paths. This fills the report, and changes nothing else."""
    layers: dict[str, Any] = {}
    seen: set[Module] = set()  # Models may share layers, and a processor may be a module.
    for root, name in named_models(model).items():
        for path, module in root.named_modules(prefix=name):
            if module in seen:
                continue
            if has_processor(module, finder):
                _report_processor(module, path, finder, report)
                if isinstance(module.processor, Module):
                    seen.add(module.processor)
            elif finder.in_forward(module):
                report.plain[path] = "it attends without a processor"
            else:
                continue
            layers[path] = module
            seen.add(module)
        if name and seen.isdisjoint(root.modules()):
            report.untouched[name] = "it has no layer that calls torch's attention"
    return layers


def _warn_of_foreign_processors(layers: list[Any]) -> None:
    # Unlike a VAE's layer, a transformer's has a norm for its queries.
    foreign = {
        type(layer.processor).__name__ for layer in layers if getattr(layer, IMAGE.q_norm, None) is not None
    }
    if foreign:
        warnings.warn(
            f"Braid leaves the layers that use {', '.join(sorted(foreign))} as they are", stacklevel=3
        )


def enable(
    model: Any,
    precision: str | Mapping[str, str] | None = None,
    sparse: Shares | None = None,
    dense_steps: float = DENSE_STEPS,
) -> Report:
    """Makes the attention layers in ``model`` attend through Braid, and reports what became of each.

    The row-wise work of the blocks around them is fused too, where Braid knows those blocks.

    ``model`` is a diffusers model or pipeline. No weight and no other model is touched. The layers stay on
    Braid when they are given other processors, until `disable`.

    Args:
        precision: ``"exact"`` or ``"8bit"`` for all layers. Or a dict of those by the paths in the report,
            where ``*`` matches anything; other layers are then exact. So is any with a head dim above 128.
            By default each layer keeps what it has, which at first is exact.
        sparse: The share of (query, key) pairs that are computed exactly, as in `attention`. A number leaves
            the first block and cross-attention exact. A dict gives each layer's share, as for ``precision``.
            1 is exact, and None keeps what a layer has. Text is always dense.
        dense_steps: The share of each run's steps that come first and have no sparsity, rounded up to whole
            steps. It is read from the pipeline's scheduler, so a bare model needs 0. If neither this nor
            ``sparse`` is given, it stays as it is.

    Raises:
        NotImplementedError: If ``model`` has no layer that Braid can run, or one that it would fuse uses
            diffusers' own context parallelism. After any error, the model is as it was.
    """
    report, finder = Report(), AttentionFinder()
    found = _find_layers(model, finder, report)
    layers = {path: layer for path, layer in found.items() if path not in report.untouched}
    if not layers:
        reasons = f" ({'; '.join(sorted(set(report.untouched.values())))})" if report.untouched else ""
        raise NotImplementedError(
            f"model: {type(model).__name__} has no attention layer that Braid can run{reasons}"
        )

    candidates = (Denoiser.of(root, name, layers) for root, name in named_models(model).items())
    denoisers = [each for each in candidates if each is not None]
    denoising = {each.prefix + path for each in denoisers for path in each.layers}
    precisions = {} if precision is None else choose_precisions(layers, precision, denoising)
    sparse_choice = SparseChoice.of(model, layers, denoisers, sparse, dense_steps)
    _warn_of_foreign_processors([layer for path, layer in found.items() if path not in layers])

    for layer in found.values():
        with_processor = has_processor(layer, finder)
        if with_processor:  # Nunchaku's set_processor takes only the names of its own.
            layer.processor = substitute(layer, layer.processor, finder)
        adopt(layer, with_processor=with_processor)
    for layer, choice in precisions.items():
        set_precision(layer, choice)
    sparse_choice.apply()
    fuse_blocks(model, report)
    for path, layer in layers.items():
        notes = report.fused if path in report.fused else report.plain
        notes[path] += sparsity_note(layer) + ("; in 8 bits" if chosen_precision(layer) == "8bit" else "")
        notes[path] += slow_case_note(layer)
    return report


def disable(model: Any) -> None:
    """Gives each layer and block of ``model`` its class back, and each layer its very processor."""
    for module in list(_modules_of(model)):
        release(module)
        forget_recordings(module)
        vars(module).pop(PROCESSORS_ATTRIBUTE, None)
        set_precision(module, "exact")
        set_exact(module)
        ModelCall.detach(module)
        if has_own_processor(module) and is_braids(module.processor):
            module.processor = module.processor.replaced
