"""Maps the processors of diffusers and Nunchaku to the fused ones that replace them."""

from . import _models
from ._processor import FusedProcessor

# By the processor that each replaces. Those are named and not imported, since not all are in every release.
# diffusers reuses names for other code, so its own come with their module.
_STOCK = "diffusers.models.transformers.transformer_"
_PROCESSORS: dict[str, type[FusedProcessor]] = {
    f"{_STOCK}flux.FluxAttnProcessor": _models.FluxProcessor,
    f"{_STOCK}flux2.Flux2AttnProcessor": _models.Flux2Processor,
    f"{_STOCK}flux2.Flux2ParallelSelfAttnProcessor": _models.Flux2SingleProcessor,
    f"{_STOCK}qwenimage.QwenDoubleStreamAttnProcessor2_0": _models.QwenImageProcessor,
    f"{_STOCK}z_image.ZSingleStreamAttnProcessor": _models.ZImageProcessor,
    "diffusers.models.controlnets.controlnet_z_image.ZSingleStreamAttnProcessor": _models.ZImageProcessor,
    f"{_STOCK}hunyuan_video.HunyuanVideoAttnProcessor2_0": _models.HunyuanProcessor,
    f"{_STOCK}hunyuan_video15.HunyuanVideo15AttnProcessor2_0": _models.HunyuanVideo15Processor,
    f"{_STOCK}hunyuanimage.HunyuanImageAttnProcessor": _models.HunyuanProcessor,
    f"{_STOCK}wan.WanAttnProcessor": _models.WanProcessor,
    f"{_STOCK}minimax_h3.MiniMaxH3AttnProcessor": _models.MiniMaxH3Processor,
    f"{_STOCK}minimax_h3_image.MiniMaxH3ImageAttnProcessor": _models.MiniMaxH3Processor,
    f"{_STOCK}wan_animate.WanAttnProcessor": _models.WanProcessor,
    f"{_STOCK}chronoedit.WanAttnProcessor": _models.WanProcessor,
    f"{_STOCK}skyreels_v2.SkyReelsV2AttnProcessor": _models.WanProcessor,
    f"{_STOCK}flux3.Flux3AttnProcessor": _models.Flux3Processor,
    f"{_STOCK}qwenimage21.QwenImage21AttnProcessor": _models.QwenImage21Processor,
    f"{_STOCK}ltx.LTXVideoAttnProcessor": _models.LTXProcessor,
    f"{_STOCK}ltx2.LTX2AudioVideoAttnProcessor": _models.LTX2Processor,
    f"{_STOCK}ltx2.LTX2PerturbedAttnProcessor": _models.LTX2PerturbedProcessor,
    f"{_STOCK}kandinsky.Kandinsky5AttnProcessor": _models.Kandinsky5Processor,
    f"{_STOCK}kandinsky6.Kandinsky6AttnProcessor": _models.Kandinsky6Processor,
    f"{_STOCK}cosmos.CosmosAttnProcessor2_0": _models.CosmosProcessor,
    "diffusers.models.attention_processor.JointAttnProcessor2_0": _models.SD3Processor,
    "diffusers.models.attention_processor.CogVideoXAttnProcessor2_0": _models.CogVideoXProcessor,
    "NunchakuFluxFA2Processor": _models.NunchakuFluxProcessor,
    "NunchakuFluxFP16AttnProcessor": _models.NunchakuFluxProcessor,
    "NunchakuQwenImageNaiveFA2Processor": _models.NunchakuQwenImageProcessor,
    "NunchakuZSingleStreamAttnProcessor": _models.NunchakuZImageProcessor,
}


def fused_processor_for(processor: object) -> FusedProcessor | None:
    """The fused replacement, or None. A subclass gets none, since it may behave differently."""
    kind = type(processor)
    fused = _PROCESSORS.get(f"{kind.__module__}.{kind.__name__}") or _PROCESSORS.get(kind.__name__)
    return None if fused is None else fused(processor)
