"""Keeps a layer on Braid, by giving it a subclass of its class, as torch's parametrizations do.

A hook would not do. None sees a processor being installed, and none ends a mode after an interrupt.
"""

import functools
from typing import Any

from torch.nn import Module

from ._detection import AttentionFinder
from ._mode import LayerMode
from ._substitution import substitute

_ENABLED = "_braid_enabled"


class EnabledLayer:
    _braid_enabled: bool = True
    _braid_classes: tuple[type, type]  # The mixin and the layer's own class.

    @classmethod
    def _braid_subclass(cls, stock: type, members: dict[str, Any]) -> type:
        subclass: type = type(stock)(stock.__name__, (cls, stock), members)
        return subclass

    def __reduce_ex__(self, protocol: Any) -> Any:
        """pickle would look this class up by its name, and find the layer's own."""
        recipe = super().__reduce_ex__(max(protocol, 2))
        return (_new_layer, self._braid_classes, *recipe[2:]) if _is_generated(type(self)) else recipe


class _WithProcessor(EnabledLayer):
    """Any processor that it is given runs on Braid."""

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name == "processor" and self._braid_enabled:
            value = substitute(self, value, AttentionFinder())
        super().__setattr__(name, value)


class _WithoutProcessor(EnabledLayer):
    """This wraps the call and not ``forward``, which the hooks of diffusers and accelerate hold on to."""

    def __call__(self: Any, *arguments: Any, **options: Any) -> Any:
        call = super().__call__  # type: ignore[misc]
        if not self._braid_enabled:
            return call(*arguments, **options)
        with LayerMode.around(self, arguments, options):
            return call(*arguments, **options)


@functools.cache
def _enabled_class(mixin: Any, stock: type) -> type:
    """Libraries find layers by the names of their classes, so those stay."""
    members = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    enabled: type = mixin._braid_subclass(stock, members | {"_braid_classes": (mixin, stock)})
    return enabled


def _is_generated(kind: type) -> bool:
    return "_braid_classes" in vars(kind)


def _new_layer(mixin: type, stock: type) -> object:
    return object.__new__(_enabled_class(mixin, stock))


def stock_class_of(layer: Any) -> type[Module]:
    kind: type[Module] = layer._braid_classes[1] if _is_generated(type(layer)) else type(layer)
    return kind


def adopt_as(layer: Module, mixin: type) -> None:
    vars(layer).pop(_ENABLED, None)
    if not isinstance(layer, EnabledLayer):
        stock: type = type(layer)
        layer.__class__ = _enabled_class(mixin, stock)


def adopt(layer: Module, *, with_processor: bool) -> None:
    adopt_as(layer, _WithProcessor if with_processor else _WithoutProcessor)


def release(layer: Module) -> None:
    if _is_generated(type(layer)):
        layer.__class__ = stock_class_of(layer)
    elif isinstance(layer, EnabledLayer):  # FSDP or a parametrization has since derived a class from it.
        vars(layer)[_ENABLED] = False
