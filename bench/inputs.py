"""Graphs to measure on: the real set under HYPERREC_DATA, or a generated one of its size."""

import os
from pathlib import Path

import torch

from bench.measure import DEVICE
from hyperrec_kernels.data import read_graph

# The files, then users, links, items and interactions.
SETS = {
    "soc-Epinions1": (["graphs/soc-Epinions1.mat"], 75_888, 508_837, 0, 0),
    "lastfm": (
        ["lastfm/user_friends.dat", "lastfm/user_artists.dat"],
        1892,
        25_434,
        17_632,
        92_834,
    ),
    "yelp-social": (
        ["yelp-social/trust.csv.gz", "yelp-social/ratings.csv.gz"],
        19_539,
        727_384,
        22_228,
        450_884,
    ),
}


def randn(*shape, scale=1.0):
    return scale * torch.randn(shape, device=DEVICE)


def generate_power_law(rows, columns, entries, *, mutual=0.0):
    """A CSR matrix of about `entries` ones, with heavy-tailed row and column degrees."""
    ends = [
        torch.randperm(size)[(torch.rand(entries) ** 2.5 * size).long()] for size in (rows, columns)
    ]
    indices = torch.stack(ends)
    mutual_count = int(entries * mutual / 2)
    indices[:, :mutual_count] = indices[:, entries - mutual_count :].flip(0)
    matrix = torch.sparse_coo_tensor(
        indices, torch.ones(entries), (rows, columns), check_invariants=False
    ).coalesce()
    matrix.values().fill_(1)
    return matrix.to_sparse_csr().to(DEVICE)


def generate_social_graph(users=82_000, links=950_000, *, mutual=0.8, closing=0.15):
    """A CSR matrix with hubs and clustering, and no self-links.

    A share `mutual` of the linked pairs are linked both ways, and a share `closing` of them join
    two users with a friend in common.
    """
    generator = torch.Generator().manual_seed(0)
    pair_count = round(links / (1 + mutual))
    closing_count = round(closing * pair_count)
    weights = (torch.arange(users) + 12.0) ** -0.8
    weights = weights[torch.randperm(users, generator=generator)]
    ends = weights.multinomial(2 * (pair_count - closing_count), True, generator=generator)
    pairs = ends.view(2, -1)[:, ends.view(2, -1)[0].argsort(stable=True)]
    # Consecutive pairs mostly share their first user, so their second users close a triangle.
    starts = torch.randperm(pairs.shape[1] - 1, generator=generator)[:closing_count]
    pairs = torch.cat([pairs, torch.stack([pairs[1, starts], pairs[1, starts + 1]])], 1)
    pairs = pairs[:, pairs[0] != pairs[1]]
    is_mutual = torch.rand(pairs.shape[1], generator=generator) < mutual
    indices = torch.cat([pairs, pairs[:, is_mutual].flip(0)], 1)
    matrix = torch.sparse_coo_tensor(
        indices, torch.ones(indices.shape[1]), (users, users), check_invariants=False
    ).coalesce()
    matrix.values().fill_(1)
    return matrix.to_sparse_csr().to(DEVICE)


def load_social_data(name):
    """A label, the links, and the interactions or None."""
    files, users, links, items, interactions = SETS[name]
    if "HYPERREC_DATA" in os.environ:
        graph = read_graph(*(Path(os.environ["HYPERREC_DATA"], file) for file in files))
        interaction_matrix = None if graph.interactions is None else graph.interactions.to(DEVICE)
        return name, graph.social.to(DEVICE), interaction_matrix
    social = generate_power_law(users, users, links, mutual=0.5).to_sparse_coo()
    off_diagonal = social.indices()[:, social.indices()[0] != social.indices()[1]]
    social = torch.sparse_coo_tensor(
        off_diagonal, torch.ones_like(off_diagonal[0]).float(), social.shape
    )
    interaction_matrix = generate_power_law(users, items, interactions) if items else None
    return f"generated, {name}'s size", social.to_sparse_csr(), interaction_matrix
