"""The benchmark's problems with no mask, norm or RoPE."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .._attention import attention
from .comparison import BRAID, TOLERANCE_8BIT, Calls, Comparison, Metrics, Workload, error_against_float64
from .peers import flash3, int8_peer, peers


@dataclass(frozen=True)
class Dense(Workload):
    """Attention alone."""

    queries: int
    keys: int
    heads: int
    head_dim: int
    rising: bool = False  # Whether the logits climb so fast that each step of keys would overflow the last.
    dtype: torch.dtype = torch.bfloat16

    def describe(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        note = ", ever higher logits" if self.rising else ""
        return f"{self.queries} x {self.keys} rows, {self.heads} x {self.head_dim}, {dtype}{note}"

    def inputs(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (
            torch.randn(1, rows, self.heads, self.head_dim, device=device, dtype=self.dtype)
            for rows in (self.queries, self.keys, self.keys)
        )
        return q, k, v

    def prepare(self, device: torch.device) -> Comparison:
        q, k, v = self.inputs(device)
        calls: Calls = {BRAID: [partial(attention, q, k, v)]}
        flops = 4.0 * self.queries * self.keys * self.heads * self.head_dim
        own = {}
        if self.rising:
            ordinary = self.inputs(device)
            calls["Braid, ordinary logits"] = [partial(attention, *ordinary)]
            own["Braid, ordinary logits"] = Metrics(error_against_float64(*ordinary), flops)
            # Each run of 128 keys lies about 90 above the run before it, for every query.
            q[..., 0] = 1024
            k[..., 0] = (torch.arange(self.keys, device=device) // 128)[:, None]
        calls |= {peer.name: peer.calls(q, k, v) for peer in peers(device)}
        tolerance = {torch.bfloat16: 4e-3, torch.float16: 6e-4, torch.float32: 1e-5}[self.dtype]
        return Comparison(calls, Metrics(error_against_float64(q, k, v), flops), tolerance, own)


@dataclass(frozen=True)
class EightBitDense(Workload):
    """Braid's time includes its quantisation, and FlashAttention-3's does not."""

    rows: int
    heads: int
    head_dim: int = 128

    def describe(self) -> str:
        return f"{self.rows} rows, {self.heads} x {self.head_dim}, in 8 bits"

    def prepare(self, device: torch.device) -> Comparison:
        q, k, v = torch.randn(3, 1, self.rows, self.heads, self.head_dim, device=device, dtype=torch.bfloat16)
        int8 = int8_peer()
        calls: Calls = {
            BRAID: [partial(attention, q, k, v, precision="8bit")],
            "Braid, exact": [partial(attention, q, k, v)],
            int8.name: int8.calls(q, k, v),
        }

        # Normal inputs need no scale. Its kernel may be spared transposing the values.
        q8, k8, v8 = (x.to(torch.float8_e4m3fn) for x in (q, k, v))
        layouts: list[Tensor] = [v8, v8.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)]
        calls["FlashAttention-3, FP8"] = [call for x in layouts for call in flash3().calls(q8, k8, x)]
        flops = 4.0 * self.rows**2 * self.heads * self.head_dim
        return Comparison(calls, Metrics(error_against_float64(q, k, v), flops), TOLERANCE_8BIT)


@dataclass(frozen=True)
class HostDense(Workload):
    """The host's time for a call so small that the GPU keeps up.

    SDPA gets its own layout, so that it is not charged for transposes.
    """

    rows: int
    heads: int

    def describe(self) -> str:
        return f"the host's time for {self.rows} rows, {self.heads} x 128"

    def prepare(self, device: torch.device) -> Comparison:
        q, k, v = (torch.randn(1, self.rows, self.heads, 128, device=device).bfloat16() for _ in range(3))
        key_mask = torch.ones(1, self.rows, dtype=torch.bool, device=device)
        heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        flash = flash3()
        calls: Calls = {
            BRAID: [partial(attention, q, k, v)],
            "Braid, with a key mask": [partial(attention, q, k, v, key_mask=key_mask)],
            "torch SDPA": [partial(torch.nn.functional.scaled_dot_product_attention, *heads_first)],
            flash.name: flash.calls(q, k, v),
        }
        error = error_against_float64(q, k, v)
        own = {"torch SDPA": Metrics(lambda out: error(out.transpose(1, 2)))}
        return Comparison(calls, Metrics(error), 4e-3, own, times_host=True)
