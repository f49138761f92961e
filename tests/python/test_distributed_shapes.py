"""Context parallelism equals one device, whatever the shapes. The ranks here are threads."""

import dataclasses
import itertools
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import braid_attn as braid
import gradients
import reference
from braid_attn.distributed import _heads, _layout, _ring
from sharding import Case, as_threads, even, rows_of

MESHES = [(3, 1), (1, 3), (2, 2)]
on_each_mesh = pytest.mark.parametrize(("ring", "ulysses"), MESHES)


@pytest.fixture(params=["whole heads", "shared heads"])
def heads(request, monkeypatch):
    """Heads are shared only in problems of several waves, unless a wave is tiny."""
    if request.param == "shared heads":
        monkeypatch.setattr(_heads, "WAVE_ROWS", 1)
    _layout.layout_of.cache_clear()
    yield
    _layout.layout_of.cache_clear()


@st.composite
def masks(draw, q_len, k_len, batch):
    def one():
        if q_len == k_len and draw(st.booleans()):
            return braid.RangeMask.sliding_window(q_len, draw(st.integers(0, 60)), draw(st.integers(0, 60)))
        edges = st.tuples(*(st.integers(0, length) for length in (q_len, q_len, k_len, k_len)))
        blocks = [(*sorted(block[:2]), *sorted(block[2:])) for block in draw(st.lists(edges, max_size=6))]
        return braid.RangeMask(blocks, q_len, k_len)

    return draw(st.sampled_from([lambda: None, one, lambda: [one() for _ in range(batch)]]))()


@st.composite
def cases(draw, backend):
    torch.manual_seed(draw(st.integers(0, 1000)))
    ring, ulysses = draw(st.sampled_from([(2, 1), (4, 1), (1, 2), (1, 5), (3, 2), (2, 3)]))
    batch, key_heads, group = (draw(st.integers(1, most)) for most in (2, 7, 2))
    dims = st.sampled_from([6, 9, 32, 72, 128] if backend.device == "cuda" else [6, 9, 32])
    dim = draw(dims)
    value_dim = draw(st.one_of(st.just(dim), dims))
    size = st.sampled_from([0, 1, 5, 17, 40, 131])
    streams, lengths = [], []
    for _ in range(draw(st.integers(1, 3))):
        is_replicated, is_square = draw(st.booleans()), draw(st.booleans())
        count = 1 if is_replicated else ring * ulysses
        pairs = [
            (n, n if is_square else draw(size)) for n in draw(st.lists(size, min_size=count, max_size=count))
        ]
        queries, keys = map(sum, zip(*pairs, strict=True))
        options = {}
        for side, rows, name in (("q", queries, "query_mask"), ("k", keys, "key_mask")):
            if draw(st.booleans()):
                options[name] = (
                    torch.rand(draw(st.sampled_from([1, batch])), rows, device=backend.device) < 0.7
                )
            width = draw(st.sampled_from([0, dim, dim * key_heads * (group if side == "q" else 1)]))
            options[f"{side}_norm"] = braid.RMSNorm(backend.weight(width), 1e-6) if width else None
        if layout := draw(st.sampled_from([None, "interleaved", "half"])):
            options["rope"] = tuple(
                backend.rope(batch, rows, dim // 3, layout=layout) for rows in (queries, keys)
            )
        tensors = backend.qkv(
            batch, queries, keys, key_heads * group, dim, key_heads=key_heads, value_dim=value_dim
        )
        streams.append(braid.Stream(*tensors, **options))
        lengths.append(None if is_replicated else pairs)
    totals = (sum(getattr(stream, name).shape[1] for stream in streams) for name in "qk")
    options = {"mask": draw(masks(*totals, batch)), "causal": draw(st.booleans())}
    options["scale"] = draw(st.sampled_from([None, -0.1]))
    return ring, Case(streams, lengths, ring * ulysses, options, tells_lengths=draw(st.booleans()))


@pytest.mark.usefixtures("heads")
@given(data=st.data())
def test_any_call(each_kernel, monkeypatch, data):
    monkeypatch.setenv("BRAID_ULYSSES_GROUPS", data.draw(st.sampled_from("321")))
    ring, case = data.draw(cases(each_kernel))
    case.check_as_threads(ring)


@on_each_mesh
@pytest.mark.usefixtures("heads")
def test_text_and_an_image_of_many_tiles(bf16, ring, ulysses):
    shards, (rows, dim) = ring * ulysses, (2500, 128) if bf16.device == "cuda" else (700, 64)
    streams = [bf16.stream(count, heads=5, dim=dim) for count in (77, rows)]
    Case(streams, [None, even(rows, shards)], shards).check_as_threads(ring)


@pytest.mark.parametrize("ring", [1, 2, 8])
def test_more_tiles_than_a_gpu_takes_at_once(gpu, ring):
    q, k, v = gpu.qkv(1, 32_760, 32_760, 12, 128)
    case = Case([braid.Stream(q, k, v)], [even(32_760, 8)], 8)
    results = as_threads(ring, 8 // ring, case.run)
    out = case.joined([outs for outs, _ in results])
    reference.assert_close(out[:, ::111], reference.attention(q[:, ::111], k, v)[0])
    leaves = [x.requires_grad_() for x in (q, k, v)]
    wanted = torch.autograd.grad(braid.attention(*leaves), leaves, case.seeds[0][0])
    for want, *parts in zip(wanted, *(found for _, found in results), strict=True):
        assert reference.error(sum(parts), want) < 2 * reference.BOUND[gpu.dtype]


@pytest.mark.parametrize(("key_heads", "ranks"), [(12, 8), (30, 4), (1, 8), (7, 5), (24, 8)])
def test_long_sequences_divide_evenly_whatever_the_heads(key_heads, ranks):
    shares = _heads.share_heads(key_heads, ranks, 10**7)
    units = [[unit for block in blocks for unit in itertools.product(*block)] for blocks in shares]
    assert [len(own) for own in units] == [key_heads] * ranks
    assert sorted(itertools.chain(*units)) == list(itertools.product(range(key_heads), range(ranks)))


@pytest.mark.parametrize("ranks", [32, 64])
def test_many_ranks_take_one_part_of_a_head_each(ranks):
    shares = _heads.share_heads(12, ranks, 32_760)
    assert max(map(len, shares)) == 1
    units = [unit for blocks in shares for block in blocks for unit in itertools.product(*block)]
    assert units == list(itertools.product(range(12), range(ranks)))
    assert max(len(block.sources) for blocks in shares for block in blocks) <= ranks // 2


def test_short_sequences_keep_their_heads_whole():
    assert all(sources == range(8) for blocks in _heads.share_heads(30, 8, 4608) for _, sources in blocks)


def test_many_ranks_and_streams(bf16):
    streams = [bf16.stream(40 + index, batch=1, heads=16, dim=16) for index in range(3)]
    Case(streams, [even(40 + index, 16) for index in range(3)], 16).check_as_threads(1)


@on_each_mesh
@pytest.mark.parametrize("shape", [(0, 9, 2, 8), (2, 0, 2, 8), (2, 9, 0, 8)])
def test_an_empty_axis(bf16, ring, ulysses, shape):
    stream = braid.Stream(*(bf16.randn(*shape) for _ in range(3)))
    case = Case([stream, stream], [None, even(shape[1], ring * ulysses)], ring * ulysses)
    results = as_threads(ring, ulysses, case.run)
    assert case.joined([outs for outs, _ in results]).shape == (shape[0], 2 * shape[1], *shape[2:])
    assert all(gradient.shape == shape for _, found in results for gradient in found)


@on_each_mesh
def test_views_of_a_fused_or_unaligned_buffer(backend, ring, ulysses):
    fused = backend.randn(2, 50, 3, 4, 64).unbind(2)
    odd = backend.randn(3, 2, 4, 50, 65)[..., 1:].transpose(2, 3).unbind()
    streams = [braid.Stream(*tensors) for tensors in (odd, fused, odd)]
    lengths = even(50, ring * ulysses)
    Case(streams, [None, lengths, lengths], ring * ulysses).check_as_threads(ring)


@on_each_mesh
def test_hidden_rows_are_never_seen(each_kernel, ring, ulysses):
    live = each_kernel.ragged(800)
    streams = [
        dataclasses.replace(
            each_kernel.stream(rows, batch=4), key_mask=live[:, -rows:], query_mask=live[:, -rows:]
        )
        for rows in (9, 800)
    ]
    case = Case(streams, [None, even(800, ring * ulysses)], ring * ulysses)
    clean = as_threads(ring, ulysses, case.run)
    case.check(clean)
    for stream in streams:
        for x in (stream.q, stream.k, stream.v):
            x[~stream.key_mask] = torch.nan
    for (outs, found), (clean_outs, clean_found) in zip(
        as_threads(ring, ulysses, case.run), clean, strict=True
    ):
        assert all(map(torch.equal, outs, clean_outs))
        assert all(
            reference.error(*pair) < reference.BOUND[each_kernel.dtype]
            for pair in zip(found, clean_found, strict=True)
        )


def attend_on_a_ring(q, k, v, ranks):
    case = Case(
        [braid.Stream(q, k, v)],
        [list(zip(even(q.shape[1], ranks), even(k.shape[1], ranks), strict=True))],
        ranks,
    )
    return case.joined(as_threads(ranks, 1, lambda shard, groups: case.attend(case.streams, shard, groups)))


def test_a_long_ring_is_as_exact_as_one_device(backend):
    q, k, v = backend.qkv(1, 64, 2048, 2, 64)
    v = v + 4  # Rounding the output in each round would now show.
    want = reference.attention(q, k, v)[0]
    one_device = reference.error(braid.attention(q, k, v), want)
    assert reference.error(attend_on_a_ring(q, k, v, 32), want) <= max(1.05 * one_device, 1e-6)


@pytest.mark.parametrize("logit_std", [64, 1e4])
def test_logits_that_differ_widely_between_shards(backend, logit_std):
    q, k, v = backend.qkv(1, 30, 900, 2, 64, logit_std=logit_std)
    want = reference.attention(q, k, v)[0]
    bound = max(reference.BOUND[backend.dtype], 2 * reference.error(braid.attention(q, k, v), want))
    reference.assert_close(attend_on_a_ring(q, k, v, 3), want, bound)


@pytest.mark.parametrize("rise", [-40, 3, 12, 40])
def test_logits_that_rise_or_fall_with_each_shard(backend, rise):
    q, k, v = backend.qkv(1, 400, 800, 2, 64)
    q[..., 0] = 8
    k[..., 0] = (torch.arange(800, device=backend.device) // 100 * rise)[:, None]
    v *= 1e30 if backend.dtype == torch.bfloat16 else 1
    want = reference.attention(q, k, v)[0]
    bound = max(reference.BOUND[backend.dtype], 2 * reference.error(braid.attention(q, k, v), want))
    reference.assert_close(attend_on_a_ring(q, k, v, 8), want, bound)


def test_equal_logits_too_large_for_an_lse_to_count_them(bf16):
    q, k, v = bf16.qkv(1, 3, 7, 1, 64)
    out = attend_on_a_ring(q.fill_(2.0**20), k.fill_(2.0**20), v, 3)
    reference.assert_close(out, v.double().mean(1, keepdim=True).expand(q.shape))


def test_the_largest_values_stay_finite(backend):
    q, k, v = backend.qkv(1, 9, 400, 1, 64)
    v.fill_(torch.finfo(v.dtype).max)
    reference.assert_close(attend_on_a_ring(q, k, v, 3).double() / 2, v[:, :9].double() / 2, 4e-3)


def test_the_ring_sends_before_it_computes_and_holds_two_shards(bf16, monkeypatch):
    q, k, v = bf16.qkv(1, 50, 50, 2, 64)
    events, buffers = {}, set()
    attend_round = _ring._native.attend_round

    def work(shard, groups):
        comm, send_recv, own = (
            groups["ring_group"],
            groups["ring_group"].send_recv,
            events.setdefault(shard, []),
        )

        def logged_send_recv(transfers):
            own.append("post")
            buffers.update(
                (shard, x.data_ptr()) for transfer in transfers for x in (transfer.sent, transfer.buffer)
            )
            wait = send_recv(transfers)
            return lambda: own.append("wait") or wait()

        comm.send_recv, local.events = logged_send_recv, own
        braid.distributed.attention(*(x[:, rows_of([10] * 5, shard)] for x in (q, k, v)), **groups)

    def logged_round(problem, outs, lses, placement, round_, first):
        local.events.append("compute beside it" if round_[3] > 0 else "compute")
        attend_round(problem, outs, lses, placement, round_, first)

    local = threading.local()
    monkeypatch.setattr(_ring._native, "attend_round", logged_round)
    as_threads(5, 1, work)
    assert list(events.values()) == [["post", "compute beside it", "wait"] * 4 + ["compute"]] * 5
    assert len(buffers) == 2 * 5


def pairs_in_each_round(case, ring, monkeypatch):
    """The visible pairs of the rows that each rank's kernels were given, as `[rank, round]`."""
    visible = reference.bias_of(case.streams, **case.options)[0, 0].cpu() == 0
    attend_round, local = _ring._native.attend_round, threading.local()

    def counted_round(problem, outs, lses, placement, round_, first):
        queries, keys = (torch.cat([torch.arange(*run) for run in runs]) for runs in placement[2:])
        local.pairs.append(int(visible[queries][:, keys].sum()))
        attend_round(problem, outs, lses, placement, round_, first)

    def work(shard, groups):
        local.pairs = []
        return case.attend(case.streams, shard, groups), local.pairs

    monkeypatch.setattr(_ring._native, "attend_round", counted_round)
    outs, pairs = zip(*as_threads(ring, case.shards // ring, work), strict=True)
    reference.assert_close(
        case.joined(outs), case.exact(gradients.map_inputs(case.streams, torch.Tensor.double))
    )
    assert sum(map(sum, pairs)) == visible.sum() * case.shards // ring
    return torch.tensor(pairs).double()


@pytest.mark.parametrize(
    ("ring", "lengths", "options"),
    [
        (8, even(1000, 8), {"causal": True}),
        (8, [0, 400, *even(600, 6)], {"causal": True}),
        (4, even(1000, 8), {"causal": True}),
        (8, even(1000, 8), {"mask": braid.RangeMask.block_causal([7] + [200] * 5)}),
        (8, even(1000, 8), {"mask": braid.RangeMask.block_causal([7] + [50] * 20)}),
    ],
)
def test_a_ring_is_balanced_in_every_round_under_a_causal_mask(bf16, monkeypatch, ring, lengths, options):
    streams = [braid.Stream(*bf16.qkv(1, rows, rows, 8 // ring, 16)) for rows in (7, 1000)]
    pairs = pairs_in_each_round(Case(streams, [None, lengths], 8, options), ring, monkeypatch)
    assert pairs.amax(0).sum() <= 1.15 * pairs.sum(1).mean()  # A round lasts as long as its busiest rank.


def test_rows_stay_where_they_are_under_a_mask_that_is_balanced(bf16, monkeypatch):
    options = {"mask": braid.RangeMask.sliding_window(400, 9, 9)}
    case = Case([braid.Stream(*bf16.qkv(1, 400, 400, 1, 16))], [even(400, 4)], 4, options)
    assert not pairs_in_each_round(case, 4, monkeypatch)[:, 2].any()


@pytest.mark.usefixtures("heads")
@pytest.mark.parametrize(("ring", "ulysses"), [(1, 3), (2, 2)])
@pytest.mark.parametrize("layout", ["interleaved", "half"])
def test_8_bit_transport(backend, ring, ulysses, layout):
    shards = ring * ulysses
    streams = [
        dataclasses.replace(backend.stream(rows, heads=5, dim=72), rope=backend.rope(rows, 30, layout=layout))
        for rows in (7, 300)
    ]
    streams[1].v[:, :, 0] *= 1000  # Each head has its own scale.
    streams[1].v[:, 5] = 0
    case = Case(streams, [None, even(300, shards)], shards, {"transport": "8bit"})
    out = case.joined(as_threads(ring, ulysses, lambda shard, groups: case.attend(streams, shard, groups)))
    want = case.exact(gradients.map_inputs(streams, torch.Tensor.double))
    assert all(5e-3 < reference.error(out[:, :, head], want[:, :, head]) < 1.5e-2 for head in range(5))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_8_bit_transport_hides_no_overflow(backend, bad):
    stream = braid.Stream(*backend.qkv(1, 20, 20, 2, 64))
    stream.v[0, 3, 1, 7] = bad
    case = Case([stream], [[10, 10]], 2, {"transport": "8bit"})
    out = case.joined(as_threads(1, 2, lambda shard, groups: case.attend([stream], shard, groups)))
    assert out[:, :, 0].isfinite().all()
    assert out[:, :, 1].isnan().all()


@on_each_mesh
def test_both_passes_under_autocast(bf16, ring, ulysses):
    shards = ring * ulysses
    case = Case([bf16.stream(7), bf16.stream(90)], [None, even(90, shards)], shards)

    def work(shard, groups):
        wide = dataclasses.replace(case.streams[1], q=case.streams[1].q.float())
        with torch.autocast(bf16.device, bf16.dtype):
            results = case.run(shard, groups)
            assert all(map(torch.equal, case.attend([case.streams[0], wide], shard, groups), results[0]))
        return results

    case.check(as_threads(ring, ulysses, work))


@on_each_mesh
def test_a_backward_pass_repeats(bf16, ring, ulysses):
    streams = [bf16.stream(rows) for rows in (7, 600)]
    case = Case(streams, [None, even(600, ring * ulysses)], ring * ulysses)

    def work(shard, groups):
        q = streams[1].q.clone().requires_grad_()
        text, image = case.attend([streams[0], dataclasses.replace(streams[1], q=q)], shard, groups)
        loss = image.sum() + (text.sum() if shard == 0 else 0)  # The others need not use their copies.
        first, second = (torch.autograd.grad(loss, q, retain_graph=True)[0] for _ in range(2))
        return torch.equal(first, second) and first.any()

    with gradients.deterministic():
        assert all(as_threads(ring, ulysses, work))
