"""The other attention kernels that Braid is timed beside. Each takes and gives ``[B, S, H, D]``."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Peer:
    name: str
    attend: Attend | None  # None if it is not installed.
    likes_heads_first: bool = False


def _sdpa(name: str, backend: SDPBackend) -> Peer:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
            return torch.nn.functional.scaled_dot_product_attention(*heads_first).transpose(1, 2)

    return Peer(name, attend, likes_heads_first=True)


def _flash(name: str, *modules: str) -> Peer:
    """From the first of ``modules`` that imports."""
    for module in modules:
        try:
            function = importlib.import_module(module).flash_attn_func
        except ImportError:
            continue

        def attend(q: Tensor, k: Tensor, v: Tensor, function: Callable[..., Tensor] = function) -> Tensor:
            result = function(q, k, v)
            return result[0] if isinstance(result, tuple) else result

        return Peer(name, attend)
    return Peer(name, None)


def peers(device: torch.device) -> list[Peer]:
    torch_flash = _sdpa("torch flash", SDPBackend.FLASH_ATTENTION)
    if device.type == "cpu":
        return [torch_flash]
    return [
        _flash("FlashAttention-3", "flash_attn_interface", "fa3_fwd_interface"),
        _sdpa("cuDNN", SDPBackend.CUDNN_ATTENTION),
        _flash("FlashAttention-2", "flash_attn"),
        torch_flash,
    ]
