"""The rule of Braid's ops under ``torch.vmap``.

The mapped axis is folded into the samples, or for a packed batch into the heads, so the op runs once. Only if
a tensor that all samples share is mapped, or gets a gradient, does the op run once for each entry.

Within this file, every tensor has a new first axis: the mapped one, or else one of length 1.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._encoding import TABLES_EACH
from .._torch_compat import OpOverload, argument_names, pytree
from .autograd import Arguments, tensors_in

_WITH_HEADS = "q", "k", "v", "tangents", "outs", "lses", "out_gradients", "lse_gradients"
_INDEXED = "shift", "scale", "gate"
_RANK_WITHOUT_SAMPLES = {"tables": 2, "shifts": 2, "index": 1}


def _map_tensors(change: Callable[[Tensor], Any], arguments: Any) -> Any:
    return pytree.tree_map_only(Tensor, change, arguments)


def _entry(arguments: Arguments, index: int) -> Arguments:
    entry: Arguments = _map_tensors(lambda x: x[index if x.shape[0] > 1 else 0], arguments)
    return entry


def _shapes_of_results(allocate: Callable[..., Any], arguments: Arguments) -> list[torch.Size]:
    on_meta = _map_tensors(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), arguments)
    return [x.shape for x in pytree.tree_leaves(allocate(*on_meta))]


class _Folding:
    """Turns the arguments of ``size`` calls into those of one, and its results into theirs."""

    def __init__(self, size: int, arguments: Mapping[str, Any]) -> None:
        self.size, self.arguments = size, arguments
        self.samples = tensors_in(tuple(arguments.values()))[0].shape[1]
        self.is_packed = arguments.get("cu_seqlens_q") is not None

    def _is_shared(self, name: str, index: int) -> bool:
        """Whether this item of the argument has no axis to fold into."""
        if self.is_packed:
            return name not in _WITH_HEADS
        if name in _INDEXED:
            return self.arguments["index"] is not None
        return name == "ranges" or (name == "tables" and index % TABLES_EACH < 2)

    def is_possible(self) -> bool:
        return not any(
            isinstance(x, Tensor) and x.shape[0] != 1 and self._is_shared(name, index)
            for name, value in self.arguments.items()
            for index, x in enumerate(value if isinstance(value, list) else [value])
        )

    def _fold(self, name: str, x: Any, index: int = 0) -> Any:
        if isinstance(x, list):
            items = [self._fold(name, item, index) for index, item in enumerate(x)]
            return items * self.size if name == "ranges" and len(items) > 1 else items
        if not isinstance(x, Tensor):
            return x
        if self._is_shared(name, index):
            return x[0]
        if self.is_packed:
            return x.expand(self.size, *x.shape[1:]).movedim(0, -3).flatten(-3, -2)
        if x.dim() - 1 == _RANK_WITHOUT_SAMPLES.get(name):
            x = x[:, None]
        return x.expand(self.size, self.samples, *x.shape[2:]).flatten(0, 1)

    def folded(self) -> Arguments:
        return tuple(self._fold(name, value) for name, value in self.arguments.items())

    def unfold(self, result: Tensor, shape: torch.Size) -> Tensor:
        """``shape`` is the result's in one call. The gradient of a tensor that broadcasts is summed to it."""
        if self.is_packed:
            return torch.unflatten(result, -2, (self.size, shape[-2])).movedim(-3, 0)
        return torch.unflatten(result, 0, (self.size, self.samples)).sum_to_size(self.size, *shape)


def batching_rule(op: OpOverload, allocate: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    names = argument_names(op)

    def run(size: int, arguments: Arguments) -> Any:
        folding = _Folding(size, dict(zip(names, arguments, strict=False)))
        if folding.is_possible():
            folded = folding.folded()
            one_call = _map_tensors(lambda x: x.new_empty(()).expand(x.shape[1:]), arguments)
            shapes = _shapes_of_results(allocate, one_call)
            # A result that folding does not lengthen is a sum over all samples.
            if all(map(torch.Size.__ne__, shapes, _shapes_of_results(allocate, folded))):
                results, structure = pytree.tree_flatten(op(*folded))
                return pytree.tree_unflatten(list(map(folding.unfold, results, shapes)), structure)
        calls = [op(*_entry(arguments, index)) for index in range(size)]
        return pytree.tree_map(lambda *results: torch.stack(results), *calls)

    def with_first_axis(x: Any, axis: int | None) -> Any:
        if not isinstance(x, Tensor):
            return x
        return x[None] if axis is None else x.movedim(axis, 0)

    def rule(info: Any, axes: Arguments, *arguments: Any) -> tuple[Any, Any]:
        return run(info.batch_size, pytree.tree_map(with_first_axis, arguments, tuple(axes))), 0

    return rule
