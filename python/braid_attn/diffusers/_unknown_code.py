"""Finds out whether a call of a model may run code that could attend by itself."""

from __future__ import annotations

from collections.abc import Container, Iterable
from itertools import chain
from operator import itemgetter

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


def _is_known(code: object) -> bool:
    return str(getattr(code, "__module__", "")).partition(".")[0] in _KNOWN_PACKAGES


def runs_unknown_code(tree: ModuleTree) -> bool:
    """Every call asks this, since hooks and patches come and go. So it reads the modules in bulk."""
    tables = chain.from_iterable(
        filter(None, map(itemgetter(key), tree.states)) for key in FORWARD_HOOKS_KEYS
    )
    hooks = [hook for table in tables for hook in table.values()] + global_hooks()
    processors = {type(state["processor"]) for state in tree.states if "processor" in state}
    one_of_each = dict(zip(map(type, tree.modules), tree.modules, strict=True))
    kinds = list(map(stock_class_of, one_of_each.values()))
    methods = [kind.forward for kind in kinds] + [kind.__call__ for kind in chain(kinds, processors)]
    return (
        not all(map(_is_known, chain(hooks, processors, kinds)))
        or not all(is_defined_in(method, *_KNOWN_PACKAGES) for method in methods)
        or any(
            has_own_forward(module) and COMPILED_CHILD not in state[MODULES_KEY]
            for module, state in zip(tree.modules, tree.states, strict=True)
            if "forward" in state
        )
    )
