"""Context parallelism between real processes: on Gloo in fp32, and on NCCL in bf16."""

import dataclasses
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import braid_attn as braid
import ranks
import reference
from braid_attn.distributed import _heads, _layout
from conftest import Backend
from sharding import Case, even, rows_of, shard_of

MESHES = {2: [(2, 1), (1, 2)], 3: [(3, 1), (1, 3)], 4: [(4, 1), (1, 4), (2, 2)]}
CPU = Backend("cpu", torch.float32)


def random_stream(backend, rows, heads=2, key_heads=None, **options):
    return braid.Stream(*backend.qkv(2, rows, rows, heads, 64, key_heads=key_heads), **options)


def cases_for(backend, count):
    def live(*rows):
        return torch.tensor(rows, device=backend.device).expand(2, -1)

    def divided(*streams, **options):
        return Case(list(streams), [even(s.q.shape[1], count) for s in streams], count, options)

    yield divided(random_stream(backend, 37, heads=6))
    yield divided(random_stream(backend, 3))
    yield divided(random_stream(backend, 21, heads=30))
    yield divided(random_stream(backend, 21, heads=6, key_heads=2))
    yield divided(random_stream(backend, 8, key_mask=live(0, 1, 0, 0, 0, 0, 1, 0)), random_stream(backend, 4))
    yield divided(
        random_stream(backend, 4 * count, key_mask=live(*[1] * 4, *[0] * 4, *[1] * (4 * count - 8)))
    )
    text, image = backend.stream(5), backend.stream(300)
    for causal in (False, True):
        yield Case([text, image], [None, even(300, count)], count, {"causal": causal})
        yield Case([image, text], [even(300, count), None], count, {"causal": causal}, tells_lengths=True)
    lopsided = [0, *even(100, count - 2), 200] if count > 2 else [0, 300]
    yield Case(
        [text, image], [None, lopsided], count, {"mask": braid.RangeMask.block_causal([5, 90, 130, 80], 2, 1)}
    )
    yield divided(text, image, mask=braid.RangeMask.sliding_window(300, 20, 7, front=5))


def check_parity(backend, count, meshes):
    checked = 0
    for mesh in meshes:
        groups = ranks.groups(*mesh)
        for wave_rows in (_heads.WAVE_ROWS, 1) if mesh[1] > 1 else (_heads.WAVE_ROWS,):
            _layout.layout_of.cache_clear()
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(_heads, "WAVE_ROWS", wave_rows)
                for case in cases_for(backend, count):
                    results = [None] * count
                    dist.all_gather_object(results, case.run(dist.get_rank(), groups))
                    if checked % count == dist.get_rank():
                        case.check(results)
                    checked += 1
    return checked


@pytest.mark.parametrize("count", MESHES)
def test_outputs_and_gradients_equal_one_device(wired, count):
    assert min(ranks.run(count, check_parity, wired, count, MESHES[count], device=wired.device)) >= 36


def check_twelve_heads(backend):
    case = Case([random_stream(backend, 45, heads=12)], [even(45, 8)], 8)
    return case if dist.get_rank() == 0 else None, case.run(
        dist.get_rank(), {"ulysses_group": dist.group.WORLD}
    )


def test_twelve_heads_on_eight_ranks():
    cases, results = zip(*ranks.run(8, check_twelve_heads, CPU), strict=True)
    cases[0].check(results)


def check_joint_rows(backend):
    rank, groups, own = dist.get_rank(), ranks.groups(2, 2), rows_of(even(37, 4), dist.get_rank())
    text = random_stream(backend, 5, key_mask=torch.tensor([[1, 0, 1, 1, 0], [1] * 5], device=backend.device))
    image = random_stream(backend, 37, key_mask=torch.arange(37, device=backend.device).expand(2, -1) < 33)
    for side, causal in [("front", False), ("front", True), ("rear", False), ("rear", True)]:
        with torch.inference_mode():
            out = braid.distributed.attention(
                *(x[:, own] for x in (image.q, image.k, image.v)),
                **groups,
                joint=(text.q, text.k, text.v),
                joint_side=side,
                key_mask=image.key_mask[:, own] if rank == 3 else None,  # The others have no padding.
                joint_key_mask=text.key_mask,
                causal=causal,
            )
        streams = [text, image] if side == "front" else [image, text]
        want, _ = reference.attention(
            *reference.join(streams), bias=reference.bias_of(streams, causal=causal)
        )
        parts = [want[:, :5], want[:, 5:][:, own]] if side == "front" else [want[:, own], want[:, 37:]]
        reference.assert_close(out, torch.cat(parts, 1))
    return True


def test_joint_rows_in_front_and_at_the_rear(wired):
    assert ranks.run(4, check_joint_rows, wired, device=wired.device) == [True] * 4


def faults(backend):
    """What one rank passes instead, and what every rank must then raise."""
    stream = random_stream(backend, 6)
    other_dtype = torch.float16
    narrow = {name: getattr(stream, name).to(other_dtype) for name in "qkv"}
    replaced = [
        (narrow, TypeError, "q: the dtype is"),
        ({"k": stream.k.to(other_dtype)}, TypeError, "k of stream 0"),
        (
            {"q": stream.q[:, :, :1], "k": stream.k[:, :, :1], "v": stream.v[:, :, :1]},
            ValueError,
            "[B, H, D] is",
        ),
        ({"k": stream.k[:, :, :1], "v": stream.v[:, :, :1]}, ValueError, "k: the number of heads"),
        ({"v": stream.v[..., :40]}, ValueError, "v: the head dim is"),
        ({"q": stream.q.clone().requires_grad_()}, ValueError, "the need for a gradient"),
        ({"rope": backend.rope(5, 32)}, ValueError, "rope: table has 5 positions"),
        ({"key_mask": torch.ones(2, 6, device=backend.device)}, TypeError, "key_mask"),
    ]
    yield from (({"streams": [dataclasses.replace(stream, **change)]}, *rest) for change, *rest in replaced)
    yield {"streams": [stream, stream]}, ValueError, "streams: the number"
    yield {"streams": []}, ValueError, "streams: is empty"
    yield {"replicated": [0]}, ValueError, "replicated: the list"
    yield {"replicated": [1]}, ValueError, "replicated: has 1"
    yield {"causal": True}, ValueError, "causal: the value"
    yield {"scale": 0.5}, ValueError, "scale: the value"
    yield {"scale": float("nan")}, ValueError, "scale: is nan"
    yield {"mask": braid.RangeMask([], 24, 24)}, ValueError, "mask: the checksum"
    yield {"mask": torch.ones(1, 1, 24, 24, device=backend.device)}, NotImplementedError, "mask: got a dense"
    yield {"transport": "x" * 9000}, ValueError, "transport: got 'xxx"


def check_mismatches(backend):
    groups, stream = ranks.groups(2, 2), random_stream(backend, 6)
    want = braid.distributed.joint_attention([stream], **groups)[0]
    for number, (change, kind, text) in enumerate(faults(backend)):
        given = {"streams": [stream], **groups, **(change if dist.get_rank() == number % 4 else {})}
        raised, message = ranks.outcome(braid.distributed.joint_attention, **given)
        assert raised is kind, message
        assert text in message

    for options, kind, text in [
        ({"mask": braid.RangeMask([], 6, 6)}, ValueError, "all ranks together have 24 queries"),
        ({"ulysses_group": groups["ring_group"]}, ValueError, "is also the ulysses_group"),
        ({"ulysses_group": dist.group.WORLD}, ValueError, "do not form a grid"),
        ({"ulysses_group": None, "transport": "8bit"}, ValueError, "there is only a ring"),
    ]:
        with pytest.raises(kind, match=text):
            braid.distributed.joint_attention([stream], **{**groups, **options})
    return torch.equal(braid.distributed.joint_attention([stream], **groups)[0], want)


def test_a_mismatch_raises_on_every_rank_and_leaves_them_usable(wired):
    assert ranks.run(4, check_mismatches, wired, device=wired.device) == [True] * 4


def attend_without_rank_1(backend, mesh, failure, shard_lengths):
    groups = ranks.groups(*mesh, timeout=timedelta(seconds=20 if backend.device == "cuda" else 4))
    tensors = backend.qkv(1, 6, 6, 4, 64)
    braid.distributed.attention(*tensors, **groups).cpu()
    dist.barrier()
    if dist.get_rank() == 1:
        return os._exit(1) if failure == "dies" else None
    return ranks.outcome(braid.distributed.attention, *tensors, **groups, shard_lengths=shard_lengths)


@pytest.mark.parametrize(
    ("mesh", "failure", "shard_lengths"),
    [((3, 1), "dies", None), ((2, 2), "dies", None), ((1, 3), "dies", [6] * 3), ((3, 1), "stalls", [6] * 3)],
)
def test_the_others_raise_if_a_rank_is_gone(mesh, failure, shard_lengths):
    results = ranks.run(mesh[0] * mesh[1], attend_without_rank_1, CPU, mesh, failure, shard_lengths)
    assert results.pop(1) == (ranks.DIED if failure == "dies" else None)
    assert all(issubclass(kind, RuntimeError) for kind, _ in results)


@pytest.mark.parametrize("failure", ["dies", "stalls"])
def test_the_header_outlives_a_rank_under_nccl(gpu, failure):
    results = ranks.run(3, attend_without_rank_1, gpu, (3, 1), failure, None, device="cuda")
    assert all(issubclass(results[rank][0], RuntimeError) for rank in (0, 2))


def check_compiled(backend):
    groups = ranks.groups(2, 2)
    mask = braid.RangeMask.block_causal([7, 20, 21])

    def layer(text, image, lengths):
        options = {"replicated": [0], "mask": mask, "causal": True, "shard_lengths": lengths}
        return torch.cat(braid.distributed.joint_attention([text, image], **groups, **options), 1) * 2

    case = Case([backend.stream(rows, value_dim=40) for rows in (7, 41)], [None, even(41, 4)], 4)
    text, image = (shard_of(*pair, dist.get_rank()) for pair in zip(case.streams, case.lengths, strict=True))
    for lengths in (None, even(41, 4)):
        whole = torch.compile(layer, fullgraph=True, dynamic=lengths is not None, backend="aot_eager")
        assert torch.equal(whole(text, image, lengths), layer(text, image, lengths))

    image.q.requires_grad_()
    broken = torch.compile(layer, backend="aot_eager")
    got, want = (torch.autograd.grad(each(text, image, None).sum(), image.q)[0] for each in (broken, layer))
    return reference.error(got, want) <= reference.BOUND[backend.dtype]


@pytest.mark.slow
def test_compiles_as_one_graph_and_trains_with_a_break(wired):
    assert ranks.run(4, check_compiled, wired, device=wired.device) == [True] * 4


def check_unused_result():
    q, k, v = CPU.qkv(1, 8, 8, 2, 8)

    def layer(is_used):
        out = braid.distributed.attention(q, k, v, ring_group=dist.group.WORLD)
        return out + 1 if is_used else q + 1

    want = layer(dist.get_rank() == 0)
    return torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(dist.get_rank() == 0), want)


@pytest.mark.slow
def test_a_compiled_rank_takes_part_even_if_its_result_is_unused():
    assert ranks.run(2, check_unused_result, timeout_s=60) == [True] * 2


def check_graph(backend):
    groups, stream = ranks.groups(2, 2), backend.stream(200)
    torch.manual_seed(dist.get_rank())
    stream = dataclasses.replace(stream, key_mask=torch.ones(2, 200, dtype=torch.bool, device="cuda"))

    def step():
        return braid.distributed.joint_attention([stream], **groups, shard_lengths=[200] * 4)[0]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    for x in (stream.q, stream.k, stream.v):
        x.normal_()
    stream.key_mask.bernoulli_()
    graph.replay()
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    eager = step()
    torch.cuda.set_sync_debug_mode("default")
    return torch.equal(out, eager)


def test_a_cuda_graph_and_no_sync(gpu):
    assert ranks.run(4, check_graph, gpu, device="cuda") == [True] * 4


def test_one_rank_needs_no_group(backend):
    q, k, v = backend.qkv(2, 9, 12, 2, 64)
    out = braid.distributed.attention(
        q[:, 4:], k[:, 4:], v[:, 4:], joint=(q[:, :4], k[:, :4], v[:, :4]), causal=True
    )
    reference.assert_close(out, braid.attention(q, k, v, causal=True), 2 * reference.BOUND[backend.dtype])


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"ring_group": 2}, TypeError, "ring_group: got int"),
        ({"joint_side": "back"}, ValueError, "joint_side: got 'back'"),
        ({"joint": torch.zeros(3)}, TypeError, "joint: got Tensor"),
        ({"joint": ()}, ValueError, "joint: got 0 items"),
        ({"joint_key_mask": torch.ones(1, 3)}, ValueError, "joint_key_mask: came without joint"),
        ({"shard_lengths": 6}, TypeError, "shard_lengths: got int"),
        ({"shard_lengths": [6, 6]}, ValueError, "shard_lengths: has 2 for stream 0; expected 1"),
        ({"shard_lengths": [5]}, ValueError, "5 queries and 5 keys, but this rank has 6 and 6"),
        ({"shard_lengths": [-1]}, ValueError, "shard_lengths: has -1"),
        ({"shard_lengths": [6.0]}, TypeError, "shard_lengths: got float"),
    ],
)
def test_bad_arguments(options, kind, text):
    with pytest.raises(kind, match=text):
        braid.distributed.attention(*CPU.qkv(1, 6, 6, 2, 8), **options)


def test_8_bit_transport_refuses_a_gradient():
    q, k, v = CPU.qkv(1, 6, 6, 2, 8)
    with pytest.raises(NotImplementedError, match="transport: '8bit' has no gradient"):
        braid.distributed.attention(q.requires_grad_(), k, v, transport="8bit")
