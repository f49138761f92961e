"""A call of ComfyUI's attention. Its arguments mean what they do in ``attention_pytorch``."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compat._sdpa_support import Arguments, unsupported

_SHAPES = "the shapes do not fit together"
_HIDING_BIAS = -5000  # Models hide a key with -10000, the dtype's least value or -inf.


@dataclass(frozen=True, kw_only=True)
class Call:
    q: Tensor  # [B, Sq, H, D]
    k: Tensor  # [B, Sk, Hk, D], like v.
    v: Tensor
    mask: Tensor | None  # It broadcasts to [B, H, Sq, Sk].
    scale: float | None
    wants_full_precision: bool
    returns_heads_first: bool
    transformer_options: Mapping[str, Any]

    @property
    def rows(self) -> int:
        return self.q.shape[1]

    def as_torch(self) -> Arguments:
        q, k, v = (x.transpose(1, 2) for x in (self.q, self.k, self.v))
        return Arguments(q, k, v, self.mask, scale=self.scale, enable_gqa=True)

    def unsupported(self, precision: str) -> str | None:
        return unsupported(self.as_torch(), precision)

    def key_mask(self) -> Tensor | None:
        """The mask as a bool ``[B|1, Sk]``, or None if it does more than hide whole keys.

        For an additive mask, this waits for the device.
        """
        if self.mask is None or self.mask.shape[1:] != (1, 1, self.k.shape[1]):
            return None
        row = self.mask[:, 0, 0]
        if row.dtype == torch.bool:
            return row
        visible = row == 0
        # A finite bias on all keys hides none of them.
        return visible if (visible | (row <= _HIDING_BIAS)).all() & visible.any(1).all() else None

    def result(self, out: Tensor) -> Tensor:
        """``[B, Sq, H, D]``, in the shape that the caller has asked for."""
        return out.transpose(1, 2) if self.returns_heads_first else out.flatten(2)


def _split_heads(x: Tensor, head_dim: int) -> Tensor | None:
    """SD3 passes values whose heads are split already."""
    if x.dim() not in (3, 4) or not head_dim or x.shape[2:].numel() % head_dim:
        return None
    return x.reshape(*x.shape[:2], x.shape[2:].numel() // head_dim, head_dim)


def _rows_first(tensors: list[Tensor], heads: int, skip_reshape: bool) -> list[Tensor | None]:
    """As ``[B, S, H, D]``, with None for a tensor that cannot be."""
    if skip_reshape:
        return [x.transpose(1, 2) if x.dim() == 4 else None for x in tensors]
    return [_split_heads(x, tensors[0].shape[2:].numel() // heads) for x in tensors]


def _with_four_axes(mask: Tensor) -> Tensor:
    """Two axes are ``[Sq, Sk]``, and three ``[B, Sq, Sk]``."""
    return mask[None, None] if mask.dim() == 2 else mask[:, None] if mask.dim() == 3 else mask


def read_call(
    q: Any,
    k: Any,
    v: Any,
    heads: int,
    mask: Any = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    low_precision_attention: bool = True,
    transformer_options: Mapping[str, Any] | None = None,
    _inside_attn_wrapper: bool = True,
    **unknown: Any,
) -> Call | str:
    """The call, or the reason why Braid cannot run it.

    Tensors are ``[B, S, H * D]``, or ``[B, H, S, D]`` with ``skip_reshape``.
    """
    if unknown:
        return f"the keyword {min(unknown)} is new to Braid"
    given = [q, k, v] if mask is None else [q, k, v, mask]
    if not all(type(x) is Tensor and x.layout == torch.strided and not x.is_nested for x in given):
        return "an argument is not a plain tensor"
    q, k, v = _rows_first([q, k, v], heads, skip_reshape)
    if q is None or k is None or v is None or k.shape != v.shape:
        return _SHAPES
    if k.shape[0] != q.shape[0] or q.shape[2] != heads or (k.shape[2] != heads and not enable_gqa):
        return _SHAPES
    call = Call(
        q=q,
        k=k,
        v=v,
        mask=None if mask is None else _with_four_axes(mask),
        scale=scale,
        wants_full_precision=attn_precision == torch.float32 or not low_precision_attention,
        returns_heads_first=skip_output_reshape,
        transformer_options=transformer_options or {},
    )
    return call.unsupported("exact") or call
