"""Gives a block, an output layer or a model a class whose ``forward`` is fused."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.compiler import is_compiling
from torch.nn import Module

from ..._torch_compat import disable_dynamo
from .._alias import alias_of
from .._layer import EnabledLayer
from .._replay._cache import replay_or_run
from ._call import inlined_in_model, run_block
from ._epilogue_mode import EpilogueMode, gains_from_epilogues
from ._models import COMPILED_WITH_EPILOGUES, name_of
from ._module_view import Inlined


@disable_dynamo
def _call_block(stock: type[Module], block: Module, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    run = functools.partial(run_block, stock, block, arguments, options)
    return replay_or_run(block, run, (arguments, options))


def _fused_forward(stock: type[Module]) -> Callable[..., Any]:
    # Dynamo cannot read the attributes of a class that is allowed in its graphs, as diffusers' blocks are.
    heir: Any = type(stock.__name__, (stock,), {})
    has_epilogues = name_of(stock) in COMPILED_WITH_EPILOGUES

    def forward(self: Module, *arguments: Any, **options: Any) -> Any:
        # The compiler fuses row-wise work by itself. A hook may hold on to this method after `disable`.
        is_enabled = getattr(self, "_braid_enabled", False)
        if is_enabled and not is_compiling():
            return _call_block(stock, self, arguments, options)
        if is_enabled and has_epilogues and gains_from_epilogues(self, (*arguments, *options.values())):
            with EpilogueMode():
                return heir.forward(self, *arguments, **options)
        return heir.forward(self, *arguments, **options)

    forward.__code__ = (
        forward.__code__.replace()
    )  # The compiler limits the recompilations of each code object.
    return functools.wraps(stock.forward)(forward)  # Caches read its signature.


class FusedBlock(EnabledLayer):
    """Its classes equal the stock ones, which diffusers' caches and guiders look up in tables."""

    @classmethod
    def _braid_subclass(cls, stock: type, members: dict[str, Any]) -> type:
        forward = _fused_forward(stock)

        def inlined(self: Module, arguments: Iterable[object]) -> Inlined | None:
            is_unchanged = type(self).forward is forward and type(self).__call__ is Module.__call__
            return inlined_in_model(stock, self, arguments) if is_unchanged else None

        return alias_of(
            stock, stock.__name__, (cls, stock), members | {"forward": forward, "_braid_inlined": inlined}
        )
