"""Each item's strongest neighbours, with the users as hyperedges over the items.

For the interactions R, let C = Rᵀ D_u⁻¹ R. The neighbours of item i are the largest entries of row
i of W = D_i^(−q) C D_i^(−q), other than the diagonal. That is M10's product on Rᵀ, with weights.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperrec_kernels._core import native
from hyperrec_kernels.ops.motif.copurchases import bind_copurchase_kernel
from hyperrec_kernels.sparse import Csr
from hyperrec_kernels.sparse.grouping import transpose_csr


def find_item_neighbors(
    interactions: Csr,
    neighbor_count: int,
    max_hyperedge_size: int,
    rows: Tensor | None = None,
    *,
    degree_power: float = 0.5,
) -> Csr:
    """W for q = `degree_power`, with up to `neighbor_count` float32 entries a row.

    Ties go to the lower index. For a q below 0.5, W is divided by the largest item degree to the
    power 1 − 2q, since the kernel needs entries of at most 1.

    A hyperedge costs the square of its size, so a user with over `max_hyperedge_size` items counts
    as several, each with a random part of them. That keeps W's expected value, and limits the work
    to `max_hyperedge_size` additions for each interaction. `rows` selects some rows of W.
    """
    item_count = interactions.shape[1]
    hyperedge_offsets, members = _split_hyperedges(interactions, max_hyperedge_size)
    item_offsets, hyperedges = transpose_csr(members, item_count, offsets=hyperedge_offsets)
    rows = torch.arange(item_count, device=members.device) if rows is None else rows
    degrees = item_offsets.diff().double()
    scales = degrees**-degree_power * F.pad(degrees, (0, 1), value=1).max() ** (degree_power - 0.5)
    launch = bind_copurchase_kernel(
        (torch.zeros_like(item_offsets), members[:0]),
        (item_offsets, hyperedges),
        (hyperedge_offsets, members),
        min_shared=1,
        max_row_size=neighbor_count,
        keep_diagonal=False,
        scales=scales.float(),
        row_users=rows,
        rows=len(rows),
    )
    sizes = native.new_empty(item_offsets, rows.shape)
    launch(sizes=sizes)
    offsets = F.pad(sizes.cumsum(0), (1, 0))
    neighbors = native.new_empty(members, (int(offsets[-1]),))
    weights = native.new_empty(members, neighbors.shape, torch.float32)
    launch(offsets=offsets, neighbors=neighbors, weights=weights)
    return Csr(offsets, neighbors, weights, (len(rows), item_count))


def _split_hyperedges(interactions: Csr, max_size: int) -> tuple[Tensor, Tensor]:
    """Offsets and members, with each row of over `max_size` shuffled and cut into equal parts."""
    offsets, members = interactions.offsets, interactions.columns
    degrees = offsets.diff()
    large_rows = (degrees > max_size).nonzero()[:, 0]
    if not len(large_rows):
        return offsets, members
    entry_indices = torch.arange(len(members), device=members.device)
    large = interactions._replace(values=entry_indices).take(large_rows)
    generator = torch.Generator().manual_seed(0)  # on the CPU, so that every device agrees
    random_keys = torch.randint(2**32, large.columns.shape, generator=generator, device="cpu")
    keys = large.get_row_indices() * 2**32 + random_keys.to(members.device)
    members = members.index_put((large.values,), large.columns[keys.argsort(stable=True)])
    part_counts = (degrees + max_size - 1) // max_size
    rows = torch.repeat_interleave(part_counts)
    parts = (
        torch.arange(len(rows), device=rows.device) - (part_counts.cumsum(0) - part_counts)[rows]
    )
    starts = offsets[rows] + degrees[rows] * parts // part_counts[rows]
    return torch.cat([starts, offsets[-1:]]), members
