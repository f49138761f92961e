"""What the ops' forward-mode rules share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch_compat import is_mapped_by_autograd, pytree
from .autograd import Arguments, Derivative, TangentRule, tensors_in
from .duals import make_dual, unpack
from .registration import register


def _copy(x: Tensor, _sources: list[Tensor], dtype: torch.dtype) -> Tensor:
    return x.to(dtype, memory_format=torch.contiguous_format, copy=True)


# A copy of x that depends on `sources`, and has no derivative. Differentiating a tangent therefore raises,
# at whichever level of torch.func or autograd it is tried.
_tangent = register(
    "tangent(Tensor x, Tensor[] sources, ScalarType dtype) -> Tensor",
    _copy,
    _copy,
    Derivative(unread=("x", "sources")),
)
torch.library.register_vmap(_tangent, lambda _, axes, *arguments: (_tangent(*arguments), axes[0]))


def tangent_of(x: Tensor | None) -> Tensor | None:
    tangent = None if x is None else unpack(x)[1]
    if tangent is not None and is_mapped_by_autograd(tangent):
        raise NotImplementedError("vectorize: Braid takes it only in reverse mode; use torch.func.jacfwd")
    return None if tangent is None else tangent.detach()


def without_tangents(arguments: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda x: unpack(x)[0], arguments)


def with_tangents(
    results: Sequence[Tensor], tangents: Sequence[Tensor | None], arguments: Arguments
) -> list[Tensor]:
    """Makes dual tensors of the results of an op on these dual ``arguments``."""
    sources = [part for x in tensors_in(arguments) for part in unpack(x) if part is not None]
    return [
        result if tangent is None else make_dual(result, _tangent(tangent, sources, result.dtype))
        for result, tangent in zip(results, tangents, strict=True)
    ]


def tangents_by(definition: Callable[..., Any]) -> TangentRule:
    """The rule that takes the results from the op, and their tangents from its definition in torch's ops."""

    def rule(run: Callable[..., Any], arguments: Arguments) -> Any:
        results, structure = pytree.tree_flatten(run(*without_tangents(arguments)))
        with torch.no_grad():
            tangents = list(map(tangent_of, pytree.tree_leaves(definition(*arguments))))
        return pytree.tree_unflatten(with_tangents(results, tangents, arguments), structure)

    return rule
