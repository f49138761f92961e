"""Chooses the blocks of a model to fuse, and reports what stays stock."""

from typing import Any

from torch.nn import Module

from ..._pipeline import named_models
from .._forward import has_own_forward
from .._layer import adopt_as
from .._processor import FusedProcessor
from .._report import Report
from ._block_class import FusedBlock
from ._call import PROCESSORS_ATTRIBUTE, interceptor_within
from ._check import verdict_on
from ._models import BLOCKS, FUSED, INLINED, REPLAYED_MODELS, name_of
from ._module_view import Inlined, reason_to_call


def _reason_to_keep(block: Module, listed: type[Module]) -> str | None:
    if not isinstance(block, FusedBlock):
        if type(block) is not listed:
            return f"{type(block).__name__} is a subclass of {listed.__name__}"
        if has_own_forward(block):
            return "a hook has replaced its forward"
    return verdict_on(listed).reason


def _report_parts(module: Module, path: str, inlined: Inlined, report: Report) -> None:
    for name, child in module.named_children():
        if hasattr(child, "processor"):
            continue
        holds_work = any(base.__name__ in INLINED for base in type(child).__mro__)
        if holds_work and (reason := reason_to_call(child, inlined)):
            report.stock[f"{path}.{name}".lstrip(".")] = reason
        else:
            _report_parts(child, f"{path}.{name}", inlined, report)


def _listed_class_of(module: Module) -> type[Module] | None:
    bases: list[Any] = [base for base in type(module).__mro__ if not issubclass(base, FusedBlock)]
    return next((base for base in bases if name_of(base) in FUSED), None)


def _replaced_classes(root: Module) -> tuple[type, ...]:
    processors = (vars(module).get("processor") for module in root.modules())
    return tuple({type(each.replaced) for each in processors if isinstance(each, FusedProcessor)})


def fuse_blocks(model: Any, report: Report) -> None:
    for root, name in named_models(model).items():
        within_blocks: set[Module] = set()
        replaced = _replaced_classes(root)
        for path, module in root.named_modules(prefix=name):
            if replaced and name_of(type(module)) in REPLAYED_MODELS and not has_own_forward(module):
                adopt_as(module, FusedBlock)
            listed = _listed_class_of(module)
            if listed is None or module in within_blocks:
                continue
            if name_of(listed) in BLOCKS:
                within_blocks.update(module.modules())
            elif not replaced:
                continue
            if reason := _reason_to_keep(module, listed):
                report.stock[path] = reason
                continue
            adopt_as(module, FusedBlock)
            if name_of(listed) not in BLOCKS:
                vars(module)[PROCESSORS_ATTRIBUTE] = replaced
                continue
            if reason := interceptor_within(module):  # It is fused once that ends.
                report.stock[path] = reason
                continue
            report.blocks[path] = f"{listed.__name__} gives the stock result on a small input"
            _report_parts(module, path, verdict_on(listed).inlined, report)
