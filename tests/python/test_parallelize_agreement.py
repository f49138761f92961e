"""Ranks that give a parallelized model different inputs, weights or orders never get an unmarked result."""

import dataclasses
import types
from functools import partial

import numpy as np
import peft
import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.two_tensor import TwoTensor

import braid_attn as braid
import ranks
import tiny_models
from braid_attn._digest import digest
from braid_attn.diffusers import Gather, Plan, Split, _weights
from braid_attn.diffusers._inputs import Inputs
from mismatches import nudged, on_each_route
from reference import error
from test_parallelize import CUSTOM_PLAN, Custom, Layer, Processor


def parallel(make, backend):
    torch.manual_seed(0)
    subject = make().to(backend.device, backend.dtype)
    braid.diffusers.parallelize(subject, ring=2)
    return subject


def output_and_gradient(subject, **changes):
    """The `changes` are those of rank 1."""
    inputs = {**subject.inputs, **(changes if dist.get_rank() == 1 else {})}
    inputs["hidden_states"] = inputs["hidden_states"].clone().requires_grad_()
    out = dataclasses.replace(subject, inputs=inputs)()
    return [out, *torch.autograd.grad(out.sum(), inputs["hidden_states"])]


def check_inputs(route):
    subject = parallel(tiny_models.qwen_image, route.backend)
    call = partial(output_and_gradient, subject)
    bad_calls = [
        (partial(call, **{name: nudged(subject.inputs[name])}), f"^{name}: has other values on shard 1")
        for name in ("timestep", "hidden_states", "encoder_hidden_states", "encoder_hidden_states_mask")
    ]
    route.require_loud(call, bad_calls)
    for change, text in [
        ({"encoder_hidden_states_mask": None}, "encoder_hidden_states_mask: the shape"),
        ({"attention_kwargs": {"scale": 0.5}}, "attention_kwargs: the value"),
    ]:
        with pytest.raises(ValueError, match=text):
            call(**change)
    autocast = torch.autocast(route.backend.device, enabled=dist.get_rank() == 1)
    with autocast, pytest.raises(TypeError, match="the autocast dtype"):
        call()
    assert call(attention_kwargs=None)[0].isfinite().all()  # The default.


def check_weights(route):
    rank, subject = dist.get_rank(), parallel(tiny_models.flux, route.backend)
    model, text = subject.model, r"^model\.x_embedder\.weight: has other values on shard 1"
    weight = model.x_embedder.weight
    values = weight.detach().clone()

    def spoil():
        with torch.no_grad():
            weight.copy_(nudged(values) if rank else values)

    def mended():
        weight.data.copy_(values)
        return [subject()]

    # The second call has no change to read, and must be marked all the same.
    route.require_loud(mended, [(lambda: spoil() or [subject(), subject()], text)])
    spoil()
    for _ in range(2):
        with pytest.raises(ValueError, match=text):  # noqa: PT012
            for _ in range(2):
                assert subject().isnan().all()
    mended()

    # torch sees one rank's write and not the other's, as after loading on one rank and a broadcast.
    (weight.data if rank else weight.detach()).add_(1)
    assert subject().isfinite().all()

    # It sees none at all. The very next call is loud, whichever weight it is.
    for name, x in list(model.named_parameters())[::20]:
        before = x.detach().clone()
        route.require_loud(
            lambda x=x, before=before: [x.data.copy_(before), subject()][1:],
            [
                (
                    lambda x=x: [x.data[-1].add_(rank), subject()][1:],
                    f"^model.{name}: has other values on shard 1",
                )
            ],
        )

    def add_adapter():
        torch.manual_seed(1)
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))

    for step in (add_adapter, partial(model.set_adapters, "default", 0.5), model.fuse_lora):
        if rank == 1:
            step()
        with pytest.raises(ValueError, match=r"attn\.to_q"):
            subject()
        if rank == 0:
            step()
        assert subject().isfinite().all()


def check_order(route):
    rank, subject = dist.get_rank(), parallel(tiny_models.flux, route.backend)
    states = subject.inputs["hidden_states"].requires_grad_()
    want = torch.autograd.grad(subject().sum(), states)[0]
    for prepare in (lambda: None, subject.model.enable_gradient_checkpointing):
        prepare()
        losses = [subject().sum() for _ in range(2)]
        with pytest.raises(ValueError, match="order of backward passes"):
            losses[rank].backward()
        loss = subject().sum()
        with pytest.raises(ValueError, match="order of calls"):
            loss.backward() if rank else subject()
        assert error(torch.autograd.grad(subject().sum(), states)[0], want) <= route.tolerance

    # Only the first rank goes on to average the gradient of the input.
    loss = subject().sum()
    with pytest.raises(ValueError, match="order of calls"):  # noqa: PT012
        torch.autograd.grad(loss, subject.model.x_embedder.weight if rank else states)
        subject()
    assert subject().isfinite().all()


def check_skipped_blocks(route):
    subject = parallel(tiny_models.wan, route.backend)
    subject.model.blocks[dist.get_rank()].forward = lambda x, *_: x
    with pytest.raises(ValueError, match=r"idle layers is \['blocks.0.attn1'\] on shard 0"):
        subject()


def check_model(route):
    route.install()
    for check in (check_inputs, check_weights, check_order, check_skipped_blocks):
        check(route)
    return True


@on_each_route
def test_inputs_weights_and_the_order_of_backward_passes_are_compared(route):
    assert ranks.run(2, check_model, route, device=route.backend.device) == [True] * 2


def check_no_sync(backend):
    """Only Braid's hooks are held to this, and not diffusers' own code."""
    subject = parallel(tiny_models.flux, backend)
    optimizer = torch.optim.SGD(subject.model.parameters(), lr=1e-3)
    subject()
    subject.model.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"), prepend=True)
    subject.model.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"))
    for weight in subject.model.parameters():
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    return all(subject().isfinite().all() for _ in range(2))


def test_weights_are_compared_with_no_sync(gpu):
    assert ranks.run(2, check_no_sync, gpu, device="cuda") == [True] * 2


@pytest.mark.parametrize(
    "shape", [(9,), (3, 5), (1, 6, 64), (384, 384), (1152, 384), (16, 640), (96, 4, 2, 3, 3)]
)
def test_the_sample_of_a_weight_has_every_row_and_column(shape):
    reads = torch.zeros(shape, dtype=torch.bool)
    _weights._sample_of(reads).fill_(True)
    matrix = reads.view(len(reads), -1)
    assert matrix.any(0).all()
    assert matrix.any(1).all()
    assert matrix.sum() <= 2 * max(matrix.shape)


def test_the_sample_of_a_transposed_weight_has_every_tile():
    reads = torch.zeros(384, 384, dtype=torch.bool).T
    _weights._sample_of(reads).fill_(True)
    assert reads.sum() <= 2 * 384
    assert reads.reshape(12, 32, 12, 32).any(3).any(1).all()


class Packed(torch.nn.Parameter):
    """As bitsandbytes and GGUF keep a weight."""


@torch.no_grad()
def check_kinds_of_weights(route):
    route.install()
    rank, subject = dist.get_rank(), parallel(tiny_models.flux, route.backend)
    packed, inner, other = (route.backend.randn(8, 8) for _ in range(3))
    subject.model.packed = Packed(packed, requires_grad=False)
    subject.model.wrapped = torch.nn.Parameter(TwoTensor(other, inner), requires_grad=False)
    for x, name in ((packed, "packed"), (inner, "wrapped, part 1")):
        values = x.clone()
        route.require_loud(
            lambda x=x, values=values: [x.data.copy_(values), subject()][1:],
            [(lambda x=x: [x.data.add_(rank), subject()][1:], f"^model.{name}: has other values on shard 1")],
        )

    memory = StorageWeakRef(subject.model.proj_out.weight.untyped_storage())
    subject.model.double()
    return memory.expired()


@on_each_route
def test_quantised_weights_are_compared_and_none_is_kept_alive(route):
    assert ranks.run(2, check_kinds_of_weights, route, device=route.backend.device) == [True] * 2


def check_offloaded_weights(backend):
    subject = parallel(tiny_models.flux, backend)
    want = subject()
    subject.model.cpu().enable_group_offload(torch.device(backend.device), num_blocks_per_group=1)
    with torch.no_grad():
        assert error(subject(), want) < 0.03
        subject.model.transformer_blocks[1].attn.to_q.weight.data.add_(dist.get_rank())
        with pytest.raises(ValueError, match=r"blocks\.1\.attn\.to_q\.weight: has other values"):
            subject()
    return True


def test_offloaded_weights_are_compared(gpu):
    assert ranks.run(2, check_offloaded_weights, gpu, device="cuda") == [True] * 2


@torch.no_grad()
def check_captured_model(backend):
    rank, model, tokens = dist.get_rank(), Custom().to(backend.device), backend.randn(2, 12, 16).float()
    braid.diffusers.register_plan(Custom, CUSTOM_PLAN)
    braid.diffusers.parallelize(model, ulysses=2)
    want, graphs, outs = model(tokens, None), [torch.cuda.CUDAGraph() for _ in range(2)], []
    for graph in graphs:
        with torch.cuda.graph(graph):
            outs.append(model(tokens, None))

    graphs[0].replay()
    assert torch.equal(outs[0], want)
    graphs[rank].replay()
    assert outs[rank].isnan().all()
    with pytest.raises(ValueError, match="replayed another CUDA graph"):
        model(tokens, None)
    model.last.qkv.weight.data[0].add_(rank)
    graphs[1].replay()
    assert outs[1].isnan().all()
    with pytest.raises(ValueError, match=r"last\.qkv\.weight: has other values"):
        model(tokens, None)
    return True


def test_a_captured_model_compares_its_weights_and_the_order_of_replays(gpu):
    assert ranks.run(2, check_captured_model, gpu, device="cuda") == [True] * 2


@dataclasses.dataclass(slots=True, frozen=True)
class Options:
    strength: object


class Conditioned(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Layer(Processor())

    def forward(self, tokens, options, extras, log):
        log.append(None)
        return self.layer(tokens * options.strength[0] + extras.shifts["late"].sin() + extras.same)


def check_gradients_of_nested_inputs():
    model, tokens, log = Conditioned(), torch.randn(2, 6, 16), []
    leaves = strength, shift = [torch.randn(16, requires_grad=True) for _ in range(2)]
    options, extras = Options([strength]), types.SimpleNamespace(shifts={"late": shift}, same=strength)
    extras.itself = extras
    want = torch.autograd.grad(model(tokens, options, extras, log).square().sum(), leaves)
    plan = Plan(
        inputs={"": {"tokens": Split("rows")}}, attention={"layer": ("rows",)}, outputs={"": Gather("rows")}
    )
    braid.diffusers.register_plan(Conditioned, plan)
    braid.diffusers.parallelize(model, ring=2)
    got = torch.autograd.grad(model(tokens, options, log=log, extras=extras).square().sum(), leaves)
    assert options.strength[0] is extras.same is strength
    assert len(log) == 2
    return max(map(error, got, want))


def test_gradients_of_inputs_are_averaged_wherever_they_lie():
    assert max(ranks.run(2, check_gradients_of_nested_inputs)) < 1e-5


def containing_itself(item):
    items = [item]
    items.append(items)
    return items


@pytest.mark.parametrize(
    "make",
    [
        lambda n: n,
        lambda n: complex(1, n),
        lambda n: [None, 0][n],
        lambda n: [[]] * n,
        lambda n: bytes([n]),
        lambda n: {"a": ({n},)},
        lambda n: [torch.float16, torch.bfloat16][n],
        lambda n: np.float32(n),
        lambda n: np.arange(5000) == 2500 + n,
        lambda n: torch.Generator().manual_seed(n),
        lambda n: [torch.sin, torch.cos][n],
        lambda n: Options(torch.tensor([1, n * 1j]).conj()),
        lambda n: types.SimpleNamespace(mask=torch.tensor([1, n]).to_sparse()),
        containing_itself,
    ],
)
def test_every_kind_of_input_counts(make):
    def described(number):
        inputs = Inputs({"given": make(number)})
        return inputs.metadata, {name: digest([x]).item() for name, x in inputs.values.items()}

    assert described(0) == described(0) != described(1)
