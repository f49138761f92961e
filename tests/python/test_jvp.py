"""The tangents of attention."""

import itertools

import pytest
import torch

import braid_attn as braid
import reference
from problems import NORMS, ROPES, RandomProblem
from tangents import assert_attention_tangents, assert_joint_tangents, assert_tangents, tangents_of


@pytest.mark.parametrize("dim", [64, 128])
def test_tangents(backend, dim):
    assert_attention_tangents(*backend.qkv(2, 270, 300, 2, dim, key_heads=1))


@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [(8, 8), (33, 5), (72, 72), (64, 128), (128, 32), (192, 192), (256, 256), (512, 512)],
)
def test_head_dims(each_kernel, dim, value_dim):
    assert_attention_tangents(*each_kernel.qkv(1, 70, 150, 2, dim, value_dim=value_dim))


@pytest.mark.parametrize("which", range(3), ids="qkv".__getitem__)
def test_only_one_input_has_a_tangent(each_kernel, which):
    inputs = each_kernel.qkv(1, 40, 50, 2, 64)
    seeds = [torch.randn_like(x) if index == which else None for index, x in enumerate(inputs)]
    assert_tangents(braid.attention, lambda *x: reference.attention(*x)[0], inputs, seeds=seeds)


@pytest.mark.parametrize("scale", [0.0, -0.2, 0.5])
def test_scales(each_kernel, scale):
    assert_attention_tangents(*each_kernel.qkv(1, 70, 300, 2, 64), scale=scale)


def test_logits_that_keep_rising(each_kernel):
    q, k, v = each_kernel.qkv(1, 64, 2000, 1, 128)
    q[..., -1], k[0, :, 0, -1] = 8, torch.linspace(0, 60, 2000)
    assert_attention_tangents(q, k, v)


@pytest.mark.parametrize("margin", [12, 20])
@pytest.mark.parametrize("sinks", [[0], [5, 9000, 20_000]], ids=str)
def test_the_keys_behind_a_sink_with_no_value(each_kernel, sinks, margin):
    q, k, v = each_kernel.qkv(1, 20, 30_000, 1, 64)
    q[..., 0], k[..., 0] = 8, 0
    v += 100
    k[:, sinks], v[:, sinks] = 0, 0
    k[:, sinks, :, 0] = margin
    seeds = [torch.randn_like(x) for x in (q, k, v)]
    seeds[2][:, sinks] = 0
    assert_tangents(braid.attention, lambda *x: reference.attention(*x)[0], (q, k, v), seeds=seeds)


def test_long_rows(gpu):
    assert_attention_tangents(*gpu.qkv(1, 130, 140_000, 1, 128))


def test_more_tiles_than_a_gpu_runs_at_once(gpu):
    assert_attention_tangents(*gpu.qkv(2, 1500, 1100, 12, 128), causal=True)


MASKS = {
    "causal": lambda b: {"causal": True},
    "window": lambda b: {"window": (40, 7)},
    "softcap": lambda b: {"softcap": 1.5},
    "chunks": lambda b: {"mask": braid.RangeMask.block_causal([37, 130, 133], window=1)},
    "each sample's own": lambda b: {"mask": [braid.RangeMask.block_causal([n, 300 - n]) for n in (9, 200)]},
    "bools": lambda b: {"mask": b.rand(2, 1, 300, 300) < 0.5},
    "bool columns": lambda b: {"mask": b.rand(2, 2, 1, 300) < 0.5},
    "biases": lambda b: {"mask": b.randn(1, 2, 300, 300).masked_fill(b.rand(300, 300) < 0.3, -torch.inf)},
    "biases and a softcap": lambda b: {"mask": b.randn(2, 1, 300, 300).float(), "softcap": 2.0},
    "bias columns": lambda b: {"mask": b.randn(2, 1, 1, 300), "causal": True},
    "bias rows": lambda b: {"mask": b.randn(1, 2, 300, 1)},
    "blocks of 128": lambda b: {"mask": braid.BlockMask.from_dense(b.rand(2, 2, 3, 3) < 0.6)},
    "blocks of 64": lambda b: {"mask": braid.BlockMask.from_dense(b.rand(1, 2, 5, 5) < 0.5, block=64)},
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("dim", [64, 128])
def test_masks_over_two_streams(each_kernel, name, dim):
    streams = [braid.Stream(*each_kernel.qkv(2, rows, rows, 2, dim)) for rows in (77, 223)]
    assert_joint_tangents(streams, **MASKS[name](each_kernel))


@pytest.mark.parametrize("dim", [72, 128])
@pytest.mark.parametrize("form", ["key_mask", "bools", "biases"])
def test_hidden_rows_and_their_tangents_may_hold_nan(each_kernel, dim, form):
    keys, queries = each_kernel.ragged(800), each_kernel.rand(4, 70) < 0.8
    dense = keys[:, None, None].expand(-1, 1, 70, -1).contiguous()
    masks = {"key_mask": keys} if form == "key_mask" else {"mask": dense}
    if form == "biases":
        masks = {"mask": dense.to(each_kernel.dtype).log()}
    inputs = each_kernel.qkv(4, 70, 800, 1, dim)
    of_out, of_lse = assert_attention_tangents(*inputs, query_mask=queries, **masks)
    assert not any(x.any() for x in (of_out[~queries], of_lse.mT[~queries], of_out[3], of_lse[3]))

    def attend(*inputs):
        return braid.attention(*inputs, query_mask=queries, return_lse=True, **masks)

    *want, seeds = tangents_of(attend, inputs)
    for q, k, v in (inputs, seeds):
        q[~queries] = k[~keys] = v[~keys] = torch.nan
    torch.testing.assert_close(tangents_of(attend, inputs, seeds=seeds)[:2], want, rtol=0, atol=0)


def test_the_tangent_of_a_bias_that_hides_may_be_nan(each_kernel):
    mask = (each_kernel.rand(1, 1, 40, 150) < 0.7).to(each_kernel.dtype).log()
    inputs = each_kernel.qkv(1, 40, 150, 2, 64)

    def attend(mask):
        return braid.attention(*inputs, mask=mask)

    _, (want,), (seed,) = tangents_of(attend, [mask])
    _, (got,), _ = tangents_of(attend, [mask], seeds=[seed.masked_fill(mask.isinf(), torch.nan)])
    assert torch.equal(got, want)


@pytest.mark.parametrize("causal", [False, True])
def test_a_packed_batch(each_kernel, causal):
    of_queries, of_keys = [0, 5, 5, 150, 300], [0, 9, 40, 200, 200]
    starts = [torch.tensor(x, device=each_kernel.device) for x in (of_queries, of_keys)]
    bias = reference.bias_of_segments(310, 210, of_queries, of_keys, causal).to(each_kernel.device)
    assert_tangents(
        lambda *x: braid.varlen_attention(*x, *starts, causal=causal, return_lse=True),
        lambda *x: [y[0] for y in reference.attention(*(y[None] for y in x), bias=bias)],
        [x[0] for x in each_kernel.qkv(1, 310, 210, 2, 128)],
    )


@pytest.mark.parametrize(
    ("norm", "rope"), list(itertools.zip_longest(NORMS, reversed(ROPES), fillvalue="rms"))
)
def test_norms_and_rotations(each_kernel, norm, rope):
    norms = {name: NORMS[norm](each_kernel, 3, 64) for name in ("q_norm", "k_norm")}
    rotation = ROPES[rope](each_kernel, 2, 30, 3, 64)
    assert_joint_tangents([braid.Stream(*each_kernel.qkv(2, 30, 30, 3, 64), **norms, rope=rotation)])


def test_a_store_receives_what_it_would_without_tangents(each_kernel):
    stream, stores = each_kernel.stream(20), ([], [])
    braid.joint_attention([stream], store=stores[0])
    tangents_of(lambda stream: braid.joint_attention([stream], store=stores[1]), [stream])
    (want,), (got,) = stores
    assert torch.equal(got.k, want.k)
    assert torch.equal(got.v, want.v)


@pytest.mark.parametrize("seed", range(6))
def test_random_problems(each_kernel, seed):
    problem = RandomProblem(each_kernel, seed)
    past = [problem.piece() for _ in range(problem.random.randint(0, 2))]
    streams = [problem.stream() for _ in range(problem.random.randint(1, 2))]
    queries, keys = sum(x.q.shape[1] for x in streams), sum(x.k.shape[1] for x in past + streams)
    assert_joint_tangents(streams, past=past, mask=problem.mask(queries, keys), causal=seed % 3 == 0)


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_tensors(bf16, shape):
    inputs = bf16.qkv(*shape, 2, 64)
    (out,), (tangent,), _ = tangents_of(braid.attention, inputs)
    assert out.shape == tangent.shape == inputs[0].shape
    assert not tangent.any()


@pytest.mark.parametrize("option", [{"precision": "8bit"}, {"sparse": 0.5}], ids=["precision", "sparse"])
def test_approximations_are_refused(bf16, option):
    with pytest.raises(NotImplementedError, match=f"^{next(iter(option))}: has no forward-mode derivative"):
        tangents_of(lambda *x: braid.attention(*x, **option), bf16.qkv(1, 4, 4, 2, 64))
