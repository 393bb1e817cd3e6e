"""Negative sampling."""

import torch
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.library import define_op
from hyperrec_kernels.reference import ranking as reference
from hyperrec_kernels.sparse import Csr, Sparse, SparseMatrix, read_item_sets, to_csr


def sample_negatives(seen: Sparse, user_idx: checks.Indices, count: int) -> Tensor:
    """(B, count) items, drawn uniformly and with replacement from those each user has not seen.

    `seen` is users × items; pass a `SparseMatrix` to have it validated only once. The draws follow
    `torch.manual_seed`. A user who has seen every item is an error.
    """
    like = to_csr(seen).offsets if isinstance(seen, SparseMatrix) else seen
    user_idx = checks.convert_indices(user_idx, like)
    checks.check_index_dtype(user_idx, user_idx=user_idx)
    offsets, columns, _, shape = read_item_sets("seen", seen, user_idx)
    key = torch.randint(2**62, (), device=user_idx.device)
    return _sample_op(offsets, columns, shape[1], user_idx, checks.check_count("count", count), key)


def _draw_negatives(
    offsets: Tensor, columns: Tensor, items: int, user_idx: Tensor, count: int, key: Tensor
) -> Tensor:
    offsets, columns = checks.check_csr_indices(
        user_idx, offsets, columns, checks.check_count("items", items)
    )
    checks.check_index_dtype(user_idx, user_idx=user_idx, key=key)
    checks.check_shape("user_idx", user_idx, "B")
    checks.check_shape("key", key)
    user_idx = checks.check_index_range("user_idx", user_idx, offsets.shape[0] - 1).long()
    checks.check_sorted_rows(offsets, columns, items, user_idx)
    out = native.new_empty(offsets, (user_idx.shape[0], checks.check_count("count", count)))
    native.launch_kernel(
        "sample_negatives",
        out,
        offsets=offsets,
        seen=columns,
        user_idx=user_idx,
        key=key.long(),
        rows=user_idx.shape[0],
        count=count,
        items=items,
        out=out,
    )
    return out


# A pure function of `key`: the same key gives the same draws on the CPU and on CUDA.
_sample_op = define_op(
    "sample_negatives(Tensor offsets, Tensor columns, SymInt items, Tensor user_idx, SymInt count, "
    "Tensor key) -> Tensor",
    _draw_negatives,
    lambda offsets, columns, items, user_idx, count, key: user_idx.new_empty(
        user_idx.shape[0], count, dtype=torch.int64
    ),
    reference=lambda offsets, columns, items, user_idx, count, key: reference.sample_negatives(
        Csr(offsets, columns, columns, (len(offsets) - 1, items)), user_idx, count
    ),
)
