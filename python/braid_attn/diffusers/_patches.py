"""Finds out whether another library has changed what a processor's attention would do."""

from sys import modules  # torch.compile would not guard what it reached through the name `sys`.
from types import FunctionType
from typing import Any

import torch

from .._interception import intercepting_mode
from ..compat._sdpa import PATCHED, foreign_sdpa
from ._dispatcher import native_backend


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _package_of(function: FunctionType) -> str:
    """Unlike ``__module__``, this is not copied by ``functools.wraps``."""
    module: str = function.__globals__.get("__name__", "")
    return module.partition(".")[0]


def is_defined_in(function: object, *packages: str) -> bool:
    """A patch may be older than Braid's import, so there is no original to compare with."""
    return isinstance(function, FunctionType) and _package_of(function) in packages


def interceptor_of_sdpa() -> str | None:
    return PATCHED if foreign_sdpa() is not None else intercepting_mode()


def interceptor_of(processor: Any) -> str | None:
    """Why a fused processor cannot stand in for this one now, or None."""
    return interceptor_of_class(type(processor))


def interceptor_of_class(kind: type) -> str | None:
    if not is_defined_in(kind.__call__, kind.__module__.partition(".")[0]):
        return f"{kind.__name__}.__call__ has been replaced"
    dispatch = getattr(modules[kind.__module__], "dispatch_attention_fn", None)
    if dispatch is not None and not is_defined_in(dispatch, "diffusers"):
        return "diffusers' dispatch_attention_fn has been replaced"
    if not is_defined_in(native_backend(), "diffusers"):
        return "diffusers' native attention backend has been replaced"
    return interceptor_of_sdpa()
