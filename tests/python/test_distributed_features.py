"""Sparsity, block masks, caches and groups of heads under Ulysses. Ranks are threads, unless `wired`."""

import dataclasses
import functools
import json
import os
import runpy
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import braid_attn as braid
import gradients
import ranks
import reference
from braid_attn.distributed import _communicator, _head_groups, _heads, _ring
from mismatches import CPU, nudged, on_each_route
from sharding import Case, as_threads, even, rows_of, shard_of
from test_examples import EXAMPLES
from test_sparse import NEARLY_ALL, clustered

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


def chunks_of(backend, shards, key_heads):
    """Three calls. Each has a replicated stream, and two sharded ones, of which one is not kept."""

    def stream(rows, **options):
        tensors = backend.qkv(2, rows, rows, 2 * key_heads, 16, key_heads=key_heads, value_dim=8)
        norm = braid.RMSNorm(backend.weight(16), 1e-6)
        return braid.Stream(*tensors, k_norm=norm, rope=backend.rope(rows, 8), **options)

    for rows in (23, 2, 70):
        masks = [backend.rand(2, count) < 0.8 for count in (3, rows)]
        streams = [
            stream(rows, key_mask=masks[1]),
            stream(3, key_mask=masks[0], dense=True),
            stream(5, keep=False),
            stream(4),
        ]
        yield Case(streams, [even(rows, shards), None, [5] + [0] * (shards - 1), even(4, shards)], shards)


@pytest.mark.parametrize(("shards", "key_heads", "groups"), [(2, 5, "2"), (3, 2, "1")])
@pytest.mark.parametrize("kind", ["causal", "ranges", "blocks"])
def test_a_cache_holds_each_ranks_heads(each_kernel, monkeypatch, shards, key_heads, groups, kind):
    monkeypatch.setenv(GROUPS, groups)
    whole, caches = braid.KVCache(4), [braid.KVCache(4) for _ in range(shards)]
    owners = [_heads.whole_heads(key_heads, shards, shard) for shard in range(shards)]
    for case in chunks_of(each_kernel, shards, key_heads):
        rows, past = sum(each.q.shape[1] for each in case.streams), sum(piece.k.shape[1] for piece in whole)
        options = {
            "causal": {"causal": True},
            "ranges": {
                "mask": braid.RangeMask([(0, 9, past // 2, past + 6), (7, rows, 2, rows)], rows, past + rows)
            },
            "blocks": {"mask": random_lists(each_kernel, 2, 2 * key_heads, rows, past + rows, (64, 64))},
        }[kind]

        def work(shard, groups, case=case, options=options):
            return case.attend(
                case.streams, shard, {**groups, **options, "past": caches[shard], "store": caches[shard]}
            )

        want = braid.joint_attention(case.streams, past=whole, store=whole, **options)
        bound = 2 * reference.BOUND[each_kernel.dtype]
        reference.assert_close(case.joined(as_threads(1, shards, work)), torch.cat(want, 1), bound)
        turn = each_kernel.rope(1, 1, key_heads, 8)
        whole.shift(turn)
        for cache, heads in zip(caches, owners, strict=True):
            cache.shift(braid.Rope(heads_of(turn.cos, heads), heads_of(turn.sin, heads)))
            for got, piece in zip(cache, whole, strict=True):
                torch.testing.assert_close(got.k, heads_of(piece.k, heads))
                assert torch.equal(got.v, heads_of(piece.v, heads))
                assert (got.dense, got.key_mask is None) == (piece.dense, piece.key_mask is None)
                assert got.key_mask is None or torch.equal(got.key_mask, piece.key_mask)
                assert all(
                    x.is_contiguous() and x.untyped_storage().nbytes() == x.nbytes for x in (got.k, got.v)
                )


def test_a_sparse_call_reads_its_past_and_stores_exactly(each_kernel):
    q, k, v = clustered(each_kernel, 260, 8300, dim=16)
    past = [braid.KV(k[:, :40], v[:, :40], dense=True), braid.KV(k[:, 40:-260], v[:, 40:-260])]
    case = Case([braid.Stream(q, k[:, -260:], v[:, -260:])], [[100, 160]], 2, {"sparse": 0.05})

    def own_past(head):
        return [braid.KV(x.k[:, :, head, None], x.v[:, :, head, None], dense=x.dense) for x in past]

    out = case.joined(
        as_threads(
            1, 2, lambda shard, groups: case.attend(case.streams, shard, {**groups, "past": own_past(shard)})
        )
    )
    [want] = braid.joint_attention(
        [stream_with_heads(case.streams[0], range(1, 2))], past=own_past(1), sparse=0.05
    )
    reference.assert_close(out[:, :, 1:], want)

    stores = [], []
    as_threads(
        1,
        2,
        lambda shard, groups: case.attend(
            case.streams, shard, {**groups, "store": stores[shard], "transport": "8bit"}
        ),
    )
    assert torch.equal(torch.cat([piece.v for [piece] in stores], 2), case.streams[0].v)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_gradients_beside_a_past(each_kernel, is_checkpointed):
    stream, (_, k, v) = each_kernel.stream(40, heads=2, dim=16), each_kernel.qkv(2, 0, 30, 2, 16)
    shift, case = each_kernel.rope(1, 8), Case([stream], [[15, 25]], 2)

    def work(shard, groups):
        cache = [braid.KV(k[:, :, shard, None], v[:, :, shard, None], shift)]

        def attend(streams):
            return case.attend(streams, shard, {**groups, "past": cache, "store": cache})

        function = functools.partial(checkpoint, attend, use_reentrant=False) if is_checkpointed else attend
        found, _ = gradients.gradients_of(
            function, ([stream],), seeds=[case.seeds[0][0][:, rows_of([15, 25], shard)]]
        )
        assert len(cache) == 2
        assert not cache[1].k.requires_grad
        return found

    attend = functools.partial(braid.joint_attention, past=[braid.KV(k, v, shift)])
    wanted, _ = gradients.gradients_of(attend, ([stream],), seeds=[case.seeds[0][0]])
    for want, first, second in zip(wanted, *as_threads(1, 2, work), strict=True):
        reference.assert_close(first + second, want, 6 * reference.BOUND[each_kernel.dtype])


def test_a_mask_that_changes_before_the_backward_pass_raises():
    def work(_, groups):
        q, k, v = (x.requires_grad_() for x in CPU.qkv(1, 40, 40, 2, 8))
        mask = braid.BlockMask(torch.zeros(1, 1, 2, 1, dtype=torch.int32), block=64)
        out = braid.distributed.attention(q, k, v, mask=mask, **groups)
        mask.indices += 1
        return ranks.outcome(out.sum().backward)[1]

    assert all("modified by an inplace operation" in text for text in as_threads(1, 2, work))


def check_streaming(backend):
    """The example's sampler, with each chunk's rows divided unevenly and the prompt replicated."""
    example = runpy.run_path(str(EXAMPLES / "streaming_video.py"))
    model = example["Model"]().to(backend.device, backend.dtype)
    prompt, noises = backend.randn(1, 37, example["WIDTH"]), backend.randn(4, 1, 150, example["WIDTH"])
    lengths, alone = [90, 60], braid.joint_attention

    def divided(streams, **options):
        [stream], group = streams, dist.group.WORLD
        if stream.q.shape[1] == 37:
            return braid.distributed.joint_attention(streams, replicated=[0], ulysses_group=group, **options)
        own = shard_of(stream, lengths, dist.get_rank())
        [out] = braid.distributed.joint_attention([own], ulysses_group=group, **options)
        whole = torch.zeros_like(stream.v)
        whole[:, rows_of(lengths, dist.get_rank())] = out
        dist.all_reduce(whole)
        return (whole,)

    results = []
    for braid.joint_attention in (alone, divided):
        with torch.no_grad():
            sampler = example["Sampler"](model, prompt, 2)
            results.append(torch.cat([sampler.sample(noise)[1] for noise in noises], 1))
    assert {piece.k.shape[2] for _, cache in sampler.layers for piece in cache} == {1}
    return reference.error(*results)


def test_the_streaming_sampler_equals_one_device(wired):
    assert max(ranks.run(2, check_streaming, wired, device=wired.device)) <= 4 * reference.BOUND[wired.dtype]


def check_between_processes(backend):
    """With two groups of heads on two ranks, and one on the third."""
    os.environ[GROUPS] = "2"
    rank, groups = dist.get_rank(), {"ulysses_group": dist.group.WORLD}

    def of_all(value):
        results = [None] * 3
        dist.all_gather_object(results, value)
        return results

    streams = [backend.stream(rows, heads=5, dim=16) for rows in (5, 200)]
    for options in ({"causal": True}, {"mask": random_lists(backend, 2, 5, 205, 205, (64, 64))}):
        case = Case(streams, [None, [0, 130, 70]], 3, options)
        results = of_all(case.run(rank, groups))
        if rank == 0:
            case.check(results)
    case = video_and_text(backend, 3, heads=5, sparse=0.05)
    out = case.joined(of_all(case.attend(case.streams, rank, groups)))
    if rank == 0:
        check_sparse(case, out, [range(head, head + 1) for head in range(5)])
    return True


def test_groups_of_heads_between_processes(wired):
    assert ranks.run(3, check_between_processes, wired, device=wired.device) == [True] * 3


@pytest.mark.parametrize("transport", ["exact", "8bit"])
def test_only_the_first_way_in_and_the_last_way_out_are_exposed(bf16, monkeypatch, transport):
    case = Case([braid.Stream(*bf16.qkv(2, 50, 50, 6, 64))], [[20, 30]], 2, {"transport": transport})
    want = outputs_as_threads(case)
    monkeypatch.setenv(GROUPS, "3")
    attend_round, local = _ring._native.attend_round, threading.local()

    def logged_round(*arguments):
        local.events.append("attend" if arguments[4][3] > 0 else "attend on all SMs")
        attend_round(*arguments)

    def work(shard, groups):
        comm, local.events, posted = groups["ulysses_group"], [], []
        all_to_all = comm.all_to_all

        def logged(sent, buffer, collectives):
            """What is sent is read at once, and what arrives appears only after the wait."""
            posted.append(number := len(posted))
            local.events.append(f"post {number}")
            arrived = all_to_all(sent, torch.empty_like(buffer), collectives)()
            [(_, into)] = collectives

            def wait():
                local.events.append(f"wait {number}")
                buffer[into.start : into.stop] = arrived[into.start : into.stop]
                return buffer

            return wait

        comm.all_to_all = logged
        return case.attend(case.streams, shard, groups), ", ".join(local.events)

    monkeypatch.setattr(_ring._native, "attend_round", logged_round)
    outs, events = zip(*as_threads(1, 2, work), strict=True)
    reference.assert_close(case.joined(outs), want)
    assert set(events) == {
        "post 0, post 1, post 2, post 3, post 4, post 5, wait 0, wait 1, attend, post 6, "
        "wait 2, wait 3, attend, post 7, wait 4, wait 5, attend, post 8, wait 6, wait 7, wait 8"
    }


@pytest.mark.parametrize(
    ("heads", "rows", "sparse", "count"),
    [
        (3, 4608, None, 1),
        (5, 32_760, None, 4),
        (20, 75_600, None, 3),
        (5, 75_600, 0.1, 2),
        (2, 15_360, 0.1, 1),
    ],
)
def test_groups_are_made_only_of_enough_work(heads, rows, sparse, count):
    assert _head_groups.count_groups(_heads.keep_heads_whole(heads, 1), rows, rows, sparse) == count


def trace_of_groups(backend, path):
    """When the kernels of NCCL and of attention ran."""
    q, k, v = backend.qkv(1, 16_384, 16_384, 8, 128)
    attend = functools.partial(braid.distributed.attention, q, k, v, ulysses_group=dist.group.WORLD)
    attend()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        attend()
        torch.cuda.synchronize()
    path = path / f"rank{dist.get_rank()}.json"
    profile.export_chrome_trace(str(path))
    kernels = [event for event in json.loads(path.read_text())["traceEvents"] if event.get("cat") == "kernel"]
    return [
        [(each["ts"], each["ts"] + each["dur"]) for each in kernels if name in each["name"]]
        for name in ("nccl", "forward_kernel")
    ]


def test_transfers_overlap_attention_over_nccl(gpu, tmp_path):
    for transfers, attention in ranks.run(2, trace_of_groups, gpu, tmp_path, device="cuda"):
        assert len(transfers) >= 3 * len(attention) == 12
        assert any(start < end and begin < stop for start, stop in transfers for begin, end in attention)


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


def attend_while_rank_1_dies(transfers, backend=CPU):
    os.environ.update({GROUPS: "2", "TORCH_NCCL_BLOCKING_WAIT": "1"})
    groups, all_to_all, posted = (
        ranks.groups(1, 3, timedelta(seconds=4)),
        _communicator.dist.all_to_all_single,
        [],
    )

    def dying(*arguments, **options):
        posted.append(None)
        return os._exit(1) if len(posted) > transfers else all_to_all(*arguments, **options)

    if dist.get_rank() == 1:
        _communicator.dist.all_to_all_single = dying
    return ranks.outcome(braid.distributed.attention, *backend.qkv(1, 6, 6, 6, 8), **groups)


@pytest.mark.parametrize("transfers", [2, 5], ids=["on the way in", "on the way out"])
def test_the_others_raise_if_a_rank_dies_during_an_exchange(transfers):
    results = ranks.run(3, attend_while_rank_1_dies, transfers)
    assert results.pop(1) == ranks.DIED
    assert all(issubclass(kind, RuntimeError) for kind, _ in results)


def test_they_raise_over_nccl_too_if_its_waits_block(gpu):
    results = ranks.run(3, attend_while_rank_1_dies, 2, gpu, device="cuda")
    assert results.pop(1) == ranks.DIED
    assert all(issubclass(kind, RuntimeError) for kind, _ in results)


def one_block(*shape, **options):
    return braid.BlockMask(torch.zeros(*shape or (1, 1, 1, 1), dtype=torch.int32), **options)


def piece(rows=3, heads=1, dim=8, **options):
    return braid.KV(*torch.zeros(2, 1, rows, heads, dim), **options)


def outcomes(ring, ulysses, options, others=None, **of_stream):
    """Of all ranks. Only the last passes `options`, if there are `others`."""

    def work(shard, groups):
        is_odd = others is None or shard + 1 == ring * ulysses
        stream = braid.Stream(*torch.zeros(3, 1, 4, 2, 8), **(of_stream if is_odd else {}))
        given = options if is_odd else others
        return ranks.outcome(braid.distributed.joint_attention, [stream], **groups, **given)

    return as_threads(ring, ulysses, work)


@pytest.mark.parametrize(
    "options", [{"sparse": 0.5}, {"mask": one_block()}, {"past": [piece()]}, {"store": []}]
)
def test_a_ring_refuses_by_name(options):
    for kind, text in outcomes(2, 2, options):
        assert kind is NotImplementedError
        assert text.startswith(f"{next(iter(options))}: came with a ring of 2")


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"sparse": 0}, ValueError, "sparse: got 0"),
        ({"sparse": 0.5, "causal": True}, NotImplementedError, "causal: came with sparse"),
        ({"sparse": 0.5, "mask": one_block()}, NotImplementedError, "mask: came with sparse"),
        ({"mask": one_block(1, 1, 2, 1)}, ValueError, "for 8 queries in blocks of 128"),
        ({"mask": one_block(1, 3, 1, 1)}, ValueError, "mask.indices: has shape [1, 3, 1, 1]"),
        ({"mask": one_block(key_blocks=2)}, ValueError, "mask: is for 2 blocks"),
        (
            {"mask": one_block(1, 2, 1, 1, counts=torch.ones(1, 3, 1).int())},
            ValueError,
            "mask.counts: has shape",
        ),
        ({"past": [piece(heads=2)]}, ValueError, "k of past piece 0: has 2 heads"),
        ({"past": [piece(), piece(dim=4)]}, ValueError, "k of past piece 1"),
        ({"past": [piece(shift=CPU.rope(2, 4))]}, ValueError, "shift"),
        (
            {"past": [braid.KV(*torch.zeros(2, 1, 3, 1, 8, requires_grad=True))]},
            NotImplementedError,
            "past: piece 0",
        ),
        ({"past": 3}, TypeError, "past: got int"),
        ({"store": ()}, TypeError, "store: got tuple"),
    ],
)
def test_bad_arguments(options, kind, text):
    for raised, message in outcomes(1, 2, options):
        assert raised is kind
        assert text in message


def test_sparse_has_no_gradient():
    norm = braid.RMSNorm(torch.ones(8, requires_grad=True), 1e-6)
    assert all("sparse: has no gradient" in text for _, text in outcomes(1, 2, {"sparse": 0.5}, q_norm=norm))


@pytest.mark.parametrize(
    ("options", "others", "of_stream", "text"),
    [
        ({"sparse": 0.5}, {"sparse": 0.4}, {}, "sparse: the value"),
        ({"sparse": 0.5}, {"sparse": 0.5}, {"dense": True}, "dense: the value"),
        ({"mask": one_block()}, {}, {}, "mask: [block, key_blocks]"),
        ({"mask": one_block(block=64)}, {"mask": one_block()}, {}, "mask: [block, key_blocks]"),
        ({"past": [piece()]}, {}, {}, "past: the number"),
        ({"past": [piece(4)]}, {"past": [piece()]}, {}, "past piece 0: [rows, dense]"),
        ({"past": [piece(shift=CPU.rope(1, 4))]}, {"past": [piece()]}, {}, "shift of past piece 0"),
        ({"store": []}, {}, {}, "store: the list"),
        ({"store": []}, {"store": []}, {"keep": False}, "store: the list"),
    ],
)
def test_ranks_that_disagree_all_raise(options, others, of_stream, text):
    for raised, message in outcomes(1, 2, options, others, **of_stream):
        assert raised is ValueError
        assert message.startswith(text)


def check_values(route):
    route.install()
    backend, rank = route.backend, dist.get_rank()
    stream, (_, k, v) = braid.Stream(*backend.qkv(1, 40, 40, 2, 16)), backend.qkv(1, 0, 9, 1, 16)
    indices = torch.tensor([0, 9 * rank], device=backend.device).expand(1, 1, 2, 2)  # Only the first counts.
    shift, live = backend.rope(1, 8), torch.ones(1, 9, dtype=torch.bool, device=backend.device)
    same = {"indices": indices, "counts": torch.ones_like(indices[..., 0]), "cos": shift.cos, "live": live}

    def call(changed=None):
        given = {name: nudged(x) if name == changed and rank == 1 else x for name, x in same.items()}
        if changed == "indices":
            given["indices"] = torch.full_like(indices, rank)
        mask, store = braid.BlockMask(given["indices"], given["counts"], block=64), []
        past = [braid.KV(k, v, braid.Rope(given["cos"], shift.sin), given["live"])]
        outs = braid.distributed.joint_attention(
            [stream], ulysses_group=dist.group.WORLD, mask=mask, past=past, store=store
        )
        return [*outs, store[0].k, store[0].v]

    texts = {
        "indices": "mask.indices",
        "counts": "mask.counts",
        "cos": "shift.cos of past",
        "live": "key_mask of past",
    }
    route.require_loud(call, [(functools.partial(call, name), text) for name, text in texts.items()])
    return True


@on_each_route
def test_lists_and_a_pasts_tables_must_be_the_same_on_all_ranks(route):
    assert ranks.run(2, check_values, route, device=route.backend.device) == [True] * 2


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
