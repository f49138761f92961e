"""Between a padded batch and its live rows, packed. Unpadding waits for the device, to count them."""

import torch
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put((indices,), values)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input


def _unpad(x: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if kept.shape != x.shape[:2]:
        raise ValueError(f"attention_mask: has shape {list(kept.shape)}; expected {list(x.shape[:2])}")
    indices = kept.flatten().nonzero()[:, 0]
    lengths = torch.cat([lengths.new_zeros(1), lengths])
    return (
        index_first_axis(x.flatten(0, 1), indices),
        indices,
        lengths.cumsum(0, dtype=torch.int32),
        int(lengths.max()),
    )


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The rows of either mask, their indices, their boundaries, the longest length, and the used lengths."""
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    return *_unpad(hidden_states, kept, kept.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Each row of the mask lists the lengths of the sequences that lie end to end in that sample."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _unpad(hidden_states, kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Padding is 0."""
    return torch.unflatten(index_put_first_axis(hidden_states, indices, batch * seqlen), 0, (batch, seqlen))
