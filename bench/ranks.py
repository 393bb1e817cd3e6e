"""Measures what each rank holds, and what it sends in a training step, on a generated graph.

torchrun --standalone --nproc-per-node N -m bench.ranks prints a table row for each model.
"""

import argparse
from unittest import mock

import torch
import torch.distributed as dist

import hyperrec_kernels as hk
from bench.inputs import generate_power_law
from hyperrec_kernels.runs.building import build_model
from hyperrec_kernels.sparse import read_pattern
from hyperrec_kernels.training.steps import create_steps


def count_sent_bytes(step, process_group):
    """The bytes that this rank sends in exchanges of rows, and those of its all-reduces."""
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduces,
    ):
        step()
    messages = (call.args[1].split(call.args[3]) for call in exchanges.call_args_list)
    row_bytes = sum(
        x.nbytes for parts in messages for rank, x in enumerate(parts) if rank != process_group.rank
    )
    return row_bytes, sum(call.args[0].nbytes for call in all_reduces.call_args_list)


def measure_bytes(name, interactions, social, process_group):
    model_class = hk.models.MODELS[name]
    config = model_class.recipes["default"].but(device="cpu")
    model = build_model(model_class, interactions, social, config)
    steps = create_steps(model, read_pattern(interactions, "interactions"), config.training)
    sent_bytes = count_sent_bytes(lambda: next(iter(steps)), process_group)
    state = [x for entry in steps.optimizer.state.values() for x in entry.values()]
    graphs = [*model.buffers(), *steps.graph_loss.buffers()]
    resident_bytes = (sum(x.nbytes for x in part) for part in (model.parameters(), state, graphs))
    return -process_group.all_reduce_min(
        -torch.tensor([*resident_bytes, *sent_bytes])
    )  # the largest over the ranks


parser = argparse.ArgumentParser(prog="torchrun -m bench.ranks", description=__doc__)
parser.add_argument("--users", type=int, default=100_000, help="each with 10 items and 5 links")
user_count = parser.parse_args().users
with hk.across_ranks() as process_group:
    torch.manual_seed(0)
    interactions, social = (
        generate_power_law(user_count, user_count // 10, 10 * user_count),
        generate_power_law(user_count, user_count, 5 * user_count),
    )
    for name in ("sht", "hmgcn"):
        sizes = measure_bytes(name, interactions.cpu(), social.cpu(), process_group)
        cells = [f"{size / 1e6:.1f}" for size in sizes]
        if process_group.rank == 0:
            print(f"| {name} | {process_group.world_size} | {' | '.join(cells)} |", flush=True)
