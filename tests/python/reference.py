"""The float64 definition of everything Braid computes, and the accuracy that it promises."""

import itertools

import torch

import braid_attn as braid

BOUND = {torch.bfloat16: 4e-3, torch.float16: 6e-4, torch.float32: 1e-5}
BOUND_IN_8_BITS = 4.5e-2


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


def logits_of(q, k, *, scale=None, bias=None, softcap=0):
    """`bias` is added to them, and -inf in it hides a key."""
    k = k.double().repeat_interleave(q.shape[2] // k.shape[2], 2)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    logits = torch.einsum("bqhd,bkhd->bhqk", q.double(), k) * scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    return logits if bias is None else logits + bias


def attention(q, k, v, **options):
    """The float64 output and LSE."""
    logits, v = logits_of(q, k, **options), v.double().repeat_interleave(q.shape[2] // k.shape[2], 2)
    empty = (logits == -torch.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)  # Or their gradients would be NaN.
    out = torch.einsum("bhqk,bkhd->bqhd", logits.softmax(-1).masked_fill(empty, 0), v)
    return out, logits.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)


def _rows_of(table, index):
    if index is not None:
        return table.double()[index.long()]
    return table.double() if table.dim() == 3 else table.double()[:, None]


def modulate(x, shift, scale, index=None, norm=None):
    return norm_rope(x[:, :, None], norm)[:, :, 0] * (1 + _rows_of(scale, index)) + _rows_of(shift, index)


def gated_residual(residual, update, gate, index=None):
    return residual.double() + update.double() * _rows_of(gate, index)


def bias_of_segments(q_len, k_len, q_starts, k_starts, causal):
    bias = torch.full((q_len, k_len), -torch.inf)
    for queries, keys in zip(itertools.pairwise(q_starts), itertools.pairwise(k_starts), strict=True):
        block = bias[slice(*queries), slice(*keys)]
        block.copy_(block.triu(block.shape[1] - block.shape[0] + 1) if causal else torch.zeros(()))
    return bias


def bias_of_window(q_len, k_len, *, causal=False, window_size=(-1, -1), attention_chunk=0):
    """By FlashAttention's names. The last query faces the last key."""
    faced, keys = torch.arange(q_len)[:, None] + k_len - q_len, torch.arange(k_len)
    left, right = (torch.inf if side < 0 else side for side in window_size)
    visible = (keys >= faced - left) & (keys <= faced + (0 if causal else right))
    if attention_chunk:
        visible &= keys // attention_chunk == faced // attention_chunk
    return torch.where(visible, 0, -torch.inf)


def visible_in(blocks, q_len, k_len):
    visible = torch.zeros(q_len, k_len, dtype=torch.bool)
    for q_start, q_stop, k_start, k_stop in blocks:
        visible[q_start:q_stop, k_start:k_stop] = True
    return visible


def visible_in_lists(mask, q_len, k_len):
    """Bool `[B, H, q_len, k_len]`, by the definition of a BlockMask."""
    indices, (query_block, key_block) = mask.indices, mask.block
    rows = torch.arange(max(q_len, k_len, indices.shape[3]), device=indices.device)
    is_listed = indices[..., None] == rows[: -(-k_len // key_block)]
    if mask.counts is not None:
        is_listed = is_listed & (rows[: indices.shape[3], None] < mask.counts[..., None, None])
    return is_listed.any(3)[:, :, rows[:q_len] // query_block][..., rows[:k_len] // key_block]


def bias_of(streams, *, mask=None, causal=False, past=()):
    """All of a call's masks as one float64 `[B, 1 or H, Sq, Sk]` bias."""
    batch, device = len(streams[0].q), streams[0].q.device

    def live(pieces):
        ones = [torch.ones(batch, x.shape[1], dtype=torch.bool, device=device) for x, _ in pieces]
        return torch.cat(
            [a if m is None else a & (m != 0) for a, (_, m) in zip(ones, pieces, strict=True)], 1
        )

    queries = live([(s.q, s.query_mask) for s in streams])
    keys = live([(piece.k, piece.key_mask) for piece in (*past, *streams)])
    visible = queries[:, None, :, None] & keys[:, None, None, :]
    if causal:
        visible = visible.tril(keys.shape[1] - queries.shape[1])
    if isinstance(mask, (braid.RangeMask, list)):
        mask = torch.stack([m.to_dense() for m in (mask if isinstance(mask, list) else [mask])])[:, None].to(
            device
        )
    if isinstance(mask, braid.BlockMask):
        mask = visible_in_lists(mask, queries.shape[1], keys.shape[1])
    if mask is not None and mask.dtype == torch.bool:
        visible, mask = visible & mask, None
    return torch.where(visible, 0.0 if mask is None else mask.double(), -torch.inf).double()


def out_shape(stream):
    return *stream.q.shape[:3], stream.v.shape[3]


def join(streams, dtype=torch.float64, past=()):
    """The q, k and v that a model would concatenate."""
    parts = [(streams[0].q[:, :0].to(dtype), norm_rope(kv.k, None, kv.shift, dtype), kv.v) for kv in past]
    for s in streams:
        q_rope, k_rope = s.rope if isinstance(s.rope, tuple) else (s.rope, s.rope)
        parts.append((norm_rope(s.q, s.q_norm, q_rope, dtype), norm_rope(s.k, s.k_norm, k_rope, dtype), s.v))
    return [torch.cat(tensors, 1) for tensors in zip(*parts, strict=True)]


def sdpa(q, k, v, *, scale=None, bias=None):
    """Torch's flash attention, which the looser bounds are tied to.

    On a GPU it takes no fp32, which the CPU's runs instead. Nor does it take masks, wide heads or values of
    another width. For those, its two roundings are done here: of the weights, and of the output.
    """
    if bias is not None or q.shape[-1] > 256 or v.shape[-1] != q.shape[-1]:
        group = q.shape[2] // k.shape[2]
        k, v = (t.double().repeat_interleave(group, 2) for t in (k, v))
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        logits = torch.einsum("bqhd,bkhd->bhqk", q.double(), k) * scale + (0 if bias is None else bias)
        weights = (logits - logits.amax(-1, keepdim=True)).exp().nan_to_num(0)
        weights = weights.to(q.dtype).double() / weights.sum(-1, keepdim=True).clamp(min=1)
        return torch.einsum("bhqk,bkhd->bqhd", weights, v).to(q.dtype)
    if q.is_cuda and q.dtype == torch.float32:
        return sdpa(q.cpu(), k.cpu(), v.cpu(), scale=scale).to(q.device)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        group = q.shape[2] // k.shape[2]
        k, v = (t.repeat_interleave(group, 2) for t in (k, v))
        heads_first = (t.transpose(1, 2).contiguous() for t in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, scale=scale).transpose(1, 2)


def plain_fp8(q, k, v):
    """What FP8 kernels commonly do: E4M3 throughout, with one scale for each head."""

    def rounded(x, peak):
        return (x * (448 / peak)).float().to(torch.float8_e4m3fn).double() * (peak / 448)

    q, k, v = (rounded(x.double(), x.double().abs().amax((1, 3), keepdim=True)) for x in (q, k, v))
    logits = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    weights = (logits - logits.amax(-1, keepdim=True)).exp()
    return torch.einsum("bhqk,bkhd->bqhd", rounded(weights, 1) / weights.sum(-1, keepdim=True), v)


def assert_beats_plain_fp8(q, k, v):
    """Prints both errors, which `pytest -rP` shows."""
    want, out = attention(q, k, v)[0], braid.attention(q, k, v, precision="8bit")
    ours, per_head = error(out, want), error(plain_fp8(q, k, v), want)
    print(f"8 bits {ours:.3f}, plain FP8 {per_head:.3f}")
    assert ours <= min(BOUND_IN_8_BITS, per_head)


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
    """The contract for any input: twice the error of torch's flash attention, or the base bound."""
    flash = error(sdpa(q, k, v), attention(q, k, v)[0])
    assert_attends(q, k, v, bound=max(BOUND[q.dtype], 2 * flash))


def assert_joins(streams, *, scale=None, **options):
    """The contract when anything is fused: 1.25 times the error of the unfused steps, or the base bound."""
    dtype, past = streams[0].q.dtype, list(options.get("past", ()))
    outs, lses = braid.joint_attention(streams, scale=scale, return_lse=True, **options)
    assert [out.shape for out in outs] == [out_shape(s) for s in streams]
    assert all(out.is_contiguous() and out.dtype == dtype for out in outs)
    out, lse = torch.cat(outs, 1), torch.cat(lses, 2)

    bias = bias_of(streams, **options) if options or any_row_mask(streams) else None
    want_out, want_lse = attention(*join(streams, past=past), scale=scale, bias=bias)
    bound = BOUND[dtype]
    if want_lse.isfinite().any():
        unfused = sdpa(*join(streams, dtype, past), scale=scale, bias=bias)
        bound = max(bound, 1.25 * error(unfused, want_out))
    assert_close(out, want_out, bound * (1.25 if out.shape[:3].numel() < 32 else 1))
    torch.testing.assert_close(lse.double(), want_lse, rtol=2 * bound, atol=10 * bound)
    assert (out.transpose(1, 2)[want_lse == -torch.inf] == 0).all()


def any_row_mask(streams):
    return any(s.key_mask is not None or s.query_mask is not None for s in streams)
