"""A randomised SVD of the normalised interactions, for initial embeddings and the temperature."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from hyperrec_kernels._core.reductions import sum_reproducibly
from hyperrec_kernels.ops.hyperedge.attention import gram, transform_rows
from hyperrec_kernels.ops.lorentz.geometry import normalize
from hyperrec_kernels.ops.spmm.csr_products import multiply_csr
from hyperrec_kernels.sparse import Csr
from hyperrec_kernels.sparse.grouping import transpose_csr

_OVERSAMPLING = 16
_POWER_ITERATIONS = 3
# Added to each degree. Otherwise the leading singular vectors describe small, isolated components.
_DEGREE_OFFSET = 10.0
_RANK_TOLERANCE = 1e-8  # on the eigenvalues of a Gram matrix, relative to the largest
# The weight of a row's random values, which separate equal rows and fill columns beyond the rank.
_RANDOM_WEIGHT = 0.05
_is_skipped = ContextVar("is_spectrum_skipped", default=False)


class Spectrum(NamedTuple):
    """The leading singular vectors of both sides.

    `signal_ratio` is the mean of their singular values, over the largest that noise would give.
    """

    users: Tensor
    items: Tensor
    signal_ratio: float

    @torch.no_grad()
    def initialize_tables(self, users: Tensor, items: Tensor, std: float) -> None:
        """Overwrite random tables by the vectors, with each row's root mean square being `std`."""
        for table, vectors in ((users, self.users), (items, self.items)):
            rows = normalize(vectors).to(table).add_(normalize(table), alpha=_RANDOM_WEIGHT)
            table.copy_(normalize(rows).mul_(std * table.shape[1] ** 0.5))


@contextmanager
def skip_spectrum(enabled: bool) -> Iterator[None]:
    """In this block `compute_spectrum` returns None, for a model whose weights will be loaded."""
    token = _is_skipped.set(enabled)
    try:
        yield
    finally:
        _is_skipped.reset(token)


def _decompose_gram(x: Tensor) -> tuple[Tensor, Tensor]:
    """The right singular vectors of `x`, and its singular values: largest first, noise as 0."""
    squares, vectors = torch.linalg.eigh(gram(x).cpu())
    values = squares.sqrt().where(squares > _RANK_TOLERANCE * squares[-1], 0)
    return vectors.flip(1).to(x.device), values.flip(0).to(x.device)


def compute_spectrum(interactions: Csr, rank: int) -> Spectrum | None:
    """`decompose_interactions` for initial embeddings, or None if there are no interactions."""
    if _is_skipped.get() or not len(interactions.columns):
        return None
    return decompose_interactions(interactions, rank, _POWER_ITERATIONS)


def decompose_interactions(interactions: Csr, rank: int, power_iterations: int) -> Spectrum:
    """The top `rank` components of `interactions`, with entries 1 / √(product of degrees).

    Its seed is fixed, so that ranks with different seeds agree.
    """
    offsets, columns, _, (num_users, num_items) = interactions
    user_degrees, item_degrees = offsets.diff(), columns.bincount(minlength=num_items)
    values = (user_degrees + _DEGREE_OFFSET).rsqrt().repeat_interleave(user_degrees)
    values *= (item_degrees + _DEGREE_OFFSET).rsqrt().index_select(0, columns)
    matrix = offsets, columns, values
    # Only the side with fewer rows is orthonormalised.
    sides = [matrix, transpose_csr(columns, num_items, values, offsets=offsets)]
    order = 1 if num_users <= num_items else -1
    to_short, to_long = sides[::order]
    shape, generator = (min(num_users, num_items), rank + _OVERSAMPLING), torch.Generator("cpu")
    short = torch.randn(shape, generator=generator.manual_seed(0), device="cpu").to(values)
    for _ in range(power_iterations):
        short = multiply_csr(to_short, multiply_csr(to_long, short))
        vectors, norms = _decompose_gram(short)
        short = transform_rows(short, (vectors / norms).where(norms > 0, 0))
    long = multiply_csr(to_long, short)
    vectors, singular_values = (x[..., :rank] for x in _decompose_gram(long))
    users, items = (transform_rows(x, vectors) for x in (short, long)[::order])
    # The Marchenko-Pastur edge of a random matrix with the same shape and Frobenius norm.
    noise_edge = float(sum_reproducibly(values.square())) ** 0.5 * sum(
        int(degrees.count_nonzero()) ** -0.5 for degrees in (user_degrees, item_degrees)
    )
    return Spectrum(users, items, float(singular_values.mean()) / noise_edge)
