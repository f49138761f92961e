"""A straight line of calls, and the Python function that runs it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

from torch import Tensor

Fetch = Callable[[int], list[Tensor]]  # Gives a group of weights, by its number.
Replay = Callable[..., Any]  # Takes a `Fetch`, and then the inputs.


@dataclass(frozen=True)
class Step:
    """``results = expression``, where the expression reads the variables in ``operands``."""

    expression: str
    operands: Sequence[str]
    results: Sequence[str] = ()
    unpacks: bool = False  # Whether the expression gives a sequence of results.

    def statement(self) -> str:
        results = ", ".join(self.results)
        return f"[{results}] = {self.expression}" if self.unpacks else f"{results} = {self.expression}"


@functools.lru_cache(maxsize=16)  # The blocks of a model have the same source.
def _compiled(source: str) -> CodeType:
    return compile(source, "<braid replay>", "exec")


@dataclass(frozen=True)
class Program:
    """``scope`` has the functions and constants that the steps name."""

    inputs: Sequence[str]
    weights: Sequence[Sequence[str]]
    steps: Sequence[Step]
    output: Step
    scope: dict[str, Any]

    def with_constants_folded(self) -> "Program":
        """Runs, once and for all, the steps that depend on no input, such as the frequencies of RoPE."""
        constants: set[str] = set()
        folded, kept = list[Step](), list[Step]()
        for step in self.steps:
            if constants.issuperset(step.operands):
                constants.update(step.results)
                folded.append(step)
            else:
                kept.append(step)
        if not folded or constants.intersection(self.output.operands):  # A caller may write to a result.
            return self
        names = sorted(constants.intersection(name for step in kept for name in step.operands))
        values = Program((), (), folded, Step(f"[{', '.join(names)}]", names), self.scope).build()(None)
        return replace(self, steps=kept, scope=self.scope | dict(zip(names, values, strict=True)))

    def build(self) -> Replay:
        source = "\n    ".join([f"def replay(fetch, {', '.join(self.inputs)}):", *self._body()])
        defined: dict[str, Replay] = {}
        exec(_compiled(source), self.scope, defined)
        return defined["replay"]

    def _with_fetches(self) -> list[Step]:
        """Fetches each group before its first use, and in the end those that no step reads."""
        group_of = {name: group for group, names in enumerate(self.weights) for name in names}
        pending = {
            group: Step(f"fetch({group})", (), names, unpacks=True)
            for group, names in enumerate(self.weights)
        }
        steps = []
        for step in self.steps:
            steps += [
                pending.pop(group) for name in step.operands if (group := group_of.get(name, -1)) in pending
            ]
            steps.append(step)
        return [*steps, *pending.values()]

    def _body(self) -> list[str]:
        """Deletes each variable after its last use."""
        made = {name for step in self.steps for name in step.results}
        needed, lines = set(self.output.operands), [f"return {self.output.expression}"]
        for step in reversed(self._with_fetches()):
            if dead := made.intersection((*step.operands, *step.results)) - needed:
                lines.append(f"del {', '.join(sorted(dead))}")
            lines.append(step.statement())
            needed.update(step.operands)
        return lines[::-1]
