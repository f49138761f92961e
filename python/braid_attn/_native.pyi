from collections.abc import Callable, Sequence
from typing import TypeAlias

# Integers that stand for a dtype, a kind of norm or a layout are the values of the C++ enums.
View: TypeAlias = tuple[int, int, tuple[int, ...], tuple[int, ...]]  # address, dtype, shape, strides
Norm: TypeAlias = tuple[int, View | None, View | None, float]  # kind, weight, bias, eps
Rope: TypeAlias = tuple[View, View, int]  # cos, sin, layout
Transform: TypeAlias = tuple[Norm | None, Rope | None]
Pair: TypeAlias = tuple[View, View]
Table: TypeAlias = tuple[int, int]  # the address and length of a RangeMask's table
Volume: TypeAlias = Sequence[int]
# q, its transform, out, lse, query mask
Queries: TypeAlias = tuple[View, Transform, View, View | None, View | None]
# k, v, the transform of k, key mask, shift, where to keep k and v
Keys: TypeAlias = tuple[View, View, Transform, View | None, Rope | None, Pair | None]
# causal, RangeMasks, dense mask, the boundaries of segments
Masks: TypeAlias = tuple[bool, Sequence[Table], View | None, Pair | None]
Limits: TypeAlias = tuple[int | None, int | None, float]  # the window before and after, softcap
Problem: TypeAlias = tuple[
    Sequence[Queries], Sequence[Keys], float | None, Masks, Limits, int
]  # scale, precision
Context: TypeAlias = tuple[int, int, int, Callable[[int], int]]  # GPU or -1, stream, threads, allocate

# Gradients that are None are not wanted, except that of an LSE, which is then 0.
NormGradients: TypeAlias = tuple[View | None, View | None]  # weight, bias
QueryGradients: TypeAlias = tuple[View, View | None, View, NormGradients]  # out, lse, q
KeyGradients: TypeAlias = tuple[View, View, NormGradients]  # k, v
# out, x, shift, scale
ModulateGradients: TypeAlias = tuple[View, View | None, View | None, View | None, NormGradients]
GatedGradients: TypeAlias = tuple[View, View | None, View | None]  # out, update, gate

# One rank's work under context parallelism.
Runs: TypeAlias = Sequence[tuple[int, int]]  # start, stop
Placement: TypeAlias = tuple[int, int, Runs, Runs]  # the queries and keys of all ranks, and of this problem
Round: TypeAlias = tuple[int, bool, bool, int]  # the carry's address, is first, is last, spare processors
Route: TypeAlias = tuple[int, int, int, int]  # offset, bytes of a position, first head, end head
Cargo: TypeAlias = tuple[View, Transform, int, int, Sequence[Route]]  # the ints: coding, the buffer's address

def attention(problem: Problem, context: Context, /) -> None: ...
def norm_rope(x: View, transform: Transform, out: View, context: Context, /) -> None: ...
def merge(parts: Sequence[Pair], out: View, lse: View, context: Context, /) -> None: ...
def modulate(
    x: View, shift: View, scale: View, index: View | None, norm: Norm | None, out: View, context: Context, /
) -> None: ...
def gated_residual(
    residual: View, update: View, gate: View, index: View | None, out: View, context: Context, /
) -> None: ...
def attention_backward(
    problem: Problem,
    queries: Sequence[QueryGradients],
    keys: Sequence[KeyGradients | None],
    deterministic: bool,
    context: Context,
    /,
) -> None: ...
def norm_rope_backward(
    x: View,
    transform: Transform,
    out_gradient: View,
    x_gradient: View,
    norm: NormGradients,
    context: Context,
    /,
) -> None: ...
def merge_backward(
    parts: Sequence[Pair], result_gradients: Pair, part_gradients: Sequence[Pair], context: Context, /
) -> None: ...
def modulate_backward(
    x: View,
    shift: View,
    scale: View,
    index: View | None,
    norm: Norm | None,
    gradients: ModulateGradients,
    context: Context,
    /,
) -> None: ...
def gated_residual_backward(
    update: View, gate: View, index: View | None, gradients: GatedGradients, context: Context, /
) -> None: ...
def check_attention(problem: Problem, context: Context, /) -> None: ...
def carry_bytes(q: View, v: View, precision: int, context: Context, /) -> int: ...
def backward_carry_bytes(q: View, context: Context, /) -> int: ...
def attend_round(problem: Problem, placement: Placement, round: Round, context: Context, /) -> None: ...
def attend_round_backward(
    problem: Problem,
    placement: Placement,
    round: Round,
    queries: Sequence[QueryGradients],
    keys: Sequence[KeyGradients | None],
    deterministic: bool,
    context: Context,
    /,
) -> None: ...
def head_bytes(coding: int, dtype: int, channels: int, /) -> int: ...
def pack(cargo: Sequence[Cargo], context: Context, /) -> None: ...
def unpack(cargo: Sequence[Cargo], context: Context, /) -> None: ...
def unite_blocks(blocks: Sequence[Sequence[int]], q_len: int, k_len: int, /) -> bytearray: ...
def block_causal(chunk_sizes: Sequence[int], window: int | None, sink: int, past: int, /) -> bytearray: ...
def sliding_window(length: int, before: int, after: int, front: int, rear: int, /) -> bytearray: ...
def neighborhood(shape: Volume, tile: Volume, window: Volume, front: int, rear: int, /) -> bytearray: ...
def measure_mask(table: Table, /) -> tuple[int, int, int]: ...  # q_len, k_len, visible pairs
def draw_mask(table: Table, pixels: int, height: int, width: int, /) -> None: ...
def describe_kernel(gpu: int, dtype: int, head_dim: int, /) -> str: ...
def build_info() -> tuple[str, str, str, list[str], list[str]]: ...
