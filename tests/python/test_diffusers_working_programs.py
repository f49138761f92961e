"""A diffusers program that works without `enable` works with it, and gives the same result."""

import copy
import pickle
from collections import Counter

import diffusers
import pytest
import torch
import transformers
from diffusers.guiders import AutoGuidance, PerturbedAttentionGuidance, SkipLayerGuidance
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from diffusers.hooks.smoothed_energy_guidance_utils import _apply_smoothed_energy_guidance_hook
from diffusers.models import attention_dispatch, attention_processor
from diffusers.models.autoencoders.autoencoder_kl_wan import WanAttentionBlock
from diffusers.models.transformers.transformer_flux import FluxAttention, FluxAttnProcessor
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import scaled_dot_product_attention as renamed_sdpa
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import braid_attn as braid
import other_models
import test_pipelines
import tiny_models
from braid_attn.compat import fallbacks, record_sdpa
from reference import error
from test_diffusers import attention_calls


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def enabled_copy(stock):
    subject = copy.deepcopy(stock)
    braid.diffusers.enable(subject)
    return subject


def with_fallbacks(run):
    before = Counter(fallbacks())
    return run(), Counter(fallbacks()) - before


def flux_layer(dim=8):
    return FluxAttention(16, heads=2, dim_head=dim, pre_only=True)


def tables(rows, dim=8):
    angles = torch.rand(rows, dim // 2).repeat_interleave(2, 1) * 6
    return angles.cos(), angles.sin()


# Calls that a fused layer leaves to the stock processor.


def in_float64():
    return flux_layer().double(), {"hidden_states": torch.randn(2, 5, 16).double()}


def with_a_wide_head():
    return flux_layer(640), {"hidden_states": torch.randn(2, 5, 16)}


def with_a_learned_mask():
    mask = torch.randn(1, 2, 5, 5, requires_grad=True)
    return flux_layer(), {"hidden_states": torch.randn(2, 5, 16), "attention_mask": mask}


def with_learned_tables():
    cos, sin = (table.requires_grad_() for table in tables(5))
    return flux_layer(), {"hidden_states": torch.randn(2, 5, 16), "image_rotary_emb": (cos, sin)}


def with_one_rotation_for_all_rows():
    return flux_layer(), {"hidden_states": torch.randn(2, 5, 16), "image_rotary_emb": tables(1)}


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (in_float64, "the dtype is torch.float64"),
        (with_a_wide_head, "a head dim is above 512"),
        (with_learned_tables, "a table of RoPE needs a gradient"),
        (with_one_rotation_for_all_rows, "a table of RoPE has other rows or samples than its input"),
    ],
)
@torch.enable_grad()
def test_a_fused_layer_steps_aside(make, reason):
    stock, inputs = make()
    learned = [x for x in torch.utils._pytree.tree_leaves(inputs) if x.requires_grad]

    def run(layer):
        out = layer(**inputs)
        return out, torch.autograd.grad(out.square().sum(), [*learned, *layer.parameters()])

    got, counts = with_fallbacks(lambda: run(enabled_copy(stock)))
    torch.testing.assert_close(got, run(stock), rtol=0, atol=0)
    assert counts == {reason: 1}


@torch.enable_grad()
def test_a_fused_layer_gives_the_gradient_of_its_mask():
    stock, inputs = with_a_learned_mask()

    def run(layer):
        return torch.autograd.grad(layer(**inputs).square().sum(), inputs["attention_mask"])

    got, counts = with_fallbacks(lambda: run(enabled_copy(stock)))
    torch.testing.assert_close(got, run(stock))
    assert not counts


@pytest.mark.parametrize("make", [tiny_models.qwen_image, tiny_models.wan, other_models.hunyuan_video_15])
def test_a_whole_model_in_float64(make):
    stock = make().to("cpu", torch.float64)
    assert torch.equal(enabled_copy(stock)(), stock())


def test_shapes_are_inferred_on_the_meta_device():
    layer = enabled_copy(flux_layer().to("meta"))
    assert layer(torch.empty(2, 5, 16, device="meta")).shape == (2, 5, 16)


# Broadcasting.


@pytest.mark.parametrize(
    "shape", [(26, 26), (1, 26), (26, 1), (2, 26), (2, 26, 26), (1, 1, 26), (2, 1, 1, 1)]
)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_mask_broadcasts_as_in_torch(shape, dtype):
    stock, x = flux_layer(), torch.randn(2, 26, 16)
    mask = torch.rand(shape) < 0.8 if dtype == torch.bool else torch.randn(shape)
    got, counts = with_fallbacks(lambda: enabled_copy(stock)(x, attention_mask=mask))
    assert error(got, stock(x, attention_mask=mask)) < 1e-5
    assert not counts


@pytest.mark.parametrize(("videos", "prompts"), [(2, 1), (1, 2)])
@torch.enable_grad()
def test_one_sample_broadcasts_to_all(videos, prompts):
    stock = tiny_models.wan().model.blocks[0].attn2
    inputs = [torch.randn(count, 6, tiny_models.WIDTH, requires_grad=True) for count in (videos, prompts)]

    def run(layer):
        out = layer(*inputs)
        return out, torch.autograd.grad(out.square().sum(), inputs)

    got, counts = with_fallbacks(lambda: run(enabled_copy(stock)))
    torch.testing.assert_close(got, run(stock), rtol=1e-4, atol=1e-5)
    assert not counts


def test_one_prompt_for_two_videos():
    pipeline, sample = test_pipelines.built(test_pipelines.wan)
    prompts = {name: torch.randn(1, 6, 24) for name in ("prompt_embeds", "negative_prompt_embeds")}
    want = sample(**prompts, num_videos_per_prompt=2, output_type="latent")
    braid.diffusers.enable(pipeline)
    got, counts = with_fallbacks(lambda: sample(**prompts, num_videos_per_prompt=2, output_type="latent"))
    assert len(got) == 2
    assert error(got, want) < 1e-5
    assert not counts


@pytest.mark.parametrize("make", [tiny_models.flux, other_models.flux2])
def test_a_prompt_of_no_rows(make):
    stock = make()
    stock.inputs["encoder_hidden_states"] = stock.inputs["encoder_hidden_states"][:, :0]
    stock.inputs |= {"txt_ids": stock.inputs["txt_ids"][:0], "joint_attention_kwargs": None}
    assert error(enabled_copy(stock)(), stock()) < 1e-5


@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (2, 5)])
@pytest.mark.parametrize(
    "change", [lambda x: x, lambda x: x.T.clone(memory_format=torch.contiguous_format).T, torch.Tensor.double]
)
def test_empty_inputs_and_tables_that_differ_in_layout(shape, change):
    stock, x = tiny_models.wan().model.blocks[0].attn1, torch.randn(*shape, tiny_models.WIDTH)
    cos, sin = tables(shape[1], tiny_models.DIM)
    rope = cos[None, :, None], change(sin)[None, :, None]
    got, counts = with_fallbacks(lambda: enabled_copy(stock)(x, rotary_emb=rope))
    torch.testing.assert_close(got, stock(x, rotary_emb=rope), rtol=1e-4, atol=1e-5)
    assert not counts


# diffusers' guiders, hooks and tables of processors.

SKIPS = {
    "attention": LayerSkipConfig([0], "transformer_blocks", skip_ff=False),
    "scores": LayerSkipConfig([0], "transformer_blocks", False, True, False),
    "block": LayerSkipConfig([0], "transformer_blocks"),
}


def square_qwen_image():
    """diffusers' own skipping of its layers works only with as many rows of text as of image."""
    return tiny_models.qwen_image(text=16, image=(4, 4))


@pytest.mark.parametrize("make", [square_qwen_image, other_models.dit])
@pytest.mark.parametrize("skip", SKIPS)
def test_layers_can_be_skipped_before_and_after(make, skip):
    stock = make()
    early, late, usual = enabled_copy(stock), copy.deepcopy(stock), stock()
    for subject in (stock, early, late):
        apply_layer_skip(subject.model, SKIPS[skip])
    braid.diffusers.enable(late)
    want = stock()
    assert max(error(early(), want), error(late(), want)) < 1e-5 < error(usual, want)


@pytest.mark.parametrize(
    "guider",
    [
        lambda: SkipLayerGuidance(skip_layer_config=SKIPS["attention"], skip_layer_guidance_start=0.0),
        lambda: PerturbedAttentionGuidance(perturbed_guidance_layers=[0], perturbed_guidance_start=0.0),
        lambda: AutoGuidance(auto_guidance_config=SKIPS["attention"], dropout=1.0),
    ],
)
def test_a_guider_adds_and_removes_its_hooks(guider):
    def predictions(subject):
        guidance, found = guider(), []
        guidance.set_state(step=1, num_inference_steps=10, timestep=torch.tensor(900))
        for _ in range(guidance.num_conditions):
            guidance.prepare_models(subject.model)
            found.append(subject())
            guidance.cleanup_models(subject.model)
        return torch.stack(found)

    stock = square_qwen_image()
    subject, want = enabled_copy(stock), predictions(stock)
    assert error(predictions(subject), want) < 1e-5 < error(want[-1], want[0])
    assert attention_calls(subject) == (2, 0)


def blur_queries(model):
    _apply_smoothed_energy_guidance_hook(model, diffusers.SmoothedEnergyGuidanceConfig([0]), 1.0)


def reuse_attention(model):
    config = diffusers.PyramidAttentionBroadcastConfig(2, current_timestep_callback=lambda: 500)
    diffusers.apply_pyramid_attention_broadcast(model, config)


@pytest.mark.parametrize("hook", [blur_queries, reuse_attention])
def test_other_hooks_work_before_and_after(hook):
    def second_step(subject):
        subject.model(**subject.inputs | {"hidden_states": -subject.inputs["hidden_states"]})
        return subject()

    stock = square_qwen_image()
    early, late, usual = enabled_copy(stock), copy.deepcopy(stock), stock()
    for subject in (stock, early, late):
        hook(subject.model)
    braid.diffusers.enable(late)
    want = second_step(stock)
    assert max(error(second_step(early), want), error(second_step(late), want)) < 1e-5 < error(usual, want)


def test_layers_stay_on_braid_whatever_processors_they_are_given():
    stock = other_models.unet()
    subject = pickle.loads(pickle.dumps(enabled_copy(stock)))
    want, (_, calls) = stock(), attention_calls(stock)
    subject.model.set_default_attn_processor()  # It checks their classes, and sets ones that call no SDPA.
    assert attention_calls(subject) == (0, 0)
    subject.model.set_attn_processor(given := attention_processor.AttnProcessor2_0())
    assert attention_calls(subject) == (calls, 0)
    assert error(subject(), want) < 1e-5

    layer = subject.model.mid_block.attentions[0].transformer_blocks[0].attn1
    layer.processor = attention_processor.PAGIdentitySelfAttnProcessor2_0()  # As the PAG pipelines set it.
    assert attention_calls(subject) == (calls, 0)
    layer.processor = given
    braid.diffusers.disable(subject)
    assert set(subject.model.attn_processors.values()) == {given}
    assert type(layer) is attention_processor.Attention


def test_a_fused_layer_is_fused_again_with_a_new_processor_of_its_class():
    subject = enabled_copy(tiny_models.flux())
    processors = subject.model.attn_processors
    subject.model.set_attn_processor({name: each.__class__() for name, each in processors.items()})
    assert attention_calls(subject) == (3, 0)
    subject.model.set_attn_processor(FluxAttnProcessor())
    assert {type(each).__name__ for each in subject.model.attn_processors.values()} == {"FluxProcessor"}


def test_a_backend_set_on_a_fused_model_holds_after_disable():
    subject = enabled_copy(tiny_models.flux())
    with attention_dispatch.attention_backend("native"):  # Some versions also change the default.
        subject.model.set_attention_backend("_native_math")
    assert attention_calls(subject) == (3, 0)
    braid.diffusers.disable(subject)
    assert {each._attention_backend for each in subject.model.attn_processors.values()} == {"_native_math"}


class InsistsOnMath:
    _attention_backend = None

    def __call__(self, attn, hidden_states, *_):
        if self._attention_backend != "_native_math":
            raise ValueError("needs its backend")
        x = hidden_states.unflatten(-1, (2, -1))
        return attention_dispatch.dispatch_attention_fn(x, x, x, backend=self._attention_backend)


def test_a_processor_keeps_the_backend_that_it_insists_on():
    layers, x = torch.nn.ModuleList([flux_layer(), flux_layer()]), torch.randn(2, 5, 16)
    layers[0].set_processor(InsistsOnMath())
    layers[0].set_attention_backend("_native_math")
    want = layers[0](x)
    with pytest.warns(UserWarning, match="InsistsOnMath"):
        report = braid.diffusers.enable(layers)
    assert report.untouched == {"0": "InsistsOnMath is written for the _native_math backend"}
    assert torch.equal(layers[0](x), want)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_fused", [True, False])
def test_a_mask_of_flex_attention_goes_to_that_backend(is_fused):
    stock, x = flux_layer(16), torch.randn(2, 8, 16)
    if not is_fused:
        stock.set_processor(type("Other", (type(stock.processor),), {})())
    layer, mask = enabled_copy(stock), create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 8, 8, device="cpu")
    for each in (stock, layer):
        each.set_attention_backend("flex")
    got, counts = with_fallbacks(lambda: layer(x, attention_mask=mask))
    assert torch.equal(got, stock(x, attention_mask=mask))
    assert counts == {"the mask is one of flex attention": 1}


# Layers without a processor.


def attend(x):
    return renamed_sdpa(x, x, x)


class Checkpointed(torch.nn.Module):
    """It reaches torch's function through another, and under another name."""

    def forward(self, x):
        return checkpoint(attend, x.sin(), use_reentrant=False)


class Interrupted(torch.nn.Module):
    def forward(self, x):
        attend(x)
        raise KeyboardInterrupt


def vae_block():
    return tiny_models.randomised(WanAttentionBlock(8)), torch.randn(1, 8, 2, 3, 4)


def torchs_layer():
    return torch.nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0), torch.randn(5, 2, 8)


@pytest.mark.parametrize("make", [vae_block, torchs_layer, lambda: (Checkpointed(), torch.randn(1, 2, 5, 8))])
@torch.enable_grad()
def test_a_layer_without_a_processor(make):
    stock, x = make()
    x.requires_grad_()

    def run(layer):
        out = layer(x)
        return out, torch.autograd.grad(out.sin().sum(), x)

    layer = pickle.loads(pickle.dumps(enabled_copy(stock)))
    with record_sdpa() as calls:
        torch.testing.assert_close(run(layer), run(stock), rtol=1e-4, atol=1e-5)
    assert {call.on_braid for call in calls} == {True}
    braid.diffusers.disable(layer)
    assert list(map(type, layer.modules())) == list(map(type, stock.modules()))


def test_hooks_that_hold_a_layers_forward_do_not_bypass_braid():
    layer, x = vae_block()
    diffusers.hooks.HookRegistry(layer).register_hook(diffusers.hooks.ModelHook(), "any")
    braid.diffusers.enable(layer)
    assert attention_calls(lambda: layer(x)) == (1, 0)


def test_a_layer_whose_class_has_since_been_derived_from_can_be_disabled():
    layer, x = torch.nn.MultiheadAttention(8, 2), torch.randn(5, 2, 8)
    braid.diffusers.enable(layer)
    parametrize.register_parametrization(layer, "in_proj_weight", torch.nn.Tanh())
    for change, calls in ((braid.diffusers.disable, (0, 1)), (braid.diffusers.enable, (1, 0))):
        change(layer)
        assert attention_calls(lambda: layer(x, x, x, need_weights=False)) == calls


def test_an_interrupt_leaves_no_mode_behind():
    layer, x = enabled_copy(Interrupted()), torch.randn(1, 2, 5, 8)
    with pytest.raises(KeyboardInterrupt):
        layer(x)
    assert attention_calls(lambda: attend(x)) == (0, 1)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_text_encoder_runs_on_braid_if_it_calls_sdpa_and_stays_exact(implementation):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.CLIPTextConfig(**sizes, attn_implementation=implementation)
    encoder, tokens = transformers.CLIPTextModel(config).eval(), torch.randint(99, (2, 7))
    want = encoder(tokens)[0]
    pipeline = type("Pipeline", (), {"components": {"transformer": flux_layer(), "text_encoder": encoder}})
    report = braid.diffusers.enable(pipeline, precision="8bit")
    assert list(report.plain.values()) == ["it attends without a processor"] * (implementation == "sdpa")
    assert attention_calls(lambda: encoder(tokens)) == (len(report.plain), 0)
    assert error(encoder(tokens)[0], want) < 1e-5


@pytest.mark.slow
@torch.enable_grad()
def test_unfused_layers_compile_as_one_graph_under_checkpointing():
    def gradient(run, weight):
        return torch.autograd.grad(run().square().sum(), weight)[0]

    stock = other_models.dit()
    subject = enabled_copy(stock)
    subject.model.enable_gradient_checkpointing()
    subject.model.compile(fullgraph=True, backend="aot_eager")
    got, want = (gradient(each, each.model.pos_embed.proj.weight) for each in (subject, stock))
    assert error(got, want) < 3e-5
    assert attention_calls(subject) == (2, 0)

    layer, x = vae_block()
    want, layer = gradient(lambda: layer(x), layer.to_qkv.weight), enabled_copy(layer)
    compiled = torch.compile(
        lambda: checkpoint(layer, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    assert error(gradient(compiled, layer.to_qkv.weight), want) < 3e-5
    assert attention_calls(compiled) == (1, 0)
