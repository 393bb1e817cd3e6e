"""Replays a training step as one CUDA graph."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from hyperrec_kernels.distributed import ProcessGroup

# The first calls create the optimiser's state and the ops' caches, which a graph must not own, and
# NCCL's connections.
_WARMUP_CALLS = 2


class CapturedStep:
    """Calls the same `step` a few times, and from then on replays its kernels without its Python.

    `step` must have fixed shapes, and read all that varies from tensors on `device`. If capture
    fails on any rank of `process_group`, every rank warns and keeps calling `step`.
    """

    def __init__(self, device: torch.device, process_group: ProcessGroup) -> None:
        self.device, self.process_group, self.call_count = device, process_group, 0
        self.captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def __call__(self, step: Callable[[], Tensor]) -> Tensor:
        if self.call_count == _WARMUP_CALLS:
            self._capture(step)
        self.call_count += 1
        if self.captured is None:
            return step()
        graph, result = self.captured
        with torch.cuda.device(self.device):
            graph.replay()
        return result.clone()

    def _capture(self, step: Callable[[], Tensor]) -> None:
        """Capture records collectives without running them, so one rank's error blocks no other."""
        # NCCL's watchdog thread queries events, which would invalidate a capture in "global" mode.
        mode, cause = "thread_local" if self.process_group.is_distributed else "global", None
        try:
            with torch.cuda.device(self.device):
                graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
                # The outer context restores the current stream even if ending the capture raises.
                with (
                    torch.cuda.stream(stream),
                    torch.cuda.graph(graph, stream=stream, capture_error_mode=mode),
                ):
                    result = step()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
        # NCCL needs a collective to be captured on all ranks or on none. This one runs on the CPU.
        if self.process_group.all_reduce_any(cause is not None):
            detail = " on another rank" if cause is None else f": {cause}"
            warnings.warn(
                f"using plain launches, because CUDA graph capture failed{detail}", stacklevel=1
            )
        else:
            self.captured = graph, result
