"""The gradients of additive masks and of the tables of RoPE."""

import pytest
import torch

import braid_attn as braid
import reference
from conftest import Backend
from gradients import assert_gradients, deterministic, gradients_of
from problems import ROPES
from sharding import as_threads, shard_of
from tangents import joint_pair


def assert_table_gradients(streams, *, past=(), mask=None, **options):
    fused, unfused = joint_pair(streams, **options)
    bound = 3 * reference.BOUND[streams[0].q.dtype]
    return assert_gradients(
        fused, unfused, (streams, list(past), mask), unfused=unfused, bound=bound, ropes=True
    )


@pytest.mark.parametrize(
    "shape", [(2, 4, 150, 300), (1, 4, 150, 300), (1, 1, 150, 300), (2, 1, 1, 300), (1, 4, 150, 1)], ids=str
)
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_a_mask_that_broadcasts(each_kernel, shape, is_deterministic):
    streams = [
        braid.Stream(*each_kernel.qkv(2, *rows, 4, 64, key_heads=2)) for rows in ((20, 30), (130, 270))
    ]
    with deterministic(is_deterministic):
        assert_table_gradients(streams, mask=each_kernel.randn(*shape))


@pytest.mark.parametrize("dim", [72, 128, 256, 512])
@pytest.mark.parametrize("options", [{"causal": True}, {"softcap": 1.5}], ids=["causal", "softcap"])
def test_an_fp32_mask(each_kernel, dim, options):
    stream = braid.Stream(*each_kernel.qkv(1, 70, 140, 2, dim))
    assert_table_gradients([stream], mask=each_kernel.randn(1, 2, 70, 140).float(), **options)


def test_only_the_mask_needs_a_gradient(backend):
    inputs = backend.qkv(1, 30, 40, 2, 64)
    assert_gradients(
        lambda mask: braid.attention(*inputs, mask=mask),
        lambda mask: reference.attention(*inputs, bias=mask)[0],
        [backend.randn(1, 2, 30, 40)],
    )


def test_what_is_hidden_gets_0_and_may_hold_nan(each_kernel):
    keys, queries = each_kernel.ragged(500), each_kernel.rand(4, 40) < 0.8
    q, k, v = each_kernel.qkv(4, 40, 500, 1, 64)
    mask = each_kernel.randn(4, 1, 40, 500).masked_fill(each_kernel.rand(40, 500) < 0.2, -torch.inf)
    norm = braid.RMSNorm(each_kernel.weight(64), 1e-6)
    ropes = each_kernel.rope(40, 32), each_kernel.rope(500, 32)
    streams = [braid.Stream(q, k, v, k_norm=norm, rope=ropes, key_mask=keys, query_mask=queries)]
    of_mask = assert_table_gradients(streams, mask=mask)[-1]
    assert not of_mask[reference.bias_of(streams, mask=mask).isinf()].any()

    with deterministic():
        want, seeds = gradients_of(joint_pair(streams)[0], (streams, [], mask), ropes=True)
        q[~queries] = k[~keys] = v[~keys] = seeds[0][~queries] = torch.nan
        got, _ = gradients_of(joint_pair(streams)[0], (streams, [], mask), seeds=seeds, ropes=True)
    assert all(map(torch.equal, got, want))


@pytest.mark.parametrize("shape", [(1, 1, 300, 300), (1, 1, 1, 300)], ids=str)
def test_a_shared_masks_gradient_repeats_bit_for_bit(bf16, shape):
    inputs = *bf16.qkv(2, 300, 300, 2, 64), bf16.randn(*shape).float()

    def attend(q, k, v, mask):
        return braid.attention(q, k, v, mask=mask)

    with deterministic(bf16.device == "cuda"):
        want, seeds = gradients_of(attend, inputs)
        for _ in range(3):
            assert torch.equal(gradients_of(attend, inputs, seeds=seeds)[0][-1], want[-1])


@pytest.mark.parametrize("rope", list(ROPES)[1:])
def test_the_tables_of_norm_rope(backend, rope):
    inputs = (
        backend.randn(2, 9, 3, 64),
        braid.RMSNorm(backend.weight(64), 1e-6),
        ROPES[rope](backend, 2, 9, 3, 64),
    )
    assert_gradients(braid.norm_rope, reference.norm_rope, inputs, ropes=True)


def test_the_rotations_of_streams_and_the_shifts_of_the_past(each_kernel):
    shifts = each_kernel.rope(1, 32), each_kernel.rope(2, 1, 3, 20, layout="half"), None
    past = [braid.KV(*each_kernel.qkv(2, 0, 15, 3, 64)[1:], shift) for shift in shifts]
    assert_table_gradients([each_kernel.stream(rows) for rows in (9, 40)], past=past)


@pytest.mark.parametrize(("ring", "ulysses"), [(2, 1), (1, 2)])
def test_the_tables_gradients_sum_over_ranks(ring, ulysses):
    streams = [Backend("cpu", torch.float32).stream(rows, heads=2) for rows in (5, 20)]
    lengths = [None, [12, 8]]

    def attend(streams, shard, groups):
        shards = [shard_of(*pair, shard) for pair in zip(streams, lengths, strict=True)]
        text, image = braid.distributed.joint_attention(shards, replicated=[0], **groups)
        return text.square().sum() / 2 + image.square().sum()

    def whole(streams):
        return sum(out.square().sum() for out in braid.joint_attention(streams))

    def gradients(function):
        return gradients_of(function, [streams], seeds=[torch.ones(())], ropes=True)[0]

    shares = as_threads(ring, ulysses, lambda *place: gradients(lambda streams: attend(streams, *place)))
    for *parts, want in zip(*shares, gradients(whole), strict=True):
        reference.assert_close(sum(parts), want, 3e-5)


def test_a_complex_table(bf16):
    def rotate(function):
        return lambda x, angles: function(x, None, braid.Rope.from_complex(torch.exp(1j * angles)))

    inputs = bf16.randn(2, 9, 3, 64), bf16.angles(9, 32)
    assert_gradients(rotate(braid.norm_rope), rotate(reference.norm_rope), inputs)
