"""Checks gradients against those of the float64 reference."""

import contextlib
import dataclasses
import functools
from unittest import mock

import torch

import braid_attn as braid
import reference
from reference import BOUND


def map_inputs(value, change, *, ropes=False):
    """`value`, with `change` applied to each floating tensor in it, but for tables of RoPE unless `ropes`."""
    if isinstance(value, torch.Tensor):
        return change(value) if value.is_floating_point() else value
    if isinstance(value, (list, tuple)):
        return type(value)(map_inputs(item, change, ropes=ropes) for item in value)
    if dataclasses.is_dataclass(value) and (ropes or not isinstance(value, braid.Rope)):
        fields = {
            field.name: map_inputs(getattr(value, field.name), change, ropes=ropes)
            for field in dataclasses.fields(value)
        }
        return dataclasses.replace(value, **fields)
    return value


def flatten(results):
    return [results] if isinstance(results, torch.Tensor) else [x for part in results for x in flatten(part)]


def gradients_of(function, inputs, *, dtype=None, seeds=None, ropes=False):
    """The gradient of each tensor in `inputs`, and the seeds: those of the results, random by default."""
    leaves = []

    def leaf(x):
        leaves.append(x.detach().to(dtype or x.dtype).requires_grad_())
        return leaves[-1]

    results = flatten(function(*map_inputs(inputs, leaf, ropes=ropes)))
    if seeds is None:
        seeds = [torch.randn_like(result) for result in results]
    cast = [seed.to(result.dtype) for seed, result in zip(seeds, results, strict=True)]
    return torch.autograd.grad(results, leaves, cast, materialize_grads=True), seeds


def assert_gradients(function, exact, inputs, *, unfused=None, bound=None, ropes=False):
    """Within three times the base bound, or 1.25 times the error of the `unfused` steps."""
    got, seeds = gradients_of(function, inputs, ropes=ropes)
    want, _ = gradients_of(exact, inputs, dtype=torch.float64, seeds=seeds, ropes=ropes)
    others = gradients_of(unfused, inputs, seeds=seeds, ropes=ropes)[0] if unfused else want
    limits = [bound or 3 * max(BOUND.get(x.dtype, 0) for x in (mine, seeds[0])) for mine in got]
    assert_near(got, want, others, limits, lambda: cancelling_terms(exact, inputs, seeds))
    return got


def assert_near(got, want, unfused, limits, find_terms):
    """A gradient that should be 0 has no relative error, so its scale is that of the cancelling terms."""
    terms = functools.cache(find_terms)
    for index, (mine, true, other, limit) in enumerate(zip(got, want, unfused, limits, strict=True)):
        assert mine.shape == true.shape
        if true.abs().sum() > 1e-9 * true.numel():
            reference.assert_close(mine, true, max(limit, 1.25 * reference.error(other, true)))
        elif mine.any():
            ratio = (mine.double() - true).norm() / (limit * terms()[index])
            assert ratio <= 1, f"gradient {index} should be 0, and is at {ratio:.3g} times its bound"


def cancelling_terms(exact, inputs, seeds, draws=8):
    """The L2 norm that each gradient would have if nothing in the gradient of the logits cancelled.

    That is dS = P * (dO . v - dO . O). A GPU rounds O and dS to 16 bits, which errs in proportion to the
    products dO[c] * v[c], however small their sum. Here dS is their root sum of squares, with a random sign.
    """
    attention, generator = reference.attention, torch.Generator().manual_seed(0)

    def uncancelled(q, k, v, **options):
        logits = reference.logits_of(q, k, **options)
        signs = torch.randint(2, logits.shape, generator=generator).to(logits) * 2 - 1
        out, lse = attention(q, k, v, **options)
        values = v.detach().double().repeat_interleave(q.shape[2] // k.shape[2], 2)
        return _Uncancelled.apply(out, logits, signs * logits.detach().softmax(-1).nan_to_num(0), values), lse

    with mock.patch.object(reference, "attention", uncancelled):
        found = [gradients_of(exact, inputs, dtype=torch.float64, seeds=seeds)[0] for _ in range(draws)]
    return [torch.stack(each).norm() / draws**0.5 for each in zip(*found, strict=True)]


class _Uncancelled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, out, logits, signed_weights, v):
        ctx.save_for_backward(signed_weights, v)
        return out.clone()

    @staticmethod
    def backward(ctx, gradient):
        signed_weights, v = ctx.saved_tensors
        sizes = torch.einsum("bqhd,bkhd->bhqk", gradient.square(), v.square()).sqrt()
        return gradient, signed_weights * sizes, None, None


def assert_joint_gradients(streams, *, past=(), scale=None, return_lse=False, bound=None, **masks):
    bias = reference.bias_of(streams, past=past, **masks)
    lengths = [stream.q.shape[1] for stream in streams]

    def unfused(streams, past):
        dtype = streams[0].q.dtype
        out, lse = reference.attention(*reference.join(streams, dtype, past), scale=scale, bias=bias)
        return out.to(dtype).split(lengths, 1), lse.split(lengths, 2) if return_lse else ()

    def fused(streams, past):
        return braid.joint_attention(streams, past=past, scale=scale, return_lse=return_lse, **masks)

    return assert_gradients(fused, unfused, (streams, list(past)), unfused=unfused, bound=bound)


def assert_attention_gradients(q, k, v, *, key_mask=None, query_mask=None, **options):
    return assert_joint_gradients(
        [braid.Stream(q, k, v, key_mask=key_mask, query_mask=query_mask)], **options
    )


@contextlib.contextmanager
def deterministic(mode=True):
    torch.use_deterministic_algorithms(mode)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
