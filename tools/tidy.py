"""Runs clang-tidy on each of Braid's sources in a build: ``python tools/tidy.py BUILD_DIRECTORY``.

clang does not understand nvcc's flags, so CUDA sources get a command line of their own.
"""

import json
import os
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def command_for(entry: dict[str, str], build: Path) -> list[str]:
    tidy = ["clang-tidy", "--quiet", entry["file"]]
    if not entry["file"].endswith(".cu"):
        # OpenMP's header comes with gcc, and clang has to be shown where.
        gcc = subprocess.check_output(
            [shlex.split(entry["command"])[0], "-print-file-name=include"], text=True
        )
        return [*tidy, "-p", str(build), f"--extra-arg=-idirafter{gcc.strip()}", "--extra-arg=-w"]
    toolkit = Path(shlex.split(entry["command"])[0]).resolve().parents[1]
    cuda = ["-xcuda", "--cuda-host-only", "--cuda-gpu-arch=sm_90a", "-nocudalib", f"--cuda-path={toolkit}"]
    includes = [f"-I{ROOT}/include", f"-I{ROOT}/src", f"-isystem{toolkit}/include/cccl"]
    return [*tidy, "--", *cuda, "-std=c++20", "-w", *includes]


def check(command: list[str]) -> bool:
    began = time.monotonic()
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    print(f"clang-tidy {Path(command[2]).relative_to(ROOT)}: {time.monotonic() - began:.0f} s", flush=True)
    if result.returncode != 0:
        print(result.stdout, result.stderr, flush=True)
    return result.returncode == 0


def main(build: Path) -> int:
    entries = {entry["file"]: entry for entry in json.loads((build / "compile_commands.json").read_text())}
    folders = tuple(f"{ROOT}/{folder}/" for folder in ("examples", "src", "tests"))
    ours = [entry for file, entry in entries.items() if file.startswith(folders)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(check, (command_for(entry, build) for entry in ours)))
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
