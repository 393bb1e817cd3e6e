"""Every op in plain PyTorch, under the same name and signature: to read, and to test against."""

from hyperrec_kernels.reference import lorentz
from hyperrec_kernels.reference.hyperedge import (
    gram,
    hyperedge_aggregate,
    hyperedge_broadcast,
    kv_aggregate,
)
from hyperrec_kernels.reference.logsumexp import info_nce_loss, matmul_logsumexp
from hyperrec_kernels.reference.motif import motif_adjacency, motif_channels
from hyperrec_kernels.reference.ranking import ranking_loss, sample_negatives, topk
from hyperrec_kernels.reference.solidity import solidity_logits
from hyperrec_kernels.reference.sparse import edge_softmax, propagate, sddmm, spmm

__all__ = [
    "edge_softmax",
    "gram",
    "hyperedge_aggregate",
    "hyperedge_broadcast",
    "info_nce_loss",
    "kv_aggregate",
    "lorentz",
    "matmul_logsumexp",
    "motif_adjacency",
    "motif_channels",
    "propagate",
    "ranking_loss",
    "sample_negatives",
    "sddmm",
    "solidity_logits",
    "spmm",
    "topk",
]
