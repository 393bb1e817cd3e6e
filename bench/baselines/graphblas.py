"""The GraphBLAS operations of the motif baseline, on SuiteSparse's own binding."""

import numpy as np
import suitesparse_graphblas
from suitesparse_graphblas import lib
from suitesparse_graphblas.api import matrix, scalar

if not suitesparse_graphblas.is_initialized():
    suitesparse_graphblas.initialize()


class Matrix:
    """An int32 matrix. Masks are structural."""

    def __init__(self, shape):
        self.shape, self.handle = shape, matrix.matrix_new(lib.GrB_INT32, *shape)

    @classmethod
    def from_scipy(cls, a):
        rows, columns = (x.astype(np.uint64) for x in a.nonzero())
        out, one = cls(a.shape), scalar.scalar_new(lib.GrB_INT32)
        scalar.set_int32(one, 1)
        pointers = (
            suitesparse_graphblas.ffi.from_buffer("GrB_Index[]", x) for x in (rows, columns)
        )
        # One value for all entries, which GraphBLAS stores once.
        status = lib.GxB_Matrix_build_Scalar(out.handle[0], *pointers, one[0], len(rows))
        suitesparse_graphblas.check_status(out.handle, status)
        return out

    def to_csr(self):
        rows, columns, values = matrix.matrix_extract_tuples_int32(self.handle)
        order = np.lexsort((columns, rows))
        offsets = np.searchsorted(rows[order], np.arange(self.shape[0] + 1, dtype=np.uint64))
        return offsets, columns[order], values[order]

    def _compute(self, operation, *arguments, mask=None, desc=None):
        """`operation` into a new matrix, square in this one's row count."""
        out = Matrix((self.shape[0], self.shape[0]))
        operation(out.handle, *arguments, mask=mask and mask.handle, desc=desc)
        return out

    def __add__(self, other):
        return self._compute(matrix.matrix_ewise_add, lib.GrB_PLUS_INT32, self.handle, other.handle)

    def add_transpose(self):
        operands = lib.GrB_PLUS_INT32, self.handle, self.handle
        return self._compute(matrix.matrix_ewise_add, *operands, desc=lib.GrB_DESC_T1)

    def intersect_transpose(self):
        operands = lib.GrB_TIMES_INT32, self.handle, self.handle
        return self._compute(matrix.matrix_ewise_mult, *operands, desc=lib.GrB_DESC_T1)

    def transpose(self):
        return self._compute(matrix.matrix_transpose, self.handle)

    def copy(self, *, within=None, without=None):
        operands = lib.GrB_IDENTITY_INT32, self.handle
        desc = lib.GrB_DESC_S if within else lib.GrB_DESC_SC
        return self._compute(matrix.matrix_apply, *operands, mask=within or without, desc=desc)

    def count_paths(self, other, mask):
        operands = lib.GxB_PLUS_PAIR_INT32, self.handle, other.handle
        return self._compute(matrix.matrix_mxm, *operands, mask=mask, desc=lib.GrB_DESC_S)

    def count_common_columns(self):
        operands = lib.GxB_PLUS_PAIR_INT32, self.handle, self.handle
        return self._compute(matrix.matrix_mxm, *operands, desc=lib.GrB_DESC_T1)

    def _select(self, predicate, value, **masking):
        threshold = scalar.scalar_new(lib.GrB_INT32)
        scalar.set_int32(threshold, value)
        return self._compute(matrix.matrix_select, predicate, self.handle, threshold, **masking)

    def select_at_least(self, minimum):
        return self._select(lib.GrB_VALUEGE_INT32, minimum)

    def drop_diagonal(self, without):
        return self._select(lib.GrB_OFFDIAG, 0, mask=without, desc=lib.GrB_DESC_SC)

    def wait(self):
        matrix.matrix_wait(self.handle, lib.GrB_MATERIALIZE)
        return self
