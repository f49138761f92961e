"""The drop-in for SageAttention."""

import subprocess
import sys

import pytest
import torch

import reference
from braid_attn.compat import sageattention as sage

DENSE = [name for name in sage.__all__ if name != "sageattn_varlen"]


def assert_close(got, want):
    in_8_bits = got.is_cuda and got.dtype != torch.float32
    reference.assert_close(got, want, reference.BOUND_IN_8_BITS if in_8_bits else None)


@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize("name", DENSE)
def test_layouts_and_lse(bf16, name, layout):
    tensors = bf16.qkv(2, 50, 70, 4, 72, key_heads=2)
    given = [x.transpose(1, 2).contiguous() if layout == "HND" else x for x in tensors]
    out, lse = getattr(sage, name)(*given, layout, sm_scale=0.1, return_lse=True, pv_accum_dtype="fp32")
    want_out, want_lse = reference.attention(*tensors, scale=0.1)
    assert out.is_contiguous()
    assert_close(out.transpose(1, 2) if layout == "HND" else out, want_out)
    torch.testing.assert_close(lse.double(), want_lse, rtol=0, atol=0.05)


@pytest.mark.parametrize(("queries", "keys"), [(40, 40), (20, 40), (40, 20)])
@pytest.mark.parametrize("kind", ["causal", "bools", "biases", "both"])
def test_it_takes_the_place_of_sdpa(bf16, queries, keys, kind):
    q, k, v = (x.transpose(1, 2) for x in bf16.qkv(2, queries, keys, 2, 64))
    bools = (bf16.rand(queries, keys) < 0.7) | (torch.arange(keys, device=bf16.device) == 0)
    mask = {"causal": None, "biases": bf16.randn(2, 1, 1, keys)}.get(kind, bools)
    is_causal = kind in ("causal", "both")
    out = sage.sageattn(q, k, v, attn_mask=mask, dropout_p=0.0, is_causal=is_causal, scale=0.2)

    if is_causal:
        mask = (torch.ones_like(bools) if mask is None else mask).tril()
    wide = [x.double() if x.is_floating_point() else x for x in (q, k, v, mask)]
    assert_close(out, torch.nn.functional.scaled_dot_product_attention(*wide, scale=0.2))


@pytest.mark.parametrize("edges", [[0, 60], [0, 25, 25, 60]])
@pytest.mark.parametrize("is_causal", [False, True])
def test_packed_sequences(bf16, edges, is_causal):
    q, k, v = bf16.qkv(1, 60, 60, 2, 64)
    boundaries = torch.tensor(edges, device=bf16.device)
    out = sage.sageattn_varlen(q[0], k[0], v[0], boundaries, boundaries, 60, 60, is_causal)
    bias = reference.bias_of_segments(60, 60, edges, edges, is_causal).to(bf16.device)
    assert_close(out, reference.attention(q, k, v, bias=bias)[0][0])


def test_gradients_are_exact(bf16):
    q, k, v = bf16.qkv(1, 30, 30, 2, 64)
    wide = q.double().requires_grad_()
    sage.sageattn(q.requires_grad_(), k, v, "NHD").sum().backward()
    reference.attention(wide, k, v)[0].sum().backward()
    assert reference.error(q.grad, wide.grad) < 2e-2


def test_errors():
    x = torch.zeros(1, 2, 8, 16)
    with pytest.raises(ValueError, match=r"^tensor_layout: "):
        sage.sageattn(x, x, x, "BHSD")
    with pytest.raises(NotImplementedError, match=r"^dropout_p: "):
        sage.sageattn(x, x, x, dropout_p=0.1)
    with pytest.raises(ValueError, match="the number of keys"):
        sage.sageattn_varlen(x[0], x[0], x[0], torch.tensor([0, 1]), torch.tensor([0, 2]), 1, 2, True)


DIFFUSERS = """
import torch
import braid_attn as braid

braid.compat.install()
from diffusers.models.attention_dispatch import AttentionBackendName, _check_attention_backend_requirements
from diffusers.models.attention_dispatch import dispatch_attention_fn

q, k, v = torch.randn(3, 2, 40, 2, 64).bfloat16()
backends = [x for x in AttentionBackendName if "sage" in x.value and "hub" not in x.value]
assert len(backends) == 6
for backend in backends:
    _check_attention_backend_requirements(backend)
    torch.testing.assert_close(dispatch_attention_fn(q, k, v, backend=backend), braid.attention(q, k, v))
"""


@pytest.mark.slow
def test_the_sage_backends_of_diffusers():
    pytest.importorskip("diffusers")
    subprocess.run([sys.executable, "-c", DIFFUSERS], check=True)
