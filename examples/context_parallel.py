"""One denoising step of Qwen-Image, divided among ranks, beside the same step on one.

The model has random weights, so nothing is downloaded. A real pipeline takes the same one line.

    torchrun --nproc-per-node=4 examples/context_parallel.py [--ring 2] [--device cuda]
"""

import argparse
import os

import diffusers
import torch
import torch.distributed as dist

import braid_attn as braid

HEIGHT, WIDTH, PROMPT_ROWS = 13, 11, (29, 7)  # No mesh divides these evenly, nor the 3 heads.


@torch.no_grad()
def compare(device: torch.device, dtype: torch.dtype, ring: int, ulysses: int) -> float:
    """The relative difference between the two."""
    torch.manual_seed(0)  # Every rank needs the same weights and the same inputs.
    model = diffusers.QwenImageTransformer2DModel(num_layers=2, num_attention_heads=3, joint_attention_dim=64)
    model = torch.nn.Module.to(model, device, dtype)
    inputs = {
        "hidden_states": torch.randn(2, HEIGHT * WIDTH, 64).to(device, dtype),
        "encoder_hidden_states": torch.randn(2, max(PROMPT_ROWS), 64).to(device, dtype),
        "encoder_hidden_states_mask": (
            torch.arange(max(PROMPT_ROWS)) < torch.tensor(PROMPT_ROWS)[:, None]
        ).to(device),
        "timestep": torch.rand(2).to(device, dtype),
        "img_shapes": [[(1, HEIGHT, WIDTH)]] * 2,
    }
    alone = model(**inputs).sample.float()

    braid.diffusers.parallelize(model, ring=ring, ulysses=ulysses)
    together = model(**inputs).sample.float()  # Every rank gets the whole output.
    return float((together - alone).norm() / alone.norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ring", type=int, default=1, help="the other ranks go to Ulysses")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()

    ranks, device = int(os.environ.get("WORLD_SIZE", "1")), torch.device(options.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    if ranks > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    ulysses = ranks // options.ring
    difference = compare(
        device, torch.bfloat16 if device.type == "cuda" else torch.float32, options.ring, ulysses
    )
    if int(os.environ.get("RANK", "0")) == 0:
        print(f"Ring {options.ring} x Ulysses {ulysses} against one rank: {difference:.1e}")
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
