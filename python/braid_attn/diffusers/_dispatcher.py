"""Divides processors that Braid does not know among ranks, as a backend of diffusers' dispatcher.

diffusers has no public way to add a backend. This file has the private names of its dispatcher and hooks.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

from diffusers.models import attention_dispatch
from torch import Tensor

from .._attention import attention
from .._interception import intercepting_tensor
from .._stream import Stream
from ._sharding import JointRows
from ._sparsity import Sparsity, sparse_rows

_SETTINGS = ("_attention_backend", "_parallel_config")


class HasDispatcherSettings:
    """diffusers sets these on the processors that have them. The backend is for the one that is replaced."""

    replaced: Any
    _parallel_config = None

    @property
    def _attention_backend(self) -> Any:
        return getattr(self.replaced, _SETTINGS[0], None)

    @_attention_backend.setter
    def _attention_backend(self, backend: Any) -> None:
        setattr(self.replaced, _SETTINGS[0], backend)


def uses_diffusers_parallelism(processor: Any) -> bool:
    return getattr(processor, "_parallel_config", None) is not None


# diffusers' hooks that would go wrong without an error.
_NEED_ALL_ROWS = {
    "SmoothedEnergyGuidanceHook": "smoothed-energy guidance, which would blur each rank's queries apart",
}


def diffusers_hooks_in(states: Iterable[dict[str, Any]]) -> list[Any]:
    """``states`` are the ``vars`` of modules."""
    registries = [state["_diffusers_hook"] for state in states if "_diffusers_hook" in state]
    return [hook for registry in registries for hook in registry.hooks.values()]


def refuse_hooks_that_need_all_rows(hooks: Iterable[Any]) -> None:
    for hook in hooks:
        if getattr(hook, "skip_attention_scores", False):
            raise NotImplementedError(
                "model: has perturbed-attention guidance, which works only on torch's own attention; "
                "remove it"
            )
        if reason := _NEED_ALL_ROWS.get(type(hook).__name__):
            raise NotImplementedError(f"model: has {reason}; remove it")


def refuse_interception(reason: str) -> NoReturn:
    raise NotImplementedError(
        f"model: is parallelized, so only Braid can run its attention, but {reason}; "
        "expected no other library to act on scaled_dot_product_attention"
    )


def native_backend() -> Any:
    """The function that the dispatcher calls by default."""
    return attention_dispatch._AttentionBackendRegistry._backends[
        attention_dispatch.AttentionBackendName.NATIVE
    ]


def broadcastable(mask: Tensor | None, samples: int) -> Tensor | None:
    """To the dispatcher, a matrix with a row for each sample is ``[B, Sk]``. Others are ``[Sq, Sk]``."""
    if mask is None or mask.dim() == 4:
        return mask
    return (
        mask[:, None, None] if mask.dim() == 2 and len(mask) == samples else mask[(None,) * (4 - mask.dim())]
    )


def chosen_backend(processor: Any) -> str | None:
    """The name of the backend that a processor has been given, unless that is the native one."""
    backend = getattr(processor, _SETTINGS[0], None)
    name = getattr(backend, "value", backend)
    return name if isinstance(name, str) and name != "native" else None


def can_dispatch(processor: Any) -> bool:
    return hasattr(processor, _SETTINGS[0])


def native_backend_setting() -> dict[str, property]:
    """A property that selects diffusers' native backend whatever is set, except under a `BackendOverride`."""
    name, config = _SETTINGS
    native = attention_dispatch.AttentionBackendName.NATIVE

    def read(processor: Any) -> Any:
        return _BACKEND if isinstance(getattr(processor, config, None), BackendOverride) else native

    def write(processor: Any, backend: Any) -> None:
        vars(processor)[name] = backend

    return {name: property(read, write)}


@dataclass
class BackendOverride:
    """Sends a processor's dispatched attention to Braid. It lasts one call, as layers share processors."""

    rows: JointRows
    processor: Any
    precision: str
    sparsity: Sparsity | None
    saved: dict[str, Any]
    was_used: bool = False

    @classmethod
    def begin(
        cls, rows: JointRows, processor: Any, precision: str, sparsity: Sparsity | None
    ) -> BackendOverride:
        settings = vars(processor)
        override = cls(
            rows,
            processor,
            precision,
            sparsity,
            {name: settings[name] for name in _SETTINGS if name in settings},
        )
        settings.update(zip(_SETTINGS, (_BACKEND, override), strict=True))
        return override

    def is_past_joint_attention(self) -> bool:
        """An IP-Adapter next attends to its image prompts, and passes the parallel config for those too."""
        return self.was_used and type(self.processor).__name__ == "FluxIPAdapterAttnProcessor"

    def end(self) -> None:
        settings = vars(self.processor)
        for name in _SETTINGS:
            del settings[name]
        settings.update(self.saved)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: BackendOverride | None = None,
) -> Tensor:
    """The dispatcher drops the arguments that are not named here."""
    for name, given in (("dropout_p", dropout_p), ("is_causal", is_causal), ("return_lse", return_lse)):
        if given:
            raise NotImplementedError(f"{name}: got {given}, which a parallelized layer does not take")
    if reason := intercepting_tensor((query, key, value, attn_mask)):
        refuse_interception(reason)
    attn_mask = broadcastable(attn_mask, len(query))
    precision = "exact" if _parallel_config is None else _parallel_config.precision
    if _parallel_config is None or _parallel_config.is_past_joint_attention():  # Every rank has these keys.
        return attention(query, key, value, mask=attn_mask, scale=scale, precision=precision)
    _parallel_config.was_used = True
    rows, streams = _parallel_config.rows, [Stream(query, key, value)]
    sparse = sparse_rows(_parallel_config.sparsity, rows, streams)
    return rows.attend(streams, attn_mask, scale=scale, precision=precision, sparse=sparse)[0]


def _new_backend_name() -> Any:
    name: Any = str.__new__(attention_dispatch.AttentionBackendName, "braid")
    name._name_, name._value_ = "BRAID", "braid"
    return name


_BACKEND = _new_backend_name()


def register_backend() -> None:
    """This comes before any layer runs, since torch.compile cannot trace it."""
    attention_dispatch.AttentionBackendName._value2member_map_["braid"] = _BACKEND
    attention_dispatch._AttentionBackendRegistry.register(_BACKEND, supports_context_parallel=True)(_attend)
