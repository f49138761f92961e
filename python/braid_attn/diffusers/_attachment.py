"""Keeps a plan's hooks on the modules that are at its paths now.

Adapters and wrappers replace modules at any time. So each call of the model compares its modules with those
of the last call, and moves the hooks if they differ.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.nn import Module

from .._torch_compat import is_exporting
from ..distributed._eager import never_compiled
from ..distributed._header import shared_errors
from ._coverage_check import CoverageCheck
from ._dispatcher import diffusers_hooks_in, refuse_hooks_that_need_all_rows, register_backend
from ._first_block_cache import SharedDecisions
from ._fused_registry import fused_processor_for
from ._hook_set import HookSet
from ._hooks import Arguments, AttentionHooks, InputHook, OutputHook, require_parallel_processor
from ._input_check import InputCheck
from ._operand_mode import OperandMode
from ._paths import (
    ModuleTree,
    Paths,
    children_of,
    held_outside_the_tree,
    is_empty_module,
    layer_in,
    receiver_of,
    signature_of,
)
from ._plan import Plan, Split, StockPlan
from ._processor import require_one_device
from ._sharding import ROWS_ATTRIBUTE, JointRows, Sharding
from ._unknown_code import has_unlisted_attention, runs_unknown_code

Splits = list[tuple[str, int | None, Split]]

_VALUE_PROJECTIONS = "to_v", "to_qkv", "to_qkv_mlp_proj", "fused_module"


def _splits_for(module: Module, rules: Mapping[str, Split], path: str) -> tuple[Module, Splits]:
    outer, inner = receiver_of(module, [name for name, split in rules.items() if not split.optional])
    positional, names = signature_of(inner)
    for name, split in rules.items():
        if name not in names and not split.optional and not is_empty_module(module):
            raise NotImplementedError(
                f"model: {path} takes no {name}, which its plan splits; expected one of {', '.join(names)}"
            )
    positions = {name: position for position, name in enumerate(positional)}
    return outer, [(name, positions.get(name), split) for name, split in rules.items() if name in names]


@dataclass
class Targets:
    """The modules to which a plan applies, with their rules and paths."""

    external_blocks: list[Module]  # Blocks that the model holds outside its tree.
    callers: set[Module] = field(default_factory=set)  # The attention layers and their ancestors.
    inputs: list[tuple[Module, Splits]] = field(default_factory=list)
    outputs: list[tuple[Module, Any, str]] = field(default_factory=list)
    attention: dict[Any, tuple[tuple[str, ...], str]] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Module, plan: Plan, sharding: Sharding | None = None) -> Targets:
        """Raises if the plan does not fit. ``sharding`` is the one that the model has already."""
        name = type(model).__name__
        paths = Paths(model, plan.attention, held_outside_the_tree(model))
        targets = cls([block for each in paths.external_blocks.values() for block in each])
        for pattern, sequences in plan.attention.items():
            for path, module in paths.at(pattern).items():
                layer = layer_in(module)
                if layer is None:
                    raise NotImplementedError(
                        f"model: {path} has no processor, but its plan names it as attention"
                    )
                rows = vars(layer).get(ROWS_ATTRIBUTE)
                if rows is not None and rows.sharding is not sharding:
                    raise ValueError(f"model: {name} shares {path} with a parallelized model")
                require_one_device(layer.processor)
                if fused_processor_for(layer.processor) is None:
                    require_parallel_processor(layer, path)
                targets.attention[layer] = (
                    sequences if isinstance(sequences, tuple) else tuple(sequences),
                    path,
                )
        targets.callers = paths.visited | targets.attention.keys()
        for pattern, rules in plan.inputs.items():
            for module, path in _once_each(paths.at(pattern)):
                receiver, splits = _splits_for(module, rules, path or name)
                if splits:
                    targets.inputs.append((receiver, splits))
        for pattern, results in plan.outputs.items():
            targets.outputs += [(module, results, path) for module, path in _once_each(paths.at(pattern))]
        return targets


def _once_each(found: dict[str, Module]) -> list[tuple[Module, str]]:
    """A block that is in a list twice must not split its arguments twice."""
    return list({module: path for path, module in found.items()}.items())


def _references_to(modules: list[Module]) -> list[weakref.ref[Module]]:
    """Weak references, so that unloading an adapter frees its memory."""
    return list(map(weakref.ref, modules))


class Attachment:
    """The hooks of one model. Those on the root module are permanent, and are copied with it."""

    def __init__(self, kind: type[Module], plan: Plan, sharding: Sharding) -> None:
        self._kind, self._plan, self._sharding = kind, plan, sharding
        self._check = InputCheck(kind, sharding)
        self._modules: list[weakref.ref[Module]] = []
        self._layers: weakref.WeakSet[Module] = weakref.WeakSet()
        self._hooks = HookSet()
        self._coverage: CoverageCheck | None = None
        self._decisions = SharedDecisions((), sharding.mesh)
        self._mode = OperandMode(sharding)
        self._may_omit_layers = False  # Whether the plan may not list all layers that attend over shards.

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy attaches itself to the modules of its own model, in that model's first call."""
        return Attachment, (self._kind, self._plan, self._sharding)

    def install(self, model: Module, targets: Targets) -> None:
        model.register_forward_pre_hook(self._before_call, with_kwargs=True)
        for module, splits in targets.inputs:
            if module is model:
                model.register_forward_pre_hook(InputHook(self._sharding, splits), with_kwargs=True)
        for module, rules, _ in targets.outputs:
            if module is model:
                model.register_forward_hook(OutputHook(self._sharding, rules, "the output of the model"))
        model.register_forward_hook(self._after_call, always_call=True)
        self._attach(model, targets)

    @never_compiled
    def _before_call(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if is_exporting():
            raise NotImplementedError(
                "model: is parallelized, and talks to other ranks from the host, which cannot be exported"
            )
        with shared_errors(self._sharding.mesh):
            tree, outside = ModuleTree([model]), held_outside_the_tree(model)
            hooks = diffusers_hooks_in(tree.states + list(map(vars, outside)))
            refuse_hooks_that_need_all_rows(hooks)
            if _references_to(tree.modules + outside) != self._modules:
                self._attach(model, Targets.of(model, self._plan, self._sharding))
            self._decisions = SharedDecisions(hooks, self._sharding.mesh)
        arguments = self._check(tree, args, kwargs)
        assert self._coverage is not None
        self._coverage.begin()
        self._sharding.is_running = True
        self._sharding.operands.clear()
        if self._sharding.mesh.size > 1 and (self._may_omit_layers or runs_unknown_code(tree)):
            self._mode.begin()
        return arguments

    @never_compiled
    def _after_call(self, model: Module, args: tuple[Any, ...], output: Any) -> None:
        """If the model raised, ``output`` is None."""
        self._sharding.is_running = False
        self._mode.end()
        self._decisions.end()
        if self._coverage is not None:
            self._coverage.end()
            if output is not None:
                self._coverage.verify()
                self._sharding.operands.verify()

    def _attach(self, model: Module, targets: Targets) -> None:
        register_backend()
        for layer in targets.attention:
            if layer not in self._layers:  # One that was here before keeps what `disable` gave it.
                layer.processor = fused_processor_for(layer.processor) or layer.processor
        for layer in self._layers:
            delattr(layer, ROWS_ATTRIBUTE)
        self._layers = weakref.WeakSet(targets.attention)
        self._hooks.remove()

        for module, splits in targets.inputs:
            if module is not model:
                self._hooks.before(module, InputHook(self._sharding, splits), with_kwargs=True)
        for module, rules, path in reversed(targets.outputs):
            if module is not model:
                self._hooks.after(module, OutputHook(self._sharding, rules, f"the output of {path}"))
        layers = {layer: self._shard_layer(layer, *rule) for layer, rule in targets.attention.items()}
        self._sharding.layers = {hooks.path: hooks.rows for hooks in layers.values()}
        self._coverage = CoverageCheck(
            self._sharding,
            layers,
            targets.callers,
            targets.external_blocks,
            runs_every_layer=isinstance(self._plan, StockPlan),
        )
        self._coverage.watch_others(model, layers, targets.external_blocks, self._hooks)
        blocks = [each for each in targets.callers if not layers.keys().isdisjoint(each.children())]
        self._may_omit_layers = not isinstance(self._plan, StockPlan) or has_unlisted_attention(
            blocks, layers
        )
        self._modules = _references_to(ModuleTree([model]).modules + held_outside_the_tree(model))

    def _shard_layer(self, layer: Module, sequences: tuple[str, ...], path: str) -> AttentionHooks:
        hooks = AttentionHooks(JointRows(self._sharding, sequences), path)
        setattr(layer, ROWS_ATTRIBUTE, hooks.rows)
        self._hooks.before(layer, hooks.before)
        self._hooks.after(layer, hooks.after, always_call=True)
        children = children_of(layer)
        for projection in [
            children[name] for name in _VALUE_PROJECTIONS if name in children
        ] or children.values():
            self._hooks.before(projection, hooks.before_values)
        return hooks
