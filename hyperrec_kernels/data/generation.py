"""The built-in data set: generated, so that training needs no download."""

import numpy as np
from numpy.typing import NDArray

from hyperrec_kernels.data.dataset import Dataset
from hyperrec_kernels.data.pairs import Indices

_USER_COUNT, _ITEM_COUNT, _COMMUNITY_COUNT = 2_000, 3_000, 20
_INTERACTION_SAMPLES, _LINK_SAMPLES = 79_000, 14_000  # duplicates are merged
_MIN_SAMPLES_PER_USER = 5
_IN_COMMUNITY_FRACTION = 0.8
_MUTUAL_LINK_FRACTION = 0.35


def synthetic(seed: int = 0) -> Dataset:
    """2,000 users, 3,000 items, about 60,000 interactions and a directed trust graph.

    Activity and popularity follow power laws. User or item n belongs to community n mod 20, and
    users choose both items and friends mostly from their own, so links predict preferences.
    """
    import scipy.sparse

    rng = np.random.default_rng(int(seed) % 2**64)
    activity, popularity = (
        _build_power_law(rng, _USER_COUNT, 0.5),
        _build_power_law(rng, _ITEM_COUNT, 0.8),
    )
    base_users = np.repeat(np.arange(_USER_COUNT), _MIN_SAMPLES_PER_USER)
    users = np.r_[
        base_users, rng.choice(_USER_COUNT, _INTERACTION_SAMPLES - len(base_users), p=activity)
    ]
    items = _sample_targets(rng, users, popularity)
    sources = rng.choice(_USER_COUNT, _LINK_SAMPLES, p=activity)
    links = np.stack([sources, _sample_targets(rng, sources, activity)])
    links = links[:, links[0] != links[1]]
    links = np.hstack([links, links[::-1, rng.random(links.shape[1]) < _MUTUAL_LINK_FRACTION]])

    interactions = scipy.sparse.csr_matrix(
        (np.ones(len(users), bool), (users, items)), (_USER_COUNT, _ITEM_COUNT)
    )
    social = scipy.sparse.csr_matrix(
        (np.ones(links.shape[1], bool), tuple(links)), (_USER_COUNT, _USER_COUNT)
    )
    return Dataset.from_sparse(interactions, social=social, seed=seed)


def _build_power_law(rng: np.random.Generator, size: int, exponent: float) -> NDArray[np.float64]:
    """Probabilities that fall as rank ** -exponent, in random order."""
    weights = (rng.permutation(size) + 5.0) ** -exponent
    return np.asarray(weights / weights.sum())


def _sample_targets(
    rng: np.random.Generator, users: Indices, weights: NDArray[np.float64]
) -> Indices:
    """One sample by weight for each entry of `users`, mostly from that user's community."""
    targets = rng.choice(len(weights), len(users), p=weights)
    is_in_community = rng.random(len(users)) < _IN_COMMUNITY_FRACTION
    for community in range(_COMMUNITY_COUNT):
        members = np.arange(community, len(weights), _COMMUNITY_COUNT)
        mask = is_in_community & (users % _COMMUNITY_COUNT == community)
        targets[mask] = rng.choice(members, mask.sum(), p=weights[members] / weights[members].sum())
    return targets
