"""Times every way to divide a call among the ranks that torchrun started."""

import os
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from .. import _info
from ..distributed._communicator import Mesh, new_mesh
from .dense_workloads import Dense
from .sharded import Scheme, Sharded
from .timing import mean_ms


def _schemes(ranks: int) -> list[Scheme]:
    exact = [Scheme(ranks // ulysses, ulysses) for ulysses in range(1, ranks + 1) if ranks % ulysses == 0]
    return [*exact, Scheme(1, ranks, "8bit")]


def _slowest_ms(
    call: Callable[[], object], everyone: Mesh, device: torch.device, rounds: int, block_ms: float
) -> float:
    """All ranks must make as many calls, and a round takes as long as its slowest."""

    def timed(calls: int) -> float:
        return float(max(everyone.all_gather_object(mean_ms(call, calls, device))))

    calls = max(1, round(block_ms / timed(2)))
    return statistics.median(timed(calls) for _ in range(rounds))


def _measure(name: str, workload: Dense, device: torch.device, rounds: int, block_ms: float) -> bool:
    everyone = Mesh.of(dist.group.WORLD, None)
    say: Callable[[str], None] = partial(print, flush=True) if everyone.shard == 0 else lambda _: None
    timed = partial(_slowest_ms, everyone=everyone, device=device, rounds=rounds, block_ms=block_ms)
    problem = Sharded(workload, device)
    problem.whole()
    one_device = timed(problem.whole)
    say(f"{name}: {workload.describe()}, on {everyone.size} ranks of {_info.device_name(device)}")
    say(f"  {'':<24}{'ms':>10}{'speed-up':>10}{'error':>10}\n  {'one device':<24}{one_device:>10.3f}")

    is_right = True
    for scheme in _schemes(everyone.size):
        mesh = new_mesh(scheme.ring, scheme.ulysses)
        call = problem.call(mesh, scheme)
        errors = everyone.all_gather_object(problem.error(mesh, call()))
        is_right &= all(error <= problem.tolerance(scheme) for error in errors)
        ms = timed(call)
        say(f"  {scheme!s:<24}{ms:>10.3f}{one_device / ms:>9.2f}x{max(errors):>10.1e}")
    if not is_right:
        say("An error is above its bound.")
    return is_right


def run(name: str, workload: Dense, rounds: int, block_ms: float) -> int:
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        raise NotImplementedError(
            "scaling needs two ranks or more: torchrun --nproc-per-node=gpu -m braid_attn scaling"
        )
    if workload.device_type == "cuda" and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    device = workload.device()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        return int(not _measure(name, workload, device, rounds, block_ms))
    finally:
        dist.destroy_process_group()
