"""Sparsity and block masks under Ulysses. Ranks are threads, unless `wired`."""

import dataclasses
import functools
import os

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import braid_attn as braid
import ranks
import reference
from braid_attn.distributed import _heads
from mismatches import CPU
from sharding import Case, as_threads, even, shard_of
from test_sparse import NEARLY_ALL
from ulysses import (
    GROUPS,
    check_sparse,
    outputs_as_threads,
    random_lists,
    stream_with_heads,
    video_and_text,
)


@pytest.mark.parametrize(("groups", "cuts"), [("1", [0, 1, 2, 4]), ("2", [0, 1, 2, 3, 4])])
def test_sparse_is_one_devices_on_each_group_of_heads(each_kernel, monkeypatch, groups, cuts):
    monkeypatch.setenv(GROUPS, groups)
    case = video_and_text(each_kernel, 3, heads=4, sparse=0.05)
    check_sparse(case, outputs_as_threads(case), list(map(range, cuts, cuts[1:])))


def test_sparse_in_8_bits(eight_bit):
    case = video_and_text(eight_bit, 2, sparse=0.05, precision="8bit")
    check_sparse(case, outputs_as_threads(case), [range(1), range(1, 2)])


def test_sparse_on_shared_heads_with_norms_and_8_bit_transport(bf16, monkeypatch):
    monkeypatch.setattr(_heads, "WAVE_ROWS", 1)  # No other test has this layout, which is cached.
    case = video_and_text(bf16, 2, heads=3, sparse=NEARLY_ALL, transport="8bit")
    norm, ropes = braid.RMSNorm(bf16.weight(16), 1e-6), (bf16.rope(390, 8), bf16.rope(8300, 8))
    case.streams[1] = dataclasses.replace(case.streams[1], q_norm=norm, k_norm=norm, rope=ropes)
    reference.assert_close(outputs_as_threads(case), torch.cat(braid.joint_attention(case.streams), 1), 0.03)


def test_joint_rows_are_dense(each_kernel):
    text, video, _ = video_and_text(each_kernel, 2).streams
    lengths = [(200, 4000), (190, 4300)]

    def work(shard, groups):
        own = shard_of(video, lengths, shard)
        joint = text.q, text.k, text.v
        return braid.distributed.attention(
            own.q, own.k, own.v, joint=joint, key_mask=own.key_mask, sparse=0.05, **groups
        )

    first, second = as_threads(1, 2, work)
    want = braid.joint_attention([stream_with_heads(each, range(1)) for each in (text, video)], sparse=0.05)
    out = torch.cat([first, second[:, 5:]], 1)
    reference.assert_close(out[:, :, :1], torch.cat(want, 1))


@st.composite
def block_mask_cases(draw, backend):
    torch.manual_seed(draw(st.integers(0, 1000)))
    shards, samples, key_heads, group = (
        draw(st.integers(*ends)) for ends in ((2, 3), (1, 2), (1, 4), (1, 2))
    )
    streams, lengths = [], []
    for _ in range(draw(st.integers(1, 3))):
        is_replicated = draw(st.booleans())
        counts = [draw(st.sampled_from([0, 7, 40, 70])) for _ in range(1 if is_replicated else shards)]
        rows = sum(counts)
        masks = {
            name: backend.rand(samples, rows) < 0.8
            for name in ("key_mask", "query_mask")
            if draw(st.booleans())
        }
        tensors = backend.qkv(samples, rows, rows, key_heads * group, 16, key_heads=key_heads)
        streams.append(braid.Stream(*tensors, rope=backend.rope(rows, 8), **masks))
        lengths.append(None if is_replicated else counts)
    rows = sum(stream.q.shape[1] for stream in streams)
    shape = draw(st.sampled_from([1, samples])), draw(st.sampled_from([1, key_heads * group]))
    mask = random_lists(backend, *shape, rows, rows, draw(st.sampled_from([(64, 64), (128, 64), (128, 128)])))
    return Case(streams, lengths, shards, {"mask": mask, "causal": draw(st.booleans())})


@settings(max_examples=12)
@given(data=st.data())
def test_a_block_mask_and_its_gradients(each_kernel, monkeypatch, data):
    monkeypatch.setenv(GROUPS, data.draw(st.sampled_from("12")))
    data.draw(block_mask_cases(each_kernel)).check_as_threads(1)


def test_a_block_mask_in_8_bits(eight_bit):
    streams = [eight_bit.stream(rows, heads=4) for rows in (30, 900)]
    mask = random_lists(eight_bit, 2, 4, 930, 930, (128, 128))
    case = Case(streams, [None, even(900, 3)], 3, {"mask": mask, "precision": "8bit"})
    want = torch.cat(braid.joint_attention(streams, mask=mask), 1)
    assert 1e-2 < reference.error(outputs_as_threads(case), want) < reference.BOUND_IN_8_BITS


def test_a_bad_index_in_one_ranks_head_raises_on_all():
    indices = torch.zeros(1, 2, 1, 1, dtype=torch.int32)
    indices[0, 1] = 1
    attend = functools.partial(
        braid.distributed.attention, *CPU.qkv(1, 9, 9, 2, 8), mask=braid.BlockMask(indices)
    )
    for kind, text in as_threads(1, 2, lambda _, groups: ranks.outcome(attend, **groups)):
        assert kind is ValueError
        assert text.startswith("mask.indices")


def test_a_mask_that_changes_before_the_backward_pass_raises():
    def work(_, groups):
        q, k, v = (x.requires_grad_() for x in CPU.qkv(1, 40, 40, 2, 8))
        mask = braid.BlockMask(torch.zeros(1, 1, 2, 1, dtype=torch.int32), block=64)
        out = braid.distributed.attention(q, k, v, mask=mask, **groups)
        mask.indices += 1
        return ranks.outcome(out.sum().backward)[1]

    assert all("modified by an inplace operation" in text for text in as_threads(1, 2, work))


def check_graph(backend):
    os.environ[GROUPS] = "2"
    case, rank = video_and_text(backend, 2, heads=4, sparse=0.05), dist.get_rank()
    mask = random_lists(backend, 1, 4, 404, 8314, (128, 128))
    groups = {"ulysses_group": dist.group.WORLD}

    def step():
        cache = []
        sparse = case.attend(case.streams, rank, {**groups, "store": cache})
        later = case.attend(case.streams, rank, {**groups, "past": cache})
        return [
            *sparse,
            *later,
            *dataclasses.replace(case, options={"mask": mask}).attend(case.streams, rank, groups),
        ]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = step()
    case.streams[1].v.neg_()
    mask.indices.copy_(mask.indices.flip(1))
    graph.replay()
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    eager = step()
    torch.cuda.set_sync_debug_mode("default")
    return all(map(torch.equal, outs, eager))


def test_a_cuda_graph_and_no_sync(gpu):
    assert ranks.run(2, check_graph, gpu, device="cuda") == [True] * 2


def check_compiled(backend):
    case, rank = video_and_text(backend, 2, sparse=0.05), dist.get_rank()
    streams = [shard_of(*pair, rank) for pair in zip(case.streams, case.lengths, strict=True)]
    keep = backend.rand(1, 2, 4, 65) < 0.1
    attend = functools.partial(
        braid.distributed.joint_attention, streams, replicated=[0], ulysses_group=dist.group.WORLD
    )

    def layer():
        return attend(sparse=0.05)[1], attend(mask=braid.BlockMask.from_dense(keep))[1]

    def cached(cache):
        return [attend(past=cache, store=cache, sparse=0.05)[1] + 1 for _ in range(2)]

    got = (
        *torch.compile(layer, fullgraph=True, backend="aot_eager")(),
        *torch.compile(cached, backend="aot_eager")([]),
    )
    return all(map(torch.equal, got, (*layer(), *cached([]))))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_compiles_as_one_graph_and_breaks_it_for_a_cache(wired):
    assert ranks.run(2, check_compiled, wired, device=wired.device) == [True] * 2
