"""Logits and values at the edges of their range."""

import pytest
import torch

import braid_attn as braid
from reference import BOUND, assert_attends, assert_attends_like_flash


def with_logits(backend, logits):
    """A q and k whose products are `logits`, one for each key, for all 20 queries."""
    q = torch.zeros(1, 20, 1, 64, device=backend.device)
    k = torch.zeros(1, len(logits), 1, 64, device=backend.device)
    q[..., 0], k[0, :, 0, 0] = 1, logits
    return q.to(backend.dtype), k.to(backend.dtype), backend.randn(*k.shape)


def test_large_negative_logits(backend):
    q, k = (backend.randn(1, 704, 1, 64, mean=mean) for mean in (32, -32))
    assert_attends_like_flash(q, k, backend.randn(1, 704, 1, 64))


@pytest.mark.parametrize("logit_std", [16, 64, 1000])
def test_peaked_rows(backend, logit_std):
    assert_attends_like_flash(*backend.qkv(1, 256, 8192, 2, 128, logit_std=logit_std))


@pytest.mark.parametrize("key", [5, 4100, 8191])
@pytest.mark.parametrize("height", [30, 200, 60_000])
def test_one_huge_logit(backend, key, height):
    logits = torch.randn(8192)
    logits[key] = height
    assert_attends(*with_logits(backend, logits), scale=1)


@pytest.mark.parametrize("height", [2.125, 6.25, 9.125, 9.75])
def test_one_dominant_key_for_all_rows_costs_one_rounding(backend, height):
    """The worst case of a held reference: all rows round the one weight that matters the same way."""
    logits = torch.full((256,), -30.0)
    logits[0], logits[200] = 0, height
    assert_attends(*with_logits(backend, logits), scale=1, bound=1.5 * BOUND[backend.dtype])


@pytest.mark.parametrize("start", [-3000, -20, 0, 3000])
@pytest.mark.parametrize("rise", [-1.0, 0.01, 0.045, 0.052, 0.069, 0.075, 0.09, 1.0])
def test_ramps_of_logits(backend, start, rise):
    """Steps of 128 keys that rise by just under the kernel's headroom, just over it, and far more."""
    assert_attends(*with_logits(backend, start + rise * torch.arange(1500.0)), scale=1)


@pytest.mark.parametrize("logit", [-3e38, -1e9, -1e5, 1e3, 1e5, 1e9, 3e38])
def test_equal_logits_of_any_size_average_the_values(bf16, logit):
    assert_attends(*with_logits(bf16, torch.full((700,), logit)), scale=0.9)


def test_logits_from_end_to_end_of_fp32(bf16):
    assert_attends(*with_logits(bf16, torch.linspace(-1, 1, 700) * 3e38), scale=1)


@pytest.mark.parametrize("rise", [0, 0.02])
def test_the_largest_values(backend, rise):
    q, k, v = with_logits(backend, torch.randn(3000) + rise * torch.arange(3000.0))
    v.fill_(torch.finfo(backend.dtype).max)
    v[..., ::2].neg_()
    assert_attends(q, k, v, scale=1)


def test_tiny_values(bf16):
    q, k, v = bf16.qkv(1, 64, 3000, 1, 64)
    assert_attends(q, k, v * 1e-30)


def test_a_long_faint_tail_still_counts(backend):
    """Each weight is some millionths of the first, but together they are a fifth of the row."""
    logits = torch.full((40_000,), -12.0)
    logits[0] = 0
    q, k, v = with_logits(backend, logits)
    v[:, 0], v[:, 1:] = 0, 1
    assert_attends(q, k, v, scale=1)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("tensor", [0, 1, 2])
def test_non_finite_input_shows_and_stays_in_its_head(backend, tensor, poison):
    tensors = backend.qkv(2, 200, 300, 70, 64)
    clean = braid.attention(*tensors)
    tensors[tensor][0, 150, 0, 3] = poison
    out = braid.attention(*tensors)
    assert not out[0, :, 0].isfinite().all()
    assert torch.equal(out[:, :, 1:], clean[:, :, 1:])
    assert torch.equal(out[1], clean[1])


@pytest.mark.parametrize("period", [128, 256, 384, 1000])
@pytest.mark.parametrize("leap", [9, 12, 100, 400])
def test_some_rows_leap_while_their_neighbours_stay_calm(backend, period, leap):
    q, k, v = backend.qkv(1, 150, 2100, 2, 64)
    q[..., 0] = 0
    q[:, ::7, :, 0] = 8 * leap
    k[..., 0] = (torch.arange(2100, device=k.device) // period)[:, None]
    assert_attends_like_flash(q, k, v)
