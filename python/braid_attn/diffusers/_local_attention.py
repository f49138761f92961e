"""Finds attention that other code computes on one rank's rows, by comparing its operands between ranks.

A tensor that comes from sharded rows differs between ranks, and one that comes from weights or whole inputs
does not. So attention outside Braid's exchange is right only if its keys are the same on all ranks, and a
matrix product only if one of its operands is, or if it keeps the rows apart. The same goes for a mean over
rows, if it comes back to them: a log may keep it.

Running the model again to compare results would not do: that advances the state of caches and hooks.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from .._digest import digest
from ..distributed import _comparison
from ..distributed._communicator import Mesh
from ..distributed._header import comparison_on

_SAMPLED_COLUMNS = 16


def _local_attention_error(name: str, shard: int, when: str = "") -> Exception:
    return NotImplementedError(
        f"model: {name} combined one rank's keys or rows alone{when}, as its operands differ between shards "
        f"0 and {shard}; expected attention across sharded rows only in the layers that its plan lists"
    )


class Operands:
    """Two digests for each op. The op is wrong if both differ between ranks."""

    def __init__(self) -> None:
        self.begin(set())

    def begin(self, whole_lengths: set[int]) -> None:
        """Starts a call of the model, whose inputs have sequences of these lengths."""
        self.whole_lengths = whole_lengths
        self._digests: dict[str, Tensor] = {}
        self._counts: Counter[str] = Counter()
        self._used: set[str] = set()
        self._failure: tuple[str, int] | None = None

    def next_name(self, op: str) -> str:
        """Every call is counted, since ranks with shards of different lengths may not `add` the same ones."""
        self._counts[op] += 1
        return f"{op} (call {self._counts[op]})"

    def add(self, name: str, first: Tensor, second: Tensor) -> None:
        samples = [x.detach()[..., :: x.shape[-1] // _SAMPLED_COLUMNS + 1] for x in (first, second)]
        self._digests[name] = digest(samples)

    def mark_used(self, names: Iterable[str]) -> None:
        """The results of these ops may reach the model's output."""
        self._used.update(names)

    def names(self) -> list[str]:
        return [name for name in self._digests if name in self._used]

    def compare(self, mesh: Mesh, names_by_shard: list[list[str]], device: torch.device) -> None:
        """Compares the ops that all ranks ran. On the CPU `verify` then raises, and on a GPU a later call."""
        digests, common = self._digests, set(self._digests).intersection(*names_by_shard)
        names = tuple(name for name in names_by_shard[0] if name in common)
        self._digests = {}
        if not names:
            return
        is_host = _comparison.is_host(device)
        pairs = torch.stack([digests[name].to(device, non_blocking=not is_host) for name in names])
        if not is_host:
            comparison_on(mesh, device).compare(mesh, names, pairs, _local_attention_error)
            return
        differs, case = _comparison.first_difference(mesh, pairs)
        if differs:
            shard, index = divmod(int(case), len(names))
            self._failure = self._failure or (names[index], shard)

    def verify(self) -> None:
        if self._failure is not None:
            raise _local_attention_error(*self._failure)
