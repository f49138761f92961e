"""The models that run at each step of a pipeline, and the roles of their attention layers."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from diffusers import ModelMixin
from torch.nn import Module

from ._paths import signature_of
from ._text_rows import text_rule_for

_DENOISER = re.compile("transformer|unet|controlnet")
_CROSS_ATTENTION = re.compile("attn2$|cross|_to_")
_BEFORE_THE_BLOCKS = re.compile("refiner|embedder|text_|txt_")
_TEXT_ARGUMENT = re.compile("encoder_hidden_states|text|cap_feats|prompt|context|input_ids")
_BLOCK = re.compile(r"(.*?)(?:^|\.)(\d+)(?:\.|$)")  # The path of a list of blocks, and an index in it.


def _is_cross_attention(layer: Module, path: str) -> bool:
    stated = vars(layer).get("is_cross_attention")
    return bool(_CROSS_ATTENTION.search(path) if stated is None else stated)


@dataclass(frozen=True)
class Denoiser:
    """A model of a pipeline, or a bare model."""

    outermost: Module
    model: Module  # The same, or what it wraps for torch.compile, PEFT or the like.
    layers: dict[str, Any]  # By their paths within the outermost module.
    prefix: str  # What the report puts before those paths.

    @classmethod
    def of(cls, outermost: Module, name: str, layers: dict[str, Any]) -> Denoiser | None:
        """None for an autoencoder or a text encoder. ``layers`` go by their paths in the report."""
        model = next((each for each in outermost.modules() if isinstance(each, ModelMixin)), outermost)
        if name and not _DENOISER.search(name) and "timestep" not in signature_of(model)[1]:
            return None
        prefix = f"{name}." if name else ""
        own = {path.removeprefix(prefix): layer for path, layer in layers.items() if path.startswith(prefix)}
        return cls(outermost, model, own, prefix)

    def exact_by_default(self) -> dict[str, str]:
        """Why a layer stays exact when all are given one share, by its path.

        Each list of blocks begins with an exact one, except single-stream blocks that follow others.
        """
        reasons = {}
        first_blocks: dict[str, str | None] = {}
        for path, layer in self.layers.items():
            block = _BLOCK.match(path)
            stack, index = block.groups() if block else (path, "")
            if _is_cross_attention(layer, path):
                reasons[path] = "it is cross-attention"
            elif _BEFORE_THE_BLOCKS.search(stack):
                reasons[path] = "it comes before the first block"
            elif (
                first_blocks.setdefault(stack, None if first_blocks and "single" in stack else index) == index
            ):
                reasons[path] = "it is in the first block"
        return reasons

    def joins_text(self) -> bool:
        """Whether it takes text, and has no cross-attention for it."""
        return any(map(_TEXT_ARGUMENT.search, signature_of(self.model)[1])) and not any(
            _is_cross_attention(layer, path) for path, layer in self.layers.items()
        )

    def block_of(self, path: str) -> Module:
        return self.outermost.get_submodule(path.rpartition(".")[0])

    def may_locate_text(self, path: str) -> bool:
        """Whether there is a rule for the model, or the layer's block is given the text apart."""
        return text_rule_for(self.model) is not None or any(
            map(_TEXT_ARGUMENT.search, signature_of(self.block_of(path))[1])
        )
