"""Braid: exact joint attention for diffusion transformers. Tensors are ``[B, S, H, D]``."""

import importlib as _importlib
import typing as _typing

from ._attention import Stream, attention, joint_attention
from ._native import build_info as _build_info
from ._rowwise import merge, norm_rope
from ._transforms import LayerNorm, RMSNorm, Rope

__version__: str = _build_info()[0]
__all__ = ["LayerNorm", "RMSNorm", "Rope", "Stream", "attention", "joint_attention", "merge", "norm_rope"]

if _typing.TYPE_CHECKING:
    from . import diffusers as diffusers
else:

    def __getattr__(name: str) -> _typing.Any:
        if name == "diffusers":
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
