"""NumPy's scalars give the same results as Python's."""

import numpy as np
import pytest
import torch

import braid_attn as braid
from braid_attn.compat import flash_attn, sageattention, scaled_dot_product_attention
from sharding import as_threads


def normed(x, norm):
    return braid.joint_attention([braid.Stream(x, x, x, q_norm=norm)])[0]


def packed(x, **options):
    starts = torch.tensor([0, 3, 8], device=x.device)
    return braid.varlen_attention(x[0], x[0], x[0], starts, starts, **options)


def in_a_ring(x, **options):
    return as_threads(2, 1, lambda _, groups: braid.distributed.attention(x, x, x, **groups, **options))[0]


NUMBERS = {
    "scale": lambda x, number: braid.attention(x, x, x, scale=number),
    "softcap": lambda x, number: braid.attention(x, x, x, softcap=number),
    "RMSNorm": lambda x, number: normed(x, braid.RMSNorm(None, number)),
    "LayerNorm": lambda x, number: normed(x, braid.LayerNorm(None, None, number)),
    "packed": lambda x, number: packed(x, scale=number),
    "ring": lambda x, number: in_a_ring(x, scale=number),
    "flash_attn": lambda x, number: flash_attn.flash_attn_func(x, x, x, 0.0, number, softcap=number),
    "sageattn": lambda x, number: sageattention.sageattn(x, x, x, sm_scale=number),
    "sdpa": lambda x, number: scaled_dot_product_attention(x, x, x, scale=number),
}

FLAGS = {
    "attention": lambda x, flag: braid.attention(x, x, x, causal=flag),
    "packed": lambda x, flag: packed(x, causal=flag),
    "ring": lambda x, flag: in_a_ring(x, causal=flag),
    "flash_attn": lambda x, flag: flash_attn.flash_attn_func(x, x, x, causal=flag),
}


@pytest.mark.parametrize("number", [np.float32(0.5), np.float16(0.5), np.int64(2)], ids=repr)
@pytest.mark.parametrize("name", NUMBERS)
def test_numbers(bf16, name, number):
    x = bf16.randn(1, 8, 2, 16)
    assert torch.equal(NUMBERS[name](x, number), NUMBERS[name](x, float(number)))


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("name", FLAGS)
def test_flags(bf16, name, flag):
    x = bf16.randn(1, 8, 2, 16)
    assert torch.equal(FLAGS[name](x, np.bool_(flag)), FLAGS[name](x, flag))


def test_the_axis_of_a_split():
    assert braid.diffusers.Split("image", np.int64(2)) == braid.diffusers.Split("image", 2)
