"""The stand-ins leave to torch the calls in which it is faster."""

import pytest
import torch
from diffusers.models.attention_processor import Attention
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import braid_attn as braid
import other_models
import tiny_models
from block_tools import enabled
from braid_attn.compat import _sdpa, _slow_cases, record_sdpa
from braid_attn.compat._sdpa_support import Arguments
from braid_attn.compat._slow_cases import ADDITIVE_MASK, SHORT_CALL, SLOW_CASES, SlowCase
from reference import error
from test_diffusers_working_programs import enabled_copy, flux_layer, with_fallbacks
from test_sdpa_fallback import each_stand_in

WIDE = SlowCase("CPU", (torch.float32,), 9)
TRAINED = SlowCase("CPU", (torch.float32,), only_with_gradients=True)
WITH_AMX = SlowCase("CPU with AMX", (torch.bfloat16,))


@pytest.fixture(autouse=True)
def _cases_on_the_cpu(monkeypatch):
    monkeypatch.delenv("BRAID_STAND_INS")
    monkeypatch.setattr(_slow_cases, "SLOW_CASES", (WIDE, TRAINED, WITH_AMX))


def reason_for(stand_in, x):
    with record_sdpa() as calls:
        stand_in(x, x, x)
    return calls[0].reason


@each_stand_in
def test_a_call_goes_to_torch_only_in_a_slow_case(stand_in, monkeypatch):
    narrow, wide = torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 16)
    assert reason_for(stand_in, narrow) is None
    assert reason_for(stand_in, wide) == "torch is faster on a CPU in float32 above 8 channels"
    assert reason_for(stand_in, wide.half()) is None
    assert reason_for(stand_in, narrow.requires_grad_()) == TRAINED.reason
    for has_amx in (False, True):
        monkeypatch.setattr(_slow_cases, "has_amx", lambda has_amx=has_amx: has_amx)
        with torch.autocast("cpu", torch.bfloat16):
            assert reason_for(stand_in, wide) == (WITH_AMX.reason if has_amx else None)
    with forward_ad.dual_level():
        assert reason_for(stand_in, forward_ad.make_dual(wide, wide.cos())) is None


def test_the_setting(monkeypatch):
    x = torch.randn(1, 2, 5, 16)
    monkeypatch.setenv("BRAID_STAND_INS", "always")
    assert reason_for(braid.compat.scaled_dot_product_attention, x) is None
    monkeypatch.setenv("BRAID_STAND_INS", "1")
    with pytest.raises(ValueError, match="BRAID_STAND_INS: is '1'"):
        braid.compat.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("dim", "grad", "case"), [(8, False, None), (8, True, TRAINED), (16, False, WIDE)])
def test_a_fused_layer(dim, grad, case, compiled, monkeypatch):
    monkeypatch.setattr(_slow_cases, "_MIN_CPU_QUERIES", 0)
    monkeypatch.setattr(_slow_cases, "_MIN_CPU_KEYS", 0)
    stock, x = flux_layer(dim), torch.randn(2, 5, 16)
    layer = torch.compile(enabled_copy(stock), backend="eager", fullgraph=True, disable=not compiled)
    with torch.set_grad_enabled(grad):
        got, counts = with_fallbacks(lambda: layer(x))
        torch.testing.assert_close(got, stock(x))
    assert set(counts) == ({case.reason} if case else set())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ["fused", "plain"])
@pytest.mark.parametrize(("rows", "reasons"), [(1023, {SHORT_CALL}), (1024, set())])
@torch.no_grad()
def test_a_layer_passes_on_short_calls_on_the_cpu(kind, rows, reasons, compiled):
    torch.compiler.reset()
    stock = flux_layer(8) if kind == "fused" else Attention(16, heads=2, dim_head=8)
    layer = torch.compile(enabled_copy(stock), backend="eager", fullgraph=True, disable=not compiled)
    x = torch.randn(1, rows, 16)
    got, counts = with_fallbacks(lambda: layer(x))
    torch.testing.assert_close(got, stock(x))
    assert set(counts) == reasons


@pytest.mark.parametrize(("queries", "reasons"), [(63, {SHORT_CALL}), (64, set())])
@torch.no_grad()
def test_so_does_multihead_attention_with_few_queries(queries, reasons):
    stock = torch.nn.MultiheadAttention(16, 2, batch_first=True)
    layer, x, context = enabled_copy(stock), torch.randn(1, queries, 16), torch.randn(1, 1024, 16)
    (got, _), counts = with_fallbacks(lambda: layer(x, context, context, need_weights=False))
    torch.testing.assert_close(got, stock(x, context, context)[0])
    assert set(counts) == reasons


class CheckpointedAttention(torch.nn.Module):
    def forward(self, x):
        def attend(x):
            long = torch.nn.functional.scaled_dot_product_attention(x, x, x)
            short = torch.nn.functional.scaled_dot_product_attention(long, x[:, :, :77], x[:, :, :77])
            return short.sin()  # Or the recomputation would stop within that call.

        return checkpoint(attend, x, use_reentrant=False)


def test_a_checkpoint_in_a_layer_passes_on_the_same_calls_again(monkeypatch):
    monkeypatch.setattr(_slow_cases, "SLOW_CASES", ())
    stock, x = CheckpointedAttention(), torch.randn(1, 2, 1024, 8, requires_grad=True)
    layer = enabled_copy(stock)
    with record_sdpa() as calls:
        got = torch.autograd.grad(layer(x).square().sum(), x)
    assert [call.reason for call in calls] == [None, SHORT_CALL] * 2
    torch.testing.assert_close(got, torch.autograd.grad(stock(x).square().sum(), x))


def test_the_report_says_which_layers_are_left_to_torch():
    layers = torch.nn.ModuleList([flux_layer(8), flux_layer(16), flux_layer(16).half()])
    assert list(braid.diffusers.enable(layers).fused.values()) == [
        f"in place of FluxAttnProcessor; training is left to torch, since {TRAINED.reason}",
        f"in place of FluxAttnProcessor; exact calls are left to torch, since {WIDE.reason}",
        "in place of FluxAttnProcessor",
    ]


@pytest.mark.parametrize("case", SLOW_CASES, ids=lambda case: case.reason)
def test_each_listed_case(bf16, case, monkeypatch):
    monkeypatch.setattr(_slow_cases, "SLOW_CASES", SLOW_CASES)
    monkeypatch.setattr(_slow_cases, "has_amx", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))
    x = bf16.randn(1, 2, 5, max(8, -(-case.min_head_dim // 8) * 8)).to(case.dtypes[0])
    reason = reason_for(braid.compat.scaled_dot_product_attention, x.requires_grad_(case.only_with_gradients))
    assert (reason == case.reason) == ((bf16.device == "cuda") == case.hardware.startswith("GPU"))


@pytest.fixture
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(_slow_cases, "SLOW_CASES", ())
    monkeypatch.setattr(_slow_cases, "_is_a", lambda *_: True)


def meta(*shape, dtype=torch.bfloat16, **options):
    return torch.empty(shape, device="meta", dtype=dtype, **options)


@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize(
    ("samples", "queries", "keys", "dim", "options", "reason"),
    [
        (1, 4096, 4096, 128, {}, None),
        (1, 32760, 512, 128, {}, None),
        (1, 1024, 1024, 128, {}, SHORT_CALL),
        (64, 4096, 77, 128, {}, SHORT_CALL),
        (64, 128, 4096, 128, {}, SHORT_CALL),
        (64, 1024, 1024, 128, {}, None),
        (64, 1024, 1024, 64, {}, SHORT_CALL),
        (64, 1024, 1024, 128, {"is_causal": True}, SHORT_CALL),
        (1, 4096, 4096, 64, {"attn_mask": meta(4096, 4096, dtype=torch.bool)}, None),
        (1, 4096, 4096, 64, {"attn_mask": meta(1, 4096)}, None),
        (1, 4096, 4096, 64, {"attn_mask": meta(4096, 4096)}, ADDITIVE_MASK),
        (1, 4096, 4096, 128, {"attn_mask": meta(4096, 4096)}, None),
        (1, 32760, 512, 128, {"attn_mask": meta(32760, 512)}, ADDITIVE_MASK),
        (1, 4096, 4096, 256, {"attn_mask": meta(1, 4096)}, ADDITIVE_MASK),
        (1, 4096, 4096, 128, {"attn_mask": meta(1, 4096, requires_grad=True)}, ADDITIVE_MASK),
    ],
)
def test_sizes_and_masks(samples, queries, keys, dim, options, reason):
    q, k = meta(samples, 16, queries, dim), meta(samples, 16, keys, dim)
    assert _slow_cases.slow_call(Arguments(q, k, k, **options)) == reason


@pytest.mark.usefixtures("_as_on_a_gpu")
def test_a_call_that_torch_would_not_fuse_stays_on_braid():
    q, grouped, mask = meta(2, 4, 16, 64), meta(2, 2, 16, 64), meta(16, 16)
    assert _slow_cases.slow_call(Arguments(q, grouped, grouped, enable_gqa=True)) == SHORT_CALL
    assert _slow_cases.slow_call(Arguments(q, grouped, grouped, mask, enable_gqa=True)) is None
    for x in q[0], q[..., :20], q[..., ::2]:
        assert _slow_cases.slow_call(Arguments(x, x, x)) is None


@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize(("dynamic", "reason"), [(False, SHORT_CALL), (True, None)])
def test_a_graph_for_many_sizes_stays_on_braid(dynamic, reason):
    torch.compiler.reset()
    sdpa = braid.compat.scaled_dot_product_attention
    compiled = torch.compile(sdpa, backend="eager", fullgraph=True, dynamic=dynamic)
    assert reason_for(compiled, torch.randn(1, 2, 5, 128)) == reason


def test_keys_are_not_copied_for_a_single_query(monkeypatch):
    """Its strides then count as contiguous in either layout."""
    seen = []
    monkeypatch.setattr(_sdpa, "attention", lambda q, k, v, **_: seen.append(k.data_ptr()) or q)
    q, k = (torch.randn(2, rows, 3, 8).transpose(1, 2) for rows in (1, 5))
    _sdpa.attend_as_torch(q, k, k)
    assert seen == [k.data_ptr()]


@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_a_fused_layers_short_cross_attention_runs_on_torch(fp32, compiled, native_calls, monkeypatch):
    stock, subject, _ = enabled(lambda: tiny_models.wan().to(fp32.device, fp32.dtype))
    if compiled:
        subject.model.compile_repeated_blocks(backend="eager", fullgraph=True)
    for call in range(2):  # The second is a replay. Compiled code counts once, as it is traced.
        native_calls.clear()
        got, counts = with_fallbacks(subject)
        assert error(got, stock()) < 1e-4
        assert (len(native_calls), counts.get(SHORT_CALL, 0)) == (2, 1 - call if compiled else 2)
    if not compiled:
        monkeypatch.setenv("BRAID_STAND_INS", "always")
        assert with_fallbacks(subject)[1] == {}


@pytest.mark.usefixtures("_as_on_a_gpu")
def test_such_a_layer_keeps_its_mask_and_its_gradients(native_calls):
    def results(subject):
        out = subject()
        return out, *torch.autograd.grad(out.square().sum(), subject.parameters(), materialize_grads=True)

    stock, subject, _ = enabled(other_models.ltx_video)
    got, counts = with_fallbacks(lambda: results(subject))
    assert set(counts) == {SHORT_CALL}
    assert len(native_calls) == 2 * counts[SHORT_CALL]
    torch.testing.assert_close(got, results(stock), rtol=1e-3, atol=1e-3)
