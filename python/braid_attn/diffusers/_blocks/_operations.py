"""The projections and joins that spare a block a pass over memory. A recording has each as one call."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from ..._ops.one_call import as_one_call
from ..._torch_compat import addmm_activation, dispatch_modes

_HOPPER = 9


@functools.cache
def has_fast_epilogue(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == _HOPPER


def gemm_with_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """``gelu(linear(x, weight, bias))`` for ``[B, S, C]``, with the tanh form in the GEMM's epilogue."""
    samples, rows, _ = x.shape
    return addmm_activation(bias, x.flatten(0, 1), weight.T, use_gelu=True).view(samples, rows, len(weight))


project_with_gelu = as_one_call(gemm_with_gelu)


@as_one_call
def project_joined(first: Tensor, second: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``linear(cat([first, second], -1), weight, bias)`` as two GEMMs, of which the second accumulates."""
    of_first, of_second = weight.split_with_sizes([first.shape[2], second.shape[2]], 1)
    out = functional.linear(first.flatten(0, 1), of_first, bias)
    return out.addmm_(second.flatten(0, 1), of_second.T).view(*first.shape[:2], -1)


@as_one_call
def join_rows(first: Tensor, second: Tensor) -> Tensor:
    """``cat([first, second], 1)``, only to be read. It is a view if the two are adjacent in memory."""
    # Neither autograd nor a tracer would know that a view of the first depends on the second.
    is_observed = first.requires_grad or second.requires_grad or dispatch_modes()
    samples, rows, channels = first.shape
    if (
        not is_observed
        and first.stride() == second.stride()
        and second.storage_offset() == first.storage_offset() + rows * first.stride(1)
        and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    ):
        return first.as_strided((samples, rows + second.shape[1], channels), first.stride())
    return torch.cat([first, second], 1)
