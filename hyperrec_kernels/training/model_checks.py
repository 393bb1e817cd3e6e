"""Checks, before any training, that `fit` can train, refit and save a model correctly."""

import torch

from hyperrec_kernels.data import Dataset
from hyperrec_kernels.distributed import get_sharding
from hyperrec_kernels.models import MODELS, Model
from hyperrec_kernels.models.base import hash_graph
from hyperrec_kernels.models.config import TrainConfig
from hyperrec_kernels.models.registry import describe_constructor_mismatch, get_class_path
from hyperrec_kernels.runs.devices import preserve_rng_state
from hyperrec_kernels.sparse import read_pattern


def _is_registered(model: Model) -> bool:
    """Whether the registry would rebuild `model` with its own class and config class."""
    model_class = type(model)
    is_same_class = MODELS.get(getattr(model, "name", "")) is model_class
    return is_same_class and type(model.config) is type(model_class.recipes["default"])


def get_model_name(model: Model) -> str:
    """The name that a run records. An unregistered subclass does not get that of its parent."""
    return model.name if _is_registered(model) else get_class_path(type(model))


def check_social(model_class: type[Model], data: Dataset) -> None:
    if model_class.needs_social and data.social is None:
        raise ValueError(f"{model_class.__name__} needs social links, and data.social is None")


def check_trainable(model: Model, data: Dataset) -> None:
    model_shape, data_shape = (model.num_users, model.num_items), (data.num_users, data.num_items)
    if model_shape != data_shape:
        raise ValueError(
            f"the model was built for (users, items) = {model_shape}, got {data_shape}"
        )
    check_social(type(model), data)
    for name, digest in model.graph_hashes.items():
        if digest != hash_graph(read_pattern(getattr(data, name), name)):
            risk = ", so it may hold the rows that it is scored on" * (name == "train")
            raise ValueError(
                f"the model's graph differs from data.{name}{risk}; build it from data.{name}"
            )


def check_optimizer(model: Model, config: TrainConfig) -> None:
    dtypes = {p.dtype for p in model.parameters() if p.requires_grad}
    if config.optimizer == "adam" and torch.float16 in dtypes:
        raise ValueError(
            "Adam's second moment underflows in float16; convert the model to float32 or bfloat16"
        )


def check_tables(model: Model) -> None:
    """A user's `forward` must return one row for each user, and one for each item."""
    if not model.has_custom_forward:
        return
    sharding = get_sharding(model)
    with preserve_rng_state(next(model.parameters(), torch.empty(0)).device):
        shapes = [tuple(table.shape) for table in model.compute_tables()]
    row_counts = sharding.user_partition.local_sizes + sharding.item_partition.local_sizes
    if len(shapes[0]) != 2 or shapes != [(count, shapes[0][1]) for count in row_counts]:
        raise ValueError(
            f"{type(model).__name__}.forward must return tables of shapes ({row_counts[0]}, d) "
            f"and ({row_counts[1]}, d), got {shapes[0]} and {shapes[1]}"
        )


def check_refittable(model: Model) -> None:
    """The refit calls the constructor with the graphs and the config, so it must take no more."""
    if mismatch := describe_constructor_mismatch(type(model)):
        raise ValueError(f"a refit builds {mismatch}; change them, or set refit=False")


def check_savable(model: Model) -> None:
    if not _is_registered(model):
        raise ValueError(
            f"{type(model).__name__} with a {type(model.config).__name__} is not a registered "
            "model, so its run could not be rebuilt; define a class with that config in its "
            "recipes and decorate it with hk.register_model, or leave out `out`"
        )
    if any(p.dtype == torch.bfloat16 for p in model.parameters()):
        raise ValueError("a run directory cannot hold bfloat16; leave out `out`, or use float32")
