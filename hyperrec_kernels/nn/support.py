"""A solidity that needs no training: how well the rest of the graph supports an edge.

A user is described by the sum of their items' singular vectors, and an item by that of its users'.
An edge is left out of both sums, since it would otherwise vouch for itself.
"""

from itertools import product

import torch
from torch import Tensor

from hyperrec_kernels._core import checks
from hyperrec_kernels._core.reductions import sum_reproducibly
from hyperrec_kernels.nn.spectral import decompose_interactions
from hyperrec_kernels.ops.lorentz.geometry import normalize
from hyperrec_kernels.ops.ranking.scores import score_pairs
from hyperrec_kernels.ops.spmm.csr_products import multiply_csr
from hyperrec_kernels.sparse import Csr, Entries
from hyperrec_kernels.sparse.grouping import transpose_csr

_RANK, _POWER_ITERATIONS = 32, 2
_POPULARITY_WEIGHT = 0.1  # of the logarithm of an item's degree, beside the cosine
# The solidity is 1/2 at this many standard deviations below the median edge.
_MIDPOINT, _STEEPNESS = 1.3, 2.0
_MIN_SQUARED_NORM = 1e-3  # of a sum of unit vectors, below which it is rounding error
_SIGNAL_RANGE = 1.45, 1.85  # of `Spectrum.signal_ratio`, fitted on validation data
_MIN_DEVIATION = 0.1  # so that equally supported edges keep equal weights
_MIN_NODE_COUNT = 10 * _RANK  # on either side; with fewer, the vectors also describe the noise
_CHUNK_PAIRS = 2**22


class EdgeSupport:
    """`edge_solidity` has a value in (0, 1) for each entry of `interactions`, in CSR order."""

    def __init__(self, interactions: Csr) -> None:
        offsets, columns, _, (_, item_count) = interactions
        spectrum = decompose_interactions(interactions, _RANK, _POWER_ITERATIONS)
        self.users, self.items = normalize(spectrum.users), normalize(spectrum.items)
        ones = self.users.new_ones(len(columns))
        transpose = transpose_csr(columns, item_count, ones, offsets=offsets)
        self.user_sums = multiply_csr((offsets, columns, ones), self.items)
        self.item_sums = multiply_csr(transpose, self.users)
        self.item_degrees = transpose[0].diff()
        logits = self._compute_logits(interactions.get_row_indices(), columns, ones)
        self.median = logits.median()
        variance = sum_reproducibly((logits - self.median).square()) / len(logits)
        self.deviation = variance.sqrt().clamp(min=_MIN_DEVIATION)
        self.edge_solidity = self._convert_logits(logits)
        self.signal_ratio = spectrum.signal_ratio

    def score_pairs(self, user_idx: Tensor, item_idx: Tensor, is_edge: Tensor) -> Tensor:
        """The solidity of any pairs. `is_edge` says which of them are in the graph."""
        return self._convert_logits(self._compute_logits(user_idx, item_idx, is_edge))

    def _convert_logits(self, logits: Tensor) -> Tensor:
        return (_STEEPNESS * ((logits - self.median) / self.deviation + _MIDPOINT)).sigmoid()

    def _compute_logits(self, user_idx: Tensor, item_idx: Tensor, is_edge: Tensor) -> Tensor:
        """The cosine of `y - e·i` and `x - e·u`: y and x are the sums, and e is `is_edge`."""
        yu, yy = ((self.user_sums * x).sum(1) for x in (self.users, self.user_sums))
        xi, xx = ((self.item_sums * x).sum(1) for x in (self.items, self.item_sums))
        log_degrees, logits = self.item_degrees.log1p(), []
        chunks = (x.split(_CHUNK_PAIRS) for x in (user_idx, item_idx, is_edge))
        for users, items, e in zip(*chunks, strict=True):
            yx, yi, ux, ui = products = self.users.new_empty(4, len(users))
            tables = product((self.user_sums, self.users), (self.item_sums, self.items))
            for (left, right), out in zip(tables, products, strict=True):
                score_pairs(left, right, out, user_idx=users, item_idx=items)
            dots = yx + e * (ui - yu[users] - xi[items])
            squares = yy[users] + e * (1 - 2 * yi), xx[items] + e * (1 - 2 * ux)
            cosines = dots * (squares[0] * squares[1]).rsqrt()
            cosines = cosines.where(torch.minimum(*squares) > _MIN_SQUARED_NORM, 0)
            logits.append(cosines + _POPULARITY_WEIGHT * log_degrees[items])
        return torch.cat(logits)


def compute_denoising_weights(interactions: Csr) -> Tensor | None:
    """Each edge's solidity, to a power from 1 on a noisy graph to 0 on a clean one.

    On a graph with strong structure, a weakly supported edge is rare but real. None means ones.
    """
    if min(interactions.shape) < _MIN_NODE_COUNT:
        return None
    support, (noisy, clean) = EdgeSupport(interactions), _SIGNAL_RANGE
    power = round(min((clean - support.signal_ratio) / (clean - noisy), 1), 2)
    return support.edge_solidity.pow(power).cpu() if power > 0 else None


def compute_support(interactions: Csr, user_idx: Tensor, item_idx: Tensor) -> Tensor:
    """The solidity of each user with the item at the same index, whether linked or not."""
    checks.check_index_dtype(interactions.offsets, user_idx=user_idx, item_idx=item_idx)
    checks.check_shape("user_idx", user_idx, "pairs")
    checks.check_shape("item_idx", item_idx, len(user_idx))
    Entries(user_idx, item_idx, user_idx, interactions.shape).check("the pairs")
    keys = interactions.get_row_indices() << 32 | interactions.columns
    queries = user_idx.long() << 32 | item_idx
    is_edge = keys[torch.searchsorted(keys[:-1], queries)] == queries
    return EdgeSupport(interactions).score_pairs(
        user_idx.long().contiguous(), item_idx.contiguous(), is_edge.float()
    )
