"""The forward op and the backward op that take every attention call on one device."""

from collections.abc import Callable
from itertools import compress
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import _native
from .._encoding import TABLES_EACH, affine_wanted
from .autograd import Arguments, Derivative, Saved, new_gradients, or_zeros, with_nones
from .call import new_like, new_lse, new_output
from .problem import BackwardInputs, Problem, ProblemGradients, schema_of
from .registration import HAS_CUDA_GRAPH_TAG, can_skip_dispatcher, dispatch, register, register_decomposition

_Op = Callable[..., list[Tensor]]
_RETURN_LSE = Problem._fields.index("return_lse")


def attention(problem: Problem) -> list[Tensor]:
    """The outputs of the query pieces, their LSEs if asked for, and k and v of each piece to keep."""
    if can_skip_dispatcher(problem):
        return run(problem)
    keeps = problem.keep is not None and True in problem.keep
    return dispatch(_forward_uncaptured if problem.ranges or keeps else _forward, problem)


def attention_backward(inputs: BackwardInputs, problem: Problem) -> list[Tensor]:
    """The gradients of every q, and then of the k, the v and the tables that are wanted."""
    arguments = (*inputs, *problem)
    if can_skip_dispatcher(arguments):
        return _run_backward(inputs, problem)
    return dispatch(_backward_uncaptured if problem.ranges else _backward, arguments)


def single_backward(
    out: Tensor, lse: Tensor, out_gradient: Tensor, lse_gradient: Tensor | None, problem: Problem
) -> list[Tensor]:
    """The gradients of q, k and v, for a problem with one of each."""
    no_tables = [False] * len(problem.tables)
    return attention_backward(
        BackwardInputs([out], [lse], [out_gradient], [lse_gradient], [True], no_tables), problem
    )


def _allocate(problem: Problem) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    width = problem.leading_values().shape[-1]
    outs = [new_output(piece, width) for piece in problem.q]
    lses = list(map(new_lse, problem.q)) if problem.return_lse else []
    kept: list[Tensor] = []
    if problem.keep:
        for k, v in compress(zip(problem.k, problem.v, strict=True), problem.keep):
            kept += new_like(k), new_like(v)
    return outs, lses, kept


def run(problem: Problem) -> list[Tensor]:
    outs, lses, kept = _allocate(problem)
    _native.attention(problem, outs, lses, kept)
    return outs + lses + kept


def _allocate_backward(inputs: BackwardInputs, problem: Problem) -> list[Tensor]:
    wanted = [True] * len(problem.q) + 2 * inputs.wanted_keys + inputs.wanted_tables
    return new_gradients([*problem.q, *problem.k, *problem.v, *problem.tables], wanted)


def _by_name(results: list[Tensor], inputs: BackwardInputs) -> dict[str, list[Tensor | None]]:
    rest, keys = iter(results), inputs.wanted_keys
    wanted = {"q": [True] * len(inputs.outs), "k": keys, "v": keys, "tables": inputs.wanted_tables}
    return {name: with_nones(rest, flags) for name, flags in wanted.items()}


def _run_backward(inputs: BackwardInputs, problem: Problem) -> list[Tensor]:
    results = _allocate_backward(inputs, problem)
    gradients = ProblemGradients(
        inputs.out_gradients,
        inputs.lse_gradients,
        **_by_name(results, inputs),
        deterministic=problem.deterministic or torch.are_deterministic_algorithms_enabled(),
    )
    _native.attention_backward(problem, inputs.outs, inputs.lses, gradients)
    return results


def _split_backward(arguments: Arguments) -> tuple[BackwardInputs, Problem]:
    count = len(BackwardInputs._fields)
    return BackwardInputs(*arguments[:count]), Problem(*arguments[count:])


def refuse_8bit_gradient() -> NoReturn:
    raise NotImplementedError("precision: '8bit' has no gradient; use 'exact', or torch.no_grad()")


def _forward_rule(ctx: Any, run: Callable[..., Any], arguments: Arguments) -> tuple[Any, list[Tensor]]:
    """Always computes the LSEs, and saves them with the outputs."""
    problem = Problem(*arguments)
    if problem.precision == "8bit":  # Raise now, and not after the rest of the model's forward pass.
        refuse_8bit_gradient()
    if problem.sparse not in (None, 1):
        raise NotImplementedError("sparse: has no gradient; use torch.no_grad(), or train with a BlockMask")
    count = len(problem.q)
    results = list(run(*arguments[:_RETURN_LSE], True, *arguments[_RETURN_LSE + 1 :]))
    ctx.mark_non_differentiable(*results[2 * count :])
    return results if problem.return_lse else results[:count] + results[2 * count :], results[: 2 * count]


def _backward_rule(saved: Saved) -> dict[str, list[Tensor | None]]:
    arguments, extras, gradients, wanted = saved
    problem = Problem(*arguments)
    count = len(problem.q)
    outs, lses = list(extras[:count]), list(extras[count:])
    tables = affine_wanted(wanted["tables"])
    keys = [
        k or v or any(tables[index * TABLES_EACH : (index + 1) * TABLES_EACH])
        for index, (k, v) in enumerate(zip(wanted["k"], wanted["v"], strict=True), count)
    ]
    lse_gradients = [gradients[count + index] if problem.return_lse else None for index in range(count)]
    inputs = BackwardInputs(outs, lses, list(map(or_zeros, gradients, outs)), lse_gradients, keys, tables)
    return _by_name(attention_backward(inputs, problem), inputs)


def _register_overloads(name: str, arguments: str, *rules: Any) -> tuple[_Op, _Op]:
    """The op, and its overload for calls that a CUDA graph must not replay, which differs only in a tag.

    A replay would read the first RangeMask again, and overwrite the pieces that the last call stored.
    Inductor decides by an overload's tags, and not by a call's arguments, what its CUDA graphs leave out. It
    leaves out only that node, so a tag on another op in the call's data flow would not do.
    """
    default, overload = (f"{name}{suffix}({arguments}) -> Tensor[]" for suffix in ("", ".uncaptured"))
    if HAS_CUDA_GRAPH_TAG:
        return register(default, *rules), register(
            overload, *rules, is_captured=False, host_argument="ranges"
        )
    op = register(default, *rules, host_argument="ranges")
    register_decomposition(overload, op)  # AOTInductor could not call a named overload in torch 2.6.
    return op, getattr(torch.ops.braid, name).uncaptured


_forward, _forward_uncaptured = _register_overloads(
    "attention",
    schema_of(Problem),
    lambda *arguments: run(Problem(*arguments)),
    lambda *arguments: [x for results in _allocate(Problem(*arguments)) for x in results],
    Derivative(_backward_rule, _forward_rule),
)
_backward, _backward_uncaptured = _register_overloads(
    "attention_backward",
    f"{schema_of(BackwardInputs)}, {schema_of(Problem)}",
    lambda *arguments: _run_backward(*_split_backward(arguments)),
    lambda *arguments: _allocate_backward(*_split_backward(arguments)),
)
