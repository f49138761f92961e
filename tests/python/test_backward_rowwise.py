"""The gradients of norm_rope, merge, modulate and gated_residual."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import braid_attn as braid
import reference
from gradients import assert_gradients, gradients_of, map_inputs
from reference import BOUND

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def norm_of(backend, kind, width):
    weight, bias = backend.weight(width), backend.randn(width)
    return {
        "none": None,
        "rms": braid.RMSNorm(weight, 1e-6),
        "layer": braid.LayerNorm(weight, bias.float(), 1e-5),
        "bare layer": braid.LayerNorm(None, None, 1e-5),
    }[kind]


@pytest.mark.parametrize("dim", [7, 64, 128, 512])
@pytest.mark.parametrize("layout", ["interleaved", "half"])
@pytest.mark.parametrize(("kind", "heads"), [("none", 1), ("rms", 1), ("rms", 5), ("layer", 1), ("layer", 5)])
def test_norm_rope(backend, dim, layout, kind, heads):
    """`heads` share a norm."""
    inputs = backend.randn(2, 37, 3, 5, dim, mean=0.5)[:, :, 1], norm_of(backend, kind, heads * dim)
    rope = backend.rope(37, dim * 3 // 8, layout=layout)
    assert_gradients(braid.norm_rope, reference.norm_rope, (*inputs, rope), bound=BOUND[backend.dtype])


def test_a_weight_sums_over_many_rows(bf16):
    x, norm = bf16.randn(1, 3001, 24, 64).float(), braid.RMSNorm(bf16.weight(64).float(), 1e-6)
    assert_gradients(braid.norm_rope, reference.norm_rope, (x, norm), bound=1e-5)


def test_a_head_without_a_gradient_gets_one_from_a_norm_across_heads(backend):
    inputs = backend.randn(1, 9, 4, 64), norm_of(backend, "layer", 256)
    assert_gradients(
        lambda *x: braid.norm_rope(*x)[:, :, 1], lambda *x: reference.norm_rope(*x)[:, :, 1], inputs
    )


def test_merged_halves_give_the_unsplit_gradient(backend):
    def split(q, k, v):
        parts = [
            braid.attention(q, k[:, rows], v[:, rows], return_lse=True)
            for rows in (slice(90), slice(90, 300))
        ]
        return braid.merge(*zip(*parts, strict=True))

    assert_gradients(split, reference.attention, backend.qkv(2, 200, 300, 3, 64))


def merge_exactly(outs, lses):
    lse = torch.stack(lses)
    return (lse.softmax(0).mT[..., None] * torch.stack(outs)).sum(0), lse.logsumexp(0)


@pytest.mark.parametrize(("parts", "dim"), [(2, 7), (3, 128), (20, 64)])
def test_merge(backend, parts, dim):
    inputs = list(backend.randn(parts, 2, 11, 3, dim)), list(backend.randn(parts, 2, 3, 11).float() + 50)
    assert_gradients(braid.merge, merge_exactly, inputs, bound=BOUND[backend.dtype])


def test_a_part_that_saw_nothing_gets_zeros(backend):
    outs, lses = backend.randn(2, 1, 5, 2, 64), torch.randn(2, 1, 2, 5, device=backend.device)
    outs[1] = outs[0, :, 0] = torch.nan
    lses[1] = lses[0, :, :, 0] = -torch.inf
    (of_outs, of_lses), seeds = gradients_of(braid.merge, (outs, lses))
    assert not any(x.any() for x in (of_outs[1], of_lses[1], of_outs[0, :, 0], of_lses[0, :, :, 0]))
    assert torch.equal(of_outs[0, :, 1:], seeds[0][:, 1:])
    torch.testing.assert_close(of_lses[0, :, :, 1:], seeds[1][:, :, 1:])


def assert_both(x, update, shift, scale, index=None, norm=None):
    assert_gradients(braid.modulate, reference.modulate, (x, shift, scale, index, norm))
    assert_gradients(braid.gated_residual, reference.gated_residual, (x, update, scale, index))


@pytest.mark.parametrize("channels", [7, 64, 1027, 5376, 16_384])
@pytest.mark.parametrize("kind", ["none", "rms", "layer", "bare layer"])
def test_indexed_tables_and_each_norm(backend, channels, kind):
    index = torch.randint(5, (2, 23), device=backend.device)
    tables = backend.randn(2, 6, channels)
    assert_both(*backend.randn(2, 2, 23, channels), *tables, index, norm_of(backend, kind, channels))


@pytest.mark.parametrize(("channels", "rows"), [(64, 30_001), (3072, 4001), (5376, 2003), (8192, 2003)])
@pytest.mark.parametrize("kind", ["rms", "layer"])
@pytest.mark.parametrize("span", [None, 3, 101])
def test_enough_rows_for_the_gpu_to_sum_them_in_tiles(gpu, channels, rows, kind, span):
    index = span and torch.arange(rows, device=gpu.device) // span % 5
    shift, scale = gpu.randn(2, 5 if span else 2, channels)
    inputs = gpu.randn(2, rows, channels), shift, scale.float(), index, norm_of(gpu, kind, channels)
    assert_gradients(braid.modulate, reference.modulate, inputs)


@given(st.data())
def test_any_shapes_and_dtypes_of_tables(bf16, data):
    torch.manual_seed(0)
    batch, rows = data.draw(st.sampled_from([(1, 1), (1, 50), (3, 1), (3, 50), (2, 4001), (0, 5), (2, 0)]))
    channels = data.draw(st.sampled_from([24, 25]))
    indexed = data.draw(st.booleans())
    shapes = [(1,), (7,), (900,)] if indexed else [(1,), (batch,), (batch, 1), (1, rows), (batch, rows)]
    shift, scale = (
        bf16.randn(*data.draw(st.sampled_from(shapes)), channels).to(data.draw(DTYPES)) for _ in range(2)
    )
    x, update = (bf16.randn(batch, rows, channels).to(data.draw(DTYPES)) for _ in range(2))
    entries = min(len(shift), len(scale), 8)
    index = (torch.arange(rows, device=bf16.device) // 3 % (entries + 1) - 1) if indexed else None
    assert_both(
        x, update, shift, scale, index, norm_of(bf16, data.draw(st.sampled_from(["none", "rms"])), channels)
    )


@pytest.mark.parametrize("wanted", range(5))
def test_one_gradient_alone_equals_it_among_all(bf16, wanted):
    inputs = bf16.randn(2, 30, 64), *bf16.randn(2, 2, 64), None, norm_of(bf16, "layer", 64)
    want, seeds = gradients_of(braid.modulate, inputs)
    leaves = []
    inputs = map_inputs(
        inputs, lambda x: leaves.append(x.clone().requires_grad_(len(leaves) == wanted)) or leaves[-1]
    )
    assert torch.equal(torch.autograd.grad(braid.modulate(*inputs), leaves[wanted], seeds)[0], want[wanted])


@pytest.mark.parametrize("trains_gate", [False, True])
def test_the_residual_is_never_held_for_the_backward_pass_and_the_update_only_for_the_gate(bf16, trains_gate):
    residual, update = (bf16.randn(1, 5, 64).requires_grad_() for _ in range(2))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()) or x, lambda x: x):
        braid.gated_residual(residual, update, bf16.randn(1, 64).requires_grad_(trains_gate))
    assert (update.data_ptr() in saved) == trains_gate
    assert residual.data_ptr() not in saved
