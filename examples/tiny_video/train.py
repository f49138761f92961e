"""Trains the small video model by flow matching, on cut-outs that move over scikit-image's photographs.

    python examples/tiny_video/train.py SECONDS WEIGHTS

It needs scikit-image, torch 2.9 or later, and about 360 seconds of an H200.
"""

import argparse
import time
from pathlib import Path

import skimage.data
import torch
import torch.nn.functional as F
from tiny_video import DEVICE, FRAMES, HEIGHT, WIDTH, build, is_text, save, shifted, velocity

import braid_attn as braid

PHOTOS = torch.cat(
    [
        F.interpolate(
            torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1)[None] / 127.5 - 1,
            (256, 256),
            mode="bilinear",
            antialias=True,
        )
        for name in ("astronaut", "coffee", "chelsea", "rocket", "immunohistochemistry")
    ]
).to(DEVICE)


def clips(count: int, frames: int, height: int, width: int) -> torch.Tensor:
    def uniform(*shape: int) -> torch.Tensor:
        return 2 * torch.rand(count, 1, 1, 1, *shape, device=DEVICE) - 1

    axes = torch.meshgrid(
        *(torch.arange(n, device=DEVICE) - n / 2 for n in (frames, height, width)), indexing="ij"
    )
    moment, place = axes[0][..., None], torch.stack([axes[2], axes[1]], -1)
    video = torch.zeros((), device=DEVICE)
    for layer in range(3):
        offset = (
            place
            - uniform(2) * torch.tensor([width / 2, height / 2], device=DEVICE)
            - 3 * uniform(2) * moment
        )
        where = offset / 128 * (1 + 0.3 * uniform(1)) + 0.5 * uniform(2)
        photo = PHOTOS[torch.randint(len(PHOTOS), (count,), device=DEVICE)]
        seen = F.grid_sample(photo, where.flatten(1, 2), padding_mode="reflection", align_corners=False)
        cover = (22 + 8 * uniform() - offset.norm(dim=-1)).clamp(0, 1)[:, None] if layer else 1
        video = video * (1 - cover) + seen.unflatten(2, (frames, height)) * cover
    return video


def main(seconds: float, path: Path) -> None:
    torch.manual_seed(0)
    model = build().to(DEVICE)
    braid.diffusers.enable(model)
    if DEVICE == "cuda":
        model.compile_repeated_blocks(fullgraph=True, dynamic=False)
    weights = {name: w for name, w in model.named_parameters() if not is_text(name)}
    matrices = {name for name, w in weights.items() if name.startswith("blocks.") and w.dim() == 2}
    optimizers = [
        torch.optim.Muon(
            [weights[name] for name in sorted(matrices)], 1, 0.01, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW(
            [w for name, w in weights.items() if name not in matrices], 1, (0.9, 0.95), weight_decay=0
        ),
    ]
    start, step = time.time(), 0
    while (done := (time.time() - start) / seconds) < 1:
        shape = (16, 8, HEIGHT // 2, WIDTH // 2) if done < 0.5 else (2, FRAMES, HEIGHT, WIDTH)
        video = clips(*(shape if DEVICE == "cuda" else (2, 2, 16, 16)))
        noise, level = torch.randn_like(video), shifted(torch.rand(len(video), device=DEVICE))
        with torch.autocast(DEVICE, torch.bfloat16):
            guess = velocity(model, torch.lerp(video, noise, level.view(-1, 1, 1, 1, 1)), level)
        loss = F.mse_loss(guess, noise - video)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 1.5e-3 * min(1, (step + 1) / 100, (1 - done) / 0.45)
            optimizer.step()
        model.zero_grad()
        if step % 500 == 0:
            print(f"step {step}, {done:.0%}: loss {loss.item():.4f}", flush=True)
        step += 1
    save(model.state_dict(), path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("seconds", type=float)
    parser.add_argument("weights", type=Path)
    options = parser.parse_args()
    main(options.seconds, options.weights)
