"""Groups of heads under Ulysses, whose transfers overlap attention."""

import functools
import json
import os
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import braid_attn as braid
import ranks
import reference
from braid_attn.distributed import _communicator, _head_groups, _heads, _ring
from mismatches import CPU
from sharding import Case, as_threads
from ulysses import GROUPS, check_sparse, outputs_as_threads, random_lists, video_and_text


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
