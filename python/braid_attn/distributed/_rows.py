"""Rows that are divided among ranks, and brought together again."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._transforms import Rope
from ._team import Lane, Mesh, Spread, Team


def divide(rows: int, shards: int) -> list[int]:
    """As evenly as can be, with the longer shards first."""
    return [(rows + shards - 1 - shard) // shards for shard in range(shards)]


def rows_of(shard: int, lengths: Sequence[int]) -> slice:
    start = sum(lengths[:shard])
    return slice(start, start + lengths[shard])


def cut_rope(rope: Rope | None, rows: slice) -> Rope | None:
    if rope is None:
        return None
    index = (rows,) if rope.cos.dim() == 2 else (slice(None), rows)
    return Rope(rope.cos[index], rope.sin[index], rope.layout)


def cut_mask(mask: Tensor | None, rows: slice) -> Tensor | None:
    return None if mask is None else mask[:, rows]


def gather_within(team: Team, x: Tensor, lengths: Sequence[int]) -> Tensor:
    """The rows of all the team's ranks, along the first axis."""
    if team.size == 1:
        return x
    lane = _lane(team, x, lengths)
    copies = x.expand(team.size, *x.shape).contiguous().view(-1)
    return team.exchange(copies, x.new_empty(lane.received.stop), [lane])().view(sum(lengths), *x.shape[1:])


def _sum_within(team: Team, x: Tensor, lengths: Sequence[int]) -> Tensor:
    if team.size == 1:
        return x
    copies, whole = _lane(team, x, lengths)
    arrival = team.exchange(x.contiguous().view(-1), x.new_empty(copies.stop), [Lane(whole, copies)])
    parts = arrival().view(team.size, lengths[team.rank], *x.shape[1:])
    return parts.sum(0, dtype=x.dtype)  # Despite autocast.


def _lane(team: Team, x: Tensor, lengths: Sequence[int]) -> Lane:
    sizes = [rows * math.prod(x.shape[1:]) for rows in lengths]
    return Lane(Spread(0, [sizes[team.rank]] * team.size), Spread(0, sizes))


def _by_team(mesh: Mesh, lengths: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
    """The rows of each rank in this rank's Ulysses group, and of each such group."""
    groups = [lengths[first : first + mesh.ulysses.size] for first in range(0, mesh.size, mesh.ulysses.size)]
    return groups[mesh.ring.rank], [sum(group) for group in groups]


def gather(mesh: Mesh, x: Tensor, dim: int, lengths: Sequence[int]) -> Tensor:
    """The rows of all shards, along ``dim``, in a contiguous tensor of its own."""
    inner, outer = _by_team(mesh, lengths)
    rows = gather_within(mesh.ring, gather_within(mesh.ulysses, x.movedim(dim, 0), inner), outer)
    return rows.movedim(0, dim).clone(memory_format=torch.contiguous_format)


def gather_backward(mesh: Mesh, gradient: Tensor, dim: int, lengths: Sequence[int]) -> Tensor:
    """Each rank's copy is a use of its own, so this rank's rows get the sum over all ranks."""
    inner, outer = _by_team(mesh, lengths)
    rows = _sum_within(mesh.ulysses, _sum_within(mesh.ring, gradient.movedim(dim, 0), outer), inner)
    return rows.movedim(0, dim)
