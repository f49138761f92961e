"""The parts of attention's derivatives that involve its norms and rotations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._encoding import TABLES_EACH, decode, decode_shifts, encode, encode_shifts
from .._transforms import Norm, Rope
from . import definitions
from .autograd import Arguments, refuse_second_derivative
from .problem import Problem
from .rowwise import norm_rope
from .tangents import tangent_of, with_tangents, without_tangents

_Transform = tuple[Norm | None, Rope | None]


def _pieces(problem: Problem) -> list[tuple[Tensor, _Transform, Rope | None]]:
    """Each q and then each k, with its transform and its shift."""
    transforms = decode(problem.tables, problem.kinds, problem.eps)
    shifts = decode_shifts(problem.shifts or [], problem.shift_layouts or []) or [None] * len(problem.k)
    return list(zip(problem.q + problem.k, transforms, [None] * len(problem.q) + shifts, strict=True))


def _transformed_tangent(x: Tensor, transform: _Transform, shift: Rope | None) -> Tensor | None:
    transformed = x
    for norm, rope in (transform, (None, shift)):
        if norm is not None or rope is not None:
            transformed = definitions.norm_rope(transformed, norm, rope)
    return _tangent_like(transformed, x)


def _tangent_like(dual: Tensor, like: Tensor) -> Tensor | None:
    tangent = tangent_of(dual)
    return None if tangent is None else tangent.to(like.dtype)


def tangent_rule(run: Callable[..., Any], arguments: Arguments) -> list[Tensor]:
    """One call of the op gives both the results and their tangents. What is kept has none."""
    problem = Problem(*arguments)
    if problem.tangents is not None:
        refuse_second_derivative()
    for name, is_used in (
        ("precision", problem.precision != "exact"),
        ("sparse", problem.sparse not in (None, 1)),
    ):
        if is_used:
            raise NotImplementedError(
                f"{name}: has no forward-mode derivative; leave it out, or detach the inputs"
            )
    with torch.no_grad():
        given = [_transformed_tangent(*piece) for piece in _pieces(problem)]
        given += [None if x is None else _tangent_like(x, x) for x in (*problem.v, problem.mask)]
    results = run(*without_tangents(problem)._replace(tangents=given))

    count = len(problem.q)
    primals, tangents = results[: -2 * count], results[-2 * count :]
    duals = 2 * count if problem.return_lse else count
    return [*with_tangents(primals[:duals], tangents[:duals], arguments), *primals[duals:]]


def _is_learned(rope: Rope | None) -> bool:
    return rope is not None and (rope.cos.requires_grad or rope.sin.requires_grad)


def _for_each_row(shift: Rope, rows: int) -> Rope:
    axis = 0 if shift.cos.dim() == 2 else 1
    if shift.cos.shape[axis : axis + 1] != (1,):
        raise ValueError(f"shift: has tables of shape {list(shift.cos.shape)}; expected one position")
    cos, sin = (x.expand(*x.shape[:axis], rows, *x.shape[axis + 1 :]) for x in (shift.cos, shift.sin))
    return Rope(cos, sin, shift.layout)


def apply_learned_rotations(arguments: Arguments) -> Arguments:
    """Only ``norm_rope`` gives the gradient of a table, so it applies those transforms that need one."""
    problem = Problem(*arguments)
    angles = (*problem.tables[2::TABLES_EACH], *problem.tables[3::TABLES_EACH], *(problem.shifts or ()))
    if not any(x is not None and x.requires_grad for x in angles):
        return arguments
    tensors, transforms, shifts = [], [], []
    for x, transform, shift in _pieces(problem):
        if _is_learned(transform[1]) or (_is_learned(shift) and transform != (None, None)):
            x, transform = norm_rope(x, *encode([transform])), (None, None)
        if shift is not None and _is_learned(shift):
            x, shift = norm_rope(x, *encode([(None, _for_each_row(shift, x.shape[1]))])), None
        tensors.append(x)
        transforms.append(transform)
        shifts.append(shift)
    count = len(problem.q)
    tables, kinds, eps = encode(transforms)
    shift_tables, layouts = encode_shifts(shifts[count:])
    return problem._replace(
        q=tensors[:count],
        k=tensors[count:],
        tables=tables,
        kinds=kinds,
        eps=eps,
        shifts=shift_tables,
        shift_layouts=layouts,
    )
