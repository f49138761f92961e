"""The benchmark's block masks. Rates count the visible pairs, so they compare with Braid's dense rate."""

import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from .._attention import attention
from .._block_mask import BlockMask
from .._range_mask import RangeMask
from .comparison import BRAID, TOLERANCE_8BIT, Calls, Comparison, Metrics, Workload, error_against_float64
from .peers import flex_on_lists
from .timing import relative_error
from .training_workloads import backward_comparison, backward_of, error_of_first_head

_DENSE = "Braid, dense"
_QUANTISATION = "Braid, quantisation alone"


def _quantize(query: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One query that sees one key still has all keys quantised. ``patch.dict`` would outlast that."""
    before, os.environ["BRAID_8BIT"] = os.environ.get("BRAID_8BIT", "auto"), "always"
    try:
        return attention(query, k, v, window=0, precision="8bit")
    finally:
        os.environ["BRAID_8BIT"] = before


@dataclass(frozen=True)
class RandomBlocks(Workload):
    """Each block of queries, in each head, sees a random share of the blocks of keys."""

    rows: int
    heads: int
    share: float
    block: int = 128
    kind: Literal["exact", "8bit", "backward"] = "exact"

    def describe(self) -> str:
        blocks = f"{self.share:.0%} of {self.block} x {self.block} blocks"
        return f"{self.rows} rows, {self.heads} x 128, {blocks}, {self.kind}"

    def lists(self, device: torch.device) -> Tensor:
        blocks = -(-self.rows // self.block)
        scores = torch.rand(1, self.heads, blocks, blocks, device=device)
        return scores.topk(max(round(self.share * blocks), 1)).indices

    def inputs(self, device: torch.device) -> list[Tensor]:
        return list(torch.randn(3, 1, self.rows, self.heads, 128, device=device, dtype=torch.bfloat16))

    def prepare(self, device: torch.device) -> Comparison:
        inputs, indices = self.inputs(device), self.lists(device)
        q, k, v = inputs
        density = indices.shape[3] / indices.shape[2]
        keep = BlockMask(indices).to_dense()
        key_blocks = torch.arange(self.rows, device=device) // self.block
        precision = "8bit" if self.kind == "8bit" else "exact"
        flex = flex_on_lists(indices, self.block, self.rows)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return attention(q, k, v, mask=BlockMask(indices, block=self.block), precision=precision)

        def mask_of(rows: Tensor, heads: int | slice = slice(None)) -> Tensor:
            return keep[0, heads][..., rows // self.block, :][..., key_blocks]

        if self.kind == "backward":
            masked = backward_comparison(inputs, attend, [flex], density, partial(mask_of, heads=0))
            dout = torch.randn_like(q)
            dense = Metrics(error_of_first_head(inputs, dout, None), 10.0 * q.numel() * self.rows)
            masked.calls[_DENSE] = [backward_of(attention, inputs, dout)]
            return replace(masked, own_metrics={_DENSE: dense})

        flops = 4.0 * q.numel() * self.rows
        calls: Calls = {
            BRAID: [partial(attend, *inputs)],
            flex.name: flex.calls(*inputs),
            _DENSE: [partial(attention, *inputs, precision=precision)],
        }
        own_metrics = {_DENSE: Metrics(error_against_float64(q, k, v), flops)}
        if precision == "8bit":
            calls[_QUANTISATION] = [partial(_quantize, q[:, :1], k, v)]
            own_metrics[_QUANTISATION] = Metrics(partial(relative_error, want=v[:, -1:]))
        metrics = Metrics(error_against_float64(q, k, v, mask_of), density * flops)
        return Comparison(calls, metrics, TOLERANCE_8BIT if precision == "8bit" else 4e-3, own_metrics)


@dataclass(frozen=True)
class UnevenBlocks(RandomBlocks):
    """Lists of all lengths: a few hold every block, and most hold far less than the mean share."""

    def describe(self) -> str:
        return f"{super().describe()}, very uneven"

    def prepare(self, device: torch.device) -> Comparison:
        q, k, v = self.inputs(device)
        indices = replace(self, share=1).lists(device)
        blocks = indices.shape[3]
        counts = (torch.rand(indices.shape[:3], device=device) ** (1 / self.share - 1) * blocks).ceil().int()
        key_blocks = torch.arange(self.rows, device=device) // self.block

        def measured(mask: BlockMask) -> Metrics:
            keep = mask.to_dense()
            error = error_against_float64(
                q, k, v, lambda rows: keep[:, :, rows // self.block][..., key_blocks]
            )
            return Metrics(error, 4 * mask.density * q.numel() * self.rows)

        uneven = BlockMask(indices, counts, block=self.block)
        even = BlockMask(indices[..., : round(uneven.density * blocks)], block=self.block)
        name = "Braid, even lists"
        calls: Calls = {
            BRAID: [partial(attention, q, k, v, mask=uneven)],
            name: [partial(attention, q, k, v, mask=even)],
        }
        return Comparison(calls, measured(uneven), 4e-3, {name: measured(even)})


@dataclass(frozen=True)
class RandomRanges(RandomBlocks):
    """The same blocks as a RangeMask, which all heads share, in 8 bits and exactly."""

    def describe(self) -> str:
        return f"{super().describe()}, as a RangeMask"

    def prepare(self, device: torch.device) -> Comparison:
        q, k, v = self.inputs(device)
        indices = self.lists(device)[:1, :1]
        keep = BlockMask(indices).to_dense()
        starts = keep[0, 0].nonzero() * self.block
        edges = torch.stack([starts, (starts + self.block).clamp(max=self.rows)], -1).flatten(1)
        mask = RangeMask(edges.tolist(), self.rows, self.rows)
        key_blocks = torch.arange(self.rows, device=device) // self.block
        calls: Calls = {
            BRAID: [partial(attention, q, k, v, mask=mask, precision=self.kind)],
            "Braid, exact": [partial(attention, q, k, v, mask=mask)],
        }
        error = error_against_float64(q, k, v, lambda rows: keep[:, :, rows // self.block][..., key_blocks])
        return Comparison(calls, Metrics(error, 4 * mask.density * q.numel() * self.rows), TOLERANCE_8BIT)
