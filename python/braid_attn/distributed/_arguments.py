"""Reads the arguments that come in several forms."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._checks import require, require_integer
from .._stream import Stream

# For each stream, each shard's numbers of queries and of keys; or None, if the stream is replicated.
ShardLengths = list[list[tuple[int, int]] | None]


def _listed(values: Any) -> list[Any]:
    values = values.tolist() if isinstance(values, Tensor) and values.is_cpu else values
    require("shard_lengths", values, (list, tuple), "a list")
    return list(values)


def _read_shard(length: Any) -> tuple[int, int]:
    pair = length if isinstance(length, (list, tuple)) else (length, length)
    counts: list[Any] = [
        n if isinstance(n, (int, torch.SymInt)) else require_integer("shard_lengths", n) for n in pair
    ]
    if len(counts) != 2 or min(counts) < 0:
        raise ValueError(f"shard_lengths: has {length}; expected a number of rows, or a pair (queries, keys)")
    return counts[0], counts[1]


def read_lengths(given: Any, replicated: list[bool], shards: int) -> ShardLengths:
    """``given`` has a list for each stream, or only for the sharded ones, or is the list of the only one."""
    lists = _listed(given)
    if len(lists) > 0 and not any(item is None or isinstance(item, (list, tuple, Tensor)) for item in lists):
        lists = [lists]
    sharded = [index for index, flag in enumerate(replicated) if not flag]
    if len(lists) == len(replicated):
        lists = [lists[index] for index in sharded]
    if len(lists) != len(sharded):
        raise ValueError(
            f"shard_lengths: has {len(lists)} lists; expected {len(sharded)}, one for each sharded stream"
        )

    lengths: ShardLengths = [None] * len(replicated)
    for index, stream in zip(sharded, lists, strict=True):
        lengths[index] = pairs = [_read_shard(length) for length in _listed(stream)]
        if len(pairs) != shards:
            raise ValueError(
                f"shard_lengths: has {len(pairs)} for stream {index}; expected {shards}, one for each rank"
            )
    return lengths


def read_replicated(replicated: Iterable[int | Stream], streams: list[Stream]) -> list[bool]:
    require("replicated", replicated, Iterable, "a list of indices into streams")
    flags = [False] * len(streams)
    for item in replicated:
        if isinstance(item, Stream):
            indices = [index for index, stream in enumerate(streams) if stream is item]
        elif isinstance(item, bool):
            raise TypeError("replicated: got bool; expected indices into streams")
        else:
            number = require_integer("replicated", item)
            indices = [number] if -len(streams) <= number < len(streams) else []
        if not indices:
            given = "another Stream" if isinstance(item, Stream) else item
            raise ValueError(
                f"replicated: has {given}; expected some of the {len(streams)} streams, or their indices"
            )
        for index in indices:
            flags[index] = True
    return flags
