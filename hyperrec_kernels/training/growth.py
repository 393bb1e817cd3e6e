"""Carries a trained model's weights over to a model with more users, items and interactions."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperrec_kernels._core.dtypes import Curvature, upcast_half
from hyperrec_kernels.models import Model
from hyperrec_kernels.ops.lorentz.geometry import normalize, projx
from hyperrec_kernels.ops.spmm.csr_products import multiply_csr
from hyperrec_kernels.optim.manifolds import get_curvature
from hyperrec_kernels.runs.checkpoints import Weights
from hyperrec_kernels.sparse import Csr, Shape
from hyperrec_kernels.sparse.grouping import transpose_csr

_USERS, _ITEMS = 0, 1
_LAYOUTS = (_USERS,), (_ITEMS,), (_USERS, _ITEMS)
_RANDOM_WEIGHT = 0.05  # of a new row's random direction, which separates equal rows


class Table(NamedTuple):
    """A tensor that stacks the rows of `sides`. They are points unless `curvature` is None."""

    values: Tensor
    sides: tuple[int, ...]
    curvature: Curvature | None

    def project_points(self) -> None:
        if self.curvature is not None:
            self.values.copy_(projx(self.values, k=self.curvature))


@torch.no_grad()
def load_grown_weights(model: Model, weights: Weights, old_shape: Shape) -> list[Table]:
    """Load `weights`, of a model of `old_shape`, and return the tables. New rows are kept."""
    new_shape, tables = (model.num_users, model.num_items), []
    table_group = {"manifold": "euclidean", "k": 1.0, **model.parameter_groups()[0]}
    for name, new in model.state_dict(keep_vars=True).items():
        old = weights[name]
        layouts = [
            sides
            for sides in _LAYOUTS
            if old.shape == (sum(old_shape[side] for side in sides), *new.shape[1:])
            and len(new) == sum(new_shape[side] for side in sides)
        ]
        if old.shape != new.shape and not layouts:
            raise ValueError(
                f"cannot extend {name} from shape {tuple(old.shape)} to {tuple(new.shape)}: "
                "a table must have a row for each user, each item, or each user and then item"
            )
        if not layouts or (
            model.table_names and name not in model.table_names and old.shape == new.shape
        ):
            new.copy_(old)
            continue
        # With as many users as items, only the name says which of them the rows are.
        sides = (_ITEMS,) if (_ITEMS,) in layouts and "item" in name else layouts[0]
        old_parts = old.split([old_shape[side] for side in sides])
        new_parts = new.split([new_shape[side] for side in sides])
        for old_part, new_part in zip(old_parts, new_parts, strict=True):
            new_part[: len(old_part)] = old_part
        if new.requires_grad:
            is_in_group = any(new is parameter for parameter in table_group["params"])
            curvature = get_curvature(
                new, table_group if is_in_group else {"manifold": "euclidean"}
            )
            tables.append(Table(new.detach(), sides, curvature))
    return tables


@torch.no_grad()
def initialize_new_rows(
    tables: list[Table], interactions: Csr, trained_masks: Sequence[Tensor]
) -> None:
    """Start each row that has its first interactions at the mean of the trained rows two hops away.

    Those are in the same table, so this needs no knowledge of the model. The mean is scaled to the
    trained rows' length: under a Lorentz score, an item near the origin would top every list.
    """
    offsets, columns, _, shape = interactions
    ones = torch.ones_like(columns, dtype=torch.float32)
    item_offsets, users = transpose_csr(columns, shape[1], offsets=offsets)
    transpose = Csr(item_offsets, users, ones, (shape[1], shape[0]))
    matrices = interactions._replace(values=ones), transpose
    for side, (matrix, mask) in enumerate(zip(matrices, trained_masks, strict=True)):
        is_trained = F.pad(mask, (0, shape[side] - len(mask)))
        rows = (~is_trained & (matrix.offsets.diff() > 0)).nonzero()[:, 0]
        if not len(rows):
            continue
        first_hop = matrix.take(rows)
        neighbors, indices = first_hop.columns.unique(return_inverse=True)
        second_hop = matrices[1 - side].take(neighbors.long())
        second_hop = second_hop._replace(values=is_trained[second_hop.columns].float())
        hops = second_hop, first_hop._replace(columns=indices.int())
        for table in tables:
            if side in table.sides and table.values.dim() == 2:
                values = table.values.split([shape[x] for x in table.sides])[
                    table.sides.index(side)
                ]
                values = values[:, table.curvature is not None :]  # without a time coordinate
                means = upcast_half(values)
                for hop in hops:
                    means = normalize(multiply_csr((*hop[:2], hop.values.to(means)), means))
                means = normalize(means + _RANDOM_WEIGHT * normalize(values[rows]))
                values[rows] = (means * values.norm(dim=1)[is_trained].median()).to(values)
                table.project_points()
