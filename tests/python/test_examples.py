"""The programs in examples/ run, and show what they say."""

import runpy
import sys
from pathlib import Path

import pytest

import braid_attn as braid
from reference import BOUND

EXAMPLES = Path(__file__).parents[2] / "examples"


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


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_runs_as_a_program(path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(path)])
    runpy.run_path(str(path), run_name="__main__")
    assert "e-0" in capsys.readouterr().out
