"""Notes, as a call of a model begins, what its sparse layers must know and are not told."""

from __future__ import annotations

from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from .._torch_compat import call_before_each_run
from ._paths import signature_of
from ._schedule import SPARSE, Schedule
from ._text_rows import TextRows, text_rule_for

_ATTRIBUTE = "_braid_call"


def _has_same_verdict(given: list[Any], was_sparse: bool) -> bool:
    """It has the signature of a guard."""
    schedule, timestep = given
    return bool(schedule.verdict(timestep) == SPARSE) == was_sparse


class ModelCall:
    """A hook of one model. Compiled code sees its verdict and not the step, so it is traced only twice."""

    def __init__(self, model: Module) -> None:
        self.schedule: Schedule | None = None  # Without one, every step is sparse.
        self.verdict = "the model's forward was called without its hooks"
        self.text_rows: TextRows | None = None
        self._rule = text_rule_for(model)
        self._positional = signature_of(model)[0]
        self._handles: list[RemovableHandle] = []

    @classmethod
    def attach(cls, model: Module, outermost: Module) -> ModelCall:
        """``outermost`` is the model or wraps it. PEFT's wrappers skip the hooks of what they wrap."""
        call: ModelCall | None = vars(model).get(_ATTRIBUTE)
        if call is None:
            call = vars(model)[_ATTRIBUTE] = cls(model)
        call._remove_hooks()
        call._handles = [
            each.register_forward_pre_hook(call, with_kwargs=True) for each in {model, outermost}
        ]
        return call

    @staticmethod
    def detach(model: Module) -> None:
        call = vars(model).pop(_ATTRIBUTE, None)
        if call is not None:
            call._remove_hooks()

    def __getstate__(self) -> dict[str, Any]:
        """A layer may outlive its model, whose hooks' handles then cannot be copied."""
        return vars(self) | {
            "_handles": [each for each in self._handles if each.hooks_dict_ref() is not None]
        }

    def _remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def __call__(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._rule is not None:
            text = self._argument(self._rule.argument, args, kwargs)
            self.text_rows = None if text is None else self._rule.locate(text)
        if self.schedule is not None:
            timestep = self._argument("timestep", args, kwargs)
            self.verdict = self.schedule.verdict(timestep)
            if is_dynamo_compiling():
                call_before_each_run(_has_same_verdict, [self.schedule, timestep], self.verdict == SPARSE)

    def _argument(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in self._positional[: len(args)]:
            return args[self._positional.index(name)]
        return kwargs.get(name)
