"""Runs one denoising step of a diffusers transformer, stock and on Braid."""

import torch

from . import info, models
from .timing import median_ms, relative_error

# By device: Qwen-Image at full width and 1328 x 1328 pixels, or narrow enough for a laptop.
_SETTINGS = {
    "cuda": (models.Size(heads=24, blocks=4, text_rows=77, side=83), torch.bfloat16, 2e-2),
    "cpu": (models.Size(heads=2, blocks=2, text_rows=77, side=48), torch.float32, 1e-4),
}


def run() -> int:
    device = info.best_device()
    size, dtype, tolerance = _SETTINGS[device.type]
    torch.manual_seed(0)
    stock = models.qwen_image(size, device, dtype)
    braid = models.on_braid(stock)
    print(f"Model:      Qwen-Image with random weights, {size.blocks} blocks of {size.heads} x 128, {dtype}")
    print(f"Tokens:     {size.text_rows} text + {size.side**2} image")
    print(f"Device:     {info.device_name(device)}")
    print(f"Back end:   {info.kernel(device, dtype, 128)}")

    difference = relative_error(braid(), stock())
    print(f"Difference: {difference:.1e} (relative L2, Braid against stock)")
    times = median_ms({"stock": stock, "Braid": braid}, device, rounds=7, block_ms=50)
    print(f"Stock:      {times['stock']:.1f} ms a step")
    print(f"Braid:      {times['Braid']:.1f} ms a step ({times['stock'] / times['Braid']:.2f}x)")
    if difference <= tolerance:
        return 0
    print(f"The difference is above {tolerance:.0e}, which is more than rounding explains.")
    return 1
