"""Cuts a rank's heads into groups, so that one group's all-to-alls overlap another's attention.

Only the first group's way in and the last one's way out are then exposed. But each group takes launches of
its own and ends in a partial wave, which split-KV does not fill while SMs are left to NCCL.
"""

import itertools
import os

from . import _heads
from ._heads import Block
from ._rows import divide

MAX_GROUPS = 4

# Each sparse group routes by itself, at a fixed cost, and only heads of one group can trade their shares.
MAX_SPARSE_GROUPS = 2

# An H100 computes this many (query, key) pairs in 0.2 ms, which is about what the host needs for a group.
MIN_GROUP_PAIRS = 2**28

# The queries of a wave that leaves 4 SMs to NCCL.
OVERLAPPED_WAVE_ROWS = 128 * 128

# At 150 GB/s, the q, k, v and output of one head of a self-attention take this many waves, at any length.
TRANSFER_WAVES = 0.5


def requested_groups() -> int | None:
    text = os.environ.get("BRAID_ULYSSES_GROUPS")
    if text is not None and not (text.isdecimal() and int(text) > 0):
        raise ValueError(f"BRAID_ULYSSES_GROUPS: is {text!r}; expected a number of groups, 1 or more")
    return None if text is None else int(text)


def count_groups(shares: list[list[Block]], rows: int, keys: int, sparse: float | None) -> int:
    """The quickest number of groups of whole heads. Each key head has ``rows`` queries, in all samples."""
    heads = max((len(block.heads) for blocks in shares for block in blocks), default=0)
    most = min(heads, int(heads * rows * keys * (sparse or 1)) // MIN_GROUP_PAIRS)
    if most < 2:
        return 1
    if sparse is not None:  # Its tiles are short and scheduled dynamically, so waves do not count.
        return min(most, MAX_SPARSE_GROUPS)

    def waves(count: int) -> float:
        exposed = TRANSFER_WAVES * rows / keys * heads / count
        if count == 1:
            return exposed + heads * rows / _heads.WAVE_ROWS
        return exposed + sum(-(-size * rows // OVERLAPPED_WAVE_ROWS) for size in divide(heads, count))

    return min(range(1, min(most, MAX_GROUPS) + 1), key=waves)


def in_groups(blocks: list[Block], count: int) -> list[Block]:
    """Cuts each block into ``count``, or into single heads if it has fewer.

    The smaller come first, since a head's way in has three times the bytes of its way out.
    """
    groups = []
    for heads, sources in blocks:
        cuts = itertools.accumulate(sorted(divide(len(heads), min(count, len(heads)))), initial=heads.start)
        groups += [Block(range(*pair), sources) for pair in itertools.pairwise(cuts)]
    return groups
