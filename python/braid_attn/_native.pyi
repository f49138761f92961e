from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from ._ops.problem import Problem, ProblemGradients

# Sequences are lists or tuples. An integer for a dtype is the value of the C++ enum.
View: TypeAlias = tuple[int, int, tuple[int, ...], tuple[int, ...]]  # address, dtype, shape, strides
Operand: TypeAlias = Tensor | View
Operands: TypeAlias = Sequence[Operand]
Optionals: TypeAlias = Sequence[Operand | None]  # Empty if all are None.
Volume: TypeAlias = Sequence[int]

# As _encoding.py has them, or empty if there are none.
Transforms: TypeAlias = tuple[Optionals, Sequence[int], Sequence[float]]

# Gradients that are None are not wanted.
NormGradients: TypeAlias = tuple[Tensor | None, Tensor | None]  # weight, bias
# out, x, shift, scale, norm, bypass
ModulateGradients: TypeAlias = tuple[
    Tensor, Tensor | None, Tensor | None, Tensor | None, NormGradients, Tensor | None
]
UpdateGradients: TypeAlias = tuple[Tensor, Tensor | None, Tensor | None, NormGradients]  # out, update, gate

# One rank's work under context parallelism.
Runs: TypeAlias = Sequence[tuple[int, int]]  # start, stop
Placement: TypeAlias = tuple[int, int, Runs, Runs]  # the queries and keys of all ranks, and of this problem
Round: TypeAlias = tuple[int, bool, bool, int]  # accumulator address, is first, is last, reserved SMs
Route: TypeAlias = tuple[int, int, int, int]  # offset, bytes of a position, first head, end head
PackJob: TypeAlias = tuple[Operand, Transforms, int, int, Sequence[Route]]  # the ints: coding, buffer address

def connect(
    *,
    tensor_type: type[Tensor],
    parameter_type: type[Tensor],
    dtypes: Mapping[torch.dtype, int],
    new_scratch: Callable[[Tensor, int], Tensor],
    current_stream: Callable[[int], int] | None,
    count_threads: Callable[[], int],
    exchange: object,
) -> None: ...
def is_plain(arguments: tuple[object, ...], is_grad_enabled: bool, /) -> bool: ...

# A call runs on the device of `first`, or of its first tensor, and on that device's current stream.
def attention(problem: Problem, outs: Operands, lses: Optionals, kept: Operands, /) -> None: ...
def attention_jvp(
    problem: Problem,
    outs: Operands,
    lses: Optionals,
    kept: Operands,
    out_tangents: Operands,
    lse_tangents: Optionals,
    /,
) -> None: ...
def norm_rope(x: Tensor, transform: Transforms, out: Tensor, /) -> None: ...
def merge(outs: Operands, lses: Operands, out: Tensor, lse: Tensor, /) -> None: ...
def modulate(
    x: Tensor,
    shift: Tensor | None,
    scale: Tensor | None,
    index: Tensor | None,
    norm: Transforms,
    out: Tensor,
    /,
) -> None: ...
def residual_modulate(
    residual: Tensor,
    update: Tensor,
    gate: Tensor | None,
    shift: Tensor | None,
    scale: Tensor | None,
    index: Tensor | None,
    norms: Transforms,
    total: Tensor,
    out: Tensor | None,
    /,
) -> None: ...
def activate(function: int, x: Tensor, factor: Tensor | None, out: Tensor, /) -> None: ...
def attention_backward(
    problem: Problem, outs: Operands, lses: Optionals, gradients: ProblemGradients, /
) -> None: ...
def norm_rope_backward(
    x: Tensor, transform: Transforms, out_gradient: Tensor, x_gradient: Tensor, norm: NormGradients, /
) -> None: ...
def merge_backward(
    outs: Operands,
    lses: Operands,
    out_gradient: Tensor,
    lse_gradient: Tensor,
    part_gradients: Sequence[tuple[Tensor, Tensor]],
    /,
) -> None: ...
def modulate_backward(
    x: Tensor,
    shift: Tensor | None,
    scale: Tensor | None,
    index: Tensor | None,
    norm: Transforms,
    gradients: ModulateGradients,
    /,
) -> None: ...
def update_backward(
    update: Tensor, gate: Tensor | None, index: Tensor | None, norm: Transforms, gradients: UpdateGradients, /
) -> None: ...
def activate_backward(
    function: int,
    x: Tensor,
    factor: Tensor | None,
    out_gradient: Tensor,
    gradients: tuple[Tensor | None, Tensor | None],
    /,
) -> None: ...
def check_attention(problem: Problem, outs: Operands, /) -> None: ...
def carry_bytes(q: View, v: View, precision: str, first: Tensor, /) -> int: ...
def backward_carry_bytes(q: View, first: Tensor, /) -> int: ...
def attend_round(
    problem: Problem, outs: Operands, lses: Optionals, placement: Placement, round: Round, first: Tensor, /
) -> None: ...
def attend_round_backward(
    problem: Problem,
    outs: Operands,
    lses: Optionals,
    gradients: ProblemGradients,
    placement: Placement,
    round: Round,
    first: Tensor,
    /,
) -> None: ...
def head_bytes(coding: int, dtype: int, channels: int, /) -> int: ...
def pack(jobs: Sequence[PackJob], first: Tensor, /) -> None: ...
def unpack(jobs: Sequence[PackJob], first: Tensor, /) -> None: ...
def require(verdicts: Tensor, values: Tensor, argument: str, expected: str, result: Tensor, /) -> None: ...
def fill_nan_if(condition: Tensor, results: Sequence[Tensor], /) -> None: ...
def digest(tensors: Sequence[Tensor], sums: Tensor, /) -> None: ...
def raise_device_error() -> None: ...
def unite_blocks(blocks: Sequence[Sequence[int]], q_len: int, k_len: int, /) -> bytearray: ...
def block_causal(chunk_sizes: Sequence[int], window: int | None, sink: int, past: int, /) -> bytearray: ...
def sliding_window(length: int, before: int, after: int, front: int, rear: int, /) -> bytearray: ...
def neighborhood(shape: Volume, tile: Volume, window: Volume, front: int, rear: int, /) -> bytearray: ...
def measure_mask(table: Tensor, /) -> tuple[int, int, int]: ...  # q_len, k_len, visible pairs
def draw_mask(table: Tensor, pixels: int, height: int, width: int, /) -> None: ...
def describe_kernel(gpu: int, dtype: int, head_dim: int, kind: int, /) -> str: ...
def build_info() -> tuple[str, str, str, list[str], list[str], str]: ...
