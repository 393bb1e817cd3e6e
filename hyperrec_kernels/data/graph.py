"""An unsplit social graph, for counting motifs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hyperrec_kernels.data.messages import DataError, Report
from hyperrec_kernels.data.options import ReadOptions
from hyperrec_kernels.data.preprocessing.filters import filter_links, filter_main
from hyperrec_kernels.data.preprocessing.matrices import (
    build_id_map,
    build_interaction_matrix,
    build_link_matrix,
    to_torch,
)
from hyperrec_kernels.data.readers.files import FileSource, read_files

if TYPE_CHECKING:  # `dataclass` would resolve a lazy import, and `hyperrec data` needs no torch
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Graph:
    """Directed links and unsplit interactions as CSR tensors of ones; row u is `user_ids[u]`."""

    social: Tensor
    interactions: Tensor | None
    user_ids: list[str]
    notes: list[str]


def read_graph(social: FileSource, interactions: FileSource | None = None, **options: Any) -> Graph:
    """Read the files over all the users in either, so that every link counts.

    `options` are the fields of `ReadOptions`. Nothing is split.
    """
    read_options, report = ReadOptions(**options), Report()
    if read_options.has_weights or read_options.test_start_time is not None:
        raise DataError("read_graph takes neither weight options nor test_start_time")
    if interactions is None:
        if (read_options.min_rating, read_options.k_core) != (None, None):
            raise DataError("--min-rating and --k-core filter interactions, and none were given")
        links = filter_links(
            read_files(social, read_options.get_link_roles(), read_options.layout), report
        )
        users, matrix = build_id_map(links.left, links.right), None
    else:
        links = filter_links(
            read_files(social, read_options.get_link_roles(), hint=read_options.layout), report
        )
        pairs = filter_main(
            read_files(
                interactions, read_options.get_interaction_roles(is_main=True), read_options.layout
            ),
            read_options,
            report,
        )
        users = build_id_map(links.left, links.right, pairs.left)
        matrix = to_torch(build_interaction_matrix(pairs, users, build_id_map(pairs.right), report))
    graph = to_torch(build_link_matrix(links, users, read_options.undirected, report))
    return Graph(graph, matrix, list(users), report.notes)
