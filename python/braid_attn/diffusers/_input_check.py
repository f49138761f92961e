"""Checks that all ranks call a parallelized model with the same inputs, weights and buffers."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import Module

from ..distributed import _comparison
from ..distributed._communicator import Mesh
from ..distributed._header import agree, agree_on_backward, comparison_on, shared_errors
from ..distributed._rows import divide, gather, gather_backward
from ._buffers import BufferCheck
from ._hooks import Arguments
from ._inputs import Inputs
from ._paths import ModuleTree
from ._sharding import Sharding, nan_on_mismatch
from ._weights import WeightCheck, Weights


class _Averaged(torch.autograd.Function):
    """Nothing else would average the gradients of inputs, as ``DistributedDataParallel`` does for weights."""

    @staticmethod
    def forward(ctx: Any, mesh: Mesh, number: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.mesh, ctx.number = mesh, number
        return tuple(x.clone() for x in tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        mesh, means = ctx.mesh, []
        mismatch = agree_on_backward(mesh, ctx.number)
        for gradient in gradients:
            lengths = divide(gradient.numel(), mesh.size)
            own = gather_backward(mesh, gradient.flatten() / mesh.size, 0, lengths)
            means.append(nan_on_mismatch(gather(mesh, own, 0, lengths), mismatch).view(gradient.shape))
        return None, None, *means


def _autocast_dtype(device: torch.device) -> str | None:
    return str(torch.get_autocast_dtype(device.type)) if torch.is_autocast_enabled(device.type) else None


class InputCheck:
    """Runs once for each call of the model, so that its layers need not compare values."""

    def __init__(self, kind: type[Module], sharding: Sharding) -> None:
        _, *parameters = inspect.signature(kind.forward).parameters.values()
        self._positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        self._sharding = sharding
        self._weights = WeightCheck()
        self._buffers = BufferCheck()
        self._reports = 0

    def __call__(self, tree: ModuleTree, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Returns the arguments that the model is to get."""
        mesh = self._sharding.mesh
        if mesh.size == 1:
            return args, kwargs
        self.end()  # No hook runs after an interrupt.
        with shared_errors(mesh):
            positional = {
                **dict(zip(self._positional, args, strict=False)),
                "*args": args[len(self._positional) :],
            }
            inputs = Inputs({**self._defaults, **positional, **kwargs})
            devices = [x.device for x in inputs.values.values() if not _comparison.is_host(x.device)]
            weights = Weights(tree, devices[0] if devices else torch.device("cpu"))
            if devices:
                mesh.require_transport(weights.device)
                comparison = comparison_on(mesh, weights.device)
                if comparison.reports != self._reports:  # A mismatch was raised, so compare all again.
                    self._reports = comparison.reports
                    self._weights.forget()
                    self._buffers.forget()
        metadata = {
            "model: the class": type(tree.modules[0]).__name__,
            "model: the grad mode": torch.is_grad_enabled(),
            "model: the autocast dtype": _autocast_dtype(weights.device),
            **inputs.metadata,
        }
        changes = [self._weights.is_outdated(weights), bool(self._buffers.changes(tree))]
        agreement = agree(mesh, "a model's call", metadata, inputs.values, changes)
        of_weights, of_buffers = map(any, zip(*agreement.parts, strict=True))
        self._weights.compare(mesh, weights, is_any_outdated=of_weights)
        self._buffers.begin(mesh, tree, weights.device, is_any_changed=of_buffers)
        self._sharding.operands.begin({x.shape[1] for x in inputs.values.values() if x.dim() == 3})

        if not (inputs.differentiated and torch.is_grad_enabled()):
            return args, kwargs
        apply: Callable[..., tuple[Tensor, ...]] = _Averaged.apply
        return inputs.replaced((args, kwargs), apply(mesh, agreement.number, *inputs.differentiated))

    def end(self) -> None:
        self._buffers.end()
