"""The metadata and tensors that ranks compare in the header of an attention call."""

from __future__ import annotations

import ctypes
import hashlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._block_mask import BlockMask
from .._cache import KV
from .._stream import Stream, ropes_of
from .._transforms import LayerNorm
from ._arguments import ShardLengths
from ._head_groups import requested_groups
from ._header import Metadata
from ._request import Request


class ShardInfo(NamedTuple):
    """The shard lengths and the presence of row masks, which each rank must learn from the others."""

    lengths: ShardLengths
    masks_queries: bool
    masked_keys: list[int]  # The sharded streams that have a key mask.

    @classmethod
    def of(cls, request: Request) -> ShardInfo:
        """Describes only this rank's shard."""
        kinds = list(zip(request.streams, request.replicated, strict=True))
        return cls(
            [None if replicated else [(s.q.shape[1], s.k.shape[1])] for s, replicated in kinds],
            any(stream.query_mask is not None for stream in request.streams),
            [
                index
                for index, (s, replicated) in enumerate(kinds)
                if s.key_mask is not None and not replicated
            ],
        )

    @classmethod
    def joined(cls, parts: list[Any]) -> ShardInfo:
        """Combines the `ShardInfo` of all shards, which ``parts`` holds as JSON."""
        by_shard, masks_queries, masked_keys = zip(*parts, strict=True)
        lengths: ShardLengths = [
            None if shards[0] is None else [(queries, keys) for [(queries, keys)] in shards]
            for shards in zip(*by_shard, strict=True)
        ]
        return cls(lengths, any(masks_queries), sorted(set().union(*masked_keys)))

    def require_lengths(self, lengths: ShardLengths, shard: int) -> None:
        """Checks the caller's ``shard_lengths`` against this object, which describes only ``shard``."""
        for index, (given, found) in enumerate(zip(lengths, self.lengths, strict=True)):
            if given is not None and found is not None and given[shard] != found[0]:
                raise ValueError(
                    f"shard_lengths: gives shard {shard} of stream {index} {given[shard][0]} queries and "
                    f"{given[shard][1]} keys, but this rank has {found[0][0]} and {found[0][1]}"
                )


def _checksum(table: Tensor) -> str:
    _native.measure_mask(table)  # This raises unless the table is valid and on the CPU.
    return hashlib.blake2b(ctypes.string_at(table.data_ptr(), table.nbytes), digest_size=8).hexdigest()


def metadata_of(request: Request, differentiates: bool) -> Metadata:
    first = request.streams[0]
    samples, _, heads, head_dim = first.q.shape
    kinds = list(zip(request.streams, request.replicated, strict=True))
    metadata = {
        "q: the dtype": str(first.q.dtype),
        "q: the device": first.q.device.type,
        "q: [B, H, D]": [samples, heads, head_dim],
        "k: the number of heads": first.k.shape[2],
        "v: the head dim": first.v.shape[3],
        "streams: the number": len(kinds),
        "replicated: the list": [index for index, (_, replicated) in enumerate(kinds) if replicated],
        "replicated: [Sq, Sk]": [[s.q.shape[1], s.k.shape[1]] for s, replicated in kinds if replicated],
        "mask: the checksum": [_checksum(table) for table in request.ranges],
        "causal: the value": request.causal,
        "scale: the value": head_dim**-0.5 if request.scale is None else request.scale,
        "transport: the value": request.transport,
        "precision: the value": request.precision,
        "q, k, v: the need for a gradient": differentiates,
        "BRAID_ULYSSES_GROUPS: the value": requested_groups(),
        "sparse: the value": request.sparse,
        "past: the number of pieces": len(request.past),
        "store: the list of streams to keep": request.kept_streams() if request.stores else None,
    }
    if request.sparse is not None or request.stores:
        metadata["dense: the value for each stream"] = [bool(stream.dense) for stream in request.streams]
    if (mask := request.block_mask) is not None:
        metadata["mask: [block, key_blocks]"] = [[*mask.block], mask.key_blocks]
        metadata["mask.indices: the shape"] = [*mask.indices.shape]
    for index, piece in enumerate(request.past):
        metadata[f"past piece {index}: [rows, dense]"] = [piece.k.shape[1], bool(piece.dense)]
        if (shift := piece.shift) is not None:
            metadata[f"shift of past piece {index}: [layout, pairs]"] = [shift.layout, shift.cos.shape[-1]]
    for index, stream in enumerate(request.streams):
        for side, norm, rope in zip("qk", (stream.q_norm, stream.k_norm), ropes_of(stream), strict=True):
            if norm is not None:
                kind = "LayerNorm" if isinstance(norm, LayerNorm) else "RMSNorm"
                metadata[f"{side}_norm of stream {index}: [kind, eps]"] = [kind, float(norm.eps)]
            if rope is not None:
                name = f"rope of {side} of stream {index}"
                metadata[f"{name}: [layout, pairs]"] = [rope.layout, rope.cos.shape[-1]]
    return metadata


def values_of(request: Request) -> dict[str, Tensor]:
    """The tensors that are whole on every rank."""
    values: dict[str, Tensor | None] = {}
    for index, (stream, replicated) in enumerate(zip(request.streams, request.replicated, strict=True)):
        own = _replicated_values(stream) if replicated else {}
        for name, norm in (("q_norm", stream.q_norm), ("k_norm", stream.k_norm)):
            if norm is not None:
                own[f"{name}.weight"] = norm.weight
                own[f"{name}.bias"] = norm.bias if isinstance(norm, LayerNorm) else None
        values |= {f"{name} of {'replicated ' * replicated}stream {index}": x for name, x in own.items()}
    for index, piece in enumerate(request.past):
        values |= {f"{name} of past piece {index}": x for name, x in _past_values(piece).items()}
    if request.block_mask is not None:
        values |= _block_values(request.block_mask)
    return {name: x for name, x in values.items() if x is not None}


def _past_values(piece: KV) -> dict[str, Tensor | None]:
    """Only what has no axis of heads is the same on all ranks."""
    values: dict[str, Tensor | None] = {}
    if piece.key_mask is not None:
        values["key_mask"] = piece.key_mask.bool().expand(piece.k.shape[:2])
    if piece.shift is not None and piece.shift.cos.dim() < 4:
        values |= {"shift.cos": piece.shift.cos, "shift.sin": piece.shift.sin}
    return values


def _block_values(mask: BlockMask) -> dict[str, Tensor | None]:
    """The entries that do not count may hold anything."""
    indices, counts = mask.indices, mask.counts
    if counts is not None:
        indices = indices.where(torch.arange(indices.shape[3], device=counts.device) < counts[..., None], 0)
    return {"mask.counts": counts, "mask.indices": indices}


def _replicated_values(stream: Stream) -> dict[str, Tensor | None]:
    """Hidden rows may hold anything, and a mask counts by its meaning, whatever its form."""
    values: dict[str, Tensor | None] = {}
    q_rope, k_rope = ropes_of(stream)
    for mask_name, names, rope in (("query_mask", "q", q_rope), ("key_mask", "kv", k_rope)):
        rows, mask = [getattr(stream, name).detach() for name in names], getattr(stream, mask_name)
        if mask is not None:
            values[mask_name] = mask = mask.bool().expand(rows[0].shape[:2])
            rows = [torch.where(mask[:, :, None, None], x, 0) for x in rows]
        values |= zip(names, rows, strict=True)
        if rope is not None:
            values |= {f"rope.cos of {names[0]}": rope.cos, f"rope.sin of {names[0]}": rope.sin}
    return values
