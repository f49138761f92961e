"""The nodes' inputs and outputs. ComfyUI's module ``nodes`` is imported late, since only ComfyUI has it."""

from functools import partial
from typing import Any

from torch import Tensor

from .._checks import PRECISIONS
from ._compare import BASELINES, Latent, compare
from ._patch import Patch, with_braid
from ._settings import Settings

_DEFAULTS = Settings()


def _share(default: float, least: float, tooltip: str) -> tuple[str, dict[str, Any]]:
    return "FLOAT", {"default": default, "min": least, "max": 1.0, "step": 0.01, "tooltip": tooltip}


class BraidAttention:
    CATEGORY = "Braid"
    DESCRIPTION = (
        "Runs this model's attention on Braid. The defaults are exact. "
        "8 bits and sparsity trade accuracy for speed, on videos and large pictures."
    )
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("The model on Braid, for any sampler. The input model is unchanged.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        precision = (
            "8bit is faster on long sequences, and errs by a few percent in each layer. "
            "Short calls, float32 and the CPU run exactly."
        )
        sparse = (
            "The share of attention that is computed exactly; the rest is estimated. 1 is exact, and "
            "lower is faster. Try 0.2 for video. Text and the first block are never sparse, and nor is a "
            "picture of under 8192 tokens."
        )
        exact_steps = (
            "The share of each sampler's steps that run first, with neither 8 bits nor sparsity. "
            "Early steps set the composition."
        )
        return {
            "required": {
                "model": (
                    "MODEL",
                    {"tooltip": "The diffusion model, before or after LoRAs and other patches."},
                ),
                "precision": (list(PRECISIONS), {"default": _DEFAULTS.precision, "tooltip": precision}),
                "sparse": _share(_DEFAULTS.sparse, 0.01, sparse),
                "exact_steps": _share(_DEFAULTS.exact_steps, 0.0, exact_steps),
            }
        }

    def patch(self, model: Any, **settings: Any) -> tuple[Any]:
        return (with_braid(model, Patch(Settings(**settings))),)


class BraidCompare:
    CATEGORY = "Braid"
    DESCRIPTION = (
        "A KSampler that samples twice from the same noise: with the settings of the model's Braid Attention "
        "node, and with a baseline. It shows how attention ran, the time gained and the accuracy lost."
    )
    FUNCTION = "compare"
    OUTPUT_NODE = True
    RETURN_TYPES = "LATENT", "LATENT", "STRING"
    RETURN_NAMES = "latent", "baseline_latent", "report"
    OUTPUT_TOOLTIPS = (
        "The result with the settings of the Braid Attention node.",
        "The baseline's result.",
        "The text that this node shows.",
    )

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        import nodes

        baseline = (
            "exact is Braid's exact attention, and stock is the model without Braid. "
            "Exact settings are always compared with stock."
        )
        return {
            "required": {
                **nodes.KSampler.INPUT_TYPES()["required"],
                "model": ("MODEL", {"tooltip": "A model that has come through a Braid Attention node."}),
                "baseline": (list(BASELINES), {"default": BASELINES[0], "tooltip": baseline}),
            },
            "optional": {"vae": ("VAE", {"tooltip": "With a VAE, the decoded pictures are compared too."})},
        }

    def compare(self, model: Any, baseline: str, vae: Any = None, **sampling: Any) -> dict[str, Any]:
        import nodes

        def sample(clone: Any, **changes: Any) -> Latent:
            latent: Latent = nodes.KSampler().sample(clone, **sampling | changes)[0]
            return latent

        def decode(latent: Latent) -> Tensor:
            pictures: Tensor = nodes.VAEDecode().decode(vae, latent)[0]
            return pictures

        found = compare(
            model,
            baseline,
            sample=sample,
            warm_up=partial(sample, steps=1, sampler_name="euler", scheduler="simple"),
            decode=None if vae is None else decode,
        )
        return {"ui": {"text": [found.report]}, "result": (found.latent, found.baseline_latent, found.report)}


NODE_CLASS_MAPPINGS = {"BraidAttention": BraidAttention, "BraidCompare": BraidCompare}
NODE_DISPLAY_NAME_MAPPINGS = {"BraidAttention": "Braid Attention", "BraidCompare": "Braid Compare"}
