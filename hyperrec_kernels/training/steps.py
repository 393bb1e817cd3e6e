"""The optimiser steps of an epoch: on minibatches, or on the whole graph."""

import math
import operator
import warnings
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from hyperrec_kernels.distributed import get_sharding
from hyperrec_kernels.distributed.parallelize import shard_layers
from hyperrec_kernels.distributed.partition import use_fixed_shapes
from hyperrec_kernels.models import Model
from hyperrec_kernels.models.config import TrainConfig
from hyperrec_kernels.nn import Batch, LGConv
from hyperrec_kernels.nn.graph_loss import Blocks, GraphLoss
from hyperrec_kernels.optim import RiemannianAdam, RiemannianSGD
from hyperrec_kernels.optim.manifolds import get_curvature
from hyperrec_kernels.runs.devices import preserve_rng_state
from hyperrec_kernels.sparse import Csr, SparseMatrix
from hyperrec_kernels.training.batches import Batches, UniformBatches
from hyperrec_kernels.training.capture import CapturedStep

_MIN_CAPTURED_STEPS = 8  # a capture costs about as much as a few steps
# Up to these sizes a GPU can hold the interactions, 100 MB, and a full table, 128 MB at width 64.
_MAX_FIXED_SHAPE_EDGES, _MAX_FIXED_SHAPE_NODES = 20_000_000, 500_000


def create_optimizer(model: Model, config: TrainConfig) -> torch.optim.Optimizer:
    """Learning rates are tensors on the model's device, so that a captured step sees them decay."""
    tables, dense = model.parameter_groups()
    tables |= {
        "lr": tables["params"][0].new_tensor(config.lr, dtype=torch.float32),
        "weight_decay": config.weight_decay,
    }
    dense |= {"lr": tables["lr"] * config.dense_lr_scale}
    if config.optimizer == "sgd":
        return RiemannianSGD([tables, dense], momentum=config.momentum)
    betas = config.adam_beta1, config.adam_beta2
    return RiemannianAdam([tables, dense], betas=betas, eps=config.adam_eps)


def should_use_fixed_shapes(interactions: Csr, device: torch.device) -> bool:
    """Whether several ranks sample on `device` and gather full tables, so that no step waits."""
    return (
        device.type == "cuda"
        and len(interactions.columns) <= _MAX_FIXED_SHAPE_EDGES
        and sum(interactions.shape) <= _MAX_FIXED_SHAPE_NODES
    )


class Steps:
    """The steps that train `model`. None of them waits for the device in a single process."""

    def __init__(self, model: Model, config: TrainConfig) -> None:
        self.model, self.config = model, config
        self.optimizer, self.sharding = create_optimizer(model, config), get_sharding(model)
        self.replicated_parameters = self.sharding.get_replicated_parameters()
        parameter = next(model.parameters())
        self.device, self.dtype = parameter.device, parameter.dtype
        # Several ranks keep the data on the CPU, since all of it may not fit on a device.
        is_distributed = self.sharding.process_group.is_distributed
        self.data_device = torch.device("cpu") if is_distributed else self.device

    def __len__(self) -> int:
        """The number of steps in an epoch."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Tensor]:
        """Take an epoch's steps at the current learning rate, and yield each one's loss."""
        raise NotImplementedError

    def close(self) -> None:
        """Release a captured step. NCCL cannot shut down while a graph holds its collectives."""

    def run_epoch(self, epoch: int) -> Iterator[Tensor]:
        """`iter(self)` under the learning rate schedule. Epochs count from 1."""
        step_count = self.config.epochs * len(self)
        decay_interval = self.config.lr_decay_steps or len(self)
        for index, loss in enumerate(self, (epoch - 1) * len(self)):
            if self.config.cosine_decay:
                before, after = (math.cos(math.pi / 2 * n / step_count) for n in (index, index + 1))
                self._scale_lr((after / before) ** 2)
            if self.config.lr_decay != 1 and (index + 1) % decay_interval == 0:
                self._scale_lr(self.config.lr_decay)
            yield loss

    def _scale_lr(self, factor: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] *= factor

    def _move_batch(self, batch: Batch) -> Batch:
        return Batch(*(x.to(self.device) for x in batch if x is not None))

    @torch.enable_grad()
    def take_step(self, batch: Batch) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.model.loss(*batch)
        loss.backward()
        self.sharding.process_group.all_reduce_gradients(self.replicated_parameters)
        if self.config.decoupled_decay:
            self._decay_tables()
        self.optimizer.step()
        return loss.detach()

    def _decay_tables(self) -> None:
        group = self.optimizer.param_groups[0]
        factor = 1 - self.config.decoupled_decay * group["lr"]
        for table in group["params"]:
            if table.grad is not None and get_curvature(table, group) is None:
                table.detach().mul_(factor)


class MinibatchSteps(Steps):
    def __init__(self, model: Model, interactions: Csr, config: TrainConfig) -> None:
        super().__init__(model, config)
        interactions = interactions.to(self.data_device)
        weights = model.compute_loss_weights(interactions, config.denoise)
        self.batches = Batches(SparseMatrix(interactions), config, self.dtype, weights)

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Tensor]:
        for batch in self.batches:
            yield self.take_step(self._move_batch(batch))


class WholeGraphSteps(Steps):
    """`model.loss` gets a random minibatch, whose ranking loss is replaced by that of every edge.

    So the model's other terms, such as penalties, are computed as they are on minibatches.
    """

    def __init__(self, model: Model, interactions: Csr, config: TrainConfig) -> None:
        super().__init__(model, config)
        interactions = interactions.to(self.data_device)
        process_group = self.sharding.process_group
        self.has_fixed_shapes = not process_group.is_distributed or should_use_fixed_shapes(
            interactions, self.device
        )
        batch_device = self.device if self.has_fixed_shapes else self.data_device
        self.batches = UniformBatches(interactions.to(batch_device), config, self.dtype)
        self.graph_loss = GraphLoss(
            interactions,
            score=model.head.score,
            curvature_k=model.head.curvature_k,
            negative_count=config.negatives,
            effective_negatives=config.effective_negatives or config.negatives,
            negative_power=config.negative_power,
            block_size=config.block_size,
            reduction=model.config.reduction,
            edge_weights=model.compute_loss_weights(interactions, config.denoise),
        )
        if process_group.is_distributed:
            shard_layers(self.graph_loss, process_group)
        self.graph_loss.to(self.device)
        self.large_convs = [
            module
            for module in model.modules()
            if isinstance(module, LGConv)
            and 0 < config.bfloat16_min_nodes <= sum(module.node_counts)
        ]
        # A replay would skip the Python code of a user's model.
        is_custom = model.has_custom_forward or model.has_custom_loss
        can_capture = self.device.type == "cuda" and self.has_fixed_shapes and not is_custom
        is_long = config.epochs * len(self) >= _MIN_CAPTURED_STEPS
        self.run_step = (
            CapturedStep(self.device, process_group) if can_capture and is_long else operator.call
        )

    def close(self) -> None:
        self.run_step = operator.call

    def __len__(self) -> int:
        return self.config.min_steps

    def __iter__(self) -> Iterator[Tensor]:
        self.graph_loss.temperature.fill_(self.model.temperature)
        for _ in range(len(self)):
            yield self.run_step(lambda: self.take_graph_step(*self.sample_inputs()))

    def sample_inputs(self) -> tuple[Blocks, Batch]:
        blocks = self.graph_loss.sample_blocks()
        return blocks, self._move_batch(self.batches.sample_batch(blocks.neg_idx[:1]))

    def take_graph_step(self, blocks: Blocks, batch: Batch) -> Tensor:
        try:
            for conv in self.large_convs:
                conv.rounds_to_bfloat16 = True
            with (
                use_fixed_shapes(self.has_fixed_shapes),
                self.model.head.substitute_loss(batch, partial(self.graph_loss, blocks)),
            ):
                return self.take_step(batch)
        finally:
            for conv in self.large_convs:
                conv.rounds_to_bfloat16 = False

    @torch.enable_grad()
    def is_loss_substituted(self) -> bool:
        """Whether `model.loss` passes its batch, unchanged, to `model.head`."""
        calls = []

        def record_call(users: Tensor, items: Tensor) -> Tensor:
            calls.append(True)
            return users.sum() + items.sum()

        with preserve_rng_state(self.device):
            batch = self.sample_inputs()[1]
            with self.model.head.substitute_loss(batch, record_call):
                self.model.loss(*batch)
        return bool(calls)


def create_steps(model: Model, matrix: Csr, config: TrainConfig) -> Steps:
    """Whole-graph steps if `config` asks for them and the model's loss allows them."""
    if not config.whole_graph:
        return MinibatchSteps(model, matrix, config)
    if model.head.loss != "softmax":
        reason = f"the loss is {model.head.loss}, not softmax"
    elif config.pairs_per_user:
        reason = f"pairs_per_user is {config.pairs_per_user}, not 0"
    else:
        steps = WholeGraphSteps(model, matrix, config)
        if not model.has_custom_loss or steps.is_loss_substituted():
            return steps
        reason = f"{type(model).__name__}.loss does not pass its batch on unchanged"
    warnings.warn(
        f"training on minibatches, not on the whole graph, because {reason}; "
        "the minibatch recipe has settings for that",
        stacklevel=1,
    )
    return MinibatchSteps(model, matrix, config)
