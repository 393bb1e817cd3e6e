"""Builds a run's re-ranking, with the weights that its config or validation gives."""

import torch

from hyperrec_kernels.data import Dataset
from hyperrec_kernels.models import Model
from hyperrec_kernels.models.config import ModelConfig
from hyperrec_kernels.runs.building import build_history
from hyperrec_kernels.runs.run import Reranking
from hyperrec_kernels.serving.neighbors import build_friends, build_item_biases, build_neighbors
from hyperrec_kernels.sparse import read_pattern
from hyperrec_kernels.training.calibration import Calibration

_DEPTH = 200
NEIGHBOR_POWER, DEGREE_POWER = 2.0, 0.0
# Typical calibrated weights, for a run with no validation data.
_ESTIMATED_WEIGHTS = {"friend": 0.4, "bias": -0.2, "rarity": 2.0}
# The item term favours popular items. This is the calibrated bias that offsets a weight of 1.
_BIAS_PER_ITEM_WEIGHT = -0.3


def draft_reranking(data: Dataset, config: ModelConfig, device: torch.device) -> Reranking | None:
    """Every term that `config` allows, with weight 1 and the matrices of `data.train`."""
    if config.rerank_weight == 0:
        return None
    interactions = read_pattern(data.train, "train").to(device)
    friend_weight = float(config.friend_weight != 0 and data.social is not None)
    friends = build_friends(data.social, interactions) if friend_weight else None
    neighbors = build_neighbors(interactions, NEIGHBOR_POWER, DEGREE_POWER)
    return Reranking(
        neighbors,
        1.0,
        1.0,
        _DEPTH,
        NEIGHBOR_POWER,
        friends,
        friend_weight,
        degree_power=DEGREE_POWER,
    )


def set_weights(
    draft: Reranking, data: Dataset, model: Model, calibration: Calibration | None
) -> Reranking | None:
    """`draft` with its final weights, or None if all are 0. `calibration` needs validation data."""
    config, weights = model.config, dict.fromkeys(("item", "friend", "bias", "rarity"), 0.0)
    weights |= _ESTIMATED_WEIGHTS if calibration is None else calibration.weights
    if config.rerank_weight:  # the biases were fitted beside another weight
        weights |= {"bias": 0.0, "rarity": 0.0}
    if config.rerank_weight or calibration is None:
        weights["item"] = config.rerank_weight or model.estimate_rerank_weight()
        weights["bias"] += _BIAS_PER_ITEM_WEIGHT * weights["item"]
    weights["friend"] = draft.friend_weight * (config.friend_weight or weights["friend"])
    if not any(weights.values()):
        return None
    history = build_history(data).to(draft.neighbors.offsets.device)
    reranking = draft._replace(
        weight=weights["item"],
        temperature=model.temperature,
        friends=draft.friends if weights["friend"] else None,
        friend_weight=weights["friend"],
        popularity_weight=weights["bias"],
        rarity_weight=weights["rarity"],
    )
    return reranking._replace(item_biases=build_item_biases(history, reranking))
