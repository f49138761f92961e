"""Where a model puts the text, in layers that are given text and image as one sequence."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class TextRows(NamedTuple):
    length: int
    is_first: bool

    def among(self, rows: int) -> slice:
        length = min(self.length, rows)
        return slice(0, length) if self.is_first else slice(rows - length, rows)


class TextRule(NamedTuple):
    argument: str  # Of the model's forward.
    locate: Callable[[Any], TextRows]


def _prompt_first(states: Tensor) -> TextRows:
    return TextRows(states.shape[1], is_first=True)


def _registers_and_prompt_first(states: Tensor) -> TextRows:
    return TextRows(8 + states.shape[1], is_first=True)


def _indexed_first(indices: Tensor) -> TextRows:
    return TextRows(indices.shape[0], is_first=True)


def _padded_rows(caption: Tensor) -> int:
    return -(-caption.shape[0] // 32) * 32


def _z_image_captions(samples: list[Any]) -> TextRows:
    """A sample has one caption, behind its image, or a list of them, in front of its images."""
    if isinstance(samples[0], list):
        return TextRows(max([sum([_padded_rows(x) for x in each]) for each in samples]), is_first=True)
    return TextRows(max([_padded_rows(x) for x in samples]), is_first=False)


_PROMPT_FIRST = TextRule("encoder_hidden_states", _prompt_first)

_RULES = {
    "AuraFlowTransformer2DModel": TextRule("encoder_hidden_states", _registers_and_prompt_first),
    "BriaFiboTransformer2DModel": _PROMPT_FIRST,
    "BriaTransformer2DModel": _PROMPT_FIRST,
    "ChromaTransformer2DModel": _PROMPT_FIRST,
    "Flux2Transformer2DModel": _PROMPT_FIRST,
    "Flux3Transformer2DModel": _PROMPT_FIRST,
    "FluxControlNetModel": _PROMPT_FIRST,
    "FluxMultiControlNetModel": _PROMPT_FIRST,
    "FluxTransformer2DModel": _PROMPT_FIRST,
    "Krea2Transformer2DModel": _PROMPT_FIRST,
    "LongCatImageTransformer2DModel": _PROMPT_FIRST,
    "OvisImageTransformer2DModel": _PROMPT_FIRST,
    "MiniMaxH3ImageTransformer2DModel": TextRule("text_indices", _indexed_first),
    "MiniMaxH3Transformer3DModel": TextRule("text_indices", _indexed_first),
    "ZImageControlNetModel": TextRule("cap_feats", _z_image_captions),
    "ZImageTransformer2DModel": TextRule("cap_feats", _z_image_captions),
}


def text_rule_for(model: object) -> TextRule | None:
    """A subclass has the rule of its base."""
    return next((_RULES[kind.__name__] for kind in type(model).__mro__ if kind.__name__ in _RULES), None)
