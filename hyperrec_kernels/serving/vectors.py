"""Turns every score into a plain inner product that ranks each user's items in the same order.

For tangents u and v of norms a and b, at distance d once on the hyperboloid,
1 − cosh d / cosh a = tanh a · sinh b · û·v̂ − (cosh b − 1). That falls as d grows. Unlike the
Lorentz product itself, it is accurate near the origin and is bounded in u.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperrec_kernels.ops.topk.search import topk


def compute_user_vectors(users: Tensor, score: str) -> Tensor:
    if not score.startswith("lorentz"):
        return F.normalize(users) if score == "cosine" else users
    radius = users.norm(dim=1, keepdim=True)
    return F.pad(F.normalize(users) * radius.tanh(), (0, 1), value=1)


def compute_item_vectors(items: Tensor, score: str) -> Tensor:
    if not score.startswith("lorentz"):
        return compute_user_vectors(items, score)
    radius = items.norm(dim=1, keepdim=True)
    return torch.cat([F.normalize(items) * radius.sinh(), -2 * (radius / 2).sinh().square()], 1)


def measure_agreement(
    tables: tuple[Tensor, Tensor], score: str, vectors: tuple[Tensor, Tensor]
) -> float:
    """The fraction of the top ten items of up to 256 users that `vectors` also rank there."""
    if not vectors[1].square().sum(1).mul(4).isfinite().all():
        return 0.0
    step, k = len(tables[0]) // 256 + 1, min(10, len(tables[1]))
    expected = topk(tables[0][::step], tables[1], k, score=score)[1]
    actual = topk(vectors[0][::step], vectors[1], k)[1]
    return float((expected[:, :, None] == actual[:, None]).any(2).double().mean())
