"""sparse= under compile, export and CUDA graphs, and its memory."""

import dataclasses
import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import braid_attn as braid
from braid_attn._ops.problem import single_problem
from reference import error


class Layer(torch.nn.Module):
    def forward(self, text, video, precision="exact"):
        streams = [braid.Stream(text, text, text, dense=True), braid.Stream(video, video, video)]
        joined = torch.cat(braid.joint_attention(streams, sparse=0.02, precision=precision), 1)
        return braid.attention(joined, joined, joined, sparse=0.02, dense_rows=slice(text.shape[1]))


@pytest.mark.slow
def test_one_compiled_graph_serves_every_length(bf16):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(Layer(), backend=counter, fullgraph=True, dynamic=True)
    for text, video in ((20, 300), (33, 8200)):
        inputs = bf16.randn(1, text, 1, 8), bf16.randn(1, video, 1, 8)
        assert torch.equal(compiled(*inputs), Layer()(*inputs))
    assert counter.frame_count == 1


@pytest.mark.slow
def test_a_stored_program_and_opcheck(bf16):
    text, video, file = bf16.randn(1, 20, 1, 8), bf16.randn(1, 8200, 1, 8), io.BytesIO()
    torch.export.save(torch.export.export(Layer(), (text, video)), file)
    file.seek(0)
    assert torch.equal(torch.export.load(file).module()(text, video), Layer()(text, video))
    problem = single_problem(text, video, video, None, True, sparse=0.1, dense_rows=[0, 4, 0, 4])
    assert set(torch.library.opcheck(torch.ops.braid.attention.default, tuple(problem)).values()) == {
        "SUCCESS"
    }


def test_a_cuda_graph_replays_with_new_rows(gpu):
    inputs = gpu.randn(2, 77, 2, 64), gpu.randn(2, 9000, 2, 64), "8bit"
    Layer()(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = Layer()(*inputs)
    for _ in range(3):
        inputs[1].normal_()
        graph.replay()
        assert torch.equal(out, Layer()(*inputs))


@pytest.mark.parametrize(
    ("rows", "heads", "dim", "precision"),
    [
        (32_760, 40, 128, "8bit"),
        (75_600, 10, 128, "8bit"),
        (750_000, 2, 128, "8bit"),
        (750_000, 1, 128, "8bit"),
        (75_600, 20, 100, "8bit"),
        (750_000, 1, 72, "exact"),
    ],
)
def test_extra_memory_is_at_most_the_inputs_and_256_mb(gpu, rows, heads, dim, precision):
    """Summaries are exact for equal queries, so this also checks calls that run in slices."""
    stream = gpu.stream(rows, batch=1, heads=heads, dim=dim)
    stream = dataclasses.replace(stream, q=stream.q[:, :1], rope=None)
    (want,) = braid.joint_attention([stream])
    stream = dataclasses.replace(stream, q=stream.q.repeat(1, rows, 1, 1))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    (out,) = braid.joint_attention([stream], sparse=0.1, precision=precision)
    assert torch.cuda.max_memory_allocated() - before - out.nbytes <= 3 * stream.q.nbytes + (256 << 20)
    assert error(out, want.expand_as(out)) < 0.1
