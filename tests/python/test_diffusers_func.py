"""Enabled models under forward mode and torch.func."""

import copy
import dataclasses
from functools import partial

import pytest
import torch
from torch import func
from torch.nn.attention import SDPBackend, sdpa_kernel

import braid_attn as braid
import tiny_models
from braid_attn.compat import fallbacks
from reference import error
from tangents import by_duals, by_func, each_way


def pixart():
    """Its layers are plain."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "cross_attention_dim": 16, "sample_size": 4}
    model = tiny_models.build(
        "PixArtTransformer2DModel", num_layers=1, use_additional_conditions=False, **sizes
    )
    inputs = {"hidden_states": torch.randn(2, 4, 4, 4), "encoder_hidden_states": torch.randn(2, 3, 16)}
    return tiny_models.Subject(model, {**inputs, "timestep": torch.rand(2)})


def stock_and_enabled(make, device, **options):
    stock = make().to(device, torch.float32)
    enabled = copy.deepcopy(stock)
    braid.diffusers.enable(enabled.model, **options)
    return stock, enabled


def of_states_and_time(subject):
    def run(states, time):
        return dataclasses.replace(
            subject, inputs={**subject.inputs, "hidden_states": states, "timestep": time}
        )()

    return run, (subject.inputs["hidden_states"], subject.inputs["timestep"].float())


def mean_flow_step(subject, jvp):
    run, inputs = of_states_and_time(subject)
    out, tangent = jvp(run, inputs, (inputs[0].cos(), torch.full_like(inputs[1], 1e-3)))
    gradients = torch.autograd.grad(
        (out * tangent.detach()).sum(), subject.parameters(), materialize_grads=True
    )
    return out, tangent, torch.cat([x.flatten() for x in gradients])


@each_way
@pytest.mark.parametrize("make", [tiny_models.flux, tiny_models.qwen_image, tiny_models.wan, pixart])
def test_outputs_tangents_and_gradients_are_stock(fp32, native_calls, make, jvp):
    stock, enabled = stock_and_enabled(make, fp32.device)
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(allow_tf32=False):
        want = mean_flow_step(stock, by_func)
    before = fallbacks()
    with torch.backends.cudnn.flags(allow_tf32=False):
        got = mean_flow_step(enabled, jvp)
    assert max(map(error, got, want)) < 1e-4
    assert fallbacks() == before
    assert set(native_calls) == {"attention_jvp", "attention_backward"}


def test_gradients_for_each_entry_of_a_vmap(native_calls):
    def gradients(subject):
        run, (states, time) = of_states_and_time(subject)
        return func.vmap(func.grad(lambda x: run(x, time).square().sum()))(torch.stack([states, -states]))

    stock, enabled = stock_and_enabled(tiny_models.flux, "cpu")
    with sdpa_kernel(SDPBackend.MATH):
        want = gradients(stock)
    assert error(gradients(enabled), want) < 1e-4
    assert len(native_calls) == 2 * len(enabled.model.attn_processors)


@torch.no_grad()
def test_a_sparse_layer_runs_exactly(native_calls):
    _, enabled = stock_and_enabled(tiny_models.wan, "cpu", sparse=0.2, dense_steps=0)
    run, inputs = of_states_and_time(enabled)
    reason = "sparse: a call needs gradients"
    before = fallbacks().get(reason, 0)
    func.jvp(run, inputs, inputs)
    assert set(native_calls) == {"attention_jvp"}
    assert fallbacks()[reason] > before


def gradient_through(transform):
    def run(attend, x, cos):
        out = transform(attend, x, cos.requires_grad_())
        return torch.autograd.grad(out.square().sum(), cos)[0]

    return run


def mapped(attend, x, cos):
    return func.vmap(attend, (None, 0))(x, cos[None])


OF_A_TABLE = {
    "jvp": lambda f, x, cos: by_func(partial(f, x), (cos,), (torch.randn_like(cos),))[1],
    "duals": lambda f, x, cos: by_duals(partial(f, x), (cos,), (torch.randn_like(cos),))[1],
    "jvp of vmap": lambda f, x, cos: by_func(partial(mapped, f, x), (cos,), (torch.randn_like(cos),))[1],
    "backward of jvp": gradient_through(lambda f, x, cos: by_func(lambda y: f(y, cos), (x,), (x,))[0]),
    "backward of vmap": gradient_through(mapped),
    "backward of compiled vmap": gradient_through(torch.compile(mapped, backend="aot_eager")),
}


@pytest.mark.parametrize("name", OF_A_TABLE)
def test_both_copies_of_an_angle_have_their_own_derivatives(name):
    def run(subject):
        layer = subject.model.single_transformer_blocks[0].attn
        torch.manual_seed(1)
        cos, sin = torch.randn(2, 5, tiny_models.DIM // 2).repeat_interleave(2, -1)
        x = torch.randn(2, 5, tiny_models.WIDTH)
        return OF_A_TABLE[name](lambda x, cos: layer(x, image_rotary_emb=(cos, sin)), x, cos.clone())

    stock, enabled = stock_and_enabled(tiny_models.flux, "cpu")
    with sdpa_kernel(SDPBackend.MATH):
        want = run(stock)
    assert error(run(enabled), want) < 1e-4
