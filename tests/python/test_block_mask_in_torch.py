"""A BlockMask as an object, and under compile, export and CUDA graphs."""

import io
import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import braid_attn as braid
import reference
from braid_attn._ops.problem import single_problem
from gradients import deterministic, gradients_of
from test_block_mask import random_mask
from test_torch import same


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def test_density_and_dense_form(bf16):
    mask = random_mask(bf16, 640, 640, entries=9)
    keep = reference.visible_in_lists(mask, 640, 640)[..., ::128, ::128]
    assert torch.equal(mask.to_dense(), keep)
    assert mask.density == keep.sum().item() / keep.numel()
    narrow = braid.BlockMask.from_dense(keep[..., :3])
    assert torch.equal(narrow.to_dense(), keep[..., :3])
    assert braid.BlockMask(integers(1, 1, 2, 3), key_blocks=10).density == 0.1
    assert braid.BlockMask(integers(1, 1, 0, 3)).density == 0


def test_pictures():
    keep = torch.ones(8, 8, dtype=torch.bool).tril().expand(2, 3, 8, 8)
    mask = braid.BlockMask.from_dense(keep)
    assert mask.picture() == "\n".join("█" * (row + 1) + "·" * (7 - row) for row in range(8))
    assert mask.picture(4) == "▓▒··\n██▓▒"
    assert mask._repr_png_().startswith(b"\x89PNG")
    assert repr(mask) == "<BlockMask of 128 x 128 blocks, with indices [2, 3, 8, 8]>"


@pytest.mark.parametrize(
    ("make", "kind", "text"),
    [
        (lambda: braid.BlockMask([[0]]), TypeError, "indices: got list"),
        (lambda: braid.BlockMask(torch.zeros(1, 1, 2, 1)), TypeError, "indices: is torch.float32"),
        (lambda: braid.BlockMask(integers(1, 1, 2, 3).bool()), TypeError, "from_dense takes bools"),
        (lambda: braid.BlockMask(integers(2, 1)), ValueError, r"indices: has shape \[2, 1\]"),
        (lambda: braid.BlockMask(integers(1, 1, 2, 1), integers(2)), ValueError, "counts: has shape"),
        (lambda: braid.BlockMask(integers(1, 1, 2, 1), block=32), ValueError, "block: got 32"),
        (lambda: braid.BlockMask(integers(1, 1, 2, 1), block=(64,)), ValueError, "block: got"),
        (lambda: braid.BlockMask(integers(1, 1, 2, 1), block=64.0), TypeError, "block: got float"),
        (lambda: braid.BlockMask.from_dense(torch.zeros(1, 1, 2, 3)), TypeError, "keep: is torch.float32"),
        (lambda: braid.BlockMask(integers(1, 1, 2, 1) - 1).density, ValueError, "indices: expected 0 to 1"),
        (lambda: braid.BlockMask(integers(1, 1, 1, 1), integers(1, 1, 1) + 2).density, ValueError, "counts"),
        (lambda: braid.BlockMask(integers(1, 1, 3, 1)), ValueError, r"expected \[2 or 1, 4 or 1, 2, K\]"),
        (lambda: braid.BlockMask(integers(1, 2, 2, 1)), ValueError, "mask.indices: has shape"),
        (lambda: braid.BlockMask(integers(1, 1, 2, 1), integers(3, 1, 2)), ValueError, "mask.counts: has"),
        (lambda: braid.BlockMask.from_dense(integers(1, 1, 2, 2)), ValueError, "is for 2 blocks.*make 3"),
        (lambda: braid.BlockMask(integers(1).expand(1, 1, 2, 2**40)), ValueError, "at most 1073741824"),
        (lambda: braid.BlockMask(integers(1, 1, 2, 1).to("meta")), ValueError, "meta"),
    ],
)
def test_errors(make, kind, text):
    q, k = torch.zeros(2, 200, 4, 8), torch.zeros(2, 300, 2, 8)
    with pytest.raises(kind, match=text):
        braid.attention(q, k, k, mask=make())


def routed(q, k, v, scores, precision="exact"):
    lists = braid.BlockMask(scores.topk(2).indices)
    dense = braid.BlockMask.from_dense(scores > 0)
    return sum(braid.attention(q, k, v, mask=mask, precision=precision) for mask in (lists, dense))


def routed_inputs(backend, rows):
    blocks = -(-rows // 128)
    return *backend.qkv(2, rows, rows, 3, 64), backend.randn(2, 3, blocks, blocks).float() + backend.rand(
        blocks
    ) / 999


@pytest.mark.slow
def test_one_compiled_graph_makes_the_mask_at_every_length(bf16):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(routed, backend=counter, fullgraph=True, dynamic=True)
    with deterministic():
        for rows in (500, 700, 1100):
            *qkv, scores = routed_inputs(bf16, rows)
            want, seeds = gradients_of(lambda *x, scores=scores: routed(*x, scores), qkv)
            got, _ = gradients_of(lambda *x, scores=scores: compiled(*x, scores), qkv, seeds=seeds)
            assert same(got, want)
    assert counter.frame_count == 1


@pytest.mark.slow
def test_opcheck(bf16):
    mask = random_mask(bf16, 200, 200, (64, 128))
    inputs = (x.requires_grad_() for x in bf16.qkv(2, 200, 200, 3, 64))
    lists = {"block_indices": mask.indices, "block_counts": mask.counts, "block_shape": [64, 128]}
    problem = single_problem(*inputs, None, False, key_blocks=2, deterministic=True, **lists)
    assert set(torch.library.opcheck(torch.ops.braid.attention.default, tuple(problem)).values()) == {
        "SUCCESS"
    }


@pytest.mark.slow
@pytest.mark.parametrize("has_counts", [False, True])
def test_a_mask_is_an_input_of_a_stored_program(bf16, has_counts):
    class Layer(torch.nn.Module):
        def forward(self, x, mask):
            return braid.attention(x, x, x, mask=mask)

    def new_mask():
        scores = bf16.randn(1, 2, 5, 5)
        return (
            braid.BlockMask.from_dense(scores > 0, 64)
            if has_counts
            else braid.BlockMask(scores.topk(2)[1], block=64)
        )

    x, file = bf16.randn(1, 300, 2, 64), io.BytesIO()
    torch.export.save(torch.export.export(Layer(), (x, new_mask())), file)
    file.seek(0)
    mask = pickle.loads(pickle.dumps(new_mask()))
    assert torch.equal(torch.export.load(file).module()(x, mask), Layer()(x, mask))


def test_a_cuda_graph_replays_with_new_lists(gpu):
    *qkv, scores = routed_inputs(gpu, 700)
    seeds = [torch.randn_like(qkv[0])]

    def step():
        with deterministic():
            results = gradients_of(lambda *x: routed(*x, scores), qkv, seeds=seeds)[0]
        return [*results, routed(*qkv, scores, "8bit")]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for _ in range(3):
        scores.normal_()
        graph.replay()
        assert same(results, step())
