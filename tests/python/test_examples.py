"""The programs in examples/ run, and show what they say."""

import importlib
import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.autograd import forward_ad

import braid_attn as braid
from conftest import Backend
from reference import BOUND

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def _examples_import_each_other(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def compare(name, backend, *options):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["compare"](backend.device, backend.dtype, *options)


def test_a_padded_batch_equals_its_samples_alone(backend):
    assert compare("padded_batch", backend) <= BOUND[backend.dtype]


@pytest.mark.parametrize(("prompt_rows", "window"), [(37, None), (0, 2)])
def test_cached_sampling_equals_one_masked_pass(backend, prompt_rows, window):
    # The difference is measured against what the blocks add, which is a tenth of what they round.
    assert compare("streaming_video", backend, prompt_rows, window) <= 10 * BOUND[backend.dtype]


def test_that_comparison_needs_the_shifts(bf16, monkeypatch):
    monkeypatch.setattr(braid.KVCache, "shift", lambda *_: None)
    assert compare("streaming_video", bf16, 0, 2) > 0.2


def train(name, backend):
    example = runpy.run_path(str(EXAMPLES / "training.py"))
    curves = example[name](backend.device, backend.dtype)
    return curves[0], example["largest_gap"](curves)


@pytest.mark.parametrize("name", ["train_video", "train_flux_lora"])
def test_training_follows_the_loss_curve_of_plain_pytorch(backend, name):
    if (backend.device, backend.dtype) not in (("cpu", torch.float32), ("cuda", torch.bfloat16)):
        pytest.skip("the example trains in fp32 on the CPU, and in bf16 on the GPU")
    losses, gap = train(name, backend)
    assert losses[-5:].mean() < 0.9 * losses[:5].mean()
    assert gap < (1e-4 if backend.dtype == torch.float32 else 1.5e-2)


@pytest.mark.parametrize("name", ["train_video", "train_flux_lora"])
def test_that_comparison_needs_the_gradients_of_the_keys(name, monkeypatch):
    stream = braid.Stream.__init__
    monkeypatch.setattr(
        braid.Stream, "__init__", lambda self, q, k, v, **rest: stream(self, q, k.detach(), v, **rest)
    )
    assert train(name, Backend("cpu", torch.float32))[1] > 2e-2


def train_mean_flow(backend):
    example = runpy.run_path(str(EXAMPLES / "mean_flow.py"))
    curves = example["train_both"](backend.device, backend.dtype)
    return curves[0], example["largest_gap"](curves)


def test_mean_flow_follows_the_loss_curve_of_plain_pytorch(bf16):
    is_cpu = bf16.device == "cpu"
    losses, gap = train_mean_flow(Backend("cpu", torch.float32) if is_cpu else bf16)
    assert losses[-5:].mean() < 0.9 * losses[:5].mean()
    assert gap < (1e-3 if is_cpu else 5e-2)


def test_that_comparison_needs_the_tangent_of_attention(monkeypatch):
    attend = braid.joint_attention
    monkeypatch.setattr(
        braid, "joint_attention", lambda streams: [forward_ad.unpack_dual(x).primal for x in attend(streams)]
    )
    assert train_mean_flow(Backend("cpu", torch.float32))[1] > 2e-2


def fine_tune(backend):
    example = runpy.run_path(str(EXAMPLES / "block_sparse.py"))
    curves = example["fine_tune"](backend.device, backend.dtype)
    return curves[0], example["largest_gap"](curves)


def test_sparse_fine_tuning_follows_the_loss_curve_of_plain_pytorch(bf16):
    is_cpu = bf16.device == "cpu"
    losses, gap = fine_tune(Backend("cpu", torch.float32) if is_cpu else bf16)
    assert losses[-5:].mean() < 0.9 * losses[:5].mean()
    assert gap < (1e-3 if is_cpu else 5e-2)


def test_that_comparison_needs_the_lists(monkeypatch):
    make = braid.BlockMask
    monkeypatch.setattr(braid, "BlockMask", lambda lists, block: make(lists[..., :1], block=block))
    assert fine_tune(Backend("cpu", torch.float32))[1] > 0.1


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_runs_as_a_program(path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(path)])
    runpy.run_path(str(path), run_name="__main__")
    assert re.search(r"e-0|0\.0e\+00", capsys.readouterr().out)  # A difference is small, or none.


def test_the_judge_of_sparse_attention(monkeypatch, tmp_path):
    """At this size sparse= runs exactly, so a crude method stands in for it."""
    monkeypatch.syspath_prepend(EXAMPLES / "tiny_video")
    judge = importlib.import_module("judge")
    for name, size in {"FRAMES": 2, "HEIGHT": 8, "WIDTH": 8, "STEPS": judge.EXACT_STEPS + 1}.items():
        monkeypatch.setattr(judge.tiny_video, name, size)
    methods = {**judge.methods(0.1, "cpu", [3]), "crude": lambda _q, _k, v: v}
    monkeypatch.setattr(judge, "methods", lambda *_: methods)
    judge.tiny_video.save(judge.tiny_video.build().state_dict(), tmp_path / "weights")
    files = {"--json": tmp_path / "scores.json", "--frames": tmp_path / "frames.png"}
    options = [str(word) for pair in files.items() for word in pair]
    monkeypatch.setattr(
        "sys.argv", ["judge.py", str(tmp_path / "weights"), "--shares", "0.1", "--seeds", "1", *options]
    )
    judge.main()
    scores = {entry["method"]: entry["psnrs"] for entry in json.loads(files["--json"].read_text())}
    assert scores["Braid"] == scores["Braid, as on 3 ranks"] == [torch.inf]
    assert 0 < scores["crude"][0] < 60
    assert Image.open(files["--frames"]).width == 4 * 8 + 3 * 4
