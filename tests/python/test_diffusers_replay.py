"""Blocks and models are recorded once and replayed, until anything that they depend on changes."""

import collections
import copy
import gc
import random
import sys
import types
import weakref

import pytest
import torch
from diffusers.models import attention_dispatch, embeddings
from diffusers.models.lora import LoRACompatibleLinear
from diffusers.models.transformers import transformer_flux2
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from torch.nn import functional

import braid_attn as braid
import tiny_models
from block_tools import enabled, peak_bytes
from braid_attn import _interception
from braid_attn.diffusers import _processor
from braid_attn.diffusers._blocks import _block_class, _operations
from braid_attn.diffusers._replay import _cache
from reference import error

REPLAYED = [tiny_models.flux, tiny_models.z_image_of_one_sample, tiny_models.wan]


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@pytest.fixture
def runs(monkeypatch):
    """The names of the classes whose Python runs in a call of a subject."""
    names, run = [], _block_class.run_block
    monkeypatch.setattr(_block_class, "run_block", lambda *x: names.append(x[0].__name__) or run(*x))

    def runs(subject):
        names.clear()
        subject()
        return list(names)

    return runs


def warmed(make):
    """Z-Image fills its tables of RoPE in the first call, and is recorded in the second."""
    stock, subject, _ = enabled(make)
    for _ in range(2):
        subject()
    return stock, subject


@pytest.mark.parametrize("make", [*REPLAYED, tiny_models.qwen_image, tiny_models.z_image])
def test_a_replay_repeats_the_first_call_bit_for_bit(bf16, make, runs, monkeypatch):
    if bf16.device == "cpu":
        monkeypatch.setattr(_operations, "has_fast_epilogue", lambda _: True)
    stock, subject, _ = enabled(lambda: make().to(bf16.device, bf16.dtype))
    first = subject()
    assert error(first, stock()) < 2e-2
    for _ in range(2):
        assert torch.equal(subject(), first)
    # A ragged batch of Z-Image builds its mask in place, so only its blocks are replayed.
    assert runs(subject) == (["ZImageTransformer2DModel"] if make is tiny_models.z_image else [])
    assert torch.equal(subject(), first)


@pytest.mark.parametrize("make", [*REPLAYED, tiny_models.qwen_image])
def test_a_replay_takes_less_memory_than_the_first_call(make):
    _, subject, _ = enabled(lambda: make(image=(16, 16)))
    first = peak_bytes(subject)
    subject()
    assert peak_bytes(subject) < 0.9 * first


def test_each_signature_has_its_own_replay(runs):
    stock, subject = warmed(tiny_models.flux)
    inputs = [tiny_models.flux(text).inputs for text in (3, 7, 9)]
    inputs.append(tiny_models.flux_with_a_mask_and_hints().inputs)
    for each in inputs * 2:
        stock.inputs = subject.inputs = each
        assert error(subject(), stock()) < 1e-5
        assert runs(subject) == []


def test_a_hook_on_a_block_leaves_the_blocks_replayed(runs):
    _, subject = warmed(tiny_models.flux)
    seen = []
    handle = subject.model.transformer_blocks[1].register_forward_hook(lambda *_: seen.append(1))
    subject()
    assert (runs(subject), seen) == (["FluxTransformer2DModel"], [1, 1])
    handle.remove()
    assert runs(subject) == []


def test_a_recording_keeps_nothing_alive_and_lets_weights_be_swapped():
    _, subject = warmed(tiny_models.flux)
    block = subject.model.transformer_blocks[0]
    torch.utils.swap_tensors(block.attn.to_k.bias, torch.nn.Parameter(block.attn.to_k.bias.clone()))
    references = [weakref.ref(x) for x in (block.attn.to_q.weight, subject.inputs["hidden_states"])]
    model = weakref.ref(subject.model)
    gc.disable()
    try:
        block.attn.to_q = subject.inputs = None
        assert [each() for each in references] == [None, None]
        del subject
        assert model() is None
    finally:
        gc.enable()


def test_a_model_that_changes_in_every_call_is_seldom_recorded(monkeypatch):
    made, recorder = [], _cache.Recorder
    monkeypatch.setattr(_cache, "Recorder", lambda *x: made.append(1) or recorder(*x))
    module, x = torch.nn.Identity(), torch.ones(1)
    for step in range(100):
        module.step = step
        _cache.replay_or_run(module, lambda: x * module.step, x)
    assert 0 < len(made) < 12


def test_a_recording_does_not_keep_alive_what_a_list_or_a_processor_held():
    subject = enabled(tiny_models.flux)[1]
    subject.model.history = [torch.ones(1)]
    subject()
    subject.model.transformer_blocks[0].attn.processor.model = subject.model
    tensor, model = weakref.ref(subject.model.history[0]), weakref.ref(subject.model)
    subject.model.history = None
    assert tensor() is None
    del subject
    gc.collect()
    assert model() is None


def list_that_holds_itself(_):
    items = []
    items.append(items)
    return items


def module_as_if_scripted(_):
    module = torch.nn.Linear(1, 1)
    vars(module)["_parameters"] = collections.UserDict(module._parameters)
    return module


ODD_ATTRIBUTES = {
    "a list that holds itself": list_that_holds_itself,
    "the model": lambda model: model,
    "a nested tensor": lambda _: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "a sparse tensor": lambda _: torch.eye(2).to_sparse_csr(),
    "a scripted module": module_as_if_scripted,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ODD_ATTRIBUTES)
def test_a_block_may_hold_anything(name):
    stock, subject = warmed(tiny_models.flux)
    subject.model.transformer_blocks[0].extra = ODD_ATTRIBUTES[name](subject.model)
    for _ in range(3):
        assert error(subject(), stock()) < 1e-5


def test_each_call_of_a_plain_layer_reaches_record_sdpa():
    class Processor(FluxAttnProcessor):
        """It stands for one of diffusers' that has no fused form."""

        __module__ = FluxAttnProcessor.__module__

    _, subject = warmed(tiny_models.flux)
    subject.model.transformer_blocks[0].attn.set_processor(Processor())
    with braid.compat.record_sdpa() as calls:
        for _ in range(3):
            subject()
    assert [each.on_braid for each in calls] == [True] * 3


def test_each_call_of_a_stock_processor_is_counted_and_asks_for_its_backend(monkeypatch):
    def attend(query, key, value, **_):
        return braid.attention(query, key, value)

    backends = attention_dispatch._AttentionBackendRegistry._backends
    backend = attention_dispatch.AttentionBackendName._NATIVE_MATH
    monkeypatch.setitem(backends, backend, attend)
    monkeypatch.setattr(_interception, "_counts", collections.Counter())
    stock = tiny_models.flux().model.single_transformer_blocks[0]
    block, inputs = copy.deepcopy(stock), (*torch.randn(2, 1, 5, 48), torch.randn(1, 48))
    braid.diffusers.enable(block)
    monkeypatch.setattr(_processor, "unsupported_inputs", lambda *_: "a test says so")
    with attention_dispatch.attention_backend(backend):
        for _ in range(3):
            block(*inputs)
        assert braid.compat.fallbacks() == {"a test says so": 3}
        monkeypatch.setitem(backends, backend, lambda value, **_: value)
        assert error(block(*inputs)[1], stock(*inputs)[1]) < 1e-5


def test_zero_and_minus_zero_and_numbers_of_other_types_have_their_own_replays():
    module, x = torch.nn.Identity(), torch.ones(1, dtype=torch.bool)
    for factor in (0.0, -0.0, 1, 1.0, True):
        got = _cache.replay_or_run(module, lambda factor=factor: x * factor, (x, factor))
        assert (got.dtype, got.signbit()) == ((x * factor).dtype, (x * factor).signbit())


def test_a_call_that_replaces_a_tensor_in_its_argument_does_so_each_time():
    def run():
        cache["k"] = cache["k"] * 2
        return cache["k"] + 1

    module, cache = torch.nn.Identity(), {"k": torch.ones(1)}
    assert [_cache.replay_or_run(module, run, cache).item() for _ in range(3)] == [3, 5, 9]


def test_a_weight_with_new_strides_is_recorded_again():
    def run():
        return module.weight.contiguous().view(4) + x

    module, x = torch.nn.Linear(2, 2), torch.ones(4)
    _cache.replay_or_run(module, run, x)
    module.weight.data = module.weight.data.T
    assert torch.equal(_cache.replay_or_run(module, run, x), run())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_patch_of_the_forward_of_a_base_class_ends_a_replay(monkeypatch):
    module, x = LoRACompatibleLinear(2, 2), torch.ones(2)
    _cache.replay_or_run(module, lambda: module(x), x)
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda _, x: -x)
    assert torch.equal(_cache.replay_or_run(module, lambda: module(x), x), -x)


def test_a_patch_of_a_static_method_that_a_block_calls_ends_a_replay(monkeypatch, runs):
    stock = transformer_flux2.Flux2SingleTransformerBlock(16, 1, 16)
    block, inputs = copy.deepcopy(stock), (torch.randn(1, 5, 16), None, torch.randn(1, 48))
    braid.diffusers.enable(block)
    block(*inputs)
    assert runs(lambda: block(*inputs)) == []
    split = transformer_flux2.Flux2Modulation.split
    monkeypatch.setattr(transformer_flux2.Flux2Modulation, "split", lambda x, count: split(x * 2, count))
    assert error(block(*inputs), stock(*inputs)) < 1e-5


def test_code_that_reads_a_global_list_is_not_replayed(monkeypatch):
    def forward(self, x):
        return x * FACTORS[0]  # noqa: F821

    monkeypatch.setattr(embeddings, "FACTORS", [2], raising=False)
    monkeypatch.setattr(torch.nn.Identity, "forward", types.FunctionType(forward.__code__, vars(embeddings)))
    module, x = torch.nn.Identity(), torch.ones(1)
    for factor in (2, 3):
        embeddings.FACTORS[0] = factor
        assert _cache.replay_or_run(module, lambda: module(x), x).item() == factor


def grown(module, x):
    module.calls += 1
    return x * module.calls


# Each takes a module and a vector, and the second element says whether it may be replayed.
PROGRAMS = {
    "constants": (lambda _, x: x * torch.arange(4).exp(), True),
    "a constant result": (lambda _, x: torch.arange(4.0), True),
    "a copy that is returned": (lambda _, x: torch.cat([x])[None], True),
    "a copy that is read": (lambda _, x: torch.cat([x]) + 1, True),
    "a branch on an element": (lambda _, x: x * 2 if x[0] > 0 else x * 3, False),
    "an element as a number": (lambda _, x: x * x[0].item(), False),
    "an element as a size": (lambda _, x: x + len(x.repeat(x.abs().to(torch.int64)[0])), False),
    "a mask as an index": (lambda _, x: x + len(x[x.to(torch.int64).to(torch.bool)]), False),
    "a write to the input": (lambda _, x: functional.silu(x, inplace=True) * 2, False),
    "a write to a constant": (lambda _, x: torch.ones(4).add_(x) * 2, False),
    "a write to the module": (grown, False),
    "a write through numpy": (lambda _, x: (y := x * 2, y.numpy().fill(1))[0], False),
    "dropout in place": (lambda _, x: functional.dropout(x * 2, inplace=True), False),
    "autocast": (torch.autocast("cpu")(lambda _, x: functional.linear(x / 3, x[None]).float()), False),
    "random numbers": (lambda _, x: x + functional.dropout(torch.ones(4)), False),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_any_code_is_replayed_rightly_or_not_at_all(name):
    def results(call):
        torch.manual_seed(0)
        module = torch.nn.Identity()
        module.calls = 0
        for first in (1.0, -2.0, 0.0, 3.0):
            x = torch.tensor([first, 1, 0, 2])
            out = call(module, lambda module=module, x=x: calls.append(1) or program(module, x), x)
            yield out.clone()
            out.fill_(7)
            yield x

    (program, is_replayed), calls = PROGRAMS[name], []
    got = list(results(_cache.replay_or_run))
    assert len(calls) == (1 if is_replayed else 4)
    torch.testing.assert_close(got, list(results(lambda _, run, __: run())), rtol=0, atol=0)


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Changes:
    """Each method changes a subject as its seed says, and may return the function that undoes that."""

    def __init__(self, subject, seed):
        self._subject, self._model, self._random = subject, subject.model, random.Random(seed)
        torch.manual_seed(seed)

    def _module(self, fits):
        return self._random.choice([each for each in self._model.modules() if fits(each)])

    def _linear(self):
        return self._module(lambda each: type(each) is torch.nn.Linear and "weight" in each._parameters)

    def _patch(self, owner, name, make):
        patch = pytest.MonkeyPatch()
        patch.setattr(owner, name, make(getattr(owner, name)))
        return patch.undo

    def _scaled(self, owner, name):
        return self._patch(owner, name, lambda run: lambda *x, **named: run(*x, **named) * 0.9)

    def weight_in_place(self):
        self._linear().weight.mul_(-1)

    def data_of_a_weight(self):
        weight = self._linear().weight
        weight.data = weight.data.flip(0).T.contiguous().T

    def new_weight(self):
        linear = self._linear()
        linear.weight = torch.nn.Parameter(linear.weight.flip(1))

    def bias(self):
        linear = self._linear()
        linear.bias = torch.nn.Parameter(torch.randn(linear.out_features)) if linear.bias is None else None

    def tied_weights(self):
        layer = self._module(lambda each: hasattr(each, "to_k"))
        own, layer.to_k.weight = layer.to_k.weight, layer.to_v.weight
        return lambda: setattr(layer.to_k, "weight", own)

    def new_module(self):
        layer = self._module(lambda each: hasattr(each, "to_v"))
        layer.to_v = torch.nn.Linear(layer.to_v.in_features, layer.to_v.out_features)

    def class_of_a_module(self):
        linear = self._linear()
        linear.__class__ = Doubled
        return lambda: setattr(linear, "__class__", torch.nn.Linear)

    def order_of_blocks(self):
        blocks = next(x for x in self._model.children() if type(x) is torch.nn.ModuleList and len(x) > 1)
        blocks[0], blocks[1] = blocks[1], blocks[0]

    def hook(self):
        return self._linear().register_forward_hook(lambda *call: call[2] * 0.5).remove

    def pre_hook(self):
        return self._linear().register_forward_pre_hook(lambda _, x: x[0] * 0.5).remove

    def global_hook(self):
        linear, register = self._linear(), torch.nn.modules.module.register_module_forward_hook
        return register(lambda module, _, out: out * 0.5 if module is linear else None).remove

    def forward_of_a_module(self):
        linear = self._linear()
        linear.forward = lambda x: -functional.linear(x, linear.weight)
        return lambda: delattr(linear, "forward")

    def eps(self):
        self._module(lambda each: "eps" in vars(each)).eps = self._random.random()

    def dropout_in_training(self):
        dropout = self._module(lambda each: type(each) is torch.nn.Dropout)
        dropout.train().p = 1.0
        return dropout.eval

    def positions(self):
        if hasattr(self._model, "pos_embed"):
            self._model.pos_embed.theta = self._random.randrange(2, 99)
        elif hasattr(self._model, "rope"):
            self._model.rope.freqs_cos.neg_()
        else:
            tables = self._model.rope_embedder.freqs_cis
            tables[1] = tables[1].roll(1, 1)

    def inputs_in_place(self):
        for x in torch.utils._pytree.tree_leaves(self._subject.inputs):
            x.copy_(x.flip(0))

    def processor(self):
        layer = self._module(lambda each: hasattr(each, "processor"))
        own = layer.processor
        stock = getattr(own, "replaced", own)
        layer.processor = lambda attn, x, *others, **named: stock(attn, x * 0.5, *others, **named)
        return lambda: setattr(layer, "processor", own)

    def forward_of_a_class(self):
        return self._scaled(torch.nn.Linear, "forward")

    def function_of_torch(self):
        return self._scaled(
            functional, self._random.choice(["linear", "silu", "scaled_dot_product_attention"])
        )

    def method_of_tensors(self):
        return self._patch(torch.Tensor, "chunk", lambda run: lambda *x, **named: run(*x, **named)[::-1])

    def function_of_diffusers(self):
        if hasattr(self._model, "t_embedder"):
            return self._scaled(sys.modules[type(self._model).__module__], "pad_sequence")
        return self._scaled(embeddings, "get_timestep_embedding")

    def code_of_a_function(self):
        def halved(self, x):
            return x / 2

        return self._patch(torch.nn.SiLU.forward, "__code__", lambda _: halved.__code__)

    def lora(self):
        config = pytest.importorskip("peft").LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False)
        self._model.add_adapter(config)
        self._subject()
        self._model.set_adapters("default", 3.0)

        def fuse():
            self._model.fuse_lora()
            self._model.unload_lora()

        return fuse


CHANGES = [name for name in vars(Changes) if not name.startswith("_")]


@pytest.mark.parametrize("make", REPLAYED)
def test_a_model_that_is_changed_at_random_between_calls_gives_the_stock_result(make, runs, monkeypatch):
    """Both models go through the same changes, one after the other, as some changes are global."""

    def results(subject, is_enabled):
        names = random.Random(make.__name__).sample(CHANGES, len(CHANGES))
        for seed, name in enumerate(names):
            yield f"before {name}", subject()
            assert not is_enabled or runs(subject) == [], f"after {names[seed - 1]}"
            undo = getattr(Changes(subject, seed), name)()
            try:
                yield name, subject()
                yield name, subject()
            finally:
                if undo is not None:
                    undo()

    monkeypatch.setattr(_cache, "_FREE_ATTEMPTS", 99)
    stock, subject = warmed(make)
    stock()
    for (name, want), (_, got) in zip(list(results(stock, False)), list(results(subject, True)), strict=True):
        assert error(got, want) < 1e-4, name


def test_settings_of_braid_end_a_replay(monkeypatch):
    def precisions():
        seen.clear()
        subject()
        return set(seen)

    _, subject, _ = enabled(lambda: tiny_models.flux().to("cpu", torch.bfloat16))
    seen, attention = [], braid._native.attention
    monkeypatch.setattr(braid._native, "attention", lambda *x: seen.append(x[0].precision) or attention(*x))
    assert [precisions(), precisions()] == [{"exact"}] * 2
    braid.diffusers.enable(subject.model, precision="8bit")
    assert [precisions(), precisions()] == [{"8bit"}] * 2
    with braid.diffusers.exact(subject.model):
        assert precisions() == {"exact"}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert precisions() == set()
    assert precisions() == {"8bit"}
    assert precisions() == {"8bit"}
    braid.diffusers.disable(subject.model)
    assert precisions() == set()


def test_a_cuda_graph_of_a_recorded_model_outlives_the_recording(gpu):
    _, subject = warmed(lambda: tiny_models.flux().to(gpu.device, gpu.dtype))
    want, graph = subject(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = subject()
    _cache.forget_recordings(subject.model)
    _in_freed_memory = [torch.full((64,), torch.nan, device=gpu.device) for _ in range(256)]
    graph.replay()
    assert torch.equal(got, want)
