"""Vectors for the users who have links and no interaction, from those of their friends."""

from typing import NamedTuple

import torch
from torch import Tensor

from hyperrec_kernels.serving.fold_in import FoldedTable, compute_mean_row, sum_anchors
from hyperrec_kernels.sparse import Csr, Entries

# Few friends say little. So the mean user counts as this many more of them, and the result is
# moved towards the origin, where Lorentz distances rank by popularity.
_PRIOR_WEIGHT = 2.0
_SHRINKAGE = 0.5


class SocialOnlyUsers(NamedTuple):
    """A mask of those users, and the users × users matrix of the friends who embed each one."""

    mask: Tensor
    friends: Csr


def find_social_only_users(interactions: Csr, links: Csr) -> Tensor:
    """A mask of the users who have no interaction, and a link in either direction."""
    is_linked = (links.offsets.diff() > 0).index_fill(0, links.columns.long(), True)
    return is_linked & (interactions.offsets.diff() == 0)


def select_friends(links: Csr, is_selected: Tensor, is_trained: Tensor) -> Csr:
    """For each selected user, the trained users whom they follow, or else who follow them."""
    sources, targets = links.get_row_indices(), links.columns.long()
    is_outgoing = is_selected[sources] & is_trained[targets]
    needs_followers = is_selected.index_fill(0, sources[is_outgoing], False)
    is_incoming = needs_followers[targets] & is_trained[sources]
    rows = torch.cat([sources[is_outgoing], targets[is_incoming]])
    columns = torch.cat([targets[is_outgoing], sources[is_incoming]])
    return Entries(rows, columns, torch.ones_like(rows, dtype=torch.bool), links.shape).to_csr()


def blend_friends(sums: Tensor, counts: Tensor, mean_user: Tensor) -> Tensor:
    """The vectors of users who have `counts` friends, whose vectors add up to `sums`."""
    return _SHRINKAGE * (sums + _PRIOR_WEIGHT * mean_user) / (counts[:, None] + _PRIOR_WEIGHT)


def embed_social_only_users(
    users: FoldedTable, social_only: SocialOnlyUsers, score: str
) -> FoldedTable:
    """`users`, with each untrained user of `social_only` embedded from their friends."""
    rows = (social_only.mask & ~users.is_trained).nonzero()[:, 0]
    sums, counts = sum_anchors((social_only.friends, users.table, users.is_trained), rows, score)
    mean_user = compute_mean_row(users.table, users.is_trained, score)
    vectors = blend_friends(sums, counts, mean_user).where(counts[:, None] > 0, mean_user)
    return users._replace(
        table=users.table.index_put((rows,), vectors),
        is_folded=users.is_folded.index_put((rows,), counts > 0),
    )
