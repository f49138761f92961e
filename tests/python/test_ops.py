"""The ops themselves: their schemas, their place in CUDA graphs, and their FLOPs."""

from collections import Counter

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import braid_attn as braid
from braid_attn import _native
from braid_attn._ops.problem import Problem
from gradients import deterministic
from test_stored import EXACT, FOLDER, assert_as_released, load_program

CHUNKS = braid.RangeMask.block_causal([20, 40])


@pytest.mark.parametrize(
    "text", (FOLDER / "schemas.txt").read_text().splitlines(), ids=lambda x: x.split("(")[0]
)
def test_a_released_schema_only_gains_trailing_arguments_with_defaults(text):
    released = torch._C.parse_schema(text)
    now = getattr(torch.ops.braid, released.name.removeprefix("braid::")).default._schema
    arguments, results = text.split(") -> ")
    assert str(now).startswith((f"{arguments},", f"{arguments})"))
    assert str(now).endswith(f") -> {results}")
    assert all(argument.has_default_value() for argument in now.arguments[len(released.arguments) :])


def test_the_problem_only_grows_at_its_end():
    assert " ".join(Problem._fields).startswith(
        "q k v tables kinds eps scale return_lse query_masks key_masks shifts shift_layouts keep causal mask "
        "ranges cu_seqlens_q cu_seqlens_k window_before window_after softcap precision deterministic"
    )


def traced_ops(function, *inputs):
    graph = make_fx(function, tracing_mode="fake")(*inputs).graph
    return [node.target for node in graph.nodes if getattr(node.target, "namespace", "") == "braid"]


def step(x, mask):
    out = braid.attention(x * 2, x, x, mask=mask, causal=True) * 2
    return out, *torch.autograd.grad(out.sum(), x)


@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="this torch goes by the CPU input")
def test_only_calls_with_a_range_mask_or_a_store_are_marked_unsafe_for_cuda_graphs(bf16):
    def marks(ops):
        return [torch.Tag.cudagraph_unsafe in op.tags for op in ops]

    x = bf16.randn(1, 60, 2, 64).requires_grad_()
    assert marks(traced_ops(step, x, None)) == [False, False]
    assert marks(traced_ops(step, x, CHUNKS)) == [True, True]
    for name in EXACT:
        if "attention" in name:
            program, inputs = load_program(name)
            assert marks(traced_ops(program.module(), *inputs)) == [
                name.startswith(("ranged", "distributed")) or name == "masked_attention"
            ]


@pytest.mark.slow
@pytest.mark.parametrize("ranged", [False, True])
def test_inductors_cuda_graphs_hold_every_call_but_those_with_a_range_mask(gpu, monkeypatch, ranged):
    def layer(x, mask):
        return braid.attention(x * 2, x, x, mask=mask, causal=True) * 2

    def results(function, mask):
        out = function(x, mask)
        return [result.clone() for result in (out.detach(), *torch.autograd.grad(out.sum(), x))]

    def counting(name):
        run = getattr(_native, name)
        return lambda *arguments: calls.update([name]) or run(*arguments)

    x, calls = gpu.randn(1, 60, 2, 64).requires_grad_(), Counter()
    for name in ("attention", "attention_backward"):
        monkeypatch.setattr(_native, name, counting(name))
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    with deterministic():
        for first in (10, 20, 30, 40, 50):
            mask = braid.RangeMask.block_causal([first, 60 - first], window=1) if ranged else None
            want = results(layer, mask)
            calls.clear()
            torch.compiler.cudagraph_mark_step_begin()
            torch.testing.assert_close(results(compiled, mask), want, rtol=0.02, atol=0.1)
    assert calls == ({"attention": 1, "attention_backward": 1} if ranged else {})


@pytest.mark.parametrize("name", [name for name in EXACT if "attention" in name])
def test_a_stored_program_compiles(name):
    program, inputs = load_program(name)
    assert_as_released(torch.compile(program.module(), backend="aot_eager", fullgraph=True)(*inputs), name)


def flops(function, *inputs):
    with FlopCounterMode(display=False) as counter:
        function(*inputs)
    return counter.get_total_flops()


def test_flops_are_those_of_torchs_formulas_whatever_the_masks(bf16):
    formulas = torch.utils.flop_counter
    q, k, v = (x.requires_grad_() for x in bf16.qkv(2, 60, 60, 4, 16, key_heads=2, value_dim=24))
    shapes = (2, 4, 60, 16), (2, 4, 60, 16), (2, 4, 60, 24)
    forward = formulas.sdpa_flop_count(*shapes)
    backward = formulas.sdpa_backward_flop_count(shapes[2], *shapes)
    streams = [braid.Stream(q[:, :7], k[:, :3], v[:, :3]), braid.Stream(q[:, 7:], k[:, 9:], v[:, 9:])]
    past = [braid.KV(k[:, 3:9], v[:, 3:9])]
    for call in (
        lambda: braid.attention(q, k, v),
        lambda: braid.attention(q, k, v, mask=CHUNKS, causal=True, window=3),
        lambda: braid.joint_attention(streams, past=past)[0],
    ):
        assert flops(call) == forward
        assert flops(call().sum().backward) == backward


def test_flops_of_a_packed_batch_are_those_of_its_segments(bf16):
    def call(x, starts):
        return braid.varlen_attention(x, x, x, starts, starts)

    x, starts = bf16.randn(10, 2, 16), torch.tensor([0, 3, 10], device=bf16.device)
    assert flops(call, x, starts) == 4 * (3 * 3 + 7 * 7) * 2 * 16
    with FakeTensorMode() as mode:
        assert flops(call, mode.from_tensor(x), mode.from_tensor(starts)) == 4 * 10 * 10 * 2 * 16


@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        ("masked_attention", 6 * 9),
        ("ranged_attention", 6 * 9),
        ("varlen_attention", 13),
        ("local_attention", 25),
    ],
)
def test_flops_of_a_stored_program(name, pairs):
    for suffix, products in (("", 2), ("_backward", 5)):
        program, inputs = load_program(name + suffix)
        assert flops(program.module(), *inputs) == products * 2 * pairs * 2 * 16


def test_flops_of_the_distributed_op():
    program, inputs = load_program("distributed_attention")
    assert flops(program.module(), *inputs) == 4 * 6 * 9 * 2 * 16
