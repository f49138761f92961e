"""The calls in which torch's attention is faster than Braid's, and which the stand-ins so leave to torch."""

import os
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._interception import in_forward_mode
from .._torch_compat import constant_in_graphs, has_amx
from ._sdpa_support import Arguments, dtype_under_autocast, is_causal_bias, needs_gradient

Hardware = Literal["GPU", "GPU other than Hopper", "CPU", "CPU with AMX"]

_16_BITS = torch.bfloat16, torch.float16


class SlowCase(NamedTuple):
    hardware: Hardware
    dtypes: tuple[torch.dtype, ...]
    min_head_dim: int = 0
    only_with_gradients: bool = False

    @property
    def reason(self) -> str:
        dtypes = " or ".join([str(dtype).removeprefix("torch.") for dtype in self.dtypes])
        channels = f" above {self.min_head_dim - 1} channels" if self.min_head_dim else ""
        gradients = " with gradients" if self.only_with_gradients else ""
        return f"torch is faster on a {self.hardware} in {dtypes}{channels}{gradients}"


# The first that fits counts. docs/benchmarks.md has the measurements.
SLOW_CASES = (
    SlowCase("GPU", (torch.float32,), 129),
    SlowCase("GPU", _16_BITS, 257, only_with_gradients=True),
    SlowCase("GPU other than Hopper", (torch.float32,)),
    SlowCase("GPU other than Hopper", _16_BITS, 257),
    SlowCase("GPU other than Hopper", _16_BITS, only_with_gradients=True),
    SlowCase("CPU with AMX", (torch.bfloat16,)),
)


def _is_a(device: torch.device, hardware: Hardware) -> bool:
    if device.type == "cuda":
        return hardware == "GPU" or (
            hardware == "GPU other than Hopper" and torch.cuda.get_device_capability(device) != (9, 0)
        )
    return device.type == "cpu" and (hardware == "CPU" or (hardware == "CPU with AMX" and has_amx()))


@constant_in_graphs
def _applies_on(device: torch.device, hardware: Hardware) -> bool:
    setting = os.environ.get("BRAID_STAND_INS") or "auto"
    if setting not in ("auto", "always"):
        raise ValueError(f"BRAID_STAND_INS: is {setting!r}; expected auto or always")
    return setting == "auto" and _is_a(device, hardware)


def slow_case(x: Tensor, head_dim: int, has_gradients: Callable[[], bool]) -> str | None:
    """The reason to leave exact attention on tensors like ``x`` to torch, or None."""
    dtype = dtype_under_autocast(x)
    for case in SLOW_CASES:
        if (
            head_dim >= case.min_head_dim
            and dtype in case.dtypes
            and x.is_cuda == case.hardware.startswith("GPU")  # This spares most calls the slower tests.
            and (not case.only_with_gradients or has_gradients())
            and _applies_on(x.device, case.hardware)
        ):
            return None if in_forward_mode() else case.reason  # torch's fused kernels have none.
    return None


def slow_call(call: Arguments) -> str | None:
    """The same for a call that `unsupported` has let through."""
    q, k, v, mask = call.query, call.key, call.value, call.attn_mask
    tensors = (q, k, v) if mask is None or is_causal_bias(mask) else (q, k, v, mask)
    return slow_case(q, max(q.shape[-1], v.shape[-1]), lambda: needs_gradient(tensors))
