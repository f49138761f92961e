"""Braid's stand-ins leave a call to another library that would act on torch's attention."""

import contextlib
import copy
import functools
import logging
from unittest import mock

import pytest
import torch
from diffusers.models import attention_dispatch
from diffusers.models.transformers import transformer_flux
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import braid_attn as braid
import other_models
import tiny_models
from braid_attn import _interception
from braid_attn.compat import fallbacks, replace_sdpa, scaled_dot_product_attention
from reference import error
from test_diffusers import attention_calls

SDPA = functional.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def with_halved_keys(function):
    @functools.wraps(function)
    def attend(query, key, *arguments, **options):
        return function(query, key / 2, *arguments, **options)

    return attend


class HalvedKeys(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (with_halved_keys(function) if function is SDPA else function)(*args, **(kwargs or {}))


class HalvedKeysInTheDispatcher(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return (with_halved_keys(op) if "scaled_dot_product" in op.name() else op)(*args, **(kwargs or {}))


class HalvingTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is SDPA:
            function = with_halved_keys(function)
        return super().__torch_function__(function, types, args, kwargs)


def patched(owner, name):
    return mock.patch.object(owner, name, with_halved_keys(getattr(owner, name)))


def patched_sdpa():
    return patched(functional, "scaled_dot_product_attention")


def patched_dispatcher():
    return patched(transformer_flux, "dispatch_attention_fn")


def patched_backend():
    backends = attention_dispatch._AttentionBackendRegistry._backends
    return mock.patch.dict(backends, {"native": with_halved_keys(backends["native"])})


def patched_processor():
    call = transformer_flux.FluxAttnProcessor.__call__
    halved = functools.wraps(call)(lambda self, attn, x, *rest: call(self, attn, x / 2, *rest))
    return mock.patch.object(transformer_flux.FluxAttnProcessor, "__call__", halved)


OF_SDPA = [HalvedKeys, HalvedKeysInTheDispatcher, patched_sdpa]


@pytest.mark.parametrize("intercept", [*OF_SDPA, patched_dispatcher, patched_backend, patched_processor])
def test_a_fused_layer_runs_as_stock_while_it_is_intercepted(intercept):
    stock = tiny_models.flux()
    early, late, usual = copy.deepcopy(stock), copy.deepcopy(stock), stock()
    braid.diffusers.enable(early)
    with intercept():
        braid.diffusers.enable(late)
        want = stock()
        assert torch.equal(early(), want)
        assert torch.equal(late(), want)
    assert error(usual, want) > 1e-4
    assert attention_calls(early) == attention_calls(late) == (3, 0)


@pytest.mark.parametrize("make", [*tiny_models.STOCK, *other_models.FUSED, other_models.dit])
def test_so_does_every_kind_of_layer(make):
    subject = make()
    with HalvedKeys():
        want = subject()
        braid.diffusers.enable(subject)
        assert torch.equal(subject(), want)


@pytest.mark.parametrize("source", ["input", "weight"])
def test_a_tensor_subclass_keeps_its_attention(source):
    subject = tiny_models.flux()
    usual = subject()
    if source == "input":
        subject.inputs["hidden_states"] = subject.inputs["hidden_states"].as_subclass(HalvingTensor)
    else:
        projection = subject.model.transformer_blocks[0].attn.to_k
        projection.register_forward_hook(lambda _, __, out: out.as_subclass(HalvingTensor))
    want = subject()
    braid.diffusers.enable(subject)
    assert torch.equal(subject(), want)
    assert error(usual, want) > 1e-4


def braid_in_place_of_sdpa():
    return mock.patch.object(functional, "scaled_dot_product_attention", scaled_dot_product_attention)


@pytest.mark.parametrize(
    "context",
    [
        lambda: torch.device("cpu"),
        replace_sdpa,
        lambda: FlopCounterMode(display=False),
        braid_in_place_of_sdpa,
    ],
)
def test_harmless_contexts_keep_the_fusion(context):
    subject, before = tiny_models.flux(), fallbacks()
    braid.diffusers.enable(subject)
    want = subject()
    with context():
        assert torch.equal(subject(), want)
    assert fallbacks() == before


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_fusion(strict):
    layer = transformer_flux.FluxAttention(16, heads=2, dim_head=8, pre_only=True)
    braid.diffusers.enable(layer)
    assert (
        "ops.braid." in torch.export.export(layer, (torch.randn(1, 5, 16),), strict=strict).graph_module.code
    )


@pytest.mark.slow
@torch._dynamo.config.patch(cache_size_limit=16)
def test_a_compiled_layer_notices_an_interception_that_begins_later():
    stock, x = transformer_flux.FluxAttention(16, heads=2, dim_head=8, pre_only=True), torch.randn(1, 5, 16)
    layer = copy.deepcopy(stock)
    braid.diffusers.enable(layer)
    for each in (stock, layer):  # In torch 2.11 a compiled stock layer can miss a mode too.
        each.compile(backend="eager")
    for context in (
        contextlib.nullcontext,
        HalvedKeys,
        patched_sdpa,
        patched_dispatcher,
        lambda: torch.device("cpu"),
    ):
        with context():
            assert error(layer(x), stock(x)) < 1e-5, context
    assert attention_calls(lambda: layer(x)) == (1, 0)


@pytest.mark.parametrize("intercept", OF_SDPA)
def test_the_drop_ins_take_no_call_from_another_library(intercept):
    q, k, v = torch.randn(3, 1, 2, 9, 8)
    want = SDPA(q, k / 2, v)
    with intercept():
        assert torch.equal(scaled_dot_product_attention(q, k, v), want)
        with replace_sdpa():
            assert error(functional.scaled_dot_product_attention(q, k, v), want) < 1e-6
    with replace_sdpa(), intercept():
        assert error(functional.scaled_dot_product_attention(q, k, v), want) < 1e-6


def test_nor_from_a_tensor_subclass():
    q, k, v = torch.randn(3, 1, 2, 9, 8)
    want, q = SDPA(q, k / 2, v), q.as_subclass(HalvingTensor)
    assert torch.equal(scaled_dot_product_attention(q, k, v), want)
    with replace_sdpa():
        assert torch.equal(SDPA(q, k, v), want)


def test_a_patch_that_ends_in_the_drop_in_runs_once():
    q, k, v = torch.randn(3, 1, 2, 9, 8)
    want, patch = scaled_dot_product_attention(q, k / 2, v), with_halved_keys(scaled_dot_product_attention)
    with mock.patch.object(functional, "scaled_dot_product_attention", patch):
        assert torch.equal(functional.scaled_dot_product_attention(q, k, v), want)
        assert torch.equal(scaled_dot_product_attention(q, k, v), want)


def test_each_reason_is_logged_once_and_counted(caplog):
    subject = tiny_models.flux()
    braid.diffusers.enable(subject)
    with mock.patch.dict(_interception._counts, clear=True), caplog.at_level(logging.INFO, "braid_attn"):
        for intercept in (HalvedKeys, patched_sdpa, HalvedKeys):
            with intercept():
                subject()
        assert fallbacks() == {
            "the mode HalvedKeys is active": 6,
            "torch.nn.functional.scaled_dot_product_attention has been replaced": 3,
        }
        assert [record.args[0] for record in caplog.records] == list(fallbacks())


@pytest.mark.parametrize("make", [tiny_models.flux, other_models.dit])
@torch.enable_grad()
def test_an_enabled_model_has_a_second_derivative_under_math(make):
    def penalty_gradients(subject):
        weights = list(subject.model.parameters())
        with sdpa_kernel(SDPBackend.MATH):
            first = torch.autograd.grad(subject().square().sum(), weights[0], create_graph=True)
        return torch.autograd.grad(first[0].square().sum(), weights, allow_unused=True)

    stock = make()
    enabled = copy.deepcopy(stock)
    braid.diffusers.enable(enabled)
    torch.testing.assert_close(penalty_gradients(enabled), penalty_gradients(stock))


class Watching(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("make", [tiny_models.flux, other_models.dit])
@torch.enable_grad()
def test_what_was_passed_on_is_passed_on_in_recomputation(make):
    def gradients(subject):
        subject.model.enable_gradient_checkpointing()
        with Watching():
            loss = subject().square().sum()
        return torch.autograd.grad(loss, list(subject.model.parameters()), allow_unused=True)

    stock = make()
    enabled = copy.deepcopy(stock)
    braid.diffusers.enable(enabled)
    torch.testing.assert_close(gradients(enabled), gradients(stock), rtol=0, atol=0)


@pytest.mark.parametrize("watched", [(True, False), (False, True)])
@torch.enable_grad()
def test_a_mode_within_a_checkpoint_covers_no_more_in_recomputation(watched):
    def attend(x):
        for is_watched in watched:
            with Watching() if is_watched else contextlib.nullcontext():
                x = scaled_dot_product_attention(x, x, x).sin()
        return x.sum()

    x = torch.randn(1, 2, 9, 8, requires_grad=True)
    [got], [want] = (
        torch.autograd.grad(y, x) for y in (checkpoint(attend, x, use_reentrant=False), attend(x))
    )
    assert torch.equal(got, want)
