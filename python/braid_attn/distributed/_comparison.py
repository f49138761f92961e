"""Compares digests that lie on a GPU between ranks, and never makes the host wait for it."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ._communicator import Mesh
from ._rows import gather

_NONE = -1

# Makes the error for a name, the shard that differs from shard 0, and a phrase that says in which call.
MakeError = Callable[[str, int, str], Exception]


def is_host(device: torch.device) -> bool:
    return device.type == "cpu"


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Capture(NamedTuple):
    """One stream of a CUDA graph that is being captured."""

    graph: int
    stream: int
    device: torch.device


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def current_capture() -> Capture | None:
    """torch does not tell one capture from the next, so this asks the driver."""
    if not is_capturing():
        return None
    stream, status, graph = torch.cuda.current_stream(), ctypes.c_int(), ctypes.c_uint64()
    results = ctypes.byref(status), ctypes.byref(graph), None, None, None
    if error := _driver().cuStreamGetCaptureInfo_v2(ctypes.c_void_p(stream.cuda_stream), *results):
        raise RuntimeError(f"the CUDA driver failed to identify a capture: error {error}")
    return Capture(graph.value, stream.cuda_stream, stream.device)


def first_difference(mesh: Mesh, digests: Tensor) -> tuple[Tensor, Tensor]:
    """Whether an entry differs from shard 0's, and ``shard * len(digests) + index`` of one that does.

    An entry may be a row of digests. It then differs only if all of them do.
    """
    of_all = gather(mesh, digests[None], 0, [1] * mesh.size)
    differs = of_all != of_all[0]
    found, case = (differs if digests.dim() == 1 else differs.all(-1)).view(-1).max(0)
    return found, case


class DeviceComparison:
    """The first mismatch stays in a word on the device, which is copied to the host after each comparison.

    Both words keep their addresses, so a replay of a CUDA graph reports as an eager call does.
    """

    def __init__(self, device: torch.device) -> None:
        self.reports = 0  # How many mismatches have been raised.
        # The word is a case: the first of a list of names, plus shard * len(names) + the name's index.
        self._first_case: dict[tuple[tuple[str, ...], MakeError], int] = {}
        self._cases = 0
        with torch.inference_mode(False):
            self._word = torch.full((), _NONE, device=device)
            self._host_word = torch.full((), _NONE, device="cpu", pin_memory=device.type == "cuda")

    def compare(self, mesh: Mesh, names: tuple[str, ...], digests: Tensor, error: MakeError) -> Tensor:
        """One bool on the device, the same on all ranks: whether any digest differs between them."""
        first = self._first_case.setdefault((names, error), self._cases)
        self._cases = max(self._cases, first + mesh.size * len(names))
        differs, case = first_difference(mesh, digests)
        torch.where(differs & (self._word == _NONE), case + first, self._word, out=self._word)
        self._host_word.copy_(self._word, non_blocking=True)
        return differs

    def has_unreported_mismatch(self) -> Tensor:
        """One bool on the device."""
        return self._word != _NONE

    def mismatch(self) -> Exception | None:
        """The error for one that has reached the host. A capture could not `clear` it."""
        case = int(self._host_word)
        if case == _NONE or is_capturing():
            return None
        (names, error), first = next(item for item in reversed(self._first_case.items()) if item[1] <= case)
        shard, index = divmod(case - first, len(names))
        return error(names[index], shard, " in an earlier call, whose results are NaN")

    def clear(self) -> None:
        """This waits for the device, or a copy that is under way would report the mismatch again."""
        self.reports += 1
        self._word.fill_(_NONE)
        if self._word.is_cuda:
            torch.cuda.synchronize(self._word.device)
        self._host_word.fill_(_NONE)
