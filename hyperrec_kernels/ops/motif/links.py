"""The undirected social graph, and the motifs M1–M9, which are non-zero only on its links."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels.sparse import Csr
from hyperrec_kernels.sparse.grouping import sort_entries, transpose_csr


class LinkGraph(NamedTuple):
    """The undirected graph. Its values are tags: 1 for row → column, 2 for the reverse, 3 both."""

    graph: Csr
    sources: Tensor | None  # the row of each entry, for CUDA
    rows: range  # the users whose rows are computed

    def intersect(self, lists: Csr, *, tagged: bool) -> Tensor:
        offsets, columns, tags, shape = self.graph
        counts = native.new_empty(columns, (7 if tagged else 1, len(columns))).zero_()
        native.launch_kernel(
            "link_counts",
            counts,
            link_offsets=offsets,
            links=columns,
            sources=self.sources,
            tags=tags if tagged else None,
            list_offsets=lists.offsets,
            lists=lists.columns,
            users=shape[0],
            entries=len(columns),
            universe=lists.shape[1],
            counts=counts,
            first_user=self.rows.start,
            last_user=self.rows.stop,
        )
        return counts

    def build_matrices(self, groups: list[int], **counts: Tensor) -> list[Tensor]:
        """For each group of motifs, the CSR arrays of the links whose count is not zero."""
        offsets, columns, tags, _ = self.graph
        row_count = len(self.rows)
        launch = functools.partial(
            native.launch_kernel,
            "link_matrices",
            offsets,
            link_offsets=offsets,
            links=columns,
            tags=tags,
            first_user=self.rows.start,
            rows=row_count,
            groups=groups,
            group_count=len(groups),
            **counts,
        )
        ends = offsets.new_zeros(len(groups) * row_count + 1)
        launch(sizes=ends[1:])
        ends.cumsum_(0)
        sizes = ends[::row_count].diff().tolist() if row_count else [0] * len(groups)
        lengths = [length for size in sizes for length in (row_count + 1, size, size)]
        outputs = [native.new_empty(offsets, (length,)) for length in lengths]
        launch(ends=ends, outputs=outputs)
        return outputs


def build_link_graph(sources: Tensor, targets: Tensor, users: int, row_range: range) -> LinkGraph:
    """The graph of valid links in any order, without their repeats and self-links."""
    if native.get_backend(sources).is_cuda:
        return LinkGraph(*_sort_links(sources, targets, users), row_range)
    return LinkGraph(_merge_links(sources, targets.int(), users), None, row_range)


def _merge_links(sources: Tensor, targets: Tensor, users: int) -> Csr:
    checks.check_count("the number of links in social", len(sources))
    rows, columns = sources.numpy(), targets.numpy()
    if ((rows[1:] > rows[:-1]) | (rows[1:] == rows[:-1]) & (columns[1:] >= columns[:-1])).all():
        row_offsets = rows.searchsorted(np.arange(users + 1, dtype=rows.dtype))
        outgoing: tuple[Tensor, ...] = torch.from_numpy(row_offsets), targets.contiguous()
    else:
        outgoing = sort_entries(sources, targets, (users, users))
    incoming = transpose_csr(outgoing[1], users, offsets=outgoing[0])
    offsets = native.new_empty(incoming[0], (users + 1,))
    members = native.new_empty(targets, (2 * len(targets),))
    tags = native.new_empty(targets, members.shape, torch.uint8)
    native.launch_kernel(
        "merge_links",
        offsets,
        outgoing_offsets=outgoing[0],
        outgoing=outgoing[1],
        incoming_offsets=incoming[0],
        incoming=incoming[1],
        users=users,
        offsets=offsets,
        members=members,
        tags=tags,
    )
    size = int(offsets[-1])
    return Csr(offsets, members[:size], tags[:size], (users, users))


def _sort_links(sources: Tensor, targets: Tensor, users: int) -> tuple[Csr, Tensor]:
    # One sort of (row, column, direction) keys orders the links and brings repeats together.
    shift = users.bit_length() + 1
    is_self_loop = sources == targets
    if is_self_loop.any():
        sources, targets = sources[~is_self_loop], targets[~is_self_loop]
    sources, targets = sources.long(), targets.long()
    forward, reverse = (sources << shift) + 2 * targets, (targets << shift) + 2 * sources + 1
    keys = torch.cat([forward, reverse]).sort().values
    # In a link's run of keys, any forward direction comes first and any reverse last.
    pairs, direction = keys >> 1, (keys & 1).to(torch.uint8)
    changes = torch.ones(len(keys) + 1, dtype=torch.bool, device=keys.device)
    torch.ne(pairs[1:], pairs[:-1], out=changes[1:-1])
    bounds = changes.nonzero()[:, 0]
    tags = (
        1 - direction.index_select(0, bounds[:-1]) + 2 * direction.index_select(0, bounds[1:] - 1)
    )
    pairs = pairs.index_select(0, bounds[:-1])
    rows, columns = (pairs >> shift - 1).int(), (pairs & (1 << shift - 1) - 1).int()
    offsets = torch.searchsorted(
        rows, torch.arange(users + 1, dtype=rows.dtype, device=rows.device)
    )
    return Csr(offsets, columns, tags, (users, users)), rows
