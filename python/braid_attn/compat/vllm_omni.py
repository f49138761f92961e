"""An attention backend for vllm-omni's diffusion models. Importing it needs vllm-omni."""

from typing import Any

import torch
from torch import Tensor
from vllm_omni.diffusion import forward_context
from vllm_omni.diffusion.attention.backends import abstract

from .._attention import joint_attention
from .._checks import MAX_HEAD_DIM
from .._stream import Stream
from .._varlen import varlen_attention

__all__ = ["BraidBackend", "BraidImpl"]


def _split_mask(mask: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """The key mask or the dense mask that it is."""
    if mask is None or mask.dim() != 2:
        return None, mask if mask is None or mask.dim() != 3 else mask[None]
    return mask.bool(), None


def _joint_stream(query: Tensor, metadata: Any) -> Stream | None:
    """Sequence parallelism joins these rows to the others beforehand, yet leaves them in the metadata."""
    tensors = metadata.joint_query, metadata.joint_key, metadata.joint_value
    if all(x is None for x in tensors):
        return None
    if any(x is None for x in tensors):
        raise ValueError("joint_query, joint_key, joint_value: some are None; expected all or none of them")
    if metadata.joint_strategy not in ("front", "rear"):
        raise ValueError(f"joint_strategy: got {metadata.joint_strategy!r}; expected 'front' or 'rear'")
    is_parallel = (
        forward_context.is_forward_context_available() and forward_context.get_forward_context().sp_active
    )
    if is_parallel or metadata.joint_query.shape[2] != query.shape[2]:
        return None
    key_mask, dense_mask = _split_mask(metadata.joint_attn_mask)
    if dense_mask is not None:
        raise ValueError(
            f"joint_attn_mask: has shape {list(metadata.joint_attn_mask.shape)}; expected [B, S]"
        )
    return Stream(*tensors, key_mask=key_mask)


class BraidImpl(abstract.AttentionImpl):  # type: ignore[misc]
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        softmax_scale: float,
        causal: bool = False,
        *_: Any,
        **options: Any,
    ) -> None:
        if settings := options.get("backend_kwargs"):
            raise ValueError(f"backend_kwargs: got {', '.join(settings)}; Braid's backend takes none")
        self._scale = softmax_scale
        self._causal = causal

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any = None) -> Tensor:
        """On ``[B, S, H, D]``. The result has the joint rows too, where ``joint_strategy`` puts them."""
        metadata = attn_metadata or abstract.AttentionMetadata()
        key_mask, mask = _split_mask(metadata.attn_mask)
        if metadata.full_attn_spans is not None and mask is None:
            raise NotImplementedError("full_attn_spans: Braid's backend takes them only as a 4-D attn_mask")
        joint = _joint_stream(query, metadata)
        if "cu_seqlens_q" in metadata.extra or "cu_seqlens_k" in metadata.extra:
            if joint is not None:
                raise NotImplementedError(
                    "joint_query: came with cu_seqlens; Braid's backend takes only one of them"
                )
            q, k, v = (x.flatten(0, 1) for x in (query, key, value))
            boundaries = metadata.extra.get("cu_seqlens_q"), metadata.extra.get("cu_seqlens_k")
            out = varlen_attention(q, k, v, *boundaries, causal=self._causal, scale=self._scale)
            return torch.unflatten(out, 0, query.shape[:2])

        streams = [Stream(query, key, value, key_mask=key_mask)]
        if joint is not None:
            streams.insert(0 if metadata.joint_strategy == "front" else 1, joint)
        outs = joint_attention(streams, mask=mask, causal=self._causal, scale=self._scale)
        return outs[0] if joint is None else torch.cat(outs, 1)


class BraidBackend(abstract.AttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_name() -> str:
        return "BRAID"

    @staticmethod
    def get_impl_cls() -> type[BraidImpl]:
        return BraidImpl

    @staticmethod
    def get_metadata_cls() -> Any:
        return abstract.AttentionMetadata

    @staticmethod
    def get_builder_cls() -> None:
        return None

    @staticmethod
    def get_supported_head_sizes() -> list[int]:
        return list(range(1, MAX_HEAD_DIM + 1))

    @classmethod
    def supports_attention_mask(cls, attention_spec: object = None) -> bool:
        return True

    @classmethod
    def supports_multi_doc_packed_varlen(cls) -> bool:
        return True
