"""Caches under Ulysses. Ranks are threads, unless `wired`."""

import functools
import runpy

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import braid_attn as braid
import gradients
import ranks
import reference
from braid_attn.distributed import _heads
from sharding import Case, as_threads, even, rows_of, shard_of
from test_examples import EXAMPLES
from test_sparse import clustered
from ulysses import GROUPS, heads_of, random_lists, stream_with_heads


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
