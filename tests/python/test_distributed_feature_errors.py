"""Sparsity, block masks and caches that are refused, or on which ranks disagree."""

import functools

import pytest
import torch
import torch.distributed as dist

import braid_attn as braid
import ranks
from mismatches import CPU, nudged, on_each_route
from sharding import as_threads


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
