"""Finds out whether another library would act on a call of torch's ``scaled_dot_product_attention``.

Such a library may gather keys from other ranks or change the scores, so Braid's stand-ins pass the call on.
What a mode or a tensor subclass does cannot be known without running it, so all but the known ones count.
So do the modes of torch that need its own attention: ``sdpa_kernel(MATH)``, and nested derivatives.
"""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor
from torch.backends import cuda
from torch.compiler import is_dynamo_compiling
from torch.nn.attention import SDPBackend

from ._recomputation import running_checkpoints
from ._torch_compat import (
    are_function_transforms_active,
    constant_in_graphs,
    derivative_levels,
    dispatch_modes,
    function_modes,
    is_forward_mode,
    may_have_saved_tensor_hooks,
    sdpa_priority_order,
)

# torch's own modes trace, count or set defaults. The exception is the one for its context parallelism.
_HARMLESS_MODES = "torch.", "braid_attn."
_CONTEXT_PARALLEL_MODES = "torch.distributed.tensor.experimental."
# Parameters, causal biases, the tensors of tracers, and the results of collectives that are under way.
_HARMLESS_TENSORS = "torch.nn.", "torch._subclasses.", "torch.distributed._functional_collectives"

_logger = logging.getLogger("braid_attn")
_counts: Counter[str] = Counter()
_PASSES_ON = "passes attention on to the code that would run without it"
_REASONS_ATTRIBUTE = "_braid_reasons"  # On a checkpoint.


class _ThreadState(threading.local):
    reason_in_forward_pass: str | None = None  # It is set during a recomputation.


_thread = _ThreadState()


def _foreign_mode(modes: list[object]) -> str | None:
    for mode in modes:
        module = type(mode).__module__
        if not module.startswith(_HARMLESS_MODES) or module.startswith(_CONTEXT_PARALLEL_MODES):
            return f"the mode {type(mode).__name__} is active"
    return None


def _is_math_selected() -> bool:
    """These switches hold for the CPU too."""
    if not (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()):
        return True
    return cuda.math_sdp_enabled() and sdpa_priority_order()[:1] == [SDPBackend.MATH.value]


@constant_in_graphs  # Dynamo sets these states as it traces the contexts that set them.
def _mode_of_torch() -> str | None:
    """The states of torch in which only its own attention will do."""
    if are_function_transforms_active() and derivative_levels() > 1:
        return "torch.func is taking a second derivative"
    return "sdpa_kernel selects the MATH backend" if _is_math_selected() else None


@constant_in_graphs
def in_forward_mode() -> bool:
    return is_forward_mode()


@constant_in_graphs
def is_differentiating() -> bool:
    """Whether forward mode or ``torch.func`` may differentiate a tensor whose ``requires_grad`` is false."""
    return is_forward_mode() or (are_function_transforms_active() and derivative_levels() > 0)


def _note_in_checkpoints(reason: str | None) -> None:
    for checkpoint, attribute in running_checkpoints():
        if not hasattr(checkpoint, _REASONS_ATTRIBUTE):
            reasons = [] if reason is None else [reason]
            setattr(checkpoint, _REASONS_ATTRIBUTE, reasons)
            if reasons:
                setattr(checkpoint, attribute, partial(_recompute, reasons, getattr(checkpoint, attribute)))
        elif reason is None:
            getattr(checkpoint, _REASONS_ATTRIBUTE).clear()


def _recompute(reasons: list[str], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A mode around a checkpoint is off in its recomputation, which must still save the same tensors.

    ``reasons`` is empty if some call met no mode. The mode then began inside the function, and will again.
    """
    before = _thread.reason_in_forward_pass
    _thread.reason_in_forward_pass = reasons[0] if reasons else before
    try:
        return function(*args, **kwargs)
    finally:
        _thread.reason_in_forward_pass = before


def intercepting_mode() -> str | None:
    """Like the functions below, this returns a reason, or None if Braid may take the call."""
    reason = _mode_of_torch() or _foreign_mode(function_modes())
    if is_dynamo_compiling():  # Dynamo traces without the dispatch modes.
        return reason
    reason = reason or _foreign_mode(dispatch_modes()) or _thread.reason_in_forward_pass
    if may_have_saved_tensor_hooks():  # A checkpoint without reentrance sets them.
        _note_in_checkpoints(reason)
    return reason


def intercepting_tensor(values: Iterable[object]) -> str | None:
    for value in values:
        kind = type(value)
        if (
            kind is not Tensor
            and isinstance(value, Tensor)
            and not kind.__module__.startswith(_HARMLESS_TENSORS)
        ):
            return f"a tensor is a {kind.__name__}"
    return None


@constant_in_graphs
def count_fallback(reason: str, action: str = _PASSES_ON, *, topic: str = "") -> None:
    """Counts a fallback, and logs each reason once. Compiled code counts once for each trace."""
    if topic + reason not in _counts:
        _logger.warning(f"Braid {action}, since %s", reason)
    _counts[topic + reason] += 1


def fallbacks() -> dict[str, int]:
    """How many calls Braid's stand-ins have passed on in this process, by the reason."""
    return dict(_counts)
