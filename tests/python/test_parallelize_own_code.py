"""Correct code of the user's own in a parallelized model raises no false alarm, and equals one device."""

import contextlib
from functools import partial

import diffusers
import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

import braid_attn as braid
import ranks
import tiny_models
from braid_attn._torch_compat import function_modes
from mismatches import on_each_route
from reference import error
from test_parallelize import assert_same_gradients, averaged, gradients_of, seeded
from tiny_models import WIDTH


def watch(module, args, out):
    """What logs, and the calibration of quantisers, take."""
    x = (out[-1] if isinstance(out, tuple) else out).detach().float()
    rows = x.flatten(0, -2)
    module.log = [x.shape, x.norm(), x.abs().max().item(), x.mean(), x.std(-1), x.abs().amax((0, 1)).cpu()]
    module.log += [
        x.mean(1).square().sum(),
        rows.T @ rows / len(rows),
        functional.cosine_similarity(x, x, -1),
    ]


def watch_blocks(model):
    for module in model.modules():
        if type(module).__name__.endswith(("Block", "FeedForward")):
            module.register_forward_hook(watch)


class Quantised(nn.Linear):
    """It dequantises its weight, scales its input, and observes the input's range."""

    def forward(self, x):
        self.largest.copy_(torch.maximum(self.largest, x.abs().max()))
        scale = x.abs().amax(-1)[..., None] * x.abs().amax() + 1
        return (x / scale) @ (self.codes.to(x.dtype) / 512).T * scale + self.bias


def quantise(model):
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Quantised
            module.register_buffer("codes", (module.weight * 512).clamp(-127, 127).to(torch.int8))
            module.register_buffer("largest", module.weight.new_zeros(()))


def after_ffn(model, function):
    model.blocks[1].ffn.register_forward_hook(lambda module, args, out: function(out))


def is_parallel(model):
    return hasattr(model, "_braid_sharding")


def centre_over_all_ranks(model):
    def centred(x):
        total = x.sum(1, keepdim=True)
        if is_parallel(model):
            dist.all_reduce(total)
        return x - total / 64

    after_ffn(model, centred)


def attend_over_all_ranks(model):
    def attended(x):
        heads, group = x.unflatten(-1, (3, -1)), dist.group.WORLD if is_parallel(model) else None
        return braid.distributed.attention(heads, heads, heads, ulysses_group=group).flatten(2)

    after_ffn(model, attended)


def add_experts(model):
    """Each rank runs only the experts that its rows choose."""
    experts = nn.Parameter(torch.randn(WIDTH, WIDTH, WIDTH) / WIDTH, requires_grad=False).to(model.device)

    def routed(x):
        out, choices = x.clone(), x.argmax(-1)
        for index in choices.unique().tolist():
            out[choices == index] += x[choices == index] @ experts[index].T
        return out

    after_ffn(model, routed)


def watch_on_one_rank(model):
    if dist.get_rank():
        watch_blocks(model)


def add_dora(model):
    targets = ["to_q", "to_k", "to_v", "proj_out"]
    model.add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, use_dora=True))


def cast_layerwise(model):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


def offload(model):
    model.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1)


def first_block_cache(model):
    model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.2))


def one_sample():
    subject = tiny_models.wan()
    subject.inputs = {name: x[:1] for name, x in subject.inputs.items()}
    return subject


def changed_pair(make, *changes):
    subjects = [seeded(make) for _ in range(2)]
    braid.diffusers.parallelize(subjects[0], ulysses=2)
    for subject in subjects:
        torch.manual_seed(1)
        for change in changes:
            change(subject.model)
    return subjects


@torch.no_grad()
def check_changes(cases):
    for make, *changes in cases:
        subject, alone = changed_pair(make, *changes)
        for _ in range(2):
            has_cache = first_block_cache in changes
            with contextlib.ExitStack() as stack:
                for each in (subject, alone) if has_cache else ():
                    stack.enter_context(each.model.cache_context("cond"))
                assert error(subject(), alone()) < 1e-5, (make, changes)
    return not function_modes()


def test_hooks_and_layers_that_keep_rows_apart_or_combine_all_ranks():
    cases = [
        (tiny_models.wan, watch_blocks, centre_over_all_ranks, attend_over_all_ranks, add_experts),
        # Shards of 16 and 17 rows, of which only one divides the width.
        (partial(tiny_models.wan, image=(3, 11)), quantise, watch_on_one_rank),
        (partial(tiny_models.wan, image=(8, 2 * WIDTH // 8)), quantise),
    ]
    assert ranks.run(2, check_changes, cases) == [True] * 2


@pytest.mark.exhaustive
def test_adapters_caches_offloading_and_casting_under_a_log():
    makes = [one_sample, tiny_models.wan_from_an_image_with_a_timestep_for_each_row, tiny_models.qwen_image]
    makes += [tiny_models.flux_with_an_ip_adapter, tiny_models.flux_with_a_mask_and_hints]
    changes = quantise, add_dora, cast_layerwise, offload, first_block_cache
    cases = [(make, change, watch_blocks) for make in makes for change in changes]
    assert ranks.run(2, check_changes, cases) == [True] * 2


def check_training():
    subject, alone = changed_pair(tiny_models.wan, watch_blocks)
    want = gradients_of(alone, alone())
    subject.model.enable_gradient_checkpointing()
    assert_same_gradients(averaged(gradients_of(subject, subject())), want)

    for wrap in (partial(nn.parallel.DistributedDataParallel, find_unused_parameters=True), shard_weights):
        subject, alone = changed_pair(tiny_models.wan, watch_blocks)
        subject.model.enable_gradient_checkpointing()
        subject.model = wrap(subject.model)
        for each in (subject, alone):
            optimizer = torch.optim.SGD(each.parameters(), 0.1)
            for _ in range(2):
                each().square().mean().backward()
                optimizer.step()
        assert error(subject(), alone()) < 1e-4
    return True


def shard_weights(model):
    for module in (*model.blocks, model):
        fully_shard(module)
    return model


@pytest.mark.exhaustive
def test_training_with_checkpoints_under_a_log():
    assert ranks.run(2, check_training) == [True] * 2


def check_dropout_and_errors():
    subject, alone = changed_pair(tiny_models.wan, watch_blocks)

    def fail(*_):
        raise ZeroDivisionError

    with subject.model.blocks[1].register_forward_hook(fail), pytest.raises(ZeroDivisionError):
        subject()
    assert not function_modes()
    assert error(subject(), alone()) < 1e-5

    torch.manual_seed(dist.get_rank())  # The keys of cross-attention now differ, though they are whole.
    subject.model.blocks[0].attn2.to_k.register_forward_pre_hook(lambda _, args: functional.dropout(*args))
    return subject().isfinite().all()


def test_a_call_after_an_error_and_dropout_on_whole_keys():
    assert ranks.run(2, check_dropout_and_errors) == [True] * 2


@torch.no_grad()
def check_inductor():
    subject, alone = changed_pair(tiny_models.wan, lambda model: quantise(model.blocks[1].ffn))
    subject.model.blocks[1].ffn.compile(fullgraph=True)
    return max(error(subject(), alone()) for _ in range(2))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_quantised_layer_under_inductor():
    assert max(ranks.run(2, check_inductor)) < 1e-5


@torch.no_grad()
def check_a_log_outside_the_graph():
    subject, alone = changed_pair(tiny_models.wan)
    layer = subject.model.blocks[1].ffn
    layer.net[0].register_forward_hook(torch.compiler.disable(watch))
    layer.register_forward_hook(lambda module, args, out: setattr(module, "log", out.abs().amax()))
    layer.compile(backend="aot_eager")
    return error(subject(), alone())


@pytest.mark.slow
@pytest.mark.exhaustive
def test_logs_in_compiled_code():
    assert max(ranks.run(2, check_a_log_outside_the_graph)) < 1e-5


@torch.no_grad()
def check_buffers_and_settings(route):
    route.install()
    rank, backend = dist.get_rank(), route.backend
    subject = seeded(tiny_models.flux_with_an_ip_adapter).to(backend.device, backend.dtype)
    braid.diffusers.parallelize(subject, ulysses=2)
    quantise(layer := subject.model.proj_out)
    codes = layer.codes.clone()

    def call(spoils):
        layer.codes.copy_(codes)[0, 0] ^= rank * spoils
        return [subject()]

    route.require_loud(partial(call, 0), [(partial(call, 1), r"^model.proj_out.codes: has other values")])

    torch.utils.swap_tensors(layer.codes, codes)  # As load_state_dict may.
    processor = subject.model.transformer_blocks[1].attn.processor
    processor.scale[0] = 0.5 + rank
    for _ in range(2):
        with pytest.raises(ValueError, match=r"1\.attn\.processor\.scale: the value is \[0\.5\] on shard 0"):
            subject()
    processor.scale[0] = 0.5
    return bool(subject().isfinite().all())


@on_each_route
def test_buffers_and_settings_are_compared_but_not_what_a_call_writes(route):
    assert ranks.run(2, check_buffers_and_settings, route, device=route.backend.device) == [True] * 2
