"""Braid's ops under forward mode and torch.func, alone and together with autograd."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import braid_attn as braid
import reference
from braid_attn._ops import activation, duals
from braid_attn._ops.problem import single_problem
from braid_attn.compat import flash_attn
from conftest import Backend
from gradients import deterministic, flatten
from sharding import as_threads
from tangents import by_duals, by_func, each_way
from test_block_ops import fused as residual_modulate

CHUNKS = [braid.RangeMask.block_causal(sizes) for sizes in ([2, 4], [5, 1])]


def layer(x, weight, bias, angles):
    norm, rope = braid.RMSNorm(weight, 1e-6), braid.Rope(angles.cos(), angles.sin())
    return braid.joint_attention([braid.Stream(x, 2 * x, x.sin(), q_norm=norm, rope=rope)], mask=bias)[0]


def exact_layer(x, weight, bias, angles):
    norm, rope = braid.RMSNorm(weight, 1e-6), braid.Rope(angles.cos(), angles.sin())
    q, k = (reference.norm_rope(*each, rope) for each in ((x, norm), (2 * x, None)))
    return reference.attention(q, k, x.sin(), bias=bias)[0].float()


def layer_inputs(backend):
    return backend.randn(2, 3, 2, 4), backend.weight(4), backend.randn(1, 2, 3, 3), backend.angles(3, 2)


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def loss_of(function):
    return lambda *inputs: function(*inputs).square().sum()


ALL = 0, 1, 2, 3
TRANSFORMS = {
    "jvp": lambda f, x: func.jvp(f, x, tuple(map(torch.cos, x))),
    "grad": lambda f, x: func.grad(loss_of(f), ALL)(*x),
    "vjp": lambda f, x: func.vjp(f, *x)[1](x[0]),
    "jacrev": lambda f, x: func.jacrev(f, ALL)(*x),
    "jacfwd": lambda f, x: func.jacfwd(f, ALL)(*x),
    "vectorized jacobian": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "vmap of grad": lambda f, x: func.vmap(lambda y: func.grad(loss_of(f), ALL)(y, *x[1:]))(
        torch.stack([x[0], -x[0]])
    ),
    "grad of vmap": lambda f, x: func.grad(loss_of(func.vmap(f, (0, None, None, None))), ALL)(
        x[0][:, None], *x[1:]
    ),
    "jvp of vmap": lambda f, x: func.jvp(
        func.vmap(lambda y: f(y, *x[1:])), (x[0][:, None],), (x[0][:, None].cos(),)
    ),
    "grad of jvp's output": lambda f, x: func.grad(lambda *y: func.jvp(f, y, x)[0].square().sum(), ALL)(*x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(fp32, name):
    inputs = layer_inputs(fp32)
    assert_close(TRANSFORMS[name](layer, inputs), TRANSFORMS[name](exact_layer, inputs))


@each_way
def test_one_pass_gives_a_tangent_and_an_output_that_has_gradients(fp32, jvp, native_calls):
    def step(function):
        out, tangent = jvp(function, inputs, tuple(x.detach().cos() for x in inputs))
        return out, tangent.detach(), torch.autograd.grad((out * tangent.detach()).sum(), inputs)

    inputs = tuple(x.requires_grad_() for x in layer_inputs(fp32))
    assert_close(step(layer), step(exact_layer))
    assert native_calls == ["attention_jvp", "attention_backward"]


def test_a_backward_pass_within_the_dual_level_gives_gradients_whose_tangents_are_nan(fp32):
    x = fp32.randn(1, 5, 2, 8).requires_grad_()
    (want,) = torch.autograd.grad(braid.attention(x, x, x).sum(), x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        got, tangent = forward_ad.unpack_dual(
            torch.autograd.grad(braid.attention(dual, dual, dual).sum(), x)[0]
        )
    assert_close(got, want)
    assert tangent.isnan().all()


OPS = {
    "attention": lambda x: braid.attention(x, x, x),
    "norm_rope": lambda x: braid.norm_rope(x, braid.RMSNorm(None, 1e-6)),
    "gated_residual": lambda x: braid.gated_residual(x[0], x[0], x[0]),
}
SECOND_DERIVATIVES = {
    "jvp of jvp": lambda f, x: func.jvp(lambda y: func.jvp(f, (y,), (x,))[1], (x,), (x,)),
    "grad of jvp": lambda f, x: func.grad(lambda y: func.jvp(f, (y,), (x,))[1].sum())(x),
    "grad of jvp by its tangent": lambda f, x: func.grad(lambda y: func.jvp(f, (x,), (y,))[1].sum())(x),
    "grad of grad": lambda f, x: func.grad(lambda y: func.grad(loss_of(f))(y).sum())(x),
    "hessian": lambda f, x: func.hessian(lambda y: f(y).sum())(x),
    "backward of func": lambda f, x: by_func(f, (x.requires_grad_(),), (x.detach(),))[1].sum().backward(),
    "backward of duals": lambda f, x: by_duals(f, (x.requires_grad_(),), (x.detach(),))[1].sum().backward(),
}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("name", SECOND_DERIVATIVES)
def test_second_derivatives_are_refused_not_dropped(op, name):
    with pytest.raises(NotImplementedError, match="second derivatives"):
        SECOND_DERIVATIVES[name](OPS[op], torch.randn(1, 3, 2, 4))


def test_a_vectorized_jacobian_in_forward_mode_is_refused():
    with pytest.raises(NotImplementedError, match=r"^vectorize: .* use torch\.func\.jacfwd"):
        torch.autograd.functional.jacobian(
            OPS["attention"], torch.randn(1, 3, 2, 4), vectorize=True, strategy="forward-mode"
        )


def test_a_learned_shift_needs_an_axis_of_positions():
    x, table = torch.randn(1, 3, 2, 4), torch.randn(2, requires_grad=True)
    with pytest.raises(ValueError, match=r"^shift: has tables of shape \[2\]"):
        braid.joint_attention([braid.Stream(x, x, x)], past=[braid.KV(x, x, braid.Rope(table, table))])


LAZILY_MADE = {
    "mask": lambda: braid.RangeMask.block_causal([1, 2]),
    "key_mask": lambda: torch.arange(3)[None] > 0,
    "query_mask": lambda: torch.arange(3)[None] > 0,
    "shift": lambda: braid.Rope(torch.zeros(1, 2), torch.ones(1, 2)),
}


@pytest.mark.parametrize("name", LAZILY_MADE)
def test_what_was_made_within_a_transform_serves_after_it(name):
    def attend(made):
        if name == "shift":
            return braid.joint_attention([braid.Stream(x, x, x)], past=[braid.KV(x, x, made)])
        return braid.attention(x, x, x, **{name: made})

    x, cache = torch.randn(1, 3, 2, 4), []
    func.jvp(lambda y: cache.append(LAZILY_MADE[name]()) or y, (x,), (x,))
    assert_close(attend(cache[0]), attend(LAZILY_MADE[name]()))


def with_a_past(q, k, cos, live):
    past = [braid.KV(k, k, braid.Rope(cos, 1 - cos))]
    return braid.joint_attention([braid.Stream(q, k, k, key_mask=live > 0)], past=past, return_lse=True)


def packed(q, k):
    starts = torch.tensor([0, 2, 6], device=q.device)
    return braid.varlen_attention(q, k, k, starts, starts, causal=True, return_lse=True)


def under_blocks(x, scores):
    return braid.attention(x, x, x, mask=braid.BlockMask(scores.argmax(-1, keepdim=True), block=64))


def by_index(x, table, scores):
    return braid.modulate(x, table, table, scores.argmax(-1))


# Each has a function and the shapes of its inputs.
MAPPED = {
    "layer": (layer, [(2, 3, 2, 4), (4,), (1, 2, 3, 3), (3, 2)]),
    "past": (with_a_past, [(2, 6, 4, 8), (2, 5, 2, 8), (1, 4), (2, 5)]),
    "ranges": (lambda q, k: braid.attention(q, k, k, mask=CHUNKS), [(2, 6, 2, 8)] * 2),
    "blocks": (under_blocks, [(2, 70, 1, 8), (1, 1, 2, 2)]),
    "packed": (packed, [(6, 4, 8), (6, 2, 8)]),
    "merge": (lambda x, y, lse: braid.merge([x, y], [lse, -lse]), [(2, 3, 2, 4), (2, 3, 2, 4), (2, 2, 3)]),
    "modulate": (braid.modulate, [(2, 3, 8), (1, 8), (2, 3, 8)]),
    "indexed": (by_index, [(2, 3, 8), (4, 8), (3, 4)]),
    "gated_residual": (braid.gated_residual, [(2, 3, 8), (2, 3, 8), (1, 1, 8)]),
    "residual_modulate": (
        lambda x, y, weight: residual_modulate(x, x, y, y, y, None, None, braid.RMSNorm(weight, 1e-6)),
        [(2, 3, 8), (2, 8), (8,)],
    ),
    "activate": (lambda *x: activation.activate(activation.SILU, *x), [(2, 3, 8)] * 3),
}


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("name", MAPPED)
def test_vmap_over_each_input_equals_a_loop(fp32, name):
    function, shapes = MAPPED[name]
    inputs = [fp32.randn(*shape) for shape in shapes]

    def with_derivatives(*given):
        def total(*x):
            return sum(result.nan_to_num(neginf=0).square().sum() for result in flatten(function(*x)))

        results = flatten(func.jvp(function, given, tuple(x.cos() for x in given)))
        return [*flatten(function(*given)), *results, *func.grad(total, tuple(range(len(given))))(*given)]

    for mapped in range(len(inputs)):

        def call(x, mapped=mapped):
            return with_derivatives(*inputs[:mapped], x, *inputs[mapped + 1 :])

        entries = fp32.randn(*shapes[mapped], 3)
        want = [torch.stack(each) for each in zip(*map(call, entries.unbind(-1)), strict=True)]
        assert_close(func.vmap(call, in_dims=-1)(entries), want)


def test_vmap_takes_one_call_unless_it_maps_a_weight(native_calls):
    x, weight, bias, angles = layer_inputs(Backend("cpu", torch.float32))
    xs, weights, biases = (torch.stack([each] * 3) for each in (x, weight, bias))
    func.vmap(func.grad(loss_of(layer), (0, 2)), (0, None, 0, None))(xs, weight, biases, angles)
    assert native_calls == ["attention", "attention_backward"]
    func.vmap(layer, (None, 0, None, None))(x, weights, bias, angles)
    assert native_calls[2:] == ["attention"] * 3


@each_way
def test_a_table_from_inference_mode(jvp):
    x = torch.randn(1, 3, 2, 4)
    with torch.inference_mode():
        rope = braid.Rope(*torch.randn(2, 3, 2))
    assert_close(*jvp(lambda y: braid.norm_rope(y, None, rope), (x,), (x.clone(),)))


def test_context_parallelism_is_refused():
    def attend(_, groups):
        x = torch.randn(1, 4, 2, 8)
        with pytest.raises(NotImplementedError, match=r"braid\.distributed has no gradient in forward mode"):
            func.jvp(lambda q: braid.distributed.attention(q, x, x, **groups), (x,), (x,))

    as_threads(1, 1, attend)


@each_way
def test_a_drop_in_for_flash_attention(bf16, jvp):
    inputs = bf16.qkv(2, 9, 9, 2, 64)
    tangents = tuple(map(torch.randn_like, inputs))
    got = jvp(lambda *x: flash_attn.flash_attn_func(*x, causal=True), inputs, tangents)
    assert_close(got, jvp(lambda *x: braid.attention(*x, causal=True), inputs, tangents))


@each_way
@pytest.mark.parametrize(("name", "backend"), [("layer", "aot_eager"), ("modulate", "eager")])
def test_a_compiled_jvp(jvp, name, backend, monkeypatch):
    monkeypatch.setattr(duals._Process, "has_traced_forward_mode", False)

    def step(*inputs):
        out, tangent = jvp(function, inputs, tuple(x.detach().cos() for x in inputs))
        return out, tangent.detach()

    def with_gradients(run):
        out, tangent = run(*inputs)
        return out, tangent, torch.autograd.grad(out.sum(), inputs)

    function, shapes = MAPPED[name]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    compiled = torch.compile(step, backend=backend, fullgraph=True)
    assert_close(with_gradients(compiled), with_gradients(step))


def test_the_ops_of_a_jvp_and_of_a_masks_gradient_pass_opcheck(bf16):
    q, k, v = bf16.qkv(2, 5, 7, 2, 64)
    mask = bf16.randn(1, 2, 5, 7)
    problem = single_problem(q, k, v, None, True, mask=mask)
    with_tangents = problem._replace(tangents=[torch.randn_like(q), None, torch.randn_like(v), mask.cos()])
    torch.library.opcheck(torch.ops.braid.attention.default, tuple(with_tangents))
    with deterministic():
        torch.library.opcheck(
            torch.ops.braid.attention.default, tuple(problem._replace(mask=mask.requires_grad_()))
        )
