"""The calls in which torch's attention is faster than Braid's, and which the stand-ins so leave to torch."""

import os
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._checks import MAX_HEAD_DIM
from .._interception import in_forward_mode
from .._torch_compat import constant_in_graphs, has_amx, holds_for_all_sizes
from ._sdpa_support import Arguments, dtype_under_autocast, is_causal_bias, needs_gradient, requires_grad

Hardware = Literal["GPU", "GPU other than Hopper", "CPU", "CPU with AMX"]

_16_BITS = torch.bfloat16, torch.float16


class SlowCase(NamedTuple):
    hardware: Hardware
    dtypes: tuple[torch.dtype, ...]
    min_head_dim: int = 0
    max_head_dim: int = MAX_HEAD_DIM
    only_with_gradients: bool = False

    @property
    def reason(self) -> str:
        dtypes = " or ".join([str(dtype).removeprefix("torch.") for dtype in self.dtypes])
        channels = f" above {self.min_head_dim - 1} channels" if self.min_head_dim else ""
        if self.max_head_dim < MAX_HEAD_DIM:
            channels += f" and below {self.max_head_dim + 1}"
        gradients = " with gradients" if self.only_with_gradients else ""
        return f"torch is faster on a {self.hardware} in {dtypes}{channels}{gradients}"


# The first that fits counts. docs/benchmarks.md has the measurements.
SLOW_CASES = (
    SlowCase("GPU", (torch.float32,), 129),
    SlowCase("GPU", _16_BITS, 129, 255),  # Braid pads them to 256.
    SlowCase("GPU", _16_BITS, 257, only_with_gradients=True),
    SlowCase("GPU other than Hopper", (torch.float32,)),
    SlowCase("GPU other than Hopper", _16_BITS, 257),
    SlowCase("GPU other than Hopper", _16_BITS, only_with_gradients=True),
    SlowCase("CPU with AMX", (torch.bfloat16,)),
)

SHORT_CALL = "torch is faster in a call this short"
ADDITIVE_MASK = "torch is faster on a GPU with this additive mask"

# With few steps in a tile, the kernel waits for its tile scheduler.
_MIN_QUERIES, _MIN_KEYS = 256, 512
_MANY_KEYS = 2048  # Enough under a causal mask, a bias for each pair, or with up to 64 channels.

# Queries x keys x heads x samples x head dim. An H100 takes 0.1 ms for them, and the host nearly as long.
_MIN_PRODUCTS = 2**34

# On a CPU, fewer queries do not fill a panel, and fewer keys do not repay a tile's transposes.
_MIN_CPU_QUERIES, _MIN_CPU_KEYS = 64, 1024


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
            case.min_head_dim <= head_dim <= case.max_head_dim
            and dtype in case.dtypes
            and x.is_cuda == case.hardware.startswith("GPU")  # This spares most calls the slower tests.
            and (not case.only_with_gradients or has_gradients())
            and _applies_on(x.device, case.hardware)
        ):
            return None if in_forward_mode() else case.reason  # torch's fused kernels have none.
    return None


def _torch_fuses(call: Arguments) -> bool:
    """If not, torch holds all the scores in memory."""
    q, k, v = call.query, call.key, call.value
    shares_heads = call.enable_gqa and call.attn_mask is None and dtype_under_autocast(q) in _16_BITS
    axes = 1 if shares_heads else 2
    return all(
        x.dim() == 4 and x.shape[:axes] == q.shape[:axes] and x.stride(3) == 1 and x.shape[3] % 8 == 0
        for x in (q, k, v)
    )


def _is_short_on_cpu(q: Tensor, keys: int) -> bool:
    return holds_for_all_sizes(q.shape[-2] < _MIN_CPU_QUERIES) or holds_for_all_sizes(keys < _MIN_CPU_KEYS)


def _is_short_on_gpu(q: Tensor, keys: int, is_causal: bool) -> bool:
    return (
        holds_for_all_sizes(q.shape[-2] < _MIN_QUERIES)
        or holds_for_all_sizes(keys < (_MANY_KEYS if is_causal or q.shape[-1] <= 64 else _MIN_KEYS))
        or holds_for_all_sizes(q.numel() * keys < _MIN_PRODUCTS)
    )


def _is_slow_bias(bias: Tensor, keys: int, head_dim: int) -> bool:
    if head_dim > 128 or requires_grad([bias]):
        return True
    is_for_each_pair = bias.dim() > 1 and bias.shape[-2] != 1
    return is_for_each_pair and (head_dim < 128 or holds_for_all_sizes(keys < _MANY_KEYS))


def slow_call(call: Arguments, *, in_layer: bool = False) -> str | None:
    """The same for a call that `unsupported` has let through, by its sizes and its mask too.

    Only an enabled layer passes on short calls on a CPU. The drop-ins give `attention`'s own bits there.
    """
    q, k, v = call.query, call.key, call.value
    mask = None if is_causal_bias(call.attn_mask) else call.attn_mask
    keys, head_dim = k.shape[-2], max(q.shape[-1], v.shape[-1])

    def has_gradients() -> bool:
        return needs_gradient((q, k, v) if mask is None else (q, k, v, mask))

    reason = slow_case(q, head_dim, has_gradients)
    if reason is None and not in_forward_mode():
        if _applies_on(q.device, "GPU"):
            if _is_short_on_gpu(q, keys, call.is_causal):
                reason = SHORT_CALL
            elif mask is not None and mask.is_floating_point() and _is_slow_bias(mask, keys, head_dim):
                reason = ADDITIVE_MASK
        elif in_layer and _applies_on(q.device, "CPU") and _is_short_on_cpu(q, keys):
            reason = SHORT_CALL
    return reason if reason is not None and _torch_fuses(call) else None
