"""Builds a model, and the weighted interactions that it learns from."""

import dataclasses
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hyperrec_kernels._core.torch_internals import get_version
from hyperrec_kernels.data import Dataset
from hyperrec_kernels.distributed import get_process_group, parallelize_model
from hyperrec_kernels.models import Model
from hyperrec_kernels.models.config import ModelConfig
from hyperrec_kernels.nn.spectral import skip_spectrum
from hyperrec_kernels.runs.devices import preserve_rng_state, resolve_device, seed_rng
from hyperrec_kernels.runs.plans import flatten_settings
from hyperrec_kernels.sparse import Csr, Entries, read_pattern
from hyperrec_kernels.sparse.confidence import compute_confidences

# Each data set's training confidences, with the versions of its `train` and `train_weights`.
_train_confidences: WeakKeyDictionary[Dataset, tuple[list[int | None], Csr]] = WeakKeyDictionary()


def build_model(
    model_class: type[Model],
    interactions: Tensor,
    social: Tensor | None,
    config: ModelConfig,
    *,
    confidences: Csr | None = None,
    will_load: bool = False,
) -> Model:
    """A model on the device of `config`, initialised from its seed. The RNG state is preserved.

    `confidences` weight the interactions. `will_load` says that its parameters will be replaced,
    which saves the SVD that initialises them.
    """
    graphs: list[Any] = [interactions, social] if model_class.needs_social else [interactions]
    constructor: Any = model_class  # its signature depends on `needs_social`
    device = resolve_device(config.training.device)
    # The full model may not fit on one device, so several ranks build and shard it on the CPU.
    graph_device = "cpu" if get_process_group().is_distributed else device
    with preserve_rng_state(device), skip_spectrum(will_load):
        seed_rng(config.training.get_seed(), device)
        model: Model = constructor(*(graph.to(graph_device) for graph in graphs), config)
    if confidences is not None:
        model.weight_interactions(confidences)
    return parallelize_model(model).to(device)


def build_confidences(data: Dataset, *, is_refit: bool = False) -> Csr | None:
    """Those of the training split, or of all main data, on the CPU. None without weights.

    Those of the training split are shared between calls, so callers must not write to them.
    """
    if data.train_weights is None:
        return None
    if is_refit:
        return _merge_confidences(data, split_count=None)
    versions = [get_version(data.train), get_version(data.train_weights)]
    if (entry := _train_confidences.get(data)) is None or entry[0] != versions:
        with torch.inference_mode(False):
            entry = _train_confidences[data] = versions, _merge_confidences(data, split_count=1)
    return entry[1]


def _merge_confidences(data: Dataset, split_count: int | None) -> Csr:
    parts = []
    for matrix, weights in data.list_main_splits()[:split_count]:
        pattern = read_pattern(matrix.cpu(), "interactions")
        if weights is None or weights.shape != pattern.columns.shape:
            actual = None if weights is None else tuple(weights.shape)
            raise ValueError(
                f"a split of {len(pattern.columns)} interactions needs as many weights, "
                f"got {actual}"
            )
        parts.append((pattern.get_row_indices(), pattern.columns, weights.cpu()))
    rows, columns, values = (torch.cat(x) for x in zip(*parts, strict=True))
    merged = Entries(rows, columns, values, pattern.shape).to_csr()
    return compute_confidences(merged, discounts_users=data.half_life is not None)


def build_history(data: Dataset) -> Csr:
    """The training split on the CPU, with its confidences or else ones as values."""
    return build_confidences(data) or read_pattern(data.train.cpu(), "train")


def restore_config(model_class: type[Model], settings: dict[str, Any], device: str) -> ModelConfig:
    """The config of a run's saved `settings`, on `device`."""
    default, changes = model_class.recipes["default"], flatten_settings(settings)
    if unknown := sorted(changes.keys() - flatten_settings(dataclasses.asdict(default)).keys()):
        raise ValueError(
            f"the run has settings that {model_class.__name__} lacks: {', '.join(unknown)}"
        )
    return default.but(**changes | {"device": device})
