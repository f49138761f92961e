"""Ring attention: a rank keeps its queries, and attends to each shard of keys as it is passed around.

Each round starts the next transfer before it computes. The kernels accumulate all rounds in an fp32 buffer,
the carry.
"""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .. import _native
from ._communicator import Communicator, SendRecv
from ._layout import Layout, RingShard
from ._problems import Buffers, Problems, ReplicatedKV, ReplicatedKVs
from ._ulysses import new_buffer

if TYPE_CHECKING:
    from .._native import Round

# A transfer is never empty, since a backend may need all ranks to take part in the first.
MIN_TRANSFER_BYTES = 16


@functools.cache
def reserved_sms() -> int:
    """The SMs to leave free for NCCL's kernels, which cannot start while a persistent kernel holds all."""
    text = os.environ.get("BRAID_RING_SPARE_SMS", "4")
    if not text.isdecimal() or int(text) > 1024:
        raise ValueError(f"BRAID_RING_SPARE_SMS: is {text!r}; expected a number of SMs, or 0")
    return int(text)


@dataclass(frozen=True)
class Ring:
    comm: Communicator
    layout: Layout
    problems: Problems

    @property
    def capacity(self) -> int:
        """The size of a buffer that can hold any shard."""
        return max(self.layout.ring_bytes, MIN_TRANSFER_BYTES)

    def attend(self, stage: range, buffers: Buffers, replicated: ReplicatedKVs) -> Buffers:
        """Runs the blocks of ``stage``. The result has the keys of the last round.

        ``buffers.keys`` is this rank's shard, and is one of the two buffers that the ring overwrites.
        """
        queries, keys, rounds = buffers.queries, buffers.keys, self.comm.size
        blocks = range(len(self.layout.blocks))[stage.start : stage.stop]
        carries = {block: self._new_carry(block, queries) for block in blocks}
        spare = new_buffer(self.capacity if rounds > 1 else 0, queries.device)

        for step in range(rounds):
            transfers = [self._pass_keys(keys, spare, step, step + 1)] if step + 1 < rounds else []
            wait = self.comm.send_recv(transfers) if transfers else list
            for block, carry in carries.items():
                block_keys = self._shard(step).block_keys[block]
                _native.attend_round(
                    *self.problems.of(block, block_keys, buffers, replicated),
                    block_keys.placement,
                    self._round(carry, step, bool(transfers) or len(self.layout.stages) > 1),
                    queries,
                )
            if transfers:
                spare, [keys] = keys, wait()
                buffers = buffers._replace(keys=keys)
        return buffers

    def differentiate(
        self, buffers: Buffers, out_gradient: Tensor, replicated: ReplicatedKVs
    ) -> tuple[Tensor, Tensor, ReplicatedKVs]:
        """The gradients of the queries, of this rank's shard, and of the replicated keys and values.

        The ring runs backwards from the shard that it ended on, so no other shard is saved. A round's dK and
        dV are sent to their owner during the next round. The last round's are this rank's own.
        """
        device, dtype, rounds = out_gradient.device, self.layout.geometry.dtype, self.comm.size
        size, views = self._shard(0).size, self.layout.query_views
        carries = [new_buffer(_native.backward_carry_bytes(view, out_gradient), device) for view in views]
        query_gradient = new_buffer(len(buffers.queries), device)
        replicated_gradients = {
            stream: ReplicatedKV(k.new_zeros(k.shape), v.new_zeros(v.shape), None)
            for stream, (k, v, _) in replicated.items()
        }
        spares = [new_buffer(self.capacity, device) for _ in range(min(rounds - 1, 2))]
        parts = [new_buffer(self.capacity, device) for _ in range(min(rounds, 2))]
        received_part = new_buffer(self.capacity if rounds > 1 else 0, device)
        total = torch.zeros(size // dtype.itemsize if rounds > 1 else 0, dtype=torch.float32, device=device)

        keys = buffers.keys
        for iteration, step in enumerate(reversed(range(rounds))):
            transfers = [self._pass_keys(keys, spares[iteration % 2], step, step - 1)] if step > 0 else []
            if iteration > 0:
                earlier_part = parts[(iteration - 1) % 2][: self._bytes_at(step + 1)]
                transfers.append(SendRecv(-(step + 1), earlier_part, received_part, self._bytes_at(0)))
            wait = self.comm.send_recv(transfers) if transfers else list

            gradients = Buffers(query_gradient, out_gradient, parts[iteration % 2], ())
            for block, carry in enumerate(carries):
                block_keys = self._shard(step).block_keys[block]
                _native.attend_round_backward(
                    *self.problems.of(block, block_keys, buffers._replace(keys=keys), replicated),
                    self.problems.gradients(block, block_keys, gradients, replicated_gradients),
                    block_keys.placement,
                    self._round(carry, iteration, bool(transfers)),
                    out_gradient,
                )
            received = wait()
            if step > 0:
                keys = received[0]
            if iteration > 0:
                total += received[-1][:size].view(dtype)

        own = parts[(rounds - 1) % 2]
        if rounds > 1:
            own[:size].view(dtype).add_(total)
        return query_gradient, own, replicated_gradients

    def _new_carry(self, block: int, queries: Tensor) -> Tensor:
        size = 0
        if self.comm.size > 1:
            q, v = self.layout.query_views[block], self.layout.keys.working.head_sharded_view(block, 1)
            size = _native.carry_bytes(q, v, self.problems.precision, queries)
        return new_buffer(size, queries.device)

    def _shard(self, step: int) -> RingShard:
        return self.layout.ring_shards[(self.comm.rank - step) % self.comm.size]

    def _bytes_at(self, step: int) -> int:
        return max(self._shard(step).size, MIN_TRANSFER_BYTES)

    def _pass_keys(self, keys: Tensor, spare: Tensor, step: int, next_step: int) -> SendRecv:
        return SendRecv(next_step - step, keys[: self._bytes_at(step)], spare, self._bytes_at(next_step))

    def _round(self, carry: Tensor, iteration: int, overlaps_transfer: bool) -> Round:
        is_first, is_last = iteration == 0, iteration + 1 == self.comm.size
        return carry.data_ptr(), is_first, is_last, reserved_sms() * overlaps_transfer
