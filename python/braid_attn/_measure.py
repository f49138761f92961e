"""Measures what 8 bits would cost each layer of a model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from ._checks import MAX_8BIT_HEAD_DIM
from ._ops import format1, joint
from ._ops.problem import Problem
from ._pipeline import named_models

ATTENTION_OPS = {torch.ops.braid.attention.default, torch.ops.braid.attention.uncaptured}
_STORED_OPS = {getattr(torch.ops.braid, name).default: run for name, (_, run) in format1.OPS.items()}


def relative_error(got: list[Tensor], want: list[Tensor]) -> Tensor:
    got_all, want_all = (torch.cat([x.flatten() for x in outs]).double() for outs in (got, want))
    error: Tensor = (got_all - want_all).norm() / want_all.norm().clamp(torch.finfo(torch.float64).tiny)
    return error


class LayerTracker(TorchFunctionMode):
    """The base of a mode that files errors under the path of the module that is running."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.paths = {
            module: path
            for root, name in named_models(model).items()
            for path, module in root.named_modules(prefix=name)
        }
        self.running = [""]  # The paths of the modules that have been entered and not left.
        self.errors: dict[str, list[Tensor]] = {}

    def enter(self, module: torch.nn.Module, *_: Any) -> None:
        self.running.append(self.paths.get(module, self.running[-1]))

    def leave(self, *_: Any) -> None:
        self.running.pop()

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        # The hooks are global, since a norm with a hook of its own is no longer fused.
        with (
            register_module_forward_pre_hook(self.enter),
            register_module_forward_hook(self.leave, always_call=True),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            self,
        ):
            yield


class _Comparison(LayerTracker):
    """Runs each of Braid's attention ops in both precisions, and goes on with the exact result."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _STORED_OPS:
            with self:  # Or this mode would not see the op that it decomposes into.
                return _STORED_OPS[func](*args)
        if func not in ATTENTION_OPS:
            return func(*args, **(kwargs or {}))
        given = Problem(*args, **(kwargs or {}))._replace(precision="exact")
        exact = joint.run(given)
        is_narrow = max(given.q[0].shape[-1], given.v[0].shape[-1]) <= MAX_8BIT_HEAD_DIM
        if is_narrow and given.cu_seqlens_q is None and not given.softcap:
            count = len(given.q)
            error = relative_error(joint.run(given._replace(precision="8bit"))[:count], exact[:count])
            self.errors.setdefault(self.running[-1], []).append(error)
        return exact


def measure_8bit_error(model: Any, step: Callable[[], object]) -> dict[str, float]:
    """Calls ``step``, and finds the error that ``precision="8bit"`` would make in each layer of ``model``.

    The step runs exactly, eagerly and without gradients, so each layer is measured on its true inputs. Layers
    with a head dim above 128, a softcap or a packed batch, and those divided among ranks, are left out. A
    call that would run exactly, as it is too short to gain or is on the CPU, has an error of 0.

    Args:
        model: A module that calls Braid's attention, or a pipeline of such.
        step: Runs it on real inputs, once or for a whole picture.

    Returns:
        By the path of the innermost module around a call, the relative L2 error of the attention's output. Of
        several calls, the worst counts.
    """
    comparison = _Comparison(model)
    with comparison.tracking():
        step()
    if not comparison.errors:
        raise ValueError(
            "step: made no call of Braid's attention that could run in 8 bits; "
            "expected it to run the model, after braid.diffusers.enable if that is one of diffusers'"
        )
    return {path: max(map(float, errors)) for path, errors in comparison.errors.items()}
