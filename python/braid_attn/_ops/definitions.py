"""The row-wise steps in torch's own ops and in fp32, for the derivatives that have no kernel."""

import torch
from torch import Tensor

from .._transforms import LayerNorm, Norm, Rope


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    """Over the last axis, or over the last two if the weight or bias spans them."""
    x = x.float()
    if norm is None:
        return x
    weight, bias = norm.weight, norm.bias if isinstance(norm, LayerNorm) else None
    spans_heads = any(table is not None and table.shape[0] != x.shape[-1] for table in (weight, bias))
    rows = x.flatten(-2) if spans_heads else x
    if isinstance(norm, LayerNorm):
        rows = rows - rows.mean(-1, keepdim=True)
    rows = rows * torch.rsqrt((rows * rows).mean(-1, keepdim=True) + norm.eps)
    if weight is not None:
        rows = rows * weight.float()
    if bias is not None:
        rows = rows + bias.float()
    return rows.reshape(x.shape)


def _pairs(x: Tensor, rope: Rope) -> tuple[Tensor, Tensor]:
    """The first and the second channel of each pair."""
    count = rope.cos.shape[-1]
    if rope.layout == "half":
        return x[..., :count], x[..., count : 2 * count]
    return x[..., : 2 * count : 2], x[..., 1 : 2 * count : 2]


def _with_heads(table: Tensor) -> Tensor:
    return table if table.dim() == 4 else table.unsqueeze(-2)


def norm_rope(x: Tensor, norm: Norm | None, rope: Rope | None) -> Tensor:
    x = normalize(x, norm)
    if rope is None:
        return x
    cos, sin = _with_heads(rope.cos).float(), _with_heads(rope.sin).float()
    first, second = _pairs(x, rope)
    turned = first * cos - second * sin, first * sin + second * cos
    rotated = torch.stack(turned, -2 if rope.layout == "half" else -1).flatten(-2)
    width = rotated.shape[-1]
    return rotated if width == x.shape[-1] else torch.cat([rotated, x[..., width:]], -1)


def rope_gradients(gradient: Tensor, x: Tensor, norm: Norm | None, rope: Rope) -> tuple[Tensor, Tensor]:
    """Those of cos and sin, given that of `norm_rope`. ``x`` may be NaN where that gradient is 0."""

    def product(of_out: Tensor, channel: Tensor) -> Tensor:
        return of_out * torch.where(of_out == 0, 0, channel)

    def summed(terms: Tensor, table: Tensor) -> Tensor:
        return terms.sum_to_size(_with_heads(table).shape).reshape(table.shape).to(table.dtype)

    (of_first, of_second), (first, second) = _pairs(gradient, rope), _pairs(normalize(x, norm), rope)
    return (
        summed(product(of_first, first) + product(of_second, second), rope.cos),
        summed(product(of_second, first) - product(of_first, second), rope.sin),
    )


def merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Where all LSEs are -inf, the results are constants, so their tangents are 0."""
    stacked = torch.stack(lses)
    is_ignored = stacked == -torch.inf
    logits = stacked.masked_fill(is_ignored, torch.finfo(torch.float32).min)
    peak = logits.detach().amax(0)
    weights = (logits - peak).exp()
    total = weights.sum(0)
    parts = torch.stack(outs).float().masked_fill(is_ignored.mT[..., None], 0)
    return (parts * (weights / total).mT[..., None]).sum(0), peak + total.log()


def table_rows(table: Tensor, index: Tensor | None) -> Tensor:
    """A modulation's table, to broadcast against ``[B, S, C]``. A bad index gives NaN, as the kernels do."""
    if index is None:
        return table.float() if table.dim() == 3 else table.float()[:, None]
    clamped = index.long().clamp(-table.shape[0], table.shape[0] - 1)
    return table.float()[clamped] * torch.where(clamped == index, 1, torch.nan)[..., None]


def modulate(
    x: Tensor, shift: Tensor | None, scale: Tensor | None, index: Tensor | None, norm: Norm | None
) -> Tensor:
    x = normalize(x, norm)
    if scale is not None:
        x = x * (1 + table_rows(scale, index))
    return x if shift is None else x + table_rows(shift, index)


def gated_residual(
    residual: Tensor, update: Tensor, gate: Tensor | None, index: Tensor | None, norm: Norm | None = None
) -> Tensor:
    update = normalize(update, norm)
    return residual.float() + (update if gate is None else update * table_rows(gate, index))
