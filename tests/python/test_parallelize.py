"""A parallelized model equals the stock one in one process."""

import copy
import dataclasses
from collections import ChainMap

import diffusers
import pytest
import torch
import torch.distributed as dist
from diffusers.hooks.smoothed_energy_guidance_utils import _apply_smoothed_energy_guidance_hook
from diffusers.models.attention_dispatch import dispatch_attention_fn

import braid_attn as braid
import ranks
import tiny_models
from braid_attn.diffusers import Gather, Plan, Split
from reference import error
from tiny_models import STOCK, STOCK_EQUIVALENTS

MESHES = [(1, 2), (3, 1), (2, 2)]
SKIP_SCORES = diffusers.LayerSkipConfig([0], skip_attention=False, skip_attention_scores=True, skip_ff=False)
each_model = pytest.mark.parametrize("make", [*STOCK, *STOCK_EQUIVALENTS], ids=lambda make: make.__name__)


def seeded(make, **sizes):
    torch.manual_seed(0)
    return make(**sizes)


def gradients_of(subject, *outs):
    loss = sum((out.float() * torch.linspace(-1, 1, len(out), device=out.device).sin()).sum() for out in outs)
    return torch.autograd.grad(loss, subject.parameters(), materialize_grads=True)


def averaged(gradients):
    flat = torch.cat([gradient.flatten().float() for gradient in gradients])
    dist.all_reduce(flat)
    parts = (flat / dist.get_world_size()).split([gradient.numel() for gradient in gradients])
    return [part.view(gradient.shape) for part, gradient in zip(parts, gradients, strict=True)]


def assert_same_gradients(got, want):
    """A gradient that is tiny beside the others is mostly rounding."""
    assert error(*(torch.cat([x.flatten() for x in each]) for each in (got, want))) < 1e-5
    floor = max(x.norm() for x in want) / 100
    for mine, true in zip(got, want, strict=True):
        assert (mine - true).norm() <= 1e-5 * max(true.norm(), floor)


def one_process(make, **sizes):
    """Nunchaku's layout runs only on Braid, and another test compares it with its stock equivalent."""
    subject = seeded(make, **sizes)
    if make in STOCK_EQUIVALENTS:
        braid.diffusers.enable(subject)
    return subject


def results_of_one_process(makes, sizes):
    """The output and the gradients of each model, by its index. The ranks share this work."""
    own, shares = {}, [None] * dist.get_world_size()
    for index in range(dist.get_rank(), len(makes), len(shares)):
        stock = one_process(makes[index], **sizes)
        out = stock()
        own[index] = out.detach(), gradients_of(stock, out)
    dist.all_gather_object(shares, own)
    return ChainMap(*shares)


def check_models(makes, ring, ulysses, sizes):
    results = results_of_one_process(makes, sizes)
    for index, make in enumerate(makes):
        parallel = seeded(make, **sizes)
        braid.diffusers.parallelize(parallel, ring=ring, ulysses=ulysses)
        (want, gradients), got = results[index], parallel()
        assert error(got, want) < 1e-5, make.__name__
        assert_same_gradients(averaged(gradients_of(parallel, got)), gradients)
        with torch.inference_mode():
            assert error(parallel(), want) < 1e-5, make.__name__
    return len(makes)


def available():
    has_h3 = hasattr(diffusers, "MiniMaxH3Transformer3DModel")
    return [make for make in (*STOCK, *STOCK_EQUIVALENTS) if has_h3 or make is not tiny_models.minimax_h3]


@pytest.mark.parametrize(("ring", "ulysses"), MESHES)
def test_outputs_and_gradients_of_every_model(ring, ulysses):
    assert min(ranks.run(ring * ulysses, check_models, available(), ring, ulysses, {})) >= 17


@pytest.mark.parametrize("sizes", [{"text": 2}, {"image": (1, 1)}, {"text": 1, "image": (1, 1)}], ids=str)
def test_fewer_rows_than_ranks(sizes):
    makes = [make for make in available() if "z_image" not in make.__name__]  # It pads to 32 rows.
    assert min(ranks.run(3, check_models, makes, 3, 1, sizes)) >= 11


def check_a_batch_of_nunchakus_z_image():
    subject = seeded(tiny_models.nunchaku_z_image_with_fused_modules)
    subject.inputs = seeded(tiny_models.z_image).inputs
    braid.diffusers.parallelize(subject, ring=2)
    for _ in range(2):
        with pytest.raises(NotImplementedError, match="got 2 samples; expected 1"):
            subject()
        braid.diffusers.disable(subject)
    return True


def test_nunchakus_z_image_refuses_to_shard_a_batch():
    assert ranks.run(2, check_a_batch_of_nunchakus_z_image) == [True] * 2


def check_in_bf16(makes, ring, ulysses):
    for make in makes:
        exact, alone, parallel = (one_process(make).to("cuda", torch.bfloat16) for _ in range(3))
        exact = exact.to("cpu", torch.float32)
        if make not in STOCK_EQUIVALENTS:
            braid.diffusers.enable(alone)
            braid.diffusers.enable(parallel)  # Fused blocks round less than stock ones.
        braid.diffusers.parallelize(parallel, ring=ring, ulysses=ulysses)
        outs = [subject() for subject in (exact, alone, parallel)]
        found = [gradients_of(*pair) for pair in zip((exact, alone, parallel), outs, strict=True)]
        flat = [torch.cat([x.flatten().cpu() for x in each]) for each in (*found[:2], averaged(found[2]))]
        for want, one_gpu, got in ([out.cpu() for out in outs], flat):
            assert error(got, want) < 1.3 * error(one_gpu, want), make.__name__
    return len(makes)


@pytest.mark.parametrize(("ring", "ulysses"), [(2, 1), (1, 3), (2, 2)])
def test_over_nccl_every_model_is_as_near_to_fp32_as_on_one_gpu(gpu, ring, ulysses):
    assert min(ranks.run(ring * ulysses, check_in_bf16, available(), ring, ulysses, device=gpu.device)) >= 17


@torch.no_grad()
def check_fused_blocks():
    def run(subject):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            out = subject()
        return out, sum(event.name == "braid::activate" for event in profile.events())

    for make in (tiny_models.wan, tiny_models.flux):
        alone, early, late = (seeded(make) for _ in range(3))
        for subject in (alone, early):
            braid.diffusers.enable(subject)
        for subject in (early, late):
            braid.diffusers.parallelize(subject, ulysses=2)
        assert braid.diffusers.enable(late).stock == {}
        want, passes = run(alone)
        for out, its_passes in map(run, (early, late)):
            assert error(out, want) < 1e-5
            assert its_passes == passes > 0
    return True


def test_blocks_stay_fused_in_either_order():
    assert ranks.run(2, check_fused_blocks) == [True] * 2


@each_model
def test_enable_equals_stock(make):
    want, subject = seeded(STOCK_EQUIVALENTS.get(make, make))(), seeded(make)
    braid.diffusers.enable(subject)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert error(subject(), want) < 1e-5
    assert any(event.name.startswith("braid::") for event in profile.events())


@pytest.mark.parametrize(
    "make", [tiny_models.wan_from_an_image_with_a_timestep_for_each_row, tiny_models.minimax_h3]
)
def test_fused_projections(make):
    subject = seeded(make)
    want = subject()
    braid.diffusers.enable(subject)
    subject.model.fuse_qkv_projections()
    assert error(subject(), want) < 1e-5


def check_checkpointing(makes):
    for make in makes:
        stock, parallel = seeded(make), seeded(make)
        braid.diffusers.parallelize(parallel, ring=2)
        parallel.model.enable_gradient_checkpointing()
        other = seeded(make, text=1, image=(3, 3)).inputs
        got, want = (
            gradients_of(subject, subject(), dataclasses.replace(subject, inputs=other)())
            for subject in (parallel, stock)
        )
        assert_same_gradients(averaged(got), want)
    return True


def test_checkpointing_through_two_calls_of_different_sizes():
    makes = [tiny_models.flux, tiny_models.z_image, tiny_models.wan, tiny_models.hunyuan_video_from_an_image]
    assert ranks.run(2, check_checkpointing, makes) == [True] * 2


def check_pipeline():
    subject = seeded(tiny_models.flux)
    absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.FluxPipeline(scheduler=scheduler, transformer=subject.model, **absent)
    pipeline.set_progress_bar_config(disable=True)

    def sample(height):
        return pipeline(
            prompt_embeds=subject.inputs["encoder_hidden_states"],
            pooled_prompt_embeds=subject.inputs["pooled_projections"],
            height=height,
            width=48,
            num_inference_steps=2,
            output_type="latent",
            generator=torch.Generator().manual_seed(
                dist.get_rank() // 2
            ),  # Each pair makes its own pictures.
        ).images

    want = [sample(80), sample(48)]
    braid.diffusers.parallelize(pipeline, ulysses=2)
    return max(error(sample(height), each) for height, each in zip((80, 48), want, strict=True))


def test_two_pairs_of_ranks_each_run_a_pipeline():
    assert max(ranks.run(4, check_pipeline)) < 1e-5


def check_variations():
    subject = seeded(tiny_models.qwen_image)
    want = subject()
    compressed = seeded(tiny_models.qwen_image)
    braid.diffusers.parallelize(compressed, ulysses=2, transport="8bit")
    braid.diffusers.parallelize(subject, ulysses=2)
    with torch.no_grad():
        assert 1e-5 < error(compressed(), want) < 1e-2
        assert error(copy.deepcopy(subject)(), want) < 1e-5
        braid.diffusers.disable(subject)  # The stock processors then dispatch to Braid.
        assert error(subject(), want) < 1e-5
    return all(each._parallel_config is None for each in subject.model.attn_processors.values())


def test_8_bit_transport_a_copy_and_stock_processors():
    assert ranks.run(2, check_variations) == [True] * 2


def check_compiled(makes):
    for make in makes:
        subject = seeded(make)
        want = subject()
        braid.diffusers.parallelize(subject, ulysses=2)
        subject.model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
        with torch.no_grad():
            assert error(subject(), want) < 1e-5
    return True


@pytest.mark.slow
@pytest.mark.exhaustive
def test_blocks_compile_as_one_graph():
    assert (
        ranks.run(2, check_compiled, [tiny_models.flux, tiny_models.qwen_image, tiny_models.wan])
        == [True] * 2
    )


class Processor:
    _attention_backend = None
    _parallel_config = None

    def __call__(self, layer, x, mask):
        q, k, v = layer.qkv(x).unflatten(-1, (3, 2, 8)).unbind(2)
        settings = {"backend": self._attention_backend, "parallel_config": self._parallel_config}
        return dispatch_attention_fn(q, k, v, attn_mask=mask, scale=0.5, **settings).flatten(2)


class Layer(torch.nn.Module):
    def __init__(self, processor):
        super().__init__()
        self.qkv, self.processor = torch.nn.Linear(16, 48), processor

    def forward(self, x, mask=None):
        return x + self.processor(self, x, mask)


class Custom(torch.nn.Module):
    """Its layers share one processor, and the last runs whole."""

    def __init__(self):
        super().__init__()
        self.last = Layer(Processor())
        self.blocks = torch.nn.ModuleList(Layer(self.last.processor) for _ in range(2))

    def forward(self, tokens, mask):
        for block in self.blocks:
            tokens = block(tokens, mask)
        return self.last(tokens)


CUSTOM_PLAN = Plan(
    inputs={"": {"tokens": Split("rows")}},
    attention={"blocks.*": ("rows",)},
    outputs={"blocks.-1": Gather("rows")},
)


def check_custom_plan():
    model, tokens, mask = Custom(), torch.randn(2, 11, 16), torch.rand(2, 1, 1, 11) < 0.6
    want = model(tokens, mask)
    braid.diffusers.register_plan(Custom, CUSTOM_PLAN)
    braid.diffusers.parallelize(model, ring=3)
    with pytest.raises(NotImplementedError, match=r"attention_mask: is torch\.int64"):
        model(tokens, mask.long())
    assert error(model(tokens, mask), want) < 1e-5

    class Forgetful(Processor):
        def __call__(self, layer, x, mask):
            return Processor()(layer, x, None)

    model.blocks[1].processor = Forgetful()
    with pytest.raises(NotImplementedError, match=r"Forgetful of blocks\.1 would attend to one rank's keys"):
        model(tokens, mask)
    return True


def test_a_plan_of_the_users_own():
    assert ranks.run(3, check_custom_plan) == [True] * 3


def check_refusals():
    rank, subject = dist.get_rank(), seeded(tiny_models.qwen_image)
    want = subject()
    with pytest.raises(ValueError, match="ring: the value is 1 on shard 0 but 2 on shard 1"):
        braid.diffusers.parallelize(subject, ring=1 + rank)
    with pytest.raises(ValueError, match="divides the number of ranks, 2"):
        braid.diffusers.parallelize(subject, ring=3)
    braid.diffusers.parallelize(subject, ring=2)
    braid.diffusers.parallelize(torch.nn.Sequential(subject.model), ring=2)  # Wrapped, and a second time.
    with pytest.raises(ValueError, match="already parallelized"):
        braid.diffusers.parallelize(subject, ulysses=2)

    states = subject.inputs["hidden_states"]
    for name, other, text in [
        ("hidden_states", states[:, 1:], ": the shape is"),
        ("hidden_states", torch.randn_like(states), ": has other values on shard 1"),
        ("img_shapes", [[(1, 7, 5)]] * 2, r"\[0\]\[0\]\[1\]: the value is 5 on shard 0 but 7"),
    ]:
        subject()
        with pytest.raises(ValueError, match=name + text):
            subject.model(**{**subject.inputs, **({name: other} if rank else {})})
    return error(subject(), want)


def test_ranks_that_disagree_all_raise():
    assert max(ranks.run(2, check_refusals)) < 1e-5


@pytest.mark.parametrize(
    ("apply", "text"),
    [
        (
            lambda model: _apply_smoothed_energy_guidance_hook(
                model, diffusers.SmoothedEnergyGuidanceConfig([0]), 1.0
            ),
            "smoothed-energy",
        ),
        (lambda model: diffusers.apply_layer_skip(model, SKIP_SCORES), "perturbed-attention"),
    ],
)
def test_hooks_that_would_go_wrong_are_refused(apply, text):
    subject = seeded(tiny_models.qwen_image)
    apply(subject.model)
    braid.diffusers.parallelize(subject)
    with pytest.raises(NotImplementedError, match=text):
        subject()


def test_enable_alone_keeps_perturbed_attention():
    subject = seeded(tiny_models.qwen_image)
    unguided = subject()
    diffusers.apply_layer_skip(subject.model, SKIP_SCORES)
    want = subject()
    braid.diffusers.enable(subject)
    assert error(subject(), want) < 1e-5 < error(unguided, want)


def check_input_gradients():
    gradients = []
    for is_parallel in (False, True):
        subject = seeded(tiny_models.flux_with_an_ip_adapter)
        if is_parallel:
            braid.diffusers.parallelize(subject, ring=2, ulysses=2)
        leaves = [subject.inputs[name].requires_grad_() for name in ("hidden_states", "pooled_projections")]
        gradients.append(torch.autograd.grad(subject().square().sum(), leaves))
    return max(error(got, want) for want, got in zip(*gradients, strict=True))


def test_every_rank_gets_the_gradients_of_the_inputs_through_an_ip_adapter():
    assert max(ranks.run(4, check_input_gradients)) < 1e-5


def test_one_process_needs_no_group():
    subject = seeded(tiny_models.hunyuan_image)
    want = subject()
    with pytest.raises(ValueError, match="start with torchrun"):
        braid.diffusers.parallelize(subject, ulysses=2)
    braid.diffusers.parallelize(subject)
    assert error(subject(), want) < 1e-5


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"attention": {"layers.*": ("rows",)}}, r"has no layers\.\*"),
        ({"attention": {"blocks": ("rows",)}}, "blocks has no processor"),
        ({"inputs": {"": {"token": Split("rows")}}}, "takes no token"),
    ],
)
def test_a_plan_that_does_not_fit_changes_nothing(change, text):
    model = type("Unfit", (Custom,), {})()
    braid.diffusers.register_plan(type(model), dataclasses.replace(CUSTOM_PLAN, **change))
    with pytest.raises(NotImplementedError, match=text):
        braid.diffusers.parallelize(model)
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())


def test_bad_plans_and_models():
    with pytest.raises(ValueError, match=r"plan: uses \['row'\], which nothing splits"):
        dataclasses.replace(CUSTOM_PLAN, attention={"blocks.*": ("row",)})
    with pytest.raises(TypeError, match="attention: got str"):
        dataclasses.replace(CUSTOM_PLAN, attention={"blocks.*": "rows"})
    with pytest.raises(TypeError, match="plan: got dict"):
        braid.diffusers.register_plan(Custom, {})
    with pytest.raises(NotImplementedError, match="Linear has no plan"):
        braid.diffusers.parallelize(torch.nn.Linear(2, 2))
