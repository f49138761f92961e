"""The row-wise work of whole blocks, after `enable`."""

import copy
import functools
import importlib
import itertools
import pickle
from collections import Counter, defaultdict

import diffusers
import pytest
import torch
from diffusers.models.activations import GELU
from diffusers.models.normalization import RMSNorm
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch._dynamo.testing import CompileCounter
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

import braid_attn as braid
import tiny_models
from braid_attn.diffusers._blocks import _check, _models, _operations
from braid_attn.diffusers._blocks._deferred import Deferred
from braid_attn.diffusers._blocks._module_view import run_fused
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


def profiled(run):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        run()
    return profile.events()


def fused_passes(run):
    return sum(event.name == "braid::residual_modulate" for event in profiled(run))


def enabled(make=tiny_models.wan):
    """A subject, and an enabled copy of it."""
    stock = make()
    subject = copy.deepcopy(stock)
    return stock, subject, braid.diffusers.enable(subject.model)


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


def peak_bytes(run):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        run()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda x: x.start_ns())))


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


def double_input(module):
    return module.register_forward_pre_hook(lambda _, x: (x[0] * 2, *x[1:]))


def hold_blocks_in_a_list(model):
    vars(model)["blocks"] = [Wrapper(block) for block in model.blocks]


class Wrapper(torch.nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x, *others):
        return self.block(x * (2 if isinstance(x, torch.Tensor) else 1), *others)


MODEL_CHANGES = {
    "hook on the patch embedding": lambda model: double_input(model.patch_embedding),
    "padding of the patch embedding": lambda model: vars(model.patch_embedding).update(
        _conv_forward=lambda x, *others: functional.conv3d(x.flip(-1), *others, model.config.patch_size)
    ),
    "hook on a block": lambda model: double_input(model.blocks[1]),
    "forward of a block": lambda model: replace_forward(model.blocks[0]),
    "hook on the output norm": lambda model: model.norm_out.register_forward_hook(lambda *call: call[2] * 2),
    "hook on the last projection": lambda model: double_input(model.proj_out),
    "dropout": lambda model: vars(model.blocks[0].ffn.net[1]).update(p=1.0, training=True),
    "blocks in a list": hold_blocks_in_a_list,
}


@pytest.mark.parametrize("name", MODEL_CHANGES)
@torch.no_grad()
def test_a_fused_model_runs_what_was_changed_in_it(name):
    stock, subject, _ = enabled()
    before = stock()
    for each in (stock, subject):
        MODEL_CHANGES[name](each.model)
    assert error(before, stock()) > 1e-3
    assert error(subject(), stock()) < 1e-5


@torch.no_grad()
def test_a_model_whose_forward_tests_types_runs_as_stock(monkeypatch):
    kind = diffusers.WanTransformer3DModel
    scope = {"__name__": kind.__module__, "torch": torch, "today": kind.forward}
    rare = "if attention_kwargs and torch.is_tensor(timestep): timestep = timestep * 2"
    names = "hidden_states, timestep, encoder_hidden_states"
    exec(
        f"def forward(self, {names}, return_dict=True, attention_kwargs=None):\n {rare}\n"
        f" return today(self, {names}, return_dict=return_dict)",
        scope,
    )
    monkeypatch.setattr(kind, "forward", scope["forward"])
    stock, subject, report = enabled()
    assert report.stock == {"": "its forward tests the type of a value"}
    for each in (stock, subject):
        each.inputs["attention_kwargs"] = {"scale": 1.0}
    assert error(subject(), stock()) < 1e-5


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
def test_an_activation_overwrites_only_what_nothing_else_can_read(backend, monkeypatch):
    def run(program):
        addresses.clear()
        got, want = run_fused(program, block, inlined, x), program(block, x)
        assert error(got, want) < 2e-2
        return got.data_ptr() == addresses[0]

    def view_and_activation(y):
        view, activated = y[:], functional.gelu(y)
        return view, activated

    def forward(self, x):
        addresses.append((out := functional.linear(x, self.weight)).data_ptr())
        return out

    monkeypatch.setattr(torch.nn.Linear, "forward", forward)
    monkeypatch.setattr(_operations, "has_fast_epilogue", lambda _: False)  # `forward` must get real tensors.
    block = torch.nn.ModuleDict({"up": torch.nn.Linear(8, 24)}).to(backend.device, backend.dtype)
    x, addresses, inlined = backend.randn(2, 5, 8), [], {torch.nn.Linear: forward}
    assert run(lambda block, x: functional.gelu(block.up(x)))
    assert run(lambda block, x: functional.silu(block.up(x)) * block.up(x))
    assert not run(lambda block, x: functional.gelu(y := block.up(x)).sin() + y)
    assert not run(lambda block, x: torch.stack(view_and_activation(block.up(x))))
    assert not run(lambda block, x: functional.silu(y := block.up(x)) * y)
    seen = []
    block.up.register_forward_hook(lambda *call: seen.append(call[2]))
    assert not run(lambda block, x: functional.gelu(block.up(x)))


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
    assert epilogues() == 4
    with torch.enable_grad():
        assert epilogues() == 0
    for each in (stock, subject):
        first, second = each.model.transformer_blocks
        double_input(first.ff.net[0].proj)
        second.ff.net[0].approximate = "none"
    assert epilogues() == 2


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


class Doubled(torch.nn.LayerNorm):
    def forward(self, x):
        return 2 * super().forward(x)


class Halved(WanTransformerBlock):
    def forward(self, *arguments):
        return super().forward(*arguments) / 2


def replace_forward(module):
    forward = module.forward
    module.forward = lambda *arguments: 2 * forward(*arguments)


# What is done to a block, the path within it that the report names, and the reason.
CHANGES = {
    "hook on a norm": (
        lambda block: block.norm3.register_forward_hook(lambda *call: call[2] * 2),
        ".norm3",
        "it has hooks",
    ),
    "hook on an activation": (
        lambda block: block.ffn.net[0].register_forward_pre_hook(lambda _, x: x[0] * 2),
        ".ffn.net.0",
        "it has hooks",
    ),
    "hook within attention": (
        lambda block: block.attn1.to_v.register_forward_hook(lambda *call: call[2] * 2),
        "",
        "a module within attn1 has hooks",
    ),
    "forward of a norm": (
        lambda block: replace_forward(block.norm1),
        ".norm1",
        "its forward has been replaced",
    ),
    "class of a norm": (
        lambda block: setattr(block.norm1, "__class__", Doubled),
        ".norm1",
        "its forward has been replaced",
    ),
    "forward of the block": (replace_forward, "", "a hook has replaced its forward"),
    "class of the block": (
        lambda block: setattr(block, "__class__", Halved),
        "",
        "Halved is a subclass of WanTransformerBlock",
    ),
}


@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_a_changed_module_runs_its_own_code_and_the_report_says_why(name):
    change, path, reason = CHANGES[name]
    stock, later, _ = enabled()
    before = stock()
    for subject in (stock, later):
        change(subject.model.blocks[0])
    want = stock()
    assert error(before, want) > 1e-3
    report = braid.diffusers.enable(stock.model)
    assert report.stock == {f"blocks.0{path}": reason}
    assert reason in str(report)
    assert error(stock(), want) < 1e-5
    assert error(later(), want) < 1e-5


@pytest.mark.parametrize(
    ("kind", "make"),
    [(WanTransformerBlock, tiny_models.wan), (GELU, tiny_models.wan), (RMSNorm, tiny_models.z_image)],
)
@torch.no_grad()
def test_a_class_that_is_patched_after_enable_gets_real_tensors(monkeypatch, kind, make):
    def patched(self, x, *others, **options):
        assert type(x) is torch.Tensor
        return forward(self, x, *others, **options) + 1

    stock, subject, _ = enabled(make)
    subject()
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", patched)
    assert error(subject(), stock()) < 1e-5
    assert "its forward has been replaced" in braid.diffusers.enable(subject.model).stock.values()


# Other releases of a block. Each gets `hidden_states` and the result of today's code, `out`.
RELEASES = {
    "out * 2 + hidden_states.sin()": None,
    "out * (2 if isinstance(hidden_states, torch.Tensor) else 1)": "it gave another result when fused",
    "torch.utils.checkpoint.checkpoint(torch.sin, out, use_reentrant=True)": "it raised",
}


@pytest.mark.parametrize("code", RELEASES)
@torch.no_grad()
def test_a_release_whose_block_has_changed_gives_its_own_result(monkeypatch, code):
    scope = {"__name__": WanTransformerBlock.__module__, "torch": torch, "today": WanTransformerBlock.forward}
    arguments = "self, hidden_states, encoder_hidden_states, temb, rotary_emb"
    exec(f"def forward({arguments}):\n out = today({arguments})\n return {code}", scope)
    monkeypatch.setattr(WanTransformerBlock, "forward", scope["forward"])
    stock, subject, report = enabled()
    assert error(subject(), stock()) < 1e-5
    passes_in_blocks = fused_passes(subject) - 1  # The model's output norm is one.
    assert bool(passes_in_blocks) == bool(report.blocks) == (RELEASES[code] is None)
    assert all(RELEASES[code] in reason for reason in report.stock.values())


@torch.no_grad()
def test_a_global_hook_sees_every_module():
    def modules_called(subject):
        seen = []
        with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
            subject()
        return [
            path for path, module in subject.model.named_modules() if module in seen and "attn" not in path
        ]

    stock, subject, _ = enabled()
    assert modules_called(subject) == modules_called(stock)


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


def norm(x):
    return functional.layer_norm(x, x.shape[-1:], eps=1e-6)


def written_later(write):
    def program(block, x, y, table):
        pending = norm(x) * (1 + table), y + table * x, torch.cat([x, y], 1), functional.silu(x)
        write(block, x)
        return *pending, x

    return program


# Each takes a module that writes to its input, two [2, 5, 8] tensors, and a [2, 1, 8] table.
PROGRAMS = {
    "an operator in place": written_later(lambda _, x: x.__iadd__(1)),
    "a method in place": written_later(lambda _, x: x.mul_(2)),
    "a write through a view": written_later(lambda _, x: x[:, 1:].__setitem__(0, 3)),
    "out=": written_later(lambda _, x: torch.neg(x, out=x)),
    "inplace=": written_later(lambda _, x: functional.silu(x, inplace=True)),
    "a module that writes": written_later(lambda block, x: block.writer(x)),
    "a join that is written": lambda _, x, y, t: (torch.cat([x[:, :2], x[:, 2:]], 1).mul_(2), x),
    "a sum that stays wide": lambda _, x, y, t: (norm(total := x.float() + y * t), total),
    "a shift with no scale": lambda _, x, y, t: (norm(x) + t, norm(x) + y, y + norm(x), norm(x) + norm(y)),
    "a scale with no norm": lambda _, x, y, t: ((1 + t) * x + y, (1 + x) * (1 + y), x * (y + 1)),
    "tables of fewer axes": lambda _, x, y, t: (norm(x) * (1 + t[0, 0]) + y[0], x + y * t[0], x * t[..., :1]),
    "two scales": lambda _, x, y, t: (norm(x) * (1 + t) * (1 + t) + t + t,),
    "a gate on a modulation": lambda _, x, y, t: (x + t * (norm(y) * (1 + t)), x + t * (t * y)),
    "options": lambda _, x, y, t: (torch.add(x, y, alpha=2), x.to(dtype=torch.float16), x + True, x + 2),
    "gated twice": lambda _, x, y, t: (functional.gelu(x) * y * y, functional.silu(x) * functional.silu(y)),
    "two indices": lambda _, x, y, t: (
        norm(x) * (1 + y[0].index_select(0, torch.arange(5) % 2)) + y[1].index_select(0, torch.arange(5)),
        x + y * y[0].index_select(0, torch.tensor([3])),
    ),
    "channels that are apart": lambda _, x, y, t: (norm(x.mT.contiguous().mT + y),),
    "stacked tables": lambda _, x, y, t: (t[:1].view(1, 1, 2, 4) + x.view(2, 5, 2, 4).float(),),
    "no rows": lambda _, x, y, t: (norm(x[:, :0]) * (1 + t),),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_code_gives_on_deferred_tensors_what_it_gives_on_tensors(name, dtype):
    block = torch.nn.ModuleDict({"writer": torch.nn.ReLU(inplace=True)})
    inputs = [torch.randn(2, rows, 8, dtype=dtype) for rows in (5, 5, 1)]
    want = PROGRAMS[name](block, *copy.deepcopy(inputs))
    got = run_fused(PROGRAMS[name], block, {}, *inputs)
    assert not any(isinstance(each, Deferred) for each in got)
    tolerance = 1e-5 if dtype == torch.float32 else 5e-2
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)
