"""Checks tangents against those of the float64 reference."""

import pytest
import torch
from torch.autograd import forward_ad

import braid_attn as braid
import reference
from gradients import flatten, map_inputs
from reference import BOUND


def by_func(function, inputs, tangents):
    return torch.func.jvp(function, inputs, tangents)


def by_duals(function, inputs, tangents):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(*map(forward_ad.make_dual, inputs, tangents))))


each_way = pytest.mark.parametrize("jvp", [by_func, by_duals])


def tangents_of(function, inputs, *, dtype=None, seeds=None):
    """The results, their tangents, and the seeds: the tangent of each tensor in `inputs`, or None.

    Seeds are random by default.
    """
    given, used = iter(seeds or ()), []

    def dual(x):
        used.append(next(given) if seeds else torch.randn_like(x))
        x = x.to(dtype or x.dtype)
        return x if used[-1] is None else forward_ad.make_dual(x, used[-1].to(x.dtype))

    with forward_ad.dual_level():
        results = flatten(function(*map_inputs(inputs, dual, ropes=True)))
        primals, tangents = zip(*map(forward_ad.unpack_dual, results), strict=True)
    return primals, tangents, used


def assert_tangents(function, exact, inputs, *, unfused=None, seeds=None):
    """Within three times the base bound, or 1.25 times the error of the `unfused` steps, like gradients."""
    primals, tangents, seeds = tangents_of(function, inputs, seeds=seeds)
    want = flatten(tangents_of(exact, inputs, dtype=torch.float64, seeds=seeds)[:2])
    others = flatten(tangents_of(unfused, inputs, seeds=seeds)[:2]) if unfused else want
    assert [x.dtype for x in tangents] == [x.dtype for x in primals]
    for index, (mine, true, other) in enumerate(zip(primals + tangents, want, others, strict=True)):
        empty = true.isneginf()  # The LSE of a row with no key.
        assert torch.equal(mine.isneginf(), empty)
        mine, true, other = (x.masked_fill(empty, 0) for x in (mine, true, other))
        bound = BOUND[primals[0].dtype] * (1 if index < len(primals) else 3)
        reference.assert_close(mine, true, max(bound, 1.25 * reference.error(other, true)))
    return tangents


def joint_pair(streams, *, scale=None, softcap=None, **masks):
    """`joint_attention` and its unfused steps, as functions of the streams, the past and the mask."""
    lengths = [stream.q.shape[1] for stream in streams]

    def fused(streams, past, mask):
        given = {"mask": mask, **masks}
        return braid.joint_attention(
            streams, past=past, scale=scale, softcap=softcap, return_lse=True, **given
        )

    def unfused(streams, past, mask):
        dtype, given = streams[0].q.dtype, {"mask": mask, **masks}
        window = given.pop("window", None)
        bias = reference.bias_of(streams, past=past, **given)
        if window is not None:
            bias = bias + reference.bias_of_window(*bias.shape[2:], window_size=window).to(bias)
        joined = reference.join(streams, dtype, past)
        out, lse = reference.attention(*joined, scale=scale, bias=bias, softcap=softcap)
        return out.to(dtype).split(lengths, 1), lse.split(lengths, 2)

    return fused, unfused


def assert_joint_tangents(streams, *, past=(), mask=None, seeds=None, **options):
    """Returns the tangents of the outputs, and then of the LSEs."""
    if not isinstance(mask, torch.Tensor):
        options, mask = {**options, "mask": mask}, None
    fused, unfused = joint_pair(streams, **options)
    return assert_tangents(fused, unfused, (streams, list(past), mask), unfused=unfused, seeds=seeds)


def assert_attention_tangents(q, k, v, *, key_mask=None, query_mask=None, **options):
    stream = braid.Stream(q, k, v, key_mask=key_mask, query_mask=query_mask)
    return assert_joint_tangents([stream], **options)
