"""Has diffusers' FirstBlockCache decide from the rows of all ranks, so that they all skip the same blocks."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..distributed._communicator import Mesh
from ..distributed._eager import never_compiled
from ..distributed._header import agree, shared_errors

_DECISION = "_should_compute_remaining_blocks"


@never_compiled
def _has_changed_enough(hook: Any, mesh: Mesh, residual: Tensor) -> bool:
    """Whether mean |residual - previous| > threshold * mean |previous|. As the hook does, it syncs."""
    with shared_errors(mesh):
        previous, sums = hook.state_manager.get_state().head_block_residual, None
        if previous is not None:
            sums = torch.stack([x.abs().sum(dtype=torch.float32) for x in (residual - previous, previous)])
        own = None if sums is None else sums.tolist()
    metadata = {"FirstBlockCache: the threshold": float(hook.threshold)}
    parts = agree(mesh, "the decision of a FirstBlockCache", metadata, part=own).parts
    if None in parts:
        return True
    change, size = map(sum, zip(*parts, strict=True))
    return bool(change > hook.threshold * size)


class SharedDecisions:
    """It lasts one call of a model, so a cache may be added, removed or copied between calls."""

    def __init__(self, hooks: Iterable[Any], mesh: Mesh) -> None:
        self._hooks = [hook for hook in hooks if type(hook).__name__ == "FBCHeadBlockHook"]
        for hook in self._hooks:
            if not hasattr(hook, _DECISION):
                raise NotImplementedError("model: has a FirstBlockCache that Braid does not know; remove it")
            vars(hook)[_DECISION] = partial(_has_changed_enough, hook, mesh)

    def end(self) -> None:
        while self._hooks:
            vars(self._hooks.pop()).pop(_DECISION, None)
