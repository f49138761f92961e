"""FlashAttention-2's rotary embedding."""

import torch
from torch import Tensor

from ..._rotation import Rotation, locate
from ..._sequences import Sequences, require_one_each

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turns ``[B, S, H, D]``, or ``[total, H, D]`` with boundaries, by tables of ``[positions, pairs]``."""
    rotation, layout = Rotation(cos, sin, interleaved), Sequences(cu_seqlens)
    layout.check("x", x)
    rows = layout.packed(x)
    sequences, places = locate(layout.edges(x), torch.arange(len(rows), device=x.device))
    reach = x.shape[1] if cu_seqlens is None else max_seqlen or 0
    if isinstance(seqlen_offsets, Tensor):
        require_one_each("seqlen_offsets", seqlen_offsets, layout.count(x))
        seqlen_offsets = seqlen_offsets[sequences]
    else:
        reach += seqlen_offsets
    if reach > len(cos):
        raise ValueError(f"cos: has {len(cos)} positions; expected at least {reach}")
    out = rotation.apply(rows.clone() if inplace else rows, places + seqlen_offsets).view(x.shape)
    return x.copy_(out) if inplace else out


apply_rotary_emb_func = apply_rotary_emb
