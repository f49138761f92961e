"""One small processor for each model. Their arguments are those of the processors that they replace."""

from ._image import (
    Flux2Processor,
    Flux2SingleProcessor,
    Flux3Processor,
    FluxProcessor,
    QwenImage21Processor,
    QwenImageProcessor,
    SD3Processor,
    ZImageProcessor,
)
from ._kandinsky import Kandinsky5Processor, Kandinsky6Processor
from ._ltx import LTX2PerturbedProcessor, LTX2Processor, LTXProcessor
from ._nunchaku import NunchakuFluxProcessor, NunchakuQwenImageProcessor, NunchakuZImageProcessor
from ._video import (
    CogVideoXProcessor,
    CosmosProcessor,
    HunyuanProcessor,
    HunyuanVideo15Processor,
    MiniMaxH3Processor,
    WanProcessor,
)

__all__ = [
    "CogVideoXProcessor",
    "CosmosProcessor",
    "Flux2Processor",
    "Flux2SingleProcessor",
    "Flux3Processor",
    "FluxProcessor",
    "HunyuanProcessor",
    "HunyuanVideo15Processor",
    "Kandinsky5Processor",
    "Kandinsky6Processor",
    "LTX2PerturbedProcessor",
    "LTX2Processor",
    "LTXProcessor",
    "MiniMaxH3Processor",
    "NunchakuFluxProcessor",
    "NunchakuQwenImageProcessor",
    "NunchakuZImageProcessor",
    "QwenImage21Processor",
    "QwenImageProcessor",
    "SD3Processor",
    "WanProcessor",
    "ZImageProcessor",
]
