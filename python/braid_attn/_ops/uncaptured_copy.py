"""The op that takes a tensor out of the compiler's CUDA graphs, whose next replay would overwrite it."""

import torch
from torch import Tensor

from .registration import register

_copy = register("uncaptured_copy(Tensor x) -> Tensor", torch.clone, torch.empty_like, is_captured=False)


def to_keep(x: Tensor) -> Tensor:
    """``x``, which the caller has just computed, in memory that stays its own."""
    return _copy(x.detach()) if x.is_cuda and torch.compiler.is_compiling() else x
