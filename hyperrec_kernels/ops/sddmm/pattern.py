"""A sparse matrix without its values, as the arguments of the ops on its edges."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hyperrec_kernels._core import checks
from hyperrec_kernels._core.library import define_op
from hyperrec_kernels.sparse import Shape, Sparse, SparseMatrix, get_pattern_arrays, view_csr
from hyperrec_kernels.sparse.grouping import transpose_pattern

PATTERN_SCHEMA = (
    "Tensor offsets, Tensor columns, "
    "Tensor? transposed_offsets, Tensor? transposed_columns, Tensor? transposed_order"
)
PatternArguments = Sequence[Tensor | None]


def read_pattern_arguments(
    a: Sparse, edge_index_shape: Shape, device: torch.device
) -> tuple[PatternArguments, Shape]:
    """The arguments in `PATTERN_SCHEMA`, and the shape of `a`."""
    if isinstance(a, SparseMatrix):
        return get_pattern_arrays(a), a.shape
    offsets, columns, _, shape = view_csr(a, edge_index_shape, device)
    return (offsets, columns, None, None, None), shape


def check_pattern(
    like: Tensor, offsets: Tensor, columns: Tensor, column_count: int
) -> tuple[Tensor, Tensor]:
    """The arrays as the kernels take them. Those check the indices themselves."""
    checks.check_count("the columns of a", column_count)
    offsets, columns = checks.check_csr_indices(like, offsets, columns, column_count)
    checks.check_count("the edges of a", columns.shape[0])
    return offsets, columns


def build_pattern_fields(offsets: Tensor, columns: Tensor, column_count: int) -> dict[str, object]:
    """The keyword arguments of a kernel's `Pattern`."""
    sizes = {"rows": offsets.shape[0] - 1, "nonzeros": columns.shape[0]}
    return {"offsets": offsets, "columns": columns, "column_count": column_count, **sizes}


def check_transposable(offsets: Tensor, columns: Tensor, size: int) -> None:
    """Check the indices of a matrix with `size` columns, which the transpose kernel does not."""
    checks.check_count("the rows of the matrix", offsets.shape[0] - 1)
    checks.check_index_range("offsets", offsets, columns.shape[0] + 1, ascending=True)
    checks.check_index_range("the first offset", offsets[:1], 1)
    checks.check_index_range("the entries past the last offset", columns.shape[0] - offsets[-1:], 1)
    checks.check_index_range("columns", columns, size)


def _transpose(offsets: Tensor, columns: Tensor, size: int) -> Sequence[Tensor]:
    offsets, columns = check_pattern(offsets, offsets, columns, size)
    check_transposable(offsets, columns, size)
    return transpose_pattern(offsets, columns, size)


# An op, so that backward passes can be traced.
_transpose_op = define_op(
    "pattern_transpose(Tensor offsets, Tensor columns, SymInt size) -> (Tensor, Tensor, Tensor)",
    _transpose,
    lambda offsets, columns, size: (
        offsets.new_empty(size + 1, dtype=torch.int64),
        *(columns.new_empty(columns.shape, dtype=torch.int32) for _ in range(2)),
    ),
    autocast=False,
)


def get_transposed_pattern(pattern: PatternArguments, column_count: int) -> Sequence[Tensor]:
    """The transpose's offsets, columns and order, which are computed unless they are stored."""
    stored = [array for array in pattern[2:] if array is not None]
    return stored if len(stored) == 3 else _transpose_op(*pattern[:2], column_count)
