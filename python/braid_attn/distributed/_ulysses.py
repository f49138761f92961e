"""Ulysses: the all-to-all from sequence-sharded to head-sharded tensors, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._encoding import encode
from .._ops.call import NO_TRANSFORMS
from .._transforms import Norm, Rope
from ._all_to_all import ALIGNMENT, view_in
from ._communicator import Communicator, Wait
from ._layout import BufferLayouts

if TYPE_CHECKING:
    from .._native import PackJob


class Source(NamedTuple):
    """A tensor, with the norm and rotation that have yet to be applied to it."""

    x: Tensor
    norm: Norm | None = None
    rope: Rope | None = None


Fields = Sequence[Sequence[Source]]  # Each field, such as k, has a tensor for every stream.


class Payload(NamedTuple):
    layouts: BufferLayouts
    fields: Fields
    capacity: int = 0  # The minimum size of the receiving buffer.


def new_buffer(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def own_buffer(comm: Communicator, layouts: BufferLayouts, sources: Sequence[Source]) -> Tensor | None:
    """Without Ulysses, the bytes of a single tensor that already has the working layout, or else None."""
    (x, norm, rope), *others = sources
    if comm.size > 1 or others or norm is not None or rope is not None or len(x) != 1 or x.is_neg():
        return None
    fills_buffer = x.nbytes == layouts.working.head_sharded_bytes > 0
    is_packed = fills_buffer and x.is_contiguous() and x.data_ptr() % ALIGNMENT == 0
    return x.view(-1).view(torch.uint8) if is_packed else None


class Scatter:
    """The way in. It packs all payloads in one kernel, and starts the all-to-alls of all stages in order."""

    def __init__(
        self, comm: Communicator, payloads: Sequence[Payload], stages: Sequence[range], device: torch.device
    ) -> None:
        self._layouts = [payload.layouts for payload in payloads]
        jobs: list[PackJob] = []
        sent = []
        for layouts, fields, capacity in payloads:
            sent.append(new_buffer(max(layouts.wire.seq_sharded_bytes, capacity * (comm.size == 1)), device))
            jobs += _seq_sharded_jobs(layouts, fields, sent[-1])
        _native.pack(jobs, sent[0])
        self._waits: dict[range, list[Wait]] = {}
        if comm.size == 1:
            self._working = sent
            return

        self._working = [
            new_buffer(max(layouts.working.head_sharded_bytes, capacity), device)
            for layouts, _, capacity in payloads
        ]
        received = [
            buffer if wire is working else new_buffer(wire.head_sharded_bytes, device)
            for (wire, working, _), buffer in zip(self._layouts, self._working, strict=True)
        ]
        for stage in stages:
            self._waits[stage] = [
                comm.all_to_all(source, target, layouts.wire.scatter_heads[stage.start : stage.stop])
                for layouts, source, target in zip(self._layouts, sent, received, strict=True)
            ]

    def wait(self, stage: range) -> list[Tensor]:
        """Each payload's head-sharded working buffer, which then holds the blocks of ``stage``."""
        jobs: list[PackJob] = []
        received = [wait() for wait in self._waits.pop(stage, ())]
        for index, (layouts, buffer) in enumerate(zip(self._layouts, received, strict=False)):
            if layouts.wire is layouts.working:
                self._working[index] = buffer
            else:
                jobs += _head_sharded_jobs(layouts, stage, self._working[index], buffer)
        if jobs:
            _native.unpack(jobs, self._working[0])
        return self._working


class Gather:
    """The way out, from working buffers into the payloads' tensors. It sums the parts of a shared head."""

    def __init__(self, comm: Communicator, payloads: Sequence[Payload], buffers: Sequence[Tensor]) -> None:
        self._comm, self._payloads, self._working = comm, payloads, buffers
        self._waits: list[list[Wait]] = []
        self._sent = self._received = buffers
        if comm.size > 1:
            device, layouts = buffers[0].device, [payload.layouts for payload in payloads]
            self._received = [new_buffer(wire.seq_sharded_bytes, device) for wire, _, _ in layouts]
            self._sent = [
                buffer if wire is working else new_buffer(wire.head_sharded_bytes, device)
                for (wire, working, _), buffer in zip(layouts, buffers, strict=True)
            ]

    def send(self, stage: range) -> None:
        """Starts the all-to-alls of these blocks. Attention may go on writing the others."""
        if self._comm.size == 1:
            return
        waits = []
        for index, (layouts, _, _) in enumerate(self._payloads):
            sent, collectives = self._sent[index], layouts.wire.gather_heads[stage.start : stage.stop]
            if layouts.wire is not layouts.working:
                _native.pack(_head_sharded_jobs(layouts, stage, self._working[index], sent), sent)
            waits.append(self._comm.all_to_all(sent, self._received[index], collectives))
        self._waits.append(waits)

    def finish(self) -> None:
        received = self._received
        for waits in self._waits:
            received = [wait() for wait in waits]
        jobs: list[PackJob] = []
        for (layouts, fields, _), seq_sharded in zip(self._payloads, received, strict=True):
            jobs += _seq_sharded_jobs(layouts, fields, seq_sharded)
        _native.unpack(jobs, received[0])


def _seq_sharded_jobs(layouts: BufferLayouts, fields: Fields, seq_sharded: Tensor) -> list[PackJob]:
    dtype, codings = layouts.wire.format.dtype, layouts.wire.format.codings
    if other := next((x.dtype for sources in fields for x, _, _ in sources if x.dtype != dtype), None):
        raise TypeError(f"a tensor to send is {other}; expected {dtype}, which its buffer was made for")
    jobs: list[PackJob] = []
    for sources, coding, field_routes in zip(fields, codings, layouts.routes, strict=True):
        for (x, norm, rope), routes in zip(sources, field_routes, strict=True):
            transform = NO_TRANSFORMS if norm is None and rope is None else encode([(norm, rope)])
            jobs.append((x, transform, coding, seq_sharded.data_ptr(), routes))
    return jobs


def _head_sharded_jobs(layouts: BufferLayouts, stage: range, working: Tensor, wire: Tensor) -> list[PackJob]:
    """The jobs that convert some blocks of a head-sharded buffer between its working and its wire layout."""
    return [
        (
            view_in(working, layouts.working.head_sharded_view(block, field)),
            NO_TRANSFORMS,
            coding,
            wire.data_ptr(),
            layouts.wire.head_sharded_routes(block, field),
        )
        for block in range(len(layouts.wire.blocks))[stage.start : stage.stop]
        for field, coding in enumerate(layouts.wire.format.codings)
    ]
