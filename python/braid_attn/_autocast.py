"""Autocast for attention's inputs."""

import torch
from torch import Tensor


def autocast(tensors: list[Tensor]) -> list[Tensor]:
    """Casts as ``scaled_dot_product_attention`` does under autocast."""
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return [x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors]
