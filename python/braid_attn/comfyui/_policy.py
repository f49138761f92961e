"""Chooses which calls of a forward pass run in 8 bits or sparsely."""

from collections.abc import Mapping
from typing import Any

from .._checks import MIN_SPARSE_KEYS
from ..compat._sdpa_support import unsupported_when_sparse
from ._call import Call
from ._routes import Route
from ._settings import Settings
from ._steps import share_of_steps_done
from ._text_rows import Inputs, text_rows


def _why_step_is_exact(settings: Settings, transformer_options: Mapping[str, Any]) -> str | None:
    if settings.is_exact or settings.exact_steps == 0:
        return None
    done = share_of_steps_done(transformer_options)
    if done is None:
        return "the sampler does not give its schedule, and exact_steps is not 0"
    return "one of the first steps" if done < settings.exact_steps else None


class Policy:
    """The state of one forward pass.

    Not every model numbers its blocks, and some first refine the image alone. So the first block is taken to
    be the first self-attention of each length.
    """

    def __init__(self, settings: Settings, inputs: Inputs, transformer_options: Mapping[str, Any]) -> None:
        self._settings = settings
        self._inputs = inputs
        self._why_step_is_exact = _why_step_is_exact(settings, transformer_options)
        self._lengths: set[int] = set()
        self._lengths_of_earlier_layers: set[int] = set()

    def end_layer(self) -> None:
        """Another override may make several calls for one layer."""
        self._lengths_of_earlier_layers |= self._lengths

    def choose(self, call: Call) -> tuple[Route, dict[str, Any]]:
        """Returns the route, and the keyword arguments of `attention` that take it."""
        options: dict[str, Any] = {"mask": call.mask}
        if self._settings.is_exact:
            return Route("exact"), options
        if reason := self._why_call_is_exact(call):
            return Route("exact", reason), options

        used, refused = [], []
        if self._settings.sparse < 1:
            sparse = self._sparse_options(call)
            if isinstance(sparse, str):
                refused.append(sparse)
            else:
                used.append("sparse")
                options = sparse
        if self._settings.precision == "8bit":
            if reason := call.unsupported("8bit"):
                refused.append(reason)
            else:
                used.append("8-bit")
                options["precision"] = "8bit"
        return Route(" and ".join(used) or "exact", "; ".join(refused) or None), options

    def _why_call_is_exact(self, call: Call) -> str | None:
        rows = call.rows
        if rows != call.k.shape[1]:
            return "cross-attention"
        if text_rows(self._inputs, call) == slice(0, rows):
            return "text alone"
        if call.wants_full_precision:
            return "the layer asks for full precision"
        self._lengths.add(rows)
        return self._why_step_is_exact or (
            None if rows in self._lengths_of_earlier_layers else "the first block"
        )

    def _sparse_options(self, call: Call) -> dict[str, Any] | str:
        """Or the reason why the call cannot be sparse."""
        if call.k.shape[1] < MIN_SPARSE_KEYS:
            return f"sparse attention begins at {MIN_SPARSE_KEYS} rows"
        if reason := unsupported_when_sparse((call.q, call.k, call.v)):
            return reason
        text = text_rows(self._inputs, call)
        if text is None:
            return f"Braid cannot tell which rows of {type(self._inputs.model).__name__} are text"
        key_mask = call.key_mask()
        if key_mask is None and call.mask is not None:
            return "sparse attention takes only masks that hide whole keys"
        return {"sparse": self._settings.sparse, "dense_rows": text, "key_mask": key_mask}
