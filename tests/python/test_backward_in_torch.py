"""Gradients under autocast, checkpointing, compile and CUDA graphs, and those that Braid refuses."""

import dataclasses
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import braid_attn as braid
import reference
from braid_attn._encoding import encode
from gradients import deterministic, gradients_of
from reference import BOUND, assert_close


def layer(x, weight, tables, past, *, rope, live, mask, starts):
    """Uses every op."""
    norm = braid.RMSNorm(weight, 1e-6)
    h = braid.modulate(x, tables[0], tables[1], live[0].long(), braid.LayerNorm(None, None, 1e-6))
    q = h.unflatten(-1, (2, 64))
    stream = braid.Stream(q, q.flip(2), q, q_norm=norm, k_norm=norm, rope=rope, key_mask=live)
    (ranged,), (ranged_lse,) = braid.joint_attention([stream], mask=mask, return_lse=True)
    (cached,) = braid.joint_attention([stream], past=[past], causal=True)
    unmasked, unmasked_lse = braid.attention(braid.norm_rope(q, norm, rope), past.k, past.v, return_lse=True)
    merged, _ = braid.merge([ranged, unmasked], [ranged_lse, unmasked_lse])
    packed = braid.varlen_attention(merged[0], cached[0], cached[1], starts, starts)
    return braid.gated_residual(x, (merged + packed).flatten(2), tables[2], live.long())


def layer_inputs(backend, rows):
    past = braid.KV(*backend.qkv(2, 0, 40, 2, 64)[1:], backend.rope(1, 32))
    options = {
        "rope": backend.rope(rows, 32),
        "live": torch.rand(2, rows, device=backend.device) < 0.8,
        "mask": braid.RangeMask.block_causal([20, rows - 20]),
        "starts": torch.tensor([0, 30, rows - 5], device=backend.device),
    }
    return (backend.randn(2, rows, 128), backend.weight(64), backend.randn(3, 2, 128, std=0.3), past), options


def bind(function, options):
    return lambda *inputs: function(*inputs, **options)


@pytest.mark.parametrize("how", ["checkpoint", "reentrant", "offload"])
def test_recomputed_or_offloaded_activations_change_nothing(bf16, how):
    (x, weight, tables, past), options = layer_inputs(bf16, 150)

    def gradients(run):
        leaves = [t.clone().requires_grad_() for t in (x, weight, tables)]
        run(lambda *given: layer(*given, past, **options), *leaves).square().sum().backward()
        return [leaf.grad for leaf in leaves]

    def saving(function, *leaves):
        if how != "offload":
            return checkpoint(function, *leaves, use_reentrant=how == "reentrant")
        with torch.autograd.graph.save_on_cpu():
            return function(*leaves)

    with deterministic():
        assert all(
            map(torch.equal, gradients(saving), gradients(lambda function, *leaves: function(*leaves)))
        )


def test_checkpointing_frees_what_attention_would_hold(bf16):
    held = []

    def attend(x):
        q = 2 * x
        out = braid.attention(q, q, q)
        held.extend(map(weakref.ref, (q, out)))
        return 2 * out

    result = checkpoint(attend, bf16.randn(1, 9, 2, 64).requires_grad_(), use_reentrant=False)
    assert result.requires_grad
    assert [reference() for reference in held] == [None, None]


def test_autocast_gives_each_input_a_gradient_in_its_own_dtype(bf16):
    q, k, v = bf16.qkv(1, 100, 130, 2, 64)
    attend = torch.autocast(bf16.device, torch.bfloat16)(braid.attention)
    got, seeds = gradients_of(attend, (q.float(), k.float(), v))
    want, _ = gradients_of(lambda *x: reference.attention(*x)[0], (q, k, v), dtype=torch.float64, seeds=seeds)
    assert [x.dtype for x in got] == [torch.float32, torch.float32, torch.bfloat16]
    for mine, true in zip(got, want, strict=True):
        assert_close(mine, true, 3 * BOUND[torch.bfloat16])


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compiled_graph_trains_at_every_length(bf16, compiler):
    compiled = torch.compile(layer, backend=compiler, fullgraph=True, dynamic=True)
    for rows in (96, 131, 200):
        inputs, options = layer_inputs(bf16, rows)
        want, seeds = gradients_of(bind(layer, options), inputs)
        with torch._dynamo.config.patch(error_on_recompile=True):
            got, _ = gradients_of(bind(compiled, options), inputs, seeds=seeds)
        for mine, eager in zip(got, want, strict=True):
            assert_close(mine, eager, 3 * BOUND[bf16.dtype])


def test_an_exported_program_trains(bf16):
    class Attend(torch.nn.Module):
        def forward(self, q, k, v):
            return braid.attention(q, k, v, causal=True)

    inputs = bf16.qkv(1, 50, 70, 2, 64)
    with deterministic():
        want, seeds = gradients_of(Attend(), inputs)
        got, _ = gradients_of(torch.export.export(Attend(), inputs).module(), inputs, seeds=seeds)
    assert all(map(torch.equal, got, want))


@pytest.mark.slow
def test_opcheck_with_gradients(bf16):
    s = bf16.stream(20)
    for leaf in (s.q, s.k, s.v, s.q_norm.weight):
        leaf.requires_grad_()
    transform = (s.q_norm, s.rope)
    lse = torch.randn(2, 3, 20, device=bf16.device, requires_grad=True)
    x, table = (bf16.randn(*shape, 64).requires_grad_() for shape in ((2, 5), (2,)))
    packed = [bf16.randn(20, 2, 64).requires_grad_() for _ in range(3)]
    starts = torch.tensor([0, 7, 20], device=bf16.device)
    ops = torch.ops.braid
    for op, arguments in [
        (ops.attention, ([s.q], [s.k], [s.v], *encode([transform] * 2), None, False)),
        (ops.varlen_attention, (*packed, starts, starts, True, None, False)),
        (ops.norm_rope, (s.q, *encode([transform]))),
        (ops.merge, ([s.q, s.v], [lse, lse.detach() + 1])),
        (ops.modulate, (x, table, table, None, *encode([(s.q_norm, None)]))),
        (ops.gated_residual, (x, x, table, None)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def test_a_cuda_graph_replays_a_training_step_on_new_inputs(gpu):
    """Capture also fails if a call waits for the host."""
    (inputs, options), (others, other_options) = (layer_inputs(gpu, 300) for _ in range(2))
    step = bind(layer, options)
    with deterministic():
        _, seeds = gradients_of(step, inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            got, _ = gradients_of(step, inputs, seeds=seeds)
        inputs[0].copy_(others[0])
        options["live"].copy_(other_options["live"])
        graph.replay()
        assert all(map(torch.equal, got, gradients_of(step, inputs, seeds=seeds)[0]))


def test_the_thread_count_changes_no_gradient(bf16):
    if bf16.device != "cpu":
        pytest.skip("the GPU has no threads to set")
    stream = dataclasses.replace(bf16.stream(700, batch=1, heads=1), k_norm=None)
    want, seeds = gradients_of(braid.joint_attention, ([stream],))
    threads = torch.get_num_threads()
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            assert all(
                map(torch.equal, gradients_of(braid.joint_attention, ([stream],), seeds=seeds)[0], want)
            )
    finally:
        torch.set_num_threads(threads)


def test_extra_memory_is_the_sums_of_q_and_little_else(gpu):
    streams = [gpu.stream(rows, batch=1, heads=33, dim=128) for rows in (512, 3584)]
    leaves = [x.requires_grad_() for s in streams for x in (s.q, s.k, s.v)]
    outs = braid.joint_attention(streams)
    seeds = [torch.randn_like(out) for out in outs]
    torch.cuda.reset_peak_memory_stats()
    gradients = torch.autograd.grad(outs, leaves, seeds, retain_graph=True)
    stats = torch.cuda.memory_stats()
    extra = stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]
    assert extra <= 1.04 * 4 * sum(x.numel() for x in gradients[::3]) + 52e6


def test_tables_made_in_inference_mode_serve_in_training(bf16):
    with torch.inference_mode():
        rope, mask = bf16.rope(30, 32), braid.RangeMask.block_causal([10, 20])
    got, _ = gradients_of(
        lambda *x: braid.joint_attention([braid.Stream(*x, rope=rope)], mask=mask), bf16.qkv(1, 30, 30, 2, 64)
    )
    assert all(x.isfinite().all() for x in got)


def test_a_broadcast_mask_made_in_inference_mode_stays_small(bf16):
    with torch.inference_mode():
        mask = torch.ones(1, 1, 1, 512, dtype=torch.bool, device=bf16.device).expand(2, 4, 512, 512)
    x, saved = bf16.randn(2, 512, 4, 64).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda held: saved.append(held) or held, lambda held: held):
        braid.attention(x, x, x, mask=mask)
    assert [held.untyped_storage().nbytes() for held in saved if held.dtype == torch.bool] == [512]


@pytest.mark.parametrize("changed", ["k", "key_mask", "out"])
def test_changing_what_the_backward_pass_needs_raises(bf16, changed):
    q, k, v = bf16.qkv(1, 9, 9, 2, 64)
    key_mask = torch.ones(1, 9, dtype=torch.bool, device=bf16.device)
    out = braid.attention(q.requires_grad_(), k, v, key_mask=key_mask)
    {"k": k, "key_mask": key_mask, "out": out}[changed].zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


def test_second_derivatives_are_refused_not_dropped(bf16):
    x = bf16.randn(1, 4, 2, 64).requires_grad_()
    for out in (braid.attention(x, x, x), braid.norm_rope(x, braid.RMSNorm(None, 1e-6))):
        (gradient,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        with pytest.raises(NotImplementedError, match="second derivatives"):
            gradient.sum().backward()
