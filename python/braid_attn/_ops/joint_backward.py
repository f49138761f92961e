"""The backward passes of joint attention's ops."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._encoding import TABLES_EACH, affine_wanted
from .autograd import Arguments, Derivative, Gradients, new_gradients, or_zeros, spread
from .call import norm_gradients
from .joint_problem import JointArguments
from .registration import define_op

# These come before the arguments of the forward op.
_LEADING = (
    "Tensor[] outs, Tensor[] lses, Tensor[] out_gradients, Tensor?[] lse_gradients, bool[] wanted_keys, "
    "bool[] wanted_tables"
)


class _Leading(NamedTuple):
    outs: list[Tensor]
    lses: list[Tensor]
    out_gradients: list[Tensor]
    lse_gradients: list[Tensor | None]
    wanted_keys: list[bool]
    wanted_tables: list[bool]

    def unpack(self, results: list[Tensor]) -> dict[str, list[Tensor | None]]:
        rest = iter(results)
        wanted = {
            "q": [True] * len(self.outs),
            "k": self.wanted_keys,
            "v": self.wanted_keys,
            "tables": self.wanted_tables,
        }
        return {name: spread(rest, flags) for name, flags in wanted.items()}


def _split(arguments: Arguments) -> tuple[_Leading, JointArguments]:
    count = len(_Leading._fields)
    return _Leading(*arguments[:count]), JointArguments(*arguments[count:])


def _allocate(*arguments: Any) -> list[Tensor]:
    """The gradients of every q, and then of the k, the v and the tables that are wanted."""
    leading, given = _split(arguments)
    wanted = [True] * len(given.q) + 2 * leading.wanted_keys + leading.wanted_tables
    return new_gradients([*given.q, *given.k, *given.v, *given.tables], wanted)


def _run(*arguments: Any) -> list[Tensor]:
    leading, given = _split(arguments)
    results = _allocate(*arguments)
    found = leading.unpack(results)
    tables = found["tables"]
    queries = [
        (
            leading.out_gradients[index],
            leading.lse_gradients[index],
            results[index],
            norm_gradients(index, tables),
        )
        for index in range(len(given.q))
    ]
    keys = [
        None if k is None or v is None else (k, v, norm_gradients(index, tables))
        for index, (k, v) in enumerate(zip(found["k"], found["v"], strict=True), len(given.q))
    ]
    problem = given.problem(leading.outs, leading.lses)
    _native.attention_backward(
        problem, queries, keys, torch.are_deterministic_algorithms_enabled(), given.q[0]
    )
    return results


class JointDerivative(Derivative):
    def __init__(self, name: str, arguments: str, *, ends_on_host: bool) -> None:
        schema = f"{name}_backward({_LEADING}, {arguments}) -> Tensor[]"
        self._op = define_op(schema, _run, _allocate, ends_on_host=ends_on_host)

    def forward(
        self, ctx: Any, run: Callable[..., Any], arguments: Arguments
    ) -> tuple[Any, Sequence[Tensor]]:
        given = JointArguments(*arguments)
        count = len(given.q)
        results = list(run(*given._replace(return_lse=True)[: len(arguments)]))
        ctx.mark_non_differentiable(*results[2 * count :])
        return results if given.return_lse else results[:count] + results[2 * count :], results[: 2 * count]

    def backward(
        self, arguments: Arguments, extras: Sequence[Tensor], gradients: Gradients, wanted: Mapping[str, Any]
    ) -> Mapping[str, Gradients]:
        given = JointArguments(*arguments)
        count = len(given.q)
        outs, lses = list(extras[:count]), list(extras[count:])
        tables = affine_wanted(wanted["tables"])
        keys = [
            k or v or any(tables[index * TABLES_EACH : (index + 1) * TABLES_EACH])
            for index, (k, v) in enumerate(zip(wanted["k"], wanted["v"], strict=True), count)
        ]
        lse_gradients = [gradients[count + index] if given.return_lse else None for index in range(count)]
        leading = _Leading(outs, lses, list(map(or_zeros, gradients, outs)), lse_gradients, keys, tables)
        return leading.unpack(self._op(*leading, *arguments))
