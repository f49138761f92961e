"""Measures one rank's share of a call on one device, and projects the time of many devices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from .. import _info
from ..distributed._communicator import Mesh
from ..distributed._ring import reserved_sms
from .dense_workloads import Dense
from .replay import ReplayCommunicator, ThreadCommunicator, Transfer, run_as_threads
from .sharded import Scheme, Sharded, self_attention_workloads
from .sharded_step import ShardedStep
from .sparse_workloads import Sparse
from .step_workloads import SparseStep
from .timing import captured, median_ms
from .workloads import WORKLOADS

_WAN_BLOCKS = 40  # Of Wan 14B.

_NODE = 8  # Ranks in one Ulysses group of a hybrid.

# NCCL's measured copy rate on an H100, from a rank to itself, for each SM reserved for it.
_GIGABYTES_PER_S_AND_SM = 30


@dataclass(frozen=True)
class Link:
    """Assumed, not measured: two thirds of the nominal rate in each direction, between any two GPUs."""

    name: str
    gigabytes_per_s: float
    latency_ms: float = 0.01

    def ms(self, transfer: Transfer, overlap_ms: float = 0) -> float:
        """How long it lasts beyond the work that runs beside it."""
        overlap_rate = min(self.gigabytes_per_s, _GIGABYTES_PER_S_AND_SM * reserved_sms())
        megabytes = max(transfer.sent_bytes, transfer.received_bytes) / 1e6 - overlap_rate * overlap_ms
        return max(self.latency_ms + megabytes / self.gigabytes_per_s, 0)


LINKS = Link("NVLink 4", 300), Link("PCIe 5", 42)


def _together(transfers: Sequence[Transfer]) -> Transfer:
    return Transfer([], sum(x.sent_bytes for x in transfers), sum(x.received_bytes for x in transfers))


def _ulysses_ms(share_ms: float, transfers: Sequence[Transfer], link: Link) -> float:
    """``transfers`` are those of q and of k and v for each group of heads, and then of each one's output."""
    count = len(transfers) // 3
    ways_in = [_together(transfers[2 * group : 2 * group + 2]) for group in range(count)]
    ways_out = transfers[2 * count :]
    ms = link.ms(ways_in[0]) + link.ms(ways_out[-1])
    for group in range(count if count > 1 else 0):
        beside = _together([*ways_in[group + 1 : group + 2], *ways_out[max(group - 1, 0) : group]])
        ms += link.ms(beside, share_ms * ways_out[group].sent_bytes / max(_together(ways_out).sent_bytes, 1))
    return ms


def projected_ms(
    share_ms: float, attention_ms: float, ring: Sequence[Transfer], ulysses: Sequence[Transfer], link: Link
) -> float:
    """Each of the ring's transfers runs beside one round, and each group's beside its neighbours' attention.

    ``attention_ms`` is the part of the share that transfers can overlap.
    """
    round_ms = attention_ms / (len(ring) + 1)
    exposed = _ulysses_ms(attention_ms, ulysses, link) if ulysses else 0
    return share_ms + exposed + sum(link.ms(each, round_ms) for each in ring)


def projectable_workloads() -> dict[str, Dense | Sparse | SparseStep]:
    steps = {name: each for name, each in WORKLOADS.items() if isinstance(each, SparseStep)}
    return {**self_attention_workloads(), "wan-720p-sparse": Sparse((21, 45, 80), 40, 0.1), **steps}


@dataclass(frozen=True)
class _Replay:
    call: Callable[[], torch.Tensor]
    ring: list[Transfer]
    ulysses: list[Transfer]
    error: float


def _record_replays(problem: Sharded | ShardedStep, scheme: Scheme, device: torch.device) -> list[_Replay]:
    """Records enough ranks to cover every kind of share of the heads."""
    shards = sorted({0, 1, scheme.ulysses - 1} if scheme.ulysses > 1 else {0})

    def record(mesh: Mesh) -> list[ThreadCommunicator]:
        comms = [comm for comm in (mesh.ring, mesh.ulysses) if isinstance(comm, ThreadCommunicator)]
        for comm in comms:
            comm.log = [] if mesh.shard in shards else None
        problem.call(mesh, scheme)()
        return comms

    recorded = run_as_threads(scheme.ring, scheme.ulysses, record)
    replays = []
    for shard in shards:
        ring, ulysses = (ReplayCommunicator(comm, device) for comm in recorded[shard])
        mesh = Mesh(ring, ulysses)
        call = problem.call(mesh, scheme)
        replays.append(_Replay(call, ring.log, ulysses.log, problem.error(mesh, call())))
    return replays


def _schemes(ranks: int, *, is_sparse: bool) -> list[Scheme]:
    if is_sparse:
        return [Scheme(1, ranks), Scheme(1, ranks, "8bit")]
    hybrids = [Scheme(ranks // _NODE, _NODE)] if ranks > _NODE and ranks % _NODE == 0 else []
    return [Scheme(ranks, 1), Scheme(1, ranks), Scheme(1, ranks, "8bit"), *hybrids]


def _variants(
    problem: Sharded | ShardedStep, replays: list[_Replay], device: torch.device
) -> dict[tuple[str, int], Callable[[], object]]:
    variants: dict[tuple[str, int], Callable[[], object]] = {("whole", 0): problem.whole}
    for number, replay in enumerate(replays):
        variants["eager", number] = replay.call
        variants["graph", number] = captured(replay.call) if device.type == "cuda" else replay.call
    return variants


def run(
    name: str, workload: Dense | Sparse | SparseStep, ranks: Sequence[int], rounds: int, block_ms: float
) -> int:
    device = workload.device()
    problem = ShardedStep(workload, device) if isinstance(workload, SparseStep) else Sharded(workload, device)
    links = ", ".join(f"{link.name} at {link.gigabytes_per_s:g} GB/s" for link in LINKS)
    print(f"{name}: {workload.describe()}, on one {_info.device_name(device)}")
    print("Measured: the slowest rank's share without transfers, and that over an even part of one device.")
    print(f"Projected, not measured: the speed-up over one device, assuming {links}.")
    columns = ["eager ms", "x even", "graph ms", "x even", "error", "MB sent", *(link.name for link in LINKS)]
    if isinstance(problem, ShardedStep):
        print(
            f"Also projected: the seconds of a step of {_WAN_BLOCKS} such blocks, over each of those links."
        )
        columns += ["step, s"] * len(LINKS)
    print("\n" + " " * 24 + "".join(f"{column:>10}" for column in columns))

    failed = False
    for scheme in (scheme for count in ranks for scheme in _schemes(count, is_sparse=problem.is_sparse)):
        replays = _record_replays(problem, scheme, device)
        variants = _variants(problem, replays, device)
        for variant in variants.values():
            variant()
        times = median_ms(variants, device, rounds, block_ms)

        one_device, numbered = times["whole", 0], list(enumerate(replays))
        error = max(replay.error for replay in replays)
        failed |= not all(replay.error <= problem.tolerance(scheme) for replay in replays)
        cells = []
        for mode in ("eager", "graph"):
            ms = max(times[mode, number] for number, _ in numbered)
            cells += [f"{ms:.3f}", f"{ms * scheme.ranks / one_device:.3f}"]
        sent = max(sum(each.sent_bytes for each in replay.ring + replay.ulysses) for replay in replays)
        cells += [f"{error:.1e}", f"{sent / 1e6:.1f}"]
        shares = [(times["graph", number], each) for number, each in numbered]
        projected = [
            max(
                projected_ms(ms, ms * problem.attention_share, each.ring, each.ulysses, link)
                for ms, each in shares
            )
            for link in LINKS
        ]
        cells += [f"{one_device / ms:.1f}x" for ms in projected]
        if isinstance(problem, ShardedStep):
            cells += [f"{_WAN_BLOCKS * ms / 1e3:.3f}" for ms in projected]
        print(f"  {scheme!s:<22}" + "".join(f"{cell:>10}" for cell in cells), flush=True)
        del replays, numbered, shares, variants, variant  # Or two schemes' recordings would be held at once.
    if failed:
        print("An error is above its bound.")
    return int(failed)
