"""Notes all that a module and its submodules hold, and whether any of it has changed since."""

from collections.abc import Collection, Sequence
from itertools import chain
from operator import attrgetter, itemgetter, methodcaller
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import Tensor
from torch.nn import Module, ModuleList, Parameter

from ..._torch_compat import BUFFERS_KEY, HOOKS_KEYS, MODULES_KEY, PARAMETERS_KEY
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
_type_and_shape_of = attrgetter("__class__", "shape", "dtype", "device")
_keys_of, _values_of = methodcaller("keys"), methodcaller("values")  # A ScriptModule's are not dicts.
_flatten = chain.from_iterable


class StaleError(Exception):
    """A module is not what it was when it was recorded."""


def _children_of(module: Module) -> list[Module]:
    return [child for child in module.__dict__[MODULES_KEY].values() if child is not None]


def _with_descendants(modules: list[Module]) -> list[Module]:
    """``Module.modules`` also builds every path, which is slow. A module may hold one of its parents."""
    parents: set[int] = set()
    for module in modules:
        if module.__dict__[MODULES_KEY] and id(module) not in parents:
            parents.add(id(module))
            modules += _children_of(module)
    return modules


def _split(root: Module) -> tuple[list[Module], list[Module]]:
    """The submodules outside the root's lists of blocks, with those lists; and the blocks."""
    children = _children_of(root)
    lists: list[Module] = [child for child in children if type(child) is ModuleList]
    others = _with_descendants([child for child in children if type(child) is not ModuleList])
    return lists + others, list(_flatten(map(_children_of, lists)))


def _metadata_of(tensors: list[Any]) -> list[object] | None:
    """None unless each has a shape and strides, as nested and lazy tensors do not."""
    try:
        return [*map(_type_and_shape_of, tensors), *map(Tensor.stride, tensors)]
    except (AttributeError, RuntimeError):
        return None


def _contents_of(container: Any) -> list[Any]:
    if isinstance(container, (tuple, list, set)):
        return list(container)
    entries = container if isinstance(container, dict) else vars(container)
    return [*entries, *entries.values()]


def _is_constant(value: object) -> bool:
    return type(value) in IMMUTABLE or (type(value) is tuple and all(map(_is_constant, value)))


def _attributes_in(module: Module, ignored: Collection[str] = ()) -> list[Any]:
    return [value for name, value in vars(module).items() if name not in _TORCHS_OWN and name not in ignored]


def _read(modules: Sequence[Module], root: Module | None) -> tuple[list[Any], list[Any]]:
    """The names and lengths that say where each item is, and the items: classes, attributes and members."""
    states = list(map(vars, modules))
    hooks = list(filter(None, _flatten(map(_hooks_in, states))))
    if root is not None:
        states.append(vars(root))
    dicts = [*states, *hooks, *filter(None, _flatten(map(_members_in, states)))]
    kinds = type(root), *map(type, modules)
    return [*_flatten(map(_keys_of, dicts)), *map(len, dicts)], [*kinds, *_flatten(map(_values_of, dicts))]


class _Part:
    """Compares each attribute of some modules by identity, and a tensor's metadata too.

    It keeps only constants and code alive, so that nothing else takes their ids. Whatever takes the id of a
    module, a tensor or a container is compared by its class and its contents.
    """

    def __init__(self, modules: Sequence[Module], root: Module | None = None) -> None:
        if any(any(_hooks_in(vars(module))) or "forward" in vars(module) for module in modules):
            raise UnrecordableError("a submodule has hooks")
        kinds = map(type, modules if root is None else [*modules, root])
        self.kinds: dict[int, type] = {id(kind): kind for kind in kinds}  # Braid's equal the stock ones.
        self.replaced: set[type] = set()  # The classes of the stock processors.
        self._kept: list[object] = []
        self._containers: list[tuple[int, type, int]] = []  # The position, class and length of each.

        self._keys, items = _read(modules, root)
        attributes = list(_flatten(map(_attributes_in, modules)))
        self._add(attributes if root is None else attributes + _attributes_in(root, _AROUND_FORWARD), items)
        self._ids = list(map(id, items))
        positions = {id(item): index for index, item in enumerate(items) if isinstance(item, Tensor)}
        self._positions = list(positions.values())
        tensors = [items[index] for index in self._positions]
        self._metadata = _metadata_of(tensors)
        if self._metadata is None or not set(map(type, tensors)) <= {Tensor, Parameter}:
            raise UnrecordableError("a weight is no ordinary tensor")

    def tensors(self, modules: Sequence[Module], root: Module | None = None) -> list[Tensor]:
        """The weights, buffers and other tensors, in a fixed order."""
        keys, items = _read(modules, root)
        if keys != self._keys:
            raise StaleError
        for position, kind, length in self._containers:
            if type(items[position]) is not kind or len(contents := _contents_of(items[position])) != length:
                raise StaleError
            items += contents
        if list(map(id, items)) != self._ids:
            raise StaleError
        tensors = list(map(items.__getitem__, self._positions))
        if _metadata_of(tensors) != self._metadata:
            raise StaleError
        return tensors

    def _add(self, values: list[Any], items: list[Any]) -> None:
        """Appends to ``items`` the contents of the containers among ``values``, at any depth."""
        positions = {id(item): index for index, item in enumerate(items)}
        seen: set[int] = set()
        for value in values:
            if isinstance(value, Tensor) or id(value) in seen:
                continue
            seen.add(id(value))
            if _is_constant(value):
                self._kept.append(value)
            elif isinstance(value, (type, FunctionType, BuiltinFunctionType)):
                require_known(value)
                if isinstance(value, FunctionType) and value.__closure__:
                    raise UnrecordableError("it holds a closure")
                self._kept.append(value)
            else:
                if not isinstance(value, (tuple, list, set, dict)):
                    self._add_class_of(value)
                contents = _contents_of(value)
                self._containers.append((positions[id(value)], type(value), len(contents)))
                positions.update({id(item): index for index, item in enumerate(contents, len(items))})
                items += contents
                is_fused = isinstance(value, FusedProcessor)  # A run of its stock processor is not recorded.
                values += [item for item in contents if not (is_fused and item is value.replaced)]

    def _add_class_of(self, value: object) -> None:
        """This refuses a plain processor too, whose class is Braid's: `record_sdpa` lists its calls."""
        kind = type(value)
        if isinstance(value, FusedProcessor):
            self.replaced.add(type(value.replaced))
        elif isinstance(value, Module) or not kind.__module__.startswith("diffusers.models."):
            raise UnrecordableError(f"it holds a {kind.__name__}")
        self.kinds[id(kind)] = kind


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
