"""Judges sparse attention by the PSNR of whole videos against exact sampling.

    python examples/tiny_video/judge.py WEIGHTS --shares 0.1 0.2 --seeds 4

train.py makes the weights. The first layer and the first fifth of the steps run exactly. If comfy-kitchen is
installed and there is a GPU, its Sol-Attn and Spark-Attn are judged too.
"""

import argparse
import importlib.util
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tiny_video
import torch
from torch import Tensor

import braid_attn as braid

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
EXACT_STEPS = tiny_video.STEPS // 5


def self_attention(
    attend: Attend, layer: Any, x: Tensor, _text: None, _mask: None, tables: list[Tensor]
) -> Any:
    """A processor for Wan that hands q, k and v to any kernel."""
    cos, sin = (table[0, :, 0, ::2] for table in tables)
    projections = layer.norm_q(layer.to_q(x)), layer.norm_k(layer.to_k(x)), layer.to_v(x)
    q, k, v = (y.unflatten(-1, (layer.heads, -1)) for y in projections)
    q, k = (braid.norm_rope(y, rope=braid.Rope(cos, sin)) for y in (q, k))
    return layer.to_out[0](attend(q, k, v).flatten(2))


def denoise(model: Any, video: Tensor, steps: range, attend: Attend = braid.attention) -> Tensor:
    for index, block in enumerate(model.blocks):
        block.attn1.processor = partial(self_attention, attend if index > 0 else braid.attention)
    return tiny_video.denoise(model, video, steps)


def as_on_ranks(q: Tensor, k: Tensor, v: Tensor, *, ranks: int, sparse: float) -> Tensor:
    """What Ulysses computes: each rank meets the share over its own heads."""
    parts = zip(*(x.tensor_split(ranks, 2) for x in (q, k, v)), strict=True)
    return torch.cat([braid.attention(*part, sparse=sparse) for part in parts], 2)


def methods(share: float, device: str, ranks: Sequence[int] = ()) -> dict[str, Attend]:
    found: dict[str, Attend] = {"Braid": partial(braid.attention, sparse=share)}
    found |= {f"Braid, as on {n} ranks": partial(as_on_ranks, ranks=n, sparse=share) for n in ranks}
    if device == "cuda":
        if torch.cuda.get_device_capability() == (9, 0):
            found["Braid, 8 bits"] = partial(braid.attention, sparse=share, precision="8bit")
        if importlib.util.find_spec("comfy_kitchen"):
            sol_attn = partial(importlib.import_module("comfy_kitchen").sol_attn, topk_ratio=share)
            found |= {"Sol-Attn": sol_attn, "Spark-Attn": partial(sol_attn, key_order_from=0)}
    return found


def judge(
    model: Any, shares: list[float], seeds: range, ranks: Sequence[int] = ()
) -> dict[tuple[str, float], list[float]]:
    """Each method's PSNR at each share, for each seed."""
    scores: dict[tuple[str, float], list[float]] = {}
    rest = range(EXACT_STEPS, tiny_video.STEPS)
    for seed in seeds:
        start = denoise(model, tiny_video.noise(seed).to(model.device), range(EXACT_STEPS))
        exact = denoise(model, start, rest)
        for share in shares:
            for name, attend in methods(share, model.device.type, ranks).items():
                psnr = tiny_video.psnr(denoise(model, start, rest, attend), exact)
                print(f"seed {seed}, {name} at {share}: {psnr:.2f} dB", flush=True)
                scores.setdefault((name, share), []).append(psnr)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weights", type=Path)
    parser.add_argument("--shares", type=float, nargs="+", default=[0.1, 0.2])
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--ranks", type=int, nargs="+", default=[], help="also as Ulysses on so many ranks")
    options = parser.parse_args()
    model = tiny_video.load(options.weights).to(tiny_video.DEVICE).bfloat16()
    for (name, share), scores in judge(model, options.shares, range(options.seeds), options.ranks).items():
        print(f"{name} at {share}: {statistics.mean(scores):.1f} dB, and at least {min(scores):.1f}")


if __name__ == "__main__":
    main()
