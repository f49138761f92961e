"""Several streams, with every kind of norm and rotation fused."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import braid_attn as braid
import reference
from problems import NORMS, ROPES, phasors
from reference import assert_joins


def make_stream(backend, shape, norm, rope, *, keys=None, key_heads=None):
    batch, queries, heads, dim = shape
    key_shape = (batch, queries if keys is None else keys, key_heads or heads, dim)
    return braid.Stream(
        backend.randn(*shape, mean=0.3),
        backend.randn(*key_shape, mean=-0.3),
        backend.randn(*key_shape),
        q_norm=NORMS[norm](backend, heads, dim),
        k_norm=NORMS[norm](backend, key_shape[2], dim),
        rope=(ROPES[rope](backend, *shape), ROPES[rope](backend, *key_shape)),
    )


@pytest.mark.parametrize("dim", [64, 72, 128])
@pytest.mark.parametrize("norm", NORMS)
def test_every_norm(backend, norm, dim):
    assert_joins([make_stream(backend, (2, rows, 3, dim), norm, "complex64") for rows in (19, 150)])


def test_a_layer_norm_of_constant_rows_keeps_a_padded_head_finite(backend):
    q, k, v = backend.qkv(1, 4, 9, 1, 72)
    stream = braid.Stream(q.fill_(128), k.zero_(), v, q_norm=braid.LayerNorm(None, None, 1e-6))
    (out,) = braid.joint_attention([stream])
    reference.assert_close(out, v.double().mean(1, keepdim=True).expand_as(q))


@pytest.mark.parametrize("dim", [64, 72, 128])
@pytest.mark.parametrize("rope", ROPES)
def test_every_rope(backend, rope, dim):
    assert_joins([make_stream(backend, (2, rows, 3, dim), "rms", rope) for rows in (19, 150)])


@pytest.mark.parametrize(
    ("norm", "rope"), [("rms", "each value twice"), ("layer across heads", "per head"), ("layer", "half")]
)
def test_tiles_after_the_first_of_a_block(bf16, norm, rope):
    assert_joins([make_stream(bf16, (4, rows, 40, 128), norm, rope) for rows in (30, 140)])


@pytest.mark.parametrize(
    "shape", [(2, 37, 3, 64), (1, 5, 19, 128), (2, 9, 2, 27), (1, 6, 3, 512), (2, 0, 2, 64)]
)
@pytest.mark.parametrize(("norm", "rope"), [*((n, "complex64") for n in NORMS), *(("rms", r) for r in ROPES)])
def test_norm_rope_rounds_once(backend, shape, norm, rope):
    x = backend.randn(*shape, mean=0.3)
    norm, rope = NORMS[norm](backend, *shape[2:]), ROPES[rope](backend, *shape)
    out = braid.norm_rope(x, norm, rope)
    assert out.is_contiguous()
    half_ulp = torch.finfo(x.dtype).eps / 2
    torch.testing.assert_close(out.double(), reference.norm_rope(x, norm, rope), rtol=half_ulp, atol=5e-6)


def test_norm_rope_alone_copies(backend):
    x = backend.randn(2, 64, 3, 9).transpose(1, 3)
    out = braid.norm_rope(x)
    assert torch.equal(out, x)
    assert out.data_ptr() != x.data_ptr()


def test_conjugate_views_keep_their_sign(bf16):
    x, freqs = bf16.randn(1, 9, 2, 64), phasors(bf16.angles(9, 32))
    want = braid.norm_rope(x, rope=braid.Rope(freqs.real.contiguous(), -freqs.imag.contiguous()))
    assert torch.equal(braid.norm_rope(x, rope=braid.Rope.from_complex(freqs.conj())), want)
    assert torch.equal(braid.norm_rope(x, rope=braid.Rope(freqs.conj().real, freqs.conj().imag)), want)


def test_a_negative_scale_with_a_bias(backend):
    stream = make_stream(backend, (1, 140, 2, 64), "layer", "half")
    (out,) = braid.joint_attention([stream], scale=-0.05)
    reference.assert_close(out, reference.attention(*reference.join([stream]), scale=-0.05)[0])


def test_views_of_one_fused_projection(backend):
    streams = [backend.stream(rows) for rows in (20, 140)]
    fused = [torch.stack([s.q, s.k, s.v], 2) for s in streams]
    views = [
        dataclasses.replace(s, q=x[:, :, 0], k=x[:, :, 1], v=x[:, :, 2])
        for s, x in zip(streams, fused, strict=True)
    ]
    before = [x.clone() for x in fused]
    assert all(map(torch.equal, braid.joint_attention(views), braid.joint_attention(streams)))
    assert all(map(torch.equal, fused, before))


def test_seventy_streams(bf16):
    step = 3 if bf16.device == "cuda" else 1
    assert_joins([bf16.stream(1 + step * index, batch=1, heads=2) for index in range(70)])


@given(
    pieces=st.lists(
        st.tuples(
            st.sampled_from([0, 1, 30, 128, 200]),
            st.sampled_from([0, 1, 30, 128, 200]),
            st.sampled_from(list(NORMS)),
            st.sampled_from(list(ROPES)),
        ),
        min_size=1,
        max_size=6,
    ),
    key_heads=st.sampled_from([1, 2, 4]),
    dim=st.sampled_from([64, 96, 128]),
)
def test_random_streams(bf16, pieces, key_heads, dim):
    torch.manual_seed(0)
    assert_joins(
        [
            make_stream(bf16, (2, queries, 4, dim), norm, rope, keys=keys, key_heads=key_heads)
            for queries, keys, norm, rope in pieces
        ]
    )


@pytest.mark.parametrize("dim", [40, 64, 128])
@pytest.mark.parametrize("norm", ["none", "rms", "rms across heads"])
@pytest.mark.parametrize("rope", ["batch of 1", "each value twice", "complex64", "per head"])
def test_queries_are_transformed_to_the_bits_that_the_backward_pass_makes_again(gpu, dim, norm, rope):
    stream = make_stream(gpu, (2, 300, 30, dim), norm, rope, keys=70)
    q = braid.norm_rope(stream.q, stream.q_norm, stream.rope[0])
    unfused = dataclasses.replace(stream, q=q, q_norm=None, rope=(None, stream.rope[1]))
    assert torch.equal(*braid.joint_attention([stream]), *braid.joint_attention([unfused]))


def test_tables_of_no_rows_may_have_any_strides(bf16):
    table = torch.zeros(0, 16, device=bf16.device)
    empty = braid.Stream(*bf16.qkv(1, 0, 0, 2, 16), rope=braid.Rope(table[:, ::2], table[:, :8]))
    stream = braid.Stream(*bf16.qkv(1, 9, 9, 2, 16))
    assert torch.equal(braid.joint_attention([empty, stream])[1], braid.joint_attention([stream])[0])


def test_many_queries_with_a_norm_across_heads_and_few_keys(each_kernel):
    """They are normalised beforehand, and a few of them alone within the kernel."""
    q, k, v = each_kernel.qkv(1, 4100, 20, 2, 64)
    norm = braid.RMSNorm(each_kernel.weight(128).to(q.dtype), 1e-6)
    (out,), (few,) = (braid.joint_attention([braid.Stream(x, k, v, q_norm=norm)]) for x in (q, q[:, -200:]))
    reference.assert_close(out[:, -200:], few)
