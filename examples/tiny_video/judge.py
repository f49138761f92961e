"""Judges sparse attention by the PSNR of whole videos against exact sampling.

    python examples/tiny_video/judge.py WEIGHTS --shares 0.1 0.2 --seeds 4

train.py makes the weights. The first layer and the first fifth of the steps run exactly. If comfy-kitchen is
installed and there is a GPU, its Sol-Attn and Spark-Attn are judged too. A share of 1 judges 8 bits alone, in
all layers and steps.
"""

import argparse
import importlib.util
import json
import os
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tiny_video
import torch
from PIL import Image, ImageDraw
from torch import Tensor

import braid_attn as braid

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Setting = tuple[str, float]  # A method and a share.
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


def denoise(
    model: Any, video: Tensor, steps: range, attend: Attend = braid.attention, exact_layers: int = 1
) -> Tensor:
    for index, block in enumerate(model.blocks):
        block.attn1.processor = partial(self_attention, braid.attention if index < exact_layers else attend)
    return tiny_video.denoise(model, video, steps)


def as_on_ranks(q: Tensor, k: Tensor, v: Tensor, *, ranks: int, sparse: float) -> Tensor:
    """What Ulysses computes: each rank meets the share over its own heads."""
    parts = zip(*(x.tensor_split(ranks, 2) for x in (q, k, v)), strict=True)
    return torch.cat([braid.attention(*part, sparse=sparse) for part in parts], 2)


def dense_methods() -> dict[str, Attend]:
    found: dict[str, Attend] = {"Braid, 8 bits": partial(braid.attention, precision="8bit")}
    if importlib.util.find_spec("comfy_kitchen"):
        int8 = importlib.import_module("comfy_kitchen").int8_attention
        found["comfy-kitchen, INT8"] = lambda *qkv: int8(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)
    return found


def methods(share: float, device: str, ranks: Sequence[int] = ()) -> dict[str, Attend]:
    if share == 1:
        return dense_methods()
    found: dict[str, Attend] = {"Braid": partial(braid.attention, sparse=share)}
    found |= {f"Braid, as on {n} ranks": partial(as_on_ranks, ranks=n, sparse=share) for n in ranks}
    if device == "cuda":
        found["Braid, 8 bits"] = partial(braid.attention, sparse=share, precision="8bit")
        if importlib.util.find_spec("comfy_kitchen"):
            sol_attn = partial(importlib.import_module("comfy_kitchen").sol_attn, topk_ratio=share)
            found |= {"Sol-Attn": sol_attn, "Spark-Attn": partial(sol_attn, key_order_from=0)}
    return found


def sample(
    model: Any, seed: int, shares: list[float], ranks: Sequence[int]
) -> tuple[Tensor, dict[Setting, Tensor]]:
    """The exact video, and that of each method at each share."""
    noise, rest = tiny_video.noise(seed).to(model.device), range(EXACT_STEPS, tiny_video.STEPS)
    start = denoise(model, noise, range(EXACT_STEPS))

    def run(share: float, attend: Attend) -> Tensor:
        if share == 1:
            return denoise(model, noise, range(tiny_video.STEPS), attend, exact_layers=0)
        return denoise(model, start, rest, attend)

    return denoise(model, start, rest), {
        (name, share): run(share, attend)
        for share in shares
        for name, attend in methods(share, model.device.type, ranks).items()
    }


def draw_frames(exact: Tensor, videos: dict[str, Tensor], path: Path) -> None:
    """The middle frame of each video, above four times its error."""
    margin, width, height = 18, tiny_video.WIDTH, tiny_video.HEIGHT
    picture = Image.new("RGB", ((width + 4) * (len(videos) + 1) - 4, margin + 2 * height + 4), "white")
    labelled = {f"{name}, {tiny_video.psnr(video, exact):.1f} dB": video for name, video in videos.items()}
    for column, (label, video) in enumerate({"exact": exact, **labelled}.items()):
        frame, want = (x[0, :, tiny_video.FRAMES // 2].float().clamp(-1, 1) / 2 + 0.5 for x in (video, exact))
        for row, colours in enumerate((frame, 4 * (frame - want).abs())):
            pixels = (255 * colours).clamp(max=255).byte().permute(1, 2, 0).cpu().numpy()
            picture.paste(Image.fromarray(pixels), (column * (width + 4), margin + row * (height + 4)))
        ImageDraw.Draw(picture).text((column * (width + 4) + 2, 2), label, fill="black", font_size=12)
    picture.save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weights", type=Path)
    parser.add_argument("--shares", type=float, nargs="+", default=[0.1, 0.2])
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--ranks", type=int, nargs="+", default=[], help="also as Ulysses on so many ranks")
    parser.add_argument("--json", type=Path, help="write each seed's PSNR to this file")
    parser.add_argument("--frames", type=Path, help="draw the last seed at the first share in this picture")
    options = parser.parse_args()
    os.environ["BRAID_8BIT"] = "always"  # A call of this small model could be too short to gain from 8 bits.
    model = tiny_video.load(options.weights).to(tiny_video.DEVICE).bfloat16()

    scores: dict[Setting, list[float]] = {}
    for seed in range(options.seeds):
        exact, videos = sample(model, seed, options.shares, options.ranks)
        for (name, share), video in videos.items():
            scores.setdefault((name, share), []).append(psnr := tiny_video.psnr(video, exact))
            print(f"seed {seed}, {name} at {share}: {psnr:.2f} dB", flush=True)
    for (name, share), psnrs in scores.items():
        print(f"{name} at {share}: {statistics.mean(psnrs):.1f} dB, and at least {min(psnrs):.1f}")

    if options.json:
        entries = [
            {"method": name, "share": share, "psnrs": psnrs} for (name, share), psnrs in scores.items()
        ]
        options.json.write_text(json.dumps(entries, indent=1) + "\n")
    if options.frames:
        first = {name: video for (name, share), video in videos.items() if share == options.shares[0]}
        draw_frames(exact, first, options.frames)


if __name__ == "__main__":
    main()
