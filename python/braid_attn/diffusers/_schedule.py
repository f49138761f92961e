"""Reads from a pipeline's scheduler whether a step is one of the first, which run without sparsity."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._torch_compat import constant_in_graphs

DENSE, SPARSE = "dense", "sparse"
_UNKNOWN = "the scheduler does not show which step this is"


def scheduler_of(pipeline: Any) -> Any:
    """None for a bare model."""
    if isinstance(pipeline, torch.nn.Module):
        return None
    scheduler = getattr(pipeline, "scheduler", None)
    return pipeline.components.get("scheduler") if scheduler is None else scheduler


def _reference_to(pipeline: Any) -> Callable[[], Any]:
    """Its models hold this, so a strong one would keep their memory until Python collects cycles."""
    return weakref.ref(pipeline) if hasattr(type(pipeline), "__weakref__") else lambda: pipeline


def _index_of(timestep: Any, timesteps: Any) -> int | None:
    """Of the nearest, since the timestep may have been cast to the model's dtype. This waits for the GPU."""
    if not isinstance(timestep, (Tensor, Real)):
        return None
    value = float(torch.as_tensor(timestep).max())
    table = torch.as_tensor(timesteps).cpu().double()
    return int((table - value).abs().argmin())


class Schedule:
    """One serves all the models of a pipeline, since they may divide a run's steps among them."""

    def __init__(self, pipeline: Any, dense_steps: float) -> None:
        self.dense_steps = dense_steps
        self._pipeline: Callable[[], Any] | None = _reference_to(pipeline)
        self._scheduler = scheduler_of(pipeline)
        self._timesteps: Any = None  # Schedulers make them anew for each run.
        self._first: int | None = None  # The index at which the run began.

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a pipeline follows the copy of its scheduler. A copy of a model brings no pipeline."""
        return vars(self) | {"_pipeline": None}

    @constant_in_graphs
    def verdict(self, timestep: Any) -> str:
        """`DENSE`, `SPARSE`, or why it cannot tell. Asking again within a step changes nothing."""
        pipeline = self._pipeline and self._pipeline()
        if pipeline is not None:
            self._scheduler = scheduler_of(pipeline)
        scheduler = self._scheduler
        timesteps = getattr(scheduler, "timesteps", None)
        if timesteps is None or len(timesteps) == 0:
            return _UNKNOWN
        if timesteps is not self._timesteps:
            self._timesteps, self._first = timesteps, None

        if not hasattr(scheduler, "step_index"):  # DDIM and its kin keep no count.
            index = first = _index_of(timestep, timesteps)
        elif scheduler.step_index is None:  # The run's first step will set it.
            self._first = None
            return DENSE
        else:
            index, first = scheduler.step_index, getattr(scheduler, "begin_index", None)
            if first is None or first > index:
                first = max(index - 1, 0)
        if index is None or first is None or index >= len(timesteps):
            return _UNKNOWN
        if self._first is None or index < self._first:
            self._first = first

        order = getattr(scheduler, "order", 1)  # Heun's method, for one, has two timesteps for a step.
        steps = math.ceil((len(timesteps) - self._first) / order)
        dense_steps = math.ceil(round(self.dense_steps * steps, 6))
        return DENSE if (index - self._first) // order < dense_steps else SPARSE
