"""Shows what sparsity and 8 bits cost a pipeline's result, and what they gain."""

from __future__ import annotations

import io
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.utils.logging import tqdm
from PIL import Image
from torch import Tensor

from .._checks import wrong_type
from .._interception import fallbacks
from .._pipeline import named_models
from ._exact import exact
from ._frames import frames_of, psnr, side_by_side
from ._layer_errors import layer_errors
from ._noise import Noise, gpus_in_use
from ._precision import chosen_precision
from ._sparsity import sparsity_of

_WORST_LAYERS = 5
_LEAST_PSNR_OF_A_REPEAT = 20  # Compiled code rounds otherwise than eager code. Other noise gives about 10 dB.


@dataclass(frozen=True)
class Comparison:
    """Of a pipeline as it is set, against its exact run. Print it for a summary.

    Attributes:
        psnr: Of the results, in dB. It is infinite if they are equal.
        seconds: What a run takes as it is set.
        exact_seconds: What an exact run takes.
        errors: By the path of each layer that approximated, the relative L2 error of its attention against
            exact attention on the same inputs. Of its 1st, 2nd, 4th, 8th... such call, the worst counts.
        fallbacks: By the reason, how many calls of one run stayed exact or were passed on.
        picture: Up to four frames of each result, side by side, with the exact ones on the left.
    """

    psnr: float
    seconds: float
    exact_seconds: float
    errors: dict[str, float]
    fallbacks: dict[str, int]
    picture: Image.Image

    def __str__(self) -> str:
        worst = sorted(self.errors, key=self.errors.__getitem__, reverse=True)[:_WORST_LAYERS]
        lines = [
            f"PSNR: {self.psnr:.1f} dB",
            f"Time: {self.seconds:.2f} s against {self.exact_seconds:.2f} s, "
            f"{self.exact_seconds / self.seconds:.2f} times as fast",
            f"Largest errors, of {len(self.errors)} layers:" if worst else "No layer's error was measured",
            *(f"  {path or 'the model'}: {self.errors[path]:.3f}" for path in worst),
            *(f"Fell back {count} times ({reason})" for reason, count in self.fallbacks.items()),
        ]
        return "\n".join(lines)

    def _repr_png_(self) -> bytes:
        """The image that a notebook shows."""
        file = io.BytesIO()
        self.picture.save(file, "PNG")
        return file.getvalue()


def _label_of(pipeline: Any) -> str:
    modules = [module for model in named_models(pipeline) for module in model.modules()]
    kinds = {
        "sparse": any(sparsity_of(module) is not None for module in modules),
        "8 bits": any(chosen_precision(module) == "8bit" for module in modules),
    }
    if not any(kinds.values()):
        raise ValueError(
            "pipeline: has no layer that is sparse or in 8 bits; "
            "expected braid.diffusers.enable with sparse or precision first"
        )
    return ", ".join(kind for kind, is_used in kinds.items() if is_used)


def _clock() -> float:
    for index in gpus_in_use():
        torch.cuda.synchronize(index)
    return time.perf_counter()


def _timed(run: Callable[[], Any], noise: Noise) -> tuple[Tensor, float]:
    with noise.rewound_afterwards():
        start = _clock()
        result = run()
        seconds = _clock() - start
    return frames_of(result), seconds


def _require_repeatable(first: Tensor, second: Tensor) -> None:
    if first.shape != second.shape or psnr(second, first) < _LEAST_PSNR_OF_A_REPEAT:
        raise ValueError(
            "run: gave two different results with one setting; expected the same seed and inputs each time"
        )


def compare(pipeline: Any, run: Callable[[], Any]) -> Comparison:
    """Runs a pipeline as `enable` has set it, and exactly, to tell whether that setting is safe for it.

    ``run`` is called three times, without gradients: eagerly to measure each layer, which also warms up, and
    then timed, as set and exactly.

    Args:
        pipeline: A pipeline or a model, with layers that are sparse or in 8 bits.
        run: Runs it, and returns its output, or the images or frames in that. torch's generators are put
            back after each call, so that all draw the same noise.
    """
    if not callable(run):
        raise wrong_type("run", run, "a function that runs the pipeline and returns its output")
    label, noise = _label_of(pipeline), Noise()
    with torch.no_grad(), tqdm(total=3, unit="run", desc="Measuring layers") as progress:
        before = fallbacks()
        with noise.rewound_afterwards(), noise, layer_errors(pipeline) as errors:
            first_frames = frames_of(run())
        counts = {reason: count - before.get(reason, 0) for reason, count in fallbacks().items()}
        progress.update()

        progress.set_description(f"Timing ({label})")
        frames, seconds = _timed(run, noise)
        _require_repeatable(first_frames, frames)
        progress.update()

        progress.set_description("Timing (exact)")
        with exact(pipeline):
            exact_frames, exact_seconds = _timed(run, noise)
        progress.update()
    return Comparison(
        psnr(frames, exact_frames),
        seconds,
        exact_seconds,
        errors,
        {reason: count for reason, count in counts.items() if count},
        side_by_side(frames, exact_frames, label),
    )
