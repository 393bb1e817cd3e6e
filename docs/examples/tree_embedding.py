"""Embeds a tree in hyperbolic space and classifies its nodes: `python tree_embedding.py`.

The points and the curvature are fitted to the tree's path lengths. Two layers then learn from a
few nodes which branch of the root each node is in.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hyperrec_kernels as hk

BRANCHING, NODE_COUNT, DIM = 3, 121, 8  # a full tree of depth 4


def build_tree() -> tuple[Tensor, Tensor]:
    """The path length between each two nodes, and each node's branch of the root."""
    ancestors = torch.zeros(NODE_COUNT, NODE_COUNT)  # with the node itself, without the root
    for node in range(1, NODE_COUNT):
        ancestors[node] = ancestors[(node - 1) // BRANCHING]
        ancestors[node, node] = 1
    return torch.cdist(ancestors, ancestors, p=1), ancestors[:, 1 : 1 + BRANCHING].argmax(1)


def minimize_loss(model: nn.Module, compute_loss: Callable[[int], Tensor], step_count: int) -> None:
    optimizer = hk.optim.RiemannianAdam(model.parameters(), lr=0.1)
    for step in range(step_count):
        optimizer.zero_grad()
        compute_loss(step).backward()
        optimizer.step()


def embed_and_classify() -> tuple[float, float, Tensor]:
    """The mean relative error of the distances, the accuracy, and the points in the ball."""
    torch.manual_seed(0)
    lengths, branches = build_tree()
    curvature = hk.nn.LearnedCurvature()
    embedding = hk.nn.LorentzEmbedding(NODE_COUNT, DIM, curvature)

    def compute_stress(step: int) -> Tensor:
        # The lengths grow from zero, so that the branches separate before they move outwards.
        points, scale = embedding(), min(step / 100, 1)
        return F.mse_loss(hk.lorentz.cdist(points, points, k=curvature()), scale * lengths)

    minimize_loss(embedding, compute_stress, 200)
    points, k = embedding().detach(), curvature().item()
    errors = (hk.lorentz.cdist(points, points, k=k) - lengths).abs() / lengths.clamp(min=1)

    classifier = nn.Sequential(
        hk.nn.LorentzLinear(DIM, 8, k=k), hk.nn.LorentzClassifier(8, BRANCHING, k)
    )
    train, test = (1 + torch.randperm(NODE_COUNT - 1)).tensor_split([30])
    minimize_loss(
        classifier, lambda _: F.cross_entropy(classifier(points[train]), branches[train]), 40
    )
    accuracy = (classifier(points[test]).argmax(1) == branches[test]).float().mean().item()
    return errors.mean().item(), accuracy, hk.lorentz.to_poincare(points, k=k)


if __name__ == "__main__":
    distortion, accuracy, _ = embed_and_classify()
    print(f"distortion {distortion:.1%}, accuracy {accuracy:.1%}")
