"""Finds the modules that a plan or a pattern names, through whatever wraps them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch.nn import Module, ModuleList, Parameter

from .._checks import require
from .._torch_compat import MODULES_KEY, PARAMETERS_KEY, modules_in, parameters_of

_SEARCH_DEPTH = 3  # A model's attribute, an attribute of that, and the items of a list there.
_MODULE_STATE = frozenset(vars(Module()))


def matching(argument: str, pattern: str, paths: Collection[str]) -> list[str]:
    """The paths that a key of the dict ``argument`` stands for, of which there must be one."""
    require(argument, pattern, str, "the paths of layers as its keys")
    matches = [path for path in paths if fnmatchcase(path, pattern)]
    if not matches:
        example = next((path for path in paths if "blocks." in path), next(iter(paths)))
        raise ValueError(
            f"{argument}: {pattern!r} matches no layer that Braid runs; "
            f"expected a path such as {example!r}, perhaps with *"
        )
    return matches


def children_of(module: Module) -> dict[str, Module]:
    """Unlike ``named_children``, this lists a module under each of its names."""
    return {name: child for name, child in modules_in(module).items() if child is not None}


class ModuleTree:
    """A snapshot of some modules and their descendants. Every call of a model builds one, in a single pass.

    Attributes:
        modules: A module with several parents is listed once for each.
        states: The ``vars`` of each module, which are quicker to read than its attributes.
        parameters: None stands for one that a module has declared and lacks.
    """

    def __init__(self, roots: Iterable[Module]) -> None:
        modules = list(roots)
        states: list[dict[str, Any]] = []
        parameters: list[Parameter | None] = []
        for module in modules:
            states.append(state := module.__dict__)
            if own := state[PARAMETERS_KEY]:
                parameters += own.values()
            if children := state[MODULES_KEY]:
                for child in children.values():
                    if child is not None:
                        modules.append(child)
        self.modules, self.states, self.parameters = modules, states, parameters


def _chain_to(module: Module, fits: Callable[[Module], bool]) -> list[Module]:
    """From ``module`` down to the nearest module that fits. Empty if none does, or if several are as near."""
    chains = [[module]]
    while chains:
        if fitting := [chain for chain in chains if fits(chain[-1])]:
            return fitting[0] if len(fitting) == 1 else []
        chains = [[*chain, child] for chain in chains for child in chain[-1].children()]
    return []


def has_own_processor(module: Module) -> bool:
    """This avoids ``hasattr``, since wrappers forward attributes to the module that they wrap."""
    return "processor" in vars(module) or "processor" in modules_in(module)


def layer_in(module: Module) -> Any:
    """The attention layer that ``module`` is or wraps, or None."""
    chain = _chain_to(module, has_own_processor)
    return chain[-1] if chain else None


def signature_of(module: Module) -> tuple[list[str], list[str]]:
    """The arguments that may be given by place, and all of them. Hooks hide those of an instance."""
    _, *parameters = inspect.signature(type(module).forward).parameters.values()
    positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return positional, [each.name for each in parameters]


def _passes_arguments_on(module: Module) -> bool:
    parameters = inspect.signature(type(module).forward).parameters.values()
    return bool(modules_in(module)) and any(each.kind is each.VAR_POSITIONAL for each in parameters)


def receiver_of(module: Module, names: Collection[str]) -> tuple[Module, Module]:
    """The outermost module that is given these arguments, and the one whose signature says where."""

    def takes(each: Module) -> bool:
        return set(names) <= set(signature_of(each)[1]) and bool(names or not _passes_arguments_on(each))

    *wrappers, inner = _chain_to(module, takes) or [module]
    outer = inner
    while wrappers and _passes_arguments_on(wrappers[-1]):
        outer = wrappers.pop()
    return outer, inner


def is_empty_module(module: Module) -> bool:
    """A block that was pruned may have left a module with nothing in it."""
    return not (modules_in(module) or parameters_of(module))


def _block_classes(blocks: Module) -> set[type]:
    """The classes of the blocks in a list, and of any modules inside them that hold an attention layer."""
    holders = (each for block in blocks.children() for each in block.modules())
    return {type(block) for block in blocks.children()} | {
        type(each) for each in holders if any(map(has_own_processor, each.children()))
    }


def held_outside_the_tree(model: Module) -> list[Module]:
    """Modules that the model holds but has not registered, such as Nunchaku's offloading buffers."""
    found = []
    values = [value for name, value in vars(model).items() if name not in _MODULE_STATE]
    for _ in range(_SEARCH_DEPTH):
        holders, values = values, []
        for holder in holders:
            if isinstance(holder, (list, tuple, ModuleList)):
                values += holder
            elif isinstance(holder, dict):
                values += holder.values()
            elif type(holder).__module__ != "builtins" and not isinstance(holder, Module):
                values += getattr(holder, "__dict__", {}).values()
        found += [value for value in values if isinstance(value, Module)]
    return found


class Paths:
    """Resolves the patterns of one plan.

    Attributes:
        external_blocks: Blocks outside the tree, by the one list that has blocks of their class. A ``*`` over
            that list matches them too.
        visited: Every module on the way to one that was asked for, with that one.
    """

    def __init__(self, model: Module, patterns: Iterable[str], outside: list[Module]) -> None:
        self._model = model
        self.visited = {model}
        self.external_blocks: dict[Module, list[Module]] = {}
        lists = {
            each: _block_classes(each)
            for pattern in patterns
            if "*" in pattern
            for each in self._follow(pattern.partition("*")[0].rstrip("."), pattern).values()
        }
        inside = set(model.modules())
        for block in dict.fromkeys(module for module in outside if module not in inside):
            owners = [each for each, classes in lists.items() if type(block) in classes]
            if len(owners) == 1:
                self.external_blocks.setdefault(owners[0], []).append(block)

    def at(self, pattern: str) -> dict[str, Module]:
        """The matching modules by path. For a wrapped module, this gives the outermost wrapper."""
        return self._follow(pattern, pattern)

    def _follow(self, start: str, pattern: str) -> dict[str, Module]:
        found = {"": self._model}
        steps = start.split(".") if start else []
        for index, step in enumerate(steps):
            found = {
                f"{prefix}.{name}".lstrip("."): child
                for prefix, parent in found.items()
                if not (index and steps[index - 1] == "*" and is_empty_module(parent))
                for name, child in self._step(parent, step, pattern).items()
            }
            self.visited.update(found.values())
        return found

    def _step(self, parent: Module, step: str, pattern: str) -> dict[str, Module]:
        children = children_of(parent)
        if step == "*":
            external = enumerate(self.external_blocks.get(parent, []))
            return children | {f"(copy {index})": block for index, block in external}
        if step == "-1" and children:
            step = list(children)[-1]
        elif step not in children and parent is not self._model:
            chain = _chain_to(parent, lambda each: step in children_of(each))
            self.visited.update(chain)
            children = children_of(chain[-1]) if chain else {}
        model = type(self._model).__name__
        if step not in children:
            raise NotImplementedError(f"model: {model} has no {pattern}, which its plan names")
        if step.isdigit() and list(children.values()).count(children[step]) > 1:
            raise NotImplementedError(
                f"model: {model} has {pattern} at another place too; expected a copy there, since its plan "
                "treats the two differently"
            )
        return {step: children[step]}
