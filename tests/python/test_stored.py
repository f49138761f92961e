"""What earlier releases stored still opens, and gives what it gave. stored/*/write.py made the files."""

from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

import braid_attn as braid
from reference import BOUND, BOUND_IN_8_BITS, assert_close

FOLDER = Path(__file__).parent / "stored" / "format1"
DIFFERENTIABLE = [
    *(f"{kind}attention" for kind in ("", "masked_", "ranged_", "varlen_", "local_")),
    *("norm_rope", "merge", "modulate", "gated_residual"),
]
EXACT = [*DIFFERENTIABLE, *(f"{name}_backward" for name in DIFFERENTIABLE), "distributed_attention"]
EIGHT_BIT = [f"{kind}_attention_8bit" for kind in ("masked", "ranged", "distributed")]
EIGHT_BIT_BOUND = 2 * BOUND_IN_8_BITS  # A few keys do not average out their rounding, as thousands do.


def load(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


def load_program(name):
    program = torch.export.load(FOLDER / f"{name}.pt2")
    return program, program.example_inputs[0]


def assert_as_released(got, name, bound=2 * BOUND[torch.bfloat16]):
    """Another processor, or a later kernel, may round otherwise."""
    for mine, released in zip(
        pytree.tree_leaves(got), pytree.tree_leaves(load("results")[name]), strict=True
    ):
        assert mine.shape == released.shape
        assert torch.equal(mine.isneginf().cpu(), released.isneginf())  # The LSE of a row with no key.
        assert_close(*(x.cpu().masked_fill(released.isneginf(), 0) for x in (mine, released)), bound)


@pytest.mark.parametrize("name", [*EXACT, "layer"])
def test_an_exported_program_gives_the_same(name):
    program, inputs = load_program(name)
    assert_as_released(program.module()(*inputs), name)


@pytest.mark.parametrize("name", EIGHT_BIT)
def test_an_exported_program_in_8_bits_runs_on_the_cpu(name):
    program, inputs = load_program(name)
    assert_as_released(program.module()(*inputs), name, EIGHT_BIT_BOUND)


@pytest.mark.usefixtures("eight_bit")
@pytest.mark.parametrize("name", EIGHT_BIT)
def test_an_exported_program_in_8_bits_runs(name):
    program, inputs = load_program(name)
    moved = [x.cuda() for x in inputs]
    if name != "masked_attention_8bit":
        moved[-1] = inputs[-1]  # The table of a RangeMask stays on the host.
    assert_as_released(program.module()(*moved), name, EIGHT_BIT_BOUND)


def test_a_pickled_mask_and_piece_give_the_same():
    stored = load("objects")
    streams = [braid.Stream(*stored["qkv"])]
    assert_as_released(braid.joint_attention(streams, mask=stored["RangeMask"]), "RangeMask")
    assert_as_released(braid.joint_attention(streams, past=[stored["KV"]]), "KV")


def test_a_pickled_cache_goes_on_as_it_would_have():
    stored = load("objects")
    streams, cache = [braid.Stream(*stored["qkv"])], stored["KVCache"]
    assert repr(cache) == "<KVCache of [2] pinned rows and [3, 5] others, window=2>"
    assert_as_released([braid.joint_attention(streams, past=cache, store=cache) for _ in range(3)], "KVCache")


def processors(model):
    return [module.processor for module in model.modules() if hasattr(module, "processor")]


@pytest.mark.parametrize("kind", ["fused", "plain"])
def test_a_pickled_model_is_still_enabled_and_can_be_disabled(kind):
    model, inputs = load(kind)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_as_released(model(**inputs).sample, kind, 1e-4)
    assert sum(event.name == "braid::attention" for event in profile.events()) >= 2
    braid.diffusers.disable(model)
    assert all(type(processor).__module__.startswith("diffusers.") for processor in processors(model))
    assert_as_released(model(**inputs).sample, kind, 1e-4)


@pytest.mark.parametrize("kind", ["fused", "plain"])
def test_a_pickled_model_keeps_each_layers_precision(kind):
    model, inputs = load(f"{kind}_8bit")
    notes = getattr(braid.diffusers.enable(model), kind).values()
    assert ["8 bits" in note for note in notes] == [True, False]
    braid.diffusers.enable(model, precision="exact")
    assert_as_released(model(**inputs).sample, kind, 1e-4)


@pytest.mark.parametrize("kind", ["fused", "plain"])
def test_a_pickled_model_runs_in_8_bits(eight_bit, kind):
    model, inputs = load(f"{kind}_8bit")
    with torch.autocast("cuda", eight_bit.dtype):
        got = model.cuda()(**{name: x.cuda() for name, x in inputs.items()}).sample
    assert_as_released(got, kind, EIGHT_BIT_BOUND)
