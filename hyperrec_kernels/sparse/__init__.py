"""`SparseMatrix`, conversions between sparse formats, and normalisations."""

from hyperrec_kernels.sparse.csr import Csr, Entries, Shape, expand_row_offsets, split_csr_arrays
from hyperrec_kernels.sparse.matrix import (
    Sparse,
    SparseMatrix,
    get_arrays,
    get_pattern_arrays,
    has_own_device,
    has_own_dtype,
    infer_social_shape,
    infer_square_shape,
    is_edge_index,
    read_entries,
    read_item_sets,
    read_pattern,
    read_unweighted,
    to_csr,
    view_csr,
)
from hyperrec_kernels.sparse.normalization import build_bipartite_adjacency

__all__ = [
    "Csr",
    "Entries",
    "Shape",
    "Sparse",
    "SparseMatrix",
    "build_bipartite_adjacency",
    "expand_row_offsets",
    "get_arrays",
    "get_pattern_arrays",
    "has_own_device",
    "has_own_dtype",
    "infer_social_shape",
    "infer_square_shape",
    "is_edge_index",
    "read_entries",
    "read_item_sets",
    "read_pattern",
    "read_unweighted",
    "split_csr_arrays",
    "to_csr",
    "view_csr",
]
