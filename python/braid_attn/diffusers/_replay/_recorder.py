"""Writes down the torch calls that a function makes as it runs."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from diffusers.utils import BaseOutput
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from ..._ops.registration import DIRECT_CALLS
from ..._torch_compat import function_modes, is_any_autocast_enabled
from ._calls import CONVERSIONS, QUERIES, may_record, name_of, view_in_place_of
from ._program import Program, Step
from ._values import IMMUTABLE, UnrecordableError

_LITERALS = type(None), type(...), bool, int, str


class Recorder(TorchFunctionMode):
    """Runs every call, whether or not it can record it. It keeps no tensor alive."""

    def __init__(self, inputs: Sequence[Tensor], weights: Sequence[Sequence[Tensor]]) -> None:
        super().__init__()
        self._variables: dict[int, tuple[weakref.ref[Tensor], str]] = {}
        self._count = 0
        self._scope: dict[str, Any] = {}
        self._steps: list[Step] = []
        self._copies: list[tuple[int, Step, weakref.ref[UntypedStorage]]] = []  # Each with its view.
        self.has_refused = False
        self._inputs = list(map(self._bind, inputs))
        self._weights = [list(map(self._bind, group)) for group in weights]

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        for kind in types:
            if not issubclass(kind, Tensor):  # A deferred tensor makes calls of its own, on real ones.
                with self:
                    return kind.__torch_function__(function, types, arguments, options)
        is_braids = function in DIRECT_CALLS
        function = DIRECT_CALLS[function] if is_braids else function
        result = function(*arguments, **options)
        if not self.has_refused and (is_braids or name_of(function) not in QUERIES):
            try:
                self._record(function, arguments, options, result, is_braids=is_braids)
            except UnrecordableError:
                self.has_refused = True
        return result

    def program_for(self, result: Any) -> Program | None:
        """None if a call, or the result, could not be recorded."""
        if self.has_refused:
            return None
        operands: list[Tensor] = []
        try:
            output = Step(self._format(result, operands), self._names_of(operands))
        except UnrecordableError:
            return None
        for index, view, storage in self._copies:
            if storage() is None:  # No result is a view of the copy, so nothing will write to it.
                self._steps[index] = view
        return Program(self._inputs, self._weights, self._steps, output, self._scope)

    def _record(
        self, function: Any, arguments: Any, options: dict[str, Any], result: Any, *, is_braids: bool
    ) -> None:
        name, operands = name_of(function), list[Tensor]()
        texts = [self._format(each, operands) for each in arguments]
        texts += [f"{key}={self._format(each, operands)}" for key, each in options.items()]
        unpacks = isinstance(result, (tuple, list))
        results = result if unpacks else [result]
        if "out" in options or options.get("inplace"):
            raise UnrecordableError(f"{name} writes in place")
        if is_any_autocast_enabled():
            raise UnrecordableError("it turns autocast on")
        if name in CONVERSIONS and result is operands[0]:
            return
        if not (is_braids or may_record(name, arguments, operands)):
            raise UnrecordableError(f"it calls {name}")
        if not all(isinstance(each, Tensor) for each in results):
            raise UnrecordableError(f"{name} gives no tensor")
        expression, names = f"{self._constant(function)}({', '.join(texts)})", self._names_of(operands)
        step = Step(expression, names, list(map(self._bind, results)), unpacks)
        if (suffix := view_in_place_of(name, arguments, operands)) is not None:
            view = Step(names[0] + suffix, names, step.results)
            self._copies.append((len(self._steps), view, weakref.ref(result.untyped_storage())))
        self._steps.append(step)

    def _bind(self, tensor: Tensor) -> str:
        self._count += 1
        self._variables[id(tensor)] = weakref.ref(tensor), (name := f"t{self._count}")
        return name

    def _name_of(self, tensor: Tensor) -> str:
        reference, name = self._variables.get(id(tensor), (None, ""))
        if reference is None or reference() is not tensor:
            raise UnrecordableError("a tensor is neither an input nor the result of a call")
        return name

    def _names_of(self, tensors: Sequence[Tensor]) -> list[str]:
        return list(map(self._name_of, tensors))

    def _constant(self, value: object) -> str:
        self._scope[name := f"c{len(self._scope)}"] = value
        return name

    def _format(self, value: Any, operands: list[Tensor]) -> str:
        """As an expression. Its tensors are appended to ``operands``."""
        kind = type(value)
        if kind in _LITERALS:
            return repr(value)
        if isinstance(value, Tensor):
            operands.append(value)
            return self._name_of(value)
        if kind is tuple or kind is list:
            items = "".join([f"{self._format(item, operands)}, " for item in value])
            return f"({items})" if kind is tuple else f"[{items}]"
        if isinstance(value, BaseOutput):
            fields = [f"{key}={self._format(item, operands)}" for key, item in value.items()]
            return f"{self._constant(kind)}({', '.join(fields)})"
        parts = (value.start, value.stop, value.step) if kind is slice else (value,)
        if not IMMUTABLE.issuperset(map(type, parts)):
            raise UnrecordableError(f"a value is a {kind.__name__}")
        return self._constant(value)


def refuse_recording() -> None:
    """For code whose effects, or whose choice of calls, a recording would miss."""
    for mode in function_modes():
        if isinstance(mode, Recorder):
            mode.has_refused = True
