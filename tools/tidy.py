"""Runs clang-tidy on each of Braid's sources in a build: ``python tools/tidy.py BUILD_DIRECTORY``.

The sources in a bundle are checked one by one, which also shows that each compiles alone. clang does not
understand nvcc's flags, so CUDA sources get a command line of their own.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def sources_in(unit: str, build: Path) -> list[str]:
    is_bundle = Path(unit).parent == build / "bundles"
    return re.findall('#include "(.*)"', Path(unit).read_text()) if is_bundle else [unit]


def command_for(source: str, compile_command: str) -> list[str]:
    compiler, *flags = shlex.split(compile_command)
    tidy = ["clang-tidy", "--quiet", source, "--", "-w"]
    if not source.endswith(".cu"):
        # OpenMP's header comes with gcc, and clang has to be shown where.
        gcc = subprocess.check_output([compiler, "-print-file-name=include"], text=True)
        return [*tidy, *flags[: flags.index("-o")], f"-idirafter{gcc.strip()}"]
    toolkit = Path(compiler).resolve().parents[1]
    cuda = ["-xcuda", "--cuda-host-only", "--cuda-gpu-arch=sm_90a", "-nocudalib", f"--cuda-path={toolkit}"]
    includes = [f"-I{ROOT}/include", f"-I{ROOT}/src", f"-isystem{toolkit}/include/cccl"]
    return [*tidy, *cuda, "-std=c++20", *includes, *(flag for flag in flags if flag.startswith("-DBRAID"))]


def check(command: list[str]) -> bool:
    began = time.monotonic()
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    print(f"clang-tidy {Path(command[2]).relative_to(ROOT)}: {time.monotonic() - began:.0f} s", flush=True)
    if result.returncode != 0:
        print(result.stdout, result.stderr, flush=True)
    return result.returncode == 0


def main(build: Path) -> int:
    folders = tuple(f"{ROOT}/{folder}/" for folder in ("examples", "src", "tests"))
    commands = {
        source: command_for(source, entry["command"])
        for entry in json.loads((build / "compile_commands.json").read_text())
        for source in sources_in(entry["file"], build)
        if source.startswith(folders)
    }
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(check, commands.values()))
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
