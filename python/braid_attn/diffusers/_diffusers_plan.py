"""Makes a plan from the one that a model has for diffusers' own context parallelism.

That plan says which tensors to split and gather. It names no sequences and lists no attention layers, so
those are inferred here. If an inference is wrong, a layer finds other rows than it expects, and raises.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from diffusers import ModelMixin
from torch.nn import Module

from ._paths import children_of, has_own_processor
from ._plan import AnyOrder, Gather, KeysOnly, OutputRules, Plan, Split, StockPlan

# Tensors are split by their own lengths. Only the sequences that layers and gathers refer to need a name.
_SEQUENCES = {"hidden_states": "image", "encoder_hidden_states": "text"}
_OTHER = "other"

_TEXT_ARGUMENT = re.compile("encoder_|txt_|text_")
_TEXT_BLOCKS = re.compile("refiner|embedder|text_|txt_")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Amendments:
    """What is known of one of diffusers' models beyond its plan. Rules replace those at the same place."""

    attention: Mapping[str, tuple[str, ...]]
    inputs: Mapping[str, Split] = dataclasses.field(default_factory=dict)  # Of the model itself.
    outputs: Mapping[str, OutputRules] = dataclasses.field(default_factory=dict)
    runs_every_layer: bool = True


_TIMESTEP = {"timestep": Split(_OTHER, optional=True)}  # Some pipelines pass one for each row.
_TABLE = Split(_OTHER, -2)
_WAN = _Amendments(attention={"blocks.*.attn1": ("image",)}, inputs=_TIMESTEP)
_MINIMAX_H3 = _Amendments(attention={"transformer_blocks.*.attn": ("image",)})

_AMENDMENTS = {
    "ChronoEditTransformer3DModel": _WAN,
    "Flux2Transformer2DModel": _Amendments(
        attention={
            "transformer_blocks.*.attn": ("text", "image"),
            "single_transformer_blocks.*.attn": ("text", "image"),
        },
        inputs={"img_ids": _TABLE, "txt_ids": _TABLE},
    ),
    "LTXVideoTransformer3DModel": _Amendments(
        attention={"transformer_blocks.*.attn1": ("image",)}, inputs=_TIMESTEP
    ),
    "LTX2VideoTransformer3DModel": _Amendments(  # The audio is short, and stays whole.
        attention={
            "transformer_blocks.*.attn1": ("image",),
            "transformer_blocks.*.video_to_audio_attn": KeysOnly(("image",)),
        },
        inputs={**_TIMESTEP, "video_keyframes_mask": Split(_OTHER, optional=True)},
        outputs={"rope": _TABLE, "cross_attn_rope": _TABLE},
        runs_every_layer=False,
    ),
    "MiniMaxH3ImageTransformer2DModel": _MINIMAX_H3,
    "MiniMaxH3Transformer3DModel": _MINIMAX_H3,
    "PAN2Transformer3DModel": _Amendments(
        attention={"context_refiner.*.attn": ("text",), "transformer_blocks.*.attn": ("image", "text")}
    ),
    "WanTransformer3DModel": _WAN,
}


def _split_of(name: str | None, rule: Any) -> Split:
    """diffusers leaves a tensor whole if it has other than the expected number of axes."""
    if name in _SEQUENCES:
        return Split(_SEQUENCES[name], rule.split_dim)
    return Split(_OTHER, rule.split_dim, optional=True, ndim=rule.expected_dims)


def _for_each_result(rules: Mapping[int, Split | Gather | None]) -> OutputRules:
    results = tuple(rules.get(index) for index in range(max(rules) + 1))
    return results[0] if len(results) == 1 and results[0] is not None else results


def _exists(model: Module, path: str) -> bool:
    """A plan may list more blocks than a model has."""
    block = re.match(r"(\w+)\.([1-9]\d*)\b", path)
    return block is None or block[2] in children_of(model.get_submodule(block[1]))


def _read_rules(
    model: Module, plan: Mapping[str, Any], *, splits_text: bool
) -> tuple[dict[str, dict[str, Split]], dict[str, OutputRules]]:
    inputs: dict[str, dict[str, Split]] = {}
    outputs: dict[str, OutputRules] = {}
    for path, rules in plan.items():
        if not _exists(model, path):
            continue
        if not isinstance(rules, Mapping):
            gathers = enumerate(rules if isinstance(rules, (list, tuple)) else [rules])
            outputs[path] = _for_each_result({n: x and Gather("image", x.gather_dim) for n, x in gathers})
            continue
        for key, rule in rules.items():
            if isinstance(rule, (list, tuple)):
                raise NotImplementedError(
                    f"model: its _cp_plan has a list of rules for {key} of {path!r}; expected one rule, or a "
                    "plan given to register_plan"
                )
            if not rule.split_output and (splits_text or not _TEXT_ARGUMENT.match(key)):
                inputs.setdefault(path, {})[key] = _split_of(key, rule)
        if results := {key: _split_of(None, rule) for key, rule in rules.items() if rule.split_output}:
            outputs[path] = _for_each_result(results)
    return inputs, outputs


def _layers_of(model: Module) -> dict[str, Module]:
    """One attention layer for each pattern, such as ``blocks.*.attn``, which leaves out torch's wrappers."""
    return {
        ".".join("*" if step.isdigit() else step for step in path.split(".") if step[:1] != "_"): module
        for path, module in model.named_modules()
        if has_own_processor(module)
    }


def is_cross_attention(pattern: str, layer: Module) -> bool:
    return bool(vars(layer).get("is_cross_attention")) or pattern.endswith(".attn2")


def _infer_attention(
    layers: dict[str, Module], inputs: dict[str, dict[str, Split]]
) -> dict[str, tuple[str, ...]]:
    """Cross-attention needs no other rank, as its text stays whole. Nor do layers before the first split."""
    is_joint = any("encoder_hidden_states" in splits for splits in inputs.values())
    of_model, attention = inputs.get("", {}), dict[str, tuple[str, ...]]()
    for pattern, layer in layers.items():
        if is_cross_attention(pattern, layer):
            continue
        if not _TEXT_BLOCKS.search(pattern):
            attention[pattern] = AnyOrder(("text", "image")) if is_joint else ("image",)
        elif "encoder_hidden_states" in of_model:
            attention[pattern] = ("text",)
        elif "hidden_states" in of_model:
            attention[pattern] = ("image",)
    return attention


def plan_from_diffusers(model: object) -> Plan | None:
    """None if the model has no plan of diffusers'."""
    if not isinstance(model, ModelMixin) or not (theirs := getattr(model, "_cp_plan", None)):
        return None
    if getattr(model, "config", {}).get("is_amplify_history"):
        raise NotImplementedError(
            "model: has is_amplify_history, which finds the history among all rows; expected False"
        )
    layers = _layers_of(model)
    splits_text = not any(is_cross_attention(*item) for item in layers.items())
    inputs, outputs = _read_rules(model, theirs, splits_text=splits_text)
    names = (kind.__name__ for kind in type(model).__mro__)
    known = next((_AMENDMENTS[name] for name in names if name in _AMENDMENTS), None)
    if known is None:
        attention = _infer_attention(layers, inputs)
        if not attention:
            raise NotImplementedError(
                f"model: {type(model).__name__} has a _cp_plan, but no layer of self-attention with a "
                "processor; expected one, or a plan given to register_plan"
            )
        return Plan(attention=attention, inputs=inputs, outputs=outputs)
    inputs[""] = inputs.get("", {}) | dict(known.inputs)
    kind = StockPlan if known.runs_every_layer else Plan
    return kind(attention=known.attention, inputs=inputs, outputs={**outputs, **known.outputs})
