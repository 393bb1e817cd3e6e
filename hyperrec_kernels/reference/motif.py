"""Motif matrices in plain PyTorch, by MHCN's masked sparse products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyperrec_kernels.sparse import Entries, Shape, Sparse, infer_social_shape, read_pattern, to_csr
from hyperrec_kernels.sparse.motifs import MotifChannels, resolve_motifs
from hyperrec_kernels.sparse.normalization import normalize_rows


def _build_coo(rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    indices = torch.stack([rows, columns.long()])
    matrix = torch.sparse_coo_tensor(
        indices, values.double(), shape, device=values.device, check_invariants=False
    )
    return matrix.coalesce()


def _select_entries(matrix: Tensor, mask: Tensor) -> Tensor:
    rows, columns = matrix.indices()[:, mask]
    return _build_coo(rows, columns, matrix.values()[mask], (matrix.shape[0], matrix.shape[1]))


def _to_binary_coo(a: Sparse, name: str, shape: Shape | None = None) -> Tensor:
    sets = read_pattern(a, name, shape)
    return _build_coo(
        sets.get_row_indices(), sets.columns, torch.ones_like(sets.columns), sets.shape
    )


def _drop_zeros(matrix: Tensor) -> Tensor:
    matrix = matrix.coalesce()
    return _select_entries(matrix, matrix.values() != 0)


def _count_triangles(first: Tensor, second: Tensor, mask: Tensor) -> Tensor:
    return torch.sparse.mm(first, second) * mask


def _count_copurchases(
    interactions: Tensor,
    linked: Tensor,
    min_shared: int,
    keep_diagonal: bool,
    max_neighbors: int | None,
    max_item_degree: int | None,
) -> Tensor:
    if max_item_degree is not None:
        items = interactions.indices()[1]
        interactions = _select_entries(
            interactions, torch.bincount(items)[items] <= max_item_degree
        )
    shared = torch.sparse.mm(interactions, interactions.t())
    shared = (shared - shared * linked).coalesce()
    rows, columns = shared.indices()
    shared = _select_entries(
        shared, (shared.values() >= min_shared) & ((rows != columns) | keep_diagonal)
    )
    if max_neighbors is None:
        return shared
    rows = shared.indices()[0]
    order = shared.values().argsort(descending=True, stable=True)
    order = order[rows[order].argsort(stable=True)]
    rank = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
    return _select_entries(shared, order[rank < max_neighbors])


def motif_adjacency(
    social: Sparse,
    interactions: Sparse | None = None,
    *,
    motifs: Sequence[str] | None = None,
    min_shared: int = 1,
    keep_diagonal: bool = False,
    max_neighbors: int | None = None,
    max_item_degree: int | None = None,
) -> dict[str, Tensor]:
    s = _to_binary_coo(social, "social", infer_social_shape(social, interactions))
    s = _select_entries(s, s.indices()[0] != s.indices()[1])
    b = _drop_zeros(s * s.t())  # mutual links
    u = _drop_zeros(s - b)  # one-way links
    t = u.t().coalesce()
    y = s if interactions is None else _to_binary_coo(interactions, "interactions").to(s.device)

    def symmetrize(half: Tensor) -> Tensor:
        return half + half.t()

    formulas = {
        "M1": lambda: symmetrize(_count_triangles(u, u, t)),
        "M2": lambda: symmetrize(
            _count_triangles(b, u, t) + _count_triangles(u, b, t) + _count_triangles(u, u, b)
        ),
        "M3": lambda: symmetrize(
            _count_triangles(b, b, u) + _count_triangles(b, u, b) + _count_triangles(u, b, b)
        ),
        "M4": lambda: _count_triangles(b, b, b),
        "M5": lambda: symmetrize(
            _count_triangles(u, u, u) + _count_triangles(u, t, u) + _count_triangles(t, u, u)
        ),
        "M6": lambda: symmetrize(_count_triangles(u, b, u)) + _count_triangles(t, u, b),
        "M7": lambda: symmetrize(_count_triangles(b, u, u)) + _count_triangles(u, t, b),
        "M8": lambda: _count_triangles(y, y.t(), b),
        "M9": lambda: symmetrize(_count_triangles(y, y.t(), u)),
        "M10": lambda: _count_copurchases(
            y, b + u + t, min_shared, keep_diagonal, max_neighbors, max_item_degree
        ),
    }
    matrices = {}
    for name in resolve_motifs(motifs, interactions is not None):
        matrix = _drop_zeros(formulas[name]())
        rows, columns = matrix.indices()
        counts = Entries(rows, columns, matrix.values().long(), (s.shape[0], s.shape[0]))
        matrices[name] = counts.to_csr().to_torch()
    return matrices


def motif_channels(
    social: Sparse,
    interactions: Sparse,
    *,
    min_shared: int = 4,
    dtype: torch.dtype | None = None,
    rows: slice = slice(None),
    **purchase_settings: Any,
) -> MotifChannels:
    matrices = motif_adjacency(social, interactions, min_shared=min_shared, **purchase_settings)
    m = [matrix.to_sparse_coo() for matrix in matrices.values()]
    sums = sum(m[1:7], m[0]), m[7] + m[8], m[9]
    row_indices = torch.arange(m[0].shape[0], device=m[0].device)[rows]
    return MotifChannels(
        *(normalize_rows(to_csr(matrix).take(row_indices), dtype) for matrix in sums)
    )
