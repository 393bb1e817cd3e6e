"""`hk.topk` over the rows of one table, or over a subset of them."""

from functools import cached_property

import numpy as np
from torch import Tensor

from hyperrec_kernels.data.pairs import Indices
from hyperrec_kernels.ops.topk.search import rank_or_raise
from hyperrec_kernels.ops.topk.tables import PreparedItems, prepare_items
from hyperrec_kernels.serving.host_matrix import HostEntries, merge_entries, to_tensor
from hyperrec_kernels.serving.table_cache import cache_by_version


class Search:
    """Ranks the rows of `table` by `score`: all of them, or only the ascending `rows`."""

    def __init__(self, table: Tensor, score: str, rows: Indices | None = None) -> None:
        self.table, self.score, self.rows = table, score, rows

    def restrict(self, rows: Indices | None) -> "Search":
        """The search over those of its rows that are in the ascending `rows`, unless it is None."""
        if rows is None:
            return self
        if self.rows is not None:
            rows = np.intersect1d(self.rows, rows, assume_unique=True)
        return Search(self.table, self.score, rows)

    def find_best(
        self, queries: Tensor, k: int, excluded: list[HostEntries]
    ) -> tuple[Tensor, Tensor]:
        """As `topk`. Each of `excluded`, `queries` × the rows of `table`, is in CSR order."""
        row_count = (self.table if self.rows is None else self.rows).shape[0]
        if self.rows is not None:
            excluded = [self._renumber_columns(entries) for entries in excluded]
        exclude = merge_entries(excluded).to_csr((queries.shape[0], row_count), queries.device)
        scores, indices = rank_or_raise(
            queries, self._prepared, min(k, row_count), exclude=exclude, score=self.score
        )
        return scores, indices if self.rows is None else self._padded_rows[indices]

    def _renumber_columns(self, entries: HostEntries) -> HostEntries:
        columns = self._subset_indices[entries.columns]
        return HostEntries(entries.rows, columns).select(columns >= 0)

    @cache_by_version("table")
    def _prepared(self) -> PreparedItems:
        """A subset is copied, so that a search over it costs only its own size."""
        table = self.table if self.rows is None else self.table[self._padded_rows[:-1]]
        return prepare_items(table, score=self.score)

    @cached_property
    def _padded_rows(self) -> Tensor:
        """`rows` and then -1, so that the padding of `topk` maps to itself."""
        assert self.rows is not None
        return to_tensor(np.append(self.rows, -1), self.table.device)

    @cached_property
    def _subset_indices(self) -> Indices:
        """For each row of `table`, its index in `rows`, or -1."""
        assert self.rows is not None
        indices = np.full(len(self.table), -1)
        indices[self.rows] = np.arange(len(self.rows))
        return indices
