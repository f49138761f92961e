"""The one description of an attention call, which the ops take and the native module reads by name."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from torch import Tensor

from .._encoding import Tables, untransformed

# Each carries its type in an op's schema. There, a list of tensors can have no default but None.
Tensors = Annotated[list[Tensor], "Tensor[]"]
OptionalTensor = Annotated[Tensor | None, "Tensor?"]
OptionalTables = Annotated[Tables | None, "Tensor?[]?"]
OptionalCount = Annotated[int | None, "SymInt?"]
Flag = Annotated[bool, "bool"]


class Problem(NamedTuple):
    """Exported programs store these fields, so a new one goes last, with a default that changes nothing.

    No default is a float, which the compiler would take for a variable, and so trace twice.
    With ``cu_seqlens_q`` and ``cu_seqlens_k``, the tensors have no axis of samples.
    """

    q: Tensors
    k: Tensors
    v: Tensors
    # The transforms of the query pieces and then of the key pieces, as _encoding.py has them.
    tables: Annotated[Tables, "Tensor?[]"]
    kinds: Annotated[list[int], "int[]"]
    eps: Annotated[list[float], "float[]"]
    scale: Annotated[float | None, "float?"]
    return_lse: Flag
    query_masks: OptionalTables = None
    key_masks: OptionalTables = None
    shifts: OptionalTables = None
    shift_layouts: Annotated[list[int] | None, "int[]?"] = None
    keep: Annotated[list[bool] | None, "bool[]?"] = None  # Whether to return each key piece, transformed.
    causal: Flag = False
    mask: OptionalTensor = None
    ranges: Annotated[list[Tensor] | None, "Tensor[]?"] = None  # The tables of RangeMasks, on the CPU.
    cu_seqlens_q: OptionalTensor = None
    cu_seqlens_k: OptionalTensor = None
    window_before: OptionalCount = None
    window_after: OptionalCount = None
    softcap: Annotated[float | None, "float?"] = None
    precision: Annotated[str, "str"] = "exact"
    deterministic: Flag = False  # Makes the backward pass deterministic, whatever torch's flag says.
    # A BlockMask.
    block_indices: OptionalTensor = None
    block_counts: OptionalTensor = None
    block_shape: Annotated[list[int] | None, "int[]?"] = None
    key_blocks: OptionalCount = None
    sparse: Annotated[float | None, "float?"] = None
    # The start and stop of a slice of rows, for each query piece and then each key piece.
    dense_rows: Annotated[list[int] | None, "SymInt[]?"] = None
    # Forward mode: the tangents of each q, each k, each v and the mask, those of q and k after their
    # transforms and shifts. The results then end in the tangents of all outputs, and of all LSEs.
    tangents: OptionalTables = None
    wants_mask_gradient: Flag = False  # The backward op's results then end in it.

    def leading_values(self) -> Tensor:
        """The first stream's values, which set the head dim of all values and outputs."""
        return self.v[-len(self.q) if len(self.q) < len(self.v) else 0]


class BackwardInputs(NamedTuple):
    """What the backward op takes before the problem."""

    outs: Tensors
    lses: Tensors
    out_gradients: Tensors
    lse_gradients: Annotated[list[Tensor | None], "Tensor?[]"]
    wanted_keys: Annotated[list[bool], "bool[]"]
    wanted_tables: Annotated[list[bool], "bool[]"]


class ProblemGradients(NamedTuple):
    """The gradients of a problem's results and inputs. None means 0 for an LSE, and otherwise not wanted."""

    outs: Sequence[Any]
    lses: Sequence[Tensor | None]
    q: Sequence[Any]
    k: Sequence[Any]
    v: Sequence[Any]
    tables: Sequence[Tensor | None]
    deterministic: bool
    mask: Tensor | None = None


def single_problem(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, return_lse: bool, **options: Any
) -> Problem:
    """A problem with one q, k and v, and no norm or rotation."""
    return Problem([q], [k], [v], *untransformed(), scale, return_lse, **options)


def schema_of(record: type[Problem | BackwardInputs]) -> str:
    """Formats the record's fields as the arguments in an op's schema."""
    defaults = {name: f"={value!r}" for name, value in record._field_defaults.items()}
    return ", ".join(
        f"{kind.__metadata__[0]} {name}{defaults.get(name, '')}"
        for name, kind in record.__annotations__.items()
    )
