"""The op that stands for context parallelism in a compiled graph.

Groups go by their names. ``shard_lengths`` is flat: by sharded stream, by shard, queries and then keys.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ._ops.call import new_output
from ._ops.registration import register
from ._torch_compat import argument_names, group_named, keep_in_order


def _run(*arguments: Any) -> list[Tensor]:
    from .distributed._dispatch import run_op  # That package loads on first use.

    return run_op(*arguments)


_op = register(
    "distributed_attention(Tensor[] q, Tensor[] k, Tensor[] v, Tensor?[] tables, int[] kinds, float[] eps, "
    "Tensor?[] row_masks, bool[] replicated, float? scale, bool causal, str? ring_group, "
    "str? ulysses_group, SymInt[]? shard_lengths, str transport, Tensor[] ranges, "
    "bool compares_values=True, str precision='exact', float? sparse=None, bool[]? dense=None, "
    "Tensor? block_indices=None, Tensor? block_counts=None, int[]? block_shape=None, "
    "SymInt? key_blocks=None) -> Tensor[]",
    _run,
    lambda q, _k, v, *_: [new_output(x, v[0].shape[3]) for x in q],
    is_captured=False,
    host_argument="ranges",
)
keep_in_order(_op)  # Other ranks wait for this one, even if its own results are empty or unused.


def _count_flops(*arguments: Any, out_val: object, **named: Any) -> int:
    """An equal share of the whole, as if every rank had as many rows as this one."""
    given = dict(zip(argument_names(_op), arguments, strict=False), **named)
    groups = group_named(given["ring_group"]), group_named(given["ulysses_group"])
    ranks = math.prod(group.size() for group in groups if group is not None)
    copies = [1 if is_replicated else ranks for is_replicated in given["replicated"]]
    queries, keys = (sum(n * x.shape[1] for n, x in zip(copies, given[name], strict=True)) for name in "qk")
    samples, _, heads, head_dim = given["q"][0].shape
    flops: int = 2 * samples * heads * queries * keys * (head_dim + given["v"][0].shape[3])
    return flops // ranks


register_flop_formula(torch.ops.braid.distributed_attention, get_raw=True)(_count_flops)
