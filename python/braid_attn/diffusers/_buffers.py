"""Compares a model's buffers between ranks, in the first call and after a write between calls.

A buffer that a call itself writes, such as an observer's range, comes from one rank's rows and may differ.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Module

from .._torch_compat import BUFFERS_KEY, COMPILED_CHILD, is_persistent, versions_of
from ..distributed._communicator import Mesh
from ..distributed._header import agree
from ._paths import ModuleTree

_WRITTEN_BY_MODEL = -1  # In place of a version.


def _is_plain(x: object) -> bool:
    return type(x) is Tensor and x.layout == torch.strided


def _key_of(x: Tensor) -> Hashable:
    """An id alone may be reused, and a weak reference to ``x`` would make ``swap_tensors`` raise."""
    return id(x), StorageWeakRef(x.untyped_storage())


def _versions_in(states: list[dict[str, Any]]) -> dict[Hashable, int]:
    buffers = [x for state in states if (own := state[BUFFERS_KEY]) for x in own.values() if _is_plain(x)]
    return dict(zip(map(_key_of, buffers), versions_of(buffers), strict=True))


def _comparable(model: Module, device: torch.device) -> dict[str, Tensor]:
    """Outside diffusers, a buffer that is not in the ``state_dict`` may be an uninitialised workspace."""
    return {
        f"{path.replace(f'.{COMPILED_CHILD}', '')}.{name}": x
        for path, module in model.named_modules(prefix="model")
        for name, x in vars(module)[BUFFERS_KEY].items()
        if _is_plain(x) and x.device == device
        if is_persistent(module, name) or type(module).__module__.startswith("diffusers.")
    }


class BufferCheck:
    def __init__(self) -> None:
        self._versions: dict[Hashable, int] = {}  # As the last call left them.
        self._states: list[dict[str, Any]] | None = None  # Of the modules, during a call.

    def forget(self) -> None:
        self._versions = {key: n for key, n in self._versions.items() if n == _WRITTEN_BY_MODEL}

    def changes(self, tree: ModuleTree) -> dict[Hashable, int]:
        """The versions of the buffers that are new, or have been written since the last call."""
        now = _versions_in(tree.states).items()
        return {key: n for key, n in now if self._versions.get(key) not in (n, _WRITTEN_BY_MODEL)}

    def begin(self, mesh: Mesh, tree: ModuleTree, device: torch.device, *, is_any_changed: bool) -> None:
        if is_any_changed:
            changes, buffers = self.changes(tree), _comparable(tree.modules[0], device)
            part = [list(buffers), [name for name, x in buffers.items() if _key_of(x) in changes]]
            present_on, changed_on = zip(*agree(mesh, "a list of buffers", {}, part=part).parts, strict=True)
            names = sorted(set().union(*changed_on).intersection(*present_on))
            values = {name: buffers[name] for name in names}
            metadata = {f"{name}: [dtype, shape]": [str(x.dtype), [*x.shape]] for name, x in values.items()}
            agree(mesh, "a check of buffers", metadata, values)
            self._versions |= changes
        self._states = tree.states

    def end(self) -> None:
        if self._states is not None:
            now, self._states = _versions_in(self._states).items(), None
            self._versions = {key: n if self._versions.get(key) == n else _WRITTEN_BY_MODEL for key, n in now}
