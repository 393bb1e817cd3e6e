"""The log-sum-exp of a score matrix and the InfoNCE loss in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from hyperrec_kernels.reference.ranking import compute_scores


def matmul_logsumexp(
    queries: Tensor,
    keys: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    score: str = "dot",
    curvature_k: float | Tensor = 1.0,
) -> Tensor:
    if isinstance(temperature, Tensor):
        temperature = temperature.reshape(())
    if score == "dot":
        scores = queries @ keys.mT
    else:
        scores = compute_scores(queries.unsqueeze(-2), keys.unsqueeze(-3), score, curvature_k)
    return (scores / temperature).logsumexp(-1)


def info_nce_loss(queries: Tensor, keys: Tensor, *, temperature: float | Tensor = 0.2) -> Tensor:
    if isinstance(temperature, Tensor):
        temperature = temperature.reshape(())
    cosines = F.normalize(queries, dim=-1) @ F.normalize(keys, dim=-1).mT
    losses = -(cosines / temperature).log_softmax(-1).diagonal(dim1=-2, dim2=-1)
    return losses.sum() / max(losses.numel(), 1)
