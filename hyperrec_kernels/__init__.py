"""Fused C++/CUDA ops for hypergraph and hyperbolic recommenders, and the models built on them."""

import importlib
import os
import pkgutil
import sys

from hyperrec_kernels import ops


def _is_command() -> bool:
    """Whether the `hyperrec` command is importing the package, before any code of `cli` runs."""
    if sys.argv[:1] == ["-m"]:  # Python is still looking for the module that follows -m
        return sys.orig_argv[-len(sys.argv)] == __package__
    return [os.path.basename(program) for program in sys.argv[:1]] == ["hyperrec"]


__lazy_modules__ = [
    "hyperrec_kernels",
    "hyperrec_kernels.data",
    "hyperrec_kernels.distributed",
    "hyperrec_kernels.models",
    "hyperrec_kernels.models.config",
    "hyperrec_kernels.serving",
    "hyperrec_kernels.training",
]
_OP_MODULES = [module.name for module in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}.")]
# torch.compile cannot resolve a lazy import, so only the command defers what a graph may call.
_TRACED_MODULES = [f"{__name__}.{name}" for name in ("lorentz", "reference", "sparse")]
if _is_command():
    __lazy_modules__ += _TRACED_MODULES + _OP_MODULES

from hyperrec_kernels import datasets, distributed, lorentz, metrics, models, nn, optim, reference
from hyperrec_kernels.data import Dataset
from hyperrec_kernels.distributed import across_ranks
from hyperrec_kernels.models import register_model
from hyperrec_kernels.models.config import TrainConfig
from hyperrec_kernels.ops.edge_softmax.softmax import edge_softmax
from hyperrec_kernels.ops.hyperedge.attention import (
    gram,
    hyperedge_aggregate,
    hyperedge_broadcast,
    kv_aggregate,
)
from hyperrec_kernels.ops.logsumexp.info_nce import info_nce_loss
from hyperrec_kernels.ops.logsumexp.matmul import matmul_logsumexp
from hyperrec_kernels.ops.motif.adjacency import motif_adjacency, motif_channels
from hyperrec_kernels.ops.ranking.loss import ranking_loss
from hyperrec_kernels.ops.sampling.negatives import sample_negatives
from hyperrec_kernels.ops.sddmm.products import sddmm
from hyperrec_kernels.ops.solidity.labels import solidity_logits
from hyperrec_kernels.ops.spmm.matmul import spmm
from hyperrec_kernels.ops.spmm.propagation import propagate
from hyperrec_kernels.ops.topk.search import topk
from hyperrec_kernels.ops.topk.tables import PreparedItems, prepare_items
from hyperrec_kernels.serving import Recommender, load
from hyperrec_kernels.sparse import SparseMatrix, build_bipartite_adjacency
from hyperrec_kernels.training import Comparison, DivergenceError, compare_models, fit

__version__ = "0.2.0"
__all__ = [
    "Comparison",
    "Dataset",
    "DivergenceError",
    "PreparedItems",
    "Recommender",
    "SparseMatrix",
    "TrainConfig",
    "across_ranks",
    "build_bipartite_adjacency",
    "compare_models",
    "datasets",
    "distributed",
    "edge_softmax",
    "fit",
    "gram",
    "hyperedge_aggregate",
    "hyperedge_broadcast",
    "info_nce_loss",
    "kv_aggregate",
    "load",
    "lorentz",
    "matmul_logsumexp",
    "metrics",
    "models",
    "motif_adjacency",
    "motif_channels",
    "nn",
    "optim",
    "prepare_items",
    "propagate",
    "ranking_loss",
    "reference",
    "register_model",
    "sample_negatives",
    "sddmm",
    "solidity_logits",
    "spmm",
    "topk",
]


# `torch.ops.hyperrec` and `torch.export.load` need the ops registered after a bare import. The
# command imports only what its subcommand uses, so `hyperrec --help` does not load torch.
if not _is_command():
    for _name in _TRACED_MODULES + _OP_MODULES:
        importlib.import_module(_name)
