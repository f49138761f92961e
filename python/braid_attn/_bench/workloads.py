"""What the benchmark runs."""

from dataclasses import replace
from functools import partial

import torch

from . import models
from .block_workloads import RandomBlocks, RandomRanges, UnevenBlocks
from .comparison import Workload
from .dense_workloads import Dense, EightBitDense, HostDense
from .layer_workloads import EightBitLayer, HostLayer, Layer
from .masked_workloads import DenseMask, Packed, Padded, chunks, h3_training
from .sparse_workloads import Sparse
from .step_workloads import LoraStep, ModelStep, SparseStep, UncompiledStep
from .training_workloads import (
    BiasBackward,
    CausalBackward,
    DenseBackward,
    DenseJvp,
    GroupedBackward,
    LayerTraining,
    ModulationBackward,
)
from .video_workloads import Cached, Modulation

_FLUX = models.Size(heads=24, blocks=2, text_rows=512, side=64)
_QWEN = models.Size(heads=24, blocks=4, text_rows=77, side=83)
_Z_IMAGE = models.Size(heads=30, blocks=2, text_rows=128, side=64)
_WAN = models.Size(heads=40, blocks=1, text_rows=512, side=30, other_side=52, frames=21)
_WAN_720P = replace(_WAN, side=45, other_side=80)
_FLUX_LAYER = Layer(512, 4096)
_H3_TRAIN = h3_training(3008, 330, 340, 5040, 56)
_MODULATE_NORM = Modulation(35_568, 5376, "modulate with a norm")
_GATED_RESIDUAL = Modulation(35_568, 5376, "gated_residual")
_BLOCKS = {
    f"blocks-{video}-{round(100 * share)}{suffix}": variant(rows, heads, share)
    for suffix, variant in {
        "": partial(RandomBlocks),
        "-8bit": partial(RandomBlocks, kind="8bit"),
        "-backward": partial(RandomBlocks, kind="backward"),
        "-64": partial(RandomBlocks, block=64),
    }.items()
    for video, rows, heads in (("480p", 32_760, 40), ("720p", 75_600, 10))
    for share in (0.1, 0.3)
}
_SPARSE = {
    f"sparse-{video}-{round(100 * share)}{suffix}": Sparse(grid, heads, share, precision)
    for video, grid, heads in (("480p", (21, 30, 52), 40), ("720p", (21, 45, 80), 10))
    for suffix, precision in (("", "exact"), ("-8bit", "8bit"))
    for share in (0.1, 0.2, 0.3)
}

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
    "auraflow": Dense(4360, 4360, 12, 256),
    "few-keys": Dense(65_536, 128, 16, 128),
    "dim-160": Dense(4096, 4096, 8, 160),
    "vae": Dense(16_384, 16_384, 1, 512),
    "flux-fp32": Dense(4608, 4608, 24, 128, dtype=torch.float32),
    "vae-fp32": Dense(16_384, 16_384, 1, 512, dtype=torch.float32),
    "flux-layer": _FLUX_LAYER,
    "qwen-layer": Layer(77, 6889),
    "host": HostDense(128, 2),
    "host-layer": HostLayer(Layer(64, 128, heads=2)),
    "flux-8bit": EightBitDense(4608, 24),
    "wan-8bit": EightBitDense(32_760, 12),
    "cogvideo-8bit": EightBitDense(17_776, 30, 64),
    "qwen-layer-8bit": EightBitLayer(Layer(77, 6889)),
    "hunyuan": Padded(5224, (4156, 4396), 28),
    "varlen": Packed(tuple(range(300, 4200, 250)), 24),
    "chunks": chunks(8, 1560, 24),
    "h3-train": _H3_TRAIN,
    "bool-blocks": DenseMask(12_480, 24, "block-causal bools"),
    "bool-random": DenseMask(4608, 24, "random bools"),
    "bias": DenseMask(4608, 24, "random biases"),
    **_BLOCKS,
    "blocks-uneven": UnevenBlocks(32_760, 12, 0.1),
    "ranges-8bit": RandomRanges(32_760, 40, 0.1, kind="8bit"),
    **_SPARSE,
    "sparse-long": Sparse((125, 60, 100), 2, 0.1),
    "h3-cache": Cached((3008, *[330] * 6, 340), 5040, 5, 56),
    "modulate": Modulation(35_568, 5376, "modulate"),
    "modulate-norm": _MODULATE_NORM,
    "gated-residual": _GATED_RESIDUAL,
    "flux-backward": DenseBackward(4608, 4608, 24),
    "wan-backward": DenseBackward(32_760, 32_760, 12),
    "16k-backward": DenseBackward(16_384, 16_384, 16),
    "cross-backward": DenseBackward(32_760, 512, 12),
    "cogvideo-backward": DenseBackward(17_776, 17_776, 30, 64),
    "lumina-backward": DenseBackward(4352, 4352, 24, 96),
    "auraflow-backward": DenseBackward(4360, 4360, 12, 256),
    "flux-fp32-backward": DenseBackward(4608, 4608, 24, dtype=torch.float32),
    "bias-backward": BiasBackward(4608, 24, 128, "random biases"),
    "padding-backward": BiasBackward(4608, 24, 128, "padding"),
    "causal-backward": CausalBackward(4608, 24),
    "h3-train-backward": GroupedBackward(_H3_TRAIN),
    "16k-jvp": DenseJvp(16_384, 16),
    "flux-layer-training": LayerTraining(_FLUX_LAYER),
    "modulate-norm-backward": ModulationBackward(_MODULATE_NORM),
    "gated-residual-backward": ModulationBackward(_GATED_RESIDUAL),
    "flux-step": ModelStep(models.flux, _FLUX),
    "flux-step-compiled": ModelStep(models.flux, _FLUX, compiled=True),
    "qwen-step": ModelStep(models.qwen_image, _QWEN),
    "qwen-step-compiled": ModelStep(models.qwen_image, _QWEN, compiled=True),
    "z-image-step": ModelStep(models.z_image, _Z_IMAGE),
    "z-image-step-compiled": ModelStep(models.z_image, _Z_IMAGE, compiled=True),
    "wan-step": ModelStep(models.wan, _WAN),
    "wan-step-compiled": ModelStep(models.wan, _WAN, compiled=True),
    "wan-step-sparse": SparseStep(models.wan, _WAN),
    "wan-720p-step-sparse": SparseStep(models.wan, _WAN_720P),
    "flux-step-uncompiled": UncompiledStep(models.flux, _FLUX),
    "qwen-step-uncompiled": UncompiledStep(models.qwen_image, _QWEN),
    "z-image-step-uncompiled": UncompiledStep(models.z_image, _Z_IMAGE),
    "wan-step-uncompiled": UncompiledStep(models.wan, _WAN),
    "wan-720p-step-uncompiled": UncompiledStep(models.wan, _WAN_720P),
    "wan-lora-step": LoraStep(models.wan, _WAN),
    "cpu": Dense(2048, 2048, 8, 128, device_type="cpu", dtype=torch.float32),
    "cpu-bf16": Dense(2048, 2048, 8, 128, device_type="cpu"),
    "cpu-backward": DenseBackward(2048, 2048, 8, device_type="cpu", dtype=torch.float32),
}
