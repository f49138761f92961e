"""Code in a parallelized model that attends by itself is right, or loud on every rank."""

import contextlib
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from diffusers.models.attention_processor import Attention
from torch import nn
from torch.nn import functional

import braid_attn as braid
import ranks
import tiny_models
from braid_attn._torch_compat import function_modes
from braid_attn.diffusers import Gather, Plan, Split
from mismatches import CPU, Route, on_each_route
from reference import error
from test_parallelize import available, one_process
from tiny_models import WIDTH

LOCAL = "combined one rank's keys or rows alone"


def sdpa(q, k, v):
    return functional.scaled_dot_product_attention(query=q, value=v, key=k)


def by_hand(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def by_einsum(q, k, v):
    return torch.einsum("bhst,bhtd->bhsd", torch.einsum("bhsd,bhtd->bhst", q, k).softmax(-1), v)


def linear_attention(q, k, v):
    return torch.matmul(q, torch.matmul(k.mT, v)) / 32


def on_braid(q, k, v):
    return braid.attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


@torch.library.custom_op("other_library::kernel", mutates_args=())
def custom_op(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    return by_hand(a, b, c)


custom_op.register_fake(lambda a, b, c: a.new_empty(a.shape))


def on_custom_op(q, k, v):
    """The op itself cannot be pickled."""
    return custom_op(q, k, v)


def unseen_kernel(a, b, c):
    """As with Triton or C++, torch sees the allocation and not the arithmetic."""
    out = torch.empty_like(a)
    with torch._C.DisableTorchFunction():
        return out.copy_(by_hand(a, b, c))


def within_each_row(q, k, v):
    """The heads of a row attend to each other."""
    return by_hand(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


def pooled(q, k, v):
    """As AdaIN takes the statistics of a style."""
    return q - k.mean(-2, keepdim=True)


def logged(x):
    print(x.mean(), x.sum((1, 2)), x.amax(-1).shape)
    return x


KERNELS = sdpa, by_hand, by_einsum, linear_attention, on_braid, custom_op, unseen_kernel, pooled


def attended(kernel, x, context=None):
    q, kv = (each.unflatten(-1, (-1, 8)).transpose(1, 2) for each in (x, x if context is None else context))
    return x + kernel(q, kv, kv).transpose(1, 2).flatten(2)


def hook(model, function):
    return model.blocks[1].ffn.register_forward_hook(lambda module, args, out: function(out))


def modulated_by_the_mean(model):
    """The statistic meets the rows only in the block."""

    def change(block, args):
        return *args[:2], args[2] + args[0].mean(1)[:, None], *args[3:]

    return model.blocks[1].register_forward_pre_hook(change)


def patch_instance(model, function):
    forward = model.blocks[1].ffn.forward
    return mock.patch.object(model.blocks[1].ffn, "forward", lambda x: function(forward(x)))


def patch_class(model, function):
    kind = type(model.blocks[1].ffn)
    forward = kind.forward
    return mock.patch.object(kind, "forward", lambda self, x: function(forward(self, x)))


def cross_attention_processor(model, function):
    """The plan does not list that layer."""
    return mock.patch.dict(vars(model.blocks[1].attn2), processor=lambda layer, x, *_, **__: function(x))


@contextlib.contextmanager
def appended(model, module):
    """No code is the user's."""
    model.blocks[1].ffn.net.append(module.to(model.device, model.dtype).eval())
    try:
        yield
    finally:
        del model.blocks[1].ffn.net[-1]


def wan_and_its_copy(backend):
    subjects = []
    for _ in range(2):
        torch.manual_seed(0)
        subjects.append(tiny_models.wan(image=(4, 5)).to(backend.device, backend.dtype))
    braid.diffusers.parallelize(subjects[0], ulysses=2)
    return subjects


def require_loud(route, subject, changes):
    def call(change):
        with change():
            return [subject()]

    route.require_loud(lambda: [subject()], [(partial(call, x), LOCAL) for x in changes], NotImplementedError)


@torch.no_grad()
def check_own_attention(route):
    route.install()
    subject, alone = wan_and_its_copy(route.backend)
    braid.diffusers.enable(subject)
    model, context = subject.model, route.backend.randn(2, 10, WIDTH)  # As many rows as a shard.
    changes = [partial(hook, model, partial(attended, kernel)) for kernel in KERNELS]
    changes.append(partial(modulated_by_the_mean, model))
    for install in (patch_instance, patch_class, cross_attention_processor):
        changes.append(partial(install, model, partial(attended, by_hand)))
    for module in (Attention(WIDTH, dim_head=8), nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True)):
        changes.append(partial(appended, model, module))
    is_simulated = route.is_deferred and route.backend.device == "cpu"  # Only the verdict takes another way.
    require_loud(route, subject, changes[1:2] if is_simulated else changes)

    def watch_on_one_rank(x):
        return x if dist.get_rank() else (attended(sdpa, x), x)[1]

    right = [partial(attended, kernel, context=context) for kernel in KERNELS[: 1 if is_simulated else None]]
    for function in (*right, partial(attended, within_each_row), watch_on_one_rank, logged):
        with hook(model, function), hook(alone.model, function):
            assert error(subject(), alone()) <= route.tolerance, function

    with changes[0](), pytest.raises(NotImplementedError, match="scaled_dot_product_attention in sdpa"):  # noqa: PT012
        assert subject().isnan().all()
        subject()
    return not function_modes()


@on_each_route
def test_it_raises_unless_its_keys_are_whole(route):
    assert ranks.run(2, check_own_attention, route, device=route.backend.device) == [True] * 2


@torch.no_grad()
def check_stock_models():
    for make in available():
        subject = one_process(make)
        want = subject()
        braid.diffusers.parallelize(subject, ulysses=2)
        if make not in tiny_models.STOCK_EQUIVALENTS:
            braid.diffusers.disable(subject)
        subject.model.register_forward_pre_hook(lambda *_: None)
        assert error(subject(), want) < 1e-5, make.__name__
    return True


@pytest.mark.exhaustive
def test_no_stock_code_is_taken_for_it():
    assert ranks.run(2, check_stock_models) == [True] * 2


def check_omitted_layers():
    subject = tiny_models.flux()
    splits = {"hidden_states": Split("image"), "img_ids": Split("image", 0)}
    splits |= {"encoder_hidden_states": Split("text"), "txt_ids": Split("text", 0)}
    layers = {"transformer_blocks.*.attn": ("text", "image")}
    plan = Plan(inputs={"": splits}, attention=layers, outputs={"proj_out": Gather("image")})
    braid.diffusers.register_plan(type(subject.model), plan)
    braid.diffusers.parallelize(subject, ring=2)
    with pytest.raises(NotImplementedError, match=LOCAL):
        subject()
    return True


def test_a_plan_that_omits_layers_raises():
    assert ranks.run(2, check_omitted_layers) == [True] * 2


@torch.no_grad()
def check_compiled(route, path, kernels):
    route.install()
    subject, alone = wan_and_its_copy(route.backend)
    context = route.backend.randn(2, 5, WIDTH)
    subject.model.get_submodule(path).compile(fullgraph=bool(path), backend="aot_eager")
    for kernel in kernels:
        function = partial(attended, kernel, context=context)
        with hook(subject.model, function), hook(alone.model, function):
            assert error(subject(), alone()) <= route.tolerance
        torch.compiler.reset()  # Compiled code does not notice a change of hooks.
        with hook(subject.model, partial(attended, kernel)), pytest.raises(NotImplementedError, match=LOCAL):  # noqa: PT012
            assert subject().isnan().all()
            subject()
        torch.compiler.reset()
    return not function_modes()


@pytest.mark.slow
@pytest.mark.exhaustive
@on_each_route
def test_it_is_seen_in_compiled_code(route):
    given = route, "blocks.1.ffn", [sdpa]
    assert ranks.run(2, check_compiled, *given, device=route.backend.device) == [True] * 2


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("path", ["blocks.1", ""], ids=["block", "model"])
def test_it_is_seen_in_a_compiled_block_or_model(path):
    kernels = [sdpa, on_custom_op, pooled] if path else [by_hand]
    assert ranks.run(2, check_compiled, Route(CPU, is_deferred=False), path, kernels) == [True] * 2
