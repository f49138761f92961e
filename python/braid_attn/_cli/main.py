"""Parses the command line."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from .. import _info
from .._bench import bench, projection, scaling, sweep
from .._bench.sharded import self_attention_workloads
from .._bench.workloads import WORKLOADS
from . import demo


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"got {text}; expected a number above 0")
    return float(text)


def _count(text: str) -> int:
    _positive(text)
    return int(text)


def _workload(name: str) -> str:
    if name not in WORKLOADS:
        raise argparse.ArgumentTypeError(f"got {name!r}; expected some of {', '.join(WORKLOADS)}")
    return name


def _ranks(text: str) -> int:
    if not 2 <= int(text) <= 256:
        raise argparse.ArgumentTypeError(f"got {text}; expected 2 to 256")
    return int(text)


def _add_timing(command: argparse.ArgumentParser) -> None:
    command.add_argument("--rounds", type=_count, default=15, help="rounds, whose median counts (default 15)")
    command.add_argument(
        "--block-ms",
        type=_positive,
        default=12.0,
        help="each implementation's time in a round (default 12); 1000 measures sustained speed",
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m braid_attn", description="Braid's command line.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the build, the devices and the kernels chosen for them")
    commands.add_parser("demo", help="run a diffusers transformer stock and on Braid")

    command = commands.add_parser("bench", help="time Braid beside every installed peer")
    command.add_argument(
        "workloads",
        nargs="*",
        type=_workload,
        metavar="WORKLOAD",
        help=f"some of {', '.join(WORKLOADS)}; by default, all for the device that Braid can use",
    )
    command.add_argument(
        "--report", action="store_true", help="instead, print a short report to paste into a bug report"
    )
    _add_timing(command)
    command.add_argument("--json", type=Path, metavar="FILE", help="also write the results to FILE")

    command = commands.add_parser("sweep", help="time Braid beside the fastest peer, over a grid of shapes")
    for name, default in (("rows", sweep.ROWS), ("heads", sweep.HEADS)):
        purpose = f"numbers of {name} (default {default[0]} to {default[-1]})"
        command.add_argument(f"--{name}", nargs="+", type=_count, default=default, help=purpose)
    _add_timing(command)

    for name, workloads, purpose in (
        (
            "scaling",
            self_attention_workloads(),
            "under torchrun, time ring, Ulysses and hybrid attention on all its ranks",
        ),
        (
            "projection",
            projection.projectable_workloads(),
            "on one device, time one rank's share of those, and project the time of many",
        ),
    ):
        command = commands.add_parser(name, help=purpose)
        command.add_argument("workload", nargs="?", choices=workloads, default="wan")
        _add_timing(command)
    command.add_argument(
        "--ranks",
        nargs="+",
        type=_ranks,
        default=[2, 4, 8, 16, 32, 64],
        help="numbers of GPUs (default 2 to 64)",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        with torch.no_grad():
            if options.command == "info":
                return _info.run()
            if options.command == "demo":
                return demo.run()
            if options.command == "bench" and options.report:
                return bench.report(options.rounds, options.block_ms, options.json)
            if options.command == "bench":
                return bench.run(options.workloads, options.rounds, options.block_ms, options.json)
            if options.command == "sweep":
                return sweep.run(options.rows, options.heads, options.rounds, options.block_ms)
            name, timing = options.workload, (options.rounds, options.block_ms)
            if options.command == "scaling":
                return scaling.run(name, self_attention_workloads()[name], *timing)
            return projection.run(name, projection.projectable_workloads()[name], options.ranks, *timing)
    except (NotImplementedError, ModuleNotFoundError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
