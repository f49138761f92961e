"""The build, the devices, and the kernels chosen for them."""

import itertools
import platform
from pathlib import Path

import torch

from . import _native
from ._ops.call import DTYPES

PASSES = "forward", "8-bit", "backward"  # In the order of the native module's numbers.


def kernel(device: torch.device, dtype: torch.dtype, head_dim: int, kind: str = "forward") -> str:
    """Raises NotImplementedError, with the reason, if Braid has none."""
    gpu = -1 if device.type == "cpu" else device.index
    return _native.describe_kernel(gpu, DTYPES[dtype], head_dim, PASSES.index(kind))


def current_gpu() -> torch.device:
    """Raises NotImplementedError, with the reason, unless Braid can run on it."""
    if not torch.cuda.is_available():
        raise NotImplementedError("torch sees no GPU")
    device = torch.device("cuda", torch.cuda.current_device())
    kernel(device, torch.bfloat16, 128)
    return device


def best_device() -> torch.device:
    try:
        return current_gpu()
    except NotImplementedError as reason:
        print(f"Using the CPU: {reason}.")
        return torch.device("cpu")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(models, platform.processor() or platform.machine())}, {torch.get_num_threads()} threads"


def _choices(device: torch.device, kind: str) -> dict[str, list[str]]:
    """The dtypes and head dims that each kernel serves."""
    choices: dict[str, list[str]] = {}
    dtypes, head_dims = (torch.bfloat16, torch.float16, torch.float32), (64, 128, 512)
    count = 2 if kind == "8-bit" else 3  # It takes neither fp32 nor wide heads.
    for dtype, head_dim in itertools.product(dtypes[:count], head_dims[:count]):
        try:
            choice = kernel(device, dtype, head_dim, kind)
        except (RuntimeError, ValueError) as reason:  # Also a GPU out of reach, or a bad setting.
            choice = f"none ({reason})"
        choices.setdefault(choice, []).append(f"{str(dtype).removeprefix('torch.')} x {head_dim}")
    return choices


def run() -> int:
    version, compiler, cuda, instruction_sets, architectures, highway = _native.build_info()
    simd = f"with Highway {highway}" if highway else "without Highway (several times slower)"
    print(f"Braid {version}")
    print(f"  CPU build: {compiler} {simd}, for {', '.join(instruction_sets)}")
    print(f"  GPU build: CUDA {cuda}, for {', '.join(architectures)}" if cuda else "  GPU build: none")
    print(f"  running on: Python {platform.python_version()}, torch {torch.__version__}")

    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in (torch.device("cpu"), *gpus):
        print(f"{device}: {device_name(device)}")
        if device.type == "cuda":
            gpu = torch.cuda.get_device_properties(device)
            size = f"{gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB"
            print(f"  sm_{gpu.major}{gpu.minor}, {size}")
        for kind in PASSES:
            choices = _choices(device, kind)
            for choice, problems in choices.items():
                print(f"  {kind}, {', '.join(problems)}: {choice}")
            if kind == "forward" and all(choice.startswith("none") for choice in choices):
                break  # The other passes would give the same reason.
    if not gpus:
        print("cuda: torch sees no GPU")
    return 0
