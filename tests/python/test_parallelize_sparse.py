"""`enable(sparse=)` together with `parallelize`."""

import pytest
import torch
import torch.distributed as dist

import braid_attn as braid
import ranks
import tiny_models
from braid_attn.diffusers import _sharding, enable, parallelize
from reference import error
from test_diffusers_sparse import dense_queries, problems_in
from test_parallelize import seeded

SETTINGS = {"sparse": 0.15, "dense_steps": 0}


def sparse_calls_of(subject):
    """For each sparse call, its share and its dense rows as one device numbers them; and the output."""
    attend, calls = _sharding.attend, []

    def spy(mesh, make_request, shard_lengths):
        request = make_request()
        if request.sparse is not None:
            rows = mesh.all_gather_object([stream.q.shape[1] for stream in request.streams])
            totals = [
                each[0] if flag else sum(each) for *each, flag in zip(*rows, request.replicated, strict=True)
            ]
            dense = [
                stream.dense
                for stream, total in zip(request.streams, totals, strict=True)
                for _ in range(total)
            ]
            calls.append((request.sparse, [row for row, flag in enumerate(dense) if flag]))
        return attend(mesh, make_request, shard_lengths)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_sharding, "attend", spy)
        return calls, subject()


@torch.no_grad()
def check_dense_rows():
    """With so few keys the calls run exactly, so this looks at what they ask for."""
    subjects = [
        (tiny_models.flux, {}),
        (tiny_models.flux_with_a_mask_and_hints, {"text": 2}),
        (tiny_models.qwen_image, {}),
        (tiny_models.z_image, {}),
        (tiny_models.wan, {}),
        (tiny_models.hunyuan_video, {}),
        (tiny_models.minimax_h3, {"text": 17}),
    ]
    for number, (make, sizes) in enumerate(subjects):
        alone, parallel = seeded(make, **sizes), seeded(make, **sizes)
        enable(alone.model, **SETTINGS)
        want = [(each.sparse, dense_queries(each)) for each in problems_in(alone) if each.sparse]
        if number % 2:
            parallelize(parallel, ulysses=3)
        report = enable(parallel.model, **SETTINGS)
        parallelize(parallel, ulysses=3)
        calls, out = sparse_calls_of(parallel)
        assert calls == want != [], make.__name__
        assert sum("sparse at 0.15" in note for note in report.fused.values()) == len(calls)
        assert error(out, alone()) < 1e-5
        with braid.diffusers.exact(parallel):
            assert sparse_calls_of(parallel)[0] == []
    return True


def test_the_same_layers_are_sparse_and_the_same_rows_dense_as_on_one_device():
    assert ranks.run(3, check_dense_rows) == [True] * 3


def check_ring():
    first, second = seeded(tiny_models.wan), seeded(tiny_models.wan)
    want = first()
    enable(first.model, **SETTINGS)
    with pytest.raises(NotImplementedError, match=r"^sparse: came with a ring of 2"):
        parallelize(first, ring=2)
    parallelize(second, ring=2)
    with pytest.raises(NotImplementedError, match=r"^sparse: came with a ring of 2"):
        enable(second.model, **SETTINGS)
    with torch.no_grad():
        return max(error(subject(), want) for subject in (first, second))


@pytest.mark.exhaustive
def test_a_ring_refuses_it_in_either_order_and_changes_nothing():
    assert max(ranks.run(2, check_ring)) < 1e-5


@torch.no_grad()
def errors_of_a_long_video(backend):
    """Against the exact output: on one device, and on all ranks."""
    subject = seeded(tiny_models.wan, image=(32, 32))
    frames = torch.nn.functional.interpolate(torch.randn(1, 2, 3, 4, 4), (9, 60, 62), mode="trilinear")
    subject.inputs = {name: x[:1] for name, x in subject.inputs.items()} | {"hidden_states": frames}
    subject = subject.to(backend.device, torch.float32)
    enable(subject.model)
    exact = subject()
    enable(subject.model, sparse=0.02, dense_steps=0)
    alone = subject()
    parallelize(subject, ulysses=dist.get_world_size())
    return error(alone, exact), error(subject(), exact)


@pytest.mark.exhaustive
def test_a_sparse_model_errs_about_as_much_as_on_one_device(wired):
    for alone, parallel in ranks.run(3, errors_of_a_long_video, wired, device=wired.device):
        assert 1e-6 < alone / 2 < parallel < 2 * alone
