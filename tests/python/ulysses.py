"""What the tests of sparsity, caches and groups of heads under Ulysses share."""

import dataclasses
import functools

import torch

import braid_attn as braid
import reference
from sharding import Case, as_threads, even
from test_sparse import clustered

GROUPS = "BRAID_ULYSSES_GROUPS"


def heads_of(x, heads):
    return x[:, :, heads.start : heads.stop]


def stream_with_heads(stream, heads):
    return dataclasses.replace(stream, **{name: heads_of(getattr(stream, name), heads) for name in "qkv"})


def outputs_as_threads(case):
    with torch.no_grad():
        return case.joined(as_threads(1, case.shards, functools.partial(case.attend, case.streams)))


def random_lists(backend, samples, heads, queries, keys, block):
    keep = backend.rand(samples, heads, -(-queries // block[0]), -(-keys // block[1])) < 0.5
    return braid.BlockMask.from_dense(keep, block)


def video_and_text(backend, shards, heads=2, **options):
    """Enough keys to be sparse, and few queries. The text is replicated, and a second one sharded."""
    video = braid.Stream(
        *clustered(backend, 390, 8300, heads=heads, dim=16), key_mask=backend.rand(1, 8300) < 0.999
    )
    texts = [braid.Stream(*backend.qkv(1, rows, rows, heads, 16), dense=True) for rows in (5, 9)]
    video_lengths = list(zip(even(390, shards), [0, *even(8300, shards - 1)], strict=True))
    return Case([texts[0], video, texts[1]], [None, video_lengths, even(9, shards)], shards, options)


def check_sparse(case, out, groups_of_heads):
    """Each group of heads is one device's call on those heads, and that is not exact."""
    bound = reference.BOUND[out.dtype]
    options = case.options
    for heads in groups_of_heads:
        want = braid.joint_attention([stream_with_heads(each, heads) for each in case.streams], **options)
        limit = reference.BOUND_IN_8_BITS if "precision" in options else bound
        reference.assert_close(heads_of(out, heads), torch.cat(want, 1), limit)
    exact = torch.cat(braid.joint_attention(case.streams), 1)
    assert reference.error(out[:, 5:-9], exact[:, 5:-9]) > 2 * bound
    for text in (slice(5), slice(-9, None)):
        reference.assert_close(out[:, text], exact[:, text], 2 * bound)
