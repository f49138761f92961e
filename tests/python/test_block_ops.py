"""The ops that fused blocks run on: residual_modulate and activate."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import braid_attn as braid
import reference
from braid_attn._encoding import encode
from braid_attn._ops import activation, modulation
from gradients import assert_gradients
from test_backward_rowwise import norm_of
from test_bad_values import assert_loud
from test_modulation import DTYPES, assert_rounds

FUNCTIONS = {
    activation.GELU: functional.gelu,
    activation.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    activation.SILU: functional.silu,
}


def fused(x, update, gate, shift, scale, index, update_norm, norm, *dtype):
    norms = encode([(update_norm, None), (norm, None)])
    return modulation.residual_modulate(x, update, gate, shift, scale, index, *norms, *dtype)


def exact(x, update, gate, shift, scale, index, update_norm, norm, *_):
    zeros, results = x.new_zeros(1 if index is None else 5, x.shape[-1]), []
    if update is not None:
        update = reference.modulate(update, zeros, zeros, index, update_norm)
        x = reference.gated_residual(x, update, zeros + 1 if gate is None else gate, index)
        results.append(x)
    if update is None or norm is not None:
        shift, scale = (zeros if table is None else table for table in (shift, scale))
        results.append(reference.modulate(x, shift, scale, index, norm))
    return results


def assert_right(x, update, gate, *rest):
    """The norm reads the sum as it was rounded."""
    got = fused(x, update, gate, *rest)
    if update is not None:
        assert_rounds(got[0], exact(x, update, gate, *rest)[0], x.dtype)
    if update is None or len(got) > 1:
        [want] = exact(x if update is None else got[0], None, None, *rest)
        assert_rounds(got[-1], want, rest[5] if len(rest) > 5 else x.dtype)


@pytest.mark.parametrize("channels", [7, 64, 1027, 5120, 16_384])
@pytest.mark.parametrize(
    "norms", [("none", "bare layer"), ("rms", "rms"), ("layer", "layer"), ("rms", "none")]
)
def test_a_residual_and_the_next_norm(backend, channels, norms):
    gate, *tables = backend.randn(3, 2, 1, channels)
    tables = [None, None] if norms[1] == "none" else tables
    inputs = (
        *backend.randn(2, 2, 5, channels, mean=1),
        gate,
        *tables,
        None,
        *(norm_of(backend, kind, channels) for kind in norms),
    )
    assert_right(*inputs)
    assert_gradients(fused, exact, inputs)


def test_gradients_of_as_many_rows_as_a_model_has(gpu):
    norms = norm_of(gpu, "rms", 3072), norm_of(gpu, "layer", 3072)
    assert_gradients(fused, exact, (*gpu.randn(2, 2, 4001, 3072), *gpu.randn(3, 2, 3072), None, *norms))


@given(st.data())
def test_any_part_may_be_absent_or_in_another_dtype(bf16, data):
    torch.manual_seed(0)
    batch, rows, channels = data.draw(st.sampled_from([(1, 9, 24), (3, 50, 1032), (2, 5, 25), (2, 0, 24)]))
    index = data.draw(st.sampled_from([None, torch.arange(rows, device=bf16.device) // 3 % 5]))
    shapes = [(1,), (batch, 1), (batch, rows)] if index is None else [(5,)]

    def table():
        shape = data.draw(st.sampled_from([None, *shapes]))
        return shape and bf16.randn(*shape, channels).to(data.draw(DTYPES))

    def norm():
        return norm_of(bf16, data.draw(st.sampled_from(["none", "rms", "layer"])), channels)

    x, update = bf16.randn(2, batch, rows, channels)
    update, gate, update_norm = (
        (None,) * 3 if data.draw(st.booleans()) else (update.to(data.draw(DTYPES)), table(), norm())
    )
    next_norm = norm()
    shift, scale = (table(), table()) if update is None or next_norm else (None, None)
    inputs = x, update, gate, shift, scale, index, update_norm, next_norm, data.draw(DTYPES)
    assert_right(*inputs)
    assert_gradients(fused, exact, inputs, bound=3 * reference.BOUND[torch.bfloat16])


@pytest.mark.parametrize("used", [0, 1])
def test_the_gradient_of_one_result_alone(bf16, used):
    inputs = *bf16.randn(2, 2, 9, 64), *bf16.randn(3, 2, 64), None, None, norm_of(bf16, "layer", 64)
    assert_gradients(lambda *x: fused(*x)[used], lambda *x: exact(*x)[used], inputs)


def test_an_index_beyond_the_next_norms_table_is_loud(bf16):
    x, index = bf16.randn(1, 1, 16), torch.full((1,), 4, device=bf16.device)

    def call():
        return fused(x, x, bf16.randn(5, 16), None, bf16.randn(3, 16), index, None, norm_of(bf16, "rms", 16))[
            1
        ]

    assert_loud(bf16, "index: holds 4;", call)


def test_only_the_sum_is_held_for_the_backward_pass_of_frozen_tables(bf16):
    x, update = (bf16.randn(1, 5, 64).requires_grad_() for _ in range(2))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()) or x, lambda x: x):
        total, _ = fused(x, update, *bf16.randn(3, 1, 64), None, None, braid.LayerNorm(None, None, 1e-6))
    assert [each.data_ptr() in saved for each in (total, x, update)] == [True, False, False]


def test_a_frozen_gate_gives_the_same_gradients(backend):
    gate, norm = backend.randn(2, 64), norm_of(backend, "bare layer", 64)

    def frozen(function):
        return lambda x, update: function(x, update, gate, None, None, None, None, norm)

    assert_gradients(frozen(fused), frozen(exact), list(backend.randn(2, 2, 9, 64)))


def activate_exactly(function, x, factor, prefix):
    out = FUNCTIONS[function](x.double()) * (1 if factor is None else factor.double())
    return out if prefix is None else torch.cat([prefix.double(), out], -1)


@pytest.mark.parametrize("channels", [7, 64, 4104, 13_824])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_an_activation_alone_and_gated_behind_a_prefix(backend, function, channels):
    x, factor = backend.randn(2, 3, 2 * channels, std=3).chunk(2, -1)
    for inputs in ((function, x, None, None), (function, x, factor, backend.randn(2, 3, 40))):
        assert_rounds(activation.activate(*inputs), activate_exactly(*inputs), backend.dtype)
        assert_gradients(activation.activate, activate_exactly, inputs)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_an_activation_of_extreme_values(backend, function):
    x = torch.tensor([[[-6e4, -200, -88, -0.0, 1e-7, 88, 200, 6e4]]]).to(backend.device, backend.dtype)
    inputs = function, x, None, None
    assert_rounds(activation.activate(*inputs), activate_exactly(*inputs), backend.dtype)
    assert_gradients(activation.activate, activate_exactly, inputs)
    assert activation.activate(function, x * torch.nan, None, None).isnan().all()


def test_an_activation_refuses_what_does_not_match(bf16):
    x = bf16.randn(2, 3, 8)
    with pytest.raises(ValueError, match="factor: has shape"):
        activation.activate(activation.SILU, x, x[:1], None)
    with pytest.raises(ValueError, match="function: "):
        activation.activate(3, x, None, None)


def test_opcheck(bf16):
    x, update, table = (bf16.randn(*shape, 16).requires_grad_() for shape in [(2, 3), (2, 3), (2,)])
    norms = encode([(None, None), (braid.RMSNorm(bf16.weight(16).requires_grad_(), 1e-6), None)])
    for op, arguments in [
        (torch.ops.braid.residual_modulate, (x, update, table, None, table, None, *norms, torch.float32)),
        (torch.ops.braid.activate, (activation.SILU, x, update, x)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}
