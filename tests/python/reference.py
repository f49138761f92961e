"""The plain definition of everything Braid computes, and the accuracy that it promises."""

import torch

import braid_attn as braid

BOUND = {torch.bfloat16: 4e-3, torch.float16: 6e-4, torch.float32: 1e-5}


def norm_rope(x, norm=None, rope=None, dtype=torch.float64):
    """Each step is rounded to `dtype`, so a narrow one gives the unfused steps of a model."""
    wide = torch.promote_types(dtype, torch.float32)
    x = x.to(dtype)
    if norm is not None:
        x = _normalize(x.to(wide), norm).to(dtype)
    if rope is not None:
        x = _rotate(x.to(wide), rope).to(dtype)
    return x


def _normalize(x, norm):
    bias = getattr(norm, "bias", None)
    width = next((len(t) for t in (norm.weight, bias) if t is not None), x.shape[-1])
    rows = x.reshape(-1, width)
    if isinstance(norm, braid.LayerNorm):
        rows = rows - rows.mean(-1, keepdim=True)
    rows = rows * (rows.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    if norm.weight is not None:
        rows = rows * norm.weight.to(x.dtype)
    if bias is not None:
        rows = rows + bias.to(x.dtype)
    return rows.reshape(x.shape)


def _rotate(x, rope):
    cos, sin = (t.to(x.dtype) if t.dim() == 4 else t.to(x.dtype).unsqueeze(-2) for t in (rope.cos, rope.sin))
    pairs = cos.shape[-1]
    if rope.layout == "half":
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    else:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    turned = x.clone()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., first] * sin + x[..., second] * cos
    return turned


def attention(q, k, v, *, scale=None):
    """The float64 output and LSE."""
    group = q.shape[2] // k.shape[2]
    k, v = (t.double().repeat_interleave(group, 2) for t in (k, v))
    logits = torch.einsum("bqhd,bkhd->bhqk", q.double(), k) * (
        q.shape[-1] ** -0.5 if scale is None else scale
    )
    return torch.einsum("bhqk,bkhd->bqhd", logits.softmax(-1), v), logits.logsumexp(-1)


def join(streams, dtype=torch.float64):
    """The q, k and v that a model would concatenate."""
    parts = []
    for s in streams:
        q_rope, k_rope = s.rope if isinstance(s.rope, tuple) else (s.rope, s.rope)
        parts.append((norm_rope(s.q, s.q_norm, q_rope, dtype), norm_rope(s.k, s.k_norm, k_rope, dtype), s.v))
    return [torch.cat(tensors, 1) for tensors in zip(*parts, strict=True)]


def sdpa(q, k, v, *, scale=None):
    """Torch's flash attention, which the looser bounds are tied to."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        group = q.shape[2] // k.shape[2]
        k, v = (t.repeat_interleave(group, 2) for t in (k, v))
        heads_first = (t.transpose(1, 2).contiguous() for t in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, scale=scale).transpose(1, 2)


def error(got, want):
    """Relative L2 error. It is NaN if `got` holds one, and NaN fails every bound."""
    assert got.shape == want.shape
    distance = (got.double() - want.double()).norm()
    return 0.0 if distance == 0 else (distance / want.double().norm()).item()


def assert_close(got, want, bound=None):
    """Within the bound as a whole, and with no single row far outside it."""
    bound = BOUND[got.dtype] if bound is None else bound
    assert error(got, want) <= bound
    if got.numel() > 0:
        lengths = want.double().norm(dim=-1)
        distances = (got.double() - want.double()).norm(dim=-1)
        assert (distances <= 10 * bound * lengths.clamp(min=lengths.mean())).all()


def assert_attends(q, k, v, *, scale=None, bound=None):
    out, lse = braid.attention(q, k, v, scale=scale, return_lse=True)
    want_out, want_lse = attention(q, k, v, scale=scale)
    assert (out.dtype, lse.dtype) == (q.dtype, torch.float32)
    assert_close(out, want_out, bound)
    torch.testing.assert_close(lse.double(), want_lse, rtol=1e-5, atol=1e-4)


def assert_attends_like_flash(q, k, v):
    """The contract for any input: twice the error of torch's flash attention, or the plain bound."""
    flash = error(sdpa(q, k, v), attention(q, k, v)[0])
    assert_attends(q, k, v, bound=max(BOUND[q.dtype], 2 * flash))


def assert_joins(streams):
    """The contract with norm and RoPE: 1.25 times the error of the unfused steps, or the plain bound."""
    dtype = streams[0].q.dtype
    outs, lses = braid.joint_attention(streams, return_lse=True)
    assert [out.shape for out in outs] == [s.q.shape for s in streams]
    assert all(out.is_contiguous() and out.dtype == dtype for out in outs)
    want_out, want_lse = attention(*join(streams))
    bound = BOUND[dtype]
    if want_lse.isfinite().any():
        bound = max(bound, 1.25 * error(sdpa(*join(streams, dtype)), want_out))
    assert_close(torch.cat(outs, 1), want_out, bound)
    torch.testing.assert_close(torch.cat(lses, 2).double(), want_lse, rtol=2 * bound, atol=10 * bound)
