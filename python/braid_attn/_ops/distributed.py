"""The op that stands for context parallelism in a compiled graph.

Groups go by their names. ``shard_lengths`` is flat: by sharded stream, by shard, queries and then keys.
"""

from typing import Any

from torch import Tensor

from .call import new_output
from .registration import define_op


def _run(*arguments: Any) -> list[Tensor]:
    from ..distributed._dispatch import run_op  # That package loads on first use.

    return run_op(*arguments)


distributed_attention = define_op(
    "distributed_attention(Tensor[] q, Tensor[] k, Tensor[] v, Tensor?[] tables, int[] kinds, float[] eps, "
    "Tensor?[] row_masks, bool[] replicated, float? scale, bool causal, str? ring_group, str? ulysses_group, "
    "SymInt[]? shard_lengths, str transport, Tensor[] ranges) -> Tensor[]",
    _run,
    lambda q, _k, v, *_: [new_output(x, v[0]) for x in q],
    ends_on_host=True,
)
