"""One rank's arguments, checked alone and then against those of the other ranks."""

from __future__ import annotations

import ctypes
import dataclasses
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _native
from .._checks import require, require_integer
from .._encoding import encode
from .._ops.call import Call, range_table
from .._ops.joint_problem import JointArguments
from .._stream import Stream, ropes_of
from ._ring import spare_processors
from ._team import Mesh

_REFUSALS = {kind.__name__: kind for kind in (ValueError, TypeError, NotImplementedError)}

# For each stream, each shard's numbers of queries and of keys; or None, if the stream is replicated.
ShardLengths = list[list[tuple[int, int]] | None]


@dataclass(frozen=True)
class Request:
    streams: list[Stream]
    replicated: list[bool]
    ranges: list[Tensor]
    causal: bool
    scale: float | None
    transport: str

    def arguments(self) -> JointArguments:
        """Of this rank's rows alone, and so without the masks that number all rows."""
        streams = self.streams
        transforms = [(stream.q_norm, ropes_of(stream)[0]) for stream in streams]
        transforms += [(stream.k_norm, ropes_of(stream)[1]) for stream in streams]
        return JointArguments(
            [stream.q for stream in streams],
            [stream.k for stream in streams],
            [stream.v for stream in streams],
            *encode(transforms),
            self.scale,
            return_lse=False,
            row_masks=[stream.query_mask for stream in streams] + [stream.key_mask for stream in streams],
            shifts=[None] * (2 * len(streams)),
            shift_layouts=[0] * len(streams),
        )


def is_differentiated(given: JointArguments) -> bool:
    if not torch.is_grad_enabled():
        return False
    return any(x is not None and x.requires_grad for x in (*given.q, *given.k, *given.v, *given.tables))


class Consensus(NamedTuple):
    """What a rank must know of the others."""

    lengths: ShardLengths
    masks_queries: bool
    masks_keys: bool  # Of the sharded streams.


def require_transport(transport: object, mesh: Mesh) -> None:
    if transport not in ("exact", "8bit"):
        raise ValueError(f"transport: got {transport!r}; expected 'exact' or '8bit'")
    if transport == "8bit" and mesh.ulysses.size == 1 < mesh.ring.size:
        raise ValueError("transport: '8bit' is for Ulysses, and there is only a ring; expected 'exact'")


def check_alone(request: Request, mesh: Mesh) -> bool:
    """Raises whatever a later step could, while no transfer is under way. Says whether gradients are needed."""
    given = request.arguments()
    device = given.q[0].device
    if device.type not in ("cpu", "cuda"):
        raise NotImplementedError(f"q: is on {device}; expected the CPU or a CUDA device")
    call = Call(device)
    _native.check_attention(given.problem(call, given.q, [], None), call.context())
    mesh.ring.require_transport("ring_group", device)
    mesh.ulysses.require_transport("ulysses_group", device)
    require_transport(request.transport, mesh)
    spare_processors()
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        raise NotImplementedError("braid.distributed has no gradient in forward mode or under torch.func")
    differentiates = is_differentiated(given)
    if differentiates and request.transport != "exact":
        raise NotImplementedError("transport: '8bit' has no gradient; use 'exact', or torch.no_grad()")
    return differentiates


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
        "streams: the number": len(kinds),
        "replicated: the list": [index for index, (_, replicated) in enumerate(kinds) if replicated],
        "replicated: [Sq, Sk]": [[s.q.shape[1], s.k.shape[1]] for s, replicated in kinds if replicated],
        "replicated: having a key mask": [s.key_mask is not None for s, replicated in kinds if replicated],
        "mask: the checksum": [_checksum(table) for table in request.ranges],
        "causal: the value": request.causal,
        "scale: the value": first.q.shape[3] ** -0.5 if request.scale is None else request.scale,
        "transport: the value": request.transport,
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
                f"shard_lengths: gives shard {mesh.shard} of stream {index} {told[mesh.shard][0]} queries and "
                f"{told[mesh.shard][1]} keys, but this rank has {found[0][0]} and {found[0][1]}"
            )
    return own._replace(lengths=lengths)


def _listed(values: Any) -> list[Any]:
    values = values.tolist() if isinstance(values, Tensor) and values.is_cpu else values
    require("shard_lengths", values, (list, tuple), "a list")
    return list(values)


def _read_shard(length: Any) -> tuple[int, int]:
    pair = length if isinstance(length, (list, tuple)) else (length, length)
    counts = [n if isinstance(n, (int, torch.SymInt)) else require_integer("shard_lengths", n) for n in pair]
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


def with_tensors(stream: Stream, q: Tensor, k: Tensor, v: Tensor) -> Stream:
    if q is stream.q and k is stream.k and v is stream.v:
        return stream
    return dataclasses.replace(stream, q=q, k=k, v=v)
