from collections.abc import Callable, Sequence
from typing import TypeAlias

# Integers that stand for a dtype, a kind of norm or a layout are the values of the C++ enums.
View: TypeAlias = tuple[int, int, tuple[int, ...], tuple[int, ...]]  # address, dtype, shape, strides
Norm: TypeAlias = tuple[int, View | None, View | None, float]  # kind, weight, bias, eps
Rope: TypeAlias = tuple[View, View, int]  # cos, sin, layout
Transform: TypeAlias = tuple[Norm | None, Rope | None]
Queries: TypeAlias = tuple[View, Transform, View, View | None]  # q, its transform, out, lse
Keys: TypeAlias = tuple[View, View, Transform]  # k, v, the transform of k
Context: TypeAlias = tuple[int, int, int, Callable[[int], int]]  # GPU or -1, stream, threads, allocate

def attention(
    queries: Sequence[Queries], keys: Sequence[Keys], scale: float | None, context: Context, /
) -> None: ...
def norm_rope(x: View, transform: Transform, out: View, context: Context, /) -> None: ...
def merge(parts: Sequence[tuple[View, View]], out: View, lse: View, context: Context, /) -> None: ...
def describe_kernel(gpu: int, dtype: int, head_dim: int, /) -> str: ...
def build_info() -> tuple[str, str, str, list[str], list[str]]: ...
