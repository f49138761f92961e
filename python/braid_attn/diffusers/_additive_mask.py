"""Reads an additive mask that hides keys as the bools that context parallelism takes."""

import torch
from torch import Tensor

from .._ops.require import require

# Models hide a key with -10000, which is -9984 in bf16, or with less.
_HIDING_BIAS = -9000
_EXPECTED = f"0 for each visible key, at least one in a sample, and at most {_HIDING_BIAS} for the others"


def visible_keys(bias: Tensor, *, has_all_keys: bool) -> tuple[Tensor, Tensor]:
    """Bool ``[B, Sk]``, and a factor: 1, or NaN on a GPU if ``bias`` does more than hide keys.

    A finite bias on all the keys of a sample would hide none.
    """
    if bias.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            "attention_mask: requires a gradient, which context parallelism does not give; detach it"
        )
    is_visible, is_hidden = bias == 0, bias <= _HIDING_BIAS
    if has_all_keys:
        is_hidden = is_hidden & (is_visible.any(1, keepdim=True) | bias.isneginf())
    shown = bias.float().abs().ceil().copysign(bias).nan_to_num().clamp(-(2**30), 2**30).int()
    return is_visible, require(
        (is_visible | is_hidden).flatten(), shown.flatten(), "attention_mask", _EXPECTED
    )
