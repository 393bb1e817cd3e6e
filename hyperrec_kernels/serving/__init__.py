"""The recommender: recommendations, metrics and exports from a trained model's tables."""

from hyperrec_kernels.serving.loading import load
from hyperrec_kernels.serving.recommender import Reason, Recommender
from hyperrec_kernels.serving.retrieval import RankedUser, Recommendation, Similar

__all__ = ["RankedUser", "Reason", "Recommendation", "Recommender", "Similar", "load"]
