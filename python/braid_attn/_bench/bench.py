"""Times Braid beside its peers, and checks every result in the same run."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from .. import _info, _native
from .comparison import BRAID, Comparison
from .timing import mean_host_ms, mean_ms, median_ms
from .workloads import WORKLOADS

# Each kind of kernel once, within 8 GB and with nothing to compile.
REPORTED = {
    "cuda": ["flux", "wan", "wan-8bit", "sparse-720p-10", "sparse-720p-10-8bit", "flux-backward"],
    "cpu": ["cpu"],
}


@dataclass
class Result:
    """One implementation's result. If it did not run, ``skipped`` says why, and there are no figures."""

    name: str
    ms: float | None = None
    tflops: float | None = None
    braid_speedup: float | None = None
    error: float | None = None
    skipped: str | None = None
    terabytes_per_s: float | None = None
    peak_megabytes: float | None = None  # Beyond the inputs.


def _peak_megabytes(call: Callable[[], object], device: torch.device) -> float:
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return (torch.cuda.max_memory_allocated(device) - before) / 1e6


def _measure(comparison: Comparison, device: torch.device, rounds: int, block_ms: float) -> list[Result]:
    warm_up = comparison.warm_up()
    results = {
        name: Result(name, skipped=warm_up.failures.get(name, "not installed")) for name in comparison.calls
    }
    measure = mean_host_ms if comparison.times_host else mean_ms
    times = median_ms(warm_up.variants, device, rounds, block_ms, measure)
    ours = min(ms for (name, _), ms in times.items() if name == BRAID)
    slowest_first = sorted(times, key=times.__getitem__, reverse=True)
    for variant in slowest_first:  # An implementation's fastest variant is written last.
        name, ms = variant[0], times[variant]
        work = comparison.metrics_of(name).flops, comparison.metrics_of(name).bytes_moved
        tflops, terabytes = (amount / ms / 1e9 if amount else None for amount in work)
        results[name] = Result(name, ms, tflops, ms / ours, warm_up.errors[variant], None, terabytes)
        if comparison.measures_memory:
            results[name].peak_megabytes = _peak_megabytes(comparison.calls[name][0], device)
    return list(results.values())


def _print_table(title: str, results: list[Result], times_host: bool) -> None:
    time_unit, per_ms = ("host µs", 1e3) if times_host else ("ms", 1)
    unit = "TB/s" if results[0].terabytes_per_s else "TFLOP/s"
    memory = "" if results[0].peak_megabytes is None else f"{'peak MB':>10}"
    print(f"\n{title}\n  {'':<30}{time_unit:>10}{unit:>10}{'Braid is':>10}{'error':>10}{memory}")
    for result in results:
        if result.skipped:
            print(f"  {result.name:<30}{result.skipped}")
            continue
        ratio = f"{result.braid_speedup:.3f}x"
        amount = result.tflops or result.terabytes_per_s
        memory = "" if result.peak_megabytes is None else f"{result.peak_megabytes:>10.0f}"
        rate = "" if amount is None else f"{amount:.{4 if amount >= 999.5 else 3}g}"
        time = f"{(result.ms or 0) * per_ms:.{1 if times_host else 3}f}"
        print(f"  {result.name:<30}{time:>10}{rate:>10}{ratio:>10}{result.error:>10.1e}{memory}")
    sys.stdout.flush()


def report(rounds: int, block_ms: float, json_path: Path | None) -> int:
    """The build, the machine and a few short workloads, as a block of Markdown."""
    print("```text")
    _info.run()
    status = run(REPORTED[_info.best_device().type], rounds, block_ms, json_path)
    print("```")
    return status


def run(names: list[str], rounds: int, block_ms: float, json_path: Path | None) -> int:
    if not names:
        device_type = _info.best_device().type
        names = [name for name, workload in WORKLOADS.items() if workload.device_type == device_type]
    devices = {name: WORKLOADS[name].device() for name in names}  # A missing GPU should fail now.
    if json_path:
        json_path.open("a").close()  # A bad path should fail now, not after the run.

    entries: list[dict[str, object]] = []
    versions = {"braid": _native.build_info()[0], "torch": torch.__version__}
    report = {**versions, "rounds": rounds, "block_ms": block_ms, "workloads": entries}
    failed = False
    for number, name in enumerate(names, 1):
        print(f"[{number}/{len(names)}] {name}", file=sys.stderr, flush=True)
        workload, device = WORKLOADS[name], devices[name]
        entry = {"name": name, "problem": workload.describe(), "device": _info.device_name(device)}
        torch.manual_seed(0)
        torch.compiler.reset()  # A peer that has been compiled for too many shapes would run eagerly.
        try:
            results = _measure(comparison := workload.prepare(device), device, rounds, block_ms)
        except (ModuleNotFoundError, torch.OutOfMemoryError) as missing:
            print(f"\n{name}: skipped; {missing}")
            continue
        _print_table(f"{name}: {entry['problem']}, on {entry['device']}", results, comparison.times_host)
        if not (results[0].error or 0) <= comparison.tolerance:
            print(f"  Braid's error is above {comparison.tolerance:.0e}")
            failed = True
        entries.append({**entry, "results": [asdict(result) for result in results]})
        if json_path:
            json_path.write_text(json.dumps(report, indent=1) + "\n")
    return int(failed)
