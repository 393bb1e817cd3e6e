"""Motif adjacency matrices M1–M10, and HMGCN's three channels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyperrec_kernels._core import checks
from hyperrec_kernels._core.graph_breaks import run_eagerly
from hyperrec_kernels._core.library import define_op
from hyperrec_kernels.ops.motif.copurchases import build_copurchases
from hyperrec_kernels.ops.motif.links import build_link_graph
from hyperrec_kernels.sparse import (
    Csr,
    Entries,
    Sparse,
    has_own_device,
    infer_social_shape,
    read_entries,
    split_csr_arrays,
)
from hyperrec_kernels.sparse.motifs import MOTIFS, MotifChannels, resolve_motifs
from hyperrec_kernels.sparse.normalization import normalize_rows

# A set of motifs is a bit mask, with M1 lowest.
_SOCIAL, _MUTUAL, _ONE_WAY, _PURCHASE = 0b111_1111, 1 << 7, 1 << 8, 1 << 9


@run_eagerly  # a compiled graph cannot hold a sparse tensor
def motif_adjacency(
    social: Sparse,
    interactions: Sparse | None = None,
    *,
    motifs: Sequence[str] | None = None,
    min_shared: int = 1,
    keep_diagonal: bool = False,
    max_neighbors: int | None = None,
    max_item_degree: int | None = None,
) -> dict[str, Tensor]:
    """For each motif, an int64 CSR tensor whose entry (i, j) counts the instances with both.

    `social` is users × users, with (i, j) for a link i → j, and `interactions` is users × items.
    Both are sets: self-links, repeats and weights make no difference. M1–M7 are the directed
    triangles 030C, 120C, 210, 300, 030T, 120D and 120U. M8, M9 and M10 count the items shared by
    mutual friends, one-way friends and unlinked users. The default is all that the input allows.

    The other keywords apply to M10: it keeps pairs with at least `min_shared` items, each user's
    own item count if `keep_diagonal`, only a row's `max_neighbors` largest entries (so it may not
    be symmetric), and ignores items with more than `max_item_degree` users.
    """
    names = list(dict.fromkeys(resolve_motifs(motifs, interactions is not None)))
    groups = [1 << MOTIFS.index(name) for name in names]
    result = _count_motifs(
        social,
        interactions,
        slice(None),
        groups,
        min_shared,
        keep_diagonal,
        max_neighbors,
        max_item_degree,
    )
    return {name: matrix.to_torch() for name, matrix in zip(names, result, strict=True)}


@run_eagerly
def motif_channels(
    social: Sparse,
    interactions: Sparse,
    *,
    min_shared: int = 4,
    keep_diagonal: bool = False,
    max_neighbors: int | None = None,
    max_item_degree: int | None = None,
    dtype: torch.dtype | None = None,
    rows: slice = slice(None),
) -> MotifChannels:
    """The sums M1–M7, M8–M9 and M10 with each row scaled to sum to 1; empty rows stay empty.

    The keywords are those of `motif_adjacency`. Without `dtype` the values are stored in torch's
    default one and follow the tensor that they multiply. `rows` limits the result, and the work
    of M8–M10, to a range of users.
    """
    groups = [_SOCIAL, _MUTUAL | _ONE_WAY, _PURCHASE]
    result = _count_motifs(
        social,
        interactions,
        rows,
        groups,
        min_shared,
        keep_diagonal,
        max_neighbors,
        max_item_degree,
    )
    return MotifChannels(*(normalize_rows(matrix, dtype) for matrix in result))


def count_link_motifs(social: Sparse, interactions: Sparse) -> list[Csr]:
    """For each linked pair, its triangles (M1–M7) and its shared items (M8–M9)."""
    groups = [_SOCIAL, _MUTUAL | _ONE_WAY]
    return _count_motifs(social, interactions, slice(None), groups, 1, False, None, None)


def _count_motifs(
    social: Sparse, interactions: Sparse | None, rows: slice, *settings: Any
) -> list[Csr]:
    _, min_shared, _, max_neighbors, max_item_degree = settings
    checks.check_count("min_shared", min_shared, 1)
    for name, limit in (("max_neighbors", max_neighbors), ("max_item_degree", max_item_degree)):
        checks.check_count(name, 1 if limit is None else limit, 1)
    links = read_entries(social, "social", infer_social_shape(social, interactions)).nonzero()
    users = links.shape[0]
    if links.shape[1] != users:
        raise ValueError(f"social must be square, got shape {links.shape}")
    pairs: list[Tensor | None] = [links.rows, links.columns, None, None]
    items = 0
    if interactions is not None:
        purchases = read_entries(interactions, "interactions").nonzero()
        if purchases.shape[0] != users:
            raise ValueError(
                f"interactions must have {users} rows, like social, got {purchases.shape}"
            )
        items = purchases.shape[1]
        pairs = [links.rows, links.columns, purchases.rows, purchases.columns]
        if not (has_own_device(social) and has_own_device(interactions)):
            device = (links if has_own_device(social) else purchases).rows.device
            pairs = [indices.to(device) for indices in (*links[:2], *purchases[:2])]
    row_range = range(users)[rows]
    if row_range.step != 1:
        raise ValueError(f"rows must be a slice without a step, got {rows}")
    arrays = _motif_counts_op(*pairs, users, items, row_range.start, len(row_range), *settings)
    return [Csr(*triple, (len(row_range), users)) for triple in split_csr_arrays(arrays)]


def _check_entries(name: str, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> Entries:
    checks.check_index_dtype(
        rows, **{f"the rows of {name}": rows, f"the columns of {name}": columns}
    )
    checks.check_shape(f"the rows of {name}", rows, "entries")
    checks.check_shape(f"the columns of {name}", columns, len(rows))
    result = Entries(rows, columns, torch.ones_like(rows, dtype=torch.bool), shape)
    result.check(name)
    return result


def _compute_motif_arrays(
    sources: Tensor,
    targets: Tensor,
    buyers: Tensor | None,
    items: Tensor | None,
    num_users: int,
    num_items: int,
    first_row: int,
    num_rows: int,
    groups: Sequence[int],
    *purchase_settings: Any,
) -> list[Tensor]:
    if len(groups) > len(MOTIFS) or not all(0 < group <= _PURCHASE for group in groups):
        raise ValueError(f"groups must be at most 10 masks of M1–M9, or of M10 alone, got {groups}")
    _check_entries(
        "social", sources, targets, (checks.check_count("num_users", num_users), num_users)
    )
    rows = range(first_row, first_row + num_rows)
    if not 0 <= rows.start <= rows.stop <= num_users:
        raise ValueError(f"the rows must lie within the {num_users} users, got {rows}")
    links = build_link_graph(sources, targets, num_users, rows)
    counts: dict[str, Tensor] = {}
    if any(group & _SOCIAL for group in groups):
        counts["triangles"] = links.intersect(links.graph, tagged=True)
    if any(group > _SOCIAL for group in groups):
        if buyers is None or items is None:
            raise ValueError("M8, M9 and M10 need interactions, got None")
        checks.check_same_device(sources, "interactions", buyers)
        shape = num_users, checks.check_count("num_items", num_items)
        interactions = _check_entries("interactions", buyers, items, shape).to_csr()
    if any(group & (_MUTUAL | _ONE_WAY) for group in groups):
        counts["shared_items"] = links.intersect(interactions, tagged=False)
    arrays = links.build_matrices([group for group in groups if group != _PURCHASE], **counts)
    for index, group in enumerate(groups):
        if group == _PURCHASE:
            arrays[3 * index : 3 * index] = build_copurchases(
                links.graph, interactions, rows, *purchase_settings
            )
    return arrays


def _create_fake_outputs(sources: Tensor, *arguments: Any) -> list[Tensor]:
    num_rows, groups = arguments[6:8]
    sizes = [torch.library.get_ctx().new_dynamic_size() for _ in groups]
    return [
        sources.new_empty(length, dtype=torch.int64)
        for size in sizes
        for length in (num_rows + 1, size, size)
    ]


# Returns CSR offsets, columns and values for the sum of each group of motifs.
_motif_counts_op = define_op(
    "motif_counts(Tensor sources, Tensor targets, Tensor? buyers, Tensor? items, SymInt num_users, "
    "SymInt num_items, SymInt first_row, SymInt num_rows, int[] groups, int min_shared, "
    "bool keep_diagonal, int? max_neighbors, int? max_item_degree) -> Tensor[]",
    _compute_motif_arrays,
    _create_fake_outputs,
    synchronizes=True,
)
