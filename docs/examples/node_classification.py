"""Classifies the nodes of a hypergraph from a few labels: `python node_classification.py`.

The nodes are documents with noisy features. A hyperedge is an author's documents, most of which
share a class.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hyperrec_kernels as hk

NODE_COUNT, HYPEREDGE_COUNT, HYPEREDGE_SIZE = 1000, 600, 8
CLASS_COUNT, FEATURE_COUNT, LABEL_COUNT = 4, 16, 100


def generate_hypergraph() -> tuple[Tensor, Tensor, Tensor]:
    """The features, the labels and the (2, E) index of nodes and hyperedges."""
    labels = torch.arange(NODE_COUNT) % CLASS_COUNT
    features = F.one_hot(labels, FEATURE_COUNT) + torch.randn(NODE_COUNT, FEATURE_COUNT)
    hyperedges = torch.arange(HYPEREDGE_COUNT).repeat_interleave(HYPEREDGE_SIZE)
    nodes = torch.randint(NODE_COUNT, hyperedges.shape)
    nodes_of_class = nodes - labels[nodes] + hyperedges % CLASS_COUNT
    nodes = nodes.where(torch.rand(len(nodes)) < 0.15, nodes_of_class)
    return features, labels, torch.stack([nodes, hyperedges])


class Classifier(nn.Module):
    def __init__(self, hyperedge_index: Tensor) -> None:
        super().__init__()
        self.hyperedge_index = nn.Buffer(hyperedge_index)
        self.first = hk.nn.HypergraphConv(FEATURE_COUNT, 32)
        self.second = hk.nn.HypergraphConv(32, CLASS_COUNT)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x, self.hyperedge_index).relu(), self.hyperedge_index)


def train_and_evaluate(model: nn.Module, features: Tensor, labels: Tensor) -> float:
    """Train on the first nodes' labels, and return the accuracy on the others."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(50):
        optimizer.zero_grad()
        F.cross_entropy(model(features)[:LABEL_COUNT], labels[:LABEL_COUNT]).backward()
        optimizer.step()
    return (model(features).argmax(1) == labels)[LABEL_COUNT:].float().mean().item()


def compare_classifiers() -> list[float]:
    """The accuracy with the hypergraph, and that of a linear model on the features alone."""
    torch.manual_seed(0)
    features, labels, hyperedge_index = generate_hypergraph()
    models = Classifier(hyperedge_index), nn.Linear(FEATURE_COUNT, CLASS_COUNT)
    return [train_and_evaluate(model, features, labels) for model in models]


if __name__ == "__main__":
    print("accuracy {:.1%}; from the features alone {:.1%}".format(*compare_classifiers()))
