"""The options that all of FlashAttention's interfaces share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from .._checks import require, require_causal, require_count, require_number, require_scale

Window = Sequence[int]

_LACKING = {
    "dropout_p": "dropout",
    "alibi_slopes": "ALiBi",
    "block_table": "paged caches",
    "page_table": "paged caches",
    "s_aux": "attention sinks",
    "qv": "second query, for the values",
    "q_descale": "FP8 inputs",
    "k_descale": "FP8 inputs",
    "v_descale": "FP8 inputs",
    "return_softmax": "matrix of weights to return",
    "cp_world_size": "interleaved shards (see braid.distributed)",
    "cp_rank": "interleaved shards (see braid.distributed)",
    "cp_tot_seqused_k": "interleaved shards (see braid.distributed)",
}


def refuse(**given: object) -> None:
    """Raises unless each of these arguments is switched off."""
    for name, value in given.items():
        off = 1 if name == "cp_world_size" else 0
        if isinstance(value, Tensor) or value not in (None, off):
            shown = "a tensor" if isinstance(value, Tensor) else value
            raise NotImplementedError(
                f"{name}: got {shown}, but Braid has no {_LACKING[name]}; leave it unset"
            )


@dataclass(frozen=True)
class Options:
    scale: float | None
    causal: bool
    before: int | None
    after: int | None
    softcap: float
    deterministic: bool
    chunk: int  # If not 0, keys form chunks of this size, and a query sees only its diagonal key's.

    @staticmethod
    def of(
        scale: float | None,
        causal: bool,
        window: Window,
        softcap: float,
        deterministic: bool = False,
        chunk: int = 0,
    ) -> Options:
        require("window_size", window, (tuple, list, Tensor), "a pair (left, right)")
        if len(window) != 2:
            raise ValueError(f"window_size: got {len(window)} items; expected a pair (left, right)")
        left, right = require_count("window_size", window[0]), require_count("window_size", window[1])
        return Options(
            require_scale(scale),
            require_causal(causal),
            None if left < 0 else left,
            None if right < 0 else right,
            max(float(require_number("softcap", softcap)), 0.0),
            bool(deterministic),
            max(require_count("attention_chunk", chunk), 0),
        )

    @property
    def is_local(self) -> bool:
        return self.causal or self.before is not None or self.after is not None or self.chunk > 0
