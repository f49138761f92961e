"""`enable` serves every model, and keeps working whatever else is done to one."""

import copy
import pickle

import pytest
import torch
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from diffusers.models import attention_processor
from diffusers.models.autoencoders.autoencoder_kl_wan import WanAttentionBlock

import braid_attn as braid
import other_models
import tiny_models
from conftest import NEEDS_GPU
from reference import error
from test_diffusers import attention_calls
from test_diffusers_sparse import from_recipe

FUSED = [*tiny_models.STOCK, *other_models.FUSED]
PLAIN = [*other_models.PLAIN, tiny_models.flux_with_an_ip_adapter]
FAMILIES = [
    tiny_models.flux,
    other_models.flux2,
    tiny_models.qwen_image,
    tiny_models.z_image,
    tiny_models.wan,
    tiny_models.hunyuan_video,
    other_models.cogvideox,
    other_models.lumina2,
]
on_each_family = pytest.mark.parametrize("make", FAMILIES)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def assert_on_braid(run, want):
    ours, torchs = attention_calls(run)
    assert (ours > 0, torchs) == (True, 0)
    torch.testing.assert_close(run(), want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
@pytest.mark.parametrize("make", FUSED + PLAIN)
def test_matches_stock_and_is_restored(make, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    subject = make().to(device, torch.float32)
    model = subject.model
    layers = [layer for layer in model.modules() if hasattr(layer, "processor")]
    before, keys, want = [layer.processor for layer in layers], list(model.state_dict()), subject()
    report = braid.diffusers.enable(subject)
    assert not report.untouched
    assert report.fused if make in FUSED else report.plain
    assert braid.diffusers.enable(subject) == report
    assert list(model.state_dict()) == keys
    assert_on_braid(subject, want)
    braid.diffusers.disable(subject)
    assert all(layer.processor is processor for layer, processor in zip(layers, before, strict=True))
    assert torch.equal(subject(), want)


@pytest.mark.parametrize("make", [*other_models.FUSED, other_models.pixart])
def test_gradients_under_checkpointing(make):
    subject = make()
    subject.model.enable_gradient_checkpointing()

    def gradients():
        with torch.enable_grad():
            found = torch.autograd.grad(
                subject().square().sum(), subject.parameters(), materialize_grads=True
            )
        return torch.cat([x.flatten() for x in found])

    want = gradients()
    braid.diffusers.enable(subject)
    assert error(gradients(), want) < 3e-5


@on_each_family
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_enabled_and_can_be_disabled_alone(make, clone):
    subject = make()
    want = subject()
    braid.diffusers.enable(subject)
    other = clone(subject)
    assert_on_braid(other, want)
    braid.diffusers.disable(other)
    assert torch.equal(other(), want)
    assert_on_braid(subject, want)


def add_lora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["to_q", "to_v", "add_k_proj"], init_lora_weights=False)
    model.add_adapter(config)


class RoundedLinear(torch.nn.Module):
    """As quantised layers do, it keeps integers and has no weight to read."""

    def __init__(self, linear):
        super().__init__()
        self.register_buffer("codes", (linear.weight * 256).round().to(torch.int16))

    def forward(self, x):
        return x @ self.codes.T.to(x.dtype) / 256


def quantise(model):
    for layer in [layer for layer in model.modules() if hasattr(layer, "to_k")]:
        layer.to_k = RoundedLinear(layer.to_k)


def store_in_fp8(model):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


def offload_sequentially(model):
    pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))


def offload_leaves(model):
    pytest.importorskip("accelerate")
    model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")


def fuse_projections(model):
    if not hasattr(model, "fuse_qkv_projections"):
        pytest.skip("it has no such method")
    model.fuse_qkv_projections()


@on_each_family
@pytest.mark.parametrize(
    "change", [add_lora, quantise, store_in_fp8, offload_sequentially, offload_leaves, fuse_projections]
)
def test_other_changes_to_a_model_work_before_and_after(make, change):
    subjects = [make()]
    subjects += [copy.deepcopy(subjects[0]) for _ in range(2)]
    stock, early, late = subjects
    braid.diffusers.enable(early)
    for subject in subjects:
        torch.manual_seed(1)
        change(subject.model)
    braid.diffusers.enable(late)
    assert_on_braid(early, stock())
    assert_on_braid(late, stock())


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("make", other_models.FUSED + PLAIN)
def test_compiles_as_one_graph_apart_from_a_stock_model(make):
    stock = make()
    subject, want = copy.deepcopy(stock), stock()
    braid.diffusers.enable(subject)
    for each in (stock, subject):
        for layer in each.model.modules():
            if hasattr(layer, "processor"):
                layer.compile(fullgraph=True, backend="eager")
    with torch._dynamo.config.patch(cache_size_limit=32):
        assert torch.equal(stock(), want)
        subject()
        assert_on_braid(subject, want)


def test_an_ip_adapter_can_come_and_go():
    subject = tiny_models.flux()
    stock, want = copy.deepcopy(subject), subject()
    braid.diffusers.enable(subject)
    weights = {
        f"{block}.{name}.{kind}": torch.randn(shape)
        for block in range(2)
        for name in ("to_k_ip", "to_v_ip")
        for kind, shape in (("weight", (tiny_models.WIDTH, 24)), ("bias", (tiny_models.WIDTH,)))
    }
    projection = {
        "proj.weight": torch.randn(96, 8),
        "proj.bias": torch.randn(96),
        "norm.weight": torch.ones(24),
        "norm.bias": torch.ones(24),
    }
    embeds = torch.randn(2, 1, 8)
    for each in (stock, subject):
        each.model._load_ip_adapter_weights(
            {"ip_adapter": weights, "image_proj": projection}, low_cpu_mem_usage=False
        )

    def run(each):
        each.inputs["joint_attention_kwargs"] = {"ip_adapter_image_embeds": [embeds]}
        return each()

    assert_on_braid(lambda: run(subject), run(stock))
    report = braid.diffusers.enable(subject)
    assert (len(report.fused), len(report.plain)) == (1, 2)
    for processor in subject.model.attn_processors.values():
        processor.scale = [0.0]
    braid.diffusers.disable(subject)
    assert torch.equal(run(subject), want)


def test_a_plain_layer_ignores_diffusers_backend_until_it_is_disabled():
    subject = from_recipe("OvisImageTransformer2DModel")
    want = subject()
    assert "transformer_blocks.0.attn" in braid.diffusers.enable(subject.model).plain
    layer = subject.model.transformer_blocks[0].attn
    layer.set_attention_backend("flex")
    assert_on_braid(subject, want)
    braid.diffusers.disable(subject)
    assert layer.processor._attention_backend == "flex"


def test_a_plain_layer_keeps_perturbed_attention_guidance():
    subject = other_models.dit()
    unguided = subject()
    apply_layer_skip(subject.model, LayerSkipConfig([0], "transformer_blocks", False, True, False))
    want = subject()
    braid.diffusers.enable(subject)
    assert error(subject(), want) < 1e-5 < error(unguided, want)


def test_the_report_says_what_was_left_alone_and_why():
    subject = tiny_models.hunyuan_video()
    odd = torch.nn.ModuleDict(
        {
            "wide": attention_processor.Attention(8, heads=1, dim_head=640),
            "naive": attention_processor.Attention(8, processor=attention_processor.AttnProcessor()),
            "own": WanAttentionBlock(8),
        }
    )
    pipeline = type(
        "Pipeline",
        (),
        {"components": {"transformer": subject.model, "vae": odd, "text": torch.nn.Linear(1, 1)}},
    )
    assert str(braid.diffusers.enable(pipeline)).splitlines() == [
        "Fused: 3",
        "  transformer.transformer_blocks.*.attn x 2: in place of HunyuanVideoAttnProcessor2_0",
        "  transformer.single_transformer_blocks.*.attn: in place of HunyuanVideoAttnProcessor2_0",
        "Plain: 2",
        "  transformer.context_embedder.token_refiner.refiner_blocks.*.attn: "
        "AttnProcessor2_0 has no fused form",
        "  vae.own: it attends without a processor",
        "Left alone: 3",
        "  vae.wide: its head dim is 640, and Braid takes up to 512",
        "  vae.naive: AttnProcessor calls neither torch's attention nor diffusers' dispatcher",
        "  text: it has no layer that calls torch's attention",
    ]
