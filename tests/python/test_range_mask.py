"""RangeMask's constructors against their definitions, and the ways to look at one."""

import copy
import itertools
import pickle
import re
import struct
import zlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from braid_attn import RangeMask
from braid_attn._range_mask import table_of
from reference import visible_in

SMALL = st.integers(0, 9)


def assert_is(mask, visible):
    assert (mask.q_len, mask.k_len) == visible.shape
    assert torch.equal(mask.to_dense(), visible)
    assert mask.density == visible.sum().item() / max(visible.numel(), 1)


def framed(visible, front, rear):
    return torch.nn.functional.pad(visible, (front, rear, front, rear), value=True)


@given(st.data(), st.integers(0, 30), st.integers(0, 30))
def test_a_mask_is_the_union_of_its_blocks(data, q_len, k_len):
    def span(length):
        return st.lists(st.integers(0, length), min_size=2, max_size=2).map(sorted)

    blocks = [(*q, *k) for q, k in data.draw(st.lists(st.tuples(span(q_len), span(k_len)), max_size=12))]
    mask = RangeMask(blocks, q_len, k_len)
    assert_is(mask, visible_in(blocks, q_len, k_len))
    pairs = [(q, q + 1, k, k + 1) for q, k in mask.to_dense().nonzero().tolist()]
    assert torch.equal(table_of(RangeMask(pairs, q_len, k_len)), table_of(mask))


@given(st.lists(SMALL, max_size=8), st.none() | st.integers(1, 9), SMALL, SMALL)
def test_block_causal(sizes, window, sink, past):
    chunk = torch.tensor([index for index, size in enumerate(sizes) for _ in range(size)])
    age = chunk[:, None] - chunk
    visible = (age >= 0) & ((age < (window or 99)) | (chunk < sink))
    assert_is(
        RangeMask.block_causal(sizes, window, sink, past),
        torch.nn.functional.pad(visible, (past, 0), value=True),
    )


@given(st.integers(0, 30), SMALL | st.just(2**62), SMALL | st.just(2**62), SMALL, SMALL)
def test_sliding_window(length, before, after, front, rear):
    ahead = torch.arange(length) - torch.arange(length)[:, None]
    visible = framed((ahead >= -before) & (ahead <= after), front, rear)
    assert_is(RangeMask.sliding_window(length, before, after, front=front, rear=rear), visible)


@given(*(st.tuples(*[st.integers(1, most)] * 3) for most in (7, 3, 4)), SMALL, SMALL)
def test_neighborhood(shape, tile, window, front, rear):
    tokens = torch.cartesian_prod(*map(torch.arange, shape))[RangeMask.tile_order(shape, tile)]
    tiles, window = tokens // torch.tensor(tile), torch.tensor(window)
    assert tiles.tolist() == sorted(tiles.tolist())
    first = (tiles - window // 2).minimum(tiles.amax(0) + 1 - window).clamp(min=0)[:, None]
    visible = ((tiles >= first) & (tiles < first + window)).all(-1)
    assert_is(
        RangeMask.neighborhood(shape, tile, window, front=front, rear=rear), framed(visible, front, rear)
    )


def test_memory_follows_ranges_and_not_rows():
    for make in (lambda n: RangeMask.block_causal([n] * 8), lambda n: RangeMask.sliding_window(8 * n, n, n)):
        assert len(table_of(make(1560))) == len(table_of(make(1_560_000)))
    assert len(table_of(RangeMask.block_causal([1560] * 80))) <= 10 * len(
        table_of(RangeMask.block_causal([1560] * 8))
    )


def test_a_hundred_thousand_overlapping_blocks():
    rows = 100_000
    columns = RangeMask([(key, rows, key, key + 1) for key in range(rows)], rows, rows)
    assert torch.equal(table_of(columns), table_of(RangeMask.block_causal([1] * rows)))


def test_the_table_is_what_exported_programs_hold():
    far = 2**30
    header, bands = [1, 7, 3], [0, 0, 2, 1, 7, 3]
    ranges = [0, 7, -far, far, 0, 2, -far, far, 2, 7, -1, 3]
    assert table_of(RangeMask.sliding_window(5, 1, 2, front=2)).tolist() == header + bands + ranges


def test_a_saved_mask_holds_its_public_name_and_its_table(tmp_path):
    mask = RangeMask([(0, 2, 1, 3)], 4, 5)
    assert b"cbraid_attn\nRangeMask\n" in pickle.dumps(mask, protocol=2)
    assert list(vars(mask)) == ["_table"]
    torch.save(mask, tmp_path / "mask.pt")
    assert_is(torch.load(tmp_path / "mask.pt", weights_only=True), visible_in([(0, 2, 1, 3)], 4, 5))


def test_blocks_may_be_a_tensor_and_a_mask_may_be_copied():
    mask = RangeMask(torch.tensor([[0, 2, 1, 3]]), 4, torch.tensor(5))
    for same in (mask, copy.deepcopy(mask), pickle.loads(pickle.dumps(mask))):
        assert_is(same, visible_in([(0, 2, 1, 3)], 4, 5))


def test_a_picture_for_a_terminal():
    mask = RangeMask.block_causal([1000, 1000, 2000])
    assert mask.picture(8).splitlines() == ["██······", "████····", "████████", "████████"]
    assert repr(mask) == "<RangeMask of 4000 queries x 4000 keys, density 0.688>"
    assert RangeMask([(0, 1, 0, 1)], 10**9, 10**9).picture(2) == "░·"
    assert RangeMask([(1, 10**9, 0, 10**9), (0, 1, 1, 10**9)], 10**9, 10**9).picture(2) == "▓█"
    assert RangeMask([], 0, 0).picture() == ""


def test_a_picture_for_a_notebook():
    png = RangeMask.block_causal([1, 1], past=2)._repr_png_()
    width, height = struct.unpack(">II", png[16:24])
    pixels = torch.tensor(list(zlib.decompress(png[41:-16]))).view(height, width + 1)[:, 1:]
    assert (png[:4], width, height) == (b"\x89PNG", 384, 192)
    assert (pixels[::96, ::96] < 128).tolist() == [[True, True, True, False], [True] * 4]
    assert RangeMask([], 0, 3)._repr_png_() is None


REFUSALS = {
    "block 1 has q_start 5 and q_stop 3": lambda: RangeMask([(0, 1, 0, 1), (5, 3, 0, 1)], 8, 8),
    "k_stop 9; expected 0 <= k_start <= k_stop <= k_len, which is 8": lambda: RangeMask([(0, 1, 0, 9)], 9, 8),
    "q_start -1": lambda: RangeMask([(-1, 1, 0, 1)], 8, 8),
    "blocks: got [0, 1, 2]; expected 4 integers": lambda: RangeMask([(0, 1, 2)], 8, 8),
    "q_len: got -1": lambda: RangeMask([], -1, 8),
    "k_len: got 2147483648": lambda: RangeMask([], 1, 2**31),
    "at most 64 bits": lambda: RangeMask([], 2**70, 1),
    "chunk_sizes: got -2": lambda: RangeMask.block_causal([4, -2]),
    "all rows together": lambda: RangeMask.block_causal([2**30, 2**30]),
    "window: got 0": lambda: RangeMask.block_causal([4], window=0),
    "sink: got -1": lambda: RangeMask.block_causal([4], sink=-1),
    "past: got -1": lambda: RangeMask.block_causal([4], past=-1),
    "before: got -1": lambda: RangeMask.sliding_window(4, -1, 0),
    "rear: got -1": lambda: RangeMask.sliding_window(4, 1, 0, rear=-1),
    "tile: got 0": lambda: RangeMask.neighborhood((2, 2, 2), (1, 0, 1), (1, 1, 1)),
    "shape: got [2, 2]": lambda: RangeMask.neighborhood((2, 2), (1, 1, 1), (1, 1, 1)),
    "shape's tokens": lambda: RangeMask.neighborhood([2**30] * 3, (1, 1, 1), (1, 1, 1)),
    "shape, tile": lambda: RangeMask.tile_order((2, 2, 2), (0, 1, 1)),
    "width: got 0": lambda: RangeMask([], 1, 1).picture(0),
}


@pytest.mark.parametrize("text", REFUSALS)
def test_a_bad_value_is_refused(text):
    with pytest.raises(ValueError, match=re.escape(text)):
        REFUSALS[text]()


@pytest.mark.parametrize("blocks", [None, [3], [(0, 1.5, 0, 1)], torch.ones(1, 4)])
def test_a_bad_type_is_refused(blocks):
    with pytest.raises(TypeError, match="blocks: got"):
        RangeMask(blocks, 8, 8)


def test_a_damaged_table_is_refused_or_still_sound():
    table = table_of(RangeMask.block_causal([3, 4], past=2))
    refused = 0
    for index, value in itertools.product(range(len(table)), (-(2**31), -1, 5, 2**31 - 1)):
        damaged = table.clone()
        damaged[index] = value
        try:
            assert 0 <= RangeMask._of(damaged).density <= 1
        except ValueError:
            refused += 1
    assert refused > 2 * len(table)
