"""Notes all that a module and its submodules hold, and whether any of it has changed since."""

from collections.abc import Collection, Iterable
from itertools import chain
from operator import attrgetter, itemgetter
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from ..._torch_compat import BUFFERS_KEY, HOOKS_KEYS, MODULES_KEY, PARAMETERS_KEY
from .._layer import stock_class_of
from .._patches import interceptor_of_class
from .._processor import FusedProcessor
from ._code import CodeSnapshot, require_known
from ._values import IMMUTABLE, UnrecordableError

_TORCHS_OWN = vars(Module()).keys()
# diffusers' and accelerate's hooks on the root run around the ``forward`` that is recorded.
_AROUND_FORWARD = {"forward", "_old_forward", "_diffusers_hook", "_hf_hook"}

_hooks_in = itemgetter(*HOOKS_KEYS)
_members_in = itemgetter(MODULES_KEY, PARAMETERS_KEY, BUFFERS_KEY)
_metadata_of = attrgetter("__class__", "shape", "dtype", "device")
_flatten = chain.from_iterable


def _tree_of(root: Module) -> list[Module]:
    """Four times as fast as ``root.modules()``."""
    modules = [root]
    for module in modules:
        if children := module.__dict__[MODULES_KEY]:
            modules += [child for child in children.values() if child is not None]
    return modules


class StateSnapshot:
    """Compares every attribute by identity, and a tensor's metadata too. It keeps no module or weight alive.

    Raises:
        UnrecordableError: If a submodule has hooks, or holds anything whose changes could go unseen.
    """

    def __init__(self, root: Module) -> None:
        self._containers: list[Collection[Any]] = []  # Live views of the lists, dicts and objects among them.
        self._kept: list[object] = []  # No other object can take the id of one that is alive.
        self._replaced: set[type] = set()  # The classes of the stock processors.
        self._kinds: dict[int, type] = {}  # By id, since Braid's classes equal the stock ones.
        modules = _tree_of(root)
        for module in modules:
            self._add_module(module, _AROUND_FORWARD if module is root else ())
        self._code = CodeSnapshot(self._kinds.values())

        items = self._items_in(modules)
        self._ids = list(map(id, items))
        positions = {id(item): index for index, item in enumerate(items) if isinstance(item, Tensor)}
        self._positions = list(positions.values())
        self._metadata = [_metadata_of(items[index]) for index in self._positions]
        if not {kind for kind, *_ in self._metadata} <= {Tensor, Parameter}:
            raise UnrecordableError("a weight is a tensor subclass")

    def tensors_if_current(self, root: Module) -> list[Tensor] | None:
        """The weights, buffers and other tensors, in a fixed order. None if anything has changed."""
        items = self._items_in(_tree_of(root))
        if list(map(id, items)) != self._ids or not self._code.is_current():
            return None
        tensors = list(map(items.__getitem__, self._positions))
        if list(map(_metadata_of, tensors)) != self._metadata:
            return None
        return None if any(map(interceptor_of_class, self._replaced)) else tensors

    def _items_in(self, modules: list[Module]) -> list[Any]:
        states = list(map(vars, modules))
        hooks = filter(None, _flatten(map(_hooks_in, states[1:])))
        dicts = chain(states, hooks, filter(None, _flatten(map(_members_in, states))))
        return [*map(type, modules), *_flatten(map(dict.values, dicts)), *_flatten(self._containers)]

    def _add_module(self, module: Module, ignored: Collection[str]) -> None:
        state = vars(module)
        if not ignored and (any(_hooks_in(state)) or "forward" in state):
            raise UnrecordableError("a submodule has hooks")
        self._kinds.update({id(kind): kind for kind in (type(module), stock_class_of(module))})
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
            self._replaced.add(type(value.replaced))
            self._kinds[id(type(value))] = type(value)
            self._add_container(vars(value).values(), value.replaced)
        elif isinstance(value, (tuple, list, set, dict)):
            self._add_container(value.values() if isinstance(value, dict) else value)
        elif type(value).__module__.startswith("diffusers.models.") and not isinstance(value, Module):
            self._kinds[id(type(value))] = type(value)
            self._add_container(vars(value).values())
        else:
            raise UnrecordableError(f"it holds a {type(value).__name__}")

    def _add_container(self, items: Collection[Any], unread: object = None) -> None:
        self._containers.append(items)
        self._kept.append(unread)
        self._add_all(item for item in items if item is not unread)
