"""KV, KVCache, past and store."""

import dataclasses
import re

import pytest
import torch

import braid_attn as braid
import reference
from reference import assert_joins


def piece(backend, rows, **options):
    """Stored heads first, as video models do."""
    return braid.KV(*(backend.randn(2, 3, rows, 64).transpose(1, 2) for _ in range(2)), **options)


def test_a_hundred_pieces_each_with_its_own_shift(backend):
    past = [
        piece(backend, 1 + index % 9 * 7, shift=backend.rope(1, 24, layout="half")) for index in range(100)
    ]
    before = [kv.k.clone() for kv in past]
    assert_joins([backend.stream(150)], past=past)
    assert all(torch.equal(kv.k, k) for kv, k in zip(past, before, strict=True))


@pytest.mark.parametrize("shape", [(1, 32), (2, 1, 20), (1, 1, 3, 32), (2, 1, 3, 1)])
@pytest.mark.parametrize("layout", ["interleaved", "half"])
def test_a_shift_may_pair_channels_otherwise_than_the_rope(backend, shape, layout):
    shift = backend.rope(*shape, layout=layout, dtype=torch.bfloat16)
    past = [piece(backend, 40), piece(backend, 200, shift=shift), piece(backend, 0, shift=shift)]
    assert_joins([backend.stream(130)], past=past, scale=-0.1)


def test_shifts_with_more_tiles_than_blocks(gpu):
    def cached(rows, shift):
        return braid.KV(*gpu.qkv(1, 0, rows, 16, 128)[1:], shift)

    past = [cached(300, None), *(cached(rows, gpu.rope(1, 48, layout="half")) for rows in (500, 3, 128))]
    stream = gpu.stream(3000, batch=1, heads=16, dim=128)
    mask = braid.RangeMask([(0, 1000, 0, 500), (900, 3000, 802, 3931)], 3000, 3931)
    assert_joins([stream], past=past)
    assert_joins([stream], past=past, mask=mask)


def test_block_causal_rows_see_all_of_the_past(backend):
    past = [piece(backend, 77), piece(backend, 200, shift=backend.rope(1, 32))]
    assert_joins([backend.stream(330)], past=past, mask=braid.RangeMask.block_causal([110] * 3, past=277))
    assert_joins([backend.stream(330)], past=past, causal=True)


def test_unused_slots_are_never_seen(backend):
    q, k, v = backend.qkv(4, 16, 128, 2, 64)
    used = torch.tensor([32, 64, 96, 48], device=backend.device)
    live = torch.arange(128, device=backend.device) < used[:, None]
    stream, past = braid.Stream(q, k[:, :0], v[:, :0]), [braid.KV(k, v, key_mask=live)]
    assert_joins([stream], past=past)
    (want,) = braid.joint_attention([stream], past=past)
    k[~live] = v[~live] = torch.nan
    assert torch.equal(braid.joint_attention([stream], past=iter(past))[0], want)


def test_a_piece_whose_offsets_pass_two_to_the_31(bf16):
    rows = 200_064
    buffer = torch.empty(rows, 21_504, dtype=bf16.dtype, device=bf16.device)
    k, v = (buffer[None, :, None, start : start + 64].normal_() for start in (256, 384))
    live = torch.arange(rows, device=bf16.device)[None] >= rows - 300
    stream, shift = bf16.stream(9, batch=1, heads=1), bf16.rope(1, 32)
    want = braid.joint_attention([stream], past=[braid.KV(k[:, -300:].clone(), v[:, -300:].clone(), shift)])
    assert torch.equal(braid.joint_attention([stream], past=[braid.KV(k, v, shift, live)])[0], want[0])


@pytest.mark.parametrize("queries", [0, 5])
@pytest.mark.parametrize("return_lse", [False, True])
def test_store_gets_compact_detached_copies(backend, queries, return_lse):
    q, k, v = backend.randn(2, 50, 3, 3, 64).requires_grad_().unbind(2)
    live = (torch.rand(2, 50, device=backend.device) < 0.5).long()
    norm, rope = braid.RMSNorm(backend.weight(64), 1e-6), backend.rope(50, 32)
    untransformed = braid.Stream(*backend.qkv(2, queries, 9, 3, 64))
    streams = [
        braid.Stream(q[:, :queries], k, v, k_norm=norm, rope=(None, rope), key_mask=live),
        dataclasses.replace(untransformed, keep=False),
        untransformed,
    ]
    store, past = [], [piece(backend, 4)]
    got = braid.joint_attention(streams, past=past, store=store, return_lse=return_lse)
    torch.testing.assert_close(
        got, braid.joint_attention(streams, past=past, return_lse=return_lse), rtol=0, atol=0
    )

    first, second = store
    assert (first.shift, second.shift, second.key_mask) == (None, None, None)
    pairs = [(first.k, braid.norm_rope(k, norm, rope)), (first.v, v), (first.key_mask, live != 0)]
    for kept, source in [*pairs, (second.k, untransformed.k), (second.v, untransformed.v)]:
        assert torch.equal(kept, source)
        assert kept.untyped_storage().nbytes() == kept.nbytes
        assert kept.data_ptr() != source.data_ptr()
        assert not kept.requires_grad


def test_chunk_by_chunk_equals_one_masked_pass(backend):
    chunks = [backend.stream(rows) for rows in (70, 130, 9, 200, 64)]
    want = braid.joint_attention(chunks, mask=braid.RangeMask.block_causal([70, 130, 9, 200, 64], window=3))
    cache = braid.KVCache(window=2)
    for chunk, out in zip(chunks, want, strict=True):
        (got,) = braid.joint_attention([chunk], past=cache, store=cache)
        reference.assert_close(got, out, 2 * reference.BOUND[backend.dtype])
    assert [kv.k.shape[1] for kv in cache] == [200, 64]


def test_pinned_pieces_come_first_and_are_never_evicted_or_shifted(bf16):
    a, b, c, d, e = (piece(bf16, rows) for rows in range(1, 6))
    cache = braid.KVCache(window=2)
    for add, kv in [(cache.append, a), (cache.pin, b), (cache.append, c), (cache.pin, d), (cache.append, e)]:
        add(kv)
    assert list(cache) == [b, d, c, e]
    cache.shift(bf16.rope(1, 32))
    assert [(kv.k is old.k, kv.shift is None) for kv, old in zip(cache, (b, d, c, e), strict=True)] == [
        *[(True, True)] * 2,
        *[(True, False)] * 2,
    ]
    assert repr(cache) == "<KVCache of [2, 4] pinned rows and [3, 5] others, window=2>"
    cache.clear()
    assert len(cache) == 0


def test_a_window_of_nothing(bf16):
    cache = braid.KVCache(window=0)
    braid.joint_attention([bf16.stream(5)], store=cache)
    assert list(cache) == []


def test_shifts_compose_in_fp32(bf16):
    cache = braid.KVCache()
    cache.append(piece(bf16, 3))
    angles = [bf16.angles(1, 24), *(bf16.angles(2, 1, 24) for _ in range(100)), bf16.angles(1, 1, 3, 24)]
    with torch.autocast(bf16.device, torch.bfloat16):
        for angle in angles:
            rope = braid.Rope(angle.cos(), angle.sin(), "half")
            cache.shift(rope)
            rope.cos.zero_()
    total = (angles[0].double() + sum(a.double() for a in angles[1:-1]))[:, :, None] + angles[-1]
    (kv,) = cache
    assert (kv.shift.layout, kv.shift.cos.dtype) == ("half", torch.float32)
    torch.testing.assert_close(
        (kv.shift.cos, kv.shift.sin), (total.cos(), total.sin()), check_dtype=False, rtol=0, atol=1e-5
    )


def attend(backend, cache, stream=None, extra=(), **options):
    streams = [backend.stream(5), stream or backend.stream(5)]
    braid.joint_attention(streams, past=[*cache, *extra], store=cache, **options)


def changed(backend, **changes):
    kv = piece(backend, 4)
    return dataclasses.replace(kv, **{name: change(kv.k) for name, change in changes.items()})


REFUSALS = {
    "k of past piece 2: has shape [2, 4, 2, 64]": lambda b, c: attend(
        b, c, extra=[changed(b, k=lambda x: x[:, :, :2])]
    ),
    "v of past piece 2: has shape [2, 3, 3, 64]": lambda b, c: attend(
        b, c, extra=[changed(b, v=lambda x: x[:, :3])]
    ),
    "v of past piece 2: has shape [2, 4, 3, 32]; expected [2, 4, 3, 64]": lambda b, c: attend(
        b, c, extra=[changed(b, v=lambda x: x[..., :32])]
    ),
    "v: has head dim 32, but the cache holds values of 64": lambda b, c: braid.joint_attention(
        [b.stream(5, value_dim=32)], store=c
    ),
    "k of past piece 2: is float16": lambda b, c: attend(b, c, extra=[changed(b, k=torch.Tensor.half)]),
    "shift of past piece 2: has tables of shape [4, 32]": lambda b, c: attend(
        b, c, extra=[piece(b, 4, shift=b.rope(4, 32))]
    ),
    "shift: table has 33 pairs": lambda b, c: attend(b, c, extra=[piece(b, 4, shift=b.rope(1, 33))]),
    "]: got tuple; expected a KV": lambda b, c: attend(b, c, extra=[(1, 2)]),
    "q of stream 1: has shape": lambda b, c: attend(b, c, b.stream(5, heads=6)),
    "rope: table has 9 positions": lambda b, c: attend(
        b, c, dataclasses.replace(b.stream(5), rope=b.rope(9, 32))
    ),
    "the call has 10 queries and 23 keys": lambda b, c: attend(b, c, mask=braid.RangeMask([], 10, 10)),
    "kv: is [1, S, 3, 64]": lambda b, c: braid.joint_attention([b.stream(5, batch=1)], store=c),
    "but the cache holds [2, S, 3, 64]": lambda b, c: c.extend(
        [piece(b, 1), changed(b, k=torch.Tensor.half, v=torch.Tensor.half)]
    ),
    "kv: got tuple; expected a KV": lambda b, c: c.append((1, 2)),
    "with S = 3; expected": lambda b, c: c.pin(changed(b, v=lambda x: x[:, :3])),
    "key_mask: is [2, 3]": lambda b, c: c.append(changed(b, key_mask=lambda x: x[:, :3, 0, 0] > 0)),
    "key_mask: is torch.bfloat16": lambda b, c: c.append(changed(b, key_mask=lambda x: x[:, :, 0, 0])),
    "key_mask: is torch.complex64": lambda b, c: c.pin(changed(b, key_mask=lambda x: x[:, :, 0, 0].cfloat())),
    "shift: has cos [2, 32]": lambda b, c: c.append(piece(b, 2, shift=b.rope(2, 32))),
    "rope: has cos [1, 40]": lambda b, c: c.shift(b.rope(1, 40)),
    "rope: has 32 half pairs, but": lambda b, c: c.shift(b.rope(1, 32, layout="half")),
    "rope: got NoneType": lambda b, c: c.shift(None),
    "window: got -1": lambda b, c: braid.KVCache(-1),
    "store: got tuple": lambda b, c: braid.joint_attention([b.stream(5)], store=()),
}


@pytest.mark.parametrize("text", REFUSALS)
def test_a_refusal_leaves_the_cache_as_it_was(bf16, text):
    cache = braid.KVCache(window=2)
    pieces = [piece(bf16, 6), piece(bf16, 7, shift=bf16.rope(1, 32))]
    cache.extend(pieces)
    with pytest.raises((ValueError, TypeError), match=re.escape(text)):
        REFUSALS[text](bf16, cache)
    assert list(cache) == pieces
    assert_joins([bf16.stream(5)], past=cache)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="needs torch 2.8")
def test_what_is_stored_outlives_the_compilers_cuda_graphs(gpu):
    def step(x, live, turn, cache):
        cache.shift(turn)
        stream = braid.Stream(x + 1, x * 2, x - 1, key_mask=live)
        return braid.joint_attention([stream], past=cache, store=cache)[0] * 2

    compiled = torch.compile(step, fullgraph=True, dynamic=False, mode="reduce-overhead")
    caches = braid.KVCache(window=2), braid.KVCache(window=2)
    with torch.no_grad():
        for _ in range(8):
            inputs = gpu.randn(1, 60, 2, 64), gpu.rand(1, 60) < 0.7, gpu.rope(1, 32)
            torch.compiler.cudagraph_mark_step_begin()
            reference.assert_close(compiled(*inputs, caches[0]), step(*inputs, caches[1]))
