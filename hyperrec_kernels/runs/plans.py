"""The inputs of a run, and the differences that prevent resuming it."""

import hashlib
import json
from typing import Any, NamedTuple

from torch import Tensor

from hyperrec_kernels.data import Dataset


class Plan(NamedTuple):
    model_name: str
    settings: dict[str, Any]
    data: Dataset
    source: dict[str, Any] | None = None  # the origin of the data: recorded, never compared

    def list_differences(self, requested: "Plan") -> list[str]:
        """A description of each difference from `requested`, other than the device."""
        if self.model_name != requested.model_name:
            return [f"the model was {self.model_name}, now {requested.model_name}"]
        old, new = flatten_settings(self.settings), flatten_settings(requested.settings)
        changed = [name for name in old if name != "device" and old[name] != new.get(name)]
        differences = [f"{name} was {old[name]}, now {new.get(name)}" for name in changed]
        old_hashes, new_hashes = _hash_fields(self.data), _hash_fields(requested.data)
        if fields := [name for name in old_hashes if old_hashes[name] != new_hashes.get(name)]:
            differences.append(f"the data differ in {', '.join(fields)}")
        return differences


def flatten_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The model's settings and those nested under "training", in one dict."""
    return {name: x for name, x in settings.items() if name != "training"} | settings["training"]


def hash_dataset(data: Dataset) -> str:
    """The SHA-256 of the ids, the three splits, their weights and times, and the links."""
    return hashlib.sha256(b"".join(_hash_fields(data).values())).hexdigest()


def _hash_fields(data: Dataset) -> dict[str, bytes]:
    fields = {
        "user ids": data.user_ids,
        "item ids": data.item_ids,
        "train": data.train,
        "valid": data.valid,
        "test": data.test,
        "links": data.social,
        "low ratings": data.low_rated,
        "which splits are held out of the main data": [
            data.valid_is_from_main,
            data.test_is_from_main,
        ],
    }
    if data.new_user_ids:
        fields |= {
            "new users' baskets": data.new_user_baskets,
            "new users' targets": data.new_user_targets,
        }
    hashes = {name: _hash_value(value) for name, value in fields.items()}
    return hashes | {
        "weights": _hash_arrays(data.train_weights, data.valid_weights, data.test_weights),
        "times": _hash_arrays(data.train_times, data.valid_times, data.test_times),
    }


def _hash_arrays(*arrays: Tensor | None) -> bytes:
    """Empty if all are None, so that the hash of such data is that of earlier formats."""
    digests = (hashlib.sha256(x.numpy(force=True).data).digest() for x in arrays if x is not None)
    return b"".join(digests)


def _hash_value(value: object) -> bytes:
    if not isinstance(value, Tensor):
        return hashlib.sha256(json.dumps(value).encode()).digest()
    digest = hashlib.sha256()
    for array in (value.crow_indices(), value.col_indices()):
        digest.update(array.long().contiguous().numpy(force=True).data)
    return digest.digest()
