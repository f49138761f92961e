"""Parses the command line."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from . import bench, demo, info
from .workloads import WORKLOADS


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
    command.add_argument("--rounds", type=_count, default=15, help="shuffled rounds (default 15)")
    command.add_argument(
        "--block-ms",
        type=_positive,
        default=12.0,
        help="each contender's time in a round (default 12); 1000 measures sustained speed",
    )
    command.add_argument("--json", type=Path, metavar="FILE", help="also write the results to FILE")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        with torch.no_grad():
            if options.command == "info":
                return info.run()
            if options.command == "demo":
                return demo.run()
            return bench.run(options.workloads, options.rounds, options.block_ms, options.json)
    except (NotImplementedError, ModuleNotFoundError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
