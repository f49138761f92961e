"""Decides for each call whether a block runs fused."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from ..._interception import intercepting_mode
from ..._torch_compat import disable_dynamo, has_global_hooks
from ...compat._sdpa_support import unsupported_tensors, unsupported_trace
from ._check import verdict_on
from ._deferred import Deferred, computed
from ._models import SAMPLES, name_of
from ._module_view import ModuleView, run_fused


def _may_fuse(arguments: Iterable[object]) -> bool:
    """Whatever makes attention run as stock does so here, as it may need torch's second derivatives."""
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    if not tensors or any(type(each) is not Tensor for each in tensors):
        return False
    return not (
        intercepting_mode() or unsupported_trace() or unsupported_tensors(tensors[:1]) or has_global_hooks()
    )


@disable_dynamo
def run_block(stock: type[Module], block: Module, /, *arguments: Any, **options: Any) -> Any:
    if _may_fuse((*arguments, *options.values())) and (verdict := verdict_on(stock)).reason is None:
        return run_fused(stock.forward, block, verdict.inlined, *arguments, **options)
    return stock.forward(block, *arguments, **options)


def join_activated(prefix: Tensor, activation: Module, x: Tensor) -> Tensor:
    """``cat([prefix, activation(x)], -1)``, for a block that keeps its MLP within its attention layer."""
    kind = type(activation)
    if is_compiling() or name_of(kind) not in SAMPLES or not _may_fuse((prefix, x)):
        return torch.cat([prefix, activation(x)], -1)
    parts: list[Any] = [Deferred(prefix), ModuleView(activation, verdict_on(kind).inlined)(Deferred(x))]
    joined: Tensor = computed(torch.cat(parts, -1))
    return joined
