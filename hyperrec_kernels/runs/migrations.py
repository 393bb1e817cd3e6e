"""What the manifests of earlier formats lack, and the values that those runs imply."""

from typing import Any

FORMAT_1_FILES = ("data.json", "data.npz", "tables.npz", "weights.npz", "metrics.json")
_FILES_BY_FORMAT = {1: FORMAT_1_FILES, 2: (*FORMAT_1_FILES, "curves.png")}
_READING_FLAGS = (
    "layout",
    "min_rating",
    "undirected",
    *(f"{noun}_column" for noun in ("user", "item", "rating", "source", "target")),
)
_BIPARTITE_SETTINGS = {"self_weight": 1.0, "spectral_init": False}
# The settings that earlier runs lack, with the values that those runs were trained under.
_MISSING_SETTINGS: dict[str, dict[str, Any]] = {
    "training": {
        "refit": False,
        "negative_power": 0.0,
        "heat": 1.0,
        "cooling": 1.0,
        "average": False,
        "validation_users": 0,
        "whole_graph": False,
        "block_size": 0,
        "bfloat16_min_nodes": 0,
        "effective_negatives": 0,
        "cosine_decay": False,
        "decoupled_decay": 0.0,
        "adam_beta1": 0.9,
        "adam_beta2": 0.999,
        "adam_eps": 1e-8,
        "refit_epochs": 0,
        "sample_empty_users": False,
        "lr_decay_steps": 0,
        "momentum": 0.0,
        "denoise": False,
    },
    "every model": {"rerank_weight": 0.0, "friend_weight": 0.0},
    "sht": {
        "init_std": 0.0,
        "popularity": 0.0,
        "depth": 2,
        "attention": True,
        "meta": True,
        "outer_residual": False,
        "meta_base_as_bias": False,
        "simplified": False,
        **_BIPARTITE_SETTINGS,
    },
    "lightgcn": _BIPARTITE_SETTINGS,
    "mf": _BIPARTITE_SETTINGS,
    "hmgcn": {
        "without": "none",
        "curvature_k": 1.0,
        "noise": 0.0,
        "spectral_init": False,
        "popularity": 0.0,
    },
}


def migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    """`record` with every key of the current format. A file with no checksum maps to None."""
    defaults: dict[str, Any] = {
        "refit_history": [],
        "updates": [],
        "divergence": None,
        "source": None,
    }
    if names := _FILES_BY_FORMAT.get(record["format_version"]):
        record = record | {"files": dict.fromkeys(names)}
    settings = _MISSING_SETTINGS.get(record["model_name"], {}) | record["settings"]
    settings = _MISSING_SETTINGS["every model"] | settings
    training = _MISSING_SETTINGS["training"] | settings["training"]
    return defaults | record | {"settings": settings | {"training": training}}


def infer_read_options(record: dict[str, Any]) -> dict[str, Any]:
    """`Dataset.read_options` for a run that did not save them, from the flags of its training."""
    source = record["source"] or {}
    return {name: source[name] for name in _READING_FLAGS if name in source}
