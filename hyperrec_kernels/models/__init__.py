"""The recommenders, as `nn.Module`s, and what a new one is built from."""

from hyperrec_kernels._core.settings import setting
from hyperrec_kernels.models.base import Model
from hyperrec_kernels.models.baselines import MF, LightGCN, LightGCNConfig, Popular
from hyperrec_kernels.models.config import WHOLE_GRAPH_TRAINING, ModelConfig
from hyperrec_kernels.models.hmgcn import HMGCN, HMGCNConfig
from hyperrec_kernels.models.registry import MODELS, register_model
from hyperrec_kernels.models.sht import SHT, SHTConfig

__all__ = [
    "HMGCN",
    "MF",
    "MODELS",
    "SHT",
    "WHOLE_GRAPH_TRAINING",
    "HMGCNConfig",
    "LightGCN",
    "LightGCNConfig",
    "Model",
    "ModelConfig",
    "Popular",
    "SHTConfig",
    "register_model",
    "setting",
]
