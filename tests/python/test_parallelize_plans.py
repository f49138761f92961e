"""Models that are parallelized by diffusers' own plans; additive masks, guidance and FirstBlockCache."""

import dataclasses
import functools

import diffusers
import pytest
import torch
import torch.distributed as dist
from diffusers.models._modeling_parallel import ContextParallelInput, ContextParallelOutput

import other_models
import ranks
import tiny_models
from braid_attn.diffusers import _diffusers_plan, parallelize
from reference import error
from test_diffusers_sparse import from_recipe
from test_parallelize import Layer, Processor, check_models, seeded

LTX2 = "LTX2VideoTransformer3DModel"


def named(name, make, *arguments, **options):
    made = functools.partial(make, *arguments, **options)
    made.__name__ = name
    return made


def recipe(name, **config):
    return named(name, from_recipe, name, **config)


def flux2_with_a_batch_of_ids():
    subject = other_models.flux2()
    subject.inputs |= {name: subject.inputs[name].expand(2, -1, -1) for name in ("img_ids", "txt_ids")}
    return subject


def ltx_video_from_an_image():
    subject = other_models.ltx_video()
    subject.inputs["timestep"] = torch.rand(2, 30)
    return subject


def ltx2(config, **inputs):
    subject = from_recipe(LTX2, num_layers=2, **config)
    subject.inputs |= {"timestep": torch.rand(2, 12), "audio_timestep": torch.rand(2), **inputs}
    subject.inputs["encoder_attention_mask"][0, 3:] = 0
    return subject


def with_additive_mask(make, hiding):
    subject = make()
    options = subject.inputs["joint_attention_kwargs"]
    options["attention_mask"] = torch.where(options["attention_mask"], 0.0, hiding)
    return subject


def models():
    makes = [
        other_models.flux2,
        flux2_with_a_batch_of_ids,
        other_models.ltx_video,
        ltx_video_from_an_image,
        other_models.hunyuan_video_15,
        named("-10000", with_additive_mask, tiny_models.flux_with_a_mask_and_hints, -10000.0),
        named("-inf", with_additive_mask, other_models.flux2, -torch.inf),
    ]
    if hasattr(diffusers, "PAN2Transformer3DModel"):  # An older diffusers lacks some of these.
        makes += [
            named("LTX-2", ltx2, {}),
            named("LTX-2, split RoPE", ltx2, {"rope_type": "split"}, isolate_modalities=True),
            named("LTX-2, guided", ltx2, {"perturbed_attn": True}, spatio_temporal_guidance_blocks=[1]),
            *map(
                recipe, ("ChronoEditTransformer3DModel", "HeliosTransformer3DModel", "PAN2Transformer3DModel")
            ),
            recipe("MiniMaxH3ImageTransformer2DModel"),
        ]
    return makes


@pytest.mark.parametrize(("ring", "ulysses"), [(1, 2), pytest.param(5, 1, marks=pytest.mark.exhaustive)])
def test_outputs_and_gradients(ring, ulysses):
    assert min(ranks.run(ring * ulysses, check_models, models(), ring, ulysses, {})) >= 7


@torch.no_grad()
def largest_error_on(device, makes):
    errors = []
    for make in makes:
        subject = seeded(make).to(device, torch.float32)
        want = subject()
        parallelize(subject, ulysses=2)
        errors.append(error(subject(), want))
    return max(errors)


def test_outputs_over_nccl(gpu):
    assert max(ranks.run(2, largest_error_on, gpu.device, models(), device=gpu.device)) < 1e-3


def check_inferred_layers():
    """As if Braid had never heard of these models."""
    _diffusers_plan._AMENDMENTS.clear()
    makes = [
        tiny_models.wan,
        other_models.ltx_video,
        tiny_models.minimax_h3,
        recipe("PAN2Transformer3DModel"),
    ]
    count = check_models(makes, 2, 1, {})

    for make, text in [
        (flux2_with_a_batch_of_ids, "has an attention_mask for all keys, and its _cp_plan does not say"),
        (named("LTX-2", ltx2, {}), "plan: a layer has|size of tensor"),
    ]:
        subject = seeded(make)
        parallelize(subject, ring=2)
        with pytest.raises((NotImplementedError, ValueError, RuntimeError), match=text):
            subject()
    return count


@pytest.mark.exhaustive
def test_the_layers_of_an_unknown_model_are_inferred_or_it_raises():
    if not hasattr(diffusers, "PAN2Transformer3DModel"):
        pytest.skip("this diffusers lacks some of the models")
    assert ranks.run(2, check_inferred_layers) == [4] * 2


class Own(diffusers.ModelMixin):
    """A user's model. `shift` has an entry for each row, or one for all."""

    _cp_plan = {  # noqa: RUF012
        "": {"hidden_states": ContextParallelInput(1, 3), "shift": ContextParallelInput(1, 3)},
        "out": ContextParallelOutput(1, 3),
    }

    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Layer(Processor()) for _ in range(2))
        self.out = torch.nn.Linear(16, 4)

    def forward(self, hidden_states, shift, mask=None):
        x = hidden_states + shift.view(len(shift), -1, 16)
        for block in self.blocks:
            x = block(x, mask)
        return self.out(x)


def check_refusals():
    flux2, ltx = other_models.flux2(), ltx2({}, video_self_attention_mask=torch.ones(2, 12, 12))
    kinds = diffusers.models.transformers.transformer_flux2
    for blocks, kind in (
        (flux2.model.transformer_blocks, kinds.Flux2KVAttnProcessor),
        (flux2.model.single_transformer_blocks, kinds.Flux2KVParallelSelfAttnProcessor),
    ):
        for block in blocks:
            block.attn.set_processor(kind())
    flux2.inputs |= {"kv_cache_mode": "extract", "num_ref_tokens": 5, "joint_attention_kwargs": None}
    for subject in (flux2, ltx):
        parallelize(subject, ulysses=2)
    return [ranks.outcome(subject) for subject in (flux2, ltx)]


@pytest.mark.exhaustive
def test_what_a_plan_cannot_divide_raises():
    if not hasattr(diffusers, "PAN2Transformer3DModel"):
        pytest.skip("this diffusers lacks some of the models")
    for of_flux2, of_ltx in ranks.run(2, check_refusals):
        assert of_flux2[1].startswith("model: Flux2KVAttnProcessor of")
        assert of_ltx[0] is NotImplementedError
        assert "mask" in of_ltx[1]


def check_own_model():
    model, x, bias = Own(), torch.randn(2, 11, 16), torch.zeros(2, 1, 1, 11)
    bias[0, ..., 2:7] = torch.finfo(bias.dtype).min
    shifts = torch.randn(2, 16), torch.randn(2, 11, 16)
    want = [model(x, shift, bias) for shift in shifts]
    parallelize(model, ulysses=2)
    for bad in (bias.index_fill(3, torch.tensor(9), -0.5), torch.full_like(bias, -1e4)):
        with pytest.raises(ValueError, match=r"^attention_mask: .* 0 for each visible key"):
            model(x, shifts[0], bad)
    with pytest.raises(NotImplementedError, match="attention_mask: requires a gradient"):
        model(x, shifts[0], bias.clone().requires_grad_())
    return max(error(model(x, shift, bias), each) for shift, each in zip(shifts, want, strict=True))


def test_a_users_cp_plan_and_a_bias_that_does_more_than_hide():
    assert max(ranks.run(2, check_own_model)) < 1e-5


def test_a_cp_plan_that_cannot_be_followed_is_refused():
    without_layers, with_a_list = Own(), Own()
    without_layers.blocks = torch.nn.ModuleList()
    with_a_list._cp_plan = {"": {"hidden_states": [ContextParallelInput(1)] * 2}}
    for model, text in ((without_layers, "no layer of self-attention"), (with_a_list, "a list of rules")):
        with pytest.raises(NotImplementedError, match=text):
            parallelize(model)
    if hasattr(diffusers, "HeliosTransformer3DModel"):
        with pytest.raises(NotImplementedError, match="is_amplify_history"):
            parallelize(from_recipe("HeliosTransformer3DModel", is_amplify_history=True))


@torch.no_grad()
def check_skip_layer_guidance():
    """diffusers exchanges text and image in a skipped block of FLUX, so it skips two."""
    of_most = [{}, {"skip_attention": False}]
    for make, fqn, blocks, skips in [
        (tiny_models.flux, "transformer_blocks", [0, 1], of_most),
        (tiny_models.wan, "blocks", [0], of_most),
        (other_models.ltx_video, "transformer_blocks", [1], of_most),
        (tiny_models.z_image, "layers", [0], [{"skip_ff": False}]),
    ]:
        stock, parallel = seeded(make), seeded(make)
        parallelize(parallel, ulysses=2)
        unguided = stock()
        for skip in skips:
            outs = []
            for subject in (stock, parallel):
                config = diffusers.LayerSkipConfig(blocks, fqn, **skip)
                guider = diffusers.SkipLayerGuidance(skip_layer_config=config, skip_layer_guidance_start=0)
                guider.set_state(step=1, num_inference_steps=10, timestep=torch.zeros(1))
                for _ in range(guider.num_conditions):
                    guider.prepare_models(subject.model)
                    outs.append(subject())
                    guider.cleanup_models(subject.model)
            assert error(outs[2], unguided) > 1e-3
            assert max(map(error, outs[3:], outs[:3])) < 1e-5
        assert error(parallel(), unguided) < 1e-5
    return True


@pytest.mark.exhaustive
def test_skip_layer_guidance():
    assert ranks.run(2, check_skip_layer_guidance) == [True] * 2


@torch.no_grad()
def check_first_block_cache(backend):
    """Only the last rows change, so each rank alone would decide otherwise than all together."""
    results = []
    for is_parallel in (False, True):
        subject, runs, outs = seeded(tiny_models.flux).to(backend.device, torch.float32), [], []
        if is_parallel:
            parallelize(subject, ulysses=dist.get_world_size())
        subject.model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.1))
        subject.model.transformer_blocks[1].ff.register_forward_hook(
            lambda *_, n=runs, o=outs: n.append(len(o))
        )
        states = subject.inputs["hidden_states"]
        for change in (0, 0.02, 0.1, 0.2, 0.4, 3, 3.01):
            inputs = subject.inputs | {
                "hidden_states": torch.cat([states[:, :-8], states[:, -8:] + change], 1)
            }
            with subject.model.cache_context("cond"):
                outs.append(dataclasses.replace(subject, inputs=inputs)())
        results.append((runs, torch.cat(outs)))
    (want_runs, want), (runs, got) = results
    assert runs == want_runs
    assert 1 < len(runs) < 6
    return error(got, want)


def test_first_block_cache_skips_what_one_device_skips(wired):
    assert max(ranks.run(3, check_first_block_cache, wired, device=wired.device)) < 1e-4
