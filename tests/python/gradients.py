"""Checks gradients against those of the float64 reference."""

import contextlib
import dataclasses

import torch

import braid_attn as braid
import reference
from reference import BOUND


def map_inputs(value, change):
    """`value`, with `change` applied to each tensor in it that has a gradient."""
    if isinstance(value, torch.Tensor):
        return change(value) if value.is_floating_point() else value
    if isinstance(value, (list, tuple)):
        return type(value)(map_inputs(item, change) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, braid.Rope):
        fields = {
            field.name: map_inputs(getattr(value, field.name), change) for field in dataclasses.fields(value)
        }
        return dataclasses.replace(value, **fields)
    return value


def flatten(results):
    return [results] if isinstance(results, torch.Tensor) else [x for part in results for x in flatten(part)]


def gradients_of(function, inputs, *, dtype=None, seeds=None):
    """The gradient of each tensor in `inputs`, and the seeds: those of the results, random by default."""
    leaves = []

    def leaf(x):
        leaves.append(x.detach().to(dtype or x.dtype).requires_grad_())
        return leaves[-1]

    results = flatten(function(*map_inputs(inputs, leaf)))
    if seeds is None:
        seeds = [torch.randn_like(result) for result in results]
    cast = [seed.to(result.dtype) for seed, result in zip(seeds, results, strict=True)]
    return torch.autograd.grad(results, leaves, cast, materialize_grads=True), seeds


def assert_gradients(function, exact, inputs, *, unfused=None, bound=None):
    """Within three times the plain bound, or 1.25 times the error of the `unfused` steps."""
    got, seeds = gradients_of(function, inputs)
    want, _ = gradients_of(exact, inputs, dtype=torch.float64, seeds=seeds)
    others = gradients_of(unfused, inputs, seeds=seeds)[0] if unfused else want
    for mine, true, other in zip(got, want, others, strict=True):
        assert_near(
            [mine], [true], [other], bound or 3 * max(BOUND.get(x.dtype, 0) for x in (mine, seeds[0]))
        )
    return got


def assert_near(got, want, unfused, limit):
    for mine, true, other in zip(got, want, unfused, strict=True):
        if true.abs().sum() > 1e-9 * true.numel():
            reference.assert_close(mine, true, max(limit, 1.25 * reference.error(other, true)))
        else:  # Its terms cancel, and only their rounding is left.
            assert mine.shape == true.shape
            assert (mine.abs() <= 10 * limit).all()


def assert_joint_gradients(streams, *, past=(), scale=None, return_lse=False, bound=None, **masks):
    bias = reference.bias_of(streams, past=past, **masks)
    lengths = [stream.q.shape[1] for stream in streams]

    def plain(streams, past):
        dtype = streams[0].q.dtype
        out, lse = reference.attention(*reference.join(streams, dtype, past), scale=scale, bias=bias)
        return out.to(dtype).split(lengths, 1), lse.split(lengths, 2) if return_lse else ()

    def fused(streams, past):
        return braid.joint_attention(streams, past=past, scale=scale, return_lse=return_lse, **masks)

    return assert_gradients(fused, plain, (streams, list(past)), unfused=plain, bound=bound)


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
