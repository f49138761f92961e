"""The sharding of a parallelized model's sequences, and attention over those shards."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._stream import Stream, ropes_of
from .._torch_compat import outside_function_modes
from ..distributed import _comparison
from ..distributed._communicator import Mesh
from ..distributed._dispatch import attend
from ..distributed._eager import never_compiled
from ..distributed._header import (
    Agreement,
    agree,
    agree_on_backward,
    comparison_on,
    either,
    nan_if,
    shared_errors,
)
from ..distributed._request import Request
from ..distributed._rows import cut_mask, cut_rope, divide, gather, gather_backward, rows_of
from ._additive_mask import visible_keys
from ._local_attention import Operands
from ._plan import AnyOrder, Gather, KeysOnly, Split
from ._text_rows import TextRows

# A parallelized model has its Sharding under this name.
SHARDING_ATTRIBUTE = "_braid_sharding"
# A layer whose rows are divided among ranks has their JointRows under this name.
ROWS_ATTRIBUTE = "_braid_rows"


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def nan_on_mismatch(x: Tensor, mismatch: Tensor | None) -> Tensor:
    if x.is_floating_point():
        nan_if(mismatch, [x.view(-1)])
    return x


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sharding: Sharding, rule: Gather, agreement: Agreement) -> Tensor:
        ctx.number, _, ctx.mismatch = agreement
        ctx.sharding, ctx.lengths = sharding, sharding.lengths.copy()
        ctx.axis = rule.dim, sharding.shards_of(rule.sequence)
        return nan_on_mismatch(
            _copy(x) if ctx.axis[1] is None else gather(sharding.mesh, x, *ctx.axis), ctx.mismatch
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        mismatch = either(ctx.mismatch, agree_on_backward(ctx.sharding.mesh, ctx.number))
        # Checkpointed blocks are about to run again, and another call may have come since.
        ctx.sharding.lengths.update(ctx.lengths)
        if ctx.axis[1] is not None:
            gradient = gather_backward(ctx.sharding.mesh, gradient, *ctx.axis)
        return nan_on_mismatch(_copy(gradient), mismatch), None, None, None


@dataclass
class Sharding:
    """The state of one parallelized model.

    A sequence with fewer rows than there are ranks stays whole, since few models can run on no rows.
    """

    mesh: Mesh
    transport: Literal["exact", "8bit"]
    lengths: dict[str, int] = field(default_factory=dict)  # Each sequence's rows at its last split.
    operands: Operands = field(default_factory=Operands)  # Of other code's attention, since the last gather.
    layers: dict[str, JointRows] = field(default_factory=dict)  # By path.
    is_running: bool = False  # Whether a call of the model is under way.
    is_sharded: bool = False  # Whether rows have been split or exchanged since the last gather.

    def length_of(self, sequence: str) -> int:
        if sequence not in self.lengths:
            raise ValueError(
                f"plan: uses {sequence!r} before splitting it; call the whole model, as model(...)"
            )
        return self.lengths[sequence]

    def shards_of(self, sequence: str) -> list[int] | None:
        length = self.length_of(sequence)
        return divide(length, self.mesh.size) if length >= self.mesh.size else None

    def own_rows(self, sequence: str) -> slice:
        shards = self.shards_of(sequence)
        return slice(0, self.length_of(sequence)) if shards is None else rows_of(self.mesh.shard, shards)

    def own_count(self, sequence: str, leading: Any) -> Any:
        """How many of a sequence's ``leading`` rows this rank holds."""
        rows = self.own_rows(sequence)
        return max(min(leading, rows.stop) - rows.start, 0)

    def apply(self, rule: Split | Gather | None, value: Any, name: str) -> Any:
        if rule is None or value is None:
            return value
        if isinstance(value, dict):
            return {key: self.apply(rule, item, name) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            items = [self.apply(rule, item, name) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(rule, Split) and isinstance(value, (int, torch.SymInt)):
            return self.own_count(rule.sequence, value)
        if not isinstance(value, Tensor):
            raise TypeError(f"{name}: got {type(value).__name__}, but the plan expects a tensor")
        if isinstance(rule, Split) and rule.ndim not in (None, value.dim()):
            return value
        if not -value.dim() <= rule.dim < value.dim():
            if isinstance(rule, Split) and rule.optional:
                return value
            raise ValueError(
                f"{name}: has shape {list(value.shape)}, but the plan expects an axis {rule.dim}"
            )
        return self._split(rule, value) if isinstance(rule, Split) else self._gather(rule, value, name)

    def _split(self, rule: Split, x: Tensor) -> Tensor:
        self.lengths[rule.sequence] = x.shape[rule.dim]
        self.is_sharded = True
        rows = self.own_rows(rule.sequence)
        return x.narrow(rule.dim, rows.start, rows.stop - rows.start).contiguous()

    @never_compiled
    def _gather(self, rule: Gather, x: Tensor, name: str) -> Tensor:
        with shared_errors(self.mesh):
            rows = self.own_rows(rule.sequence)
            if x.shape[rule.dim] != rows.stop - rows.start:
                raise ValueError(
                    f"{name}: has {x.shape[rule.dim]} rows, but this rank holds {rows.stop - rows.start} of "
                    f"{rule.sequence!r}"
                )
        self.is_sharded = False
        apply: Callable[..., Tensor] = _Gathered.apply
        metadata = {
            f"{name}: the shape": [*x.movedim(rule.dim, 0).shape[1:], self.length_of(rule.sequence)],
            # Ranks that skip as many layers, but other ones, exchange rows with the wrong layer.
            "model: the list of idle layers": [
                path for path, x in self.layers.items() if not x.has_exchanged
            ],
            f"{name}: the dtype": str(x.dtype),
            f"{name}: the need for a gradient": x.requires_grad and torch.is_grad_enabled(),
        }
        agreement = agree(self.mesh, f"the gathering of {name}", metadata, part=self.operands.names())
        self.operands.compare(self.mesh, agreement.parts, x.device)
        if self.mesh.size > 1 and not _comparison.is_host(x.device):
            # Not all of a weight is read in every call, so a mismatch marks all results until it is raised.
            mismatch = comparison_on(self.mesh, x.device).has_unreported_mismatch()
            agreement = agreement._replace(mismatch=mismatch)
        return apply(x, self, rule, agreement)


class SparseRows(NamedTuple):
    """The sparsity of one call of a layer whose rows are divided among ranks."""

    share: float
    text: int | TextRows | None  # The index of a sequence, or some rows of the layer's only one.


@dataclass
class JointRows:
    """The sequences that one attention layer joins, and what it has done in this call of the model."""

    sharding: Sharding
    sequences: tuple[str, ...]
    has_projected: bool = False
    has_exchanged: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is None, since a copied layer is not sharded until a model's hooks find it."""
        return type(None), ()

    def attend(
        self,
        streams: list[Stream],
        mask: Tensor | None,
        *,
        scale: float | None = None,
        precision: str,
        sparse: SparseRows | None,
    ) -> list[Tensor]:
        """Takes a stream for each sequence, or one for all. ``mask`` covers this rank's keys, or all."""
        sharding = self.sharding
        self.has_exchanged = sharding.is_sharded = True
        rows = [sharding.own_rows(sequence) for sequence in self.sequences]
        counts = [own.stop - own.start for own in rows]
        queries, keys = ([getattr(stream, name).shape[1] for stream in streams] for name in "qk")
        is_cross = isinstance(self.sequences, KeysOnly)
        if keys not in (counts, [sum(counts)]) or (queries != keys and not is_cross):
            raise ValueError(
                f"plan: a layer has {queries} queries and {keys} keys, but this rank holds {counts} rows of "
                f"{list(self.sequences)}"
            )

        if mask is not None:
            streams = self._masked(streams, mask, rows)
        is_whole = [sharding.shards_of(sequence) is None for sequence in self.sequences]
        parts = streams
        if is_cross:
            parts, is_whole = _queries_and_keys(*streams), [True, *is_whole]
        elif keys != counts and (sparse is not None or any(is_whole)):  # Otherwise order does not matter.
            self._require_order("has a sequence with fewer rows than there are ranks")
            parts = [part_of(streams[0], rows_of(index, counts)) for index in range(len(counts))]
        if sparse is not None and isinstance(sparse.text, TextRows):
            parts, is_whole = self._apart_from_text(parts[0], sparse.text), 2 * is_whole
        elif sparse is not None:
            parts = [part_of(x, slice(None), dense=index == sparse.text) for index, x in enumerate(parts)]

        # The ranks have already compared the model's inputs and weights. Replicated rows may still differ in
        # their last bits, if they were projected together with a shard.
        request = partial(
            Request.of,
            parts,
            [index for index, flag in enumerate(is_whole) if flag],
            scale=scale,
            transport=sharding.transport,
            precision=precision,
            sparse=None if sparse is None else sparse.share,
            compares_values=False,
        )
        with nullcontext() if torch.compiler.is_compiling() else outside_function_modes():  # For speed.
            outs = attend(sharding.mesh, request, None)
        return outs if len(parts) == len(streams) else [torch.cat(outs, 1)]

    def _require_order(self, reason: str) -> None:
        if isinstance(self.sequences, AnyOrder):
            raise NotImplementedError(
                f"model: {reason}, and its _cp_plan does not say whether its layers put the text first; "
                "expected a plan given to register_plan"
            )

    def _apart_from_text(self, stream: Stream, text: TextRows) -> list[Stream]:
        """This rank's rows before and after the edge of the text. Either may be empty."""
        [sequence] = self.sequences
        rows = text.among(self.sharding.length_of(sequence))
        edge = self.sharding.own_count(sequence, rows.stop if text.is_first else rows.start)
        return [
            part_of(stream, slice(edge), dense=text.is_first),
            part_of(stream, slice(edge, None), dense=not text.is_first),
        ]

    def _masked(self, streams: list[Stream], mask: Tensor, rows: list[slice]) -> list[Stream]:
        is_additive = mask.is_floating_point()
        if not (is_additive or mask.dtype == torch.bool) or mask.dim() != 4 or mask.shape[1:3] != (1, 1):
            raise NotImplementedError(
                f"attention_mask: is {mask.dtype} of shape {list(mask.shape)}; context parallelism "
                "takes a bool or additive [B, 1, 1, Sk]"
            )
        visible, counts = mask[:, 0, 0], [stream.k.shape[1] for stream in streams]
        totals = [self.sharding.length_of(sequence) for sequence in self.sequences]
        if visible.shape[1] not in (sum(counts), sum(totals)):
            raise ValueError(f"attention_mask: has {visible.shape[1]} keys; expected {sum(totals)}")
        if is_additive:  # Through the values, a bad mask makes NaN on all ranks.
            with nullcontext() if torch.compiler.is_compiling() else shared_errors(self.sharding.mesh):
                visible, factor = visible_keys(visible, has_all_keys=visible.shape[1] == sum(totals))
            streams = [replace(stream, v=stream.v * factor) for stream in streams]
        if visible.shape[1] != sum(counts):
            self._require_order("has an attention_mask for all keys")
            parts = zip(visible.split(totals, 1), rows, strict=True)
            visible = torch.cat([part[:, own] for part, own in parts], 1)
        masks = visible.split(counts, 1)
        return [part_of(stream, slice(None), own) for stream, own in zip(streams, masks, strict=True)]


def _queries_and_keys(stream: Stream) -> list[Stream]:
    """A stream of its queries alone, and one of its keys."""
    q_rope, k_rope = ropes_of(stream)
    return [
        replace(stream, k=stream.k[:, :0], v=stream.v[:, :0], rope=(q_rope, None), key_mask=None),
        replace(stream, q=stream.q[:, :0], rope=(None, k_rope), query_mask=None),
    ]


def part_of(stream: Stream, rows: slice, key_mask: Tensor | None = None, *, dense: bool = False) -> Stream:
    """``key_mask`` hides some more of these rows."""
    own_mask = cut_mask(stream.key_mask, rows)
    if key_mask is not None:
        own_mask = key_mask if own_mask is None else key_mask & own_mask.bool()
    q_rope, k_rope = ropes_of(stream)
    return Stream(
        *(x[:, rows] for x in (stream.q, stream.k, stream.v)),
        q_norm=stream.q_norm,
        k_norm=stream.k_norm,
        rope=(cut_rope(q_rope, rows), cut_rope(k_rope, rows)),
        key_mask=own_mask,
        query_mask=cut_mask(stream.query_mask, rows),
        dense=dense,
    )
