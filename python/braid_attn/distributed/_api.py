"""The public functions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._block_mask import BlockMask
from .._cache import KV, KVCache
from .._checks import require
from .._range_mask import RangeMask
from .._stream import Stream
from ._communicator import Mesh
from ._dispatch import attend, attend_outside_graph
from ._request import Request

Length = int | tuple[int, int]
Mask = BlockMask | RangeMask | Sequence[RangeMask]


def joint_attention(
    streams: Iterable[Stream],
    *,
    replicated: Iterable[int | Stream] = (),
    ring_group: ProcessGroup | None = None,
    ulysses_group: ProcessGroup | None = None,
    mask: Mask | None = None,
    causal: bool = False,
    scale: float | None = None,
    shard_lengths: Sequence[Sequence[Length] | None] | Sequence[int] | None = None,
    transport: Literal["exact", "8bit"] = "exact",
    precision: str = "exact",
    sparse: float | None = None,
    past: Iterable[KV] | None = (),
    store: list[KV] | KVCache | None = None,
) -> tuple[Tensor, ...]:
    """`braid.joint_attention` over streams whose rows are divided among ranks. Every rank must call it.

    A rank holds shard ``ring_rank * ulysses_size + ulysses_rank`` of each stream, with its part of the
    rotation and of the row masks. Shards may have any lengths, 0 among them. A ring takes no
    `BlockMask`, ``sparse``, ``past`` or ``store``.

    Args:
        streams: This rank's rows of each.
        replicated: The streams, or their indices, that are whole and the same on every rank. So are their
            outputs. Summed over the ranks, their gradients are those of one device.
        ring_group: The ranks that pass keys and values in a circle. ``None`` is this rank alone.
        ulysses_group: The ranks that trade rows for heads. Any number of heads will do.
        mask: A `BlockMask`; a `RangeMask`, or a list of one for each sample. It is the same on all ranks,
            and numbers rows and heads as one device would.
        causal: Hides the keys after each query, in the same numbering.
        scale: Multiplies the logits; ``D ** -0.5`` by default.
        shard_lengths: For each sharded stream, the rows of each shard, or pairs ``(queries, keys)``. The
            ranks learn these from each other anyway, so this only checks them.
        transport: ``"8bit"`` has Ulysses send queries, values and outputs in 8 bits, which is not exact.
        precision: As for `braid.joint_attention`. Each rank quantises the keys that reach it.
        sparse: As for `braid.joint_attention`. Each rank meets the share over its own heads.
        past: Pieces that ``store`` received on this rank, with the same ``ulysses_group``.
        store: Receives a `KV` for each stream with ``keep``: the rows of all ranks, of this rank's heads.

    Returns:
        One contiguous output for each stream, with the rows and heads of its ``q`` and the width of ``v``.
    """
    mesh = Mesh.of(ring_group, ulysses_group)
    request = partial(
        Request.of,
        streams,
        replicated,
        mask=mask,
        causal=causal,
        scale=scale,
        transport=transport,
        precision=precision,
        sparse=sparse,
    )
    if store is None and (past is None or (isinstance(past, tuple) and not past)):
        return tuple(attend(mesh, request, shard_lengths))
    # The sizes of a cache's pieces depend on the other ranks, so no graph can hold the call.
    return tuple(attend_outside_graph(mesh, partial(request, past=past, store=store), shard_lengths, store))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    ring_group: ProcessGroup | None = None,
    ulysses_group: ProcessGroup | None = None,
    joint: tuple[Tensor, Tensor, Tensor] | None = None,
    joint_side: Literal["front", "rear"] = "front",
    key_mask: Tensor | None = None,
    joint_key_mask: Tensor | None = None,
    mask: Mask | None = None,
    causal: bool = False,
    scale: float | None = None,
    shard_lengths: Sequence[Length] | None = None,
    transport: Literal["exact", "8bit"] = "exact",
    precision: str = "exact",
    sparse: float | None = None,
) -> Tensor:
    """A `joint_attention` of one sharded stream, and perhaps one replicated stream.

    Args:
        q, k, v: This rank's rows.
        joint: The ``(q, k, v)`` of rows that every rank has, such as text. ``sparse`` leaves them exact.
        joint_side: Whether those come before all the shards, or after them.
        key_mask: ``[B, Sk]``, for this rank's keys.
        joint_key_mask: The same for the joint keys.
        shard_lengths: The rows of each shard, or pairs ``(queries, keys)``. This only checks them.

    Returns:
        The output of this rank's rows, with that of the joint rows at the ``joint_side``.
    """

    def request() -> Request:
        require("shard_lengths", shard_lengths, (list, tuple, Tensor, type(None)), "a list or None")
        if joint_side not in ("front", "rear"):
            raise ValueError(f"joint_side: got {joint_side!r}; expected 'front' or 'rear'")
        streams, replicated = [Stream(q, k, v, key_mask=key_mask)], []
        if joint is not None:
            require("joint", joint, (tuple, list), "a tuple (q, k, v) or None")
            if len(joint) != 3:
                raise ValueError(f"joint: got {len(joint)} items; expected (q, k, v)")
            replicated.append(0 if joint_side == "front" else 1)
            streams.insert(replicated[0], Stream(*joint, key_mask=joint_key_mask, dense=True))
        elif joint_key_mask is not None:
            raise ValueError("joint_key_mask: came without joint; expected both or neither")
        return Request.of(
            streams,
            replicated,
            mask=mask,
            causal=causal,
            scale=scale,
            transport=transport,
            precision=precision,
            sparse=sparse,
        )

    outs = attend(
        Mesh.of(ring_group, ulysses_group), request, None if shard_lengths is None else [shard_lengths]
    )
    return outs[0] if len(outs) == 1 else torch.cat(outs, 1)
