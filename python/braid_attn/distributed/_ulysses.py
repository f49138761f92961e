"""Trades this rank's rows of all heads for its group's rows of some heads, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._encoding import encode
from .._ops.call import NO_TRANSFORMS
from .._transforms import Norm, Rope
from ._layout import Freight
from ._shipment import ALIGNMENT, view_in
from ._team import Team

if TYPE_CHECKING:
    from .._native import Cargo


class Source(NamedTuple):
    """A tensor, and what it still needs."""

    x: Tensor
    norm: Norm | None = None
    rope: Rope | None = None


class Consignment(NamedTuple):
    freight: Freight
    fields: Sequence[Sequence[Source]]  # Each has a tensor for every stream.
    capacity: int = 0  # The least size of the buffer that it arrives in.


def new_buffer(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def own_buffer(team: Team, freight: Freight, sources: Sequence[Source]) -> Tensor | None:
    """With no Ulysses, a lone tensor may be laid out like its working buffer, and can then serve as that."""
    (x, norm, rope), *others = sources
    if team.size > 1 or others or norm is not None or rope is not None or len(x) != 1 or x.is_neg():
        return None
    is_packed = (
        x.is_contiguous() and x.nbytes == freight.working.away_bytes > 0 and x.data_ptr() % ALIGNMENT == 0
    )
    return x.view(-1).view(torch.uint8) if is_packed else None


def scatter(team: Team, consignments: Sequence[Consignment], device: torch.device) -> list[Tensor]:
    """Packs everything in one kernel, and returns each consignment's working buffer."""
    cargo: list[Cargo] = []
    homes = []
    for freight, fields, capacity in consignments:
        homes.append(new_buffer(max(freight.wire.home_bytes, capacity if team.size == 1 else 0), device))
        cargo += _cargo_at_home(freight, fields, homes[-1])
    _native.pack(cargo, homes[0])
    if team.size == 1:
        return homes

    arrivals = []
    for ((wire, working, _), _, capacity), home in zip(consignments, homes, strict=True):
        away = new_buffer(max(wire.away_bytes, capacity if wire is working else 0), device)
        arrivals.append(team.exchange(home, away, wire.outward))
    buffers = [arrival() for arrival in arrivals]

    cargo = []
    compressed = buffers.copy()
    for index, (freight, _, capacity) in enumerate(consignments):
        if freight.wire is not freight.working:
            buffers[index] = new_buffer(max(freight.working.away_bytes, capacity), device)
            cargo += _cargo_away(freight, buffers[index], compressed[index])
    if cargo:
        _native.unpack(cargo, buffers[0])
    return buffers


def collect(team: Team, consignments: Sequence[Consignment], buffers: Sequence[Tensor]) -> None:
    """Sends working buffers home, into the consignments' tensors. A shared head's parts are summed."""
    device = buffers[0].device
    if team.size > 1:
        arrivals = []
        for (freight, _, _), buffer in zip(consignments, buffers, strict=True):
            away = buffer
            if freight.wire is not freight.working:
                away = new_buffer(freight.wire.away_bytes, device)
                _native.pack(_cargo_away(freight, buffer, away), away)
            arrivals.append(
                team.exchange(away, new_buffer(freight.wire.home_bytes, device), freight.wire.homeward)
            )
        buffers = [arrival() for arrival in arrivals]

    cargo: list[Cargo] = []
    for (freight, fields, _), home in zip(consignments, buffers, strict=True):
        cargo += _cargo_at_home(freight, fields, home)
    _native.unpack(cargo, buffers[0])


def _cargo_at_home(freight: Freight, fields: Sequence[Sequence[Source]], home: Tensor) -> list[Cargo]:
    dtype = freight.wire.format.dtype
    if other := next((x.dtype for sources in fields for x, _, _ in sources if x.dtype != dtype), None):
        raise TypeError(f"a tensor to send is {other}; expected {dtype}, which its buffer was made for")
    return [
        (
            x,
            NO_TRANSFORMS if norm is None and rope is None else encode([(norm, rope)]),
            coding,
            home.data_ptr(),
            routes,
        )
        for sources, coding, field_routes in zip(
            fields, freight.wire.format.codings, freight.routes, strict=True
        )
        for (x, norm, rope), routes in zip(sources, field_routes, strict=True)
    ]


def _cargo_away(freight: Freight, working: Tensor, wire: Tensor) -> list[Cargo]:
    """Between the two forms of what has arrived, or is about to leave."""
    return [
        (
            view_in(working, freight.working.away_view(lane, field)),
            NO_TRANSFORMS,
            coding,
            wire.data_ptr(),
            freight.wire.away_routes(lane, field),
        )
        for lane in range(len(freight.wire.blocks))
        for field, coding in enumerate(freight.wire.format.codings)
    ]
