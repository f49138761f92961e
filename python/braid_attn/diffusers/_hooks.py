"""The hooks that carry out a plan.

They are torch's own, which run outside those of diffusers and accelerate. diffusers' hooks for this are not
used: they refuse a sequence shorter than the mesh, skip a tensor of unexpected rank, and drop the gradients
that other ranks hold of a gathered output.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ._dispatcher import BackendOverride, can_dispatch, refuse_interception
from ._fused_registry import fused_processor_for
from ._patches import interceptor_of_sdpa
from ._plan import Gather, Split
from ._precision import precision_of
from ._processor import FusedProcessor, require_one_device
from ._sharding import JointRows, Sharding
from ._sparsity import sparsity_now

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class InputHook:
    sharding: Sharding
    splits: list[tuple[str, int | None, Split]]  # Each argument's name, position and rule.

    def __call__(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        positional, named = list(args), dict(kwargs)
        for name, position, split in self.splits:
            if name in named:
                named[name] = self.sharding.apply(split, named[name], name)
            elif position is not None and position < len(positional):
                positional[position] = self.sharding.apply(split, positional[position], name)
        return tuple(positional), named


@dataclass(frozen=True)
class OutputHook:
    sharding: Sharding
    rules: Split | Gather | tuple[Split | Gather | None, ...]
    name: str

    def __call__(self, module: torch.nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if not isinstance(self.rules, tuple):
            return self.sharding.apply(self.rules, output, self.name)
        if not isinstance(output, (tuple, list)) or len(output) != len(self.rules):
            raise ValueError(f"{self.name}: the plan expects a tuple of {len(self.rules)} results")
        return tuple(self.sharding.apply(*pair, self.name) for pair in zip(self.rules, output, strict=True))


def require_parallel_processor(layer: Any, path: str) -> None:
    processor = layer.processor
    if not (isinstance(processor, FusedProcessor) or can_dispatch(processor)):
        raise _unsupported_processor_error(processor, path)


def _unsupported_processor_error(processor: Any, path: str) -> Exception:
    return NotImplementedError(
        f"model: {type(processor).__name__} of {path} would attend to one rank's keys alone; expected the "
        "model's default processor, or one that passes its _attention_backend and _parallel_config to "
        "dispatch_attention_fn"
    )


@dataclass
class AttentionHooks:
    """Makes a layer's current processor attend over all ranks, or raises if it cannot."""

    rows: JointRows
    path: str
    override: BackendOverride | None = None

    def before(self, layer: Any, args: tuple[Any, ...]) -> None:
        is_nunchakus = type(layer.processor).__name__.startswith("Nunchaku")
        if not isinstance(layer.processor, FusedProcessor) and (
            is_nunchakus or not can_dispatch(layer.processor)
        ):
            # Nunchaku's processors, which `disable` brings back, have no safe way to reach the other ranks.
            layer.processor = fused_processor_for(layer.processor) or layer.processor
        if not isinstance(layer.processor, FusedProcessor):
            require_parallel_processor(layer, self.path)
            require_one_device(layer.processor)
            if reason := interceptor_of_sdpa():
                refuse_interception(reason)
            self.override = BackendOverride.begin(
                self.rows, layer.processor, precision_of(layer), sparsity_now(layer)
            )

    def before_values(self, projection: torch.nn.Module, args: tuple[Any, ...]) -> None:
        """Values are projected only to be attended to, so this tells a bypassed layer from a skipped one."""
        self.rows.has_projected = True

    def after(self, layer: Any, args: tuple[Any, ...], output: Any) -> None:
        """If the layer raised, ``output`` is None. A cache in its ``forward`` may have skipped it."""
        # For its guidance, LTX-2 may pass the values on, which needs no other rank.
        may_not_attend = type(layer.processor).__name__.startswith("LTX2Perturbed")
        if may_not_attend:
            self.rows.has_projected = False
        if self.override is not None:
            override, self.override = self.override, None
            override.end()
            has_run = self.rows.has_projected or "forward" not in vars(layer)
            if output is not None and has_run and not (override.was_used or may_not_attend):
                raise _unsupported_processor_error(layer.processor, self.path)
