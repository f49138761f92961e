"""What the benchmark runs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .._attention import attention, joint_attention
from .._stream import Stream
from .._transforms import RMSNorm, Rope
from . import models
from .contest import BRAID, Contenders, Contest, Workload, Yardstick, error_against_float64
from .masked_workloads import DenseMask, Packed, Padded, chunks, h3_training
from .peers import Attend, peers
from .timing import relative_error
from .video_workloads import Cached, Modulation

_EPS = 1e-6


@dataclass(frozen=True)
class Dense:
    """Attention alone."""

    queries: int
    keys: int
    heads: int
    head_dim: int
    rising: bool = False  # Whether the logits climb so fast that each step of keys would overflow the last.
    device_type: str = "cuda"
    dtype: torch.dtype = torch.bfloat16

    def describe(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        note = ", ever higher logits" if self.rising else ""
        return f"{self.queries} x {self.keys} rows, {self.heads} x {self.head_dim}, {dtype}{note}"

    def _inputs(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (
            torch.randn(1, rows, self.heads, self.head_dim, device=device, dtype=self.dtype)
            for rows in (self.queries, self.keys, self.keys)
        )
        return q, k, v

    def prepare(self, device: torch.device) -> Contest:
        q, k, v = self._inputs(device)
        contenders: Contenders = {BRAID: [partial(attention, q, k, v)]}
        flops = 4.0 * self.queries * self.keys * self.heads * self.head_dim
        own = {}
        if self.rising:
            ordinary = self._inputs(device)
            contenders["Braid, ordinary logits"] = [partial(attention, *ordinary)]
            own["Braid, ordinary logits"] = Yardstick(error_against_float64(*ordinary), flops)
            # Each run of 128 keys lies about 90 above the run before it, for every query.
            q[..., 0] = 1024
            k[..., 0] = (torch.arange(self.keys, device=device) // 128)[:, None]
        heads_first = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v)]
        for peer in peers(device):
            layouts = [[q, k, v], heads_first] if peer.likes_heads_first else [[q, k, v]]
            contenders[peer.name] = (
                [partial(peer.attend, *layout) for layout in layouts] if peer.attend else []
            )
        tolerance = {torch.bfloat16: 4e-3, torch.float16: 6e-4, torch.float32: 1e-5}[self.dtype]
        return Contest(contenders, Yardstick(error_against_float64(q, k, v), flops), tolerance, own)


def _unfused_steps(streams: list[tuple[Tensor, ...]]) -> tuple[Tensor, Tensor, Tensor]:
    """What a model does without Braid: norm, RoPE and concatenation."""

    def prepare(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = torch.nn.functional.rms_norm(x, x.shape[-1:], weight, _EPS)
        even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
        turned = torch.stack([-odd, even], -1).flatten(-2)
        return (x.float() * cos[:, None] + turned.float() * sin[:, None]).to(x.dtype)

    return (
        torch.cat([prepare(q, weight, cos, sin) for q, _, _, weight, _, cos, sin in streams], 1),
        torch.cat([prepare(k, weight, cos, sin) for _, k, _, _, weight, cos, sin in streams], 1),
        torch.cat([v for _, _, v, *_ in streams], 1),
    )


@dataclass(frozen=True)
class Layer:
    """All between a double block's projections: norm, RoPE, joining and attention."""

    text_rows: int
    image_rows: int
    heads: int = 24
    head_dim: int = 128
    device_type: str = "cuda"

    def describe(self) -> str:
        return (
            f"{self.text_rows} + {self.image_rows} rows, {self.heads} x {self.head_dim}, with norm and RoPE"
        )

    def _stream(self, rows: int, device: torch.device) -> tuple[Tensor, ...]:
        """q, k, v, the two norm weights, and cos and sin with each value twice."""
        qkv = [torch.randn(1, rows, self.heads, self.head_dim, device=device).bfloat16() for _ in range(3)]
        weights = [(torch.rand(self.head_dim, device=device) + 0.5).bfloat16() for _ in range(2)]
        angles = (torch.rand(rows, self.head_dim // 2, device=device) * 2 * torch.pi).repeat_interleave(2, -1)
        return *qkv, *weights, angles.cos(), angles.sin()

    def prepare(self, device: torch.device) -> Contest:
        streams = [self._stream(rows, device) for rows in (self.text_rows, self.image_rows)]

        def fused() -> tuple[Tensor, ...]:
            return joint_attention(
                Stream(
                    q,
                    k,
                    v,
                    q_norm=RMSNorm(wq, _EPS),
                    k_norm=RMSNorm(wk, _EPS),
                    rope=Rope(cos[:, ::2], sin[:, ::2]),
                )
                for q, k, v, wq, wk, cos, sin in streams
            )

        def unfused(
            steps: Callable[..., tuple[Tensor, Tensor, Tensor]], attend: Attend
        ) -> tuple[Tensor, ...]:
            return tuple(attend(*steps(streams)).split([self.text_rows, self.image_rows], 1))

        contenders: Contenders = {BRAID: [fused]}
        compiled = torch.compile(_unfused_steps, fullgraph=True, dynamic=False)
        for mode, steps in (("eager", _unfused_steps), ("compiled", compiled)):
            for peer in peers(device):
                contenders[f"{mode} + {peer.name}"] = (
                    [partial(unfused, steps, peer.attend)] if peer.attend else []
                )

        error = error_against_float64(
            *_unfused_steps([tuple(x.float() for x in stream) for stream in streams])
        )
        flops = 4.0 * (self.text_rows + self.image_rows) ** 2 * self.heads * self.head_dim
        return Contest(contenders, Yardstick(lambda outs: error(torch.cat(outs, 1)), flops), 8e-3)


@dataclass(frozen=True)
class ModelStep:
    """One denoising step of a diffusers transformer. Errors are against the stock model in fp32."""

    build: Callable[[models.Size, torch.device, torch.dtype], models.Step]
    size: models.Size
    compiled: bool = False
    device_type: str = "cuda"

    def describe(self) -> str:
        size, mode = self.size, "compiled" if self.compiled else "eager"
        return f"{size.text_rows} + {size.side**2} rows, {size.heads} x 128, depth {size.blocks}, {mode}"

    def prepare(self, device: torch.device) -> Contest:
        stock = self.build(self.size, device, torch.bfloat16)
        steps = {BRAID: models.on_braid(stock), "stock diffusers": stock}
        want = models.in_float32(stock)()
        if self.compiled:
            for step in steps.values():
                step.model.compile_repeated_blocks(fullgraph=True, dynamic=False)
        return Contest(
            {name: [step] for name, step in steps.items()},
            Yardstick(partial(relative_error, want=want)),
            3e-2,
        )


_FLUX = models.Size(heads=24, blocks=2, text_rows=512, side=64)
_QWEN = models.Size(heads=24, blocks=4, text_rows=77, side=83)

WORKLOADS: dict[str, Workload] = {
    "flux": Dense(4608, 4608, 24, 128),
    "qwen": Dense(6966, 6966, 24, 128),
    "wan": Dense(32_760, 32_760, 12, 128),
    "wan-overflow": Dense(32_760, 32_760, 12, 128, rising=True),
    "flux-fp16": Dense(4608, 4608, 24, 128, dtype=torch.float16),
    "cross": Dense(32_760, 512, 12, 128),
    "small": Dense(1101, 1101, 24, 128),
    "cogvideo": Dense(17_776, 17_776, 30, 64),
    "pixart": Dense(4096, 4096, 16, 72),
    "lumina": Dense(4352, 4352, 24, 96),
    "flux-layer": Layer(512, 4096),
    "qwen-layer": Layer(77, 6889),
    "hunyuan": Padded(5224, (4156, 4396), 28),
    "varlen": Packed(tuple(range(300, 4200, 250)), 24),
    "chunks": chunks(8, 1560, 24),
    "h3-train": h3_training(3008, 330, 340, 5040, 56),
    "bool-blocks": DenseMask(12_480, 24, "block-causal bools"),
    "bool-random": DenseMask(4608, 24, "random bools"),
    "bias": DenseMask(4608, 24, "random biases"),
    "h3-cache": Cached((3008, *[330] * 6, 340), 5040, 5, 56),
    "modulate": Modulation(35_568, 5376, "modulate"),
    "modulate-norm": Modulation(35_568, 5376, "modulate with a norm"),
    "gated-residual": Modulation(35_568, 5376, "gated_residual"),
    "flux-step": ModelStep(models.flux, _FLUX),
    "flux-step-compiled": ModelStep(models.flux, _FLUX, compiled=True),
    "qwen-step": ModelStep(models.qwen_image, _QWEN),
    "qwen-step-compiled": ModelStep(models.qwen_image, _QWEN, compiled=True),
    "cpu": Dense(2048, 2048, 8, 128, device_type="cpu", dtype=torch.float32),
}
