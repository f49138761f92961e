"""What happens as a parallelized model is called, before any rows are split."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils import _pytree as pytree

from ..distributed._eager import never_compiled
from ..distributed._header import require_same
from ..distributed._rows import divide, gather, gather_backward
from ..distributed._team import Mesh
from ._dispatcher import refuse_hooks_that_need_all_rows
from ._hooks import Arguments

_SAMPLES = 16
_SAMPLE_TOLERANCE = 0.1  # Two ranks' text encoders may round differently.


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (list, tuple, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{name}[{key!r}]", item)
    else:
        yield name, value


def _facts_of(leaves: dict[str, Any]) -> dict[str, Any]:
    facts: dict[str, Any] = {"model: the grad mode": torch.is_grad_enabled()}
    for name, value in leaves.items():
        if isinstance(value, Tensor):
            facts[f"{name}: the shape"] = list(value.shape)
            facts[f"{name}: the dtype"] = str(value.dtype)
            facts[f"{name}: the need for a gradient"] = value.requires_grad
        elif isinstance(value, (int, float, str)):
            facts[f"{name}: the value"] = str(value)
    return facts


class _Samples:
    """A few values of each tensor, on their way to the host."""

    def __init__(self, leaves: dict[str, Any]) -> None:
        self._values, self._events = {}, []
        tensors = {name: x for name, x in leaves.items() if isinstance(x, Tensor)}
        for name, x in tensors.items():
            some = x.detach().flatten()[:: x.numel() // _SAMPLES | 1][:_SAMPLES]
            self._values[name] = some.to("cpu", non_blocking=True, copy=True)
        for device in {x.device for x in tensors.values() if x.is_cuda}:
            self._events.append(torch.cuda.current_stream(device).record_event())

    @property
    def are_here(self) -> bool:
        return not self._events

    def read(self) -> dict[str, list[float]]:
        for event in self._events:
            event.synchronize()
        return {name: x.real.double().nan_to_num(0, 0, 0).tolist() for name, x in self._values.items()}


def _require_alike(samples: list[dict[str, list[float]]], when: str) -> None:
    for shard, others in enumerate(samples):
        for name, first in samples[0].items():
            if math.dist(first, others.get(name, first)) > _SAMPLE_TOLERANCE * math.hypot(*first):
                raise ValueError(
                    f"{name}: has other values on shard {shard} than on shard 0 in {when}; every rank must "
                    "pass the same whole inputs, so seed their generators alike"
                )


class _Averaged(torch.autograd.Function):
    """Nothing else would average the gradients of inputs, as ``DistributedDataParallel`` does for weights."""

    @staticmethod
    def forward(ctx: Any, mesh: Mesh, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.mesh = mesh
        return tuple(x.clone() for x in tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        mesh, means = ctx.mesh, []
        for gradient in gradients:
            lengths = divide(gradient.numel(), mesh.size)
            own = gather_backward(mesh, gradient.flatten() / mesh.size, 0, lengths)
            means.append(gather(mesh, own, 0, lengths).view(gradient.shape))
        return None, *means


class Entrance:
    """Checks once for each call of the model what its layers then take on trust."""

    def __init__(self, model: torch.nn.Module, parameters: list[str], mesh: Mesh) -> None:
        self._modules, self._parameters, self._mesh = list(model.modules()), parameters, mesh
        self._has_agreed = False
        self._unread: _Samples | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_unread": None}

    @never_compiled
    def __call__(self, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if getattr(torch.compiler, "is_exporting", bool)():
            raise NotImplementedError(
                "model: is parallelized, and talks to other ranks from the host, which cannot be exported"
            )
        refuse_hooks_that_need_all_rows(self._modules)
        arguments = {**dict(zip(self._parameters, args, strict=False)), **kwargs}
        self._require_agreement(dict(leaf for item in arguments.items() for leaf in _leaves(*item)))
        return self._averaged(args, kwargs) if torch.is_grad_enabled() else (args, kwargs)

    def _require_agreement(self, leaves: dict[str, Any]) -> None:
        """After the first call, values on a GPU are compared one call late, so that it is never left idle."""
        samples, when = None, "this call"
        if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            samples = _Samples(leaves)
            if self._has_agreed and not samples.are_here:
                samples, self._unread, when = self._unread, samples, "the call before this one"
        notes = self._mesh.confer([_facts_of(leaves), {} if samples is None else samples.read()])
        try:
            require_same([facts for facts, _ in notes])
            _require_alike([values for _, values in notes], when)
        except (ValueError, TypeError):
            self._has_agreed, self._unread = False, None
            raise
        self._has_agreed = True

    def _averaged(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        leaves, tree = pytree.tree_flatten((args, kwargs))
        places = [place for place, x in enumerate(leaves) if isinstance(x, Tensor) and x.requires_grad]
        if not places:
            return args, kwargs
        apply: Callable[..., tuple[Tensor, ...]] = _Averaged.apply
        for place, x in zip(places, apply(self._mesh, *(leaves[place] for place in places)), strict=True):
            leaves[place] = x
        averaged: Arguments = pytree.tree_unflatten(leaves, tree)
        return averaged
