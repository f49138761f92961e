"""Decides for each call whether a block runs fused."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from ..._torch_compat import (
    are_function_transforms_active,
    forward_hooks_of,
    global_hooks,
    has_hooks,
    is_compiled,
    is_forward_mode,
    modules_in,
)
from ...compat._sdpa_support import unsupported_tensors, unsupported_trace
from .._patches import interceptor_of, interceptor_of_class, interceptor_of_sdpa
from .._processor import FusedProcessor
from ._check import verdict_on
from ._deferred import Deferred, computed
from ._models import REPLAYED_MODELS, SAMPLES, name_of
from ._module_view import Inlined, ModuleView, run_fused

_HARMLESS_HOOKS = "torch.", "braid_attn."  # They track modules, and change nothing.

# An output layer or a model keeps the classes of the stock processors, to be stock when its blocks are.
PROCESSORS_ATTRIBUTE = "_braid_processors"


def _may_fuse(arguments: Iterable[object]) -> bool:
    """Whatever makes attention run as stock does so here, as it may need torch's second derivatives.

    Forward mode and ``torch.func`` do too: tangents have no fused kernel, and wrapped tensors no memory.
    """
    if is_forward_mode() or are_function_transforms_active():
        return False
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    if not tensors or any(type(each) is not Tensor for each in tensors):
        return False
    if not all(str(getattr(hook, "__module__", "")).startswith(_HARMLESS_HOOKS) for hook in global_hooks()):
        return False
    return not (interceptor_of_sdpa() or unsupported_trace() or unsupported_tensors(tensors[:1]))


def interceptor_within(block: Module) -> str | None:
    """Why another library may be acting on the block's attention. The whole block is then stock."""
    for kind in vars(block).get(PROCESSORS_ATTRIBUTE, ()):
        if reason := interceptor_of_class(kind):
            return reason
    for name, layer in modules_in(block).items():
        processor = None if layer is None else vars(layer).get("processor")
        if layer is None or processor is None:
            continue
        if any(part is not None and forward_hooks_of(part) for part in modules_in(layer).values()):
            return f"a module within {name} has hooks"
        if isinstance(processor, FusedProcessor) and (reason := interceptor_of(processor.replaced)):
            return reason
    return None


def _checkpoints_blocks(model: Module) -> bool:
    """Its function for that takes a real block."""
    return torch.is_grad_enabled() and bool(vars(model).get("gradient_checkpointing"))


def run_block(stock: type[Module], block: Module, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    if name_of(stock) in REPLAYED_MODELS:
        return stock.forward(block, *arguments, **options)
    verdict = verdict_on(stock)
    is_stock = verdict.reason or not _may_fuse((*arguments, *options.values()))
    if is_stock or interceptor_within(block) or _checkpoints_blocks(block):
        return stock.forward(block, *arguments, **options)
    return run_fused(stock.forward, block, verdict.inlined, *arguments, **options)


def inlined_in_model(stock: type[Module], block: Module, arguments: Iterable[object]) -> Inlined | None:
    """What may be inlined in a block, if its model need not call it. Its results then stay deferred."""
    if has_hooks(block) or "forward" in vars(block) or is_compiled(block) or global_hooks():
        return None
    for each in arguments:
        if isinstance(each, Tensor) or (isinstance(each, Deferred) and not each.has_plain_type()):
            return None
    verdict = verdict_on(stock)
    return None if verdict.reason or interceptor_of_sdpa() or interceptor_within(block) else verdict.inlined


def join_activated(prefix: Tensor, activation: Module, x: Tensor) -> Tensor:
    """``cat([prefix, activation(x)], -1)``, for a block that keeps its MLP within its attention layer."""
    kind = type(activation)
    if is_compiling() or name_of(kind) not in SAMPLES or not _may_fuse((prefix, x)):
        return torch.cat([prefix, activation(x)], -1)
    parts: list[Any] = [Deferred(prefix), ModuleView(activation, verdict_on(kind).inlined)(Deferred(x))]
    joined: Tensor = computed(torch.cat(parts, -1))
    return joined
