"""Shards a model that was written for one device, and gathers its state again."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from hyperrec_kernels.distributed.layers import SHARDED_FORMS
from hyperrec_kernels.distributed.partition import RowPartition
from hyperrec_kernels.distributed.process_group import ProcessGroup, get_process_group
from hyperrec_kernels.models import HMGCN, MF, SHT, LightGCN, Model, Popular

_SHARDING_ATTRIBUTE = "_sharding"
_shardable_classes: set[type[Model]] = {HMGCN, MF, SHT, LightGCN, Popular}


@dataclass(frozen=True)
class ModelSharding:
    """How `model` is partitioned. `partitions` has its sharded tables, by name."""

    model: Model
    process_group: ProcessGroup
    partitions: Mapping[str, RowPartition]

    @property
    def user_partition(self) -> RowPartition:
        return RowPartition(self.process_group, self.model.num_users)

    @property
    def item_partition(self) -> RowPartition:
        return RowPartition(self.process_group, self.model.num_items)

    def get_replicated_parameters(self) -> list[Tensor]:
        return [p for name, p in self.model.named_parameters() if name not in self.partitions]

    def gather_state_dict(self) -> dict[str, Tensor]:
        """A copy of the unsharded model's state dict. From several ranks, it is on the CPU."""
        return {
            name: self._gather(x, self.partitions.get(name))
            for name, x in self.model.state_dict().items()
        }

    def load_full_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Load this rank's shards of an unsharded model's `state`."""
        names = state.keys() & self.partitions.keys()
        shards = {name: self.partitions[name].get_local_shard(state[name]) for name in names}
        self.model.load_state_dict({**state, **shards})

    def gather_tables(self) -> tuple[Tensor, Tensor]:
        """Copies of the full user and item tables. From several ranks, they are on the CPU."""
        users, items = self.model.compute_tables()
        return self._gather(users, self.user_partition), self._gather(items, self.item_partition)

    def _gather(self, x: Tensor, partition: RowPartition | None) -> Tensor:
        x = x.cpu() if self.process_group.is_distributed else x
        return x.clone() if partition is None else partition.all_gather_rows(x)


def get_sharding(model: Model) -> ModelSharding:
    """The sharding that `parallelize_model` applied, or else that of a single process."""
    return ModelSharding(model, *getattr(model, _SHARDING_ATTRIBUTE, (ProcessGroup(), {})))


def allow_sharding[M: type[Model]](model_class: M) -> M:
    """A class decorator that lets `parallelize_model` shard a model. Subclasses do not inherit it.

    The model must list every table in `table_names`. Outside the layers of `hk.nn`, it must treat
    each row independently, must not index a table, and must draw no random numbers in a step.
    """
    _shardable_classes.add(model_class)
    return model_class


def parallelize_model[M: Model](model: M) -> M:
    """Shard `model` in place over the ranks of the enclosing `across_ranks` block, and return it.

    Its tables keep this rank's rows, and its layers become their sharded forms. Every rank must
    call this, before the model moves to a GPU. In a single process it changes nothing.
    """
    process_group, current = get_process_group(), get_sharding(model).process_group
    if current == process_group:
        return model
    if current.is_distributed:
        raise ValueError(
            f"the model is sharded over {current.world_size} ranks; use it inside across_ranks()"
        )
    _check_shardable(model)
    tensors = itertools.chain(model.named_parameters(), model.named_buffers())
    tables = {name: x for name, x in tensors if name in model.table_names}
    partitions = {
        name: RowPartition(process_group, *_infer_block_sizes(model, name, table))
        for name, table in tables.items()
    }
    for name, table in tables.items():
        table.grad, table.data = None, partitions[name].get_local_shard(table.data)
    shard_layers(model, process_group)
    setattr(model, _SHARDING_ATTRIBUTE, (process_group, partitions))
    return model


def shard_layers(root: nn.Module, process_group: ProcessGroup) -> None:
    """Change `root` and its submodules, in place, to their sharded forms if they have one."""
    for layer in [module for module in root.modules() if type(module) in SHARDED_FORMS]:
        layer.__class__ = sharded_class = SHARDED_FORMS[type(layer)]
        assert isinstance(layer, sharded_class)
        layer.process_group = process_group
        layer.shard_state()


def _check_shardable(model: Model) -> None:
    name = type(model).__name__
    if type(model) not in _shardable_classes:
        raise ValueError(
            f"{name} cannot be sharded; train it in one process or, if it meets the conditions of "
            "hk.distributed.allow_sharding, decorate it with that"
        )
    if not model.table_names:
        raise ValueError(f"{name} cannot be sharded, because its table_names is empty")
    for module in model.modules():
        if isinstance(module, tuple(SHARDED_FORMS)) and type(module) not in SHARDED_FORMS:
            raise ValueError(f"{name}'s layer {type(module).__name__} has no sharded form")


def _infer_block_sizes(model: Model, name: str, table: Tensor) -> tuple[int, ...]:
    candidates = (model.num_users,), (model.num_items,), (model.num_users, model.num_items)
    for sizes in candidates:
        if table.shape[:1] == (sum(sizes),):
            return sizes
    row_counts = ", ".join(str(sum(sizes)) for sizes in candidates)
    raise ValueError(
        f"the table {name} must have one of {row_counts} rows, got shape {tuple(table.shape)}"
    )
