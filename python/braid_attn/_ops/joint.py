"""The forward op and the backward op that take every attention call on one device."""

from collections.abc import Callable
from itertools import compress
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _native
from .._encoding import TABLES_EACH, affine_wanted
from .._torch_compat import unwrap_if_dead
from .autograd import Arguments, Derivative, Saved, new_gradients, or_zeros, with_nones
from .call import new_like, new_lse, new_output
from .joint_derivatives import apply_learned_rotations, tangent_rule
from .problem import BackwardInputs, Problem, ProblemGradients, schema_of
from .registration import HAS_CUDA_GRAPH_TAG, can_skip_dispatcher, dispatch, register, register_decomposition

_Op = Callable[..., list[Tensor]]
_RETURN_LSE = Problem._fields.index("return_lse")


def _without_dead_wrappers(problem: Problem) -> Problem:
    """The dispatcher unwraps what has outlived its ``torch.func`` transform, but not in an optional list."""
    for name in ("query_masks", "key_masks", "shifts"):
        if tensors := getattr(problem, name):
            unwrapped: Any = [x if x is None else unwrap_if_dead(x) for x in tensors]
            problem = problem._replace(**{name: unwrapped})
    return problem


def attention(problem: Problem) -> list[Tensor]:
    """The outputs of the query pieces, their LSEs if asked for, and k and v of each piece to keep."""
    if can_skip_dispatcher(problem):
        return run(problem)
    if not is_compiling():
        problem = _without_dead_wrappers(problem)
    keeps = problem.keep is not None and True in problem.keep
    return dispatch(_forward_uncaptured if problem.ranges or keeps else _forward, problem)


def attention_backward(inputs: BackwardInputs, problem: Problem) -> list[Tensor]:
    """The gradients of every q, and then of the k, the v, the tables and the mask that are wanted."""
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


def _allocate_tangents(problem: Problem, outs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    return ([], []) if problem.tangents is None else (list(map(new_like, outs)), list(map(new_lse, outs)))


def _allocate_all(problem: Problem) -> list[Tensor]:
    outs, lses, kept = _allocate(problem)
    out_tangents, lse_tangents = _allocate_tangents(problem, outs)
    return outs + lses + kept + out_tangents + lse_tangents


def run(problem: Problem) -> list[Tensor]:
    outs, lses, kept = _allocate(problem)
    if problem.tangents is None:
        _native.attention(problem, outs, lses, kept)
        return outs + lses + kept
    out_tangents, lse_tangents = _allocate_tangents(problem, outs)
    _native.attention_jvp(problem, outs, lses, kept, out_tangents, lse_tangents)
    return outs + lses + kept + out_tangents + lse_tangents


def _allocate_backward(inputs: BackwardInputs, problem: Problem) -> list[Tensor]:
    wanted = [True] * len(problem.q) + 2 * inputs.wanted_keys + inputs.wanted_tables
    tensors = [*problem.q, *problem.k, *problem.v, *problem.tables, problem.mask]
    return new_gradients(tensors, [*wanted, problem.wants_mask_gradient])


def _by_name(results: list[Tensor], inputs: BackwardInputs) -> dict[str, list[Tensor | None]]:
    rest, keys = iter(results), inputs.wanted_keys
    wanted = {"q": [True] * len(inputs.outs), "k": keys, "v": keys, "tables": inputs.wanted_tables}
    return {name: with_nones(rest, flags) for name, flags in wanted.items()}


def _unshared(mask: Tensor, problem: Problem) -> Tensor:
    """The mask, with an element for every sample, head and key, which a deterministic gradient needs."""
    samples, _, heads, _ = problem.q[0].shape
    return mask.expand(samples, heads, -1, sum(k.shape[1] for k in problem.k))


def _run_backward(inputs: BackwardInputs, problem: Problem) -> list[Tensor]:
    results = _allocate_backward(inputs, problem)
    deterministic = problem.deterministic or torch.are_deterministic_algorithms_enabled()
    mask_sums = None
    if problem.wants_mask_gradient and problem.mask is not None:
        mask = _unshared(problem.mask, problem) if deterministic else problem.mask
        problem, mask_sums = problem._replace(mask=mask), results[-1]
        if mask_sums.dtype != torch.float32 or mask_sums.shape != mask.shape:
            mask_sums = mask.new_empty(size=mask.shape, dtype=torch.float32)
    gradients = ProblemGradients(
        inputs.out_gradients,
        inputs.lse_gradients,
        **_by_name(results, inputs),
        deterministic=deterministic,
        mask=mask_sums,
    )
    _native.attention_backward(problem, inputs.outs, inputs.lses, gradients)
    if mask_sums is not None and mask_sums is not results[-1]:
        results[-1].copy_(mask_sums.sum_to_size(results[-1].shape))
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


def _backward_rule(saved: Saved) -> dict[str, Any]:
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
    if problem.tangents is not None or wanted.get("mask"):
        problem = problem._replace(tangents=None, wants_mask_gradient=bool(wanted["mask"]))
    results = attention_backward(inputs, problem)
    return {**_by_name(results, inputs), "mask": results[-1] if problem.wants_mask_gradient else None}


def _register_overloads(name: str, arguments: str, *rules: Any) -> tuple[_Op, _Op]:
    """The op, and its overload for calls that a CUDA graph must not replay, which differs only in a tag.

    A replay would read the first RangeMask again, and overwrite the pieces that the last call stored.
    Inductor decides by an overload's tags, and not by a call's arguments, what its CUDA graphs leave out. It
    leaves out only that node, so a tag on another op in the call's data flow would not do.
    """
    default, overload = (f"{name}{suffix}({arguments}) -> Tensor[]" for suffix in ("", ".uncaptured"))
    if HAS_CUDA_GRAPH_TAG:
        return register(default, *rules, has_samples=True), register(
            overload, *rules, has_samples=True, is_captured=False, host_argument="ranges"
        )
    op = register(default, *rules, has_samples=True, host_argument="ranges")
    register_decomposition(overload, op)  # AOTInductor could not call a named overload in torch 2.6.
    return op, getattr(torch.ops.braid, name).uncaptured


_forward, _forward_uncaptured = _register_overloads(
    "attention",
    schema_of(Problem),
    lambda *arguments: run(Problem(*arguments)),
    lambda *arguments: _allocate_all(Problem(*arguments)),
    Derivative(_backward_rule, _forward_rule, ("tangents",), tangent_rule, apply_learned_rotations),
)
_backward, _backward_uncaptured = _register_overloads(
    "attention_backward",
    f"{schema_of(BackwardInputs)}, {schema_of(Problem)}",
    lambda *arguments: _run_backward(*_split_backward(arguments)),
    lambda *arguments: _allocate_backward(*_split_backward(arguments)),
)
