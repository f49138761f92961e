"""What ranks tell each other before a call, so that they all go ahead or all raise."""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._ops.call import range_table
from ._arguments import ShardLengths
from ._request import Request, check_alone
from ._team import Mesh

_REFUSALS = {kind.__name__: kind for kind in (ValueError, TypeError, NotImplementedError)}


class Consensus(NamedTuple):
    """What a rank must know of the others."""

    lengths: ShardLengths
    masks_queries: bool
    masks_keys: bool  # Of the sharded streams.


def _own_part(request: Request) -> Consensus:
    kinds = list(zip(request.streams, request.replicated, strict=True))
    return Consensus(
        [None if replicated else [(s.q.shape[1], s.k.shape[1])] for s, replicated in kinds],
        any(stream.query_mask is not None for stream in request.streams),
        any(stream.key_mask is not None and not replicated for stream, replicated in kinds),
    )


def _checksum(table: Tensor) -> int:
    address, count = range_table(table)
    return zlib.crc32(ctypes.string_at(address, count * table.itemsize))


def _facts(request: Request, differentiates: bool) -> dict[str, Any]:
    """What must be the same on every rank. Each key begins the error for a difference."""
    first = request.streams[0]
    kinds = list(zip(request.streams, request.replicated, strict=True))
    return {
        "q: the dtype": str(first.q.dtype),
        "q: the device": first.q.device.type,
        "q: [B, H, D]": [first.q.shape[0], *first.q.shape[2:]],
        "k: the number of heads": first.k.shape[2],
        "v: the head dim": first.v.shape[3],
        "streams: the number": len(kinds),
        "replicated: the list": [index for index, (_, replicated) in enumerate(kinds) if replicated],
        "replicated: [Sq, Sk]": [[s.q.shape[1], s.k.shape[1]] for s, replicated in kinds if replicated],
        "replicated: having a key mask": [s.key_mask is not None for s, replicated in kinds if replicated],
        "mask: the checksum": [_checksum(table) for table in request.ranges],
        "causal: the value": request.causal,
        "scale: the value": first.q.shape[3] ** -0.5 if request.scale is None else request.scale,
        "transport: the value": request.transport,
        "precision: the value": request.precision,
        "q, k, v: the need for a gradient": differentiates,
    }


def require_same(facts: Sequence[dict[str, Any]]) -> None:
    """``facts`` are those of each shard."""
    for shard, other in enumerate(facts):
        for name in {**facts[0], **other}:
            first, second = facts[0].get(name), other.get(name)
            if first != second:
                kind = TypeError if name.endswith("dtype") else ValueError
                raise kind(
                    f"{name} is {first} on shard 0 but {second} on shard {shard}; all ranks must agree"
                )


def confer(mesh: Mesh, make_request: Callable[[], Request]) -> tuple[Request, bool, Consensus]:
    """Exchanges the headers. If any rank's arguments are bad, or differ from another's, every rank raises."""
    try:
        request = make_request()
        differentiates = check_alone(request, mesh)
        header = {"place": [mesh.shard, mesh.size], "facts": _facts(request, differentiates)}
    except Exception as error:
        mesh.confer({"error": [type(error).__name__, str(error)]})
        raise
    headers = mesh.confer({**header, "part": _own_part(request)})

    for shard, header in enumerate(headers):
        if "error" in header:
            kind, message = header["error"]
            raise _REFUSALS.get(kind, RuntimeError)(f"{message} (on shard {shard})")
    if [header["place"] for header in headers] != [[shard, len(headers)] for shard in range(len(headers))]:
        raise ValueError(
            "ring_group, ulysses_group: do not form a grid; the ranks of a ring must have the same rank in "
            "their Ulysses groups, and the other way round"
        )
    require_same([header["facts"] for header in headers])
    parts = [Consensus(*header["part"]) for header in headers]
    lengths: ShardLengths = [
        None if shards[0] is None else [(queries, keys) for [(queries, keys)] in shards]
        for shards in zip(*(part.lengths for part in parts), strict=True)
    ]
    masks = any(part.masks_queries for part in parts), any(part.masks_keys for part in parts)
    return request, differentiates, Consensus(lengths, *masks)


def assume(request: Request, mesh: Mesh, lengths: ShardLengths) -> Consensus:
    """Takes the caller's word for the other ranks."""
    own = _own_part(request)
    for index, (told, found) in enumerate(zip(lengths, own.lengths, strict=True)):
        if told is not None and found is not None and told[mesh.shard] != found[0]:
            raise ValueError(
                f"shard_lengths: gives shard {mesh.shard} of stream {index} {told[mesh.shard][0]} "
                f"queries and {told[mesh.shard][1]} keys, but this rank has {found[0][0]} and {found[0][1]}"
            )
    return own._replace(lengths=lengths)
