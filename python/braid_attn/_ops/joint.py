"""The ops of joint attention."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import _native
from .autograd import EightBitDerivative
from .call import Call, new_lse, new_output
from .joint_backward import JointDerivative
from .joint_problem import KEEP_IN_CACHE, MASKED, PLAIN, RANGED, JointArguments
from .registration import define_op


def refuse_recomputation() -> None:
    if torch._C._current_graph_task_id() != -1:
        raise NotImplementedError(
            "store: checkpoint recomputation would write the KVCache a second time; store to a list in the "
            "checkpointed function, and extend the cache outside it"
        )


def _allocate(given: JointArguments) -> list[Tensor]:
    """The outputs of the query pieces, their LSEs if asked for, and k and v of each piece to keep."""
    values = given.leading_values()
    results = [new_output(piece, values) for piece in given.q]
    if given.return_lse:
        results += [new_lse(piece) for piece in given.q]
    for index, kept in enumerate(given.keep):
        if kept:
            results += [piece.new_empty(piece.shape) for piece in (given.k[index], given.v[index])]
    return results


def run(given: JointArguments) -> list[Tensor]:
    if KEEP_IN_CACHE in given.keep:
        refuse_recomputation()
    results = _allocate(given)
    call = Call(given.q[0].device)
    count = len(given.q)
    kept_from = 2 * count if given.return_lse else count
    problem = given.problem(call, results, results[count:kept_from], iter(results[kept_from:]))
    _native.attention(problem, call.context())
    return results


def _define(name: str, arguments: str, precision: str = "exact") -> Callable[..., list[Tensor]]:
    ends_on_host = arguments == RANGED
    is_exact = precision == "exact"
    op: Callable[..., list[Tensor]] = define_op(
        f"{name}({arguments}) -> Tensor[]",
        lambda *given: run(JointArguments(*given, precision=precision)),  # type: ignore[misc]
        lambda *given: _allocate(JointArguments(*given)),
        JointDerivative(name, arguments, ends_on_host=ends_on_host) if is_exact else EightBitDerivative(),
        ends_on_host=ends_on_host,
    )
    return op


attention = _define("attention", PLAIN)
masked_attention = _define("masked_attention", MASKED)
ranged_attention = _define("ranged_attention", RANGED)
masked_attention_8bit = _define("masked_attention_8bit", MASKED, "8bit")
ranged_attention_8bit = _define("ranged_attention_8bit", RANGED, "8bit")
