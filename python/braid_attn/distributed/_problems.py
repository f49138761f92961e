"""The ordinary problems that a rank runs between its transfers: one for each block and ring shard."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._block_mask import BlockMask
from .._cache import KV
from .._checks import require_rows
from .._encoding import Tables, encode_shifts
from .._ops.problem import Problem, ProblemGradients
from .._transforms import Rope
from ._all_to_all import view_in
from ._layout import BlockKeys, KeyPiece, Layout, stream_of
from ._rows import cut_mask

if TYPE_CHECKING:
    from .._native import Operand


class ReplicatedKV(NamedTuple):
    """Keys that every rank has, after their norm and RoPE, with all their heads."""

    k: Tensor
    v: Tensor
    mask: Tensor | None


ReplicatedKVs = Mapping[int, ReplicatedKV]  # By their stream.


class Buffers(NamedTuple):
    """The working buffers of a call, which its backward pass reads again, or those of their gradients."""

    queries: Tensor
    out: Tensor
    keys: Tensor  # One ring shard.
    lses: Sequence[Tensor]  # One for each block, or none.


def _cut_heads(x: Tensor, axis: int, heads: slice) -> Tensor:
    """An axis of one head serves them all."""
    return x if x.shape[axis] == 1 else x[(*[slice(None)] * axis, heads)]


def _cut_shift(shift: Rope | None, heads: slice) -> Rope | None:
    if shift is None or shift.cos.dim() < 4:
        return shift
    return Rope(_cut_heads(shift.cos, 2, heads), _cut_heads(shift.sin, 2, heads), shift.layout)


def block_mask_fields(mask: BlockMask | None, heads: slice) -> dict[str, Any]:
    """The fields of a problem that has these query heads."""
    if mask is None:
        return {}
    return {
        "block_indices": _cut_heads(mask.indices, 1, heads),
        "block_counts": None if mask.counts is None else _cut_heads(mask.counts, 1, heads),
        "block_shape": [*mask.block],
        "key_blocks": mask.key_blocks,
    }


@dataclass(frozen=True)
class Problems:
    """Views stand in for the tensors that lie in buffers."""

    layout: Layout
    _: KW_ONLY
    scale: float | None
    precision: str
    causal: bool
    ranges: list[Tensor]
    block_mask: BlockMask | None
    query_masks: Sequence[Tensor | None]  # For each block.
    key_mask: Tensor | None  # It covers the sharded keys of all ranks.
    dense: Sequence[bool]  # For each stream.
    past: Sequence[KV]  # It has this rank's heads.

    def of(
        self, block: int, keys: BlockKeys, buffers: Buffers, replicated: ReplicatedKVs
    ) -> tuple[Problem, list[Operand], Tables]:
        """One block's problem, with its outputs and LSEs."""
        pieces, heads = self.layout.query_pieces[block], self.layout.blocks[block].heads
        q, outs = self._query_views(block, buffers)
        k, v = self._key_views(block, keys, buffers, replicated)
        key_masks = [
            cut_mask(self.key_mask, each.rows) if isinstance(each, KeyPiece) else replicated[each].mask
            for each in keys.pieces
        ]
        group = self.layout.group
        fields = block_mask_fields(self.block_mask, slice(heads.start * group, heads.stop * group))
        if self.past:
            first = self.layout.blocks[0].heads.start
            own = slice(heads.start - first, heads.stop - first)
            shifts = [_cut_shift(piece.shift, own) for piece in self.past] + [None] * len(k)
            fields["shifts"], fields["shift_layouts"] = encode_shifts(shifts)
            k = [piece.k[:, :, own] for piece in self.past] + k
            v = [piece.v[:, :, own] for piece in self.past] + v
            key_masks = [piece.key_mask for piece in self.past] + key_masks
        if self.layout.sparse is not None:
            fields |= {"sparse": self.layout.sparse, "dense_rows": self._dense_rows(block, keys)}
        problem = Problem(
            q,
            k,
            v,
            tables=[],
            kinds=[],
            eps=[],
            scale=self.scale,
            return_lse=False,
            query_masks=[cut_mask(self.query_masks[block], piece.rows) for piece in pieces],
            key_masks=key_masks,
            causal=self.causal,
            ranges=self.ranges,
            precision=self.precision,
            **fields,
        )
        return problem, outs, [buffers.lses[block][..., each.rows] for each in pieces if buffers.lses]

    def gradients(
        self, block: int, keys: BlockKeys, buffers: Buffers, replicated: ReplicatedKVs
    ) -> ProblemGradients:
        """The arguments hold gradients. The past gets none."""
        (q, outs), (k, v) = (
            self._query_views(block, buffers),
            self._key_views(block, keys, buffers, replicated),
        )
        past = [None] * len(self.past)
        return ProblemGradients(
            outs, (), q, past + k, past + v, (), torch.are_deterministic_algorithms_enabled()
        )

    def callers_tensors(self) -> list[Tensor]:
        """Those that both passes read where the caller has them."""
        tensors = [x for piece in self.past for x in (piece.k, piece.v, piece.key_mask)]
        tensors += encode_shifts(piece.shift for piece in self.past)[0]
        if self.block_mask is not None:
            tensors += self.block_mask.indices, self.block_mask.counts
        return [x for x in tensors if x is not None]

    def _query_views(self, block: int, buffers: Buffers) -> tuple[list[Any], list[Any]]:
        pieces = self.layout.query_pieces[block]
        return (
            [view_in(buffers.queries, piece.q) for piece in pieces],
            [view_in(buffers.out, piece.out) for piece in pieces],
        )

    def _key_views(
        self, block: int, keys: BlockKeys, buffers: Buffers, replicated: ReplicatedKVs
    ) -> tuple[list[Any], list[Any]]:
        heads = self.layout.blocks[block].heads
        own = slice(None), slice(None), slice(heads.start, heads.stop)
        pairs = [
            (view_in(buffers.keys, each.k), view_in(buffers.keys, each.v))
            if isinstance(each, KeyPiece)
            else (replicated[each].k[own], replicated[each].v[own])
            for each in keys.pieces
        ]
        return [k for k, _ in pairs], [v for _, v in pairs]

    def _dense_rows(self, block: int, keys: BlockKeys) -> list[int]:
        flags = [self.dense[piece.stream] for piece in self.layout.query_pieces[block]]
        flags += [piece.dense for piece in self.past] + [self.dense[stream_of(each)] for each in keys.pieces]
        return [bound for dense in flags for bound in require_rows("dense", slice(None if dense else 0))]
