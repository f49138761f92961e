"""Makes FlashAttention's imports resolve to Braid."""

import importlib.metadata
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import flash_attn, flash_attn_interface, vllm_flash_attn3
from .flash_attn import bert_padding, layers

_MODULES = {
    "flash_attn": flash_attn,
    "flash_attn.bert_padding": bert_padding,
    "flash_attn.flash_attn_interface": flash_attn.flash_attn_interface,
    "flash_attn.layers": layers,
    "flash_attn.layers.rotary": layers.rotary,
    "flash_attn_3": flash_attn_interface,
    "flash_attn_3.flash_attn_interface": flash_attn_interface,
    "flash_attn_interface": flash_attn_interface,
    "vllm_flash_attn3": vllm_flash_attn3,
}
_VERSIONS = {"flash_attn": flash_attn.__version__, "flash_attn_3": "3.0.0"}

# These look for FlashAttention once, when they are imported.
_EARLY_LOOKERS = ("diffusers",)


class _Distribution(importlib.metadata.Distribution):
    """Libraries ask the package metadata for FlashAttention's version before they import it."""

    def __init__(self, package: str) -> None:
        self._files = {
            "METADATA": f"Name: {package}\nVersion: {_VERSIONS[package]}\n",
            "top_level.txt": package,
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / str(path)


class _Finder(importlib.metadata.DistributionFinder):
    def find_spec(self, *_: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        wanted = getattr(context, "name", None)
        for package in _VERSIONS:
            if wanted is None or wanted.lower().replace("-", "_") == package:
                yield _Distribution(package)


_FINDER = _Finder()


def install() -> None:
    """In this process, makes ``flash_attn``, ``flash_attn_interface`` and ``vllm_flash_attn3`` Braid's.

    Call it before importing the code that uses them. It warns if it can see that it came too late.
    """
    if _FINDER in sys.meta_path:
        return
    theirs = [name for name in sys.modules if name.partition(".")[0] in _MODULES]
    early = [name for name in (*_MODULES, *_EARLY_LOOKERS) if "." not in name and sys.modules.get(name)]
    if early:
        warnings.warn(
            f"braid.compat.install came after the import of {', '.join(early)}; "
            "what was imported or looked up by then does not change",
            stacklevel=2,
        )
    for name in theirs:
        del sys.modules[name]
    sys.modules.update(_MODULES)
    sys.meta_path.insert(0, _FINDER)
