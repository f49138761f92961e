"""The tangents of the row-wise ops."""

import pytest
import torch

import braid_attn as braid
import reference
import test_block_ops as block_ops
from braid_attn._ops import activation
from conftest import Backend
from problems import NORMS, ROPES
from tangents import assert_tangents, tangents_of
from test_backward_rowwise import norm_of


@pytest.mark.parametrize(("norm", "rope"), list(zip([*NORMS, "rms"], ROPES, strict=True)))
def test_norm_rope(bf16, norm, rope):
    inputs = bf16.randn(2, 5, 3, 64), NORMS[norm](bf16, 3, 64), ROPES[rope](bf16, 2, 5, 3, 64)
    assert_tangents(braid.norm_rope, reference.norm_rope, inputs)


def test_only_a_weight_has_a_tangent(backend):
    inputs = backend.randn(2, 5, 3, 64), NORMS["rms"](backend, 3, 64)
    assert_tangents(braid.norm_rope, reference.norm_rope, inputs, seeds=[None, backend.randn(64)])


def test_merged_parts_have_the_tangent_of_the_whole(backend):
    def merged(q, k, v):
        parts = [braid.attention(q, k[:, at], v[:, at], return_lse=True) for at in (slice(9), slice(9, None))]
        return braid.merge(*zip(*parts, strict=True))

    inputs = backend.qkv(2, 7, 30, 3, 64)
    _, got, seeds = tangents_of(merged, inputs)
    _, want, _ = tangents_of(reference.attention, inputs, dtype=torch.float64, seeds=seeds)
    for mine, true in zip(got, want, strict=True):
        reference.assert_close(mine, true, 3 * reference.BOUND[backend.dtype])


def test_a_part_with_no_keys_is_ignored_with_its_tangent(bf16):
    outs, lses = list(bf16.randn(2, 1, 4, 2, 8)), list(bf16.rand(2, 1, 2, 4))
    seeds = [torch.randn_like(x) for x in (*outs, *lses)]
    outs[1][:] = seeds[1][:] = seeds[3][:] = torch.nan
    lses[1][:] = lses[0][..., 0] = -torch.inf
    _, tangents, _ = tangents_of(braid.merge, (outs, lses), seeds=seeds)
    seeds[0][:, 0] = seeds[2][..., 0] = 0
    torch.testing.assert_close(tangents, (seeds[0], seeds[2]))


@pytest.mark.parametrize("shape", [(2, 24), (1, 5, 24), "indexed"], ids=str)
@pytest.mark.parametrize("norm", ["none", "layer"])
def test_modulation(backend, shape, norm):
    index = torch.tensor([0, -1, 2, 2, 1], device=backend.device) if shape == "indexed" else None
    tables = backend.randn(2, *((4, 24) if shape == "indexed" else shape))
    x, update = backend.randn(2, 2, 5, 24)
    assert_tangents(braid.modulate, reference.modulate, (x, *tables, index, norm_of(backend, norm, 24)))
    assert_tangents(braid.gated_residual, reference.gated_residual, (x, update, tables[0], index))


def test_a_bad_index_gives_a_nan_tangent(gpu):
    x, table, index = gpu.randn(1, 3, 8), gpu.randn(2, 8), torch.tensor([0, 7, -1], device=gpu.device)
    _, (tangent,), _ = tangents_of(braid.gated_residual, (x, x, table, index))
    assert tangent.isnan().all(-1).tolist() == [[False, True, False]]
    with pytest.raises(ValueError, match="index"):
        braid.norm_rope(x[None])


@pytest.mark.parametrize("norms", [("none", "bare layer"), ("rms", "rms"), ("rms", "none"), (None, "layer")])
def test_a_residual_and_the_next_norm(norms):
    x, update = torch.randn(2, 2, 5, 24)
    gate, *tables = torch.randn(3, 2, 1, 24)
    cpu = Backend("cpu", torch.float32)
    first = (None, None) if norms[0] is None else (update, gate)
    tables = [None, None] if norms[1] == "none" else tables
    inputs = x, *first, *tables, None, *(norm_of(cpu, kind or "none", 24) for kind in norms)
    assert_tangents(block_ops.fused, block_ops.exact, inputs)


@pytest.mark.parametrize("function", block_ops.FUNCTIONS)
def test_activations(bf16, function):
    assert_tangents(
        lambda *inputs: activation.activate(function, *inputs),
        lambda x, factor, prefix: torch.cat([prefix, block_ops.FUNCTIONS[function](x) * factor], -1),
        list(bf16.randn(3, 2, 5, 24)),
    )
