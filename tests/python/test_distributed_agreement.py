"""Ranks that disagree, in values or in the order of their calls, never get an unmarked result."""

import dataclasses
import itertools
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import braid_attn as braid
import ranks
import reference
from braid_attn import _native
from braid_attn.distributed import _comparison, _engine, _history
from braid_attn.distributed._header import agree_on_backward
from mismatches import CPU, Route, nudged, on_each_route

replace = dataclasses.replace


def text_and_image(backend):
    live = torch.arange(5, device=backend.device).expand(2, -1) != 2
    k_norm = braid.LayerNorm(backend.weight(64), backend.weight(64), 1e-6)
    return replace(backend.stream(5), key_mask=live, query_mask=live), replace(
        backend.stream(6), k_norm=k_norm
    )


def outputs_and_gradients(streams, groups):
    streams = [
        replace(s, **{name: getattr(s, name).clone().requires_grad_() for name in "qkv"}) for s in streams
    ]
    with torch.no_grad():
        inferred = braid.distributed.joint_attention(streams, replicated=[0], **groups)
    outs = braid.distributed.joint_attention(streams, replicated=[0], **groups)
    # Of a replicated stream, a rank has the gradients of its own share of the queries only.
    leaves = [streams[0].k, streams[0].v, streams[1].q, streams[1].k, streams[1].v]
    return [*inferred, *outs, *torch.autograd.grad(sum(out.sum() for out in outs), leaves)]


def other_values(text, image):
    for name in ("q", "k", "v", "key_mask", "query_mask"):
        other = nudged(getattr(text, name))
        yield [replace(text, **{name: other}), image], f"({name}|[qk]) of replicated stream 0"
    for name in ("cos", "sin"):
        rope = replace(text.rope, **{name: nudged(getattr(text.rope, name))})
        yield [replace(text, rope=(text.rope, rope)), image], f"rope.{name} of k of replicated stream 0"
    norm = replace(text.q_norm, weight=nudged(text.q_norm.weight))
    yield [replace(text, q_norm=norm), image], "q_norm.weight of replicated stream 0"
    for name in ("weight", "bias"):
        norm = replace(image.k_norm, **{name: nudged(getattr(image.k_norm, name))})
        yield [text, replace(image, k_norm=norm)], f"k_norm.{name} of stream 1"


def other_settings(text, image):
    weight = image.q_norm.weight
    for change, name in [
        ({"q_norm": None}, "q_norm of stream 1"),
        ({"q_norm": braid.RMSNorm(weight, 1e-5)}, "q_norm of stream 1"),
        ({"q_norm": braid.LayerNorm(weight, None, 1e-6)}, "q_norm of stream 1"),
        ({"q_norm": braid.RMSNorm(None, 1e-6)}, "q_norm.weight of stream 1"),
        ({"rope": None}, "rope of q of stream 1"),
        ({"rope": replace(image.rope, layout="half")}, "rope of q of stream 1"),
    ]:
        yield [text, replace(image, **change)], name
    yield [replace(text, query_mask=None), image], "query_mask of replicated stream 0"


def check_values(route):
    route.install()
    rank, groups, good = dist.get_rank(), ranks.groups(2, 2), text_and_image(route.backend)
    call = partial(outputs_and_gradients, groups=groups)
    bad_calls = [
        (partial(call, bad if rank == shard else good), f"^{name}: has other values on shard {shard}")
        for (bad, name), shard in zip(other_values(*good), itertools.cycle([1, 2, 3]))
    ]
    route.require_loud(partial(call, good), bad_calls)
    for number, (bad, name) in enumerate(other_settings(*good)):
        with pytest.raises(ValueError, match=f"^{name}: "):
            call(bad if rank == number % 4 else good)

    text, image = good
    hidden = {
        name: getattr(text, name).masked_fill(~text.key_mask[..., None, None], [0, 7, torch.nan, -1][rank])
        for name in "qkv"
    }
    other_form = {"key_mask": text.key_mask[:1].long() * rank} if rank else {}
    return all(map(torch.equal, call([replace(text, **hidden, **other_form), image])[:4], call(good)[:4]))


@on_each_route
def test_all_that_is_whole_is_compared_but_for_hidden_rows(route):
    assert ranks.run(4, check_values, route, device=route.backend.device) == [True] * 4


def check_lengths(backend, group):
    rank = dist.get_rank()

    def attend(rows, lengths, **options):
        torch.manual_seed(0)
        return braid.distributed.attention(
            *backend.qkv(1, rows, rows, 2, 64), **{**group, **options}, shard_lengths=lengths
        )

    want = attend(6, None)
    with pytest.raises(ValueError, match="shard_lengths: the value"):
        attend(6 + rank, [6 + rank] * 2)
    with pytest.raises(ValueError, match="gives shard 1 of stream 0 6 queries"):
        attend(6 + rank, [6, 6])
    with pytest.raises(TypeError, match="shard_lengths: got int"):
        attend(6, 6 if rank else [6, 6])
    with pytest.raises(ValueError, match="scale: the value"):
        attend(6, [6, 6], scale=1 + rank)
    with pytest.raises(ValueError, match="ring_group: the size"):
        attend(
            6,
            None,
            ring_group=dist.group.WORLD if rank else None,
            ulysses_group=None if rank else dist.group.WORLD,
        )
    mask = torch.ones(1, 6, dtype=torch.bool, device=backend.device) if rank else None
    reference.assert_close(attend(6, [6, 6], key_mask=mask), want, 2 * reference.BOUND[backend.dtype])


def check_order(backend, group):
    rank = dist.get_rank()
    inputs = [[x.requires_grad_() for x in backend.qkv(1, 6, 6, 2, 64)] for _ in range(2)]
    weight = backend.weight(64).requires_grad_()

    def layer(q, k, v):
        return braid.distributed.attention(q, k, v, **group) * weight

    def frozen_layer(q, k, v):
        """Attention is recomputed, but has no backward pass."""
        return layer(q.detach(), k.detach(), v.detach())

    def gradients(function, order):
        leaves = [weight, *inputs[0], *inputs[1]]
        for x in leaves:
            x.grad = None
        losses = []
        for given in inputs:
            for _ in range(5 * rank):  # Ranks need not make the same number of nodes.
                weight.sin()
            losses.append(function(*given).sum())
        for number in order:
            losses[number].backward()
        return torch.cat([x.grad.flatten() for x in leaves if x.grad is not None])

    for unwrapped, function in [
        (layer, layer),
        (layer, partial(checkpoint, layer, use_reentrant=False)),
        (layer, partial(checkpoint, layer, use_reentrant=True)),
        (frozen_layer, partial(checkpoint, frozen_layer, use_reentrant=False)),
    ]:
        with pytest.raises(ValueError, match="order of backward passes"):
            gradients(function, [rank, 1 - rank])
        assert weight.grad is None or function is layer
        reference.assert_close(
            gradients(function, [1, 0]), gradients(unwrapped, [0, 1]), 4 * reference.BOUND[backend.dtype]
        )

        loss = function(*inputs[0]).sum()
        with pytest.raises(ValueError, match="order of"):
            loss.backward() if rank else layer(*inputs[0])

    loss = braid.distributed.attention(*inputs[0], **group).sum()
    loss.backward(retain_graph=rank == 0)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    assert layer(*inputs[0]).isfinite().all()


def check_calls(backend):
    for name in ("ring_group", "ulysses_group"):
        check_lengths(backend, {name: dist.group.WORLD})
        check_order(backend, {name: dist.group.WORLD})
    return True


def test_lengths_and_the_order_of_backward_passes_are_compared():
    assert ranks.run(2, check_calls, CPU, timeout_s=30) == [True] * 2


def test_lengths_and_the_order_of_backward_passes_are_compared_under_nccl(gpu):
    assert ranks.run(2, check_calls, gpu, device="cuda") == [True] * 2


def check_device_error():
    def fail():
        raise IndexError("index: is out of range")

    tensors = CPU.qkv(1, 6, 6, 2, 8)
    if dist.get_rank() == 1:
        _native.raise_device_error = fail
    return ranks.outcome(braid.distributed.attention, *tensors, ring_group=dist.group.WORLD)


def test_an_error_that_one_ranks_gpu_found_raises_on_all():
    assert ranks.run(2, check_device_error, timeout_s=30) == [
        (IndexError, "index: is out of range (on shard 1)"),
        (IndexError, "index: is out of range"),
    ]


def check_compiled():
    good = dict(zip("qkv", CPU.qkv(1, 6, 6, 2, 8), strict=True))

    def layers(**given):
        first = braid.distributed.attention(**good, ring_group=dist.group.WORLD)
        return first + braid.distributed.attention(**given, ring_group=dist.group.WORLD)

    want = layers(**good)
    for fullgraph in (False, True):
        for change, text in [
            ({"q": good["q"][0]}, "q: has shape"),
            ({"k": None}, "k: got NoneType"),
            ({"v": good["v"].to("meta")}, "meta"),
            ({"transport": 8}, "transport: got 8"),
            ({"k": good["k"][..., :4]}, "k of stream 0"),
        ]:
            is_bad = dist.get_rank() == 1
            if is_bad or "q" in change:
                torch.compiler.reset()
            compiled = torch.compile(layers, fullgraph=fullgraph, backend="eager")
            _, message = ranks.outcome(compiled, **{**good, **(change if is_bad else {})})
            # Older compilers drop the text of an error that they have traced.
            is_named = not fullgraph or torch.__version__ >= "2.11"
            assert text in message if is_named else is_bad or "(on shard 1)" in message, message
            assert torch.equal(layers(**good), want)
        assert torch.equal(compiled(**good), want)
    return True


@pytest.mark.slow
def test_bad_arguments_on_one_compiled_rank_raise_on_all():
    assert ranks.run(2, check_compiled, timeout_s=60) == [True] * 2


def check_graph(backend):
    text, image = text_and_image(backend)

    def step():
        return braid.distributed.joint_attention([text, image], replicated=[0], ring_group=dist.group.WORLD)

    want = step()
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    step()
    torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = step()

    values = text.v.clone()
    text.v.add_(dist.get_rank())
    graph.replay()
    assert all(out.isnan().all() for out in outs)
    text.v.copy_(values)
    graph.replay()
    assert all(map(torch.equal, outs, want))
    with pytest.raises(ValueError, match=r"v of replicated stream 0: .* in an earlier call"):
        step()
    return all(map(torch.equal, step(), want))


def test_a_replayed_graph_compares_values_with_no_sync(gpu):
    assert ranks.run(2, check_graph, gpu, device="cuda") == [True] * 2


def two_layers(q, k, v):
    """The outputs of two calls that compare no values, and the gradients."""
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    first = braid.distributed.attention(*leaves, ulysses_group=dist.group.WORLD)
    second = braid.distributed.attention(q, k, v, ulysses_group=dist.group.WORLD)
    return [first, second, *torch.autograd.grad(first.sum(), leaves)]


def check_order_of_replays(backend):
    rank, graphs, results = dist.get_rank(), [torch.cuda.CUDAGraph() for _ in range(2)], []
    inputs = [backend.qkv(1, 6, 6, 2, 64) for _ in graphs]
    wants = [two_layers(*given) for given in inputs]
    for graph, given in zip(graphs, inputs, strict=True):
        with torch.cuda.graph(graph):
            results.append(two_layers(*given))

    for number in (rank, 1 - rank):
        graphs[number].replay()
        assert all(x.isnan().all() for x in results[number])
    for number in (1, 0):
        graphs[number].replay()
        assert max(map(reference.error, results[number], wants[number])) < 0.01
    with pytest.raises(ValueError, match="order of calls: shard 1 replayed another CUDA graph"):
        two_layers(*inputs[0])
    return all(x.isfinite().all() for x in two_layers(*inputs[0]))


def test_graphs_that_are_replayed_in_different_orders_are_marked(gpu):
    assert ranks.run(2, check_order_of_replays, gpu, device="cuda") == [True] * 2


def check_simulated_replays():
    """A replay repeats the transfers of its capture, with the numbers that the calls had then."""
    route, inputs, captures = Route(CPU, is_deferred=True), CPU.qkv(1, 6, 6, 2, 8), itertools.count()
    route.install()

    def replay(number):
        capture = _comparison.Capture(next(captures), 0, torch.device("cpu"))
        with (
            mock.patch.object(_comparison, "current_capture", return_value=capture),
            mock.patch.object(_history.History, "record", side_effect=[number, 7, 8]),
            mock.patch.object(_engine, "agree_on_backward", lambda mesh, _: agree_on_backward(mesh, 1)),
        ):
            return two_layers(*inputs)

    route.require_loud(
        partial(replay, 1),
        [(partial(replay, 1 + dist.get_rank()), "^order of calls: shard 1 replayed another")],
    )
    with pytest.raises(ValueError, match="being captured in a CUDA graph"):
        replay(1) if dist.get_rank() else two_layers(*inputs)
    return True


def test_so_are_simulated_ones():
    assert ranks.run(2, check_simulated_replays, timeout_s=30) == [True] * 2
