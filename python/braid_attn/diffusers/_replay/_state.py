"""Notes all that a module and its submodules hold, and whether any of it has changed since."""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import Tensor
from torch.nn import Module, ModuleList, Parameter

from ..._torch_compat import BUFFERS_KEY, HOOKS_KEYS, MODULES_KEY, PARAMETERS_KEY
from .._layer import stock_class_of
from .._patches import interceptor_of_class
from .._processor import FusedProcessor
from ._code import CodeSnapshot, require_known
from ._program import Fetch
from ._values import IMMUTABLE, UnrecordableError

_TORCHS_OWN = vars(Module()).keys()
# diffusers' and accelerate's hooks on the root run around the `forward` that is recorded.
_AROUND_FORWARD = {"forward", "_old_forward", "_diffusers_hook", "_hf_hook"}

_hooks_in = itemgetter(*HOOKS_KEYS)
_members_in = itemgetter(MODULES_KEY, PARAMETERS_KEY, BUFFERS_KEY)
_metadata_of = attrgetter("__class__", "shape", "dtype", "device")
_flatten = chain.from_iterable


class StaleError(Exception):
    """A module is not what it was when it was recorded."""


def _children_of(module: Module) -> list[Module]:
    return [child for child in module.__dict__[MODULES_KEY].values() if child is not None]


def _with_descendants(modules: list[Module]) -> list[Module]:
    """``Module.modules`` also builds every path, which is slow."""
    for module in modules:
        if module.__dict__[MODULES_KEY]:
            modules += _children_of(module)
    return modules


def _split(root: Module) -> tuple[list[Module], list[Module]]:
    """The submodules outside the root's lists of blocks, with those lists; and the blocks."""
    children = _children_of(root)
    lists: list[Module] = [child for child in children if type(child) is ModuleList]
    others = _with_descendants([child for child in children if type(child) is not ModuleList])
    return lists + others, list(_flatten(map(_children_of, lists)))


class _Part:
    """Compares each attribute of some modules by identity, and a tensor's metadata too."""

    def __init__(self, modules: Sequence[Module], root: Module | None = None) -> None:
        self.kinds: dict[int, type] = {}  # By id, since Braid's classes equal the stock ones.
        self.replaced: set[type] = set()  # The classes of the stock processors.
        self._containers: list[Collection[Any]] = []  # Live views of the lists, dicts and objects among them.
        self._kept: list[object] = []  # No other object can take the id of one that is alive.
        for module in modules:
            if any(_hooks_in(vars(module))) or "forward" in vars(module):
                raise UnrecordableError("a submodule has hooks")
            self._add_module(module)
        if root is not None:
            self._add_module(root, _AROUND_FORWARD)

        self._keys, items = self._read(modules, root)
        self._ids = list(map(id, items))
        positions = {id(item): index for index, item in enumerate(items) if isinstance(item, Tensor)}
        self._positions = list(positions.values())
        self._metadata = [_metadata_of(items[index]) for index in self._positions]
        if not {kind for kind, *_ in self._metadata} <= {Tensor, Parameter}:
            raise UnrecordableError("a weight is a tensor subclass")

    def tensors(self, modules: Sequence[Module], root: Module | None = None) -> list[Tensor]:
        """The weights, buffers and other tensors, in a fixed order."""
        keys, items = self._read(modules, root)
        if keys != self._keys or list(map(id, items)) != self._ids:
            raise StaleError
        tensors = list(map(items.__getitem__, self._positions))
        if list(map(_metadata_of, tensors)) != self._metadata:
            raise StaleError
        return tensors

    def _read(self, modules: Sequence[Module], root: Module | None) -> tuple[list[Any], list[Any]]:
        """The names and lengths that say where each item is, and the items."""
        states = list(map(vars, modules))
        hooks = list(filter(None, _flatten(map(_hooks_in, states))))
        if root is not None:
            states.append(vars(root))
        dicts = [*states, *hooks, *filter(None, _flatten(map(_members_in, states)))]
        keys = [*_flatten(dicts), *map(len, dicts), *map(len, self._containers)]
        kinds = type(root), *map(type, modules)
        return keys, [*kinds, *_flatten(map(dict.values, dicts)), *_flatten(self._containers)]

    def _add_module(self, module: Module, ignored: Collection[str] = ()) -> None:
        self.kinds.update({id(kind): kind for kind in (type(module), stock_class_of(module))})
        state = vars(module)
        self._add_all(state[name] for name in state.keys() - _TORCHS_OWN if name not in ignored)

    def _add_all(self, values: Iterable[object]) -> None:
        for value in values:
            if not isinstance(value, Tensor):
                self._kept.append(value)
                if type(value) not in IMMUTABLE:
                    self._add(value)

    def _add(self, value: Any) -> None:
        if isinstance(value, (type, FunctionType, BuiltinFunctionType)):
            require_known(value)
        elif isinstance(value, FusedProcessor):
            self.replaced.add(type(value.replaced))
            self.kinds[id(type(value))] = type(value)
            self._add_container(vars(value).values(), unread=value.replaced)
        elif isinstance(value, (tuple, list, set)):
            self._add_container(value)
        elif isinstance(value, dict):
            self._add_container(value.keys())
            self._add_container(value.values())
        elif type(value).__module__.startswith("diffusers.models.") and not isinstance(value, Module):
            self.kinds[id(type(value))] = type(value)
            self._add(vars(value))
        else:
            raise UnrecordableError(f"it holds a {type(value).__name__}")

    def _add_container(self, items: Collection[Any], unread: object = None) -> None:
        self._containers.append(items)
        self._kept.append(unread)
        self._add_all(item for item in items if item is not unread)


class StateSnapshot:
    """Keeps no module or weight alive. Each block of a model is a part of its own, and the rest is part 0.

    Raises:
        UnrecordableError: If a submodule has hooks, or holds anything whose changes could go unseen.
    """

    def __init__(self, root: Module) -> None:
        others, blocks = _split(root)
        self._parts = [_Part(others, root), *(_Part(_with_descendants([block])) for block in blocks)]
        self._replaced = set(_flatten(part.replaced for part in self._parts))
        self._code = CodeSnapshot(dict(_flatten(part.kinds.items() for part in self._parts)).values())

    def fetcher(self, root: Module) -> Fetch:
        """Checks part 0 now, and any other when its tensors are fetched. Both may raise `StaleError`."""
        if not self._code.is_current() or any(map(interceptor_of_class, self._replaced)):
            raise StaleError
        others, blocks = _split(root)
        first = self._parts[0].tensors(others, root)
        return lambda part: (
            self._parts[part].tensors(_with_descendants([blocks[part - 1]])) if part else first
        )

    def tensors_if_current(self, root: Module) -> list[list[Tensor]] | None:
        """Those of each part, or None if anything has changed."""
        try:
            return list(map(self.fetcher(root), range(len(self._parts))))
        except StaleError:
            return None
