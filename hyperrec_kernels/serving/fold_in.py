"""Vectors for the users and items that have no training row, from their trained neighbours."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperrec_kernels.sparse import Csr, Entries

Neighbors = tuple[Csr, Tensor, Tensor]  # a matrix of weights; its columns' table and trained mask


class FoldedTable(NamedTuple):
    """`table`, and masks of the rows that were trained and of those that were folded in.

    A row that is neither holds the mean of the trained rows.
    """

    table: Tensor
    is_trained: Tensor
    is_folded: Tensor


def normalize_anchors(anchors: Tensor, score: str) -> Tensor:
    """Vectors as they enter a mean. Under the cosine score their lengths have no meaning."""
    return F.normalize(anchors) if score == "cosine" else anchors


def transpose_matrix(matrix: Csr) -> Csr:
    height, width = matrix.shape
    return Entries(
        matrix.columns.long(), matrix.get_row_indices(), matrix.values, (width, height)
    ).to_csr()


def compute_mean_row(table: Tensor, is_trained: Tensor, score: str) -> Tensor:
    return normalize_anchors(table[is_trained], score).mean(0)


def sum_anchors(neighbors: Neighbors, rows: Tensor, score: str) -> tuple[Tensor, Tensor]:
    """For each of `rows`, the weighted sum of its trained neighbours, and their total weight."""
    matrix, anchors, is_anchor = neighbors
    links = matrix.take(rows)
    is_trained_link = is_anchor[links.columns]
    lengths = links.get_row_indices()[is_trained_link].bincount(minlength=len(rows))
    vectors = normalize_anchors(anchors[links.columns[is_trained_link]], score)
    if not len(vectors):
        return anchors.new_zeros(len(rows), anchors.shape[1]), anchors.new_zeros(len(rows))
    weights = links.values[is_trained_link].to(vectors.dtype)
    sums = torch.segment_reduce(vectors * weights[:, None], "sum", lengths=lengths)
    return sums, torch.segment_reduce(weights, "sum", lengths=lengths)


def fold_in(
    table: Tensor, is_trained: Tensor, neighbors: list[Neighbors], score: str
) -> FoldedTable:
    """Replace each untrained row of `table` by the weighted mean of its trained neighbours."""
    rows, is_folded = (~is_trained).nonzero()[:, 0], torch.zeros_like(is_trained)
    if not len(rows):
        return FoldedTable(table, is_trained, is_folded)
    sums, totals = torch.zeros_like(table[rows]), table.new_zeros(len(rows))
    for entry in neighbors:
        entry_sums, entry_totals = sum_anchors(entry, rows, score)
        sums, totals = sums + entry_sums, totals + entry_totals
    is_folded[rows] = totals > 0
    fallback = compute_mean_row(table, is_trained, score)
    means = torch.where(totals[:, None] > 0, sums / totals[:, None], fallback)
    return FoldedTable(table.index_put((rows,), means), is_trained, is_folded)
