"""Turns the raw weights of interactions into the factors that models learn from."""

import torch
from torch import Tensor

from hyperrec_kernels._core.reductions import sum_reproducibly
from hyperrec_kernels.sparse.csr import Csr

_MIN_CONFIDENCE = 1e-6  # so that an old event's gradient does not become subnormal
_MIN_USER_FACTOR = 0.01


def divide_by_mean(x: Tensor) -> Tensor:
    """`x / x.mean()`, with a float64 mean whose bits do not depend on the thread count."""
    return x / (sum_reproducibly(x.double()) / len(x))


def _compute_row_means(weights: Csr) -> Tensor:
    """The mean of its row, for each entry. Raw weights can overflow a sum in float32."""
    lengths = weights.offsets.diff()
    means = torch.segment_reduce(weights.values.double(), "mean", lengths=lengths, initial=0)
    return means.repeat_interleave(lengths)


def compute_confidences(
    weights: Csr, *, discounts_users: bool = False, mean_weight: float | None = None
) -> Csr:
    """`log₂(1 + weight / the mean of its row)` in float32, for positive `weights`.

    So the scale of a user's weights does not matter, and one outlier cannot dominate. With
    `discounts_users`, a row whose mean is below that of all entries is also scaled by that ratio.
    If `weights` are some rows of a matrix, `mean_weight` is the mean of all of its entries.
    """
    if not len(weights.values):
        return weights._replace(values=weights.values.float())
    means = _compute_row_means(weights)
    values = (1 + weights.values / means).log2_().clamp_(min=_MIN_CONFIDENCE)
    if discounts_users:
        ratios = divide_by_mean(means) if mean_weight is None else means / mean_weight
        values *= ratios.clamp_(_MIN_USER_FACTOR, 1)
    return weights._replace(values=values.float())


def compute_item_totals(confidences: Csr) -> Tensor:
    """The float64 column sums, scaled so that the mean entry is 1.

    They are summed on the CPU, where the order of the additions is fixed.
    """
    values = confidences.values.cpu().double()
    return confidences.columns.cpu().bincount(divide_by_mean(values), confidences.shape[1])
