"""One rank's arguments, and the checks that need no communication."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _native
from .._attention import Mask, flatten_streams, require_past, split_mask
from .._autocast import autocast, is_autocasting
from .._block_mask import BlockMask
from .._cache import KV, KVCache
from .._checks import require, require_causal, require_precision, require_scale, require_some, require_sparse
from .._encoding import encode_shifts
from .._ops.joint import refuse_8bit_gradient
from .._ops.problem import Problem, single_problem
from .._stream import Stream
from .._torch_compat import are_function_transforms_active, is_forward_mode
from ._arguments import read_replicated
from ._communicator import Mesh
from ._heads import whole_heads
from ._problems import block_mask_fields
from ._ring import reserved_sms

Piece = TypeVar("Piece", Stream, KV)


@dataclass(frozen=True)
class Request:
    streams: list[Stream]
    replicated: list[bool]
    ranges: list[Tensor]
    causal: bool
    scale: float | None
    transport: str
    precision: str
    compares_values: bool = True  # Whether the ranks compare the tensors that they all have.
    sparse: float | None = None
    block_mask: BlockMask | None = None
    past: list[KV] = field(default_factory=list)
    stores: bool = False

    @staticmethod
    def of(
        streams: Iterable[Stream],
        replicated: Iterable[int | Stream],
        *,
        mask: Mask | None = None,
        causal: bool = False,
        scale: float | None,
        transport: str,
        precision: str,
        sparse: float | None,
        past: Iterable[KV] | None = None,
        store: list[KV] | KVCache | None = None,
        compares_values: bool = True,
    ) -> Request:
        """Checks the types of a caller's arguments, and applies autocast."""
        streams = require_some("streams", streams, Stream)
        flags = read_replicated(replicated, streams)
        scale = require_scale(scale)
        require_precision(precision)
        require("store", store, (list, KVCache, type(None)), "a list, a KVCache or None")
        if isinstance(mask, Tensor):
            raise NotImplementedError(
                "mask: got a dense tensor, which context parallelism does not take; expected a BlockMask, a "
                "RangeMask or a list of them, or a key_mask and query_mask on each stream"
            )
        return Request(
            [_autocast(stream, "qkv") for stream in streams],
            flags,
            [] if isinstance(mask, BlockMask) else split_mask(mask, streams[0].q.shape[0])[1],
            require_causal(causal),
            scale,
            transport,
            precision,
            compares_values,
            require_sparse(sparse),
            mask if isinstance(mask, BlockMask) else None,
            [] if past is None else [_autocast(piece, "kv") for piece in require_past(past)],
            store is not None,
        )

    def kept_streams(self) -> list[int]:
        return [index for index, stream in enumerate(self.streams) if self.stores and stream.keep]

    def problem(self) -> Problem:
        """The problem of this rank's rows alone. It lacks the past, and the masks of all ranks' rows."""
        q, k, v, transforms, query_masks, key_masks = flatten_streams(self.streams)
        return Problem(
            q,
            k,
            v,
            *transforms,
            self.scale,
            False,
            query_masks,
            key_masks,
            causal=self.causal,
            precision=self.precision,
            sparse=self.sparse,
        )


def _autocast(piece: Piece, names: str) -> Piece:
    if not is_autocasting(piece.k):
        return piece
    tensors: dict[str, Any] = dict(
        zip(names, autocast([getattr(piece, name) for name in names]), strict=True)
    )
    return replace(piece, **tensors)


def is_differentiated(given: Problem) -> bool:
    if not torch.is_grad_enabled():
        return False
    return any(x is not None and x.requires_grad for x in (*given.q, *given.k, *given.v, *given.tables))


def require_transport(transport: object, mesh: Mesh) -> None:
    if transport not in ("exact", "8bit"):
        raise ValueError(f"transport: got {transport!r}; expected 'exact' or '8bit'")
    if transport == "8bit" and mesh.ulysses.size == 1 < mesh.ring.size:
        raise ValueError("transport: '8bit' is for Ulysses, and there is only a ring; expected 'exact'")


def require_no_ring(name: str, ring_size: int) -> None:
    if ring_size > 1:
        raise NotImplementedError(
            f"{name}: came with a ring of {ring_size}; sparse, a BlockMask, past and store need all the "
            "keys of a head on one rank, so use Ulysses alone"
        )


def _stand_in(like: Tensor, *shape: int) -> Tensor:
    """A check needs shapes, but no memory."""
    return like.new_empty(()).expand(shape)


def _stand_in_for_output(q: Tensor, width: int) -> Tensor:
    return q if q.shape[3] == width else _stand_in(q, *q.shape[:3], width)


def _check_past(request: Request, mesh: Mesh) -> None:
    """Checks it against an empty stream of this rank's heads."""
    first, past = request.streams[0], request.past
    key_heads = first.k.shape[2]
    own = whole_heads(key_heads, mesh.ulysses.size, mesh.ulysses.rank)
    for index, piece in enumerate(past):
        if piece.k.shape[2] != len(own):
            raise ValueError(
                f"k of past piece {index}: has {piece.k.shape[2]} heads; expected all rows of this rank's "
                f"{len(own)}, heads {own.start}:{own.stop} of {key_heads}, as store receives them"
            )
        tables = () if piece.shift is None else (piece.shift.cos, piece.shift.sin)
        if torch.is_grad_enabled() and any(x.requires_grad for x in (piece.k, piece.v, *tables)):
            raise NotImplementedError(
                f"past: piece {index} requires a gradient, which context parallelism does not give; detach it"
            )
    empty = Stream(*(x[:, :0, : len(own)] for x in (first.q, first.k, first.v)))
    q, k, v, transforms, _, key_masks = flatten_streams([empty], past)
    out = _stand_in_for_output(empty.q, empty.v.shape[3])
    shifts = encode_shifts([*(piece.shift for piece in past), None])
    _native.check_attention(Problem(q, k, v, *transforms, None, False, None, key_masks, *shifts), [out])


def _check_lists(mask: BlockMask, device: torch.device) -> None:
    """What ranks need to compare the mask. `check_mask` does the rest, once they know all lengths."""
    for name, x in (("indices", mask.indices), ("counts", mask.counts)):
        if x is not None and x.device != device:
            raise ValueError(f"mask.{name}: is on {x.device}; expected {device}, like q")
    if mask.counts is not None:
        pairs = zip(mask.counts.shape, mask.indices.shape, strict=False)
        if any(ours != theirs and 1 not in (ours, theirs) for ours, theirs in pairs):
            raise ValueError(
                f"mask.counts: has shape {[*mask.counts.shape]}; expected a count for each list of indices, "
                f"{[*mask.indices.shape[:3]]}"
            )


def check_mask(request: Request, queries: int, keys: int) -> None:
    """Checks ``mask`` against the rows of all ranks. They have agreed on it, so all of them raise or none."""
    for table in request.ranges:
        q_len, k_len, _ = _native.measure_mask(table)
        if (q_len, k_len) != (queries, keys):
            raise ValueError(
                f"mask: has q_len {q_len} and k_len {k_len}, but all ranks together have {queries} queries "
                f"and {keys} keys"
            )
    if request.block_mask is not None:
        like = request.streams[0].q
        q, k = (_stand_in(like, len(like), rows, like.shape[2], 1) for rows in (queries, keys))
        fields = block_mask_fields(request.block_mask, slice(None))
        _native.check_attention(single_problem(q, k, k, None, False, **fields), [q])


def _check_features(request: Request, mesh: Mesh) -> None:
    uses = {
        "sparse": request.sparse is not None,
        "mask": request.block_mask is not None,
        "past": bool(request.past),
        "store": request.stores,
    }
    for name, is_used in uses.items():
        if is_used:
            require_no_ring(name, mesh.ring.size)
    if request.sparse is not None and (request.ranges or request.block_mask is not None):
        raise NotImplementedError(
            "mask: came with sparse, which takes no mask but key_mask and query_mask; leave sparse out"
        )
    if request.block_mask is not None:
        _check_lists(request.block_mask, request.streams[0].q.device)
    if request.past and mesh.size > 1:
        _check_past(request, mesh)


def check_locally(request: Request, mesh: Mesh) -> bool:
    """Raises what a later step could, before transfers start. Returns whether gradients are needed."""
    given = request.problem()
    device = given.q[0].device
    if device.type not in ("cpu", "cuda"):
        raise NotImplementedError(f"q: is on {device}; expected the CPU or a CUDA device")
    if is_forward_mode() or are_function_transforms_active():
        raise NotImplementedError("braid.distributed has no gradient in forward mode or under torch.func")
    width = given.leading_values().shape[3]
    outs = [_stand_in_for_output(q, width) for q in given.q]
    _native.check_attention(given, outs)
    mesh.require_transport(device)
    require_transport(request.transport, mesh)
    _check_features(request, mesh)
    reserved_sms()
    differentiates = is_differentiated(given)
    if differentiates and request.transport != "exact":
        raise NotImplementedError("transport: '8bit' has no gradient; use 'exact', or torch.no_grad()")
    if differentiates and request.precision != "exact":
        refuse_8bit_gradient()
    if differentiates and request.sparse is not None:
        raise NotImplementedError("sparse: has no gradient; use torch.no_grad(), or train with a BlockMask")
    return differentiates
