"""Decides whether Braid runs a call of a fused layer. Each function returns the reason why not, or None."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn.attention.flex_attention import BlockMask

from .._checks import MAX_HEAD_DIM
from .._interception import in_forward_mode
from .._stream import Stream, ropes_of
from .._torch_compat import are_function_transforms_active, at_each_level, is_mapped
from ..compat._sdpa_support import (
    WIDE_HEAD,
    needs_gradient,
    requires_grad,
    unsupported_mask,
    unsupported_tensors,
    unsupported_trace,
)
from ..compat._slow_cases import slow_case
from ._precision import chosen_precision, head_dim_of, precision_of
from ._sparsity import sparsity_now


def flex_mask_among(arguments: Iterable[object]) -> str | None:
    for argument in arguments:
        if isinstance(argument, BlockMask):
            return "the mask is one of flex attention"
    return None


def unsupported_inputs(layer: Any, states: Tensor, arguments: Sequence[object]) -> str | None:
    """What shows before the projections, which then need not run twice."""
    head_dim = head_dim_of(layer)
    if head_dim > MAX_HEAD_DIM:
        return WIDE_HEAD
    if reason := unsupported_trace() or unsupported_tensors([states]) or flex_mask_among(arguments):
        return reason

    def has_gradients() -> bool:
        return needs_gradient([x for x in (*arguments, *layer.parameters()) if isinstance(x, Tensor)])

    reason = slow_case(states, head_dim, has_gradients)
    return reason if reason and precision_of(layer) == "exact" and sparsity_now(layer) is None else None


def slow_case_note(layer: Any) -> str:
    """For the report, by the layer's weights as they are now. Each call decides for itself."""
    weight = next((x for x in layer.parameters() if x.is_floating_point()), None)
    if weight is None or chosen_precision(layer) != "exact":
        return ""
    if reason := slow_case(weight, head_dim_of(layer), lambda: False):
        return f"; exact calls are left to torch, since {reason}"
    reason = slow_case(weight, head_dim_of(layer), lambda: True)
    return "" if reason is None else f"; training is left to torch, since {reason}"


def _has_tangent(table: Tensor) -> bool:
    levels = [table] if is_dynamo_compiling() else [x for x in at_each_level(table) if not is_mapped(x)]
    return any(forward_ad.unpack_dual(x).tangent is not None for x in levels)


def learned_tables(streams: Sequence[Stream]) -> str | None:
    """Many models repeat each entry, and Braid reads one copy, which would stand for both in a derivative."""
    if not (torch.is_grad_enabled() or in_forward_mode()):
        return None
    ropes = [rope for stream in streams for rope in ropes_of(stream) if rope is not None]
    tables = [table for rope in ropes for table in (rope.cos, rope.sin)]
    if requires_grad(tables):
        return "a table of RoPE needs a gradient"
    if tables and torch.is_grad_enabled() and is_dynamo_compiling() and are_function_transforms_active():
        return "compiled within torch.func, a table of RoPE may need a gradient"
    return "a table of RoPE has a tangent" if in_forward_mode() and any(map(_has_tangent, tables)) else None


def _unsupported_ropes(stream: Stream) -> str | None:
    for rope, x in zip(ropes_of(stream), (stream.q, stream.k), strict=True):
        if rope is None:
            continue
        samples, rows = (1, *rope.cos.shape[:2])[:2] if rope.cos.dim() == 2 else rope.cos.shape[:2]
        if rows != x.shape[1] or (samples != 1 and samples != x.shape[0]):
            return "a table of RoPE has other rows or samples than its input"
    return None


def unsupported_streams(streams: Sequence[Stream], mask: Tensor | None) -> str | None:
    for stream in streams:
        if reason := _unsupported_ropes(stream):
            return reason
    if mask is None:
        return None
    q = streams[0].q
    queries, keys = sum([each.q.shape[1] for each in streams]), sum([each.k.shape[1] for each in streams])
    return unsupported_mask(mask, q, [q.shape[0], q.shape[2], queries, keys])
