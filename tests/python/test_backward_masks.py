"""The gradients of attention under masks, and over packed batches."""

import itertools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import braid_attn as braid
import reference
from gradients import (
    assert_attention_gradients,
    assert_gradients,
    assert_joint_gradients,
    deterministic,
    gradients_of,
)


def assert_unmoved(attend, inputs, poison):
    """`poison(inputs, seeds)` writes to what is hidden. No gradient changes by a bit."""
    with deterministic():
        want, seeds = gradients_of(attend, inputs)
        poison(inputs, seeds)
        got, _ = gradients_of(attend, inputs, seeds=seeds)
    assert all(map(torch.equal, got, want))


def test_holes_get_zeros(backend):
    live = backend.holes()
    _, of_k, of_v = assert_attention_gradients(*backend.qkv(2, 24, 24, 4, 64), key_mask=live)
    assert not of_k[~live].any()
    assert not of_v[~live].any()


@pytest.mark.parametrize(("dim", "value"), [(64, torch.nan), (72, torch.inf), (128, torch.nan), (128, 6e4)])
def test_what_hidden_rows_hold_changes_nothing(each_kernel, dim, value):
    keys, queries = each_kernel.ragged(1000), each_kernel.ragged(900).roll(1, 0)
    inputs = each_kernel.qkv(4, 900, 1000, 2, dim, key_heads=1)
    of_q, of_k, of_v = assert_attention_gradients(*inputs, key_mask=keys, query_mask=queries, return_lse=True)
    assert not any(x.any() for x in (of_q[~queries], of_k[~keys], of_v[~keys], of_q[3], of_k[0]))

    def poison(inputs, seeds):
        inputs[0][~queries] = inputs[1][~keys] = inputs[2][~keys] = value
        seeds[0][~queries] = seeds[1].transpose(1, 2)[~queries] = value

    assert_unmoved(
        lambda *x: braid.attention(*x, key_mask=keys, query_mask=queries, return_lse=True), inputs, poison
    )


@pytest.mark.parametrize("form", ["ranges", "bools", "biases", "bool columns", "bias columns"])
def test_keys_that_no_query_sees_may_hold_nan(backend, form):
    mask = braid.RangeMask([(0, 150, 10, 90), (100, 600, 70, 300), (590, 600, 333, 340)], 600, 500)
    dense = mask.to_dense()[None, None].to(backend.device)
    unseen = ~dense[0, 0].any(0)
    if form != "ranges":
        mask = dense.any(2, keepdim=True) if "columns" in form else dense
        mask = mask.to(backend.dtype).log() if "bias" in form else mask
    inputs = backend.qkv(1, 600, 500, 2, 64)
    _, of_k, of_v = assert_attention_gradients(*inputs, mask=mask)
    assert not of_k[:, unseen].any()
    assert not of_v[:, unseen].any()

    def poison(inputs, _):
        inputs[1][:, unseen] = inputs[2][:, unseen] = torch.nan

    assert_unmoved(lambda *x: braid.attention(*x, mask=mask), inputs, poison)


@pytest.mark.parametrize(("queries", "keys"), [(5, 2), (2, 5), (1001, 503), (503, 1001), (640, 640)])
def test_causal(backend, queries, keys):
    of_q, _, _ = assert_attention_gradients(*backend.qkv(2, queries, keys, 4, 64, key_heads=2), causal=True)
    assert not of_q[:, : max(queries - keys, 0)].any()


MASKS = {
    "chunks": lambda: braid.RangeMask.block_causal([77, 330, 330, 263], window=2, sink=1),
    "window": lambda: braid.RangeMask.sliding_window(959, 150, 20, front=30, rear=11),
    "nothing": lambda: braid.RangeMask([], 1000, 1000),
    "each sample's own": lambda: [
        braid.RangeMask.block_causal(sizes) for sizes in ([400, 600], [10, 900, 90])
    ],
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("causal", [False, True])
def test_range_masks(each_kernel, name, causal):
    assert_attention_gradients(*each_kernel.qkv(2, 1000, 1000, 1, 128), mask=MASKS[name](), causal=causal)


@pytest.mark.parametrize(
    "shape",
    [
        (2, 4, 200, 300),
        (1, 1, 200, 300),
        (2, 1, 1, 300),
        (1, 4, 1, 300),
        (2, 1, 200, 1),
        (1, 4, 200, 1),
        (2, 4, 1, 1),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float16, torch.float32])
def test_dense_masks(bf16, shape, dtype):
    mask = torch.rand(shape, device=bf16.device) < 0.7
    if dtype != torch.bool:
        mask = (torch.randn(shape, device=bf16.device) + mask.log()).to(dtype)
    assert_attention_gradients(*bf16.qkv(2, 200, 300, 4, 64, key_heads=2), mask=mask, return_lse=True)


@pytest.mark.parametrize("hidden", ["finfo.min", -10000])
def test_padding_as_a_large_bias(backend, hidden):
    live = backend.holes()
    value = torch.finfo(backend.dtype).min if hidden == "finfo.min" else hidden
    mask = torch.where(live, 0, value).to(backend.dtype)[:, None, None]
    _, of_k, of_v = assert_attention_gradients(*backend.qkv(2, 24, 24, 4, 64), mask=mask)
    assert not of_k[~live].any()
    assert not of_v[~live].any()


def test_the_biases_of_hidden_rows_may_hold_nan(backend):
    live, bias = backend.holes(), backend.randn(2, 1, 24, 24)

    def poison(*_):
        bias.masked_fill_(~(live[:, None, :, None] & live[:, None, None]), torch.nan)

    masks = {"mask": bias, "key_mask": live, "query_mask": live}
    assert_unmoved(lambda *x: braid.attention(*x, **masks), backend.qkv(2, 24, 24, 2, 64), poison)


@pytest.mark.parametrize("causal", [False, True])
def test_a_row_hidden_by_finfo_min_weighs_its_keys_alike(backend, causal):
    """The bias absorbs its logits, in float64 too, and the LSE absorbs their sum."""
    live = torch.arange(300, device=backend.device) < 170
    mask = torch.where(live[:, None] & live, 0, torch.finfo(torch.bfloat16).min)[None, None]
    streams = [braid.Stream(*backend.qkv(2, rows, rows, 2, 64)) for rows in (100, 0, 200)]
    assert_joint_gradients(streams, mask=mask, causal=causal)


def test_a_row_hidden_by_finfo_min_in_one_head_of_one_sample(backend):
    mask = backend.randn(2, 3, 140, 150)
    mask[1, 2, 133] = torch.finfo(torch.bfloat16).min if backend.dtype != torch.float16 else -60_000
    assert_attention_gradients(*backend.qkv(2, 140, 150, 3, 64), mask=mask)


def test_a_bias_on_one_key_of_one_sample(backend):
    """The other tiles of keys need not read the mask."""
    mask = torch.zeros(2, 1, 1, 400, device=backend.device, dtype=backend.dtype)
    mask[1, ..., 255] = 4
    assert_attention_gradients(*backend.qkv(2, 70, 400, 4, 64, key_heads=2), mask=mask)


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_all_masks_together(each_kernel, seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    key_heads, dim = choose.choice([1, 2]), choose.choice([64, 128])

    def rows_mask(rows):
        return choose.choice([None, torch.rand(2, rows, device=each_kernel.device) < 0.8])

    def qkv(queries, keys):
        return each_kernel.qkv(2, queries, keys, 2, dim, key_heads=key_heads)

    lengths = [(choose.randint(40, 300), choose.randint(40, 300)) for _ in range(choose.randint(1, 4))]
    streams = [braid.Stream(*qkv(m, n), query_mask=rows_mask(m), key_mask=rows_mask(n)) for m, n in lengths]
    past = [
        braid.KV(*qkv(0, rows)[1:], choose.choice([None, each_kernel.rope(1, 16)]), rows_mask(rows))
        for rows in choose.sample(range(200), choose.randint(0, 2))
    ]
    queries, keys = sum(s.q.shape[1] for s in streams), sum(piece.k.shape[1] for piece in (*past, *streams))
    blocks = [
        (*sorted(choose.sample(range(queries), 2)), *sorted(choose.sample(range(keys), 2))) for _ in range(9)
    ]
    ranges = braid.RangeMask(blocks, queries, keys)
    dense = ranges.to_dense()[None, None].to(each_kernel.device)
    mask = choose.choice([None, ranges, dense, dense.mT.contiguous().mT.log()])
    with deterministic(choose.random() < 0.5):
        assert_joint_gradients(streams, past=past, mask=mask, causal=choose.random() < 0.4, return_lse=True)


def varlen(q_starts, k_starts, causal=False):
    def attend(q, k, v):
        starts = (torch.tensor(x, device=q.device) for x in (q_starts, k_starts))
        return braid.varlen_attention(q, k, v, *starts, causal=causal, return_lse=True)

    return attend


def assert_segment_gradients(backend, queries, keys, q_starts, k_starts, causal=False):
    inputs = [x[0] for x in backend.qkv(1, queries, keys, 4, 64, key_heads=2)]
    bias = reference.bias_of_segments(queries, keys, q_starts, k_starts, causal).to(backend.device)

    def exact(*qkv):
        return [x[0] for x in reference.attention(*(x[None] for x in qkv), bias=bias)]

    got = assert_gradients(varlen(q_starts, k_starts, causal), exact, inputs)
    assert not got[0][bias.isinf().all(1)].any()
    assert not any(x[bias.isinf().all(0)].any() for x in got[1:])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        (48, 48, [0, 19, 24, 48, 48], [0, 19, 24, 48, 48]),
        (946, 946, [0, 144, 432, 944], [0, 144, 432, 944]),
        (1023, 2046, [0, 0, 0, 1023], [0, 0, 1, 2046]),
        (20, 20, [0], [0]),
        (400, 400, list(range(0, 401, 4)), list(range(0, 401, 4))),
    ],
    ids=["an empty segment", "rows in none", "keys without queries", "no segments", "a hundred"],
)
def test_packed_batches(each_kernel, case, causal):
    assert_segment_gradients(each_kernel, *case, causal)


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(0, 300), st.integers(0, 300)), max_size=5), st.booleans(), st.booleans()
)
def test_random_segments(bf16, lengths, causal, ordered):
    q_starts, k_starts = torch.tensor([(3, 9), (70, 50), *lengths]).cumsum(0).T.tolist()
    with deterministic(ordered):
        assert_segment_gradients(bf16, q_starts[-1] + 3, k_starts[-1] + 3, q_starts, k_starts, causal)


def test_a_segment_is_untouched_by_nan_around_it(backend):
    inputs = [x[0] for x in backend.qkv(1, 900, 900, 2, 128)]
    starts = [5, 140, 470, 890]
    with deterministic():
        want, seeds = gradients_of(varlen(starts, starts), inputs)
        for begin, end in itertools.pairwise(starts):
            poisoned = [x.clone() for x in (*inputs, *seeds)]
            for x in (*poisoned[:4], poisoned[4].T):
                x[:begin] = x[end:] = torch.nan
            got, _ = gradients_of(varlen(starts, starts), poisoned[:3], seeds=poisoned[3:])
            assert all(torch.equal(a[begin:end], b[begin:end]) for a, b in zip(got, want, strict=True))
            assert not any(x[:5].any() or x[890:].any() for x in got)


def test_a_window_over_a_million_rows(gpu):
    """Nothing of the size of the pairs is built, and the last rows equal those of a short sequence."""
    q, k, v = gpu.qkv(1, 10**6, 10**6, 1, 64)

    def attend(*qkv):
        return braid.attention(*qkv, mask=braid.RangeMask.sliding_window(qkv[0].shape[1], 100, 0))

    got, (seed,) = gradients_of(attend, (q, k, v))
    want, _ = gradients_of(attend, [x[:, -1000:] for x in (q, k, v)], seeds=[seed[:, -1000:]])
    for long, short in zip(got, want, strict=True):
        reference.assert_close(long[:, -800:], short[:, -800:], 8e-3)


@pytest.mark.parametrize("kind", ["dense", "masked"])
def test_200_repeats_show_no_race(gpu, kind):
    """Only the order of the sums for q may differ, and under the flag not even that."""
    masks = {"mask": braid.RangeMask.block_causal([77, 1330, 593]), "key_mask": gpu.ragged(2000)[:2]}
    inputs = gpu.qkv(2, 2000, 2000, 10, 128, key_heads=5)

    def attend(*qkv):
        return braid.attention(*qkv, **(masks if kind == "masked" else {}))

    want, seeds = gradients_of(attend, inputs)
    for _ in range(200):
        got, _ = gradients_of(attend, inputs, seeds=seeds)
        assert all(map(torch.equal, got[1:], want[1:]))
        torch.testing.assert_close(got[0], want[0], rtol=2**-7, atol=1e-6)
    with deterministic():
        want, _ = gradients_of(attend, inputs, seeds=seeds)
        for _ in range(200):
            assert all(map(torch.equal, gradients_of(attend, inputs, seeds=seeds)[0], want))
