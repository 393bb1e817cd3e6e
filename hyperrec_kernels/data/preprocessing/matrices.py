"""Converts pairs of ids to boolean SciPy CSR matrices."""

__lazy_modules__ = ["torch", "hyperrec_kernels.sparse.csr"]

from collections.abc import Collection
from itertools import chain, count, repeat
from typing import Any

import numpy as np
import torch

from hyperrec_kernels.data.messages import DataError, Report, note_count
from hyperrec_kernels.data.pairs import Ids, Indices, Pairs
from hyperrec_kernels.sparse.csr import build_csr_tensor

Matrix = Any
IdMap = dict[str, int]


def build_id_map(*columns: Ids, known: Collection[str] = ()) -> IdMap:
    """Index the `known` ids, then the rest by length and text, which sorts numbers by value."""
    labels = sorted(chain.from_iterable(column.labels for column in columns))
    labels.sort(key=len)
    is_distinct = len(columns) == 1 and not known
    ordered = labels if is_distinct else dict.fromkeys(chain(known, labels))
    return dict(zip(ordered, count()))


def lookup_indices(ids: Ids, id_map: IdMap) -> Indices:
    """The index of each entry in `id_map`, or -1 if it is missing."""
    return np.fromiter(map(id_map.get, ids.labels, repeat(-1)), np.int32)[ids.codes]


def lookup_flat_indices(pairs: Pairs, users: IdMap, items: IdMap) -> Indices:
    """user · len(items) + item, for the pairs whose user and item are both known."""
    rows, columns = lookup_indices(pairs.left, users), lookup_indices(pairs.right, items)
    return (rows.astype(np.int64) * len(items) + columns)[(rows >= 0) & (columns >= 0)]


def build_boolean_matrix(rows: Indices, columns: Indices, shape: tuple[int, int]) -> Matrix:
    import scipy.sparse

    return scipy.sparse.csr_matrix((np.ones(len(rows), bool), (rows, columns)), shape)


def build_interaction_matrix(pairs: Pairs, users: IdMap, items: IdMap, report: Report) -> Matrix:
    rows, columns = lookup_indices(pairs.left, users), lookup_indices(pairs.right, items)
    matrix = build_boolean_matrix(rows, columns, (len(users), len(items)))
    report.record_dropped(
        "duplicates", pairs.name, len(rows) - matrix.nnz, "duplicate", "merged {}"
    )
    return matrix


def append_social_only_users(
    users: IdMap, links: Pairs, interactions: list[Pairs], report: Report
) -> IdMap:
    """`users`, and then the users of `links` who are in none of the unfiltered `interactions`.

    If no link joins two of `users`, the ids probably do not match, and none is appended.
    """
    sources, targets = lookup_indices(links.left, users), lookup_indices(links.right, users)
    if not ((sources >= 0) & (targets >= 0) & (sources != targets)).any():
        return users
    links = links.select((sources < 0) | (targets < 0))
    link_users = build_id_map(links.left, links.right)
    sources, targets = (lookup_indices(ids, link_users) for ids in (links.left, links.right))
    links = links.select(sources != targets)
    labels = {*links.left.labels, *links.right.labels}
    labels.difference_update(*(pairs.left.labels for pairs in interactions))
    note_count(report.notes, links.name, len(labels), "user", "kept {} known only from the links")
    return build_id_map(Ids(list(labels), np.arange(len(labels))), known=users)


def build_link_matrix(pairs: Pairs, users: IdMap, undirected: bool, report: Report) -> Matrix:
    """The links between two different members of `users`."""
    name = pairs.name
    sources, targets = lookup_indices(pairs.left, users), lookup_indices(pairs.right, users)
    known = (sources >= 0) & (targets >= 0)
    keep = known & (sources != targets)
    if not keep.any():
        raise DataError(
            f"{name}: no link joins two different users of the data; "
            "check that its two columns hold user ids"
        )
    unknown_users = {
        *pairs.left.select(sources < 0).labels,
        *pairs.right.select(targets < 0).labels,
    }
    matrix = build_boolean_matrix(sources[keep], targets[keep], (len(users), len(users)))
    for cause, dropped_count, noun, template in (
        ("social_only_users", len(unknown_users), "user", "dropped {} known only from the links"),
        ("social_only_links", (~known).sum(), "link", "dropped {} with a user known only there"),
        ("self_links", (known & ~keep).sum(), "self-link", "dropped {}"),
        ("duplicate_links", keep.sum() - matrix.nnz, "duplicate", "merged {}"),
    ):
        report.record_dropped(cause, name, int(dropped_count), noun, template)
    return matrix + matrix.T if undirected else matrix


def to_torch(matrix: Matrix) -> torch.Tensor:
    matrix.sort_indices()
    offsets, columns = (torch.from_numpy(a).long() for a in (matrix.indptr, matrix.indices))
    ones = torch.ones(len(columns), dtype=torch.float32, device="cpu")
    return build_csr_tensor(offsets, columns, ones, matrix.shape)
