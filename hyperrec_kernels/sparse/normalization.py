"""Normalisations of sparse matrices."""

import torch

from hyperrec_kernels._core import checks
from hyperrec_kernels.sparse.csr import Csr
from hyperrec_kernels.sparse.grouping import transpose_csr
from hyperrec_kernels.sparse.matrix import Sparse, SparseMatrix, read_unweighted


def normalize_rows(counts: Csr, dtype: torch.dtype | None) -> SparseMatrix:
    running = torch.nn.functional.pad(counts.values.cumsum(0), (1, 0))
    totals = running[counts.offsets].diff().double()
    values = (counts.values / totals[counts.get_row_indices()]).to(
        dtype or torch.get_default_dtype()
    )
    return SparseMatrix(counts._replace(columns=counts.columns.int(), values=values))


def build_bipartite_adjacency(
    interactions: Sparse, norm: str | None = "sym", *, dtype: torch.dtype | None = None
) -> SparseMatrix:
    """The (users + items)² matrix that LightGCN propagates over, with the users first.

    Each non-zero entry of `interactions`, users × items, is an edge in both directions. Its value
    is 1 / √(product of degrees) for `norm="sym"`, 1 / (degree of the row) for "row", and 1 for
    None. The values are stored in `dtype`, by default torch's, and follow the dtype of a product.
    """
    pattern = read_unweighted(interactions, "interactions")
    return SparseMatrix(build_bipartite_csr(pattern, norm, dtype))


def build_bipartite_csr(
    interactions: Csr, norm: str | None = "sym", dtype: torch.dtype | None = None
) -> Csr:
    """`build_bipartite_adjacency` without the transpose."""
    if norm not in ("sym", "row", None):
        raise ValueError(f'norm must be "sym", "row" or None, got {norm!r}')
    (offsets, items, _, shape), dtype = interactions, dtype or torch.get_default_dtype()
    if not dtype.is_floating_point:
        raise TypeError(f"dtype must be a floating-point type, got {dtype}")
    node_count = checks.check_count("users + items", sum(shape))
    item_offsets, users = transpose_csr(items, shape[1], offsets=offsets)
    halves = [(offsets.diff(), items), (item_offsets.diff(), users)]
    values = torch.ones(2, len(items), dtype=dtype, device=items.device)
    for side, (degrees, columns) in enumerate(halves if norm else ()):
        divisors = degrees.double().repeat_interleave(degrees)
        if norm == "sym":
            values[side] = divisors.mul_(halves[1 - side][0].index_select(0, columns)).rsqrt_()
        else:
            values[side] = divisors.reciprocal_()
    return Csr(
        torch.cat([offsets, item_offsets[1:] + len(items)]),
        torch.cat([items + shape[0], users]),
        values.flatten(),
        (node_count, node_count),
    )
