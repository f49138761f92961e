"""The benchmark's denoising steps, on Braid and on each of diffusers' own backends."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from .._torch_compat import set_recompile_limit
from . import models
from .comparison import BRAID, Calls, Comparison, Metrics, Workload
from .timing import relative_error

# The default comes last, since some releases of diffusers also keep the last choice for all models.
_GPU_BACKENDS = {"diffusers, FlashAttention-3": "_flash_3", "diffusers, cuDNN": "_native_cudnn"}
_DEFAULT_BACKEND = {"stock diffusers": "native"}


def _on_backend(stock: models.Step, backend: str) -> list[models.Step]:
    step = stock.copy()
    try:
        step.model.set_attention_backend(backend)
    except RuntimeError:  # It is not installed.
        return []
    return [step]


def _on_backends(stock: models.Step, device: torch.device) -> dict[str, list[models.Step]]:
    backends = (_GPU_BACKENDS if device.type == "cuda" else {}) | _DEFAULT_BACKEND
    return {name: _on_backend(stock, backend) for name, backend in backends.items()}


def _compile(steps: dict[str, list[models.Step]]) -> None:
    torch.compiler.reset()
    set_recompile_limit(64)  # The blocks of all the models share their code.
    for step in (step for variants in steps.values() for step in variants):
        step.model.compile_repeated_blocks(fullgraph=True, dynamic=False)


def _compiled_peers(stock: models.Step, device: torch.device) -> dict[str, list[models.Step]]:
    peers = {f"compiled {name}": variants for name, variants in _on_backends(stock, device).items()}
    _compile(peers)
    return peers


@dataclass(frozen=True)
class ModelStep(Workload):
    """One denoising step of a diffusers transformer. Errors are against the stock model in fp32."""

    build: Callable[[models.Size, torch.device, torch.dtype], models.Step]
    size: models.Size
    compiled: bool = False

    def describe(self) -> str:
        size, mode = self.size, "compiled" if self.compiled else "eager"
        return f"{size.text_rows} + {size.image_rows} rows, {size.heads} x 128, depth {size.blocks}, {mode}"

    def prepare(self, device: torch.device) -> Comparison:
        stock = self.build(self.size, device, torch.bfloat16)
        want = models.in_float32(stock)()
        steps = {BRAID: [models.on_braid(stock)]} | _on_backends(stock, device)
        if self.compiled:
            _compile(steps)
        metrics = Metrics(partial(relative_error, want=want))
        return Comparison({name: [*variants] for name, variants in steps.items()}, metrics, 3e-2)


@dataclass(frozen=True)
class UncompiledStep(ModelStep):
    """Braid, not compiled, against the stock model compiled."""

    def describe(self) -> str:
        return f"{super().describe()}, against compiled peers"

    def prepare(self, device: torch.device) -> Comparison:
        stock = self.build(self.size, device, torch.bfloat16)
        metrics = Metrics(partial(relative_error, want=models.in_float32(stock)()))
        steps = {BRAID: [models.on_braid(stock)]} | _compiled_peers(stock, device)
        calls: Calls = {name: [*variants] for name, variants in steps.items()}
        return Comparison(calls, metrics, 3e-2, measures_memory=device.type == "cuda")


@dataclass(frozen=True)
class LoraStep(ModelStep):
    """Forward and backward, with a LoRA on each projection of the blocks. Errors are of its gradients."""

    rank: int = 32

    def describe(self) -> str:
        return f"forward + backward, LoRA of rank {self.rank}, {super().describe()}"

    def prepare(self, device: torch.device) -> Comparison:
        stock = models.with_lora(self.build(self.size, device, torch.bfloat16), self.rank)
        metrics = Metrics(partial(relative_error, want=models.in_float32(stock).gradients()))
        steps = {BRAID: [models.on_braid(stock)]} | _on_backends(stock, device)
        calls: Calls = {name: [step.gradients for step in variants] for name, variants in steps.items()}
        return Comparison(calls, metrics, 3e-2, measures_memory=device.type == "cuda")


@dataclass(frozen=True)
class SparseStep(ModelStep):
    """Braid, sparse and not compiled, against the stock model compiled. Errors are against that in bf16."""

    share: float = 0.1
    precision: str = "8bit"

    def describe(self) -> str:
        return f"{super().describe()}, sparse={self.share}, {self.precision}"

    def prepare(self, device: torch.device) -> Comparison:
        stock = self.build(self.size, device, torch.bfloat16)
        settings = {"precision": self.precision, "sparse": {"*attn1": self.share}, "dense_steps": 0}
        steps = {BRAID: [models.on_braid(stock, **settings)], "Braid, exact": [models.on_braid(stock)]}
        peers = _compiled_peers(stock, device)
        metrics = Metrics(partial(relative_error, want=stock()))
        return Comparison({name: [*variants] for name, variants in (steps | peers).items()}, metrics, 0.1)
