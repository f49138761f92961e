"""The precision and sparsity that `install` sets, for code that cannot pass them."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .._torch_compat import constant_in_graphs
from ._sdpa_support import unsupported_in_8_bits, unsupported_when_sparse

_logger = logging.getLogger("braid_attn")
_logged: set[tuple[str, str]] = set()


@constant_in_graphs
def _log_once(setting: str, reason: str) -> None:
    if (setting, reason) not in _logged:
        _logged.add((setting, reason))
        _logger.warning("Braid runs some attention without %s, since %s", setting, reason)


class Approximation(NamedTuple):
    precision: str = "exact"
    sparse: float | None = None

    def is_exact(self) -> bool:
        return self.precision == "exact" and self.sparse is None

    def for_call(
        self, tensors: Sequence[Tensor], *, has_mask: bool, obstacle: str | None = None
    ) -> "Approximation":
        """As much of this as a call of q, k, v and any mask can have. ``obstacle`` rules it all out."""
        precision, sparse = self
        if precision == "8bit" and (reason := obstacle or unsupported_in_8_bits(tensors)):
            _log_once("8 bits", reason)
            precision = "exact"
        if sparse is not None:
            masked = "the call has a mask, or is causal or local" if has_mask else None
            if reason := obstacle or masked or unsupported_when_sparse(tensors):
                _log_once("sparsity", reason)
                sparse = None
        return Approximation(precision, sparse)


EXACT = Approximation()


class _Setting:
    value: Approximation | None = None  # None until `install` is called.


installed = _Setting()
