"""The header that ranks all-gather before any transfer, so that they all proceed or all raise.

A transfer whose sizes differ between ranks hangs or aborts, so no call may skip its header.
"""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .._digest import digest
from .._native import fill_nan_if
from . import _comparison
from ._communicator import Mesh
from ._comparison import Capture, DeviceComparison
from ._history import History

# JSON that must be the same on every rank. If a value differs, its key starts the error message.
Metadata = dict[str, Any]

_ERROR_TYPES = {kind.__name__: kind for kind in (ValueError, TypeError, NotImplementedError, IndexError)}
_IS_SHARED = "_braid_is_shared"  # An attribute of an error that all ranks know of.


class Agreement(NamedTuple):
    number: int  # This call's number, which the header of its backward pass names.
    parts: list[Any]  # The ``part`` that each shard sent.
    mismatch: Tensor | None  # One bool on the device. If it is true, the caller must make its results NaN.


class _Header(NamedTuple):
    error: Sequence[str] | None = None  # Its kind and message. The other fields are then unset.
    earlier_mismatch: Sequence[str] | None = None
    place: Sequence[int] = ()
    digest: str = ""
    part: Any = None
    opens_graph: bool = False  # Whether this is the first call that a CUDA graph captures.


def _encoded(error: BaseException) -> list[str]:
    return [type(error).__name__, str(error)]


def _decoded(kind: str, message: str) -> Exception:
    return _ERROR_TYPES.get(kind, RuntimeError)(message)


@dataclass
class _State:
    history: History = field(default_factory=History)
    comparisons: dict[torch.device, DeviceComparison] = field(default_factory=dict)
    capture: Capture | None = None  # That of the latest call.
    other_graph: Tensor | None = None  # One bool in that graph: whether some rank is replaying another.

    def earlier_mismatch(self) -> list[str] | None:
        errors = filter(None, (each.mismatch() for each in self.comparisons.values()))
        return next(map(_encoded, errors), None)


_STATES: WeakKeyDictionary[object, WeakKeyDictionary[object, _State]] = WeakKeyDictionary()


def _state_of(mesh: Mesh) -> _State:
    """A mesh is made anew for each call, so its state lives as long as its groups."""
    keys = [comm.key for comm in (mesh.ring, mesh.ulysses) if comm.size > 1]
    try:
        return _STATES[keys[0]][keys[-1]]
    except KeyError:
        return _STATES.setdefault(keys[0], WeakKeyDictionary()).setdefault(keys[-1], _State())


def comparison_on(mesh: Mesh, device: torch.device) -> DeviceComparison:
    comparisons = _state_of(mesh).comparisons
    if device not in comparisons:
        comparisons[device] = DeviceComparison(device)
    return comparisons[device]


def share_error(mesh: Mesh, error: BaseException) -> None:
    """Sends ``error`` in place of this rank's header, and so makes the others raise."""
    if not hasattr(error, _IS_SHARED):
        mesh.all_gather_object(_Header(error=_encoded(error)))
        setattr(error, _IS_SHARED, True)


@contextmanager
def shared_errors(mesh: Mesh) -> Iterator[None]:
    """Sends any error to the other ranks. It wraps all code between the start of a call and its header."""
    try:
        yield
    except Exception as error:
        share_error(mesh, error)
        raise


def values_differ(name: str, shard: int, when: str = "") -> ValueError:
    return ValueError(
        f"{name}: has other values on shard {shard} than on shard 0{when}; it must be the same on all ranks, "
        "bit for bit, so seed their generators alike, or broadcast it"
    )


def _graphs_differ(name: str, shard: int, when: str) -> ValueError:
    return ValueError(
        f"{name}: shard {shard} replayed another CUDA graph than shard 0{when}; all ranks must capture their "
        "graphs in one order, and replay them in one order"
    )


def either(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Joins two values of `Agreement.mismatch`."""
    return second if first is None else first if second is None else first | second


def _difference(metadata: Sequence[Metadata], digests: Sequence[Metadata]) -> Exception | None:
    """The error for the first difference between shards, if any. Both lists have an entry for each shard."""
    for shard, other in enumerate(metadata):
        for name in {**metadata[0], **other}:
            first, second = metadata[0].get(name), other.get(name)
            if first != second:
                kind = TypeError if name.endswith("dtype") else ValueError
                return kind(
                    f"{name} is {first} on shard 0 but {second} on shard {shard}; all ranks must agree"
                )
    for shard, other in enumerate(digests):
        for name in {**digests[0], **other}:
            if digests[0].get(name) != other.get(name):
                return values_differ(name, shard)
    return None


def _first_error(
    mesh: Mesh, headers: list[_Header], metadata: Metadata, digests: Metadata
) -> Exception | None:
    """The error to raise, if any. All ranks have the same ``headers``, and so find the same one."""
    for shard, header in enumerate(headers):
        if header.error is not None:
            kind, message = header.error
            return _decoded(kind, f"{message} (on shard {shard})")
    for header in headers:
        if header.earlier_mismatch is not None:
            for comparison in _state_of(mesh).comparisons.values():
                comparison.clear()
            return _decoded(*header.earlier_mismatch)
    if any(list(header.place) != [shard, len(headers)] for shard, header in enumerate(headers)):
        return ValueError(
            "ring_group, ulysses_group: do not form a grid; the ranks of a ring must have the same rank in "
            "their Ulysses groups, and the other way round"
        )
    if all(header.digest == headers[0].digest for header in headers):
        return None
    return _difference(*zip(*mesh.all_gather_object([metadata, digests]), strict=True))


def agree(
    mesh: Mesh,
    call: str,
    metadata: Metadata,
    values: Mapping[str, Tensor] | None = None,
    part: Any = None,
    *,
    forward_call: int | None = None,
) -> Agreement:
    """Exchanges the headers. If any rank has an error, or differs from another, every rank raises.

    A replay of a CUDA graph exchanges no header. So a graph begins by comparing the number of its first call
    on the device. That transfer has one size in all graphs, and its verdict marks all calls in the graph.

    Args:
        call: What this rank is about to do, as a noun.
        values: Tensors that must have the same bits on all ranks. Their shapes, dtypes and kinds of device
            belong in ``metadata``. Those on a GPU are compared there, and a mismatch raises in a later call.
        part: JSON that the other ranks must know.
        forward_call: For a backward pass, the number of its forward call.
    """
    if mesh.size == 1:
        return Agreement(0, [part], None)
    state, values = _state_of(mesh), values or {}
    with shared_errors(mesh):
        on_host = {name: x for name, x in values.items() if _comparison.is_host(x.device)}
        digests = dict(zip(on_host, digest([*on_host.values()]).tolist(), strict=True)) if on_host else {}
        names = tuple(sorted(values.keys() - on_host.keys()))
        if names:
            device = values[names[0]].device
            on_device = digest([values[name].to(device) for name in names])
            comparison = comparison_on(mesh, device)
        capture = _comparison.current_capture()
        metadata = {
            "order of calls: the call": call,
            "order of backward passes: the forward call": forward_call or state.history.position(),
            "order of calls: being captured in a CUDA graph": capture is not None,
            "ring_group: the size": mesh.ring.size,
            **metadata,
        }
        # Equal metadata may pickle differently, which only costs a second, full comparison.
        summary = hashlib.blake2b(pickle.dumps((metadata, digests)), digest_size=16).hexdigest()
        opens_graph = capture not in (None, state.capture)
        own = _Header(None, state.earlier_mismatch(), [mesh.shard, mesh.size], summary, part, opens_graph)

    headers = [_Header(*header) for header in mesh.all_gather_object(own)]
    if (error := _first_error(mesh, headers, metadata, digests)) is not None:
        setattr(error, _IS_SHARED, True)
        raise error
    number, state.capture = state.history.record(), capture
    if capture is None:
        state.other_graph = None
    elif any(header.opens_graph for header in headers):
        tag, of_graphs = torch.full((1,), number, device=capture.device), comparison_on(mesh, capture.device)
        state.other_graph = of_graphs.compare(mesh, ("order of calls",), tag, _graphs_differ)
    mismatch = comparison.compare(mesh, names, on_device, values_differ) if names else None
    return Agreement(number, [header.part for header in headers], either(mismatch, state.other_graph))


def agree_on_backward(mesh: Mesh, forward_call: int) -> Tensor | None:
    """Returns `Agreement.mismatch`."""
    return agree(mesh, "a backward pass", {}, forward_call=forward_call).mismatch


def nan_if(mismatch: Tensor | None, results: list[Tensor]) -> list[Tensor]:
    """Fills the ``results``, which have at most four axes, in place."""
    if mismatch is not None:
        fill_nan_if(mismatch, results)
    return results
