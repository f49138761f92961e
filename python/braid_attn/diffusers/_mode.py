"""The mode under which an unfused layer's calls of ``scaled_dot_product_attention`` run on Braid."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..compat._sdpa import Sparse, serve
from ..compat._sdpa_mode import SdpaMode
from ..compat._sdpa_support import Arguments
from ._precision import head_dim_of, precision_of
from ._sparsity import TEXT_IN_KEYS, Sparsity, is_key_mask, reason_to_be_exact, sparsity_now, stay_exact
from ._text_rows import TextRows

_CONCATENATIONS = torch.cat, torch.concat, torch.concatenate


class LayerMode(SdpaMode):
    """It lasts one call of a layer.

    A sparse layer must know which rows are text. If it joins text to the ``rows`` of its input, this mode
    sees the concatenation.
    """

    def __init__(self, layer: Any, sparsity: Sparsity | None, rows: int | None) -> None:
        # A layer that does not state its head dim was given 8 bits unchecked, and may pass its calls on.
        precision = precision_of(layer)
        super().__init__(
            precision, requires_precision=precision != "exact" and head_dim_of(layer) > 0, in_layer=True
        )
        self.sparsity, self.rows = sparsity, rows
        self.joins: list[tuple[int, TextRows]] = []  # Each has the number of rows in all.

    @staticmethod
    def around(layer: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> LayerMode:
        sparsity = sparsity_now(layer)
        states: Any = arguments[0] if arguments else options.get("hidden_states")
        has_rows = sparsity is not None and isinstance(states, Tensor) and states.dim() == 3
        mode = LayerMode(layer, sparsity, states.shape[1] if has_rows else None)
        if not is_dynamo_compiling() and torch.is_grad_enabled():  # The layer may hold a checkpoint.
            mode.follow_checkpoints()
        return mode

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self.rows is not None and func in _CONCATENATIONS:
            self._note_join(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)

    def _note_join(self, tensors: Sequence[Tensor], dim: Any = 0, *, axis: Any = None, **_: Any) -> None:
        dim, rank = dim if axis is None else axis, tensors[0].dim()
        if rank < 3 or dim in (-1, rank - 1) or any(x.dim() != rank for x in tensors):
            return
        sizes = [x.shape[dim] for x in tensors]
        if sizes[0] == self.rows:
            self.joins.append((sum(sizes), TextRows(sum(sizes[1:]), is_first=False)))
        elif sizes[-1] == self.rows:
            self.joins.append((sum(sizes), TextRows(sum(sizes[:-1]), is_first=True)))

    def approximates(self) -> bool:
        return super().approximates() or self.sparsity is not None

    def serve(self, call: Arguments) -> Tensor:
        return serve(
            call, self.precision, None if self.sparsity is None else self._sparse(call, self.sparsity)
        )

    def _sparse(self, call: Arguments, sparsity: Sparsity) -> Sparse | None:
        queries, keys, mask = call.query.shape[-2], call.key.shape[-2], call.attn_mask
        joined = [text for total, text in self.joins if total == queries]
        text = joined[0] if joined else sparsity.text_rows
        if call.is_causal:
            reason: str | None = "a call is causal"
        elif queries != keys and (joined or sparsity.needs_text_rows):
            reason = TEXT_IN_KEYS
        else:
            reason = reason_to_be_exact(
                [call.query, call.key, call.value],
                takes_mask=mask is None or is_key_mask(mask, keys),
                knows_text=text is not None or not sparsity.needs_text_rows,
            )
        if reason is not None:
            stay_exact(reason)
            return None
        return Sparse(sparsity.share, None if text is None or queries != keys else text.among(queries))
