"""Writes ids, vectors whose inner product ranks as a run's tables do, and its re-ranking."""

from pathlib import Path

import numpy as np
import torch

from hyperrec_kernels.runs import atomic, storage
from hyperrec_kernels.runs.manifest import MANIFEST, RUN_FILES
from hyperrec_kernels.serving.tables import ServingTables
from hyperrec_kernels.serving.vectors import (
    compute_item_vectors,
    compute_user_vectors,
    measure_agreement,
)

_MIN_AGREEMENT = 0.99


def write_export(run: ServingTables, file: Path, *, double: bool, overwrite: bool) -> None:
    if file.suffix != ".npz":
        raise ValueError(f"an export is a NumPy archive, so its name must end in .npz: {file}")
    if file.name in RUN_FILES and file.with_name(MANIFEST).exists():
        raise FileExistsError(f"{file} already exists as part of a run; choose another name")
    if file.exists() and not overwrite:
        raise FileExistsError(f"{file} already exists; choose another name, or overwrite it")
    dtype, tables = torch.float64 if double else torch.float32, (run.folded_users.table, run.items)
    users = compute_user_vectors(tables[0].double(), run.score).to(dtype)
    items = compute_item_vectors(tables[1].double(), run.score).to(dtype)
    if (agreement := measure_agreement(tables, run.score, (users, items))) < _MIN_AGREEMENT:
        advice = "serve it with recommend" if double else "export them as double (--double)"
        raise ValueError(
            f"the vectors keep only {agreement:.1%} of the ranking, under the required "
            f"{_MIN_AGREEMENT:.0%}, so {file} was not written; {advice}"
        )
    excluded = run.excluded_items
    arrays: dict[str, torch.Tensor | list[str]] = {
        "user_ids": run.data.user_ids,
        "item_ids": run.data.item_ids,
        "users": users,
        "items": items,
        "seen_offsets": excluded.offsets,
        "seen_items": excluded.columns,
    }
    if (reranking := run.reranking) is not None:
        history = run.reranking_history
        arrays |= {
            "rerank_scale": torch.tensor(reranking.scale, dtype=torch.float64),
            "rerank_depth": torch.tensor(reranking.depth),
            "neighbor_offsets": reranking.neighbors.offsets,
            "neighbor_items": reranking.neighbors.columns,
            "neighbor_weights": reranking.neighbors.values,
            "history_offsets": history.offsets,
            "history_items": history.columns,
            "history_weights": history.values,
        }
        if run.recency is not None:
            rows = np.arange(len(users))
            factors = run._compute_age_factors(rows, run._take_history(rows))
            arrays["age_factors"] = torch.from_numpy(factors)
        if reranking.item_biases is not None:
            arrays["item_biases"] = reranking.item_biases
        if (friends := reranking.friends) is not None:
            arrays |= {
                "friend_scale": torch.tensor(reranking.friend_scale, dtype=torch.float64),
                "friend_offsets": friends.offsets,
                "friend_users": friends.columns,
                "friend_weights": friends.values,
            }
        if run.score.startswith("lorentz"):  # these recover the score from the inner product
            arrays["user_radii"] = tables[0].double().norm(dim=1)
            arrays["distance_power"] = torch.tensor(2 if run.score == "lorentz_sq" else 1)
    file.parent.mkdir(parents=True, exist_ok=True)
    with atomic.write_atomically(file, run.data.source_paths, overwrite=overwrite) as stream:
        storage.write_archive(stream, arrays.items())
