"""Compares tensors by their hashes, on their device and without waiting for it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _native

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_RANK = 4


def bits_of(x: Tensor) -> Tensor:
    """Its elements as integers, with at most four axes."""
    if x.is_complex() or x.is_neg():
        x = x.detach().resolve_conj().resolve_neg()
        x = torch.view_as_real(x) if x.is_complex() else x
    if x.dim() > _MAX_RANK:
        x = x.flatten(_MAX_RANK - 1)
    return x.view(_INTEGER_OF_SIZE[x.itemsize])


def digest(tensors: Sequence[Tensor]) -> Tensor:
    """An int64 hash of the elements of each tensor, in their order. Strides have no part in it."""
    return digest_of_bits([bits_of(x) for x in tensors])


def digest_of_bits(tensors: list[Tensor]) -> Tensor:
    sums = tensors[0].new_empty(size=(len(tensors),), dtype=torch.int64)
    _native.digest(tensors, sums)
    return sums
