"""Saves a training loop's state between epochs, and restores it bit for bit."""

import json
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hyperrec_kernels.distributed import RowPartition, get_sharding
from hyperrec_kernels.models import Model
from hyperrec_kernels.runs import storage
from hyperrec_kernels.runs.history import Record

Weights = dict[str, Tensor]

# The minimum interval between checkpoints, as a multiple of the duration of the last write.
_INTERVAL_PER_WRITE_TIME = 50


class Checkpoint:
    """One archive with the model, the optimiser, the RNG state, the history and the best weights.

    It holds unsharded tensors, so any number of ranks can resume from it. They are gathered and
    read one at a time, which bounds the memory. With `file=None` nothing is saved.
    """

    def __init__(self, file: Path | None, model: Model, optimizer: torch.optim.Optimizer) -> None:
        self.file, self.model, self.optimizer = file, model, optimizer
        self.device = next(model.parameters()).device
        sharding = get_sharding(model)
        self.process_group, self.partitions = sharding.process_group, sharding.partitions
        self.next_save_time = 0.0

    def save(self, history: list[Record], best_weights: Weights, *, force: bool) -> None:
        """Write the checkpoint if `force` is set or the minimum interval has passed."""
        start_time = time.monotonic()
        if self.file is None or not (
            force or self.process_group.run_on_rank_zero(lambda: start_time >= self.next_save_time)
        ):
            return
        rng_states = {"cpu": torch.get_rng_state()}
        if self.device.type == "cuda":
            rng_states["cuda"] = torch.cuda.get_rng_state(self.device)
        sections = {
            "model": self.model.state_dict(),
            "best": best_weights,
            "random": rng_states,
            "history": {
                "json": torch.tensor(list(json.dumps(history).encode()), dtype=torch.uint8)
            },
            "lr": dict(enumerate(group["lr"] for group in self.optimizer.param_groups)),
            **self.optimizer.state_dict()["state"],  # keyed by parameter index
        }
        self._write_tensors(self.file, self._gather_tensors(sections))
        end_time = time.monotonic()
        self.next_save_time = end_time + _INTERVAL_PER_WRITE_TIME * (end_time - start_time)

    def restore(self) -> tuple[list[Record], Weights]:
        """Load the saved state, if any, and return the history and the best weights so far."""
        if self.file is None or not self.file.is_file():
            return [], {}
        sections: dict[str, Any] = defaultdict(dict)
        with self.file.open("rb") as stream:
            for key, tensor in storage.iterate_archive(stream):
                section, name = key.split("/", 1)
                partition = self._find_partition(section, name)
                sections[section][name] = (
                    tensor if partition is None else partition.get_local_shard(tensor)
                )
        self.model.load_state_dict(sections["model"])
        state = {int(key): tensors for key, tensors in sections.items() if key.isdigit()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        for index, group in enumerate(self.optimizer.param_groups):
            group["lr"].copy_(sections["lr"][str(index)])
        torch.set_rng_state(sections["random"]["cpu"])
        if self.device.type == "cuda" and "cuda" in sections["random"]:
            torch.cuda.set_rng_state(sections["random"]["cuda"], self.device)
        return json.loads(bytes(sections["history"]["json"].tolist())), sections["best"]

    def _find_partition(self, section: str, name: str) -> RowPartition | None:
        """How a tensor is sharded, or None if every rank holds all of it."""
        if section.isdigit() and name != "step":  # optimiser state is sharded like its parameter
            parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
            parameter = parameters[int(section)]
            name = next(name for name, p in self.model.named_parameters() if p is parameter)
        return self.partitions.get(name)

    def _gather_tensors(self, sections: dict[Any, Any]) -> Iterator[tuple[str, Tensor]]:
        for section, tensors in sections.items():
            for name, tensor in tensors.items():
                partition = self._find_partition(str(section), name)
                yield (
                    f"{section}/{name}",
                    tensor if partition is None else partition.all_gather_rows(tensor.cpu()),
                )

    def _write_tensors(self, file: Path, tensors: Iterator[tuple[str, Tensor]]) -> None:
        """Rank 0 writes, and every rank raises its error."""
        write_error = None
        if self.process_group.rank == 0:
            try:
                storage.write_tensors(file, tensors)
            except OSError as error:
                write_error = error
        deque(tensors, maxlen=0)  # every rank must join every gather, even after a failed write
        if write_error := self.process_group.run_on_rank_zero(lambda: write_error):
            raise write_error
