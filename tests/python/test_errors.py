"""Bad input is refused with a message that names it, and the device goes on working."""

import re

import pytest
import torch

import braid_attn as braid
from reference import assert_attends


def joint(x, **options):
    """The second of two streams takes the options."""
    return braid.joint_attention([braid.Stream(x, x, x), braid.Stream(**{"q": x, "k": x, "v": x, **options})])


def rope(x, *shape):
    return braid.Rope(x.new_ones(shape), x.new_ones(shape))


def lse(x):
    return x.new_zeros(2, 4, 10, dtype=torch.float32)


def huge(x, *shape):
    return x[:1, :1, :1].expand(*shape, 64)


# Each takes an x of shape [2, 10, 4, 64].
def masked(x, **options):
    return braid.attention(x, x, x, **options)


def varlen(x, *starts):
    return braid.varlen_attention(x[0], x[0], x[0], *(torch.tensor(s, device=x.device) for s in starts))


BAD_VALUES = {
    "key_mask of stream 1: has shape [2, 9]; expected [2, 10]": lambda x: joint(
        x, key_mask=x[:, :9, 0, 0] > 0
    ),
    "query_mask of stream 0: has shape [10]": lambda x: masked(x, query_mask=x[0, :, 0, 0] > 0),
    "mask: has shape [2, 10]; expected [B, H, Sq, Sk]": lambda x: masked(x, mask=x[..., 0, 0] > 0),
    "mask: has shape [2, 2, 10, 10]": lambda x: masked(x, mask=x.new_ones(2, 2, 10, 10)),
    "mask: has q_len 10 and k_len 9": lambda x: masked(x, mask=braid.RangeMask([], 10, 9)),
    "mask: got 3 RangeMasks for a batch of 2": lambda x: masked(x, mask=[braid.RangeMask([], 10, 10)] * 3),
    "mask: got 0 RangeMasks": lambda x: masked(x, mask=[]),
    "cu_seqlens_k: has 3 boundaries": lambda x: varlen(x, [0, 10], [0, 5, 10]),
    "cu_seqlens_q: has shape [1, 2]": lambda x: varlen(x, [[0, 10]], [0, 10]),
    "expected [total, H, D]": lambda x: braid.varlen_attention(x, x, x, x, x),
    "q: has shape [10, 4, 64]": lambda x: braid.attention(x[0], x, x),
    "v: has shape [1, 2, 10, 4, 64]": lambda x: braid.attention(x, x, x[None]),
    "k of stream 0: has shape [1, 10, 4, 64]; expected [2, 10, 4, 64]": lambda x: braid.attention(
        x, x[:1], x
    ),
    "v of stream 0: has shape [2, 9, 4, 64]": lambda x: braid.attention(x, x, x[:, 1:]),
    "k of stream 0: has shape [2, 10, 4, 32]": lambda x: braid.attention(x, x[..., :32], x),
    "has 3 heads, which must divide the 4": lambda x: braid.attention(x, x[:, :, :3], x[:, :, :3]),
    "q of stream 1: has shape [2, 10, 2, 64]": lambda x: joint(x, q=x[:, :, :2]),
    "q: has head dim 0": lambda x: braid.attention(*[x[..., :0]] * 3),
    "v of stream 0: has head dim 0": lambda x: braid.attention(x, x, x[..., :0]),
    "v of stream 0: has head dim 576; at most 512": lambda x: braid.attention(x, x, x.repeat(1, 1, 1, 9)),
    "v of stream 1: has shape [2, 10, 4, 32]; expected [2, 10, 4, 64]": lambda x: joint(x, v=x[..., :32]),
    "has head dim 640; at most 512": lambda x: braid.attention(*[x.repeat(1, 1, 1, 10)] * 3),
    "B * S may be at most": lambda x: braid.attention(x, *[huge(x, 2, 2**31, 4)] * 2),
    "all streams together": lambda x: braid.joint_attention(
        [braid.Stream(x[:1, :, :1], *[huge(x, 1, 2**30, 1)] * 2)] * 2
    ),
    "scale: is nan": lambda x: braid.attention(x, x, x, scale=float("nan")),
    "scale: is inf": lambda x: braid.attention(x, x, x, scale=float("inf")),
    "precision: got 'fast'": lambda x: braid.attention(x, x, x, precision="fast"),
    "streams: is empty": lambda x: braid.joint_attention([]),
    "rope: table has 9 positions but stream 1 has 10 rows": lambda x: joint(x, rope=rope(x, 9, 32)),
    "rope: table has 1 positions": lambda x: joint(x, rope=rope(x, 1, 32)),
    "rope: table has 64 pairs": lambda x: joint(x, rope=rope(x, 10, 64)),
    "rope: table has batch 3": lambda x: joint(x, rope=rope(x, 3, 10, 32)),
    "rope: table has 2 heads": lambda x: joint(x, rope=rope(x, 2, 10, 2, 32)),
    "rope: cos has shape [32]": lambda x: joint(x, rope=rope(x, 32)),
    "rope of stream 1: has 5 axes": lambda x: joint(x, rope=rope(x, 1, 1, 10, 1, 32)),
    "sin has [10, 16]": lambda x: joint(x, rope=braid.Rope(x.new_ones(10, 32), x.new_ones(10, 16))),
    "rope: got 3 items": lambda x: joint(x, rope=(None, None, None)),
    "layout: got 'neox'": lambda x: braid.Rope(x, x, "neox"),
    "q_norm of stream 1: weight has shape [63]": lambda x: joint(x, q_norm=braid.RMSNorm(x.new_ones(63), 0)),
    "k_norm of stream 1: eps is -1": lambda x: joint(x, k_norm=braid.RMSNorm(None, -1)),
    "but bias has [256]": lambda x: braid.norm_rope(x, braid.LayerNorm(x.new_ones(64), x.new_ones(256), 0)),
    "rope: table has 9 positions but x has 10": lambda x: braid.norm_rope(x, rope=rope(x, 9, 32)),
    "lses: got 1 for 2 outs": lambda x: braid.merge([x, x], [lse(x)]),
    "outs: is empty": lambda x: braid.merge([], []),
    "lse of part 0: has shape [2, 10, 4]": lambda x: braid.merge([x], [lse(x).mT]),
    "out of part 1: has shape [1, 10, 4, 64]": lambda x: braid.merge([x, x[:1]], [lse(x)] * 2),
}

BAD_TYPES = {
    "key_mask of stream 0: is bfloat16; expected bool or an integer": lambda x: masked(
        x, key_mask=x[..., 0, 0]
    ),
    "query_mask: got list": lambda x: masked(x, query_mask=[1] * 10),
    "mask: is int64; expected bool": lambda x: masked(x, mask=x.new_ones(1, 1, 10, 10).long()),
    "mask: is float64": lambda x: masked(x, mask=x.new_ones(1, 1, 10, 10).double()),
    "mask: got str; expected a RangeMask": lambda x: masked(x, mask="causal"),
    "mask: got Tensor": lambda x: masked(x, mask=[x, x]),
    "causal: got Tensor": lambda x: masked(x, causal=x),
    "cu_seqlens_q: is float32; expected an integer": lambda x: varlen(x, [0.0, 10.0], [0, 10]),
    "q_norm of stream 1: is int64": lambda x: joint(x, q_norm=braid.RMSNorm(x[0, 0, 0].long(), 1e-6)),
    "rope of stream 1: is bool": lambda x: joint(x, rope=rope(x.bool(), 10, 32)),
    "k: got list": lambda x: braid.attention(x, [1], x),
    "v of stream 0: is float16; expected bfloat16": lambda x: braid.attention(x, x, x.half()),
    "q of stream 0: is float64": lambda x: braid.attention(*[x.double()] * 3),
    "q of stream 0: is int32": lambda x: braid.attention(*[x.int()] * 3),
    "q: got a sparse": lambda x: braid.attention(x.to_sparse(), x, x),
    "scale: got Tensor": lambda x: braid.attention(x, x, x, scale=torch.tensor(1.0)),
    "streams[0]: got tuple; expected a Stream": lambda x: braid.joint_attention([(x, x, x)]),
    "streams: got Stream": lambda x: braid.joint_attention(braid.Stream(x, x, x)),
    "q_norm: got torch.nn.RMSNorm; expected a braid": lambda x: joint(x, q_norm=torch.nn.RMSNorm(64)),
    "rope: got Tensor": lambda x: joint(x, rope=(x, x)),
    "past: got int": lambda x: braid.joint_attention([braid.Stream(x, x, x)], past=3),
    "eps: got NoneType": lambda x: braid.RMSNorm(None, None),
    "freqs: is torch.bfloat16": lambda x: braid.Rope.from_complex(x),
    "rope: cos is bfloat16 but sin is float32": lambda x: joint(
        x, rope=braid.Rope(x[..., :8], x[..., :8].float())
    ),
    "lse of part 0: is bfloat16": lambda x: braid.merge([x], [lse(x).bfloat16()]),
}

NOT_IMPLEMENTED = {
    "precision": lambda x: braid.attention(x, x, x, softcap=2.0, precision="8bit"),
}

REFUSALS = [
    pytest.param(error, text, call, id=text)
    for error, calls in (
        (ValueError, BAD_VALUES),
        (TypeError, BAD_TYPES),
        (NotImplementedError, NOT_IMPLEMENTED),
    )
    for text, call in calls.items()
]


@pytest.mark.parametrize(("error", "text", "call"), REFUSALS)
def test_refusal(bf16, error, text, call):
    x = bf16.randn(2, 10, 4, 64)
    with pytest.raises(error, match=re.escape(text)):
        call(x)
    assert_attends(x, x, x)


def test_tensors_on_two_devices(gpu):
    x = gpu.randn(2, 10, 4, 64)
    with pytest.raises(ValueError, match="k: is on cpu"):
        braid.attention(x, x.cpu(), x)
    with pytest.raises(ValueError, match="rope: is on cpu"):
        joint(x, rope=rope(x.cpu(), 10, 32))
    with pytest.raises(ValueError, match="key_mask: is on cpu"):
        masked(x, key_mask=torch.ones(2, 10, dtype=torch.bool))


def test_a_weight_left_on_the_meta_device(bf16):
    x = bf16.randn(2, 10, 4, 64)
    with pytest.raises(ValueError, match="meta"):
        joint(x, q_norm=braid.RMSNorm(torch.ones(64, device="meta"), 1e-6))
