"""What ``FlopCounterMode`` counts for the ops: as for torch's SDPA, the matrix products of all pairs."""

import math
import operator
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from .._torch_compat import has_values
from . import joint  # noqa: F401 (it registers the ops)
from .problem import BackwardInputs, Problem


def _pairs(problem: Problem) -> int:
    """The number of (query, key) pairs in all samples and heads. It ignores masks, but not segments."""
    q, of_q, of_k = problem.q[0], problem.cu_seqlens_q, problem.cu_seqlens_k
    if of_q is not None and of_k is not None and has_values(of_q):
        pairs: int = sum(map(operator.mul, of_q.diff().tolist(), of_k.diff().tolist()))
    else:
        pairs = sum(math.prod(x.shape[:-2]) for x in problem.q) * sum(x.shape[-3] for x in problem.k)
    return pairs * q.shape[-2]


def _widths(problem: Problem) -> tuple[int, int]:
    return problem.q[0].shape[-1], problem.v[0].shape[-1]


def _forward(*arguments: Any, out_val: object, **named: Any) -> int:
    """``Q K^T`` and ``P V``, and two more products for the tangent of each."""
    problem = Problem(*arguments, **named)
    return (2 if problem.tangents is None else 6) * _pairs(problem) * sum(_widths(problem))


def _backward(*arguments: Any, out_val: object, **named: Any) -> int:
    """``Q K^T`` again, ``dS K`` and ``dS^T Q``; and ``dO V^T`` and ``P^T dO``."""
    problem = Problem(*arguments[len(BackwardInputs._fields) :], **named)
    head_dim, value_dim = _widths(problem)
    return 2 * _pairs(problem) * (3 * head_dim + 2 * value_dim)


register_flop_formula(torch.ops.braid.attention, get_raw=True)(_forward)
register_flop_formula(torch.ops.braid.attention_backward, get_raw=True)(_backward)
