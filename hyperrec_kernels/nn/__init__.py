"""Layers built on the ops."""

from hyperrec_kernels.nn.graph_conv import LGConv
from hyperrec_kernels.nn.hypergraph_conv import HypergraphConv
from hyperrec_kernels.nn.lorentz_layers import LorentzClassifier, LorentzEmbedding, LorentzLinear
from hyperrec_kernels.nn.lorentz_parameter import LearnedCurvature, LorentzParameter
from hyperrec_kernels.nn.motif_conv import MotifConv
from hyperrec_kernels.nn.ranking_head import Batch, RankingHead
from hyperrec_kernels.nn.transformer import HypergraphTransformer

__all__ = [
    "Batch",
    "HypergraphConv",
    "HypergraphTransformer",
    "LGConv",
    "LearnedCurvature",
    "LorentzClassifier",
    "LorentzEmbedding",
    "LorentzLinear",
    "LorentzParameter",
    "MotifConv",
    "RankingHead",
]
