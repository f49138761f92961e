"""An attention call whose rows are divided among ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from .. import distributed
from .._attention import attention
from ..distributed._communicator import Mesh
from ..distributed._rows import divide, rows_of
from .comparison import error_against_float64
from .dense_workloads import Dense
from .sparse_workloads import Sparse
from .workloads import WORKLOADS

_TOLERANCES = {"exact": 4e-3, "8bit": 2e-2}
_SPARSE_TOLERANCE = 0.1


def self_attention_workloads() -> dict[str, Dense]:
    dense = {name: each for name, each in WORKLOADS.items() if isinstance(each, Dense)}
    return {name: each for name, each in dense.items() if each.queries == each.keys and not each.rising}


@dataclass(frozen=True)
class Scheme:
    ring: int
    ulysses: int
    transport: Literal["exact", "8bit"] = "exact"

    @property
    def ranks(self) -> int:
        return self.ring * self.ulysses

    def __str__(self) -> str:
        axes = [
            f"{name} {size}" for name, size in (("ring", self.ring), ("Ulysses", self.ulysses)) if size > 1
        ]
        return " x ".join(axes) + (", 8-bit" if self.transport == "8bit" else "")


class Sharded:
    """Every rank makes the same whole inputs."""

    attention_share = 1.0

    def __init__(self, workload: Dense | Sparse, device: torch.device) -> None:
        torch.manual_seed(0)
        self.inputs = workload.inputs(device)
        self.is_sparse = isinstance(workload, Sparse)
        self._options: dict[str, Any] = {}
        if isinstance(workload, Sparse):
            self._options = {"sparse": workload.share, "precision": workload.precision}

    def whole(self) -> Tensor:
        q, k, v = self.inputs
        out: Tensor = attention(q, k, v, **self._options)
        return out

    def call(self, mesh: Mesh, scheme: Scheme) -> Callable[[], Tensor]:
        """One rank's public call, as a model would make it."""
        lengths = divide(self.inputs[0].shape[1], mesh.size)
        q, k, v = (x[:, rows_of(mesh.shard, lengths)] for x in self.inputs)
        comms: dict[str, Any] = {"ring_group": mesh.ring, "ulysses_group": mesh.ulysses}
        return lambda: distributed.attention(q, k, v, **comms, **self._options, transport=scheme.transport)

    def error(self, mesh: Mesh, out: Tensor) -> float:
        q, k, v = self.inputs
        return error_against_float64(q[:, rows_of(mesh.shard, divide(q.shape[1], mesh.size))], k, v)(out)

    def tolerance(self, scheme: Scheme) -> float:
        return _SPARSE_TOLERANCE if self.is_sparse else _TOLERANCES[scheme.transport]
