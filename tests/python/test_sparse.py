"""sparse=: what it must get exactly, how close it comes elsewhere, and what it refuses.

It equals the reference in two cases: if it keeps every block, and if a head's queries are all the same. The
LSE is right even if only each block's are, since the summaries' biases are fitted to a block's mean query.
"""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import braid_attn as braid
import reference

KEYS = 8192
NEARLY_ALL = 1 - 1e-9


def bound_for(backend):
    """The queries, the summaries and both partial results are each rounded to the dtype."""
    return 4 * reference.BOUND[backend.dtype]


def bound_of_summaries(backend):
    """A part's LSE is also rounded, to a multiple of 2^-8."""
    return max(bound_for(backend), 2**-9)


def clustered(backend, queries, keys, *, batch=1, heads=2, dim=32, clusters=64):
    """Like a video's rows, these lie near a few centres, and in no useful order."""
    centres = backend.randn(2, batch, clusters, heads, dim)

    def near(points, rows):
        return points[:, torch.arange(rows) % clusters] + backend.randn(batch, rows, heads, dim, std=0.3)

    return near(centres[0], queries), near(centres[0], keys), near(centres[1], keys)


def repeated_queries(backend, blocks, heads, dim, *, batch=1):
    """Each of `blocks` queries 128 times, shuffled."""
    return backend.randn(batch, blocks, heads, dim, std=2)[:, torch.randperm(blocks * 128) % blocks]


def assert_equals_reference(streams, bound, *, past=(), scale=None, only_lse=False, **options):
    outs, lses = braid.joint_attention(streams, past=past, scale=scale, return_lse=True, **options)
    bias = reference.bias_of(streams, past=past)
    want_out, want_lse = reference.attention(*reference.join(streams, past=past), scale=scale, bias=bias)
    torch.testing.assert_close(torch.cat(lses, 2).double(), want_lse, rtol=bound, atol=4 * bound)
    if not only_lse:
        reference.assert_close(torch.cat(outs, 1), want_out, bound)


@settings(max_examples=6)
@given(data=st.data())
def test_keeping_every_block_gives_the_reference(each_kernel, data):
    backend, draw = each_kernel, data.draw
    torch.manual_seed(draw(st.integers(0, 999)))
    batch, key_heads, group = (draw(st.integers(1, 2)) for _ in range(3))
    dim, value_dim = (draw(st.sampled_from([6, 16, 36, 64, 128])) for _ in range(2))

    def mask(rows):
        return backend.rand(batch, rows) < 0.97 if draw(st.booleans()) else None

    def stream(queries, keys, dense):
        tensors = backend.qkv(
            batch, queries, keys, key_heads * group, dim, key_heads=key_heads, value_dim=value_dim
        )
        fused = {}
        if draw(st.booleans()):
            fused = {name: braid.RMSNorm(backend.weight(dim), 1e-6) for name in ("q_norm", "k_norm")}
            fused["rope"] = backend.rope(queries, dim // 2), backend.rope(keys, dim // 2)
        return braid.Stream(*tensors, **fused, key_mask=mask(keys), query_mask=mask(queries), dense=dense)

    few = st.integers(0, 70)
    streams = [stream(draw(few), draw(few), draw(st.booleans())) for _ in range(draw(st.integers(0, 5)))]
    streams.insert(draw(st.integers(0, len(streams))), stream(draw(st.integers(1, 140)), 8600, False))
    past = [
        braid.KV(x.k, x.v, backend.rope(1, dim // 2), x.key_mask, x.dense)
        for x in (stream(0, draw(few), draw(st.booleans())) for _ in range(draw(st.integers(0, 2))))
    ]
    assert_equals_reference(streams, bound_for(backend), past=past, sparse=NEARLY_ALL)


@pytest.mark.parametrize(
    ("keys", "heads", "key_heads", "dim", "value_dim", "scale"),
    [(KEYS, 1, 1, 128, 128, None), (8300, 4, 2, 20, 44, -0.2), (34_001, 1, 1, 16, 8, None)],
)
def test_summaries_are_exact_for_the_mean_query(backend, keys, heads, key_heads, dim, value_dim, scale):
    _, k, v = backend.qkv(1, 0, keys, heads, dim, key_heads=key_heads, value_dim=value_dim)
    q = repeated_queries(backend, 1, key_heads, dim).repeat_interleave(heads // key_heads, 2)
    assert_equals_reference(
        [braid.Stream(q, k, v + 0.2)], bound_of_summaries(backend), scale=scale, sparse=0.05
    )


def test_they_are_so_beside_dense_rows_and_masks(each_kernel):
    backend = each_kernel
    q, (_, k, v) = repeated_queries(backend, 1, 1, 32, batch=2), backend.qkv(2, 0, 9000, 1, 32)
    queries = torch.cat([backend.randn(2, 50, 1, 32), q, q], 1)
    live = (torch.arange(306, device=backend.device) >= 50)[None]
    video = braid.Stream(queries, k, v + 0.2, key_mask=backend.rand(2, 9000) < 0.95, query_mask=live)
    text = braid.Stream(*backend.qkv(2, 77, 77, 1, 32), key_mask=backend.rand(2, 77) < 0.5, dense=True)
    assert_equals_reference([text, video], bound_of_summaries(backend), sparse=0.05)


@pytest.mark.parametrize(("blocks", "keys", "heads", "dim"), [(3, 8300, 4, 20), (11, KEYS, 2, 128)])
def test_equal_queries_find_each_other_and_get_their_own_lse(each_kernel, blocks, keys, heads, dim):
    _, k, v = each_kernel.qkv(1, 0, keys, heads, dim, key_heads=heads // 2, value_dim=8)
    stream = braid.Stream(repeated_queries(each_kernel, blocks, heads, dim), k, v)
    assert_equals_reference([stream], bound_of_summaries(each_kernel), only_lse=True, sparse=0.05)


def test_more_probes_than_there_is_room_to_weigh_at_once(bf16):
    q, k, v = bf16.qkv(1, 1, KEYS, 2, 16, logit_std=2)
    out = braid.attention(q.repeat_interleave(800, 2), k, v + 0.2, sparse=0.03)
    reference.assert_close(
        out, reference.attention(q, k, v + 0.2)[0].repeat_interleave(800, 2), bound_for(bf16)
    )


def test_so_many_of_them_in_one_head(gpu):
    (queries, k, v), kinds = gpu.qkv(1, 4, 300_000, 1, 64, logit_std=2), torch.randperm(2400 * 128) % 4
    _, lse = braid.attention(queries[:, kinds], k, v, sparse=0.03, return_lse=True)
    torch.testing.assert_close(
        lse.double(), reference.attention(queries, k, v)[1][..., kinds], rtol=0, atol=0.01
    )


def test_the_error_falls_as_the_share_grows(each_kernel):
    q, k, v = clustered(each_kernel, 4096, KEYS, heads=1, clusters=32)
    want = braid.attention(q, k, v)
    errors = [reference.error(braid.attention(q, k, v, sparse=share), want) for share in (0.02, 0.1, 0.5)]
    assert 0.1 > errors[0] > errors[1] > errors[2] > 0
    assert errors[1] < 0.03


def test_a_head_that_summaries_serve_gives_its_blocks_to_the_others(each_kernel):
    """Equal values leave nothing to approximate, so the other head keeps all but a few of its blocks."""
    q, k, v = each_kernel.qkv(1, 512, KEYS, 2, 16, logit_std=2)
    v[:, :, 0] = 1
    out, want = braid.attention(q, k, v, sparse=0.52), braid.attention(q, k, v)
    reference.assert_close(out, want, bound_for(each_kernel))
    assert (
        reference.error(braid.attention(q[:, :, 1:], k[:, :, 1:], v[:, :, 1:], sparse=0.52), want[:, :, 1:])
        > 0.1
    )


@pytest.mark.parametrize("rows", [slice(100), slice(-100, None), slice(4000, 4100), slice(8300, 10**6)])
def test_dense_rows_see_and_are_seen_exactly(bf16, rows):
    q, k, v = bf16.qkv(1, 8400, 8400, 1, 16, logit_std=2)
    v_of_dense = torch.zeros_like(v)
    v_of_dense[:, rows] = v[:, rows]
    out, lse = braid.attention(
        q, k, torch.cat([v, v_of_dense], 3), sparse=0.01, dense_rows=rows, return_lse=True
    )
    reference.assert_close(out[:, rows, :, :16], reference.attention(q[:, rows], k, v)[0])

    # With its denominator put back, each row's sum over the dense keys is exact.
    seen, seen_lse = reference.attention(q, k[:, rows], v[:, rows])
    reference.assert_close(out[..., 16:] * (lse - seen_lse).exp().mT[..., None], seen, bound_for(bf16))


def test_a_cache_remembers_which_pieces_are_dense(bf16):
    text = braid.Stream(*bf16.qkv(1, 40, 40, 1, 16), dense=True)
    video = braid.Stream(*bf16.qkv(1, 200, KEYS, 1, 16))
    cache = braid.KVCache()
    want = braid.joint_attention([text, video], sparse=0.1, store=cache)[1]
    cache.shift(braid.Rope(torch.ones(1, 8, device=bf16.device), torch.zeros(1, 8, device=bf16.device)))
    assert [piece.dense for piece in cache] == [True, False]
    only_queries = braid.Stream(video.q, video.k[:, :0], video.v[:, :0])
    reference.assert_close(braid.joint_attention([only_queries], past=cache, sparse=0.1)[0], want)


def test_padding_changes_nothing_even_if_it_holds_nan(each_kernel):
    q, k, v = clustered(each_kernel, 700, 8500)
    want_out, want_lse = braid.attention(q, k, v, sparse=0.1, return_lse=True)

    def padded(x, rows):
        live = torch.zeros(1, rows, dtype=torch.bool, device=x.device)
        live[0, torch.randperm(rows)[: x.shape[1]]] = True
        return x.new_full((1, rows, *x.shape[2:]), torch.nan).masked_scatter(live[..., None, None], x), live

    (q, query_mask), (kv, key_mask) = padded(q, 1300), padded(torch.cat([k, v], 3), 17_000)
    out, lse = braid.attention(
        q, *kv.chunk(2, 3), query_mask=query_mask, key_mask=key_mask, sparse=0.1, return_lse=True
    )
    reference.assert_close(out[query_mask], want_out[0])
    torch.testing.assert_close(lse[..., query_mask[0]], want_lse)
    assert (out[~query_mask] == 0).all()
    assert (lse[..., ~query_mask[0]] == -torch.inf).all()


@pytest.mark.parametrize("live_keys", [0, 1, 5000])
def test_a_sample_with_few_visible_keys_runs_exactly(each_kernel, live_keys):
    mask = (torch.arange(9000, device=each_kernel.device) < live_keys)[None]
    stream = braid.Stream(*each_kernel.qkv(1, 150, 9000, 1, 16, logit_std=2), key_mask=mask)
    assert_equals_reference([stream], bound_for(each_kernel), sparse=0.01)


def test_it_repeats_and_a_sample_does_not_depend_on_its_batch(backend):
    q, k, v = clustered(backend, 400, 8300, batch=3)
    v[1] *= 100
    query_mask = backend.rand(3, 400) < torch.tensor([[0.9], [0.0], [1.0]], device=backend.device)
    out = braid.attention(q, k, v, query_mask=query_mask, sparse=0.1)
    assert torch.equal(braid.attention(q, k, v, query_mask=query_mask, sparse=0.1), out)
    reference.assert_close(braid.attention(q[2:], k[2:], v[2:], sparse=0.1), out[2:])
    assert (out[1] == 0).all()


def test_the_number_of_threads_changes_nothing():
    q, k, v = torch.randn(3, 1, 8300, 2, 8)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(braid.attention(q[:, :300], k, v, sparse=0.1))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)


@pytest.mark.parametrize(
    "kind", ["zero q", "zero k", "equal rows", "huge equal logits", "outliers", "largest v", "no scale"]
)
def test_degenerate_inputs(backend, kind):
    q, k, v = backend.qkv(1, 200, KEYS, 1, 16)
    if kind == "zero q":
        q.zero_()
    elif kind == "zero k":
        k.zero_()
    elif kind == "equal rows":
        q, k, v = (x[:, :1].expand_as(x) for x in (q, k, v))
    elif kind == "huge equal logits":
        q, k, v = torch.full_like(q, 8192), torch.full_like(k, 8192), v[:, :1].expand_as(v)
    elif kind == "outliers":
        for x in (q, k, v):
            x[:, ::97] *= 1e4 if backend.dtype == torch.float16 else 1e12
    elif kind == "largest v":
        v = v.sign() * 65504
        v[..., 0] = 65504
    scale = 0 if kind == "no scale" else None
    out, lse = braid.attention(q, k, v, sparse=0.1, scale=scale, return_lse=True)
    assert out.isfinite().all()
    assert lse.isfinite().all()
    if kind not in ("outliers", "largest v"):
        reference.assert_close(out, reference.attention(q, k, v, scale=scale)[0], bound_of_summaries(backend))


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_a_visible_nan_reaches_the_rows_that_it_would_in_exact_attention(each_kernel, name):
    tensors = dict(zip("qkv", each_kernel.qkv(1, 300, KEYS, 2, 16), strict=True))
    tensors[name][0, 7, 1, 3] = torch.nan
    assert torch.equal(braid.attention(**tensors, sparse=0.1).isnan(), braid.attention(**tensors).isnan())


def test_any_layout_gives_the_same_result(bf16):
    q, k, v = clustered(bf16, 300, KEYS)
    want = braid.attention(q, k, v, sparse=0.1)
    channels_first = [x.permute(0, 3, 2, 1).contiguous().permute(0, 3, 2, 1) for x in (q, k, v)]
    assert torch.equal(braid.attention(*channels_first, sparse=0.1), want)
    streams = [braid.Stream(*parts) for parts in zip(*(x.chunk(6, 1) for x in (q, k, v)), strict=True)]
    assert torch.equal(torch.cat(braid.joint_attention(streams, sparse=0.1), 1), want)


def test_calls_that_run_exactly(bf16):
    q, k, v = bf16.qkv(1, 100, KEYS, 1, 16)
    assert torch.equal(braid.attention(q, k, v, sparse=1, causal=True), braid.attention(q, k, v, causal=True))
    assert torch.equal(
        braid.attention(q, k[:, 1:], v[:, 1:], sparse=0.1), braid.attention(q, k[:, 1:], v[:, 1:])
    )
    stream = braid.Stream(q, k, v, dense=True)
    assert torch.equal(braid.joint_attention([stream], sparse=0.1)[0], braid.attention(q, k, v))
    assert not torch.equal(
        braid.joint_attention([dataclasses.replace(stream, dense=False)], sparse=0.1)[0],
        braid.attention(q, k, v),
    )
    assert braid.attention(q[:, :0], k, v, sparse=0.1).shape == (1, 0, 1, 16)
    assert braid.attention(q[:0], k[:0], v[:0], sparse=0.1).shape == (0, 100, 1, 16)


def test_eight_bits_add_their_own_error(eight_bit):
    video = braid.Stream(*clustered(eight_bit, 4096, 8300, dim=128))
    streams = [braid.Stream(*eight_bit.qkv(1, 77, 77, 2, 128), dense=True), video]
    got, want = (braid.joint_attention(streams, sparse=0.2, precision=x)[1] for x in ("8bit", "exact"))
    assert 0 < reference.error(got, want) <= reference.BOUND_IN_8_BITS


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"sparse": 0}, ValueError, "sparse: got 0; expected a share above 0"),
        ({"sparse": 15}, ValueError, "sparse: got 15"),
        ({"sparse": torch.nan}, ValueError, "sparse: got nan"),
        ({"sparse": True}, TypeError, "sparse: got bool"),
        ({"sparse": "0.1"}, TypeError, "sparse: got str"),
        ({"dense_rows": 5}, TypeError, "dense_rows: got int; expected a slice"),
        ({"dense_rows": slice(0, 8, 2)}, ValueError, "dense_rows: has step 2"),
        ({"dense_rows": slice(0.5)}, TypeError, "dense_rows: got float"),
        (
            {"dense_rows": slice(4), "q": torch.zeros(1, 9, 1, 8)},
            ValueError,
            "dense_rows: came with 9 queries",
        ),
        ({"mask": torch.ones(1, 1, 16, 16, dtype=torch.bool)}, NotImplementedError, "mask: came with sparse"),
        ({"mask": braid.RangeMask.sliding_window(16, 2, 2)}, NotImplementedError, "mask: came with sparse"),
        ({"mask": braid.BlockMask(torch.zeros(1, 1, 1, 1).int())}, NotImplementedError, "mask: came with"),
        ({"causal": True}, NotImplementedError, "causal: came with sparse"),
        ({"window": 3}, NotImplementedError, "window: came with sparse"),
        ({"softcap": 30}, NotImplementedError, "softcap: came with sparse"),
        ({"v": torch.zeros(1, 16, 1, 136)}, NotImplementedError, "sparse: takes head dims up to 128"),
        ({"q": torch.zeros(1, 1, 2**15 + 1, 8)}, NotImplementedError, "sparse: takes up to 32768 heads"),
        ({"q": torch.zeros(1, 16, 1, 8, requires_grad=True)}, NotImplementedError, "sparse: has no gradient"),
    ],
)
def test_errors(options, kind, text):
    x = torch.zeros(1, 16, 1, 8)
    with pytest.raises(kind, match=text):
        braid.attention(**{"q": x, "k": x, "v": x, "sparse": 0.1, **options})


@pytest.mark.parametrize("queries", [1500, 40_000])
def test_the_gpu_errs_as_little_as_the_cpu(gpu, queries):
    """Their orders differ, as a rounding that moves one row changes all later cuts."""
    q, k, v = clustered(gpu, queries, 9001, heads=4, dim=32)
    want = braid.attention(q, k, v)
    on_cpu = reference.error(braid.attention(q.cpu(), k.cpu(), v.cpu(), sparse=0.05).to(q.device), want)
    assert reference.error(braid.attention(q, k, v, sparse=0.05), want) < 1.25 * on_cpu
