"""The backend for vllm-omni, against a stand-in for the few names that it uses."""

import dataclasses
import importlib
import sys
from types import SimpleNamespace

import pytest
import torch

import reference
from braid_attn.compat._vllm_omni_plugin import register
from reference import assert_close
from sharding import as_threads


@dataclasses.dataclass
class Metadata:
    attn_mask: object = None
    joint_attn_mask: object = None
    joint_query: object = None
    joint_key: object = None
    joint_value: object = None
    joint_strategy: str = "front"
    extra: dict = dataclasses.field(default_factory=dict)
    full_attn_spans: object = None


@pytest.fixture
def omni(monkeypatch):
    state = SimpleNamespace(sp_active=False, registered={})
    context = SimpleNamespace(is_forward_context_available=lambda: True, get_forward_context=lambda: state)
    backends = SimpleNamespace(
        abstract=SimpleNamespace(AttentionImpl=object, AttentionBackend=object, AttentionMetadata=Metadata),
        registry=SimpleNamespace(
            DiffusionAttentionBackendEnum={"TORCH_SDPA": "its slot"},
            register_diffusion_backend=state.registered.__setitem__,
        ),
    )
    monkeypatch.setitem(sys.modules, "vllm_omni.diffusion", SimpleNamespace(forward_context=context))
    monkeypatch.setitem(sys.modules, "vllm_omni.diffusion.attention.backends", backends)

    class Ring(SimpleNamespace):
        def run_attention(self, *_):
            return "its own ring"

    state.ring = Ring
    parallel = SimpleNamespace(RingParallelAttention=Ring)
    monkeypatch.setitem(sys.modules, "vllm_omni.diffusion.attention.parallel.ring", parallel)
    backend = importlib.import_module("braid_attn.compat.vllm_omni").BraidBackend
    state.attend, state.attend_causally = (
        backend.get_impl_cls()(
            num_heads=2, head_size=64, softmax_scale=0.2, causal=causal, role="self"
        ).forward
        for causal in (False, True)
    )
    yield state
    del sys.modules["braid_attn.compat.vllm_omni"]


def exact(q, k, v, visible=None):
    bias = None if visible is None else torch.where(visible.to(q.device), 0, -torch.inf)
    return reference.attention(q, k, v, scale=0.2, bias=bias)[0]


def joint(tensors, **more):
    return Metadata(**dict(zip(("joint_query", "joint_key", "joint_value"), tensors, strict=True)), **more)


def test_masks(omni, bf16):
    tensors, live = bf16.qkv(2, 24, 24, 2, 64), bf16.holes()
    assert_close(omni.attend(*tensors), exact(*tensors))
    for mask in (live, live.float(), live[:, None, None]):
        assert_close(omni.attend(*tensors, Metadata(mask)), exact(*tensors, live[:, None, None]))


def as_its_sdpa_backend(q, k, v, mask, causal):
    """A mask of exactly [B, Sk] is bool to it, whatever its dtype. It leaves the others to torch."""
    bias = torch.zeros(q.shape[1], k.shape[1], device=q.device)
    if causal:
        bias = torch.full_like(bias, -torch.inf).triu(1)
    if mask is not None:
        mask = mask.bool()[:, None, None] if mask.shape == k.shape[:2] else mask
        bias = bias + (mask if mask.is_floating_point() else torch.where(mask.bool(), 0, -torch.inf))
    return reference.attention(q, k, v, scale=0.2, bias=bias[(None,) * (4 - bias.dim())])[0]


@pytest.mark.parametrize(("queries", "keys"), [(24, 24), (9, 24), (24, 9), (2, 24)])
def test_every_mask_and_causal_mean_what_they_do_to_its_sdpa_backend(omni, bf16, queries, keys):
    tensors = bf16.qkv(2, queries, keys, 4, 64, key_heads=2)
    masks = [None]
    for leading in [(), (1,), (2,), (queries,), (1, queries), (4, queries), (2, 1, 1), (2, 4, queries)]:
        live = bf16.rand(*leading, keys) < 0.7
        masks += [live, live.long(), torch.where(live, bf16.randn(*leading, keys), -torch.inf)]
    for mask in masks:
        for causal, attend in ((False, omni.attend), (True, omni.attend_causally)):
            assert_close(attend(*tensors, Metadata(mask)), as_its_sdpa_backend(*tensors, mask, causal))


def test_causal_starts_at_the_top_left_of_the_joined_rows(omni, bf16):
    text, image, live = bf16.qkv(2, 24, 24, 2, 64), bf16.qkv(2, 10, 30, 2, 64), bf16.holes()
    joined = [torch.cat(pair, 1) for pair in zip(text, image, strict=True)]
    want = as_its_sdpa_backend(*joined, torch.cat([live, live.new_ones(2, 30)], 1), causal=True)
    assert_close(omni.attend_causally(*image, joint(text, joint_attn_mask=live)), want)


@pytest.mark.parametrize("side", ["front", "rear"])
def test_joint_rows_count_once(omni, bf16, side):
    text, image, live = bf16.qkv(2, 24, 24, 2, 64), bf16.qkv(2, 50, 50, 2, 64), bf16.holes()
    order = slice(None, None, 1 if side == "front" else -1)
    joined = [torch.cat(pair[order], 1) for pair in zip(text, image, strict=True)]
    mask = torch.cat((live, live.new_ones(2, 50))[order], 1)
    want = exact(*joined, mask[:, None, None])
    assert_close(omni.attend(*image, joint(text, joint_attn_mask=live, joint_strategy=side)), want)

    # Sequence parallelism has joined them already. After a Ulysses exchange, a rank has some of the heads.
    metadata = joint(text, attn_mask=mask, joint_attn_mask=live, joint_strategy=side)
    assert_close(omni.attend(*(x[:, :, :1] for x in joined), metadata), want[:, :, :1])
    omni.sp_active = True
    assert_close(omni.attend(*joined, metadata), want)
    metadata.joint_query = None  # Its all-gather takes joint keys and values alone.
    assert_close(omni.attend(*joined, metadata), want)


def test_packed_documents_stay_apart(omni, bf16):
    tensors, edges = bf16.qkv(1, 30, 30, 2, 64), torch.tensor([0, 11, 30], device=bf16.device)
    metadata = Metadata(extra={"cu_seqlens_q": edges, "cu_seqlens_k": edges, "unknown": 1})
    blocks = reference.visible_in([(0, 11, 0, 11), (11, 30, 11, 30)], 30, 30)
    assert_close(omni.attend(*tensors, metadata), exact(*tensors, blocks))

    for shape in [(1, 30), (30, 30)]:
        metadata.attn_mask = bf16.rand(*shape) < 0.7
        visible = blocks.to(bf16.device) & metadata.attn_mask
        assert_close(omni.attend(*tensors, metadata), exact(*tensors, visible))
        assert_close(omni.attend_causally(*tensors, metadata), exact(*tensors, visible.tril()))


def test_refusals(omni):
    tensors = torch.randn(3, 1, 4, 2, 64)
    with pytest.raises(NotImplementedError, match="full_attn_spans: "):
        omni.attend(*tensors, Metadata(full_attn_spans=[[(0, 2)]]))
    with pytest.raises(ValueError, match="joint_strategy: "):
        omni.attend(*tensors, joint(tensors, joint_strategy="middle"))
    with pytest.raises(ValueError, match="some are None"):
        omni.attend(*tensors, Metadata(joint_key=tensors[0]))


def test_the_plugin_does_nothing_unless_asked(omni, monkeypatch):
    monkeypatch.delenv("BRAID_VLLM_OMNI_BACKEND", raising=False)
    register()
    assert not omni.registered
    monkeypatch.setenv("BRAID_VLLM_OMNI_BACKEND", "torch_sdpa")
    register()
    assert omni.registered == {"its slot": "braid_attn.compat.vllm_omni.BraidBackend"}


@pytest.fixture
def ring_of(omni, monkeypatch):
    monkeypatch.setenv("BRAID_VLLM_OMNI_BACKEND", "torch_sdpa")
    for _ in range(2):
        register()
    return lambda group, name="BRAID": omni.ring(
        _sp_group=SimpleNamespace(ring_group=group), attn_backend_pref=name
    )


@pytest.mark.parametrize("side", [None, "front", "rear"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("valid", [None, 14])
def test_its_ring_equals_one_device(ring_of, bf16, side, causal, valid):
    image, text = bf16.qkv(2, 30, 30, 2, 64), bf16.qkv(2, *[5 * bool(side)] * 2, 2, 64)
    live = [torch.arange(30) < (valid or 30), torch.arange(text[0].shape[1]) != 2]

    def joined(of_image, of_text, dim=1):
        return torch.cat([of_image, of_text] if side == "rear" else [of_text, of_image], dim)

    def work(shard, groups):
        q, k, v = (x[:, 10 * shard : 10 * shard + 10] for x in image)
        metadata = Metadata()
        if side:
            metadata = joint(text, joint_strategy=side, joint_attn_mask=live[1].to(bf16.device).expand(2, -1))
        metadata.extra["valid_kv_length"] = valid
        return ring_of(groups["ring_group"]).run_attention(joined(q, text[0]), k, v, metadata, 0.2, causal)

    visible = joined(*live, 0).expand(30 + len(live[1]), -1)
    want = exact(*map(joined, image, text), visible.tril() if causal else visible)
    of_image, of_text = (want[:, :30], want[:, 30:]) if side == "rear" else (want[:, -30:], want[:, :-30])
    for out, own in zip(as_threads(3, 1, work), of_image.split(10, 1), strict=True):
        assert_close(out, joined(own, of_text))


def test_a_layer_with_another_backend_keeps_its_ring(ring_of, bf16):
    tensors = bf16.qkv(1, 4, 4, 2, 64)
    assert ring_of(None, "FLASH_ATTN").run_attention(*tensors, None) == "its own ring"
    for name in (None, "TORCH_SDPA"):
        assert_close(ring_of(None, name).run_attention(*tensors, None, softmax_scale=0.2), exact(*tensors))
    with pytest.raises(ValueError, match="valid_kv_length: got 5"):
        ring_of(None).run_attention(*tensors, Metadata(extra={"valid_kv_length": 5}))
    with pytest.raises(NotImplementedError, match="attn_mask: came with"):
        ring_of(None).run_attention(*tensors, Metadata(torch.ones(1, 4)))
    packed = {"cu_seqlens_k": torch.tensor([0, 3, 4])}
    with pytest.raises(NotImplementedError, match="cu_seqlens_k: has several documents"):
        ring_of(None).run_attention(*tensors, Metadata(extra=packed))
    assert (
        ring_of(None)
        .run_attention(*tensors, Metadata(extra=packed | {"valid_kv_length": 3}))
        .isfinite()
        .all()
    )
