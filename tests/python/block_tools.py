"""What the tests of fused blocks share."""

import copy
import itertools

import torch

import braid_attn as braid
import tiny_models


def profiled(run):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        run()
    return profile.events()


def fused_passes(run):
    return sum(event.name == "braid::residual_modulate" for event in profiled(run))


def enabled(make=tiny_models.wan):
    """A subject, and an enabled copy of it."""
    stock = make()
    subject = copy.deepcopy(stock)
    return stock, subject, braid.diffusers.enable(subject.model)


def peak_bytes(run):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        run()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda x: x.start_ns())))


def double_input(module):
    return module.register_forward_pre_hook(lambda _, x: (x[0] * 2, *x[1:]))


def replace_forward(module):
    forward = module.forward
    module.forward = lambda *arguments: 2 * forward(*arguments)
