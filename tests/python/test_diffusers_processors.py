"""The fused processors of the models that other test files do not build, in each of their modes."""

import functools

import pytest
import torch

import braid_attn as braid
from braid_attn.compat import fallbacks
from reference import error
from test_diffusers import attention_calls
from test_diffusers_sparse import from_recipe

LTX2 = "LTX2VideoTransformer3DModel"


def subject_of(name, inputs=dict, **config):
    subject = from_recipe(name, **config)
    subject.inputs |= inputs()
    return subject


def guided(mask):
    return lambda: {"spatio_temporal_guidance_blocks": [0], "perturbation_mask": torch.tensor(mask)}


MODELS = {
    "FLUX3": ("Flux3Transformer2DModel", {}),
    "MiniMax-H3-Image": ("MiniMaxH3ImageTransformer2DModel", {}),
    "LTX-2": (LTX2, {}),
    "LTX-2, split and gated": (LTX2, {"rope_type": "split", "gated_attn": True, "audio_gated_attn": True}),
    "LTX-2, one sample perturbed": (LTX2, {"perturbed_attn": True, "inputs": guided([1.0, 0.0])}),
    "LTX-2, all perturbed": (
        LTX2,
        {"perturbed_attn": True, "gated_attn": True, "inputs": guided([0.0, 0.0])},
    ),
    "Kandinsky 5": ("Kandinsky5Transformer3DModel", {}),
    "Kandinsky 6": ("Kandinsky6Transformer3DModel", {"ca_rope": True}),
    "SkyReels, causal": ("SkyReelsV2Transformer3DModel", {"num_frame_per_block": 2}),
    "Cosmos": ("CosmosTransformer3DModel", {}),
}


def assert_fused(subject, run, bound):
    want, before = run(), fallbacks()
    report = braid.diffusers.enable(subject.model)
    assert (bool(report.fused), bool(report.blocks), report.plain, report.stock) == (True, True, {}, {})
    assert error(run(), want) < bound
    assert fallbacks() == before


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("autocast", "bound"), [(False, 1e-4), (True, 3e-2)])
@torch.no_grad()
def test_a_model_is_fused_and_matches_stock(bf16, name, autocast, bound, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    kind, options = MODELS[name]
    subject = subject_of(kind, **options).to(bf16.device, torch.float32)
    if autocast and "perturbation_mask" in subject.inputs:  # Autocast does not cast it.
        subject.inputs["perturbation_mask"] = subject.inputs["perturbation_mask"].bfloat16()
    with torch.autocast(bf16.device, bf16.dtype, enabled=autocast):
        assert_fused(subject, subject, bound)


@torch.no_grad()
def test_qwen_image_21_fills_its_cache_and_attends_to_it():
    module = pytest.importorskip("diffusers.models.transformers.transformer_qwenimage21")
    subject = subject_of("QwenImage21Transformer2DModel")

    def run():
        step = functools.partial(
            subject.model,
            **subject.inputs,
            kv_cache=module.QwenImage21KVCache(len(subject.model.transformer_blocks)),
        )
        return torch.cat([step(kv_cache_mode=mode).sample.flatten() for mode in ("extract", "cached")])

    assert_fused(subject, run, 1e-5)
    assert attention_calls(run)[1] == 0
