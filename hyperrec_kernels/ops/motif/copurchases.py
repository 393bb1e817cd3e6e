"""Motif M10. The input does not bound its size, so its entries are counted before allocation."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.host_memory import get_memory_limit
from hyperrec_kernels.sparse import Csr, Entries, Sparse, read_entries, read_pattern
from hyperrec_kernels.sparse.grouping import transpose_csr

MAX_COUNTED_ENTRIES = 10**10  # counting takes time in proportion to the entries
_ENTRY_BYTES = 16
_BLOCK_ENTRIES = 2**20
_CACHED_ENTRIES = 2**25  # 256 MiB, of which only the part that is written takes memory
_SAMPLED_ROWS = 256
_SCRATCH_ELEMENTS = 2**28


class TooManyEntriesError(ValueError):
    """M10 has about `entry_count` entries, which is above a limit."""

    def __init__(self, message: str, entry_count: int = 0) -> None:
        super().__init__(message)
        self.entry_count = entry_count


class MatrixTotals(NamedTuple):
    value_sum: int
    entry_count: int


def bind_copurchase_kernel(
    links: Sequence[Tensor], items: Sequence[Tensor], buyers: Sequence[Tensor], **settings: object
) -> Callable[..., None]:
    """The launch of `Copurchases` in csrc/motif/kernel.h, with its inputs and scratch memory.

    `links`, `items` and `buyers` each hold the offsets and the members of a set of lists.
    """
    like, users = buyers[1], len(items[0]) - 1
    backend = native.get_backend(like)
    scratch_width = users + (users + 31) // 32
    workers = min(
        backend.get_threshold(cpu=1, cuda=512), _SCRATCH_ELEMENTS // (scratch_width + 1) + 1
    )
    return partial(
        native.launch_kernel,
        "copurchases",
        like,
        link_offsets=links[0],
        links=links[1],
        item_offsets=items[0],
        items=items[1],
        buyer_offsets=buyers[0],
        buyers=buyers[1],
        users=users,
        workers=workers,
        scratch=like.new_zeros(workers, scratch_width) if backend.is_cuda else None,
        **settings,
    )


class _RowBuilder:
    """Rows of M10: the items that a user shares with users not joined by the symmetric `links`."""

    def __init__(
        self,
        links: Csr,
        interactions: Csr,
        min_shared: int,
        keep_diagonal: bool,
        max_neighbors: int | None,
        max_item_degree: int | None,
    ) -> None:
        users = links.shape[0]
        checks.check_count("min_shared", min_shared, 1)
        max_row_size = (
            users
            if max_neighbors is None
            else checks.check_count("max_neighbors", max_neighbors, 1)
        )
        interactions = _filter_interactions(interactions, min_shared, max_item_degree)
        buyers = transpose_csr(
            interactions.columns, interactions.shape[1], offsets=interactions.offsets
        )
        self.device, self.max_row_size = links.offsets.device, max_row_size
        self._item_degrees = buyers[0].diff()
        self._launch = bind_copurchase_kernel(
            links[:2],
            interactions[:2],
            buyers,
            min_shared=min_shared,
            max_row_size=max_row_size,
            keep_diagonal=keep_diagonal,
        )

    def _count_row_sizes(self, row_users: Tensor, **cache: object) -> Tensor:
        sizes = torch.empty_like(row_users)
        self._launch(row_users=row_users, rows=len(row_users), sizes=sizes, **cache)
        return sizes

    def allocate_cache(self, row_users: Tensor, max_entries: int) -> dict[str, object]:
        """Arguments for `compute_offsets` and `build_rows`, with which rows are computed once."""
        if native.get_backend(row_users).is_cuda:
            return {}
        pair_count = int(self._item_degrees.double().square().sum())
        size = min(
            pair_count, len(row_users) * self.max_row_size, max_entries // 2, _CACHED_ENTRIES
        )
        return {
            "cache": native.new_empty(row_users, (size, 2), torch.int32),
            "cache_offsets": torch.empty_like(row_users),
            "cache_size": size,
        }

    def compute_offsets(self, row_users: Tensor, max_entries: int, **cache: object) -> Tensor:
        """The CSR offsets of these rows. Above `max_entries`, raises TooManyEntriesError."""
        row_count, entry_count = len(row_users), 0
        if row_count * self.max_row_size > max_entries and row_count > _SAMPLED_ROWS:
            # An exact count takes too long far above the limit, so estimate from a sample first.
            # The factor of 2 allows for sampling error; the exact count decides the other cases.
            sample = row_users[:: row_count // _SAMPLED_ROWS].contiguous()
            entry_count = int(self._count_row_sizes(sample).sum()) * row_count // len(sample)
        if entry_count <= 2 * max_entries:
            sizes = self._count_row_sizes(row_users, **cache)
            offsets = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
            if (entry_count := int(offsets[-1])) <= max_entries:
                return offsets
        raise TooManyEntriesError(
            f"M10 would hold about {entry_count:,} entries, and the limit is {max_entries:,}",
            entry_count,
        )

    def build_rows(
        self, row_users: Tensor, offsets: Tensor, **cache: object
    ) -> tuple[Tensor, Tensor]:
        """The CSR columns and values of these rows."""
        columns, values = (native.new_empty(offsets, (int(offsets[-1]),)) for _ in range(2))
        self._launch(
            row_users=row_users,
            rows=len(row_users),
            offsets=offsets,
            columns=columns,
            values=values,
            **cache,
        )
        return columns, values


def build_copurchases(
    links: Csr,
    interactions: Csr,
    rows: range,
    min_shared: int,
    keep_diagonal: bool,
    max_neighbors: int | None,
    max_item_degree: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """CSR arrays of the items that `rows` share with users not joined by the symmetric `links`."""
    builder = _RowBuilder(
        links, interactions, min_shared, keep_diagonal, max_neighbors, max_item_degree
    )
    row_users = torch.arange(rows.start, rows.stop, device=builder.device)
    max_bytes = _get_device_memory(builder.device) // 2
    cache = builder.allocate_cache(row_users, max_bytes // _ENTRY_BYTES)
    try:
        offsets = builder.compute_offsets(row_users, max_bytes // _ENTRY_BYTES, **cache)
    except TooManyEntriesError as error:
        needed_bytes = error.entry_count * _ENTRY_BYTES
        raise ValueError(
            f"M10 would hold about {error.entry_count:,} entries ({needed_bytes / 2**30:.1f} GiB), "
            f"more than half of the memory available on {builder.device} "
            f"({max_bytes / 2**30:.1f} GiB); raise min_shared, set max_neighbors or "
            "max_item_degree, or leave M10 out"
        ) from None
    return offsets, *builder.build_rows(row_users, offsets, **cache)


def count_copurchases(
    social: Sparse, interactions: Sparse, min_shared: int, max_item_degree: int | None
) -> MatrixTotals:
    """The totals of `motif_adjacency`'s M10, from one block of rows at a time."""
    sources, targets, flags, shape = read_entries(social, "social").nonzero()
    ends = torch.cat([sources, targets]), torch.cat([targets, sources])
    links = Entries(*ends, flags.bool().repeat(2), shape).to_csr()
    interactions = read_pattern(interactions, "interactions")
    builder = _RowBuilder(links, interactions, min_shared, False, None, max_item_degree)
    row_users = torch.arange(shape[0], device=builder.device)
    offsets = builder.compute_offsets(row_users, MAX_COUNTED_ENTRIES)
    block_sizes = (offsets[:-1] // _BLOCK_ENTRIES).unique_consecutive(return_counts=True)[1]
    value_sum = 0
    for start, stop in pairwise([0, *block_sizes.cumsum(0).tolist()]):
        block_offsets = offsets[start : stop + 1] - offsets[start]
        value_sum += int(builder.build_rows(row_users[start:stop], block_offsets)[1].sum())
    return MatrixTotals(value_sum, int(offsets[-1]))


def _filter_interactions(interactions: Csr, min_shared: int, max_item_degree: int | None) -> Csr:
    """Drop the hub items, and the users with too few items to share enough with anyone."""
    degrees = interactions.offsets.diff()
    if max_item_degree is None and not ((degrees > 0) & (degrees < min_shared)).any():
        return interactions
    rows, columns = interactions.get_row_indices(), interactions.columns
    if max_item_degree is not None:
        limit = checks.check_count("max_item_degree", max_item_degree, 1)
        mask = torch.bincount(columns)[columns] <= limit
        rows, columns = rows[mask], columns[mask]
    mask = torch.bincount(rows)[rows] >= min_shared
    if len(mask) == len(interactions.columns) and mask.all():
        return interactions
    return Entries(rows[mask], columns[mask], mask[mask], interactions.shape).to_csr()


def _get_device_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return get_memory_limit()
