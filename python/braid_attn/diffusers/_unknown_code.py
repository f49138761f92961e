"""Finds out whether a call of a model may run code that could attend by itself."""

from __future__ import annotations

from collections.abc import Container, Iterable

from torch.nn import Module, MultiheadAttention

from .._torch_compat import COMPILED_CHILD, FORWARD_HOOKS_KEYS, MODULES_KEY, global_hooks
from ._diffusers_plan import is_cross_attention
from ._forward import has_own_forward
from ._layer import stock_class_of
from ._patches import is_defined_in
from ._paths import ModuleTree, has_own_processor

# Their code attends only within layers that have a processor, and in torch's MultiheadAttention.
_KNOWN_PACKAGES = "torch", "diffusers", "peft", "nunchaku", "braid_attn"


def has_unlisted_attention(blocks: Iterable[Module], listed: Container[Module]) -> bool:
    return any(
        isinstance(module, MultiheadAttention)
        or (has_own_processor(module) and module not in listed and not is_cross_attention(path, module))
        for block in blocks
        for path, module in block.named_modules(prefix="block")
    )


def runs_unknown_code(tree: ModuleTree) -> bool:
    """Every call asks this, since hooks and patches come and go. So it reads the modules in bulk."""
    before, after = FORWARD_HOOKS_KEYS
    code: list[object] = [*global_hooks()]
    processors = set()
    for module, state in zip(tree.modules, tree.states, strict=True):
        if state[before] or state[after]:
            code += (*state[before].values(), *state[after].values())
        if "processor" in state:
            processors.add(type(state["processor"]))
        if "forward" in state and has_own_forward(module) and COMPILED_CHILD not in state[MODULES_KEY]:
            return True
    one_of_each = dict(zip(map(type, tree.modules), tree.modules, strict=True))
    kinds = list(map(stock_class_of, one_of_each.values()))
    methods = {kind.forward for kind in kinds} | {kind.__call__ for kind in (*kinds, *processors)}
    origins = {getattr(each, "__module__", None) for each in (*code, *kinds, *processors)}
    return not (
        all(str(origin).partition(".")[0] in _KNOWN_PACKAGES for origin in origins)
        and all(is_defined_in(method, *_KNOWN_PACKAGES) for method in methods)
    )
