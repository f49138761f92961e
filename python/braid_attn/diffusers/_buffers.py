"""Compares a model's buffers between ranks, in the first call and after a write between calls.

A buffer that a call itself writes, such as an observer's range, comes from one rank's rows and may differ.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakTensorKeyDictionary

from .._torch_compat import BUFFERS_KEY, COMPILED_CHILD, is_persistent, versions_of
from ..distributed._communicator import Mesh
from ..distributed._header import agree
from ._paths import ModuleTree

_WRITTEN_BY_MODEL = -1  # In place of a version.


def _versioned(states: Iterable[dict[str, Any]]) -> list[tuple[Tensor, int]]:
    buffers = [x for state in states if (own := state[BUFFERS_KEY]) for x in own.values() if x is not None]
    return list(zip(buffers, versions_of(buffers), strict=True))


def _comparable(model: Module, device: torch.device) -> dict[str, Tensor]:
    """Outside diffusers, a buffer that is not in the ``state_dict`` may be an uninitialised workspace."""
    return {
        f"{path.replace(f'.{COMPILED_CHILD}', '')}.{name}": x
        for path, module in model.named_modules(prefix="model")
        for name, x in vars(module)[BUFFERS_KEY].items()
        if type(x) is Tensor and x.device == device and x.layout == torch.strided
        if is_persistent(module, name) or type(module).__module__.startswith("diffusers.")
    }


class BufferCheck:
    def __init__(self) -> None:
        self._versions: Any = WeakTensorKeyDictionary()  # As each buffer was last compared.
        self._states: list[dict[str, Any]] = []  # Of the modules, during a call.

    def forget(self) -> None:
        for x in [x for x, version in self._versions.items() if version != _WRITTEN_BY_MODEL]:
            del self._versions[x]

    def changes(self, states: Iterable[dict[str, Any]]) -> list[tuple[Tensor, int]]:
        """The buffers that are new or have been written, with their versions."""
        return [(x, n) for x, n in _versioned(states) if self._versions.get(x) not in (n, _WRITTEN_BY_MODEL)]

    def begin(self, mesh: Mesh, tree: ModuleTree, device: torch.device, *, is_any_changed: bool) -> None:
        if is_any_changed:
            changes, buffers = self.changes(tree.states), _comparable(tree.modules[0], device)
            ids = {id(x) for x, _ in changes}
            part = [list(buffers), [name for name, x in buffers.items() if id(x) in ids]]
            present_on, changed_on = zip(*agree(mesh, "a list of buffers", {}, part=part).parts, strict=True)
            values = {
                name: buffers[name] for name in sorted(set().union(*changed_on).intersection(*present_on))
            }
            metadata = {f"{name}: [dtype, shape]": [str(x.dtype), [*x.shape]] for name, x in values.items()}
            agree(mesh, "a check of buffers", metadata, values)
            self._versions.update(changes)
        self._states = tree.states

    def end(self) -> None:
        states, self._states = self._states, []
        self._versions.update((x, _WRITTEN_BY_MODEL) for x, _ in self.changes(states))
