"""Reads any sparse argument into CSR arrays, and keeps a matrix ready for repeated products."""

import copy
import operator
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hyperrec_kernels._core import checks, native, torch_internals
from hyperrec_kernels.sparse.csr import Csr, Entries, Shape, expand_row_offsets
from hyperrec_kernels.sparse.grouping import transpose_pattern
from hyperrec_kernels.sparse.read_only import WRITE_ERROR, make_read_only

# A torch sparse tensor, a SciPy sparse matrix, a SparseMatrix or an edge index: a 2 × E tensor or
# NumPy array of the rows and columns of ones. It is `Any` so that SciPy need not be imported.
Sparse = Any
_ARRAYS = [
    side + part for side in ("_", "_transposed_") for part in ("offsets", "columns", "values")
]
_PRODUCTS = operator.matmul, torch.matmul, torch.mm, torch.spmm, torch.sparse.mm
_PATTERN_ARRAYS = [name for name in _ARRAYS if "values" not in name]


def read_entries(a: Sparse, name: str, shape: Shape | None = None) -> Entries:
    """The entries of any sparse argument, with their indices not yet checked.

    An edge index has no shape of its own, and takes `shape`.
    """
    if is_edge_index(a):
        a = checks.convert_indices(a)
        if shape is None:
            raise TypeError(
                f"{name} has no shape as an edge index: pass SparseMatrix({name}, shape)"
            )
        if _is_ambiguous_edge_index(a, shape):
            raise ValueError(
                f"{name}, of shape {tuple(a.shape)}, could be a dense matrix or an edge index: "
                f"pass {name}.to_sparse() for a matrix, or SparseMatrix({name}, {tuple(shape)}) "
                "for an edge index"
            )
        return _get_edge_entries(a, shape)
    if isinstance(a, SparseMatrix):
        matrix = to_csr(a)
        return Entries(matrix.get_row_indices(), matrix.columns, matrix.values, a.shape)
    if isinstance(a, Tensor) and a.layout != torch.strided:
        if a.dim() != 2 or a.dense_dim():
            raise ValueError(f"{name} must be a sparse matrix, got shape {tuple(a.shape)}")
        rows, columns, values = _read_torch_entries(a, name)
    elif hasattr(a, "tocoo") and a.ndim == 2:
        coo = a.tocoo()
        rows, columns, values = (torch.tensor(array) for array in (coo.row, coo.col, coo.data))
    else:
        actual = "a dense tensor" if isinstance(a, Tensor) else type(a).__name__
        raise TypeError(
            f"{name} must be a torch sparse tensor, a SciPy sparse matrix, a SparseMatrix or an "
            f"integer edge index of shape (2, E), got {actual}"
        )
    if values.is_complex():
        raise TypeError(f"{name} must hold real numbers, got {values.dtype}")
    return Entries(rows, columns, values, (int(a.shape[0]), int(a.shape[1])))


def _get_edge_entries(edge_index: Tensor, shape: Shape) -> Entries:
    rows, columns = edge_index[0], edge_index[1]
    return Entries(rows, columns, torch.ones_like(rows, dtype=torch.uint8), shape)


def _is_ambiguous_edge_index(a: Tensor, shape: Shape) -> bool:
    """Whether the 2 × E tensor `a` is also valid as a dense matrix, with a different meaning."""
    if a.shape[1] != shape[1] or a.numel() == 0:
        return False
    if shape == (2, 2) and a.tolist() == [[0, 1], [1, 0]]:  # both interpretations agree
        return False
    # A product infers a square `shape` from `x`, but also accepts a matrix with two rows.
    return shape[0] == 2 or (shape[0] == shape[1] and int(a.max()) <= 1)


def to_csr(a: Sparse, name: str = "a", shape: Shape | None = None) -> Csr:
    """Validate a sparse argument. The result may share memory with it."""
    if isinstance(a, SparseMatrix):
        offsets, columns, values = get_arrays(a)[:3]
        return Csr(offsets, columns, values, a.shape)
    matrix = read_entries(a, name, shape)
    matrix.check(name)
    return matrix.to_csr()


def view_csr(
    a: Sparse,
    edge_index_shape: Shape | None,
    device: torch.device,
    product_dtype: torch.dtype | None = None,
) -> Csr:
    """`to_csr` for kernels that check the indices themselves. A SciPy matrix moves to `device`.

    The arrays of a torch CSR tensor are returned as they are, so their index dtypes may differ from
    those of `Csr`, and their columns may be unsorted or repeated. A product allows that for any
    form, and passes `product_dtype`, which the values take unless they have their own.
    """
    if isinstance(a, Tensor) and a.layout == torch.sparse_csr and a.dim() == 2:
        if a.is_complex():
            raise TypeError(f"a must hold real numbers, got {a.dtype}")
        offsets = a.crow_indices()
        checks.check_shape("the row offsets of a", offsets, a.shape[0] + 1)
        return Csr(
            offsets,
            a.col_indices(),
            torch_internals.get_compressed_values(a),
            (a.shape[0], a.shape[1]),
        )
    if product_dtype is None or torch_internals.is_transformed():
        matrix = to_csr(a, shape=edge_index_shape)
    else:
        entries = read_entries(a, "a", edge_index_shape)
        entries.check("a")
        values = entries.values
        if values.requires_grad or values.dtype == torch.bool:  # repeats of True do not add up
            matrix = entries.to_csr()
        else:
            values = values if has_own_dtype(a) else values.to(product_dtype)
            matrix = entries._replace(values=values).group_by_row()
    return matrix if has_own_device(a) else matrix.to(device)


def _read_torch_entries(a: Tensor, name: str) -> tuple[Tensor, Tensor, Tensor]:
    if a.layout in (torch.sparse_csr, torch.sparse_csc):
        is_csr, values = a.layout == torch.sparse_csr, torch_internals.get_compressed_values(a)
        offsets = (a.crow_indices() if is_csr else a.ccol_indices()).long()
        indices = a.col_indices() if is_csr else a.row_indices()
        if (
            offsets.shape != (a.shape[0 if is_csr else 1] + 1,)
            or indices.shape != values.shape
            or (int(offsets[0]), int(offsets[-1])) != (0, len(indices))
            or (offsets.diff() < 0).any()
        ):
            axis = "row" if is_csr else "column"
            raise ValueError(
                f"the {axis} offsets of {name} must increase from 0 to its entry count"
            )
        expanded = expand_row_offsets(offsets, len(indices))
        return (expanded, indices, values) if is_csr else (indices, expanded, values)
    a = a.to_sparse_coo()
    # Only a coalesced tensor has differentiable values.
    a = a.coalesce() if a.requires_grad else a
    indices, values = torch_internals.get_coo_arrays(a)
    return indices[0], indices[1], a.values() if a.requires_grad else values


def read_pattern(a: Sparse, name: str, shape: Shape | None = None) -> Csr:
    """A sparse argument as a set: the positions that are not zero. Ignore the result's values."""
    if isinstance(a, Csr):  # already a set
        return a
    if isinstance(a, SparseMatrix) and not a.stores_zeros:
        return to_csr(a)
    matrix = read_entries(a, name, shape).nonzero()
    matrix.check(name)
    return matrix.to_csr()


def read_unweighted(a: Sparse, name: str, shape: Shape | None = None) -> Csr:
    """`read_pattern` for a model's graph: rejects negative values, and warns about weights."""
    values = a.values if isinstance(a, Csr) else read_entries(a, name, shape).values
    if invalid_count := int((~(values >= 0)).sum()):
        raise ValueError(f"{name} must have no negative or NaN values, got {invalid_count:,}")
    if weight_count := int(((values != 0) & (values != 1)).sum()):
        warnings.warn(
            f"{name} has {weight_count:,} values other than 0 and 1; the model ignores weights "
            "and counts each non-zero entry as 1",
            stacklevel=3,
        )
    return read_pattern(a, name, shape)


def read_item_sets(name: str, a: Sparse, like: Tensor, size: Shape | None = None) -> Csr:
    """A sparse argument as one set of items a row, on the device of `like`."""
    matrix = read_pattern(a, name, size)
    matrix = matrix if has_own_device(a) else matrix.to(like.device)
    checks.check_same_device(like, name, matrix.offsets)
    return matrix


def is_edge_index(a: Sparse) -> bool:
    if isinstance(a, np.ndarray):
        return a.dtype.kind in "iu" and a.ndim == 2 and a.shape[0] == 2
    is_integer = isinstance(a, Tensor) and a.dtype in (torch.int32, torch.int64)
    return is_integer and a.layout == torch.strided and a.dim() == 2 and a.shape[0] == 2


def infer_square_shape(a: Sparse) -> Shape | None:
    """The smallest square shape that holds `a` if it is an edge index; otherwise None."""
    if not is_edge_index(a):
        return None
    size = int(a.max()) + 1 if a.shape[1] else 0
    return size, size


def infer_social_shape(social: Sparse, interactions: Sparse | None) -> Shape | None:
    """(users, users) if `social` is an edge index, which has no shape; otherwise None."""
    if is_edge_index(social) and interactions is not None and hasattr(interactions, "shape"):
        return interactions.shape[0], interactions.shape[0]
    return infer_square_shape(social)


def has_own_device(a: Sparse) -> bool:
    """False for a SciPy matrix or a NumPy array, which moves to the other arguments' device."""
    return isinstance(a, Tensor | SparseMatrix)


def has_own_dtype(a: Sparse) -> bool:
    """Floating-point torch values keep their dtype. SciPy, integer and bool values follow `x`."""
    if isinstance(a, SparseMatrix):
        return a.has_own_dtype
    return isinstance(a, Tensor) and a.is_floating_point()


def _is_swapped_product(function: Any, x: Any, a: Any) -> bool:
    """Dynamo passes both `a @ x` and `x @ a` as `Tensor.matmul(x, a)`, so only shapes can tell."""
    if function not in (Tensor.matmul, Tensor.__matmul__) or not isinstance(a, SparseMatrix):
        return False
    return x.dim() > 0 and x.shape[0] == a.shape[1] and x.shape[-1] != a.shape[0]


def get_arrays(a: "SparseMatrix") -> list[Tensor]:
    """The offsets, columns and values of `a` and then of its transpose, which are writable."""
    buffers = torch_internals.get_buffers(a)  # attribute access on a module is slow
    return [buffers[name] for name in _ARRAYS]


def get_pattern_arrays(a: "SparseMatrix") -> list[Tensor]:
    """As `get_arrays`, without the values and with `transposed_order` last."""
    buffers = torch_internals.get_buffers(a)
    return [*(buffers[name] for name in _PATTERN_ARRAYS), _get_transposed_order(a)]


def _get_transposed_order(a: "SparseMatrix") -> Tensor:
    order = torch_internals.get_buffers(a)["_order"]
    if not a.is_order_inverted:
        return order
    indices = torch.arange(order.shape[0], dtype=order.dtype, device=order.device)
    return torch.empty_like(order).scatter_(0, order.long(), indices)


class _TransposeOf(NamedTuple):
    matrix: "SparseMatrix"


class SparseMatrix(torch.nn.Module):
    """A sparse matrix validated once and stored with its transpose, for the sparse products.

    It is a module so that it follows `.to()`, copies and pickles of a model that holds it. It adds
    nothing to that model's state dict. `shape` is for an edge index, which has none of its own.
    `a @ x` and `torch.sparse.mm(a, x)` are `spmm(a, x)`. Its arrays are read-only.
    """

    _offsets: Tensor
    _columns: Tensor
    _values: Tensor
    _order: Tensor  # `transposed_order` or, in the result of `T`, its inverse
    shape: Shape
    has_own_dtype: bool
    stores_zeros: bool
    is_order_inverted: bool = False

    def __init__(self, a: Sparse | Csr, shape: Shape | None = None) -> None:
        super().__init__()
        arrays = (
            self._share_transpose(a.matrix)
            if isinstance(a, _TransposeOf)
            else self._copy_matrix(a, shape)
        )
        for name, array in zip((*_ARRAYS, "_order"), arrays, strict=True):
            self.register_buffer(name, array, persistent=False)

    def _copy_matrix(self, a: Sparse, shape: Shape | None) -> tuple[Tensor, ...]:
        # With an explicit shape, an edge index is never ambiguous.
        if shape is not None and is_edge_index(a):
            edges = _get_edge_entries(checks.convert_indices(a), (shape[0], shape[1]))
            edges.check("a")
            a = edges.to_csr()
        matrix = a if isinstance(a, Csr) else to_csr(a, shape=shape)
        if shape is not None and tuple(shape) != matrix.shape:
            raise ValueError(f"a must have shape {tuple(shape)}, got {matrix.shape}")
        self.shape = matrix.shape
        self.has_own_dtype = has_own_dtype(a)
        values = matrix.values
        self.stores_zeros = not values.all()
        # Copies, so that a later change to `a` cannot make the transpose stale.
        dtype = values.dtype if values.is_floating_point() else torch.get_default_dtype()
        values = native.new_empty(values, values.shape, dtype).copy_(values)
        columns = native.new_empty(matrix.columns, values.shape).copy_(matrix.columns)
        *transpose, order = transpose_pattern(matrix.offsets, columns, self.shape[1])
        transposed_values = native.new_empty(values, values.shape)
        torch.index_select(values.detach(), 0, order, out=transposed_values)
        return matrix.offsets.clone(), columns, values, *transpose, transposed_values, order

    def _share_transpose(self, a: "SparseMatrix") -> tuple[Tensor, ...]:
        self.shape, self.is_order_inverted = (a.shape[1], a.shape[0]), not a.is_order_inverted
        self.has_own_dtype, self.stores_zeros = a.has_own_dtype, a.stores_zeros
        offsets, columns, values, *transpose = get_arrays(a)
        if values.requires_grad:
            transpose[2], values = values.index_select(0, _get_transposed_order(a)), values.detach()
        return *transpose, offsets, columns, values, a._order

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("offsets", "columns", "values"):
            raise AttributeError(WRITE_ERROR)
        super().__setattr__(name, value)

    @property
    def offsets(self) -> Tensor:
        """The index of each row's first entry, and then the number of entries."""
        return make_read_only(self._offsets)

    @property
    def columns(self) -> Tensor:
        """The column of each entry."""
        return make_read_only(self._columns)

    @property
    def values(self) -> Tensor:
        """The value of each entry, by row and then by column."""
        return make_read_only(self._values)

    @property
    def T(self) -> "SparseMatrix":
        """The transpose, which shares this matrix's arrays."""
        return SparseMatrix(_TransposeOf(self))

    @property
    def transposed_order(self) -> Tensor:
        """For each edge of `T`, its index among the edges of this matrix."""
        return make_read_only(_get_transposed_order(self))

    def __matmul__(self, x: Tensor) -> Tensor:
        """`spmm(self, x)`, where `x` may also be a vector."""
        from hyperrec_kernels.ops.spmm.matmul import spmm  # which imports this module

        if isinstance(x, Tensor) and x.dim() == 1:
            return spmm(self, x[:, None])[:, 0]
        return spmm(self, x)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if kwargs or len(args) != 2:
            return NotImplemented
        left, right = args
        if isinstance(left, cls) and function in _PRODUCTS:
            return left.__matmul__(right)
        if torch.compiler.is_dynamo_compiling() and _is_swapped_product(function, left, right):
            return right.__matmul__(left)
        return NotImplemented

    def __deepcopy__(self, memo: dict[int, Any]) -> "SparseMatrix":
        """The copy's values are constants: torch cannot copy a tensor that has a `grad_fn`."""
        if self._values.grad_fn is not None:
            memo[id(self._values)] = self._values.detach().clone()
        duplicate = copy.copy(self)
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate

    @property
    def device(self) -> torch.device:
        return self._values.device

    @property
    def dtype(self) -> torch.dtype:
        return self._values.dtype

    @property
    def nnz(self) -> int:
        return len(self._values)

    def to(self, *args: Any, **kwargs: Any) -> "SparseMatrix":
        """A copy on another device or in another dtype: like `Tensor.to`, not in place."""
        return torch.nn.Module.to(torch_internals.copy_module(self), *args, **kwargs)

    def to_torch(self) -> Tensor:
        """A copy as a torch CSR tensor. Editing it does not change this matrix."""
        return Csr(
            self._offsets.clone(), self._columns, self._values.clone(), self.shape
        ).to_torch()

    def to_dense(self) -> Tensor:
        return to_csr(self).to_torch().to_dense()

    def extra_repr(self) -> str:
        return f"shape={self.shape}, nnz={self.nnz}, dtype={self.dtype}"
