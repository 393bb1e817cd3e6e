"""The sparse-product kernel, on tensors of checked shapes; see csrc/spmm/kernel.h."""

from collections.abc import Sequence

from torch import Tensor

from hyperrec_kernels._core import native
from hyperrec_kernels._core.dtypes import get_compute_dtype
from hyperrec_kernels.sparse.grouping import transpose_csr

CsrArrays = Sequence[Tensor]  # CSR offsets (int64), columns (int32) and values, all contiguous


def get_segment_size(like: Tensor) -> int:
    """The number of entries in each of the segments into which long rows are split."""
    return native.get_backend(like).get_threshold(cpu=4096, cuda=256)


def multiply_csr(
    arrays: CsrArrays,
    x: Tensor,
    *,
    scale: Tensor | float = 1.0,
    addend: Tensor | None = None,
    addend_scale: Tensor | None = None,
    out: Tensor | None = None,
    **options: object,
) -> Tensor:
    """`scale · a @ x + addend_scale · addend`. `options` holds the kernel's other options."""
    offsets, columns, values = arrays
    rows, nonzeros, (x_rows, width) = offsets.shape[0] - 1, columns.shape[0], x.shape
    segment_size = get_segment_size(x)
    out = native.new_empty(x, (rows, width)) if out is None else out
    options["half_values" if values.itemsize == 2 else "values"] = values
    if addend is not None:
        options["addend"] = native.as_matrix(addend)
        options["addend_scale"] = None if addend_scale is None else addend_scale.expand(rows)
    if nonzeros >= segment_size:
        options["segment_sums"] = native.new_empty(
            x, (nonzeros // segment_size, width), get_compute_dtype(x)
        )
    native.launch_kernel(
        "spmm",
        x,
        offsets=offsets,
        columns=columns,
        x=native.as_matrix(x),
        rows=rows,
        nonzeros=nonzeros,
        x_rows=x_rows,
        width=width,
        scale=scale,
        segment_size=segment_size,
        out=out,
        **options,
    )
    return out


def scatter_add_rows(
    rows: Tensor, indices: Tensor, size: int, *, scale: Tensor | float = 1.0
) -> Tensor:
    """A table of `size` rows: `out[i] = scale · Σ rows[j]` over the j with `indices[j] == i`."""
    offsets, sources = transpose_csr(indices, size)
    return multiply_csr((offsets, sources, rows.new_ones(sources.shape)), rows, scale=scale)
