"""The benchmark's derivatives. A backward pass has 2.5 times the FLOPs of a forward pass, and a JVP 3."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor

from .._attention import attention
from .._torch_compat import keeping_saved_tensors, set_deterministic_algorithms
from .comparison import BRAID, Calls, Comparison, Metrics, Workload, error_against_float64
from .layer_workloads import Layer
from .masked_workloads import Grouped
from .peers import Attend, Peer, after_steps, any_sdpa, causal_sdpa, heads_first_copy, masked_sdpa, peers
from .timing import captured, relative_error
from .video_workloads import Modulation

_TOLERANCE = 1.2e-2


def backward_of(
    forward: Callable[..., Any], inputs: Sequence[Tensor], dout: Tensor
) -> Callable[[], Sequence[Tensor]]:
    """The forward pass runs once, at the first call, where a peer's refusal is caught."""
    leaves = [x.detach().requires_grad_() for x in inputs]

    @cache
    def result() -> Any:
        # Compiled code would otherwise overwrite what it saved, and could not run backward again.
        with torch.enable_grad(), keeping_saved_tensors():
            return forward(*leaves)

    return lambda: torch.autograd.grad(result(), leaves, dout, retain_graph=True)


def _eager_and_graphed(step: Callable[[], Any], device: torch.device) -> list[Callable[[], Any]]:
    """A lone layer can wait for the host, which in a model runs ahead. A CUDA graph leaves the host out."""
    return [step, captured(step)] if device.type == "cuda" else [step]


def _worst_error(got: Sequence[Tensor], want: Sequence[Tensor]) -> float:
    return float(torch.tensor(list(map(relative_error, got, want))).max())


@torch.enable_grad()
def error_of_first_head(
    inputs: Sequence[Tensor], dout: Tensor, mask_of: Callable[[Tensor], Tensor] | None
) -> Callable[[Sequence[Tensor]], float]:
    q, k, v = (x[0, :, 0].double().requires_grad_() for x in inputs)
    for rows in torch.arange(len(q), device=q.device).split(2048):
        logits = q[rows] @ k.T * q.shape[-1] ** -0.5
        if mask_of is not None:
            mask = mask_of(rows)
            logits = logits + mask if mask.is_floating_point() else logits.masked_fill(~mask, -torch.inf)
        torch.autograd.backward(logits.softmax(-1) @ v, dout[0, rows, 0].double())
    want = [x.grad for x in (q, k, v) if x.grad is not None]
    return lambda got: _worst_error([x[0, :, 0] for x in got], want)


def _deterministically(run: Callable[[], Any]) -> Any:
    fills = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    set_deterministic_algorithms(True)
    try:
        return run()
    finally:
        set_deterministic_algorithms(False)
        torch.utils.deterministic.fill_uninitialized_memory = fills  # type: ignore[attr-defined]


def backward_comparison(
    inputs: Sequence[Tensor],
    attend: Attend,
    baselines: list[Peer],
    density: float = 1,
    mask_of: Callable[[Tensor], Tensor] | None = None,
) -> Comparison:
    q, k, _ = inputs
    dout = torch.randn_like(q)
    *heads_first, dout_heads_first = map(heads_first_copy, (*inputs, dout))
    ours = backward_of(attend, inputs, dout)
    calls: Calls = {BRAID: [ours], "Braid, deterministic": [partial(_deterministically, ours)]}
    for peer in baselines:
        calls[peer.name] = [backward_of(peer.attend, inputs, dout)] if peer.attend else []
        if peer.attend and peer.likes_heads_first:
            calls[peer.name].append(backward_of(peer.attend, heads_first, dout_heads_first))
    flops = 10 * density * q.numel() * k.shape[1]
    return Comparison(calls, Metrics(error_of_first_head(inputs, dout, mask_of), flops), _TOLERANCE)


@dataclass(frozen=True)
class DenseBackward(Workload):
    queries: int
    keys: int
    heads: int
    head_dim: int = 128
    dtype: torch.dtype = torch.bfloat16

    def describe(self) -> str:
        return f"backward, {self.queries} x {self.keys} rows, {self.heads} x {self.head_dim}"

    def prepare(self, device: torch.device) -> Comparison:
        shapes = [(1, rows, self.heads, self.head_dim) for rows in (self.queries, self.keys, self.keys)]
        inputs = [torch.randn(shape, device=device, dtype=self.dtype) for shape in shapes]
        return backward_comparison(inputs, attention, peers(device))


@dataclass(frozen=True)
class CausalBackward(Workload):
    rows: int
    heads: int

    def describe(self) -> str:
        return f"backward, {self.rows} causal rows, {self.heads} x 128"

    def prepare(self, device: torch.device) -> Comparison:
        inputs = torch.randn(3, 1, self.rows, self.heads, 128, device=device).bfloat16().unbind()
        keys = torch.arange(self.rows, device=device)
        attend, density = partial(attention, causal=True), (self.rows + 1) / (2 * self.rows)
        return backward_comparison(
            inputs, attend, [causal_sdpa(device)], density, lambda rows: keys <= rows[:, None]
        )


@dataclass(frozen=True)
class BiasBackward(Workload):
    """The additive mask needs no gradient."""

    rows: int
    heads: int
    head_dim: int
    kind: Literal["random biases", "padding"]

    def describe(self) -> str:
        return f"backward, {self.rows} rows under {self.kind}, {self.heads} x {self.head_dim}"

    def prepare(self, device: torch.device) -> Comparison:
        inputs = torch.randn(3, 1, self.rows, self.heads, self.head_dim, device=device).bfloat16().unbind()
        if self.kind == "padding":
            mask = torch.where(torch.arange(self.rows, device=device) < self.rows - 100, 0, -10_000)[None]
        else:
            mask = torch.randn(self.rows, self.rows, device=device)
        mask = mask.bfloat16()[None, None]
        pairs = mask[0, 0].expand(self.rows, -1)
        return backward_comparison(
            inputs, partial(attention, mask=mask), [masked_sdpa(mask)], 1, pairs.__getitem__
        )


@dataclass(frozen=True)
class DenseJvp(Workload):
    """The output and its tangent. No peer has them in linear memory, so the baseline is the forward pass."""

    rows: int
    heads: int
    head_dim: int = 128

    def describe(self) -> str:
        return f"output + tangent, {self.rows} rows, {self.heads} x {self.head_dim}"

    def prepare(self, device: torch.device) -> Comparison:
        shape = 1, self.rows, self.heads, self.head_dim
        tensors = tuple(torch.randn(shape, device=device, dtype=torch.bfloat16) for _ in range(6))
        primals, tangents = (tensors[0], tensors[1], tensors[2]), tensors[3:]
        rows = slice(None, None, max(1, self.rows // 199))

        def first_head(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return torch.softmax(q[rows] @ k.T * self.head_dim**-0.5, -1) @ v

        wide = tuple(x[0, :, 0].double() for x in tensors)
        want = torch.func.jvp(first_head, wide[:3], wide[3:])
        flops = 4 * primals[0].numel() * self.rows
        forward = "Braid, forward pass alone"
        return Comparison(
            {
                BRAID: [lambda: torch.func.jvp(attention, primals, tangents)],
                forward: [partial(attention, *primals)],
            },
            Metrics(lambda got: _worst_error([x[0, rows, 0] for x in got], want), 3 * flops),
            _TOLERANCE,
            {forward: Metrics(error_against_float64(*primals), flops)},
            measures_memory=device.type == "cuda",
        )


@dataclass(frozen=True)
class GroupedBackward(Workload):
    forward: Grouped

    def describe(self) -> str:
        return f"backward, {self.forward.describe()}"

    def prepare(self, device: torch.device) -> Comparison:
        mask = self.forward.mask()
        inputs = torch.randn(3, 1, mask.q_len, self.forward.heads, 128, device=device, dtype=torch.bfloat16)
        baselines, mask_of = self.forward.peers_and_mask(device)
        return backward_comparison(
            list(inputs), partial(attention, mask=mask), baselines, mask.density, mask_of
        )


@dataclass(frozen=True)
class ModulationBackward(Workload):
    """Every operand gets its gradient."""

    forward: Modulation

    def describe(self) -> str:
        return f"backward, {self.forward.describe()}"

    def prepare(self, device: torch.device) -> Comparison:
        *operands, index = self.forward.inputs(device)
        dout = torch.randn_like(operands[0])

        def indexed(function: Callable[..., Tensor], given: list[Tensor]) -> Callable[[], Any]:
            return backward_of(lambda *leaves: function(*leaves, index), given, dout.to(given[0].dtype))

        want = indexed(self.forward.unfused, [x.float() for x in operands])()
        calls = {name: [indexed(each, operands)] for name, each in self.forward.functions().items()}
        metrics = Metrics(partial(_worst_error, want=want), bytes_moved=3 * dout.nbytes)
        return Comparison(calls, metrics, _TOLERANCE)


@dataclass(frozen=True)
class LayerTraining(Workload):
    """Forward and backward, with gradients for q, k, v and the norms."""

    forward: Layer

    def describe(self) -> str:
        return f"forward + backward, {self.forward.describe()}"

    def prepare(self, device: torch.device) -> Comparison:
        layer = self.forward
        streams = layer.streams(device)
        douts = [torch.randn_like(stream[0]) for stream in streams]

        def step(run: Callable[..., Any], given: list[tuple[Tensor, ...]], dout: Any) -> Callable[[], Any]:
            leaves = [x.requires_grad_() for stream in given for x in stream[:5]]
            return torch.enable_grad()(lambda: torch.autograd.grad(run(given), leaves, dout))

        def unfused(steps: Callable[..., Any], attend: Attend) -> Callable[..., Tensor]:
            return lambda given: attend(*steps(given))

        joined = torch.cat(douts, 1)  # The peers are spared this copy.

        def variants(attend: Attend, steps: Callable[..., Any]) -> list[Callable[[], Any]]:
            return _eager_and_graphed(step(unfused(steps, attend), streams, joined), device)

        calls: Calls = {BRAID: _eager_and_graphed(step(layer.fused, streams, douts), device)}
        calls |= after_steps(layer.unfused_steps, peers(device)[:2], variants)

        wide = [tuple(x.detach().float() for x in stream) for stream in streams]
        want = step(unfused(layer.unfused_steps, any_sdpa), wide, joined.float())()
        metrics = Metrics(partial(_worst_error, want=want), 3.5 * layer.flops)
        return Comparison(calls, metrics, _TOLERANCE, measures_memory=device.type == "cuda")
