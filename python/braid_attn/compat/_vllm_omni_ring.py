"""Runs vllm-omni's ring on Braid's. That ring calls no backend, so its method is wrapped."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._stream import Stream
from ..distributed._communicator import Mesh
from ..distributed._dispatch import attend
from ..distributed._request import Request


def _valid_keys(metadata: Any, keys: int, mesh: Mesh) -> int:
    """How many of this rank's ``keys`` come before the padding. All ranks have as many."""
    valid = None if metadata is None else metadata.extra.get("valid_kv_length")
    if valid is None:
        return keys
    if type(valid) is not int or not 0 < valid <= keys * mesh.size:
        raise ValueError(f"valid_kv_length: got {valid!r}; expected an integer from 1 to {keys * mesh.size}")
    return min(max(valid - keys * mesh.shard, 0), keys)


def _streams(
    query: Tensor, key: Tensor, value: Tensor, metadata: Any, causal: bool, mesh: Mesh
) -> tuple[list[Stream], list[int]]:
    """The streams, and the index of the joint one. ``query`` already has the joint rows."""
    valid, live = _valid_keys(metadata, key.shape[1], mesh), None
    if causal and valid < key.shape[1]:  # Cutting the keys would move the diagonal.
        live = torch.arange(key.shape[1], device=key.device)[None] < valid
    else:
        key, value = key[:, :valid], value[:, :valid]
    if metadata is None or metadata.joint_key is None:
        return [Stream(query, key, value, key_mask=live)], []
    if metadata.joint_strategy not in ("front", "rear", None):
        raise ValueError(f"joint_strategy: got {metadata.joint_strategy!r}; expected 'front' or 'rear'")

    # Unless their place in the sequence matters, joint queries count as this rank's own, as in vllm-omni.
    rows = metadata.joint_query.shape[1] if causal and metadata.joint_query is not None else 0
    mask = getattr(metadata, "joint_attn_mask", None)
    joint = functools.partial(
        Stream, k=metadata.joint_key, v=metadata.joint_value, key_mask=None if mask is None else mask.bool()
    )
    own = functools.partial(Stream, k=key, v=value, key_mask=live)
    if metadata.joint_strategy == "rear":
        edge = query.shape[1] - rows
        return [own(query[:, :edge]), joint(query[:, edge:])], [1]
    return [joint(query[:, :rows]), own(query[:, rows:])], [0]


def on_braids_ring(run_attention: Callable[..., Tensor], slot: str) -> Callable[..., Tensor]:
    """Wraps ``RingParallelAttention.run_attention``. A layer that has another backend keeps its ring."""
    stock = inspect.unwrap(run_attention)

    @functools.wraps(stock)
    def run(
        self: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_metadata: Any,
        softmax_scale: float | None = None,
        causal: bool = False,
    ) -> Tensor:
        if (self.attn_backend_pref or slot).upper() not in (slot, "BRAID"):
            result: Tensor = stock(self, query, key, value, attn_metadata, softmax_scale, causal)
            return result
        mesh = Mesh.of(self._sp_group.ring_group, None)

        def request() -> Request:
            if attn_metadata is not None and attn_metadata.attn_mask is not None:
                raise NotImplementedError("attn_mask: came with vllm-omni's ring, which takes none")
            edges = None if attn_metadata is None else attn_metadata.extra.get("cu_seqlens_k")
            # Two segments with a valid_kv_length are one document and its padding.
            if edges is not None and len(edges) > 2 + (
                attn_metadata.extra.get("valid_kv_length") is not None
            ):
                raise NotImplementedError("cu_seqlens_k: has several documents; vllm-omni's ring takes one")
            # A model may project the joint rows together with a shard, which changes their last bits.
            return Request.of(
                *_streams(query, key, value, attn_metadata, causal, mesh),
                causal=causal,
                scale=softmax_scale,
                transport="exact",
                precision="exact",
                sparse=None,
                compares_values=False,
            )

        outs = [out for out in attend(mesh, request, None) if out.shape[1] > 0 or query.shape[1] == 0]
        return outs[0] if len(outs) == 1 else torch.cat(outs, 1)

    return run
