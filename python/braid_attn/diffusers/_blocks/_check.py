"""Checks once, on a small block in fp32, that a class gives the same fused as it does stock."""

import functools
import inspect
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional

from ..._torch_compat import pytree
from .._patches import is_defined_in
from ._models import INLINED, INPUTS, MODELS, SAMPLES, SIZES, Sample, name_of
from ._module_view import Inlined, run_fused
from ._shortcuts import SHORTCUTS, are_shortcuts_valid

_TOLERANCE = 1e-4

# A model has branches that no small input reaches, and a deferred tensor would fail these tests in them.
_TYPE_TESTS = {"isinstance", "is_tensor", "type"}


_FUNCTIONS = attrgetter("layer_norm", "rms_norm", "gelu", "silu", "linear", "conv3d", "dropout")


@dataclass(frozen=True)
class Verdict:
    """The reason to run a class as stock, or else what may be inlined in it."""

    reason: str | None = None
    inlined: Inlined = field(default_factory=dict)


class _Mixer(Module):
    """Takes the place of attention, which is not under test, and whose backend may need a GPU."""

    def __init__(self, is_joint: bool) -> None:
        super().__init__()
        self.is_joint = is_joint

    def forward(
        self, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None, *_: Any, **__: Any
    ) -> Any:
        out = hidden_states.roll(1, 1).sin()
        if encoder_hidden_states is None:
            return out
        out = out + encoder_hidden_states.mean(1, keepdim=True)
        return (out, encoder_hidden_states.roll(1, 1).sin()) if self.is_joint else out


def _arguments_for(function: Callable[..., Any], known: Mapping[str, Any]) -> dict[str, Any]:
    _self, *parameters = inspect.signature(function).parameters.values()
    return {
        each.name: known.get(each.name)
        for each in parameters
        if each.kind is each.POSITIONAL_OR_KEYWORD and (each.name in known or each.default is each.empty)
    }


def _small_block(kind: type[Module], sample: Sample) -> Module:
    block = kind(**_arguments_for(kind.__init__, {**SIZES, **sample.config})).float().eval()
    for parent in list(block.modules()):
        for name, child in list(parent.named_children()):
            if hasattr(child, "processor"):
                setattr(parent, name, _Mixer(sample.is_joint))
    for parameter in block.parameters():  # Ones and zeros would hide a step that is missing.
        torch.nn.init.normal_(parameter, std=0.3)
    return block


def _random(spec: Any) -> Any:
    if isinstance(spec, list):
        return tuple(map(_random, spec))
    return torch.randn(spec, dtype=torch.float32, requires_grad=True) if isinstance(spec, tuple) else spec


def _with_gradients(outputs: Any, leaves: list[Tensor]) -> list[Tensor]:
    tensors = [x for x in pytree.tree_leaves(outputs) if x is not None]
    loss = torch.stack([x.square().sum() for x in tensors]).sum()
    return [*tensors, *torch.autograd.grad(loss, leaves, materialize_grads=True)]


def _agree(got: Tensor, want: Tensor) -> bool:
    return (got.shape, got.dtype) == (want.shape, want.dtype) and bool(
        (got - want).norm() <= _TOLERANCE * want.norm()
    )


def _check(kind: type[Module]) -> Verdict:
    inlined: dict[type, Callable[..., Any]] = {}
    for sample in SAMPLES[name_of(kind)]:
        block = _small_block(kind, sample)
        for part in {type(module) for module in block.modules()}:
            is_listed = part.__name__ in INLINED or (part in SHORTCUTS and are_shortcuts_valid())
            if is_listed and is_defined_in(part.forward, "torch", "diffusers"):
                inlined[part] = part.forward
        specs = _arguments_for(kind.forward, {**INPUTS, **sample.inputs})
        inputs = {name: _random(spec) for name, spec in specs.items()}
        leaves = [x for x in pytree.tree_leaves(inputs) if isinstance(x, Tensor) and x.requires_grad]
        leaves += block.parameters()
        want = _with_gradients(kind.forward(block, **inputs), leaves)
        got = _with_gradients(run_fused(kind.forward, block, inlined, **inputs), leaves)
        if len(got) != len(want) or not all(map(_agree, got, want)):
            return Verdict("on a small input, it gave another result when fused")
    return Verdict(inlined=inlined)


@functools.cache
def _verdict(kind: type[Module], forward: Callable[..., Any], *_functions: object) -> Verdict:
    if not is_defined_in(forward, "diffusers"):
        return Verdict("its forward has been replaced")
    if name_of(kind) in MODELS and _TYPE_TESTS & set(inspect.unwrap(forward).__code__.co_names):
        return Verdict("its forward tests the type of a value")
    # A new thread has none of the caller's modes, such as autocast, a default device or a checkpoint's hooks.
    with torch.random.fork_rng(devices=[]), ThreadPoolExecutor(1) as thread:
        torch.default_generator.manual_seed(0)
        try:
            return thread.submit(_check, kind).result()
        except Exception as error:
            return Verdict(f"on a small input, it raised {error!r}")


def verdict_on(kind: Any) -> Verdict:
    """The check runs again if the class's ``forward``, or a function that it may defer, has been replaced."""
    return _verdict(kind, kind.forward, *_FUNCTIONS(functional))
