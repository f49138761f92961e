"""Assigns attention heads to the ranks of a Ulysses group.

The unit of work is one key head, with its query heads, for the queries of one rank. Whole heads can be
unbalanced: with 12 heads on 8 ranks, some ranks get twice as many as others. Units always divide evenly, but
a shared head's keys must be sent to each rank that has a part of it, and each part takes a launch.
"""

from typing import NamedTuple

# The queries that an H100 takes on at once, counting each head's. All ranks must choose alike, so this is not
# read from the device.
WAVE_ROWS = 132 * 128


class Block(NamedTuple):
    """The work of one kernel launch."""

    heads: range  # These are key heads.
    sources: range  # The ranks whose queries attend.


def _blocks_between(first: int, end: int, ranks: int) -> list[Block]:
    """Units are numbered head by head. The block of whole heads, if there is one, comes first."""
    whole = range(-(-first // ranks), end // ranks)
    blocks = [Block(whole, range(ranks))] if whole else []
    for head in sorted({first // ranks, end // ranks}):
        sources = range(max(first - head * ranks, 0), min(end - head * ranks, ranks))
        if 0 < len(sources) < ranks:
            blocks.append(Block(range(head, head + 1), sources))
    return blocks


def whole_heads(key_heads: int, ranks: int, rank: int) -> range:
    """A rank's key heads if none is shared. They depend on no length, so a cache can hold them."""
    return range(key_heads * rank // ranks, key_heads * (rank + 1) // ranks)


def keep_heads_whole(key_heads: int, ranks: int) -> list[list[Block]]:
    """Each rank's blocks."""
    shares = (whole_heads(key_heads, ranks, rank) for rank in range(ranks))
    return [[Block(heads, range(ranks))] if heads else [] for heads in shares]


def share_heads(key_heads: int, ranks: int, rows_per_head: int) -> list[list[Block]]:
    """Each rank's blocks. Heads are shared only if the slowest rank then needs fewer waves."""

    def cut_at(cuts: list[int]) -> list[list[Block]]:
        return [_blocks_between(cuts[rank], cuts[rank + 1], ranks) for rank in range(ranks)]

    def waves(blocks: list[Block]) -> int:
        return sum(
            -(-len(heads) * len(sources) * rows_per_head // (ranks * WAVE_ROWS)) for heads, sources in blocks
        )

    bounds, parts = range(ranks + 1), max(ranks // max(key_heads, 1), 1)
    choices = [keep_heads_whole(key_heads, ranks)]
    if parts > 1:  # Each rank gets one part of one head, and any remaining ranks are idle.
        choices.append(cut_at([min(rank * ranks // parts, key_heads * ranks) for rank in bounds]))
    choices.append(cut_at([key_heads * rank for rank in bounds]))  # Evenly.
    return min(choices, key=lambda shares: max(map(waves, shares)))
