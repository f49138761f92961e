"""Reads the tables of RoPE and the masks as the models lay them out."""

from __future__ import annotations

from torch import Tensor

from ..._transforms import Rope
from .._processor import (
    UnsupportedError,
)


def doubled_rope(
    tables: tuple[Tensor, Tensor] | None, states: Tensor, rows: slice = slice(None)
) -> Rope | None:
    """From tables that hold each angle twice."""
    if tables is None:
        return None
    cos, sin = tables
    if cos.device != states.device or sin.device != states.device:
        cos, sin = cos.to(states.device), sin.to(states.device)
    return Rope(cos[rows, ::2], sin[rows, ::2])


def repeated_rope(tables: tuple[Tensor, Tensor] | None, states: Tensor) -> Rope | None:
    """From tables that hold all the angles, and then all of them again."""
    if tables is None:
        return None
    cos, sin = (table.to(states.device)[:, : table.shape[1] // 2] for table in tables)
    return Rope(cos, sin, "half")


def mask_for_all_heads(mask: Tensor | None, samples: int) -> Tensor | None:
    """What diffusers' ``prepare_attention_mask`` gives, without a copy for each head."""
    if mask is None:
        return None
    if mask.dim() < 2 or mask.shape[0] != samples or mask.shape[1:-2].numel() != 1:
        raise UnsupportedError("the mask has other samples than its input, or an axis of heads")
    return mask.reshape(samples, 1, -1, mask.shape[-1])
