"""Autocast for attention's inputs."""

import torch
from torch import Tensor


def is_autocasting(x: Tensor) -> bool:
    device = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # A device is slow to name itself.
    return device != "meta" and torch.is_autocast_enabled(device)


def autocast(tensors: list[Tensor]) -> list[Tensor]:
    """Casts as ``scaled_dot_product_attention`` does under autocast."""
    if not is_autocasting(tensors[0]):
        return tensors
    dtype = torch.get_autocast_dtype(tensors[0].device.type)
    return [x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors]
