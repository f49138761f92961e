"""The hooks that carry out a plan.

They are torch's own, which run outside those of diffusers and accelerate. diffusers' hooks for this are not
used: they refuse a sequence shorter than the mesh, skip a tensor of unexpected rank, and drop the gradients
that other ranks hold of a gathered output.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..distributed._eager import never_compiled
from ..distributed._header import require_same
from ..distributed._team import Mesh
from ._dispatcher import Diversion, can_dispatch, has_cache_that_reads_rows
from ._division import Division, JointRows
from ._plan import Gather, Split
from ._processor import FusedProcessor

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_SAMPLES = 16
_SAMPLE_TOLERANCE = 0.1  # Two ranks' text encoders may round differently.


@dataclass(frozen=True)
class InputHook:
    division: Division
    splits: list[tuple[str, int | None, Split]]  # An argument's name, its place if it has one, and its rule.

    def __call__(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        placed, named = list(args), dict(kwargs)
        for name, place, split in self.splits:
            if name in named:
                named[name] = self.division.apply(split, named[name], name)
            elif place is not None and place < len(placed):
                placed[place] = self.division.apply(split, placed[place], name)
        return tuple(placed), named


@dataclass(frozen=True)
class OutputHook:
    division: Division
    rules: Split | Gather | tuple[Split | Gather | None, ...]
    name: str

    def __call__(self, module: torch.nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if not isinstance(self.rules, tuple):
            return self.division.apply(self.rules, output, self.name)
        if not isinstance(output, (tuple, list)) or len(output) != len(self.rules):
            raise ValueError(f"{self.name}: the plan expects a tuple of {len(self.rules)} results")
        return tuple(self.division.apply(*pair, self.name) for pair in zip(self.rules, output, strict=True))


def require_parallel_processor(layer: Any, path: str) -> None:
    processor = layer.processor
    if not (isinstance(processor, FusedProcessor) or can_dispatch(processor)):
        raise _attends_alone(processor, path)


def _attends_alone(processor: Any, path: str) -> Exception:
    return NotImplementedError(
        f"model: {type(processor).__name__} of {path} would attend to one rank's keys alone; expected the "
        "model's default processor, or one that passes its _attention_backend and _parallel_config to "
        "dispatch_attention_fn"
    )


@dataclass
class AttentionHooks:
    """Whichever processor a layer has by now attends over all ranks, or the call raises."""

    rows: JointRows
    path: str
    diversion: Diversion | None = None

    def before(self, layer: Any, args: tuple[Any, ...]) -> None:
        if not isinstance(layer.processor, FusedProcessor):
            require_parallel_processor(layer, self.path)
            self.diversion = Diversion.begin(self.rows, layer.processor)

    def after(self, layer: Any, args: tuple[Any, ...], output: Any) -> None:
        """If the layer raised, ``output`` is None."""
        if self.diversion is not None:
            diversion, self.diversion = self.diversion, None
            diversion.end()
            if output is not None and not diversion.was_taken:
                raise _attends_alone(layer.processor, self.path)


def _tensors_in(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, (list, tuple, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_in(f"{name}[{key!r}]", item)


def _sample(x: Tensor) -> list[float]:
    some = x.detach().flatten()[:: max(x.numel() // _SAMPLES, 1) | 1][:_SAMPLES].cpu()
    return (some.real if some.is_complex() else some).double().nan_to_num(0, 0, 0).tolist()


@dataclass
class AgreementHook:
    """Checks once for each call of the model what its layers then take on trust."""

    mesh: Mesh
    parameters: list[str]
    has_compared_values: bool = False  # That waits for the GPU, so only the first call does it.

    @never_compiled
    def __call__(self, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if has_cache_that_reads_rows(model):
            raise NotImplementedError(
                "model: has a FirstBlockCache, which would skip blocks on some ranks only; "
                "call disable_cache()"
            )
        arguments = {**dict(zip(self.parameters, args, strict=False)), **kwargs}
        tensors = dict(pair for item in arguments.items() for pair in _tensors_in(*item))
        facts: dict[str, Any] = {"model: the grad mode": torch.is_grad_enabled()}
        for name, x in tensors.items():
            facts |= {f"{name}: the shape": list(x.shape), f"{name}: the dtype": str(x.dtype)}
        samples = {} if self.has_compared_values else {name: _sample(x) for name, x in tensors.items()}

        notes = self.mesh.confer([facts, samples])
        require_same([facts for facts, _ in notes])
        for shard, (_, others) in enumerate(notes):
            for name, first in notes[0][1].items():
                if math.dist(first, others[name]) > _SAMPLE_TOLERANCE * math.hypot(*first):
                    raise ValueError(
                        f"{name}: has other values on shard {shard} than on shard 0; every rank must "
                        "pass the same whole inputs, so seed their generators alike"
                    )
        self.has_compared_values = True
