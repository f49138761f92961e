"""What must happen on every rank when their values differ, on each of the ways that they are compared."""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import reference
from braid_attn.distributed import _comparison
from conftest import NEEDS_GPU, Backend


@dataclasses.dataclass(frozen=True)
class Route:
    backend: Backend
    is_deferred: bool  # Values are compared on the device, and the host learns of it later.

    def install(self):
        """In a rank's own process. The CPU then stands in for a GPU."""
        if self.is_deferred:
            _comparison.is_host = lambda device: device.type == "cpu" and self.backend.device == "cuda"

    def require_loud(self, good_call, bad_calls, kind=ValueError):
        """Each call returns a list of tensors. Each bad one comes with the text of its error."""
        want = good_call()
        for bad_call, text in bad_calls:
            self._require_error(good_call, bad_call, text, kind)
            for got, wanted in zip(good_call(), want, strict=True):
                assert reference.error(got, wanted) <= self.tolerance

    def _require_error(self, good_call, bad_call, text, kind):
        if self.is_deferred:
            with _verdict_in_flight():
                results = bad_call()
                assert results
                assert all(x.isnan().all() for x in results), text
            # One rank's word is enough.
            with (
                _verdict_in_flight() if dist.get_rank() != 1 else contextlib.nullcontext(),
                pytest.raises(kind, match=f"{text}.* in an earlier call"),
            ):
                good_call()
        else:
            with pytest.raises(kind, match=text):
                bad_call()

    @property
    def tolerance(self):
        """Between two runs. A GPU sums gradients in no fixed order."""
        return 0.03 if self.backend.device == "cuda" else 1e-5


def _verdict_in_flight():
    return mock.patch.object(_comparison.DeviceComparison, "mismatch", return_value=None)


CPU = Backend("cpu", torch.float32)
on_each_route = pytest.mark.parametrize(
    "route",
    [
        pytest.param(Route(CPU, is_deferred=False), id="gloo"),
        pytest.param(Route(CPU, is_deferred=True), id="gloo-deferred"),
        pytest.param(Route(Backend("cuda", torch.bfloat16), is_deferred=True), id="nccl", marks=NEEDS_GPU),
    ],
)


def nudged(x):
    """Differs from `x` in one bit of its last element."""
    x = x.detach().clone(memory_format=torch.contiguous_format)
    x.view(-1)[-1:].view(torch.uint8)[0] ^= 1
    return x
