"""The command line. Nothing here judges a time."""

import dataclasses
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import braid_attn as braid
from braid_attn._bench import (
    bench,
    dense_workloads,
    masked_workloads,
    models,
    training_workloads,
    video_workloads,
    workloads,
)
from braid_attn._bench.peers import Peer
from braid_attn._cli.main import main

TINY = {
    "dense": workloads.Dense(40, 300, 2, 64, rising=True, device_type="cpu"),
    "step": workloads.ModelStep(models.flux, models.Size(1, 1, 5, 4), device_type="cpu"),
    "layer": workloads.Layer(5, 30, heads=2, device_type="cpu"),
}
QUICK = ["--rounds", "1", "--block-ms", "1"]


@pytest.fixture
def tiny(monkeypatch):
    for name, workload in TINY.items():
        monkeypatch.setitem(workloads.WORKLOADS, name, workload)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


def info_without_diffusers(**settings):
    script = "import runpy, sys; sys.modules['diffusers'] = None\n"
    script += "runpy.run_module('braid_attn', run_name='__main__')"
    command = [sys.executable, "-c", script, "info"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | settings)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_info_shows_the_kernels_that_settings_force():
    info = info_without_diffusers(BRAID_CPU_ISA="baseline", BRAID_GPU_KERNELS="mma")
    assert f"Braid {braid.__version__}" in info
    assert "float32 x 512: cpu baseline" in info
    assert "wgmma" not in info


def test_info_shows_why_a_setting_is_wrong():
    info = info_without_diffusers(BRAID_CPU_ISA="sse9", BRAID_GPU_KERNELS="fast")
    assert "none (BRAID_CPU_ISA: is 'sse9'; on this processor, expected one of auto, " in info
    assert (
        "BRAID_GPU_KERNELS: is 'fast'; expected auto, mma or geforce" in info
    ) == torch.cuda.is_available()


def test_info_says_why_it_cannot_open_a_gpu(capsys, monkeypatch):
    absent = torch.cuda.device_count()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: absent + 1)
    gpu = SimpleNamespace(name="a GPU", major=8, minor=9, multi_processor_count=128, total_memory=24 << 30)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: gpu.name)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    assert main(["info"]) == 0
    heading, size, choices = capsys.readouterr().out.splitlines()[-3:]
    assert heading == f"cuda:{absent}: a GPU"
    assert size == "  sm_89, 128 SMs, 24 GiB"
    assert "float32 x 512: none (" in choices
    assert "CUDA" in choices


@pytest.mark.slow
@pytest.mark.parametrize("has_diffusers", [True, False])
def test_demo(capsys, monkeypatch, has_diffusers):
    if not has_diffusers:
        monkeypatch.setitem(sys.modules, "diffusers", None)
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert ("pip install diffusers" not in printed) == has_diffusers
    labels = {line.partition(":")[0] for line in printed.splitlines()}
    assert {"Back end", "Difference", "Stock", "Braid"} <= labels


@pytest.mark.usefixtures("tiny")
def test_bench_writes_a_table_progress_and_json(capsys, tmp_path):
    assert main(["bench", *TINY, *QUICK, "--json", str(tmp_path / "out.json")]) == 0
    printed = capsys.readouterr()
    assert "[3/3] layer" in printed.err
    report = json.loads((tmp_path / "out.json").read_text())
    assert [entry["name"] for entry in report["workloads"]] == list(TINY)
    for entry in report["workloads"]:
        ours, *others = entry["results"]
        assert others
        for result in others:
            assert result["name"] in printed.out
            assert result["braid_speedup"] == pytest.approx(result["ms"] / ours["ms"])
            assert result["error"] < 3e-2


def test_bench_prints_a_report_to_paste(capsys, monkeypatch, tiny):
    monkeypatch.setattr(bench, "REPORTED", {"cpu": ["dense"], "cuda": ["dense"]})
    assert main(["bench", "--report", *QUICK]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert (lines[0], lines[-1]) == ("```text", "```")
    assert [line.split()[0] for line in lines if line.startswith(("Braid ", "dense:"))] == ["Braid", "dense:"]


def test_sweep_prints_a_line_for_each_shape(capsys):
    assert main(["sweep", "--rows", "20", "150", "--heads", "1", "3", *QUICK]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()[-4:]]
    assert [line[:2] for line in lines] == [["20", "1"], ["20", "3"], ["150", "1"], ["150", "3"]]
    assert all(float(line[3]) < 4e-3 and line[4].endswith("x") for line in lines)


def test_sweep_fails_on_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr(dense_workloads, "attention", lambda q, k, v: braid.attention(q, k, v) * 1.1)
    assert main(["sweep", "--rows", "20", "--heads", "1", *QUICK]) == 1
    assert "error is too large" in capsys.readouterr().err


@pytest.mark.parametrize(
    "workload",
    [
        masked_workloads.Padded(90, (40, 77), 2),
        masked_workloads.Packed((30, 50), 2),
        masked_workloads.chunks(3, 20, 2),
        masked_workloads.h3_training(9, 3, 4, 11, 2),
        *(
            masked_workloads.DenseMask(64, 2, kind)
            for kind in ("block-causal bools", "random bools", "random biases")
        ),
        workloads.ModelStep(models.z_image, models.Size(1, 1, 32, 4, 8)),
        workloads.ModelStep(models.wan, models.Size(1, 1, 5, 2, 3, 2)),
        training_workloads.DenseBackward(50, 70, 2),
        *(training_workloads.BiasBackward(130, 2, 64, kind) for kind in ("random biases", "padding")),
        training_workloads.CausalBackward(130, 2),
        training_workloads.GroupedBackward(masked_workloads.h3_training(9, 3, 4, 11, 2)),
        training_workloads.LayerTraining(workloads.Layer(9, 30, 2)),
        training_workloads.ModulationBackward(video_workloads.Modulation(30, 64, "modulate with a norm")),
        workloads.RandomBlocks(300, 2, 0.5, block=64),
        workloads.RandomBlocks(300, 2, 0.5, kind="backward"),
        workloads.UnevenBlocks(700, 2, 0.5),
        workloads.RandomRanges(300, 2, 0.5),
        workloads.SparseStep(models.wan, models.Size(1, 1, 5, 2, 3, 2), precision="exact"),
        workloads.UncompiledStep(models.wan, models.Size(1, 1, 5, 2, 3, 2)),
        workloads.LoraStep(models.wan, models.Size(1, 1, 5, 2, 3, 2)),
        workloads.Sparse((2, 10, 10), 2, 0.1),
        video_workloads.Cached((9, 4), 30, 2, 2),
        *(
            video_workloads.Modulation(30, 64, kind)
            for kind in ("modulate", "modulate with a norm", "gated_residual")
        ),
    ],
    ids=lambda workload: workload.describe(),
)
def test_all_implementations_of_a_workload_agree(workload, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(masked_workloads, "flash3", lambda: Peer("flash", braid.attention))
    comparison = workload.prepare(torch.device("cpu"))
    for name, variants in comparison.calls.items():
        error = comparison.own_metrics.get(name, comparison.metrics).error
        assert all(error(variant()) <= 2 * comparison.tolerance for variant in variants), name
    assert comparison.calls["Braid"]


@pytest.mark.parametrize("name", ["host", "host-layer"])
def test_bench_times_the_host(bf16, capsys, monkeypatch, name):
    workload = dataclasses.replace(workloads.WORKLOADS[name], device_type=bf16.device)
    monkeypatch.setitem(workloads.WORKLOADS, name, workload)
    assert main(["bench", name, *QUICK]) == 0
    assert "host µs" in capsys.readouterr().out


def test_the_h3_mask_has_the_models_density():
    assert round(workloads.WORKLOADS["h3-train"].mask().density, 2) == 0.55


@pytest.mark.usefixtures("tiny")
def test_bench_reports_absent_and_refusing_peers(capsys, monkeypatch):
    def refuse(*_):
        raise RuntimeError("no such kernel")

    monkeypatch.setattr(dense_workloads, "peers", lambda _: [Peer("absent", None), Peer("picky", refuse)])
    assert main(["bench", "dense", *QUICK]) == 0
    rows = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    assert rows[-2:] == [["absent", "not installed"], ["picky", "refused: no such kernel"]]


@pytest.mark.usefixtures("tiny")
@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_bench_fails_on_a_wrong_result(monkeypatch, factor):
    monkeypatch.setattr(dense_workloads, "attention", lambda *qkv: braid.attention(*qkv) * factor)
    assert main(["bench", "dense", *QUICK]) == 1


@pytest.mark.parametrize("arguments", [["fluxx"], ["--rounds", "0"], ["--block-ms", "nan"]])
def test_bench_refuses_bad_arguments(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert "expected" in capsys.readouterr().err


def test_bench_refuses_a_bad_path_before_it_runs(capsys, tmp_path):
    assert main(["bench", "cpu", "--json", str(tmp_path / "absent" / "out.json")]) == 2
    assert capsys.readouterr().err.startswith("error:")
