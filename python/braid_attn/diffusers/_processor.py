"""What all of Braid's processors share: from a layer's projections to streams, and from outputs back."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import torch
from diffusers.models.normalization import RMSNorm as DiffusersRMSNorm
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._attention import joint_attention
from .._interception import count_fallback, in_forward_mode, intercepting_tensor
from .._rowwise import norm_rope
from .._stream import Stream, ropes_of
from .._torch_compat import has_hooks
from .._transforms import LayerNorm, Norm, RMSNorm, Rope
from ._alias import alias_of
from ._dispatcher import HasDispatcherSettings, broadcastable, refuse_interception, uses_diffusers_parallelism
from ._mode import LayerMode
from ._patches import interceptor_of, is_defined_in
from ._precision import head_dim_of, precision_of
from ._replay._recorder import refuse_recording
from ._sharding import ROWS_ATTRIBUTE
from ._slow_streams import attend_on_torch, slow_stream
from ._sparsity import sparse_rows, sparse_streams, sparsity_now, sparsity_of
from ._support import learned_tables, unsupported_inputs, unsupported_streams

Call = TypeVar("Call", bound=Callable[..., Any])


@dataclass(frozen=True)
class Branch:
    """The names under which an attention layer keeps one stream's modules."""

    projections: tuple[str, str, str]
    fused_projection: str
    q_norm: str
    k_norm: str


IMAGE = Branch(("to_q", "to_k", "to_v"), "to_qkv", "norm_q", "norm_k")
TEXT = Branch(("add_q_proj", "add_k_proj", "add_v_proj"), "to_added_qkv", "norm_added_q", "norm_added_k")

_NORMS = torch.nn.RMSNorm, DiffusersRMSNorm, torch.nn.LayerNorm


def require_one_device(processor: Any) -> None:
    """Under context parallelism a rank holds only some keys, and attending to those alone is wrong."""
    if uses_diffusers_parallelism(processor):
        raise NotImplementedError(
            "model: uses diffusers' own context parallelism, which Braid's processors do not take part in; "
            "use braid.diffusers.parallelize instead"
        )


def _readable_norm(module: Any, default_eps: float | None) -> Norm | None:
    """The module's norm, if reading its weights is as good as calling it. Offloading, for one, uses hooks."""
    kind = type(module)
    if kind not in _NORMS or not is_defined_in(kind.forward, "torch", "diffusers"):
        return None
    if has_hooks(module) or "forward" in module.__dict__:
        return None
    if kind is torch.nn.LayerNorm:
        return LayerNorm(module.weight, module.bias, module.eps)
    eps = default_eps if module.eps is None else module.eps
    return RMSNorm(module.weight, eps) if eps is not None and getattr(module, "bias", None) is None else None


def project_out(attn: Any, out: Tensor) -> Tensor:
    for module in attn.to_out:
        out = module(out)
    return out


def with_keys_prepared(attn: Any, stream: Stream) -> Stream:
    """Runs the keys' norm and RoPE before the output is allocated, so that a replay frees the raw keys first.

    Elsewhere that pass is part of another, or else the raw keys are saved for the backward pass.
    """
    is_exact = precision_of(attn) == "exact" and sparsity_of(attn) is None
    is_local = getattr(attn, ROWS_ATTRIBUTE, None) is None
    if not (is_exact and is_local) or torch.is_grad_enabled() or in_forward_mode():
        return stream
    q_rope, k_rope = ropes_of(stream)
    if k_rope is None or unsupported_streams([stream], None):
        return stream
    return replace(stream, k=norm_rope(stream.k, stream.k_norm, k_rope), k_norm=None, rope=(q_rope, None))


def _with_equal_samples(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """torch's attention broadcasts one sample to all, such as one prompt to several videos."""
    q, k, v = tensors
    if q.shape[0] == k.shape[0] or (q.shape[0] != 1 and k.shape[0] != 1):
        return tensors
    samples = k.shape[0] if q.shape[0] == 1 else q.shape[0]
    return [x.expand(samples, -1, -1) for x in (q, k, v)]


def _with_equal_tables(rope: Rope | None) -> Rope | None:
    """Braid reads cos and sin with one dtype and one set of strides, unlike the stock processors."""
    if rope is None or (rope.cos.dtype == rope.sin.dtype and rope.cos.stride() == rope.sin.stride()):
        return rope
    cos, sin = torch.stack([rope.cos, rope.sin])
    return Rope(cos, sin, rope.layout)


class UnsupportedError(Exception):
    """A call has turned out to be one for the stock processor, such as by what a projection gave."""


def or_stock(call: Call) -> Call:
    """Has a fused processor run the one that it replaced, for a call that is intercepted or not supported."""

    @functools.wraps(call)  # Layers pass on only the arguments that are in this signature.
    def attend(self: "FusedProcessor", attn: Any, *arguments: Any, **options: Any) -> Any:
        require_one_device(self)
        given, is_sharded = (*arguments, *options.values()), getattr(attn, ROWS_ATTRIBUTE, None) is not None
        reason = interceptor_of(self.replaced) or intercepting_tensor(given)
        if reason is None and not is_sharded:  # The distributed call raises its own errors, on all ranks.
            reason = unsupported_inputs(attn, arguments[0] if arguments else options["hidden_states"], given)
        if reason is None:
            try:
                return call(self, attn, *arguments, **options)
            except UnsupportedError as error:
                reason = error.args[0]
            if in_forward_mode() and not is_sharded:  # torch's fused kernels have none.
                with LayerMode.around(attn, arguments, options):
                    return self.replaced(attn, *arguments, **options)
        if is_sharded:
            refuse_interception(reason)
        count_fallback(reason)
        if not is_dynamo_compiling():
            refuse_recording()
        return self.replaced(attn, *arguments, **options)

    return cast(Call, attend)


@functools.cache
def _alias_for(fused: type, stock: type) -> type:
    """One fused class may replace several."""
    return alias_of(stock, fused.__name__, (fused,), {"__module__": fused.__module__})


class FusedProcessor(HasDispatcherSettings):
    """The base of processors that hand norm, RoPE and the joining of streams to Braid."""

    norms_across_heads = False
    default_eps: float | None = None  # For a norm that leaves its eps to torch.
    stock_class: type

    def __init__(self, replaced: Any = None) -> None:
        """diffusers makes new processors of a layer's class when it loads or unloads an IP-Adapter."""
        self.__setstate__({"replaced": self.stock_class() if replaced is None else replaced})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not hasattr(self, "stock_class"):
            kinds: tuple[type, type] = type(self), type(self.replaced)
            self.__class__ = _alias_for(*kinds)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).__base__, (self.replaced,), vars(self)

    def head_dim(self, attn: Any) -> int:
        return head_dim_of(attn)

    def heads_and_norm(self, attn: Any, x: Tensor, module: Any) -> tuple[Tensor, Norm | None]:
        """A projection as ``[B, S, H, D]``, and the norm that it still needs."""
        # Under tensor parallelism a rank has only some of the heads, so their number is left open.
        heads = x.unflatten(-1, (-1, self.head_dim(attn)))
        if module is None:
            return heads, None
        norm = _readable_norm(module, self.default_eps)
        if norm is not None and not (self.norms_across_heads and norm.weight is None):
            return heads, norm
        return module(x if self.norms_across_heads else heads).to(x.dtype).reshape(heads.shape), None

    def stream(
        self,
        attn: Any,
        branch: Branch,
        states: Tensor,
        rope: Rope | None,
        *,
        fused: bool = False,
        key_mask: Tensor | None = None,
    ) -> Stream:
        if fused:
            q, k, v = getattr(attn, branch.fused_projection)(states).chunk(3, dim=-1)
        else:
            q, k, v = (getattr(attn, name)(states) for name in branch.projections)
        norms = getattr(attn, branch.q_norm), getattr(attn, branch.k_norm)
        return self.stream_of(attn, (q, k, v), norms, rope, key_mask)

    def stream_of(
        self,
        attn: Any,
        projections: Sequence[Tensor],
        norms: tuple[Any, Any] = (None, None),
        rope: Rope | tuple[Rope | None, Rope | None] | None = None,
        key_mask: Tensor | None = None,
    ) -> Stream:
        if reason := intercepting_tensor(projections):
            raise UnsupportedError(reason)
        (q, q_norm), (k, k_norm), (v, _) = (
            self.heads_and_norm(attn, x, norm)
            for x, norm in zip(_with_equal_samples(projections), (*norms, None), strict=True)
        )
        if key_mask is not None and key_mask.shape[0] == 1:
            key_mask = key_mask.expand(k.shape[0], -1)
        if isinstance(rope, tuple):
            rope = _with_equal_tables(rope[0]), _with_equal_tables(rope[1])
        else:
            rope = _with_equal_tables(rope)
        return Stream(q, k, v, q_norm=q_norm, k_norm=k_norm, rope=rope, key_mask=key_mask)

    def cross_stream(
        self,
        attn: Any,
        states: Tensor,
        context: Tensor | None,
        rope: Rope | tuple[Rope | None, Rope | None] | None,
    ) -> Stream:
        """Keys and values come from the context, if there is one."""
        context = states if context is None else context
        projections = attn.to_q(states), attn.to_k(context), attn.to_v(context)
        return self.stream_of(attn, projections, (attn.norm_q, attn.norm_k), rope)

    def attend(
        self, attn: Any, streams: list[Stream], mask: Tensor | None, *, text: int | None = None
    ) -> list[Tensor]:
        """One ``[B, S, H * D]`` output for each stream. ``text`` is the index of the stream of text."""
        mask = broadcastable(mask, streams[0].q.shape[0])
        rows, precision, sparsity = (
            getattr(attn, ROWS_ATTRIBUTE, None),
            precision_of(attn),
            sparsity_now(attn),
        )
        if reason := learned_tables(streams):
            raise UnsupportedError(reason)
        if rows is not None:
            sparse = sparse_rows(sparsity, rows, streams, text)
            outs = rows.attend(streams, mask=mask, precision=precision, sparse=sparse)
        elif reason := unsupported_streams(streams, mask):
            raise UnsupportedError(reason)
        elif sparsity is not None and (parts := sparse_streams(sparsity, streams, mask, text)):
            outs = joint_attention(parts, sparse=sparsity.share, precision=precision)
            if len(parts) > len(streams):
                outs = [torch.cat(outs, 1)]
        elif precision == "exact" and (reason := slow_stream(streams, mask)):
            outs = [attend_on_torch(reason, streams[0], mask)]
        else:
            outs = joint_attention(streams, mask=mask, precision=precision)
        return [out.flatten(2) for out in outs]

    def attend_and_project(
        self, attn: Any, text: Stream, image: Stream, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """A double block's image and text results, in that order."""
        text_out, image_out = self.attend(attn, [text, image], mask, text=0)
        return project_out(attn, image_out), attn.to_add_out(text_out)
