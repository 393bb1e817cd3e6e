"""Reorders the results of `topk` by their affinity to each user's items.

These functions are internal: their matrices must be valid, and their candidates come from `topk`.
"""

import torch
from torch import Tensor

from hyperrec_kernels._core import native
from hyperrec_kernels._core.dtypes import upcast_half
from hyperrec_kernels.sparse import Csr


def compute_affinities(history: Csr, neighbors: Csr, candidates: Tensor) -> Tensor:
    """`(history @ neighbors).gather(1, candidates)` in float32, with 0 for a candidate of -1."""
    out = native.new_empty(candidates, candidates.shape, torch.float32)
    native.launch_kernel(
        "affinities",
        out,
        history_offsets=history.offsets,
        history_items=history.columns,
        history_weights=history.values.float().contiguous(),
        neighbor_offsets=neighbors.offsets,
        neighbors=neighbors.columns,
        neighbor_weights=neighbors.values.float(),
        candidates=native.as_matrix(candidates),
        user_count=candidates.shape[0],
        candidate_count=candidates.shape[1],
        item_count=neighbors.shape[1],
        out=out,
    )
    return out


def rerank_candidates(
    scores: Tensor, candidates: Tensor, affinities: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """`scores + scale · log(1 + affinities / their row's mean)`, sorted, and its candidates.

    The mean is over the candidates other than -1. Equal scores keep their order.
    """
    scores = native.as_matrix(upcast_half(scores))
    out_scores, out_candidates = (native.new_empty(x, x.shape) for x in (scores, candidates))
    native.launch_kernel(
        "rerank",
        scores,
        scores=scores,
        candidates=native.as_matrix(candidates),
        affinities=affinities,
        user_count=candidates.shape[0],
        candidate_count=candidates.shape[1],
        scale=scale,
        out_scores=out_scores,
        out_candidates=out_candidates,
    )
    return out_scores, out_candidates
