"""The torch function mode that sends one thread's calls of ``scaled_dot_product_attention`` to Braid."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._interception import intercepting_mode, intercepting_tensor
from .._recomputation import running_checkpoints
from .._torch_compat import TORCH_SDPA, TRACED_CHECKPOINT, allow_modes_in_subgraphs, call_before_each_run
from ._sdpa import PATCHED, foreign_sdpa, serve
from ._sdpa_record import pass_on
from ._sdpa_support import Arguments, unsupported
from ._slow_cases import slow_call

_MULTI_HEAD = functional.multi_head_attention_forward
_MODES_ATTRIBUTE = "_braid_sdpa_modes"  # On a checkpoint: the modes that have dealt with it.


def _no_overrides(_: object) -> bool:
    return False


def _without_dispatch(function: Any) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that runs its body while a mode is on."""
    scope = {name: value for name, value in function.__globals__.items() if name != "__name__"}
    scope |= {"has_torch_function": _no_overrides, "scaled_dot_product_attention": TORCH_SDPA}
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


_multi_head_body = _without_dispatch(_MULTI_HEAD)


class SdpaMode(TorchFunctionMode):
    """With ``requires_precision``, a call that cannot run in 8 bits raises, and is not passed on."""

    def __init__(self, precision: str, *, requires_precision: bool = False, in_layer: bool = False) -> None:
        super().__init__()
        self.precision = precision
        self.requires_precision = requires_precision
        self.in_layer = in_layer
        self.follows_checkpoints = False
        if is_dynamo_compiling():
            allow_modes_in_subgraphs()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is TORCH_SDPA:
            return self.attend(Arguments(*args, **kwargs), partial(func, *args, **kwargs))
        if func is _MULTI_HEAD:
            return self._attend_with_projections(args, kwargs)
        if func is TRACED_CHECKPOINT and is_dynamo_compiling():
            self._enter_recomputation()
            args = self._inside(args[0]), *args[1:]
        elif func is Tensor.unflatten:  # From here, torch.compile cannot trace the method.
            func = torch.unflatten
        return func(*args, **kwargs)

    def attend(self, call: Arguments, on_torch: Callable[[], Tensor]) -> Tensor:
        """A patch and the modes that began after this one have had their turn, and the others have not."""
        reason = unsupported(call, "exact" if self.requires_precision else self.precision)
        if reason is None and not self.approximates():
            reason = slow_call(call, in_layer=self.in_layer)
        if reason:
            out: Tensor = pass_on(reason, call.query, call.key, on_torch)
            return out
        self._enter_recomputation()
        return self.serve(call)

    def approximates(self) -> bool:
        """Whether Braid must run a call even where its exact attention is slower than torch's."""
        return self.requires_precision

    def serve(self, call: Arguments) -> Tensor:
        return serve(call, self.precision)

    def _attend_with_projections(self, args: Any, kwargs: Any) -> Any:
        reason = intercepting_mode() or intercepting_tensor((*args, *kwargs.values()))
        if foreign_sdpa() is not None:
            reason = PATCHED
        if kwargs.get("need_weights", True):
            reason = "MultiheadAttention is asked for its weights"
        if reason:
            return pass_on(reason, None, None, partial(_MULTI_HEAD, *args, **kwargs))
        self._enter_recomputation()
        return self._inside(_multi_head_body)(*args, **kwargs)

    def _inside(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """torch turns a mode off while the mode handles a function, so it would miss the calls inside."""

        def run(*args: Any, **kwargs: Any) -> Any:
            with SdpaMode(self.precision, requires_precision=self.requires_precision, in_layer=self.in_layer):
                return function(*args, **kwargs)

        return run

    def follow_checkpoints(self) -> None:
        """Checkpoints that begin from now on will recompute under this mode, wherever backward is called."""
        self.follows_checkpoints = True
        self.new_checkpoints()

    def new_checkpoints(self) -> list[tuple[object, str]]:
        """The running ones that this mode has not seen before."""
        found = []
        for checkpoint, attribute in running_checkpoints():
            modes = getattr(checkpoint, _MODES_ATTRIBUTE, ())
            if self not in modes:
                setattr(checkpoint, _MODES_ATTRIBUTE, (*modes, self))
                found.append((checkpoint, attribute))
        return found

    def _enter_recomputation(self) -> None:
        if not self.follows_checkpoints:
            return
        if is_dynamo_compiling():  # Compiled code may be called from a checkpoint that is not compiled.
            call_before_each_run(_wrap_recomputation, [self], True)
        else:
            _wrap_recomputation([self], True)


def _wrap_recomputation(modes: list[SdpaMode], result: bool) -> bool:
    """It has the signature of a guard."""
    [mode] = modes
    for checkpoint, attribute in mode.new_checkpoints():
        setattr(checkpoint, attribute, partial(_recompute, mode, getattr(checkpoint, attribute)))
    return result


def _recompute(original: SdpaMode, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mode = SdpaMode(original.precision, in_layer=original.in_layer)
    mode.follow_checkpoints()
    with mode:
        return function(*args, **kwargs)
