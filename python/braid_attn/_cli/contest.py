"""What a workload hands to the benchmark."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from .timing import relative_error

BRAID = "Braid"

# Each contender's ways of doing the work, of which its fastest counts. An absent one has none.
Contenders = dict[str, list[Callable[[], Any]]]


@dataclass(frozen=True)
class Yardstick:
    """What a contender's result and time are measured against."""

    error: Callable[[Any], float]
    flops: float | None = None
    bytes_moved: float | None = None


@dataclass(frozen=True)
class Contest:
    """A workload with its inputs made."""

    contenders: Contenders
    yardstick: Yardstick
    tolerance: float
    own_yardsticks: dict[str, Yardstick] = field(default_factory=dict)  # For contenders that do other work.
    measures_memory: bool = False  # Of each contender's first way.
    times_host: bool = False  # Whether to time only the host's share of a call.


class Workload(Protocol):
    @property
    def device_type(self) -> str: ...
    def describe(self) -> str: ...
    def prepare(self, device: torch.device) -> Contest: ...


def error_against_float64(
    q: Tensor, k: Tensor, v: Tensor, mask_of: Callable[[Tensor], Tensor] | None = None
) -> Callable[[Tensor], float]:
    """Checks a spread of some 200 rows, since all would not fit. ``mask_of(rows)`` is their dense mask."""
    rows = torch.arange(0, q.shape[1], max(1, q.shape[1] // 199), device=q.device)
    logits = torch.einsum("bqhd,bkhd->bhqk", q[:, rows].double(), k.double()) * q.shape[-1] ** -0.5
    if mask_of is not None:
        mask = mask_of(rows)
        logits = logits.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else logits + mask
    want = torch.einsum("bhqk,bkhd->bqhd", logits.softmax(-1).nan_to_num(0), v.double())
    return lambda out: relative_error(out[:, rows], want)
