"""Deterministic gradients under masks: on Hopper, those of the dQ kernel, and of split tiles in a chain."""

import pytest
import torch

import braid_attn as braid
import reference
from gradients import (
    assert_attention_gradients,
    assert_gradients,
    assert_joint_gradients,
    deterministic,
    gradients_of,
)
from sharding import as_threads


@pytest.fixture(autouse=True)
def in_a_fixed_order():
    with deterministic():
        yield


def causal(*qkv):
    return braid.attention(*qkv, causal=True)


def assert_repeats(inputs, **masks):
    want, seeds = gradients_of(lambda *x: braid.attention(*x, **masks), inputs)
    for _ in range(10):
        got, _ = gradients_of(lambda *x: braid.attention(*x, **masks), inputs, seeds=seeds)
        assert all(map(torch.equal, got, want))


@pytest.mark.parametrize(("dim", "value_dim"), [(8, 8), (64, 40), (36, 128), (72, 72), (128, 64), (160, 160)])
def test_any_head_dims(gpu16, dim, value_dim):
    inputs = gpu16.qkv(2, 300, 333, 4, dim, key_heads=2, value_dim=value_dim)
    assert_attention_gradients(*inputs, causal=True, return_lse=True)


@pytest.mark.parametrize(("queries", "keys"), [(0, 70), (70, 0), (1, 1), (700, 130), (130, 700)])
def test_any_lengths(gpu16, queries, keys):
    of_q, _, _ = assert_attention_gradients(*gpu16.qkv(2, queries, keys, 2, 128), causal=True)
    assert not of_q[:, : max(queries - keys, 0)].any()


@pytest.mark.parametrize("scale", [-0.1, 0, 0.3])
def test_any_scale(gpu16, scale):
    assert_attention_gradients(*gpu16.qkv(1, 200, 200, 2, 64), causal=True, scale=scale)


def test_many_tiles_of_one_step(gpu16):
    """Each thread block then ends a tile in every step."""
    mask = braid.RangeMask([(0, 40_000, 3, 50)], 40_000, 64)
    assert_attention_gradients(*gpu16.qkv(1, 40_000, 64, 3, 128), mask=mask)


def test_many_pieces_with_hidden_rows(gpu16):
    def stream(rows):
        live = torch.rand(2, rows, device="cuda") < 0.7
        return braid.Stream(*gpu16.qkv(2, rows, rows, 2, 128), query_mask=live, key_mask=live)

    past = [braid.KV(*gpu16.qkv(2, 0, rows, 2, 128)[1:], gpu16.rope(1, 16)) for rows in (70, 200)]
    assert_joint_gradients([stream(rows) for rows in (5, 130, 0, 300, 64)], past=past, causal=True)


def test_the_results_of_hidden_queries_are_not_written_again(gpu16):
    q, k, v = (x.requires_grad_() for x in gpu16.qkv(4, 200, 200, 2, 64))
    live = gpu16.ragged(200)
    out = braid.attention(q, k, v, causal=True, query_mask=live)
    out.data[~live] = 7
    out.sum().backward()
    assert (out[~live] == 7).all()


@pytest.mark.parametrize("extra", [0, 1, 200])
def test_many_chunks_of_keys(gpu16, extra):
    """fp16 cannot hold gradients that small, so the loss is scaled."""
    keys = (2**16 if gpu16.dtype == torch.float16 else 2**18) + extra
    bias = torch.ones(8, keys, device="cuda").tril(keys - 8).log()
    assert_gradients(
        lambda *x: causal(*x) * 1024,
        lambda *x: reference.attention(*x, bias=bias)[0] * 1024,
        gpu16.qkv(1, 8, keys, 2, 16),
    )


def test_a_detached_past_changes_no_other_gradient(gpu16):
    stream, past = gpu16.stream(210), [braid.KV(*gpu16.qkv(2, 0, 300, 3, 64)[1:])]

    def attend(stream, past=past):
        return braid.joint_attention([stream], past=past, causal=True)

    want, seeds = gradients_of(attend, (stream, past))
    assert all(map(torch.equal, gradients_of(attend, (stream,), seeds=seeds)[0], want))


def test_the_rounds_of_a_ring_add_up(gpu16):
    inputs = gpu16.qkv(1, 900, 900, 2, 128)
    want, (seed,) = gradients_of(causal, inputs)

    def differentiate(shard, groups):
        *qkv, own_seed = (x.chunk(3, 1)[shard] for x in (*inputs, seed))
        return gradients_of(
            lambda *x: braid.distributed.attention(*x, causal=True, **groups), qkv, seeds=[own_seed]
        )[0]

    for parts, whole in zip(zip(*as_threads(3, 1, differentiate), strict=True), want, strict=True):
        reference.assert_close(torch.cat(parts, 1), whole, 3 * reference.BOUND[gpu16.dtype])


@pytest.mark.parametrize("form", ["key mask", "query mask", "bools", "biases", "biases of queries"])
@pytest.mark.parametrize(("queries", "keys", "heads"), [(3000, 1100, 8), (6000, 400, 2)])
@pytest.mark.parametrize("dim", [64, 128])
def test_split_tiles_under_masks_of_whole_rows(gpu16, form, queries, keys, heads, dim):
    """Some tiles have no steps. The first shape splits its last wave, and the second has less than one."""

    def live(*shape):
        rows = torch.rand(shape, device="cuda") < 0.8
        rows[0, ..., 100:300] = False
        return rows

    masks = {
        "key mask": {"key_mask": live(2, keys)},
        "query mask": {"query_mask": live(2, queries)},
        "bools": {"mask": live(2, 2 * heads, 1, keys)},
        "biases": {"mask": live(2, 2 * heads, 1, keys).log() + torch.randn(keys, device="cuda")},
        "biases of queries": {"mask": live(2, 2 * heads, 1, queries).log().mT},
    }[form]
    inputs = gpu16.qkv(2, queries, keys, 2 * heads, dim, key_heads=heads)
    assert_attention_gradients(*inputs, **masks)
    assert_repeats(inputs, **masks)


@pytest.mark.parametrize("dim", [64, 128, 160])
@pytest.mark.parametrize(
    ("queries", "keys", "heads"), [(8000, 500, 3), (4000, 2500, 7), (3000, 200, 71), (600, 9000, 23)]
)
def test_chains_of_heads_that_take_turns(gpu, dim, queries, keys, heads):
    """A part of a split tile follows a part or a whole tile, and the last group may have fewer heads."""
    inputs = gpu.qkv(1, queries, keys, heads, dim)
    assert_attention_gradients(*inputs)
    assert_repeats(inputs)
