"""The partition of a table's rows among ranks, and the exchange of rows between them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hyperrec_kernels._core import checks
from hyperrec_kernels.distributed.process_group import ProcessGroup, get_torch_group
from hyperrec_kernels.ops.spmm.rows import gather_rows

_has_fixed_shapes = ContextVar("has_fixed_shapes", default=False)


@contextmanager
def use_fixed_shapes(enabled: bool) -> Iterator[None]:
    """In this block `fetch_rows` gathers the full table, so the host never reads its indices.

    Every rank must pass the same `enabled`.
    """
    token = _has_fixed_shapes.set(enabled)
    try:
        yield
    finally:
        _has_fixed_shapes.reset(token)


class RowPartition:
    """A table of blocks, such as users and then items, each cut into one shard for each rank.

    `sizes` are the blocks' row counts. A rank's local table is its shards, in the same order.
    """

    def __init__(self, process_group: ProcessGroup, *sizes: int) -> None:
        self.process_group, self.sizes = process_group, sizes
        self.local_slices = [process_group.get_local_slice(size) for size in sizes]
        self.local_sizes = [rows.stop - rows.start for rows in self.local_slices]

    def get_local_shard(self, table: Tensor) -> Tensor:
        """This rank's rows of the full `table`."""
        if not self.process_group.is_distributed:
            return table
        blocks = zip(table.split(list(self.sizes)), self.local_slices, strict=True)
        return torch.cat([block[rows] for block, rows in blocks])

    def all_gather_rows(self, local: Tensor) -> Tensor:
        """A copy of the full table on every rank, from each rank's `local` table.

        It is an all-to-all, which allows unequal shards, and whose backward is a reduce-scatter.
        """
        if not self.process_group.is_distributed:
            return local.clone()
        blocks, world_size = [], self.process_group.world_size
        for size, shard in zip(self.sizes, local.split(self.local_sizes), strict=True):
            slices = (ProcessGroup(r, world_size).get_local_slice(size) for r in range(world_size))
            receive_counts = [rows.stop - rows.start for rows in slices]
            copies = shard.expand(world_size, *shard.shape).flatten(0, 1)
            blocks.append(_all_to_all(copies, [len(shard)] * world_size, receive_counts))
            del copies  # as large as the block
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks)

    def locate_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The rank that holds each of the full table's `rows`, and its index on that rank."""
        owners, local_rows, start = torch.zeros_like(rows), torch.zeros_like(rows), 0
        for block, size in enumerate(self.sizes):
            is_reached, shard_size = rows >= start, self.process_group.get_shard_size(size)
            owner, index = (rows - start) // shard_size, (rows - start) % shard_size
            for earlier_size in self.sizes[:block]:
                earlier_shard_size = self.process_group.get_shard_size(earlier_size)
                index += (earlier_size - owner * earlier_shard_size).clamp(0, earlier_shard_size)
            owners = owner.where(is_reached, owners)
            local_rows = index.where(is_reached, local_rows)
            start += size
        return owners, local_rows

    def fetch_rows(self, local: Tensor, *indices: Tensor) -> tuple[Tensor, ...]:
        """A table with the full table's rows at `indices`, and each of `indices` remapped to it."""
        if _has_fixed_shapes.get():
            return self.all_gather_rows(local), *indices
        rows = torch.cat([index.flatten() for index in indices]).long()
        exchange, remapped = plan_exchange(
            self, checks.check_index_range("indices", rows, sum(self.sizes))
        )
        parts = zip(remapped.split([index.numel() for index in indices]), indices, strict=True)
        return exchange(local), *(part.view(index.shape) for part, index in parts)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, send_counts: list[int], receive_counts: list[int]
    ) -> Tensor:
        ctx.backward_counts = receive_counts, send_counts
        out = rows.new_empty(sum(receive_counts), *rows.shape[1:])
        group = get_torch_group(rows)
        dist.all_to_all_single(out, rows.contiguous(), receive_counts, send_counts, group)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _all_to_all(grad, *ctx.backward_counts), None, None


_all_to_all: Callable[..., Tensor] = _AllToAll.apply


class RowExchange(nn.Module):
    """A differentiable all-to-all that sends each rank the distinct rows that it requested."""

    send_rows: Tensor

    def __init__(
        self, send_rows: Tensor, send_counts: list[int], receive_counts: list[int]
    ) -> None:
        super().__init__()
        self.register_buffer("send_rows", send_rows, persistent=False)
        self.send_counts, self.receive_counts = send_counts, receive_counts

    def forward(self, local: Tensor) -> Tensor:
        rows = (
            gather_rows(local, self.send_rows)
            if local.is_floating_point()
            else local[self.send_rows]
        )
        return _all_to_all(rows, self.send_counts, self.receive_counts)


def plan_exchange(partition: RowPartition, rows: Tensor) -> tuple[RowExchange, Tensor]:
    """The exchange that delivers `rows` to this rank, and the index of each in its output."""
    owners, local_rows = partition.locate_rows(rows)
    keys, output_rows = torch.unique(owners << 32 | local_rows, return_inverse=True)
    ones = [1] * partition.process_group.world_size
    counts = (keys >> 32).bincount(minlength=len(ones))
    receive_counts, send_counts = counts.tolist(), _all_to_all(counts, ones, ones).tolist()
    send_rows = _all_to_all(keys & 0xFFFFFFFF, receive_counts, send_counts)
    return RowExchange(send_rows, send_counts, receive_counts), output_rows
