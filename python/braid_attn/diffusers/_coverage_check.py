"""Checks, after each call of a parallelized model, that no layer attended to only one rank's keys.

It looks at which modules ran, which is the same on all ranks, so all ranks raise together.

If only diffusers' own code leads to the layers, each of them must communicate in each call. Other code, such
as a cache, may skip layers, but may also run modules that Braid has never seen. Only a global hook sees
those. It costs host time in every module, so it is installed only during the calls of such a model.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Container, Iterable
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from .._torch_compat import COMPILED_CHILD, global_forward_pre_hooks, modules_in
from ._forward import has_own_forward
from ._hook_set import HookSet
from ._hooks import AttentionHooks
from ._layer import stock_class_of
from ._patches import is_defined_in
from ._paths import ModuleTree
from ._sharding import Sharding

_KNOWN_ATTRIBUTE = "_braid_known"
_TRUSTED_PACKAGES = "diffusers", "torch"


class _Known:
    """Marks a layer that is part of a parallelized model. A copy of the layer is not."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _run_stock_code(modules: Iterable[Module]) -> bool:
    # The wrapper of torch.compile always has a forward of its own.
    unwrapped = [module for module in modules if COMPILED_CHILD not in modules_in(module)]
    return not any(map(has_own_forward, unwrapped)) and all(
        kind.__module__.partition(".")[0] in _TRUSTED_PACKAGES
        and is_defined_in(kind.forward, *_TRUSTED_PACKAGES)
        for kind in set(map(stock_class_of, unwrapped))
    )


class CoverageCheck:
    """Tracks which layers run in a call. It is rebuilt whenever the model's modules change."""

    def __init__(
        self,
        sharding: Sharding,
        layers: dict[Module, AttentionHooks],
        callers: set[Module],
        external_blocks: list[Module],
        *,
        runs_every_layer: bool,
    ) -> None:
        self._sharding = sharding
        self._kinds = tuple({stock_class_of(layer) for layer in layers})
        self._callers = weakref.WeakSet(callers)
        self._runs_every_layer = runs_every_layer
        self._may_skip = False
        self._thread = 0
        self._unknown: str | None = None  # The class of a layer from outside the model that ran on shards.
        self._unlisted: str | None = None  # The path of a layer that ran on shards but is not in the plan.

        optional = set(ModuleTree(external_blocks).modules)
        self._layers = list(layers.values())
        self._required = [hooks for layer, hooks in layers.items() if layer not in optional]

    def watch_others(
        self, model: Module, layers: Container[Module], external_blocks: list[Module], hooks: HookSet
    ) -> None:
        """Marks the layers that belong to the model, and hooks those that could stand in for listed ones."""
        for module in ModuleTree([model, *external_blocks]).modules:
            if isinstance(module, self._kinds):
                setattr(module, _KNOWN_ATTRIBUTE, _Known())

        positions = {
            (path, type(parent), name): child
            for path, parent in model.named_modules()
            for name, child in parent.named_children()
        }
        listed = {position[1:] for position, child in positions.items() if child in layers}
        for (path, kind, name), child in positions.items():
            if (kind, name) in listed and child not in layers:
                hooks.before(child, partial(self._notice_unlisted, f"{path}.{name}".lstrip(".")))

    def begin(self) -> None:
        for layer in self._layers:
            layer.rows.has_projected = layer.rows.has_exchanged = False
        self._sharding.is_sharded = False
        self._unknown = self._unlisted = None
        self._thread = threading.get_ident()
        self._may_skip = not (self._runs_every_layer and _run_stock_code(self._callers))
        if self._may_skip:
            # torch's function for this takes a new key each time, for which compiled blocks would recompile.
            global_forward_pre_hooks[-id(self._sharding)] = self._notice_unknown

    def end(self) -> None:
        global_forward_pre_hooks.pop(-id(self._sharding), None)

    def _notice_unknown(self, module: Module, args: tuple[Any, ...]) -> None:
        if (
            isinstance(module, self._kinds)
            and getattr(module, _KNOWN_ATTRIBUTE, None) is None
            and self._sharding.is_sharded
            and (torch.compiler.is_compiling() or threading.get_ident() == self._thread)
        ):
            self._unknown = type(module).__name__

    def _notice_unlisted(self, path: str, layer: Module, args: tuple[Any, ...]) -> None:
        if self._sharding.is_sharded:
            self._unlisted = path

    def verify(self) -> None:
        idle = [layer.path for layer in self._required if not layer.rows.has_exchanged]
        bypassed = [
            layer.path for layer in self._layers if layer.rows.has_projected and not layer.rows.has_exchanged
        ]
        if self._unknown is not None:
            raise _local_attention_error(f"a {self._unknown} that is not among its modules")
        if idle and self._unlisted is not None:
            raise _local_attention_error(f"{self._unlisted}, which its plan does not list,")
        if alone := bypassed or ([] if self._may_skip else idle):
            raise _local_attention_error(alone[0])
        if self._sharding.is_sharded and any(layer.rows.has_exchanged for layer in self._layers):
            raise NotImplementedError(
                "model: its output holds one rank's rows alone; expected a call, as module(...), of a module "
                "whose output its plan gathers"
            )


def _local_attention_error(layer: str) -> Exception:
    return NotImplementedError(
        f"model: {layer} attended to one rank's keys alone; expected the layers that its plan lists to run, "
        "each as layer(...) and through its processor"
    )
