"""The row-wise work of whole blocks, after `enable`."""

import copy
import functools
import importlib
import pickle
from collections import Counter, defaultdict

import diffusers
import pytest
import torch
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch._dynamo.testing import CompileCounter
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

import braid_attn as braid
import tiny_models
from block_tools import double_input, enabled, fused_passes, peak_bytes, profiled
from braid_attn.diffusers._blocks import _check, _models, _operations
from reference import error

FAMILIES = [
    tiny_models.wan,
    tiny_models.flux,
    tiny_models.qwen_image,
    tiny_models.z_image,
    tiny_models.minimax_h3,
]
MOVE_NOTHING = {
    "chunk",
    "flatten",
    "slice",
    "unsqueeze",
    "linear",
    "dropout",
    "empty",
    "new_empty",
    "as_strided",
    "alias",
}


def blocks_of(model):
    return {
        path: block for path, block in model.named_modules() if _models.name_of(type(block)) in _models.BLOCKS
    }


def calls_of_blocks(subject):
    """By the name of each class: a block, its arguments and its options."""
    calls = {}
    for block in blocks_of(subject.model).values():
        block.register_forward_pre_hook(
            lambda *call: calls.update({type(call[0]).__name__: call}), with_kwargs=True
        )
    subject()
    return dict(calls)


@pytest.mark.parametrize("name", _models.SAMPLES, ids=lambda name: name.split(".", 3)[-1])
def test_each_listed_class_passes_its_check(name):
    module, _, kind = name.rpartition(".")
    if not hasattr(pytest.importorskip(module), kind):
        pytest.skip("this diffusers lacks it")
    assert _check.verdict_on(getattr(importlib.import_module(module), kind)).reason is None


@pytest.mark.parametrize(
    ("make", "passes"),
    [
        (tiny_models.wan, {"WanTransformerBlock": (4, 1)}),
        (tiny_models.flux, {"FluxTransformerBlock": (6, 2), "FluxSingleTransformerBlock": (2, 1)}),
        (tiny_models.qwen_image, {"QwenImageTransformerBlock": (6, 2)}),
        (tiny_models.z_image, {"ZImageTransformerBlock": (3, 1)}),
        (tiny_models.minimax_h3, {"MiniMaxH3TransformerBlock": (3, 1)}),
    ],
)
@torch.no_grad()
def test_rows_pass_through_memory_once_between_projections(bf16, make, passes):
    subject = make().to(bf16.device, bf16.dtype)
    report, blocks = braid.diffusers.enable(subject.model), blocks_of(subject.model)
    assert (list(report.blocks), report.stock) == (list(blocks), {})
    calls = calls_of_blocks(subject)
    assert calls.keys() == passes.keys()
    for name, (block, arguments, options) in calls.items():
        for layer in (child for child in block.children() if hasattr(child, "processor")):
            pair = passes[name] == (6, 2)
            layer.forward = lambda hidden_states, encoder_hidden_states=None, *_, pair=pair, **__: (
                (hidden_states, encoder_hidden_states) if pair else hidden_states
            )
        events = [each for each in profiled(lambda: block(*arguments, **options)) if each.cpu_parent is None]  # noqa: B023
        on_rows = Counter(
            each.name.partition("::")[2]
            for each in events
            if any(len(shape) == 3 and shape[1] > 6 for shape in each.input_shapes) and each.cpu_children
        )
        for view in MOVE_NOTHING:
            del on_rows[view]
        in_epilogues = sum(each.name == "aten::_addmm_activation" for each in events)
        assert set(on_rows) <= {"residual_modulate", "activate"}
        assert (on_rows["residual_modulate"], on_rows["activate"] + in_epilogues) == passes[name]


@pytest.mark.parametrize("make", FAMILIES)
@torch.no_grad()
def test_a_blocks_error_against_fp32_is_no_more_than_stocks(bf16, make):
    """Both have Braid's attention.

    Wan's stock block rounds just where Braid does, and nearly all of Qwen-Image's error is the rounding of
    its residual. Their errors therefore equal Braid's but for chance, which is 0.3% over these samples.
    """
    results = defaultdict(list)
    for _ in range(6):
        subject = make().to(bf16.device, bf16.dtype)
        braid.diffusers.enable(subject.model)
        for name, (block, arguments, options) in calls_of_blocks(subject).items():
            wide = pytree.tree_map_only(
                torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, (arguments, options)
            )
            stock_forward = type(block).stock_class.forward
            outs = (
                stock_forward(copy.deepcopy(block).float(), *wide[0], **wide[1]),
                stock_forward(block, *arguments, **options),
                block(*arguments, **options),
            )
            flat = [torch.cat([x.flatten().float() for x in pytree.tree_leaves(each)]) for each in outs]
            results[name].append(torch.stack(flat))
    chance = 0.01 if make in (tiny_models.wan, tiny_models.qwen_image) else 0
    for want, stock, got in (torch.cat(each, 1) for each in results.values()):
        assert error(got, want) <= error(stock, want) * (1 + chance)


@pytest.mark.parametrize("make", FAMILIES)
@torch.no_grad()
def test_a_block_takes_no_more_memory_than_stock(make):
    subject = make().to("cpu", torch.bfloat16)
    braid.diffusers.enable(subject.model)
    for block, arguments, options in calls_of_blocks(subject).values():
        fused = functools.partial(block, *arguments, **options)
        stock = functools.partial(type(block).stock_class.forward, block, *arguments, **options)
        assert 0 < peak_bytes(fused) <= peak_bytes(stock)


@torch.no_grad()
def test_single_stream_blocks_do_not_join_again_what_the_last_one_split():
    subject = tiny_models.flux()
    blocks = subject.model.single_transformer_blocks
    blocks.extend(copy.deepcopy(list(blocks) * 2))
    want = subject()
    braid.diffusers.enable(subject.model)
    assert error(subject(), want) < 1e-5
    outs = []
    blocks[0].register_forward_hook(lambda *call: outs.extend(call[2]))
    subject()
    temb = torch.randn(2, outs[0].shape[2])

    def joins(text, image):
        return sum(event.name == "aten::cat" for event in profiled(lambda: blocks[1](image, text, temb)))

    assert (joins(*outs), joins(*outs[::-1]), joins(outs[0][:, :-1], outs[1])) == (0, 1, 1)


@pytest.mark.parametrize(
    ("make", "passes"), [(tiny_models.wan, 7), (tiny_models.flux, 15), (tiny_models.qwen_image, 13)]
)
@torch.no_grad()
def test_the_work_outside_the_blocks_is_fused_too(bf16, make, passes):
    """In Wan, a block's last residual connection also shares a pass with the norm after it."""
    stock, subject, _ = enabled(lambda: make().to(bf16.device, bf16.dtype))
    names = Counter(event.name for event in profiled(subject))
    assert (names["braid::residual_modulate"], names["aten::layer_norm"], names["aten::conv3d"]) == (
        passes,
        0,
        0,
    )
    assert error(subject(), stock()) < 2e-2


@torch.no_grad()
def test_a_fused_model_keeps_its_output_its_name_and_its_compiled_blocks(tmp_path):
    stock, subject, _ = enabled()
    out, want = (each.model(**each.inputs) for each in (subject, stock))
    assert (type(out), type(out.sample), type(out[0])) == (type(want), torch.Tensor, torch.Tensor)
    subject.model.save_pretrained(tmp_path)
    assert type(diffusers.AutoModel.from_pretrained(str(tmp_path))) is type(stock.model)
    counter = CompileCounter()
    subject.model.compile_repeated_blocks(backend=counter, fullgraph=True)
    assert error(subject(), stock()) < 1e-5
    assert counter.frame_count == 1


@torch.no_grad()
def test_gelu_runs_in_the_epilogue_of_a_plain_projection_alone(bf16, monkeypatch):
    if bf16.device == "cpu":  # There torch's op has the erf form, which is as near as bf16 can tell.
        monkeypatch.setattr(_operations, "has_fast_epilogue", lambda _: True)
    elif torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")

    def epilogues():
        assert error(subject(), stock()) < 2e-2
        return sum(event.name == "aten::_addmm_activation" for event in profiled(subject))

    stock, subject, _ = enabled(lambda: tiny_models.flux().to(bf16.device, bf16.dtype))
    assert epilogues() == 5
    with torch.enable_grad():
        assert epilogues() == 0
    for each in (stock, subject):
        first, second = each.model.transformer_blocks
        double_input(first.ff.net[0].proj)
        second.ff.net[0].approximate = "none"
    assert epilogues() == 3


@torch.no_grad()
def test_a_compiled_block_keeps_gelu_in_the_epilogue_and_joins_no_channels(bf16, monkeypatch):
    if bf16.device == "cpu":
        monkeypatch.setattr(_operations, "has_fast_epilogue", lambda _: True)
    elif torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    stock, subject, _ = enabled(lambda: tiny_models.flux().to(bf16.device, bf16.dtype))
    for each in (stock, subject):  # A block with a hook is left to the compiler.
        del each.model.transformer_blocks[1]
        each.model.transformer_blocks[0].ff.net[0].proj.register_forward_hook(lambda *call: call[2].mul_(3))
    subject.model.compile_repeated_blocks(backend="aot_eager", fullgraph=True)
    assert error(subject(), stock()) < 2e-2
    events = profiled(subject)
    names = Counter(event.name for event in events)
    assert (names["aten::_addmm_activation"], names["aten::gelu"]) == (1, 2)
    shapes = [shape for event in events for shape in event.input_shapes if event.name == "aten::addmm"]
    assert [2 * 42, 5 * tiny_models.WIDTH] not in shapes


def gradients(subject):
    parameters = [each for each in subject.parameters() if each.requires_grad]
    found = torch.autograd.grad(subject().square().sum(), parameters, materialize_grads=True)
    return torch.cat([each.flatten() for each in found])


def with_lora(subject):
    peft = pytest.importorskip("peft")
    targets = r".*blocks.*\.(to_[qkv]|to_out\.0|net\.0\.proj|net\.2|proj_mlp|proj_out)"
    subject.model.add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    return subject


def saved_bytes(subject):
    sizes = {}

    def note(x):
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        subject()
    return sum(sizes.values())


@pytest.mark.parametrize("make", [tiny_models.wan, tiny_models.flux])
def test_lora_training_has_stocks_gradients_and_saves_less(make):
    stock, subject, _ = enabled(lambda: with_lora(make()))
    want = gradients(stock)
    assert error(gradients(subject), want) < 1e-4
    subject.model.enable_gradient_checkpointing()
    assert error(gradients(subject), want) < 1e-4
    subject.model.disable_gradient_checkpointing()
    assert saved_bytes(subject.to("cpu", torch.bfloat16)) < saved_bytes(stock.to("cpu", torch.bfloat16))


@pytest.mark.parametrize("make", FAMILIES[:4])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_under_autocast_each_projection_gets_the_dtype_that_it_did(bf16, make, weights):
    def run(subject):
        dtypes = {}
        for path, module in subject.model.named_modules():
            if isinstance(module, torch.nn.Linear) and "to_out" not in path and "add_out" not in path:
                module.register_forward_pre_hook(lambda _, x, path=path: dtypes.update({path: x[0].dtype}))
        with torch.autocast(bf16.device, bf16.dtype):
            return subject(), dtypes

    stock, subject, _ = enabled(lambda: make().to(bf16.device, weights))
    (want, want_dtypes), (got, got_dtypes) = run(stock), run(subject)
    assert got_dtypes == want_dtypes
    assert error(got, want) < 2e-2


def test_second_derivatives_work_under_the_math_backend():
    def second(subject):
        x = subject.inputs["hidden_states"].requires_grad_()
        with sdpa_kernel(SDPBackend.MATH):
            [first] = torch.autograd.grad(subject().square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    stock, subject, _ = enabled()
    assert error(second(subject), second(stock)) < 1e-5


@torch.no_grad()
def test_copies_stay_fused_and_disable_gives_the_class_back():
    stock, subject, _ = enabled()
    for each in (copy.deepcopy(subject), pickle.loads(pickle.dumps(subject))):
        assert fused_passes(each) == fused_passes(subject) > 0
    braid.diffusers.disable(subject.model)
    assert type(subject.model) is type(stock.model)
    assert type(subject.model.blocks[0]) is WanTransformerBlock
    assert torch.equal(subject(), stock())


@torch.no_grad()
def test_a_cache_that_came_after_enable_leaves_blocks_fused_until_disable():
    stock, subject, _ = enabled(tiny_models.flux)
    passes = fused_passes(subject)
    subject.model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.0))
    with subject.model.cache_context("cond"):
        assert fused_passes(subject) == passes
        assert error(subject(), stock()) < 1e-5
        braid.diffusers.disable(subject.model)
        assert fused_passes(subject) == 0


def test_the_check_leaves_the_generator_alone_and_ignores_the_callers_modes():
    _check._verdict.cache_clear()
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert _check.verdict_on(WanTransformerBlock).reason is None
    assert torch.equal(torch.get_rng_state(), state)
