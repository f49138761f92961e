"""Masks, caches and modulation under compile, export, CUDA graphs and streams."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import braid_attn as braid
from braid_attn._encoding import encode, encode_shifts, untransformed
from braid_attn._ops.problem import Problem
from braid_attn._range_mask import table_of
from test_torch import RUN_PACKAGE, extra_bytes, same


class Layer(torch.nn.Module):
    """Uses every op that takes a mask, a cache or an index."""

    def forward(self, x, live, ranges, starts, table):
        heads = braid.modulate(x, table, table, live.int(), braid.LayerNorm(None, None, 1e-6)).unflatten(
            2, (3, 64)
        )
        past = [braid.KV(heads[:, :7], heads[:, :7], braid.Rope(table[:1, :32], table[1:, :32]))]
        stream, store = braid.Stream(heads, heads, heads, key_mask=live, query_mask=live), []
        (out,) = braid.joint_attention([stream], mask=ranges, past=past, store=store)
        return (
            braid.gated_residual(x, out.flatten(2), table),
            braid.attention(heads, store[0].k, store[0].v, mask=live[:, None, None], causal=True),
            braid.varlen_attention(heads[0], heads[0], heads[1], starts, starts),
        )


def layer_inputs(backend, rows, chunks=2):
    live = torch.rand(2, rows, device=backend.device) < 0.8
    ranges = braid.RangeMask.block_causal([10] * chunks + [rows - 10 * chunks], past=7)
    starts = torch.randint(rows, (4,)).sort().values.to(backend.device)
    return backend.randn(2, rows, 192), live, ranges, starts, backend.randn(2, 192)


@pytest.mark.parametrize("keep", [1, 2])
def test_arguments_mean_what_they_do_in_exported_programs(bf16, keep):
    q, k, v = bf16.qkv(1, 9, 9, 2, 64)
    live = torch.rand(4, 1, 9, device=bf16.device) < 0.7
    shifts = bf16.rope(1, 32), bf16.rope(1, 16, layout="half")
    past, store = [braid.KV(v, k, shift, mask) for shift, mask in zip(shifts, live[1:3], strict=True)], []
    stream = braid.Stream(q, k, v, query_mask=live[0], key_mask=live[3])
    (out,), (lse,) = braid.joint_attention([stream], past=past, store=store, return_lse=True)

    leading = [q], [v, v, k], [k, k, v], [None] * 16, [0] * 8, [0.0] * 4, None, True
    tables = [shifts[0].cos, shifts[0].sin, shifts[1].cos, shifts[1].sin, None, None]
    got = torch.ops.braid.masked_attention(*leading, list(live), tables, [1, 2, 0], [0, 0, keep], False, None)
    assert same(got, [out, lse, store[0].k, store[0].v])


@pytest.mark.slow
def test_opcheck(bf16):
    x, live, ranges, starts, table = layer_inputs(bf16, 40)
    q = x.unflatten(2, (3, 64))
    leading = [q], [q[:, :7], q], [q[:, :7], q], *encode([(None, None)] * 3), None, True
    shifts, layouts = encode_shifts([bf16.rope(1, 32), None])
    masked = Problem(*leading, [live], [None, live], shifts, layouts, keep=[False, True], causal=True)
    packed = Problem(
        [q[0]], [q[0]], [q[1]], *untransformed(), None, True, cu_seqlens_q=starts, cu_seqlens_k=starts
    )
    ops = torch.ops.braid
    for op, arguments in [
        (ops.attention.default, masked._replace(mask=bf16.randn(1, 3, 40, 47), window_before=9, softcap=2.0)),
        (ops.attention.uncaptured, masked._replace(ranges=[table_of(ranges)])),
        (ops.attention.default, packed),
        (ops.modulate, (x, table, table, live.int(), *encode([(braid.RMSNorm(table[0], 1e-6), None)]))),
        (ops.gated_residual, (x, x, table, None)),
    ]:
        assert set(torch.library.opcheck(op, tuple(arguments)).values()) == {"SUCCESS"}


@pytest.mark.slow
def test_one_compiled_graph_serves_every_length_and_mask(bf16):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(Layer(), backend=counter, fullgraph=True, dynamic=True)
    for rows, chunks in ((96, 2), (131, 0), (200, 9)):
        inputs = layer_inputs(bf16, rows, chunks)
        assert same(compiled(*inputs), Layer()(*inputs))
    assert counter.frame_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("graphs", [False, True])
def test_a_new_range_mask_is_neither_recompiled_nor_missed(bf16, graphs):
    def layer(x, mask):
        return braid.attention(x * 2, x, x, mask=mask) * 2

    x = bf16.randn(1, 60, 2, 64)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead" if graphs else None)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for sizes in ([30, 30], [30, 30], [30, 30], [10, 50], [20, 20, 20], [60]):
            mask = braid.RangeMask.block_causal(sizes)
            assert torch.equal(compiled(x, mask), layer(x, mask))


@pytest.mark.slow
def test_a_compiled_step_reads_writes_and_shifts_a_cache(bf16):
    def step(x, cache, shift):
        (out,) = braid.joint_attention([braid.Stream(x, x, x)], past=cache, store=cache)
        cache.shift(shift)
        return out

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(step, backend=counter, fullgraph=True)
    caches, shift = (braid.KVCache(window=2), braid.KVCache(window=2)), bf16.rope(1, 32)
    for x in bf16.randn(6, 1, 20, 2, 64):
        assert torch.equal(compiled(x, caches[0], shift), step(x, caches[1], shift))
    assert counter.frame_count == 3  # One for each number of pieces.


def export(backend):
    rows, free = torch.export.Dim("rows", min=8, max=100_000), torch.export.Dim("table", min=5)
    shapes = ({1: rows}, {1: rows}, [{0: free}], None, None)
    return torch.export.export(Layer(), layer_inputs(backend, 96), dynamic_shapes=shapes)


@pytest.mark.slow
def test_an_exported_program_takes_a_new_mask(bf16, tmp_path):
    inputs = layer_inputs(bf16, 131, chunks=5)
    torch.export.save(export(bf16), tmp_path / "layer.pt2")
    assert same(torch.export.load(tmp_path / "layer.pt2").module()(*inputs), Layer()(*inputs))


@pytest.mark.exhaustive
@pytest.mark.slow
def test_an_aot_package_takes_a_new_mask(bf16, tmp_path):
    inputs = layer_inputs(bf16, 131, chunks=5)
    package, data = str(tmp_path / "layer.pt2"), str(tmp_path / "data.pt")
    torch._inductor.aoti_compile_and_package(export(bf16), package_path=package)
    torch.save((inputs, Layer()(*inputs)), data)
    result = subprocess.run(
        [sys.executable, "-c", RUN_PACKAGE, package, data], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_autocast_casts_the_past_and_packed_rows(bf16):
    q, k, v = bf16.qkv(1, 20, 20, 2, 64)
    starts = torch.tensor([0, 20], device=bf16.device)

    def run(cast):
        (out,) = braid.joint_attention([braid.Stream(q, k, v)], past=[braid.KV(cast(k), v)])
        return out, braid.varlen_attention(cast(q[0]), cast(k[0]), v[0], starts, starts)

    with torch.autocast(bf16.device, torch.bfloat16):
        got = run(torch.Tensor.float)
    assert same(got, run(torch.Tensor.clone))


def test_a_cuda_graph_replays_on_new_inputs_and_masks(gpu):
    """Capture also fails if a call waits for the host."""
    inputs, others = (layer_inputs(gpu, 400, chunks=30) for _ in range(2))
    Layer()(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = Layer()(*inputs)
    for old, new in zip(inputs, others, strict=True):
        if isinstance(old, torch.Tensor):
            old.copy_(new)
    for _ in range(2):
        graph.replay()
        assert same(outs, Layer()(*others))


def test_masks_are_read_on_the_current_stream(gpu):
    x, live, *rest = layer_inputs(gpu, 400, chunks=30)
    want, late = Layer()(x, live, *rest), torch.zeros_like(live)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        got = Layer()(x, late.copy_(live), *rest)
    torch.cuda.synchronize()
    assert same(got, want)


def test_nothing_of_the_size_of_the_cache_is_allocated(gpu):
    past = [braid.KV(*gpu.randn(2, 1, 8, 2000, 128).transpose(2, 3), gpu.rope(1, 64)) for _ in range(14)]
    stream = braid.Stream(*gpu.qkv(1, 500, 500, 8, 128))
    assert 0 < extra_bytes(lambda: braid.joint_attention([stream], past=past)) < 16_384


def test_a_masked_call_takes_memory_in_step_with_its_rows(gpu):
    def cost(rows):
        x, live = gpu.randn(1, rows, 1, 64), torch.ones(1, rows, dtype=torch.bool, device="cuda")
        mask = braid.RangeMask.block_causal([rows // 20] * 20)
        return extra_bytes(lambda: braid.attention(x, x, x, mask=mask, key_mask=live, query_mask=live))

    def cost_by_query(rows):
        x, bias = gpu.randn(1, rows, 1, 64), gpu.randn(1, 1, rows, 1)
        return extra_bytes(lambda: braid.attention(x, x, x, mask=bias))

    assert cost_by_query(35_000) <= 10 * cost_by_query(3500)
    assert cost(130_000) <= 10 * cost(13_000) < 100_000
    # A longer row is summed in chunks, which takes a tile of fp32 sums for each resident thread block.
    assert cost(700_000) - cost(350_000) < 100_000
    assert cost(350_000) < 2 * torch.cuda.get_device_properties(0).multi_processor_count * 40_000
