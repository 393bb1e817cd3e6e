"""Scores, ranking losses, negative sampling and top-k in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperrec_kernels._core import checks
from hyperrec_kernels._core.dtypes import Curvature
from hyperrec_kernels._core.reductions import reduce_losses
from hyperrec_kernels.reference import lorentz
from hyperrec_kernels.sparse import Shape, Sparse, expand_row_offsets, read_pattern


def compute_scores(users: Tensor, items: Tensor, score: str, k: Curvature) -> Tensor:
    """The scores of rows that broadcast against each other."""
    k = k.reshape(()) if isinstance(k, Tensor) else k
    if score == "lorentz":
        return -lorentz.tangent_dist(users, items, k=k)
    if score == "lorentz_sq":
        return -lorentz.tangent_sqdist(users, items, k=k)
    if score == "lorentz_points":
        return -lorentz.dist(users, items, k=k)
    if score == "lorentz_points_sq":
        return -lorentz.sqdist(users, items, k=k)
    if score == "points":
        return lorentz.dist(F.pad(users, (1, 0)), F.pad(items, (1, 0)), k=k)
    if score == "cosine":
        users, items = F.normalize(users, dim=-1), F.normalize(items, dim=-1)
    return (users * items).sum(-1)


def compute_all_scores(users: Tensor, items: Tensor, score: str, k: Curvature) -> Tensor:
    if score == "cosine":
        return F.normalize(users, dim=-1) @ F.normalize(items, dim=-1).T
    return users @ items.T if score == "dot" else compute_scores(users[:, None], items, score, k)


def compute_row_losses(gaps: Tensor, is_negative: Tensor, loss: str, margin: float) -> Tensor:
    """Each row's loss, over the `gaps` where `is_negative` is true."""
    if loss == "softmax":
        return F.pad(gaps.where(is_negative, -torch.inf), (1, 0)).logsumexp(1)
    terms = F.relu(gaps + margin) if loss == "margin" else -F.logsigmoid(-gaps)
    return terms.where(is_negative, 0).sum(1) / is_negative.sum(1).clamp(min=1)


def _gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    """Unlike indexing, this refuses a negative index."""
    return table.index_select(0, indices.flatten()).view(*indices.shape, table.shape[1])


def ranking_loss(
    users: Tensor,
    items: Tensor,
    user_idx: Tensor,
    pos_idx: Tensor,
    neg_idx: Tensor,
    *,
    score: str = "dot",
    loss: str = "margin",
    margin: float = 1.0,
    temperature: float | Tensor = 1.0,
    weight: Tensor | None = None,
    reduction: str = "mean",
    curvature_k: Curvature = 1.0,
) -> Tensor:
    user_rows = _gather_rows(users, user_idx)
    positive = compute_scores(user_rows, _gather_rows(items, pos_idx), score, curvature_k)
    neg_idx = neg_idx if neg_idx.dim() == 2 else neg_idx[:, None]
    if neg_idx.shape[0] == 1:
        negative = compute_all_scores(
            user_rows, _gather_rows(items, neg_idx[0]), score, curvature_k
        )
    else:
        negative = compute_scores(
            user_rows[:, None], _gather_rows(items, neg_idx), score, curvature_k
        )
    temperature = temperature.reshape(()) if isinstance(temperature, Tensor) else temperature
    gaps = (negative - positive[:, None]) / temperature
    return reduce_losses(
        compute_row_losses(gaps, neg_idx != pos_idx[:, None], loss, margin), weight, reduction
    )


def sum_edge_losses(
    offsets: Tensor,
    columns: Tensor,
    users: Tensor,
    items: Tensor,
    user_offsets: Tensor,
    score: str,
    temperature: Tensor | float,
    k: float,
    factors: Tensor | None = None,
) -> Tensor:
    """`Σ factor · softplus(user_offsets[u] - score(u, i) / temperature)` over a CSR matrix."""
    rows = expand_row_offsets(offsets.long(), columns.shape[0])
    scores = compute_scores(_gather_rows(users, rows), _gather_rows(items, columns), score, k)
    losses = -F.logsigmoid(scores / temperature - user_offsets.index_select(0, rows))
    return (losses if factors is None else losses * factors).sum()


def _build_mask(a: Sparse, name: str, device: torch.device, shape: Shape | None = None) -> Tensor:
    sets = read_pattern(a, name, shape).to(device)
    mask = torch.zeros(sets.shape, dtype=torch.bool, device=device)
    mask[sets.get_row_indices(), sets.columns] = True
    return mask


def sample_negatives(seen: Sparse, user_idx: Tensor, count: int) -> Tensor:
    """The same distribution as the op, from torch's own generator, so the samples differ."""
    unseen = ~_build_mask(seen, "seen", user_idx.device)[user_idx]
    return torch.multinomial(unseen.float(), count, replacement=True)


def topk(
    users: Tensor,
    items: Tensor,
    k: int,
    *,
    exclude: Sparse | None = None,
    item_mask: checks.Indices | None = None,
    score: str = "dot",
    curvature_k: Curvature = 1.0,
) -> tuple[Tensor, Tensor]:
    table = compute_all_scores(users, items, score, curvature_k).detach()
    if exclude is not None:
        table = table.masked_fill(
            _build_mask(exclude, "exclude", users.device, (len(users), len(items))), -torch.inf
        )
    if item_mask is not None:
        table = table.masked_fill(~checks.convert_indices(item_mask, table), -torch.inf)
    table = F.pad(table, (0, max(k - items.shape[0], 0)), value=-torch.inf)
    best, indices = (part[:, :k] for part in table.sort(descending=True, stable=True))
    return best, indices.masked_fill(best == -torch.inf, -1)
