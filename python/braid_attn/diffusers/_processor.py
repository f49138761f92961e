"""What all of Braid's processors share: from a layer's projections to streams, and from outputs back."""

from dataclasses import dataclass
from typing import Any

import torch
from diffusers.models.normalization import RMSNorm as DiffusersRMSNorm
from torch import Tensor

from .._attention import joint_attention
from .._stream import Stream
from .._transforms import RMSNorm, Rope


@dataclass(frozen=True)
class Branch:
    """The names under which an attention layer keeps one stream's modules."""

    projections: tuple[str, str, str]
    fused_projection: str
    q_norm: str
    k_norm: str


IMAGE = Branch(("to_q", "to_k", "to_v"), "to_qkv", "norm_q", "norm_k")
TEXT = Branch(("add_q_proj", "add_k_proj", "add_v_proj"), "to_added_qkv", "norm_added_q", "norm_added_k")


def require_one_device(processor: Any) -> None:
    """Under context parallelism a rank holds only some keys, and attending to those alone is wrong."""
    if getattr(processor, "_parallel_config", None) is not None:
        raise NotImplementedError(
            "model: uses context parallelism, which Braid's processors do not implement"
        )


def _is_plain_rms_norm(module: torch.nn.Module) -> bool:
    """Whether reading the module's weight is as good as calling it. Offloading, for one, works by hooks."""
    return (
        type(module) in (torch.nn.RMSNorm, DiffusersRMSNorm)
        and module.eps is not None
        and getattr(module, "bias", None) is None
        and not (module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)
    )


def _fuse_norm(module: Any, x: Tensor) -> tuple[Tensor, RMSNorm | None]:
    """``x`` and the norm that it still needs."""
    if module is None:
        return x, None
    if _is_plain_rms_norm(module):
        return x, RMSNorm(module.weight, module.eps)
    return module(x).to(x.dtype), None


class FusedProcessor:
    """The base of processors that hand norm, RoPE and the joining of streams to Braid."""

    # diffusers sets this on the processors that have it.
    _parallel_config = None

    def __init__(self, replaced: object) -> None:
        self.replaced = replaced

    @staticmethod
    def stream(
        attn: Any,
        branch: Branch,
        states: Tensor,
        rope: Rope | None,
        *,
        fused: bool = False,
        key_mask: Tensor | None = None,
    ) -> Stream:
        if fused:
            projected = getattr(attn, branch.fused_projection)(states).chunk(3, dim=-1)
        else:
            projected = [getattr(attn, name)(states) for name in branch.projections]
        # Under tensor parallelism a rank has only some of the heads, so their number is left open.
        q, k, v = (x.unflatten(-1, (-1, attn.inner_dim // attn.heads)) for x in projected)
        q, q_norm = _fuse_norm(getattr(attn, branch.q_norm), q)
        k, k_norm = _fuse_norm(getattr(attn, branch.k_norm), k)
        return Stream(q, k, v, q_norm=q_norm, k_norm=k_norm, rope=rope, key_mask=key_mask)

    def attend(self, streams: list[Stream], mask: Tensor | None) -> list[Tensor]:
        """One ``[B, S, H * D]`` output for each stream."""
        require_one_device(self)
        if mask is not None and mask.dim() == 2:  # To diffusers, that is [B, Sk].
            mask = mask[:, None, None]
        return [out.flatten(2) for out in joint_attention(streams, mask=mask)]

    def attend_and_project(
        self, attn: Any, text: Stream, image: Stream, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """A double block's image and text results, in that order."""
        text_out, image_out = self.attend([text, image], mask)
        for module in attn.to_out:
            image_out = module(image_out)
        return image_out, attn.to_add_out(text_out)
