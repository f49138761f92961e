"""The other attention kernels that Braid is timed beside. Each takes and gives ``[B, S, H, D]``."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .comparison import Calls

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Peer:
    name: str
    attend: Attend | None  # None if it is not installed.
    likes_heads_first: bool = False
    attend_varlen: Callable[..., Tensor] | None = None  # As flash_attn_varlen_func.

    def calls(self, q: Tensor, k: Tensor, v: Tensor) -> list[Callable[[], Tensor]]:
        """One for each memory layout that may suit it, or none if it is not installed."""
        if self.attend is None:
            return []
        layouts = [(q, k, v), map(heads_first_copy, (q, k, v))] if self.likes_heads_first else [(q, k, v)]
        return [partial(self.attend, *layout) for layout in layouts]


def heads_first_copy(x: Tensor) -> Tensor:
    """Still ``[B, S, H, D]``, but ``[B, H, S, D]`` in memory."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _on_heads_first(attend: Attend) -> Attend:
    return lambda q, k, v: attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


any_sdpa = _on_heads_first(torch.nn.functional.scaled_dot_product_attention)


def _sdpa(name: str, backend: SDPBackend, mask: Tensor | None = None, *, causal: bool = False) -> Peer:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)

    return Peer(name, _on_heads_first(attend), likes_heads_first=True)


def _output_of(function: Callable[..., Tensor], *arguments: object) -> Tensor:
    result = function(*arguments)
    return result[0] if isinstance(result, tuple) else result


def _flash(name: str, *modules: str) -> Peer:
    """From the first of ``modules`` that imports."""
    for path in modules:
        try:
            module = importlib.import_module(path)
        except ImportError:
            continue
        varlen = partial(_output_of, module.flash_attn_varlen_func)
        return Peer(name, partial(_output_of, module.flash_attn_func), attend_varlen=varlen)
    return Peer(name, None)


def flash3() -> Peer:
    return _flash("FlashAttention-3", "flash_attn_interface", "fa3_fwd_interface")


def masked_sdpa(mask: Tensor) -> Peer:
    if mask.is_cpu:
        return _sdpa("torch flash with a mask", SDPBackend.FLASH_ATTENTION, mask)
    return _sdpa("cuDNN with a mask", SDPBackend.CUDNN_ATTENTION, mask)


def causal_sdpa(device: torch.device) -> Peer:
    if device.type == "cpu":
        return _sdpa("torch flash", SDPBackend.FLASH_ATTENTION, causal=True)
    return _sdpa("cuDNN", SDPBackend.CUDNN_ATTENTION, causal=True)


def flex(sees: Callable[[Tensor, Tensor], Tensor], rows: int, device: torch.device) -> Peer:
    """``sees(query, key)`` is the mask."""
    if device.type == "cpu":
        return Peer("flex_attention", None)
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    blocks = create_block_mask(lambda _b, _h, q, k: sees(q, k), None, None, rows, rows, device=str(device))
    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)
    attend = _on_heads_first(partial(compiled, block_mask=blocks))
    return Peer("flex_attention", attend, likes_heads_first=True)


def flex_on_lists(indices: Tensor, block: int, rows: int) -> Peer:
    """Its mask is made here, once, from ``[B, H, query blocks, K]`` lists with no repeats."""
    if indices.is_cpu:
        return Peer("flex_attention", None)
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    *_, blocks, kept = indices.shape
    padded = torch.nn.functional.pad(indices.sort().values.int(), (0, blocks - kept))
    counts = torch.full_like(padded[..., 0], kept)
    mask = BlockMask.from_kv_blocks(  # All are "full" blocks, for which it evaluates no mask.
        torch.zeros_like(counts), padded, counts, padded, BLOCK_SIZE=block, seq_lengths=(rows, rows)
    )
    options = None if block == 128 else {"BLOCK_M": block, "BLOCK_N": block, "num_warps": 4}
    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)
    attend = _on_heads_first(partial(compiled, block_mask=mask, kernel_options=options))
    return Peer("flex_attention", attend, likes_heads_first=True)


def peers(device: torch.device) -> list[Peer]:
    """The peers that take no mask, the strongest first."""
    torch_flash = _sdpa("torch flash", SDPBackend.FLASH_ATTENTION)
    if device.type == "cpu":
        return [torch_flash]
    return [
        flash3(),
        _sdpa("cuDNN", SDPBackend.CUDNN_ATTENTION),
        _flash("FlashAttention-2", "flash_attn"),
        torch_flash,
        _sdpa("torch memory-efficient", SDPBackend.EFFICIENT_ATTENTION),
    ]


def sparse_peers(share: float, device: torch.device) -> list[Peer]:
    """Training-free sparse attention, in comfy-kitchen's kernels."""
    variants: dict[str, dict[str, int]] = {"Sol-Attn": {}, "Spark-Attn": {"key_order_from": 0}}
    if device.type == "cpu" or importlib.util.find_spec("comfy_kitchen") is None:
        return [Peer(name, None) for name in variants]
    sol_attn = importlib.import_module("comfy_kitchen").sol_attn
    return [Peer(name, partial(sol_attn, topk_ratio=share, **options)) for name, options in variants.items()]


def int8_peer() -> Peer:
    name = "comfy-kitchen, INT8"
    if importlib.util.find_spec("comfy_kitchen") is None:
        return Peer(name, None)
    return Peer(
        name, _on_heads_first(importlib.import_module("comfy_kitchen").int8_attention), likes_heads_first=True
    )


def after_steps(
    steps: Callable[..., Any],
    baselines: list[Peer],
    variants: Callable[[Attend, Callable[..., Any]], list[Any]],
) -> Calls:
    """Each baseline after PyTorch's ``steps``, eager and compiled. ``variants`` makes its calls."""
    modes = {"eager": steps, "compiled": torch.compile(steps, fullgraph=True, dynamic=False)}
    return {
        f"{mode} + {peer.name}": variants(peer.attend, run) if peer.attend else []
        for mode, run in modes.items()
        for peer in baselines
    }
