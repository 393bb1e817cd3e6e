"""Converts a hyperedge index to a `SparseMatrix` once for all the layers and calls that use it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hyperrec_kernels._core import checks
from hyperrec_kernels._core.torch_internals import disable_transforms
from hyperrec_kernels.sparse import Entries, SparseMatrix


class _CacheEntry(NamedTuple):
    # A copy of the index. A version counter would miss writes through `.data` or NumPy.
    snapshot: Tensor
    sizes: tuple[int, int | None]
    matrix: SparseMatrix


# An entry is freed with the index that is its key.
_entries = WeakIdKeyDictionary()


def get_incidence(
    hyperedge_index: checks.Indices, x: Tensor, hyperedge_count: int | None
) -> SparseMatrix:
    """The hyperedges × nodes matrix whose values count the repeats of each (node, hyperedge)."""
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a CUDA graph cannot detect changes to hyperedge_index: pass it as a SparseMatrix"
        )
    # The matrix outlives this call, so it must not belong to inference mode or to a transform.
    with torch.inference_mode(False), disable_transforms():
        if isinstance(hyperedge_index, Tensor):
            hyperedge_index = torch.func.debug_unwrap(hyperedge_index)
        index, sizes = checks.convert_indices(hyperedge_index, x), (len(x), hyperedge_count)
        checks.check_same_device(x, "hyperedge_index", index)
        entry = _entries.get(hyperedge_index)
        if entry is None or entry.sizes != sizes or not _is_equal(entry.snapshot, index):
            entry = _CacheEntry(index.clone(), sizes, _build_incidence(index, *sizes))
            _entries[hyperedge_index] = entry
        return entry.matrix


def _is_equal(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and torch.equal(first, second)


def _build_incidence(index: Tensor, node_count: int, hyperedge_count: int | None) -> SparseMatrix:
    if hyperedge_count is None:
        hyperedge_count = max(int(index[1].max()) + 1, 0) if index.numel() else 0
    shape = node_count, checks.check_count("num_edges", hyperedge_count)
    Entries(index[0], index[1], index[0], shape).check("hyperedge_index")
    return SparseMatrix(index.flip(0), (shape[1], shape[0]))
