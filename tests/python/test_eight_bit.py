"""precision="8bit" takes the problems that exact attention does, and stays within its own bound."""

import dataclasses
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import braid_attn as braid
import reference
from conftest import DTYPES, Backend
from reference import BOUND_IN_8_BITS, assert_close, error
from sharding import Case, as_threads, even


def attend(q, k, v, **options):
    return braid.attention(q, k, v, precision="8bit", **options)


def assert_joins(streams, *, scale=None, **options):
    outs, lses = braid.joint_attention(streams, scale=scale, return_lse=True, precision="8bit", **options)
    out, lse = torch.cat(outs, 1), torch.cat(lses, 2)
    joined = reference.join(streams, past=list(options.get("past", ())))
    want, want_lse = reference.attention(*joined, scale=scale, bias=reference.bias_of(streams, **options))
    assert_close(out, want, BOUND_IN_8_BITS)
    torch.testing.assert_close(lse.double(), want_lse, rtol=2e-2, atol=0.1)
    assert (out.transpose(1, 2)[want_lse == -torch.inf] == 0).all()


@pytest.mark.parametrize("keys", [4096, 100_000])
@pytest.mark.parametrize("logit_std", [1, 2, 3, 4])
def test_beats_plain_fp8(eight_bit, keys, logit_std):
    reference.assert_beats_plain_fp8(*eight_bit.qkv(1, 512, keys, 2, 128, logit_std=logit_std))


def test_beats_plain_fp8_with_large_offsets_in_the_keys(eight_bit):
    q, k, v = eight_bit.qkv(1, 512, 4096, 2, 128)
    k = k + eight_bit.randn(2, 128, std=20)
    reference.assert_beats_plain_fp8(q, k, v)
    assert_joins([braid.Stream(q, k, v)])


def large_channels(backend, q, k, _v, *, q_size):
    k[..., 60:64] *= 20
    q[..., 60:64] *= q_size


def turning_offsets(backend, q, k, _v, *, q_size):
    k[..., 60:64] += 29
    q[..., 60:64] *= q_size
    k[:] = braid.norm_rope(k, rope=backend.rope(k.shape[1], 64))


def sink(backend, q, k, v, *, q_size, is_spread=False):
    """All queries share a component, along which the first key has a logit 14 higher."""
    direction = backend.randn(128).float() if is_spread else torch.eye(128, device=q.device)[0]
    direction /= direction.norm()
    q += (q_size - q.float() @ direction)[..., None] * direction
    k[:, 0] += 14 * 128**0.5 / q_size * direction
    v[:, 0] = 0


def huge_faint_value(backend, q, k, v, *, size):
    q[..., 0], k[:, 700, :, 0] = 8, -80
    v *= 1e-2
    v[:, 700] *= min(size, torch.finfo(v.dtype).max * 10)


OUTLIERS = {
    **{f"large channels of k, and q times {x}": partial(large_channels, q_size=x) for x in (1, 0.05, 20)},
    **{f"offsets that RoPE turns, and q times {x}": partial(turning_offsets, q_size=x) for x in (1, 0.05)},
    **{f"a sink in one channel, where q is {x}": partial(sink, q_size=x) for x in (2, 8, 30)},
    **{
        f"a sink in all channels, where q is {x}": partial(sink, q_size=x, is_spread=True) for x in (2, 8, 30)
    },
    **{f"a value times {x:g}, with no weight": partial(huge_faint_value, size=x) for x in (1e3, 1e5, 1e12)},
}


@pytest.mark.parametrize("keys", [4096, 32_760])
@pytest.mark.parametrize("kind", OUTLIERS)
def test_the_outliers_of_real_models(eight_bit, kind, keys):
    q, k, v = eight_bit.qkv(1, 512, keys, 2, 128, logit_std=3)
    OUTLIERS[kind](eight_bit, q, k, v)
    scale = 128**-0.5
    if "times" in kind and "value" not in kind:
        scale = 3 / (q[0, :, 0].float() @ k[0, :, 0].float().T).std().item()
    found = error(attend(q, k, v, scale=scale), reference.attention(q, k, v, scale=scale)[0])
    print(f"{kind}, {keys} keys: {found:.3f}")
    assert found <= 0.05


@pytest.mark.parametrize("layout", ["interleaved", "half"])
def test_large_channels_that_a_fused_norm_makes(eight_bit, layout):
    stream = eight_bit.stream(2000, batch=1, dim=128)
    channels = [60, 61, 62, 63] if layout == "interleaved" else [30, 31, 94, 95]
    stream.k_norm.weight[channels] *= 20
    stream.q_norm.weight[channels] /= 20
    assert_joins([dataclasses.replace(stream, rope=eight_bit.rope(2000, 64, layout=layout))], scale=0.25)


@pytest.mark.parametrize(
    ("queries", "keys"), [(9, 9), (1, 1), (1001, 503), (130, 128), (64, 129), (16, 0), (0, 5)]
)
@pytest.mark.parametrize(("dim", "value_dim"), [(128, 128), (64, 64), (72, 40), (19, 101)])
def test_ragged_tails_and_narrow_heads(eight_bit, queries, keys, dim, value_dim):
    assert_joins([braid.Stream(*eight_bit.qkv(2, queries, keys, 6, dim, key_heads=2, value_dim=value_dim))])


@pytest.mark.parametrize("scale", [-0.1, 0.0, 0.3])
def test_any_scale(eight_bit, scale):
    streams = [braid.Stream(*eight_bit.qkv(4, 200, 600, 8, 64))]
    assert_joins(streams, scale=scale)
    bias = torch.zeros(1, 1, 200, 600, device="cuda")
    bias[..., :9] = -1  # The other blocks have none.
    assert_joins(streams, scale=scale, mask=bias)


def test_more_tiles_than_a_gpu_takes_at_once(eight_bit):
    assert_joins([braid.Stream(*eight_bit.qkv(2, 3000, 700, 12, 128))])


@pytest.mark.parametrize("layout", ["interleaved", "half"])
def test_streams_with_every_kind_of_norm(eight_bit, layout):
    text, image = (eight_bit.stream(rows, dim=128) for rows in (77, 400))
    across = braid.LayerNorm(eight_bit.weight(3 * 128), eight_bit.randn(3 * 128, std=0.2), 1e-6)
    rope = eight_bit.rope(2, 400, 3, 48, layout=layout, dtype=eight_bit.dtype)
    assert_joins([text, dataclasses.replace(image, q_norm=across, k_norm=across, rope=rope)])
    assert_joins([dataclasses.replace(text, k_norm=None), dataclasses.replace(image, rope=None)])


def test_a_cache_with_shifts_is_read_and_stays_exact(eight_bit):
    caches = {precision: braid.KVCache(window=6) for precision in ("exact", "8bit")}
    for rows in (40, 128, 0, 300, 7, 130, 129):
        stream, shift = eight_bit.stream(rows), eight_bit.rope(1, 32)
        stream = dataclasses.replace(stream, key_mask=torch.rand(2, rows, device="cuda") < 0.9)
        assert_joins([stream], past=caches["8bit"])
        for precision, cache in caches.items():
            braid.joint_attention([stream], past=cache, store=cache, precision=precision)
            cache.shift(shift)
    assert all(torch.equal(a.k, b.k) and torch.equal(a.v, b.v) for a, b in zip(*caches.values(), strict=True))


@given(data=st.data())
def test_any_masks(eight_bit, data):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    streams = []
    for rows in data.draw(st.lists(st.sampled_from([33, 128, 200, 517]), min_size=1, max_size=3)):
        names = data.draw(st.sets(st.sampled_from(["key_mask", "query_mask"])))
        masks = {name: torch.rand(2, rows, device="cuda") < 0.7 for name in sorted(names)}
        streams.append(dataclasses.replace(eight_bit.stream(rows), **masks))
    total = sum(stream.q.shape[1] for stream in streams)
    edges = st.lists(st.integers(0, total), min_size=2, max_size=2).map(sorted)
    blocks = [(*rows, *keys) for rows, keys in data.draw(st.lists(st.tuples(edges, edges), max_size=5))]
    ranges = braid.RangeMask([(0, total // 2, total // 3, total // 3 + 9), *blocks], total, total)
    dense = ranges.to_dense().cuda()[None, None]
    biases = torch.randn(1, 3, total, total, device="cuda").masked_fill(~dense, -torch.inf)
    window = braid.RangeMask.sliding_window(total, 70, 150)
    mask = data.draw(
        st.sampled_from([lambda mask=mask: mask for mask in (None, ranges, [window, ranges], dense, biases)])
    )
    assert_joins(streams, mask=mask(), causal=data.draw(st.booleans()))


@pytest.mark.parametrize("bias", [-1e4, torch.finfo(torch.float32).min])
def test_padding_by_a_large_bias(eight_bit, bias):
    live = eight_bit.ragged(900)
    live[3, 5] = True
    q, k, v = eight_bit.qkv(4, 100, 900, 2, 64)
    out = attend(q, k, v, mask=torch.where(live, 0, bias)[:, None, None])
    assert_close(out, braid.attention(q, k, v, key_mask=live), BOUND_IN_8_BITS)


@pytest.mark.parametrize("kind", ["key_mask", "ranges", "bools", "biases"])
@pytest.mark.parametrize("filling", [torch.nan, torch.inf, 6e4])
def test_hidden_rows_change_no_bit(eight_bit, kind, filling):
    stream = eight_bit.stream(900, batch=4)
    live = eight_bit.ragged(900)
    masks = {"query_mask": live}
    mask = live[:, None, None].expand(-1, -1, 900, -1).contiguous()
    if kind == "key_mask":
        masks["key_mask"], mask = live, None
    elif kind == "ranges":
        mask = [
            braid.RangeMask([(0, 900, key, key + 1) for key in keys.nonzero()[:, 0].tolist()], 900, 900)
            for keys in live
        ]
    elif kind == "biases":
        mask = torch.where(mask, 0, -torch.inf)
    stream = dataclasses.replace(stream, **masks)
    assert_joins([stream], mask=mask)
    filled = {name: getattr(stream, name).masked_fill(~live[..., None, None], filling) for name in "qkv"}
    clean, dirty = (
        braid.joint_attention([each], mask=mask, precision="8bit")[0]
        for each in (stream, dataclasses.replace(stream, **filled))
    )
    assert torch.equal(clean, dirty)


def test_every_channel_of_the_values_keeps_its_own_precision(eight_bit):
    q, k, v = eight_bit.qkv(2, 300, 1000, 8, 128)
    largest = torch.finfo(v.dtype).max
    v[..., :4] = torch.tensor([0, 3.14, largest, -largest], dtype=v.dtype)
    v[..., 4] *= largest / 8
    v[..., 5] = v[..., 5].sign() * largest
    v[..., 6] *= 1e-2
    v[..., 7] += 100
    v[:, :, :, 8] *= (torch.arange(1000, device="cuda") % 333 == 7)[
        :, None
    ]  # A sample is likely to miss these.
    out, want = attend(q, k, v), reference.attention(q, k, v)[0]
    assert torch.equal(out[..., :4], v[:, :300, :, :4])
    assert (
        max(error(out[..., channel], want[..., channel]) for channel in range(4, 128)) < 1.3 * BOUND_IN_8_BITS
    )
    assert error(out[..., 7], want[..., 7]) < reference.BOUND[v.dtype]


def test_rows_far_larger_than_the_rest_do_them_no_harm(eight_bit):
    q, k, v = eight_bit.qkv(2, 400, 400, 2, 128)
    k[:, -3:] *= 300
    v[:, -3:] *= 300
    q[:, -3:] *= 300
    want = braid.attention(q, k, v, causal=True)
    out = attend(q, k, v, causal=True)
    assert out.isfinite().all()
    assert_close(out[:, :-3], want[:, :-3], BOUND_IN_8_BITS)


@pytest.mark.parametrize("dim", [64, 128])
def test_a_large_key_that_all_see_and_shun_does_its_block_no_harm(eight_bit, dim):
    q, k, v = eight_bit.qkv(1, 256, 1024, 2, dim)
    q[..., 0], k[:, [130, 300, 700, 1023], :, 0] = 2, -1000
    assert_joins([braid.Stream(q, k, v)])


@pytest.mark.parametrize("sign", [-1, 1])
def test_the_largest_products_of_bytes(eight_bit, sign):
    q, k, v = eight_bit.qkv(1, 128, 1024, 1, 128)
    q[:], k[:] = 0.25, 0
    k[:, 256:384] = sign * 0.5
    assert_joins([braid.Stream(q, k, v)])


@pytest.mark.parametrize("sink", [0, 5000, 19_999])
def test_a_sink_leaves_the_faint_keys_their_weight(eight_bit, sink):
    q, k, v = eight_bit.qkv(1, 256, 20_000, 2, 128, logit_std=0.3)
    v += 1
    q[..., 0], k[..., 0], v[:, sink] = 2, 0, 0
    k[:, sink, :, 0] = 12 * 128**0.5 / 2  # Its logit is 12, and the others together weigh an eighth of it.
    assert_joins([braid.Stream(q, k, v)])


def test_logits_of_any_size_give_a_mean_of_values(eight_bit):
    q, k, v = eight_bit.qkv(1, 200, 1000, 2, 64)
    for scale in (30, 1e3, 1e6, 1e30):
        out = attend(q, k, v, scale=scale)
        assert (out.abs() <= 1.1 * v.abs().amax(1, keepdim=True)).all()
        assert (out.abs().amax(-1) > 0.5).all()


@pytest.mark.parametrize("name", "qkv")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_shows(eight_bit, name, bad):
    tensors = dict(zip("qkv", eight_bit.qkv(1, 200, 400, 2, 64), strict=True))
    tensors[name][0, 150, 0, 3] = bad
    out = attend(**tensors)
    assert not out[0, 150, 0, 3].isfinite()
    assert out[:, :, 1].isfinite().all()


def test_halves_merge(eight_bit):
    q, k, v = eight_bit.qkv(2, 200, 600, 2, 64)
    halves = [attend(q, *pair, return_lse=True) for pair in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)]
    assert_close(braid.merge(*zip(*halves, strict=True))[0], reference.attention(q, k, v)[0], BOUND_IN_8_BITS)


@pytest.mark.parametrize(("ring", "ulysses"), [(1, 1), (4, 1), (1, 3), (2, 2)])
@pytest.mark.parametrize("causal", [False, True])
def test_context_parallelism(eight_bit, ring, ulysses, causal):
    text, image = eight_bit.stream(30, batch=4), eight_bit.stream(900, batch=4)
    streams = [text, dataclasses.replace(image, key_mask=eight_bit.ragged(900))]
    case = Case(
        streams, [None, even(900, ring * ulysses)], ring * ulysses, {"causal": causal, "precision": "8bit"}
    )
    out = case.joined(as_threads(ring, ulysses, lambda shard, groups: case.attend(streams, shard, groups)))
    want = torch.cat(braid.joint_attention(streams, causal=causal), 1)
    assert_close(out, want, BOUND_IN_8_BITS)
    assert error(out, want) > 1e-2


def test_a_graph_replays_new_inputs_and_a_new_mask(eight_bit):
    inputs = [*eight_bit.qkv(4, 300, 900, 2, 64), eight_bit.ragged(900)]
    graph = torch.cuda.CUDAGraph()
    attend(*inputs[:3], key_mask=inputs[3])
    with torch.cuda.graph(graph):
        out = attend(*inputs[:3], key_mask=inputs[3])
    for x in inputs:
        x.copy_(x.flip(0))
    graph.replay()
    assert torch.equal(out, attend(*inputs[:3], key_mask=inputs[3]))


@pytest.mark.slow
def test_compiles_as_one_graph(eight_bit):
    compiled = torch.compile(attend, fullgraph=True, dynamic=True)
    for rows in (96, 131):
        tensors = eight_bit.qkv(2, rows, rows, 2, 64)
        assert torch.equal(compiled(*tensors), attend(*tensors))


def test_asking_for_gradients_raises(bf16):
    q, k, v = bf16.qkv(1, 9, 9, 2, 64)
    with pytest.raises(NotImplementedError, match=r"^precision: '8bit' has no gradient; use 'exact'"):
        attend(q, k.requires_grad_(), v)


def test_what_lacks_it_names_the_alternative_and_stores_nothing(backend):
    is_served = backend.device == "cpu" or backend.dtype != torch.float32
    streams, store = [backend.stream(9, dim=136 if is_served else 64)], []
    with pytest.raises(NotImplementedError, match=r"^precision: '8bit' .*; use 'exact'$"):
        braid.joint_attention(streams, store=store, precision="8bit")
    assert not store
    with pytest.raises(NotImplementedError, match=r"^precision: '8bit' .*; use 'exact'"):
        braid.distributed.joint_attention(streams, precision="8bit")


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_cpu_runs_it_exactly(dtype):
    streams = [Backend("cpu", dtype).stream(70)]
    want = braid.joint_attention(streams)[0]
    assert torch.equal(braid.joint_attention(streams, precision="8bit")[0], want)
    assert torch.equal(braid.distributed.joint_attention(streams, precision="8bit")[0], want)


def test_a_call_too_short_to_gain_runs_exactly(gpu, monkeypatch):
    def is_exact(q, k, v, **options):
        return torch.equal(attend(q, k, v, **options), braid.attention(q, k, v, **options))

    monkeypatch.delenv("BRAID_8BIT")
    q, k, v = gpu.qkv(1, 32_768, 32_768, 4, 128)
    assert not is_exact(q, k, v)
    assert not is_exact(q, k, v, causal=True)
    assert is_exact(q[:, :100], k, v)
    assert is_exact(q, k[:, :77], v[:, :77])
    assert is_exact(*(x[:, :512].expand(64, -1, -1, -1) for x in (q, k, v)))  # Whatever the batch.
    assert is_exact(q, k, v, window=64)
    assert is_exact(q, k, v, mask=braid.RangeMask.sliding_window(32_768, 64, 64))
    assert is_exact(
        q, k, v, mask=braid.BlockMask(torch.zeros(1, 1, 256, 1, dtype=torch.int32, device="cuda"))
    )
    stripes = [(0, 32_768, first, first + 64) for first in range(0, 32_768, 128)]
    assert is_exact(q, k, v, mask=braid.RangeMask(stripes, 32_768, 32_768))  # Half of all pairs.
    monkeypatch.setenv("BRAID_8BIT", "yes")
    with pytest.raises(ValueError, match="BRAID_8BIT: is 'yes'; expected auto or always"):
        attend(q, k, v)
