"""A block or a model that has been changed runs its own code."""

import diffusers
import pytest
import torch
from diffusers.models.activations import GELU
from diffusers.models.normalization import RMSNorm
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch.nn import functional

import braid_attn as braid
import tiny_models
from block_tools import double_input, enabled, fused_passes, replace_forward
from reference import error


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


class Doubled(torch.nn.LayerNorm):
    def forward(self, x):
        return 2 * super().forward(x)


class Halved(WanTransformerBlock):
    def forward(self, *arguments):
        return super().forward(*arguments) / 2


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
