"""SHT's solidity labels and their loss, Eq. 10–12, in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor


def solidity_logits(
    users: Tensor,
    items: Tensor,
    user_idx: Tensor,
    item_idx: Tensor,
    direction: Tensor,
    slope: float,
) -> Tensor:
    return (
        F.leaky_relu(users.index_select(0, user_idx) + items.index_select(0, item_idx), slope)
        @ direction
    )


def _compute_node_terms(nodes: Tensor, layers: Tensor, slope: float) -> Tensor:
    """Two affine layers with a leaky ReLU between them. Each layer's last row is its bias."""
    first, second = layers
    return F.leaky_relu(nodes @ first[:-1] + first[-1], slope) @ second[:-1] + second[-1]


def solidity_loss(
    users: Tensor,
    items: Tensor,
    user_idx: Tensor,
    item_idx: Tensor,
    direction: Tensor,
    slope: float,
    bias: Tensor,
    layers: Tensor,
    scale: float,
    local_users: Tensor | None,
    local_items: Tensor | None,
) -> Tensor:
    """The sum of the hinge losses for the first half of the edges against the second.

    `layers` is (layer, side, d + 1, d). Predictions come from the local tables, if there are any.
    """
    terms = (
        _compute_node_terms(users, layers[:, 0], slope),
        _compute_node_terms(items, layers[:, 1], slope),
    )
    labels = (solidity_logits(*terms, user_idx, item_idx, direction, slope) + bias).sigmoid()
    if local_users is not None and local_items is not None:
        users, items = local_users, local_items
    predicted = (users[user_idx] * items[item_idx]).sum(1)
    gaps = [
        first - second for first, second in (x.unflatten(0, (2, -1)) for x in (predicted, labels))
    ]
    return F.relu(1 - scale * gaps[0] * gaps[1]).sum()
