"""The matrices of a `Reranking`: each item's neighbours and bias, and each user's friends."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperrec_kernels._core import native
from hyperrec_kernels.ops.motif.adjacency import count_link_motifs
from hyperrec_kernels.ops.motif.neighbors import find_item_neighbors
from hyperrec_kernels.runs.run import Reranking
from hyperrec_kernels.sparse import Csr, Entries, Sparse, read_pattern
from hyperrec_kernels.sparse.confidence import compute_item_totals

_NEIGHBOR_COUNT = 100
_MAX_HYPEREDGE_SIZE = 256
_REFRESH_RATIO = 1.15


def build_neighbors(
    interactions: Csr, power: float | None, degree_power: float, rows: Tensor | None = None
) -> Csr:
    """The `neighbors` of a `Reranking` with these powers, or some of their rows.

    Neighbours are selected by a power halfway to 0.5, so that popular items do not fill each row.
    """
    selection_power = (degree_power + 0.5) / 2
    neighbors = find_item_neighbors(
        interactions, _NEIGHBOR_COUNT, _MAX_HYPEREDGE_SIZE, rows, degree_power=selection_power
    )
    if power is not None and len(neighbors.values):
        factors = interactions.columns.bincount().float() ** (selection_power - degree_power)
        values = neighbors.values.mul_(factors.index_select(0, neighbors.columns)).pow_(power)
        lengths = neighbors.offsets.diff()
        sums = torch.segment_reduce(values, "sum", lengths=lengths)
        values.div_(sums.repeat_interleave(lengths, output_size=len(values)))
    return neighbors


def build_friends(social: Sparse, interactions: Csr) -> Csr:
    """Each link weighted by its motifs, M1–M9, and divided by the number of links to the friend."""
    links = read_pattern(social, "social").to(interactions.offsets.device)
    rows, columns = links.get_row_indices(), links.columns.long()
    rows, columns = rows[rows != columns], columns[rows != columns]
    weights, keys = 1 / columns.bincount()[columns].float(), rows * links.shape[1] + columns
    for counts in count_link_motifs(links.to_torch(), interactions.to_torch()):
        count_keys = counts.get_row_indices() * links.shape[1] + counts.columns
        indices = torch.searchsorted(count_keys, keys)
        count_keys, values = (F.pad(x, (0, 1), value=-1) for x in (count_keys, counts.values))
        weights *= (1 + values[indices].where(count_keys[indices] == keys, 0).sqrt()).square()
    return Entries(rows, columns, weights, links.shape).to_csr()


def compute_bias_terms(history: Csr) -> dict[str, Tensor]:
    """The values of each item that `popularity_weight` and `rarity_weight` multiply."""
    totals = compute_item_totals(history)
    return {"bias": totals.log1p(), "rarity": -1 / (1 + totals)}


def build_item_biases(history: Csr, reranking: Reranking) -> Tensor | None:
    """The `item_biases` for the weights of `reranking`, or None if both are 0."""
    if not (reranking.popularity_weight or reranking.rarity_weight):
        return None
    terms = compute_bias_terms(history)
    biases = reranking.popularity_weight * terms["bias"] + reranking.rarity_weight * terms["rarity"]
    biases = reranking.temperature * (biases - biases.min())
    return biases.to(history.offsets.device, torch.float32)


def rebuild_matrices(reranking: Reranking, history: Csr, social: Sparse | None) -> Reranking:
    """`reranking` for tables that were trained on the weighted interactions `history`."""
    history = history.to(reranking.neighbors.offsets.device)
    neighbors = build_neighbors(history, reranking.neighbor_power, reranking.degree_power)
    return _rebuild_other_terms(reranking._replace(neighbors=neighbors), history, social)


def _rebuild_other_terms(reranking: Reranking, history: Csr, social: Sparse | None) -> Reranking:
    return reranking._replace(
        friends=None if social is None else reranking.friends and build_friends(social, history),
        item_biases=build_item_biases(history, reranking),
    )


def update_matrices(
    reranking: Reranking, earlier_counts: Tensor, interactions: Csr, social: Sparse | None
) -> Reranking:
    """`rebuild_matrices` for the items whose user counts have grown from `earlier_counts`.

    A row is recomputed when the count passes a power of `_REFRESH_RATIO`, so no row misses more
    than that share of its item's users, and popular items, which cost most, are rarely recomputed.
    """
    item_count = interactions.shape[1]
    counts = interactions.columns.bincount(minlength=item_count)
    earlier_counts = F.pad(earlier_counts, (0, item_count - len(earlier_counts)))
    levels = (
        torch.stack([earlier_counts, counts]).double().log() / math.log(_REFRESH_RATIO)
    ).floor()
    rows = (levels[0] != levels[1]).nonzero()[:, 0]
    neighbors = reranking.neighbors
    fresh = build_neighbors(interactions, reranking.neighbor_power, reranking.degree_power, rows)
    # The rows of new items start empty.
    sizes = F.pad(neighbors.offsets.diff(), (0, item_count - neighbors.shape[0]))
    offsets = F.pad(sizes.cumsum(0), (1, 0))
    starts, stops = [0, *offsets[rows + 1].tolist()], [*offsets[rows].tolist(), None]
    fresh_sizes = fresh.offsets.diff()

    def splice_rows(old: Tensor, new: Tensor) -> Tensor:
        kept = [old[start:stop] for start, stop in zip(starts, stops, strict=True)]
        replaced = new.split([*fresh_sizes.tolist(), 0])
        out = native.new_empty(old, (int(new_offsets[-1]),))
        return torch.cat([x for pair in zip(kept, replaced, strict=True) for x in pair], out=out)

    new_offsets = F.pad(sizes.index_put((rows,), fresh_sizes).cumsum(0), (1, 0))
    columns, values = map(splice_rows, neighbors[1:3], fresh[1:3])
    neighbors = Csr(new_offsets, columns, values, (item_count, item_count))
    return _rebuild_other_terms(reranking._replace(neighbors=neighbors), interactions, social)
