"""What ``store`` receives under Ulysses: the rows of all ranks, in order, of this rank's heads."""

from collections.abc import Container

import torch
from torch import Tensor

from .._cache import KV
from ._all_to_all import tensor_in
from ._heads import whole_heads
from ._problems import Problems, ReplicatedKV, ReplicatedKVs


def _replicated_piece(problems: Problems, stream: int, whole: ReplicatedKV) -> KV:
    geometry = problems.layout.geometry
    heads = whole_heads(geometry.key_heads, geometry.ulysses_size, geometry.shard)
    k, v = (
        x.detach()[:, :, heads.start : heads.stop].clone(memory_format=torch.contiguous_format)
        for x in (whole.k, whole.v)
    )
    mask = None if whole.mask is None else whole.mask.to(torch.bool, copy=True)
    return KV(k, v, key_mask=mask, dense=problems.dense[stream])


def _sharded_piece(problems: Problems, stream: int, keys: Tensor, key_mask: Tensor | None) -> KV:
    layout, geometry = problems.layout, problems.layout.geometry
    heads = whole_heads(geometry.key_heads, geometry.ulysses_size, geometry.shard)
    shape = geometry.samples, sum(geometry.key_lengths[stream]), len(heads)
    k, v = (
        keys.new_empty((*shape, width), dtype=geometry.dtype)
        for width in (geometry.head_dim, geometry.value_dim)
    )
    for (own, _), pieces in zip(layout.blocks, layout.keys_by_stream, strict=True):
        views = [(piece.k, piece.v) for piece in pieces if piece.stream == stream]
        for kept, parts in zip((k, v), zip(*views, strict=True), strict=False):
            rows = [tensor_in(keys, view, geometry.dtype) for view in parts]
            joined = rows[0] if len(rows) == 1 else torch.cat(rows, 1)
            kept[:, :, own.start - heads.start : own.stop - heads.start] = joined
    if key_mask is not None:  # A rank with no heads has no pieces, but its mask must equal the others'.
        lengths = [rows for shard in zip(*geometry.key_lengths, strict=True) for rows in shard]
        key_mask = torch.cat(key_mask.split(lengths, 1)[stream :: len(geometry.key_lengths)], 1).bool()
    return KV(k, v, key_mask=key_mask, dense=problems.dense[stream])


def kept_pieces(
    streams: list[int], problems: Problems, keys: Tensor, replicated: ReplicatedKVs, masked: Container[int]
) -> list[KV]:
    """Compact copies. ``keys`` is the working buffer, and the ``masked`` streams have a key mask."""
    return [
        _replicated_piece(problems, stream, replicated[stream])
        if stream in replicated
        else _sharded_piece(problems, stream, keys, problems.key_mask if stream in masked else None)
        for stream in streams
    ]
