"""Serialises a plan or a run to the files that a manifest lists."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hyperrec_kernels._core import checks
from hyperrec_kernels.data import Dataset
from hyperrec_kernels.runs import curves
from hyperrec_kernels.runs.manifest import (
    RECENCY_FEATURE,
    RERANKING_FEATURE,
    RERANKING_FEATURES,
    Snapshot,
    report_missing_fields,
)
from hyperrec_kernels.runs.migrations import infer_read_options
from hyperrec_kernels.runs.plans import Plan
from hyperrec_kernels.runs.run import Recency, Reranking, Run
from hyperrec_kernels.runs.storage import write_json, write_tensors
from hyperrec_kernels.sparse.csr import Csr, build_csr_tensor

_MATRIX_FIELDS = (
    "train",
    "valid",
    "test",
    "social",
    "filtered",
    "new_user_baskets",
    "new_user_targets",
)
_ARRAY_FIELDS = (
    *(f"{split}_{kind}" for kind in ("weights", "times") for split in ("train", "valid", "test")),
    "new_user_basket_weights",
)
# The key in data.json of each other `Dataset` field.
_RENAMED_FIELDS = {"valid_is_from_main": "valid_is_carved", "test_is_from_main": "test_is_carved"}
_JSON_KEYS = {
    item.name: _RENAMED_FIELDS.get(item.name, item.name)
    for item in dataclasses.fields(Dataset)
    if item.name not in (*_MATRIX_FIELDS, *_ARRAY_FIELDS, "source_paths")
}
_MANIFEST_FIELDS = (
    "model_name",
    "settings",
    "history",
    "best_epoch",
    "refit_history",
    "divergence",
    "updates",
)
_BEFORE_REFIT_KEYS = ("users_before_refit", "items_before_refit")
_BIASES_KEY = "item_biases"
_RERANKING_KEYS = {
    name: (f"{name}.offsets", f"{name}.columns", f"{name}.weights")
    for name in ("neighbors", "friends")
}


def write_plan(plan: Plan, directory: Path) -> dict[str, Any]:
    """Write the data files, and return the record for the manifest."""
    arrays = {}
    for name in _MATRIX_FIELDS:
        if (matrix := getattr(plan.data, name)) is not None:
            arrays[f"{name}.offsets"] = matrix.crow_indices()
            arrays[f"{name}.columns"] = matrix.col_indices().int()
            arrays[f"{name}.shape"] = torch.tensor(matrix.shape)
    arrays |= {name: x for name in _ARRAY_FIELDS if (x := getattr(plan.data, name)) is not None}
    write_tensors(directory / "data.npz", arrays.items())
    write_json(
        directory / "data.json", {key: getattr(plan.data, name) for name, key in _JSON_KEYS.items()}
    )
    return {"model_name": plan.model_name, "settings": plan.settings, "source": plan.source}


def write_results(run: Run, metrics: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Write the files that `write_plan` has not, and return the record for the manifest."""
    tables = {"users": run.users, "items": run.items}
    tables |= zip(_BEFORE_REFIT_KEYS, run.before_refit or (), strict=False)
    record = {key: getattr(run, key) for key in (*_MANIFEST_FIELDS, "split_hash")}
    if run.reranking is not None:
        settings = run.reranking._asdict()
        for name, keys in _RERANKING_KEYS.items():
            tables |= zip(keys, settings.pop(name) or (), strict=False)
        if (biases := settings.pop(_BIASES_KEY)) is not None:
            tables[_BIASES_KEY] = biases
        record |= {"required_features": list(RERANKING_FEATURES), RERANKING_FEATURE: settings}
    if run.recency is not None:
        record.setdefault("required_features", []).append(RECENCY_FEATURE)
        record[RECENCY_FEATURE] = run.recency._asdict()
    write_tensors(directory / "tables.npz", tables.items())
    write_tensors(directory / "weights.npz", run.weights.items())
    write_json(directory / "metrics.json", metrics)
    if not run.updates:  # which has no curves of its own
        curves.plot_curves(run, directory / "curves.png")
    return record


def read_plan(snapshot: Snapshot, source_paths: Iterable[Path]) -> Plan:
    """Files that derive from the plan's data will inherit the permissions of `source_paths`."""
    arrays, values = snapshot.read_file("data.npz"), snapshot.read_file("data.json")
    with report_missing_fields(snapshot.directory):
        is_mapped = "data.npz" in snapshot.mapped_names
        fields: dict[str, Any] = {x: _read_matrix(arrays, x, is_mapped) for x in _MATRIX_FIELDS}
        fields |= {name: arrays.get(name) for name in _ARRAY_FIELDS}
        fields |= {name: values[key] for name, key in _JSON_KEYS.items() if key in values}
        fields.setdefault("read_options", infer_read_options(snapshot.record))
        data = Dataset(**fields, source_paths=[str(path.absolute()) for path in source_paths])
        return Plan(snapshot.record["model_name"], snapshot.record["settings"], data)


def read_run[T: Run](snapshot: Snapshot, device: torch.device, run_class: type[T]) -> T:
    record, data = snapshot.record, read_plan(snapshot, snapshot.paths).data
    tables = {name: x.to(device) for name, x in snapshot.read_file("tables.npz").items()}
    with report_missing_fields(snapshot.directory):
        tables_before_refit: Any = tuple(
            tables[name] for name in _BEFORE_REFIT_KEYS if name in tables
        )
        run = run_class(
            **{key: record[key] for key in _MANIFEST_FIELDS},
            data=data,
            users=tables["users"],
            items=tables["items"],
            weights=snapshot.read_file("weights.npz"),
            before_refit=tables_before_refit or None,
            reranking=_read_reranking(record, tables, data, "tables.npz" in snapshot.mapped_names),
            recency=Recency(**record[RECENCY_FEATURE]) if RECENCY_FEATURE in record else None,
        )
        # Formats 1 and 2 have no checksums.
        shapes = {(len(run.users), len(run.items)), (data.num_users, data.num_items)}
        is_consistent = shapes == {tuple(data.train.shape)} and (
            record["format_version"] != 2 or record["split_hash"] == run.split_hash
        )
    if not is_consistent:
        raise ValueError(f"{snapshot.directory} is damaged, or its files belong to different runs")
    return run


def _read_reranking(
    record: dict[str, Any], tables: dict[str, Tensor], data: Dataset, is_mapped: bool
) -> Reranking | None:
    """The arrays are validated, since the kernels that read them check no bounds.

    The rows of a mapped matrix are left to `compute_checked_affinities`, which reads only some.
    """
    if RERANKING_FEATURE not in record:
        return None

    def read_square_matrix(name: str, size: int) -> Csr:
        keys = _RERANKING_KEYS[name]
        offsets, columns, weights = (tables[key] for key in keys)
        offsets, columns = checks.check_csr_indices(weights, offsets, columns, size)
        checks.check_shape(keys[0], offsets, size + 1)
        checks.check_shape(keys[2], weights, len(columns))
        if not is_mapped:
            checks.check_sorted_rows(offsets, columns, size)
        return Csr(offsets, columns, weights.float(), (size, size))

    reranking = Reranking(
        read_square_matrix("neighbors", data.num_items), **record[RERANKING_FEATURE]
    )
    if reranking.popularity_weight or reranking.rarity_weight:
        checks.check_shape(_BIASES_KEY, tables[_BIASES_KEY], data.num_items)
        reranking = reranking._replace(item_biases=tables[_BIASES_KEY])
    if not reranking.friend_weight:
        return reranking
    return reranking._replace(friends=read_square_matrix("friends", data.num_users))


def _read_matrix(arrays: dict[str, Tensor], name: str, is_mapped: bool) -> Tensor | None:
    """A mapped matrix keeps its int32 columns and shares one value, so its entries are not read."""
    if f"{name}.shape" not in arrays:
        return None
    dtype, (height, width) = torch.int64, arrays[f"{name}.shape"].tolist()
    offsets, columns = arrays[f"{name}.offsets"], arrays[f"{name}.columns"]
    ones = columns.new_ones((), dtype=torch.float32).expand(columns.shape)
    if is_mapped and len(columns) < 2**31:
        dtype = torch.int32
    else:
        ones = ones.contiguous()
    return build_csr_tensor(offsets.to(dtype), columns.to(dtype), ones, (height, width))
