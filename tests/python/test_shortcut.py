"""An eager call skips torch's dispatcher only if nothing could tell."""

import contextlib
import dataclasses
import pickle
import threading

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import braid_attn as braid
import poison
from braid_attn._ops import call
from braid_attn.compat.flash_attn import flash_attn_func


def joint(x, weight, **options):
    norm, rope = braid.RMSNorm(weight, 1e-6), braid.Rope(x[0, :, 0, :8].detach(), x[0, :, 1, :8].detach())
    return braid.joint_attention([braid.Stream(x, x, x, q_norm=norm, k_norm=norm, rope=rope)] * 2, **options)


def cached(x, weight):
    shift, store = braid.Rope(x[0, :1, 0, :8].detach(), x[0, :1, 1, :8].detach(), "half"), []
    outs, lses = joint(
        x, weight, past=[braid.KV(x, x, shift, x[..., 0, 0] > 0)], store=store, return_lse=True
    )
    return *outs, *lses, store[1].k, store[1].v


def varlen(x, _):
    starts = torch.arange(3, device=x.device) * 4
    return braid.varlen_attention(x[0], x[0], x[1], starts, starts, return_lse=True)


CHUNKS = braid.RangeMask.block_causal([4, 6])

# They take an x of shape [2, 10, 4, 64] and a weight of [64].
CALLS = {
    "attention": joint,
    "masked_attention": cached,
    "ranged_attention": lambda x, _: braid.attention(x, x, x, mask=CHUNKS, scale=1, return_lse=True),
    "varlen_attention": varlen,
    "local_attention": lambda x, _: [flash_attn_func(x, x, x, window_size=(2, 1), softcap=5.0)],
    "norm_rope": lambda x, weight: [braid.norm_rope(x, braid.LayerNorm(weight, weight, 1e-6))],
    "merge": lambda x, _: braid.merge([x, -x], [x[..., index].mT.float() for index in range(2)]),
    "modulate": lambda x, weight: [braid.modulate(x[0], x[1], x[1], norm=braid.RMSNorm(weight, 1e-6))],
    "gated_residual": lambda x, _: [braid.gated_residual(x[0], x[1], x[1, 0], (x[0, 0, :, 0] > 0).long())],
}
each_op = pytest.mark.parametrize("name", CALLS)


def op_of(name):
    return "attention" if name.endswith("attention") else name


def packets(seen):
    """The names of ops, without those of their overloads."""
    return {name.rpartition(".")[0] for name in seen}


@pytest.fixture
def inputs(bf16):
    return bf16.randn(2, 10, 4, 64), bf16.weight(64)


@pytest.fixture(params=["DLPack", "by attribute"])
def _each_reader(request, poisoned_memory):
    """The first uses torch's own DLPack allocator. Older versions of torch have only the second."""
    if request.param == "DLPack":
        call.connect()
    else:
        call.connect(exchange=None)


@pytest.fixture
def dispatched(monkeypatch):
    """The names of Braid's ops that enter the dispatcher. torch does not know that they are being noted."""
    names, enter = [], torch._ops.OpOverload.__call__

    def note(op, *arguments, **options):
        if op.namespace == "braid":
            names.append(op._opname)
        return enter(op, *arguments, **options)

    monkeypatch.setattr(torch._ops.OpOverload, "__call__", note)
    return names


class Noting:
    def __init__(self):
        super().__init__()
        self.seen = set()

    def note(self, func, _types, args=(), kwargs=None):
        self.seen.add(str(func))
        return func(*args, **(kwargs or {}))


class FunctionMode(Noting, TorchFunctionMode):
    __torch_function__ = Noting.note


class DispatchMode(Noting, TorchDispatchMode):
    __torch_dispatch__ = Noting.note


def assert_same(got, want):
    torch.testing.assert_close(list(got), list(want), rtol=0, atol=0)


@each_op
@pytest.mark.usefixtures("_each_reader")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_direct_call_agrees_with_the_op(inputs, dispatched, name, mode):
    x, weight = inputs
    weight = torch.nn.Parameter(weight, requires_grad=mode is not torch.enable_grad)
    with mode():
        short = CALLS[name](x, weight)
        assert not dispatched
        with FunctionMode():
            assert_same(short, CALLS[name](x, weight))
    assert set(dispatched) == {op_of(name)}
    assert not any(result.requires_grad for result in short)


@each_op
def test_a_gradient_goes_through_the_op_and_comes_back_either_way(inputs, dispatched, name):
    x, weight = inputs
    total = sum(result.float().square().sum() for result in CALLS[name](x.requires_grad_(), weight))
    short = torch.autograd.grad(total, x, retain_graph=True)
    assert set(dispatched) == {op_of(name)}
    with DispatchMode() as mode:
        torch.testing.assert_close(short, torch.autograd.grad(total, x))
    assert f"braid.{op_of(name)}_backward" in packets(mode.seen)


def test_one_weight_that_wants_a_gradient_is_noticed(inputs):
    x, weight = inputs
    assert all(out.requires_grad for out in joint(x, torch.nn.Parameter(weight)))


@each_op
@pytest.mark.parametrize("kind", [FunctionMode, DispatchMode])
@pytest.mark.parametrize("grad", [False, True])
def test_modes_see_the_op(inputs, name, kind, grad):
    with torch.set_grad_enabled(grad), kind() as mode:
        CALLS[name](*inputs)
    assert f"braid.{op_of(name)}" in packets(mode.seen)


@each_op
def test_the_profiler_sees_the_op(inputs, name):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        CALLS[name](*inputs)
    assert f"braid::{op_of(name)}" in {event.name for event in profile.events()}


def test_a_profiler_on_another_thread_may_see_the_op(inputs, dispatched):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        thread = threading.Thread(target=joint, args=inputs)
        thread.start()
        thread.join()
    assert dispatched == ["attention"]


def compiled_graph(function, x):
    graphs = []
    torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(x)
    return graphs[0].graph


def exported_graph(function, x):
    module = type("Layer", (torch.nn.Module,), {"forward": lambda _, x: function(x)})()
    return torch.export.export(module, (x,), strict=False).graph


TRACERS = {
    "compile": compiled_graph,
    "export": exported_graph,
    "make_fx": lambda function, x: make_fx(function)(x).graph,
    "make_fx before dispatch": lambda function, x: make_fx(function, pre_dispatch=True)(x).graph,
    "jit": lambda function, x: torch.jit._trace.trace(function, x, check_trace=False).graph,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("tracer", TRACERS)
def test_tracers_see_the_op(inputs, tracer):
    graph = TRACERS[tracer](lambda x: braid.gated_residual(x, x, x), inputs[0][0])
    assert "braid.gated_residual" in str(graph).replace("::", ".")


def test_a_subclass_with_a_torch_function_sees_the_op(inputs):
    seen = set()

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.add(str(func))
            return super().__torch_function__(func, types, args, kwargs)

    x = inputs[0]
    braid.attention(x, x, x.as_subclass(Watched))
    assert "braid.attention.default" in seen


def test_a_subclass_with_a_torch_dispatch_sees_the_op(inputs):
    x = inputs[0]
    out = braid.norm_rope(TwoTensor(x, -x), braid.RMSNorm(None, 1e-6))
    assert_same([out.a, out.b], [braid.norm_rope(y, braid.RMSNorm(None, 1e-6)) for y in (x, -x)])


@pytest.mark.usefixtures("_each_reader")
def test_tensors_without_memory_go_to_the_op(inputs, dispatched):
    fake = FakeTensorMode().from_tensor(inputs[0])
    for x in (fake, inputs[0].to("meta")):
        dispatched.clear()
        assert braid.attention(x, x, x).shape == x.shape
        assert set(dispatched) == {"attention"}
    with pytest.raises(NotImplementedError, match="Sparse"):
        joint(inputs[0], inputs[1].to_sparse())


def test_function_transforms_see_the_op(inputs, dispatched):
    x = inputs[0]
    assert_same(torch.vmap(braid.gated_residual)(x, x, x), [braid.gated_residual(y, y, y) for y in x])
    assert_same([torch.func.functionalize(braid.norm_rope)(x)], [x])
    assert dispatched == ["gated_residual", "gated_residual", "norm_rope"]  # vmap's rule calls the op again.
    assert_same([torch.func.grad(lambda y: braid.norm_rope(y).sum())(x)], [torch.ones_like(x)])


@pytest.mark.parametrize("grad", [False, True])
def test_a_tangent_is_not_dropped(inputs, grad):
    x, weight = inputs
    with torch.set_grad_enabled(grad), forward_ad.dual_level():
        dual = forward_ad.make_dual(weight, weight)
        assert all(forward_ad.unpack_dual(out).tangent.any() for out in joint(x, dual))


@pytest.mark.usefixtures("_each_reader")
@pytest.mark.parametrize("way", [contextlib.nullcontext, FunctionMode])
def test_lazy_tensors_are_read_by_value(inputs, way):
    x, weight = inputs
    zeros = torch._efficientzerotensor((3, *x.shape[1:]), dtype=x.dtype, device=x.device)
    with way():
        assert_same(joint(torch._neg_view(x), torch._neg_view(weight)), joint(-x, -weight))
        for q in (zeros[:2], zeros[1:]):
            assert_same([braid.attention(q, x, x)], [braid.attention(torch.zeros_like(x), x, x)])
        assert_same(joint(x, zeros[1, 0, 0]), joint(x, torch.zeros_like(weight)))


@pytest.mark.usefixtures("_each_reader")
def test_scratch_beyond_the_gpus_memory_raises_torchs_own_error(gpu):
    q = gpu.randn(1, 1, 4096, 512)
    k = q.expand(-1, 1 << 18, -1, -1)  # Its norm needs a terabyte.
    with pytest.raises(torch.OutOfMemoryError):
        braid.joint_attention([braid.Stream(q, k, k, k_norm=braid.RMSNorm(None, 1e-6))])
    assert torch.equal(braid.attention(q, q, q), q)


@pytest.mark.usefixtures("_each_reader")
@pytest.mark.parametrize("dtype", call.DTYPES)
def test_every_dtype_is_read_as_itself(inputs, dtype):
    x = inputs[0]
    with pytest.raises(TypeError, match=f"is {str(dtype).removeprefix('torch.')};"):
        braid.attention(x.half() if dtype == x.dtype else x, x.to(dtype), x)


@pytest.mark.usefixtures("_each_reader")
@pytest.mark.parametrize("dtype", [torch.complex64, torch.uint16, torch.float8_e4m3fn])
def test_other_dtypes_are_refused_by_name(inputs, dtype):
    x, weight = inputs
    with pytest.raises(TypeError, match=f"^q: is {dtype}; expected bfloat16, float16 or float32, or for a"):
        braid.attention(x.to(dtype), x, x)
    with pytest.raises(TypeError, match=f"^q_norm: is {dtype}; expected"):
        joint(x, weight.to(dtype))


@pytest.mark.usefixtures("_each_reader")
def test_a_tensor_on_another_device_is_refused_by_name(gpu):
    x = gpu.randn(2, 10, 4, 64)
    with pytest.raises(ValueError, match=f"^v: is on cpu; expected {x.device}, like the first tensor"):
        braid.attention(x, x, x.cpu())
    with pytest.raises(ValueError, match=f"^k: is on {x.device}; expected cpu"):
        braid.attention(x.cpu(), x, x)


def test_outputs_and_scratch_memory_start_poisoned(inputs, monkeypatch):
    made, fill = [], poison._poisoned
    monkeypatch.setattr(poison, "_poisoned", lambda x: made.append(fill(x).clone()) or x)
    joint(*inputs)
    assert {x.dtype for x in made} == {inputs[0].dtype, torch.uint8}
    assert all((x.view(torch.uint8) == 0xFF).all() for x in made)


def test_an_op_refuses_lists_that_are_too_short(inputs):
    x = inputs[0]
    with pytest.raises(ValueError, match="too short"):
        torch.ops.braid.attention([x], [x], [x], [None] * 7, [0] * 4, [0.0] * 2, None, False)


def test_a_stream_is_a_frozen_dataclass(bf16):
    stream = bf16.stream(5)
    names = [field.name for field in dataclasses.fields(stream)]
    assert list(vars(stream)) == list(vars(pickle.loads(pickle.dumps(stream)))) == names
    assert dataclasses.replace(stream, keep=False).rope is stream.rope
    with pytest.raises(dataclasses.FrozenInstanceError):
        stream.keep = False
