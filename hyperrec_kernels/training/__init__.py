"""The training loop, the refit, hyperparameter tuning and comparisons of models."""

from hyperrec_kernels.training.comparison import Comparison, compare_models
from hyperrec_kernels.training.fitting import fit
from hyperrec_kernels.training.loop import DivergenceError

__all__ = ["Comparison", "DivergenceError", "compare_models", "fit"]
