"""Turns the ``sparse`` and ``dense_steps`` of `enable` into each layer's sparsity."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from torch.nn import MultiheadAttention

from .._checks import MAX_SPARSE_HEAD_DIM, require_sparse, wrong_type
from ..distributed._request import require_no_ring
from ._denoiser import Denoiser
from ._model_call import ModelCall
from ._paths import matching
from ._precision import head_dim_of
from ._schedule import Schedule, scheduler_of
from ._sharding import ROWS_ATTRIBUTE
from ._sparsity import TEXT_IN_KEYS, UNKNOWN_TEXT, Sparsity, set_exact, set_sparsity, sparsity_of

Shares = float | Mapping[str, float | None]

# These blocks take a text argument, as those that can be sparse do, but do not join it to their queries.
_EXACT_BLOCKS = {
    "HiDreamImageSingleTransformerBlock": UNKNOWN_TEXT,
    "NucleusMoEImageTransformerBlock": TEXT_IN_KEYS,
    "PRXBlock": TEXT_IN_KEYS,
}


class _Default(float):
    """The default of an argument, as opposed to the same number from the caller."""


DENSE_STEPS: float = _Default(0.2)


def _require_dense_steps(share: Any) -> None:
    if isinstance(share, bool) or not isinstance(share, Real):
        raise wrong_type("dense_steps", share, "a share of the steps, such as 0.2")
    if not 0 <= float(share) <= 1:
        raise ValueError(f"dense_steps: got {share}; expected a share of the steps, from 0 to 1")


def _asked_shares(layers: dict[str, Any], asked: Shares | None) -> dict[str, float]:
    """By path. A layer that keeps what it has is left out."""
    if not isinstance(asked, Mapping):
        return {} if asked is None else dict.fromkeys(layers, require_sparse(asked) or 1.0)
    shares: dict[str, float | None] = dict.fromkeys(layers, 1.0)
    for pattern, share in asked.items():
        checked = None if share is None else require_sparse(share) or 1.0
        shares |= dict.fromkeys(matching("sparse", pattern, layers), checked)
    return {path: share for path, share in shares.items() if share is not None}


def _obstacles(denoiser: Denoiser) -> dict[str, str]:
    """Why a layer cannot be sparse, by its path."""
    reasons, joins_text = {}, denoiser.joins_text()
    for path, layer in denoiser.layers.items():
        if head_dim_of(layer) > MAX_SPARSE_HEAD_DIM:
            reasons[path] = f"its head dim is above {MAX_SPARSE_HEAD_DIM}"
        elif isinstance(layer, MultiheadAttention):
            reasons[path] = "it is torch's MultiheadAttention"
        elif reason := _EXACT_BLOCKS.get(type(denoiser.block_of(path)).__name__):
            reasons[path] = reason
        elif joins_text and not denoiser.may_locate_text(path):
            reasons[path] = UNKNOWN_TEXT
    return reasons


def _new_schedule(pipeline: Any, dense_steps: float) -> Schedule | None:
    if dense_steps == 0:
        return None
    if scheduler_of(pipeline) is None:
        raise ValueError(
            f"dense_steps: is {dense_steps}, but {type(pipeline).__name__} has no scheduler to read the step "
            "from; expected a pipeline, or dense_steps=0 with the first steps in braid.diffusers.exact(model)"
        )
    return Schedule(pipeline, float(dense_steps))


def _kept_schedule(pipeline: Any, kept: list[Sparsity]) -> Schedule | None:
    """The models may have been copied, or put into another pipeline."""
    present = next(filter(None, (each.call.schedule for each in kept)), None)
    if present is None or scheduler_of(pipeline) is None:
        return present
    return Schedule(pipeline, present.dense_steps)


@dataclass(frozen=True)
class SparseChoice:
    """It is checked as it is made, and changes nothing until it is applied."""

    layers: dict[str, Any]  # By their paths in the report, as the next two are.
    shares: dict[str, float]  # Those that were asked for.
    obstacles: dict[str, str | None]
    denoisers: list[Denoiser]
    schedule: Schedule | None

    @classmethod
    def of(
        cls,
        pipeline: Any,
        layers: dict[str, Any],
        denoisers: list[Denoiser],
        asked: Shares | None,
        dense_steps: float,
    ) -> SparseChoice:
        _require_dense_steps(dense_steps)
        shares = _asked_shares(layers, asked)
        obstacles: dict[str, str | None] = dict.fromkeys(layers, "it is not in a denoiser")
        for denoiser in denoisers if shares else ():
            found = _obstacles(denoiser) | (denoiser.exact_by_default() if isinstance(asked, Real) else {})
            obstacles |= {denoiser.prefix + path: found.get(path) for path in denoiser.layers}

        for path, share in shares.items():
            rows = getattr(layers[path], ROWS_ATTRIBUTE, None)
            if rows is not None and share < 1 and obstacles[path] is None:
                require_no_ring("sparse", rows.sharding.mesh.ring.size)

        kept = [each for path, layer in layers.items() if path not in shares and (each := sparsity_of(layer))]
        if asked is None and dense_steps is DENSE_STEPS:
            schedule = _kept_schedule(pipeline, kept)
        else:
            is_any_sparse = kept or any(share < 1 for share in shares.values())
            schedule = _new_schedule(pipeline, dense_steps) if is_any_sparse else None
        return cls(layers, shares, obstacles, denoisers, schedule)

    def apply(self) -> None:
        for path, share in self.shares.items():
            set_exact(self.layers[path], self.obstacles[path] if share < 1 else None)
        for denoiser in self.denoisers:
            self._apply_to(denoiser)
        for sparsity in filter(None, map(sparsity_of, self.layers.values())):
            sparsity.call.schedule = self.schedule

    def _apply_to(self, denoiser: Denoiser) -> None:
        paths = [denoiser.prefix + path for path in denoiser.layers]
        sparse = [path for path in paths if self.shares.get(path, 1) < 1 and self.obstacles[path] is None]
        if sparse:
            call, joins_text = ModelCall.attach(denoiser.model, denoiser.outermost), denoiser.joins_text()
            for path in sparse:
                set_sparsity(self.layers[path], Sparsity(self.shares[path], call, joins_text))
        elif not any(map(sparsity_of, denoiser.layers.values())):
            ModelCall.detach(denoiser.model)
