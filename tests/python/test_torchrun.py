"""The programs for several ranks run as they are, and the projection adds up. Nothing here judges a time."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from diffusers import WanTransformer3DModel

import ranks
from braid_attn._bench import models, projection, workloads
from braid_attn._bench.replay import Transfer
from braid_attn._cli.main import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "context_parallel.py"
QUICK = ["--rounds", "1", "--block-ms", "1"]


def torchrun(count, *arguments):
    settings = " ".join(f"{name}={value}" for name, value in ranks.one_gpu_for_all("$RANK").items())
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={count}",
    ]
    each_rank = [
        "--no-python",
        "sh",
        "-c",
        f'{settings} GLOO_SOCKET_IFNAME=lo exec "$0" "$@"',
        sys.executable,
    ]
    result = subprocess.run(
        [sys.executable, *launcher, *each_rank, *arguments], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def rows_of(table):
    rows = [line.strip().split("  ") for line in table.splitlines() if line.startswith("  ")]
    return {name: [cell.strip() for cell in cells if cell] for name, *cells in rows}


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_example(bf16):
    printed = torchrun(2, str(EXAMPLE), "--device", bf16.device)
    assert float(printed.rpartition("Ulysses 2 against one rank:")[2]) < (
        1e-2 if bf16.device == "cuda" else 1e-5
    )


@pytest.mark.exhaustive
@pytest.mark.slow
def test_scaling(bf16):
    rows = rows_of(
        torchrun(2, "-m", "braid_attn", "scaling", "small" if bf16.device == "cuda" else "cpu", *QUICK)
    )
    assert float(rows["ring 2"][-1]) < 4e-3
    assert float(rows["Ulysses 2"][-1]) < 4e-3 < float(rows["Ulysses 2, 8-bit"][-1])


def test_scaling_says_how_to_start_it(capsys):
    assert main(["scaling"]) == 2
    assert "torchrun" in capsys.readouterr().err


def test_projection_counts_the_bytes_sent(bf16, capsys, monkeypatch):
    monkeypatch.setitem(
        workloads.WORKLOADS, "wan", workloads.Dense(1000, 1000, 4, 128, device_type=bf16.device)
    )
    assert main(["projection", "--ranks", "4", *QUICK]) == 0
    rows, megabytes = rows_of(capsys.readouterr().out), 1000 * 4 * 128 * torch.bfloat16.itemsize / 1e6
    assert rows["ring 4"][5] == f"{2 * megabytes * 3 / 4:.1f}"
    assert rows["Ulysses 4"][5] == f"{4 * megabytes / 4 * 3 / 4:.1f}"


def test_projection_of_a_sparse_step(bf16, capsys, monkeypatch):
    def build(size, device, dtype):
        sizes = {"num_attention_heads": size.heads, "num_layers": 1, "ffn_dim": 8, "text_dim": 8}
        inputs = {
            "hidden_states": bf16.randn(1, 16, 2, 20, 20),
            "encoder_hidden_states": bf16.randn(1, 3, 8),
            "timestep": bf16.randn(1),
        }
        return models.Step(torch.nn.Module.to(WanTransformer3DModel(**sizes), device, dtype), inputs)

    size = models.Size(heads=4, blocks=1, text_rows=3, side=10, frames=2)
    step = workloads.SparseStep(build, size, precision="exact", device_type=bf16.device)
    monkeypatch.setitem(workloads.WORKLOADS, "wan-720p-step-sparse", step)
    monkeypatch.setenv("BRAID_ULYSSES_GROUPS", "2")
    assert main(["projection", "wan-720p-step-sparse", "--ranks", "2", *QUICK]) == 0
    rows = rows_of(capsys.readouterr().out)
    assert [*rows][1:] == ["Ulysses 2", "Ulysses 2, 8-bit"]
    assert float(rows["Ulysses 2"][4]) < 4e-3
    assert rows["Ulysses 2"][5] == f"{4 * 100 * 2 * 128 * torch.bfloat16.itemsize / 1e6:.1f}"


def test_which_transfers_hide_behind_the_work():
    link, transfer = (
        projection.Link("a link", gigabytes_per_s=1, latency_ms=0),
        Transfer([], 10**6, 2 * 10**6),
    )
    assert projection.projected_ms(9, 9, [transfer] * 2, [], link) == 9
    assert projection.projected_ms(3, 3, [transfer] * 2, [], link) == 5

    # A group of heads takes 4 ms to come in, and 2 to go out. The middle one of three overlaps both.
    assert projection.projected_ms(9, 9, [], [transfer] * 3, link) == 9 + 6
    assert projection.projected_ms(18, 18, [], [transfer] * 9, link) == 18 + 6
    assert projection.projected_ms(18, 9, [], [transfer] * 9, link) == 18 + 6 + 1 + 3

    # Beside the work, 4 SMs move 120 MB in a millisecond. The rest then has the whole link.
    fast = projection.Link("a fast link", gigabytes_per_s=300, latency_ms=0)
    assert projection.projected_ms(2, 2, [Transfer([], 420 * 10**6, 0)], [], fast) == 3
