"""Transposes a CSR matrix by the fastest means on each device."""

import torch
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.dtypes import upcast_half


def transpose_csr(
    columns: Tensor,
    size: int,
    *values: Tensor,
    offsets: Tensor | None = None,
    labels: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The offsets, columns and up to two sets of values of a valid CSR matrix's transpose.

    Without `offsets`, the rows are the first dimension of `columns`. Row r becomes column
    `labels[r]`, or r. A column's entries keep their order.
    """
    rows, count = columns.shape[0] if offsets is None else offsets.shape[0] - 1, columns.numel()
    columns = columns.int().contiguous()
    if not (columns.is_cpu or columns.is_cuda):  # a device without kernels
        sorted_columns, order = torch.sort(columns.flatten(), stable=True)
        bounds = torch.arange(size + 1, dtype=columns.dtype, device=columns.device)
        if offsets is None:
            sources = order // max(count // max(rows, 1), 1)
        else:
            sources = torch.searchsorted(offsets[1:], order, right=True)
        sources = sources if labels is None else labels[sources]
        permuted = [x.flatten()[order] for x in values]
        return torch.searchsorted(sorted_columns, bounds), sources.int(), *permuted
    sort_order = None
    if native.get_backend(columns).is_cuda:
        columns, sort_order = torch.sort(columns.flatten(), stable=True)
    arrays = {"out_offsets": native.new_empty(columns, (size + 1,), torch.int64)}
    arrays["out_columns"] = native.new_empty(columns, (count,))
    inputs = {f"values{i}": upcast_half(x).contiguous() for i, x in enumerate(values)}
    arrays |= {f"out_{name}": native.new_empty(x, (count,)) for name, x in inputs.items()}
    native.launch_kernel(
        "transpose",
        inputs.get("values0", columns),
        offsets=offsets,
        columns=columns,
        order=sort_order,
        labels=labels,
        rows=rows,
        nonzeros=count,
        size=size,
        **inputs,
        **arrays,
    )
    outputs = tuple(arrays.values())
    return *outputs[:2], *[x.to(like.dtype) for x, like in zip(outputs[2:], values, strict=True)]


def transpose_pattern(
    offsets: Tensor, columns: Tensor, size: int, order: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The offsets and columns of a valid CSR matrix's transpose, and its order.

    Entry e of the transpose is entry `order[e]` of the matrix. The order is int32 if that fits.
    A given `order`, which then has that dtype, is permuted in place of the entries' own indices.
    """
    is_narrow = len(columns) < 2**31
    dtype = torch.int32 if is_narrow else torch.int64
    if order is None:
        order = torch.arange(len(columns), out=native.new_empty(columns, columns.shape, dtype))
    if columns.is_cpu or columns.is_cuda:  # the kernel takes floats, and only copies their bits
        order = order.view(torch.float32 if is_narrow else torch.float64)
    out_offsets, out_columns, order = transpose_csr(columns, size, order, offsets=offsets)
    return out_offsets, out_columns, order if order.dtype == dtype else order.view(dtype)


def sort_entries(rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> tuple[Tensor, ...]:
    """The offsets, columns and order of fewer than 2³¹ entries, by two stable counting sorts."""
    rows = checks.check_index_range("row indices", rows, shape[0])
    columns = checks.check_index_range("column indices", columns, shape[1])
    offsets, order = transpose_csr(columns, shape[1])
    return transpose_pattern(offsets, rows.int().index_select(0, order), shape[0], order)
