"""Choosing the precision of a model's layers, and measuring what it costs."""

import copy
import pickle

import pytest
import torch
from diffusers.models.attention_processor import Attention
from torch.overrides import TorchFunctionMode

import braid_attn as braid
import other_models
import tiny_models
from braid_attn._ops import joint
from braid_attn._ops.problem import Problem
from reference import BOUND_IN_8_BITS, error

FAMILIES = [
    tiny_models.flux,
    tiny_models.qwen_image,
    tiny_models.wan,
    other_models.sd35,
    other_models.pixart,
]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def precisions_in(run):
    """Of each call. Those in 8 bits run exactly, so this works on any device."""
    found = []

    class Spy(TorchFunctionMode):
        __module__ = "braid_attn.tests"  # Layers leave their attention to the modes of other packages.

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if getattr(function, "overloadpacket", None) is torch.ops.braid.attention:
                problem = Problem(*args)
                found.append(problem.precision)
                args = problem._replace(precision="exact")
            return function(*args, **(kwargs or {}))

    with Spy():
        run()
    return found


@pytest.mark.parametrize("make", FAMILIES)
def test_all_layers_keep_their_precision_until_it_is_changed(make):
    subject = make()
    report = braid.diffusers.enable(subject, precision="8bit")
    assert all(why.endswith("; in 8 bits") for why in (report.fused | report.plain).values())
    assert braid.diffusers.enable(subject) == report
    assert set(precisions_in(pickle.loads(pickle.dumps(subject)))) == {"8bit"}
    braid.diffusers.disable(subject)
    braid.diffusers.enable(subject)
    assert set(precisions_in(subject)) == {"exact"}


def test_chosen_layers():
    subject = tiny_models.flux()
    braid.diffusers.enable(subject.model, precision={"*": "8bit", "transformer_blocks.0.*": "exact"})
    assert precisions_in(subject) == ["exact", "8bit", "8bit"]
    braid.diffusers.enable(subject.model, precision={"transformer_blocks.1.attn": "8bit"})
    assert precisions_in(subject) == ["exact", "8bit", "exact"]


def test_a_wide_head_stays_exact():
    layers = torch.nn.Sequential(*(Attention(8, heads=1, dim_head=dim) for dim in (128, 512)))
    report = braid.diffusers.enable(layers, precision="8bit")
    assert ["8 bits" in why for why in report.plain.values()] == [True, False]
    assert precisions_in(lambda: layers(torch.randn(1, 5, 8))) == ["8bit", "exact"]


@pytest.mark.parametrize(
    ("precision", "kind"),
    [("fp8", ValueError), ({"*": 8}, ValueError), ({"blocks.9": "8bit"}, ValueError), (8, TypeError)],
)
def test_a_bad_precision_leaves_the_model_alone(precision, kind):
    model = tiny_models.flux().model
    before = model.attn_processors
    with pytest.raises(kind, match=r"^precision: "):
        braid.diffusers.enable(model, precision=precision)
    assert model.attn_processors == before


@pytest.mark.slow
@pytest.mark.parametrize("make", [tiny_models.flux, other_models.dit])
def test_a_compiled_layer_follows_its_precision(make):
    subject, graphs = make(), []
    for layer in subject.model.modules():
        if hasattr(layer, "processor"):
            layer.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    braid.diffusers.enable(subject)
    subject()
    braid.diffusers.enable(subject, precision="8bit")
    subject()
    assert "8bit" not in graphs[0]
    assert "8bit" in graphs[-1]


@pytest.mark.parametrize("make", FAMILIES)
def test_measuring_names_each_layer_and_changes_nothing(eight_bit, make):
    subject = make().to(eight_bit.device, eight_bit.dtype)
    report = braid.diffusers.enable(subject)
    want, seen = subject(), []
    braid.diffusers.enable(subject, precision="8bit")
    errors = braid.measure_8bit_error(subject, lambda: seen.append(subject()))
    assert errors.keys() == (report.fused | report.plain).keys()
    assert all(0 < found < BOUND_IN_8_BITS for found in errors.values())
    assert torch.equal(seen[0], want)
    assert 0 < error(subject(), want) < BOUND_IN_8_BITS


def test_measuring_a_model_of_ones_own_reports_each_layers_worst_call(monkeypatch):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return braid.attention(x, x, x, causal=True)

    noise = iter([0.1, 0.2, 0.3, 0.05])
    run = joint.run

    def with_known_errors(given):
        [out] = run(given._replace(precision="exact"))
        return [out * (1 + next(noise)) if given.precision == "8bit" else out]

    monkeypatch.setattr(joint, "run", with_known_errors)
    model, x = torch.nn.Sequential(Layer(), Layer()), torch.randn(1, 9, 2, 8)
    before = copy.deepcopy(model)
    assert braid.measure_8bit_error(model, lambda: model(model(x))) == pytest.approx(
        {"0": 0.3, "1": 0.2}, 1e-5
    )
    assert vars(model[0]) == vars(before[0])


def test_measuring_sees_the_norms_fused(monkeypatch):
    subject, run, calls = tiny_models.flux(), joint.run, []
    monkeypatch.setattr(
        joint, "run", lambda given: calls.append(given) or run(given._replace(precision="exact"))
    )
    braid.diffusers.enable(subject)
    braid.measure_8bit_error(subject, subject)
    assert calls
    assert all(given.tables[0] is not None for given in calls)


def test_measuring_a_stock_model_says_what_to_do():
    subject = tiny_models.flux()
    with pytest.raises(ValueError, match=r"^step: .*braid.diffusers.enable"):
        braid.measure_8bit_error(subject, subject)
