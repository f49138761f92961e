"""What a plan for context parallelism is made of."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field

from .._checks import require, require_integer


@dataclass(frozen=True)
class _Rule:
    sequence: str
    dim: int = 1

    def __post_init__(self) -> None:
        require("sequence", self.sequence, str, "a name")
        object.__setattr__(self, "dim", require_integer("dim", self.dim))


@dataclass(frozen=True)
class Split(_Rule):
    """Each rank keeps its own rows of a tensor, or of each tensor in a list, tuple or dict.

    An integer is taken for a count of leading rows, and becomes the number of those that the rank keeps.

    Attributes:
        sequence: Any name for these rows, such as ``"image"``. All tensors of a sequence are split alike.
        dim: The axis of the rows.
        optional: Lets the argument be missing from the module's signature, or lack that axis.
        ndim: Leaves a tensor whole unless it has this many axes.
    """

    _: KW_ONLY
    optional: bool = False
    ndim: int | None = None


@dataclass(frozen=True)
class Gather(_Rule):
    """Every rank gets all the rows of a sequence, along ``dim``."""


OutputRules = Split | Gather | tuple[Split | Gather | None, ...]


class AnyOrder(tuple[str, ...]):
    """The sequences of a layer that joins them in an order which is not known."""


class KeysOnly(tuple[str, ...]):
    """The one sequence of a layer's keys. Its queries are other rows, which are whole on every rank."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Where a model's rows are divided among ranks, and where they meet again.

    The keys are paths of modules: ``""`` is the model, ``*`` is every child, and ``-1`` is the last.

    Attributes:
        attention: The layers that attend over divided rows, with their sequences in the order that they are
            joined. Other layers attend on each rank alone. ``sparse`` leaves one named ``"text"`` exact.
        inputs: A `Split` for some of a module's arguments, by name.
        outputs: A `Split` or `Gather` for all that a module returns, or a tuple with one, or ``None``, for
            each of its results.
    """

    attention: Mapping[str, tuple[str, ...]]
    inputs: Mapping[str, Mapping[str, Split]] = field(default_factory=dict)
    outputs: Mapping[str, OutputRules] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("attention", "inputs", "outputs"):
            require(name, getattr(self, name), Mapping, "a dict whose keys are paths of modules")
        rules: list[Split | Gather] = []
        for arguments in self.inputs.values():
            require("inputs", arguments, Mapping, "a dict of Splits for each module")
            for split in arguments.values():
                require("inputs", split, Split, "a Split for each argument")
                rules.append(split)
        for results in self.outputs.values():
            for rule in results if isinstance(results, tuple) else (results,):
                if rule is not None:
                    require("outputs", rule, (Split, Gather), "a Split, a Gather or a tuple of those")
                    rules.append(rule)

        used = {rule.sequence for rule in rules}
        for sequences in self.attention.values():
            require("attention", sequences, (tuple, list), "a tuple of sequences for each layer")
            used.update(sequences)
        split_ones = {rule.sequence for rule in rules if isinstance(rule, Split)}
        if unknown := sorted(used - split_ones):
            raise ValueError(
                f"plan: uses {unknown}, which nothing splits; expected some of {sorted(split_ones)}"
            )


class StockPlan(Plan):
    """diffusers' own code for its model runs every layer that it lists, in every call."""
