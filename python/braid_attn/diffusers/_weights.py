"""Compares a model's weights, adapters and processors' settings between ranks.

Reading all the weights on a GPU may take longer than a step, and torch records no write through ``.data``.
So a call reads in full the weights that torch has seen change and one more in turn, and a sample of all the
others. A sample has an element of every row and every column, so it shows a write to a whole weight, to a row
or a column, and to a share p of n rows' elements at random but for a chance of at most (1 - p)^n.
"""

from __future__ import annotations

import copy
import math
from itertools import chain
from numbers import Real
from operator import attrgetter
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy

from .._digest import bits_of, digest, digest_of_bits
from .._torch_compat import COMPILED_CHILD, FSDP_MARKS, MODULES_KEY, parameters_of, unowned_alias, versions_of
from ..distributed import _comparison
from ..distributed._communicator import Mesh
from ..distributed._header import Metadata, agree, comparison_on, values_differ
from ._dispatcher import diffusers_hooks_in
from ._paths import ModuleTree

# Where peft keeps what a layer's result depends on, other than weights.
_FUSED_ADAPTERS = "merged_adapters"
_ADAPTER_SETTINGS = "scaling", "_active_adapter", "_disable_adapters", _FUSED_ADAPTERS

_GOLDEN_SECTION = 0.618
_OFFLOADED_COARSENESS = 64  # The host reads those weights, and each element is a cache miss.


class _Revision(NamedTuple):
    """A fingerprint that changes with every write to the weights that torch records. It holds no tensor."""

    device: torch.device
    adapters: list[list[Any]]
    processors: list[dict[str, str]]
    addresses: list[int]
    sizes: list[int]
    versions: list[int]

    def changes_since(self, earlier: _Revision | None) -> set[int]:
        """The addresses of weights. peft fuses an adapter through ``.data``, which only its settings show."""
        if earlier is None or (self.device, self.adapters) != (earlier.device, earlier.adapters):
            return set(self.addresses)
        now, before = (set(enumerate(zip(x.addresses, x.versions, strict=True))) for x in (self, earlier))
        return {address for _, (address, _) in now - before}


def _stored_in(x: Any) -> list[Tensor]:
    """The plain tensors that hold a weight, which may be quantised. A shard has none to compare."""
    if x is None or is_lazy(x) or _is_shard(x):
        return []
    if hasattr(x, "__tensor_flatten__"):
        return [each for name in x.__tensor_flatten__()[0] for each in _stored_in(getattr(x, name))]
    is_plain = type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
    return [x if type(x) in (Parameter, Tensor) else x.as_subclass(Tensor)] if is_plain else []


def _is_shard(x: Tensor) -> bool:
    return type(x).__module__.startswith("torch.distributed.") or not vars(x).keys().isdisjoint(FSDP_MARKS)


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, (list, tuple)) else isinstance(value, (Real, str))


def _processor_settings(state: dict[str, Any]) -> dict[str, str]:
    """Of the layer with these ``vars``. A processor from outside diffusers may hold logs too."""
    processor = state.get("processor", state[MODULES_KEY].get("processor"))
    is_stock = type(processor).__module__.startswith("diffusers.")
    return {
        name: repr(value)
        for name, value in getattr(processor, "__dict__", {}).items()
        if (name == "scale" or (is_stock and name[0] != "_" and name != "training")) and _is_plain(value)
    }


class Weights:
    """A model's weights and adapters in one call."""

    def __init__(self, tree: ModuleTree, device: torch.device) -> None:
        self._tree, self.device = tree, device
        tensors: list[Tensor] = [x for x in tree.parameters if type(x) is Parameter]
        if not {Parameter, NoneType}.issuperset(map(type, tree.parameters)):
            tensors = list(chain.from_iterable(map(_stored_in, tree.parameters)))
        self.revision = _Revision(
            device,
            [list(map(state.get, _ADAPTER_SETTINGS)) for state in tree.states if _FUSED_ADAPTERS in state],
            [
                _processor_settings(state)
                for state in tree.states
                if "processor" in state or "processor" in state[MODULES_KEY]
            ],
            list(map(Tensor.data_ptr, tensors)),
            list(map(attrgetter("nbytes"), tensors)),
            versions_of(tensors),
        )

    def described(self) -> tuple[Metadata, dict[str, Tensor]]:
        """The metadata that ranks compare, and the weights by name."""
        metadata: Metadata = {}
        tensors = {}
        for compiled_path, module in self._tree.modules[0].named_modules(prefix="model"):
            path, state = compiled_path.replace(f".{COMPILED_CHILD}", ""), vars(module)
            if _FUSED_ADAPTERS in state:
                settings = repr(list(map(state.get, _ADAPTER_SETTINGS)))
                metadata[f"{path}: the adapters' [scales, active, disabled, fused]"] = settings
            for name, setting in _processor_settings(state).items():
                metadata[f"{path}.processor.{name}: the value"] = setting
            for name, weight in parameters_of(module).items():
                for part, x in enumerate(_stored_in(weight)):
                    tensors[f"{path}.{name}" + (f", part {part}" if part else "")] = x
        for name, x in tensors.items():  # A sample depends on the layout.
            metadata[f"{name}: the layout"] = "contiguous" if x.is_contiguous() else [*x.stride()]
        return metadata, tensors

    def offloaded(self, tensors: dict[str, Tensor]) -> list[str]:
        """Those on the CPU. When diffusers offloads to disk, it leaves uninitialised memory there."""
        groups = [getattr(hook, "group", None) for hook in diffusers_hooks_in(self._tree.states)]
        if self.device.type == "cpu" or any(getattr(each, "offload_to_disk_path", None) for each in groups):
            return []
        return [name for name, x in tensors.items() if x.is_cpu]


def _sample_of(x: Tensor, coarseness: int = 1) -> Tensor:
    """Every n-th element. At a ``coarseness`` of 1, those lie in every row and every column.

    That holds if n is coprime to the columns and at most min(rows, columns). With n at the golden section of
    that bound, the elements are also spread evenly, and not along a diagonal.
    """
    if not x.is_contiguous():
        x = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True))
    if x.dim() == 0 or x.numel() == 0 or not x.is_contiguous():
        return x
    columns = x.numel() // len(x)
    step = math.ceil(_GOLDEN_SECTION * min(len(x), columns)) * coarseness
    while math.gcd(step, columns) > 1:
        step -= 1
    return x.view(-1)[::step]


class WeightCheck:
    """Compares one model's weights between ranks.

    Making a view of every weight would take the host milliseconds, so they are kept between calls. They own
    no memory, which offloading must be able to free, and are valid only while the revision is the same.
    """

    def __init__(self) -> None:
        self._revision: _Revision | None = None
        self._names: tuple[str, ...] = ()  # Of the weights that are on the device on every rank.
        self._places: list[object] = []
        self._whole: list[Tensor] = []
        self._samples: list[Tensor] = []
        self._offloaded: dict[str, Tensor] = {}
        self._calls = 0

    def forget(self) -> None:
        self._revision = None

    def is_outdated(self, weights: Weights) -> bool:
        return weights.revision != self._revision

    def compare(self, mesh: Mesh, weights: Weights, *, is_any_outdated: bool) -> None:
        changed = self._update(mesh, weights) if is_any_outdated else []
        is_host, is_capturing = _comparison.is_host(weights.device), _comparison.is_capturing()
        # A graph would read the changed weights in every replay, so they are left to the next eager call.
        in_full = range(len(self._names)) if is_host else [] if is_capturing else changed
        if values := {self._names[index]: self._whole[index] for index in in_full} | self._offloaded:
            agree(mesh, "a check of weights", {}, values)
        if self._names and not is_host:
            digests, turn = digest_of_bits(self._samples), self._calls % len(self._names)
            digests[turn : turn + 1] = digest([self._whole[turn]])
            comparison_on(mesh, weights.device).compare(mesh, self._names, digests, values_differ)
        self._calls += 1
        if is_any_outdated and not is_capturing:
            self._revision = weights.revision._replace(adapters=copy.deepcopy(weights.revision.adapters))

    def _update(self, mesh: Mesh, weights: Weights) -> list[int]:
        """Returns the weights that changed on any rank, since torch sees no write in a broadcast."""
        changes = weights.revision.changes_since(self._revision)
        self.forget()
        metadata, tensors = weights.described()
        changed = [name for name, x in tensors.items() if x.data_ptr() in changes]
        present = [name for name, x in tensors.items() if x.device == weights.device and x.data_ptr()]
        part = [changed, sorted(tensors.keys() - present), weights.offloaded(tensors)]
        changed_on, absent_on, offloaded_on = zip(
            *agree(mesh, "a list of weights", metadata, part=part).parts, strict=True
        )
        self._names = tuple(sorted(set(tensors).difference(*absent_on)))
        on_device = [tensors[name] for name in self._names]
        places: list[object] = [(x.device, x.data_ptr(), x.dtype, x.shape, x.stride()) for x in on_device]
        if places != self._places:
            self._whole = list(map(unowned_alias, on_device))
            self._samples, self._places = [bits_of(_sample_of(x)) for x in self._whole], places
        self._offloaded = {
            name: _sample_of(unowned_alias(tensors[name]), _OFFLOADED_COARSENESS)
            for name in sorted(set(tensors).intersection(*offloaded_on))
        }
        changed_anywhere = set().union(*changed_on)
        return [index for index, name in enumerate(self._names) if name in changed_anywhere]
