"""A sparse step of Wan whose rows are divided among ranks. One block is run, and stands for all."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._attention import attention
from ..distributed._communicator import Mesh
from ..distributed._rows import divide, rows_of
from . import models
from .sharded import Scheme
from .step_workloads import SparseStep
from .timing import mean_ms, relative_error


def _arguments_of(block: torch.nn.Module, step: models.Step) -> tuple[Any, ...]:
    calls: list[tuple[Any, ...]] = []
    with block.register_forward_pre_hook(lambda _, arguments: calls.append(arguments)):
        step()
    return calls[0]


class ShardedStep:
    """Errors are against the block on one device, where it is sparse too."""

    is_sparse = True

    def __init__(self, workload: SparseStep, device: torch.device) -> None:
        torch.manual_seed(0)
        stock = workload.build(workload.size, device, torch.bfloat16)
        self._step = models.on_braid(
            stock, precision=workload.precision, sparse={"*attn1": workload.share}, dense_steps=0
        )
        self._block = self._step.model.blocks[0]
        self._arguments = _arguments_of(self._block, self._step)
        self._rows = workload.size.image_rows
        self._want = self.whole()
        self.attention_share = self._measure_attention(workload, device)

    def _measure_attention(self, workload: SparseStep, device: torch.device) -> float:
        """The part of the block's time on one device that its self-attention takes, without projections."""
        q, k, v = self._want.new_empty(3, 1, self._rows, workload.size.heads, 128).normal_()
        alone = partial(attention, q, k, v, sparse=workload.share, precision=workload.precision)
        alone()
        return min(mean_ms(alone, 3, device) / mean_ms(self.whole, 3, device), 1)

    def whole(self) -> Tensor:
        out: Tensor = self._block(*self._arguments)
        return out

    def call(self, mesh: Mesh, scheme: Scheme) -> Callable[[], Tensor]:
        """The block as `parallelize` leaves it on one rank. Its copies share their weights."""
        from ..diffusers._sharding import ROWS_ATTRIBUTE, JointRows, Sharding

        block = copy.deepcopy(self._block, {id(weight): weight for weight in self._block.parameters()})
        sharding = Sharding(mesh, scheme.transport, {"image": self._rows})
        setattr(block.attn1, ROWS_ATTRIBUTE, JointRows(sharding, ("image",)))
        (states, text, timestep, tables), own = self._arguments, sharding.own_rows("image")
        return partial(block, states[:, own], text, timestep, tuple(table[:, own] for table in tables))

    def error(self, mesh: Mesh, out: Tensor) -> float:
        return relative_error(out, self._want[:, rows_of(mesh.shard, divide(self._rows, mesh.size))])

    def tolerance(self, scheme: Scheme) -> float:
        return 0.1
