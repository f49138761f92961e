"""Keeps the recordings of each module, and decides whether a call is replayed, recorded or just run."""

import contextlib
import operator
import os
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..._torch_compat import (
    are_function_transforms_active,
    current_raw_stream,
    dispatch_modes,
    function_modes,
    global_hooks,
    is_any_autocast_enabled,
    is_forward_mode,
    is_jit_tracing,
)
from .._patches import interceptor_of_sdpa
from ._program import Fetch, Replay
from ._recorder import Recorder
from ._state import StaleError, StateSnapshot
from ._values import UnrecordableError, signature_of

_MAX_SIGNATURES = 8
_FREE_ATTEMPTS = 4  # Guidance has up to three signatures, and a first call may fill a cache of the model's.
_MAX_PAUSE = 256


def _is_plain_inference() -> bool:
    return not (
        torch.is_grad_enabled()
        or is_any_autocast_enabled()
        or is_forward_mode()
        or are_function_transforms_active()
        or is_jit_tracing()
        or function_modes()
        or dispatch_modes()
        or global_hooks()
        or interceptor_of_sdpa()
        # A CUDA graph could outlive the constants of a recording.
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def _signature(arguments: object, tensors: list[Tensor]) -> Hashable:
    """A recording's constants belong to the stream on which they were computed."""
    signature = signature_of(arguments, tensors)
    stream = None
    if current_raw_stream is not None and (gpus := [x.get_device() for x in tensors if x.is_cuda]):
        stream = current_raw_stream(gpus[0])
    return signature, stream, torch.get_default_dtype(), os.environ.get("BRAID_STAND_INS")


def _are_unchanged(arguments: object, signature: Hashable, inputs: list[Tensor]) -> bool:
    tensors: list[Tensor] = []
    try:
        return _signature(arguments, tensors) == signature and all(map(operator.is_, tensors, inputs))
    except UnrecordableError:
        return False


def _are_distinct(*groups: list[Tensor]) -> bool:
    """Or the recorder could not tell which of two a call reads."""
    ids = [id(tensor) for group in groups for tensor in group]
    return len(set(ids)) == len(ids)


class Recordings:
    """Those of one module. Attempts that lead to no replay become rarer, as each costs the host's time."""

    def __init__(self) -> None:
        # One attribute, so that no thread sees a snapshot with the replays of another. None is a refusal.
        self._recorded: tuple[StateSnapshot | None, dict[Hashable, Replay | None]] = None, {}
        self._has_been_stale = False
        self._attempts = 0  # Since the last replay.
        self._pause = 0  # The calls until the next attempt.

    def call(self, module: Module, run: Callable[[], Any], arguments: object) -> Any:
        inputs: list[Tensor] = []
        try:
            signature = _signature(arguments, inputs)
        except UnrecordableError:
            return run()
        snapshot, replays = self._recorded
        if snapshot is not None and (replay := replays.get(signature)) is not None:
            try:
                result = replay(self._fetcher(snapshot, module), *inputs)
            except StaleError:  # A replay has no side effect, so it may stop anywhere.
                self._has_been_stale = True
            else:
                self._attempts = self._pause = 0
                return result
        return self._record(module, run, arguments) if self._begins_attempt() else run()

    def _fetcher(self, snapshot: StateSnapshot, module: Module) -> Fetch:
        """The GPU runs one block while the next is checked, unless that has proved a waste of its time."""
        if not self._has_been_stale:
            return snapshot.fetcher(module)
        if (weights := snapshot.tensors_if_current(module)) is None:
            raise StaleError
        return weights.__getitem__

    def _begins_attempt(self) -> bool:
        if self._pause > 0:
            self._pause -= 1
            return False
        self._attempts += 1
        if self._attempts > _FREE_ATTEMPTS:
            self._pause = min(2 ** (self._attempts - _FREE_ATTEMPTS), _MAX_PAUSE)
        return True

    def _record(self, module: Module, run: Callable[[], Any], arguments: object) -> Any:
        inputs: list[Tensor] = []
        signature, (snapshot, replays) = _signature(arguments, inputs), self._recorded
        with contextlib.suppress(UnrecordableError):
            if snapshot is None or snapshot.tensors_if_current(module) is None:
                snapshot, replays = StateSnapshot(module), {}
        weights = None if snapshot is None else snapshot.tensors_if_current(module)
        if snapshot is None or weights is None or signature in replays or not _are_distinct(inputs, *weights):
            return run()

        with Recorder(inputs, weights) as recorder:
            result = run()
        # A replay would not repeat a change to the module or to an argument.
        if snapshot.tensors_if_current(module) is not None and _are_unchanged(arguments, signature, inputs):
            program = recorder.program_for(result)
            replay = None if program is None else program.with_constants_folded().build()
            newest = list(replays.items())[1 - _MAX_SIGNATURES :]
            self._recorded = snapshot, dict([*newest, (signature, replay)])
        return result


_recordings: weakref.WeakKeyDictionary[Module, Recordings] = weakref.WeakKeyDictionary()


def replay_or_run(module: Module, run: Callable[[], Any], arguments: object) -> Any:
    """The result of ``run()``, which must depend on nothing but the module and ``arguments``."""
    if not _is_plain_inference():
        return run()
    recordings = _recordings.get(module) or _recordings.setdefault(module, Recordings())
    return recordings.call(module, run, arguments)


def forget_recordings(module: Module) -> None:
    _recordings.pop(module, None)
