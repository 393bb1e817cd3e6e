"""The processes that train one model together, and their collectives."""

import importlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hyperrec_kernels.nn.motif_conv import defer_motif_counting


@dataclass
class _TorchGroups:
    """The torch process groups that `across_ranks` created."""

    owns_default: bool = False
    nccl: Any = None


_torch_groups = _TorchGroups()


def get_torch_group(x: Tensor) -> dist.ProcessGroup | None:
    """The torch process group for a collective on `x`. None is the default group.

    NCCL connects as soon as its group exists, so that group is created by the first collective on
    a CUDA tensor, and never by a run on the CPU.
    """
    if not (x.is_cuda and _torch_groups.owns_default):
        return None
    if _torch_groups.nccl is None:
        _torch_groups.nccl = dist.new_group(backend="nccl")
    return _torch_groups.nccl


class _AllReduceSum(torch.autograd.Function):
    """Each rank uses the sum in its own term of the loss, so the gradients are summed too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=get_torch_group(total))
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _all_reduce_sum(grad)


_all_reduce_sum: Callable[[Tensor], Tensor] = _AllReduceSum.apply


@dataclass(frozen=True)
class ProcessGroup:
    """One of `world_size` processes. If that is 1, the collectives communicate nothing."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1

    def get_shard_size(self, row_count: int) -> int:
        """The rows of a full shard. The last ranks may have fewer, as in DTensor."""
        return max(-(-row_count // self.world_size), 1)

    def get_local_slice(self, row_count: int) -> slice:
        size = self.get_shard_size(row_count)
        return slice(min(self.rank * size, row_count), min((self.rank + 1) * size, row_count))

    def all_reduce_sum(self, x: Tensor) -> Tensor:
        """Out of place, and differentiable."""
        return _all_reduce_sum(x) if self.is_distributed else x

    def all_reduce_min(self, x: Tensor) -> Tensor:
        """In place."""
        if self.is_distributed:
            dist.all_reduce(x, dist.ReduceOp.MIN, get_torch_group(x))
        return x

    def all_reduce_any(self, flag: object) -> bool:
        if not self.is_distributed:
            return bool(flag)
        return bool(self.all_reduce_sum(torch.tensor(int(bool(flag)))))

    def broadcast_parameters(self, parameters: Iterable[Tensor]) -> None:
        """Overwrite `parameters` with their values on rank 0."""
        for parameter in parameters if self.is_distributed else ():
            dist.broadcast(parameter.detach(), 0, get_torch_group(parameter))

    def all_reduce_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Sum the gradients of replicated `parameters`, in one collective."""
        if self.is_distributed and (grads := [p.grad for p in parameters if p.grad is not None]):
            totals = self.all_reduce_sum(torch.cat([grad.flatten() for grad in grads]))
            for grad, total in zip(grads, totals.split([g.numel() for g in grads]), strict=True):
                grad.copy_(total.view_as(grad))

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """After a barrier, call `function` on rank 0. Every rank gets its result or its error."""
        if not self.is_distributed:
            return function()
        outcome: list[Any] = [None, None]
        dist.all_reduce(torch.zeros(1))  # a barrier that needs no GPU
        if self.rank == 0:
            try:
                outcome[0] = function()
            except Exception as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, device=torch.device("cpu"))
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]


_current_group = ProcessGroup()


def get_process_group() -> ProcessGroup:
    """The group of the innermost `across_ranks` block, or else that of a single process."""
    return _current_group


@contextmanager
def use_process_group(process_group: ProcessGroup) -> Iterator[ProcessGroup]:
    global _current_group
    previous_group, _current_group = _current_group, process_group
    try:
        with defer_motif_counting(process_group.is_distributed):
            yield process_group
    finally:
        _current_group = previous_group


def _has_peers() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def is_under_torchrun() -> bool:
    """Whether torchrun has started this process as one of several."""
    return _has_peers() and dist.is_torchelastic_launched()


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


@contextmanager
def across_ranks() -> Iterator[ProcessGroup]:
    """Under torchrun, `fit` shards its model in this block, and all ranks train it together.

    Unless torch has a default process group, it starts one with gloo, and NCCL for CUDA tensors.
    """
    global _torch_groups
    should_initialize = not dist.is_initialized() and _has_peers()
    if should_initialize:
        # This loads torch.distributed.nn.functional, whose default arguments bind the default group
        # at import. Otherwise the first optimiser would load it after the group exists, and the
        # group's threads would outlive the interpreter and could abort the process at exit.
        importlib.import_module("torch.distributed.checkpoint")
        if torch.cuda.is_available() and get_local_rank() < torch.cuda.device_count():
            torch.cuda.set_device(get_local_rank())
        dist.init_process_group("gloo")
        _torch_groups = _TorchGroups(owns_default=True)
    process_group = _current_group
    if dist.is_initialized():
        process_group = ProcessGroup(dist.get_rank(), dist.get_world_size())
    with use_process_group(process_group):
        yield process_group
    if should_initialize:  # not after an error, when it could block on ranks that have exited
        _torch_groups = _TorchGroups()
        dist.destroy_process_group()
