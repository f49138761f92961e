"""Shows a function of several torch calls to a torch function mode as one call."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.overrides import wrap_torch_function

Function = TypeVar("Function", bound=Callable[..., Any])


def _all_arguments(*arguments: Any) -> tuple[Any, ...]:
    return arguments


def as_one_call(function: Function) -> Function:
    """The mode is off within it. It must be called with positional arguments."""
    return cast(Function, wrap_torch_function(_all_arguments)(function))
