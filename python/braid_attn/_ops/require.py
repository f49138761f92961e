"""The op that checks indices and lengths on their own device."""

from torch import Tensor, float32

from .. import _native
from .registration import define_op


def _allocate(verdicts: Tensor, *_: object) -> Tensor:
    return verdicts.new_ones((), dtype=float32)


def _run(verdicts: Tensor, values: Tensor, argument: str, expected: str) -> Tensor:
    factor = _allocate(verdicts)
    _native.require(verdicts, values, argument, expected, factor)
    return factor


# Returns 1 if all the verdicts are true. If not, the CPU raises, and a GPU returns NaN and raises later.
require = define_op(
    "require(Tensor verdicts, Tensor values, str argument, str expected) -> Tensor",
    _run,
    _allocate,
    has_samples=False,
)
