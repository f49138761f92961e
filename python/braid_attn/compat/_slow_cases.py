"""The calls in which torch's attention is faster than Braid's, and which the stand-ins so leave to torch."""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._interception import in_forward_mode
from .._torch_compat import constant_in_graphs, has_amx
from ._sdpa_support import Arguments, dtype_under_autocast, needs_gradient

_16_BITS = torch.bfloat16, torch.float16


class SlowCase(NamedTuple):
    description: str
    device_type: str
    dtypes: tuple[torch.dtype, ...]
    min_head_dim: int = 0
    only_with_gradients: bool = False
    only_with_amx: bool = False

    @property
    def reason(self) -> str:
        return f"torch is faster {self.description}"


# The first that fits counts. docs/benchmarks.md has the measurements.
SLOW_CASES = (
    SlowCase("in fp32 on a GPU above 128 channels", "cuda", (torch.float32,), 129),
    SlowCase("in fp32 on a GPU with gradients", "cuda", (torch.float32,), only_with_gradients=True),
    SlowCase("on a GPU above 128 channels with gradients", "cuda", _16_BITS, 129, only_with_gradients=True),
    SlowCase("in bf16 on a CPU with AMX", "cpu", (torch.bfloat16,), only_with_amx=True),
)


@constant_in_graphs
def _applies_here(only_with_amx: bool) -> bool:
    setting = os.environ.get("BRAID_STAND_INS") or "auto"
    if setting not in ("auto", "always"):
        raise ValueError(f"BRAID_STAND_INS: is {setting!r}; expected auto or always")
    return setting == "auto" and (has_amx() or not only_with_amx)


def slow_case(x: Tensor, head_dim: int, has_gradients: Callable[[], bool]) -> str | None:
    """The reason to leave exact attention on tensors like ``x`` to torch, or None."""
    dtype = dtype_under_autocast(x)
    for case in SLOW_CASES:
        if (
            head_dim >= case.min_head_dim
            and dtype in case.dtypes
            and x.is_cuda == (case.device_type == "cuda")
            and (not case.only_with_gradients or has_gradients())
            and _applies_here(case.only_with_amx)
        ):
            return None if in_forward_mode() else case.reason  # torch's fused kernels have none.
    return None


def slow_call(call: Arguments) -> str | None:
    """The same for a call that `unsupported` has let through."""
    q, k, v = call.query, call.key, call.value
    return slow_case(q, max(q.shape[-1], v.shape[-1]), lambda: needs_gradient((q, k, v)))
