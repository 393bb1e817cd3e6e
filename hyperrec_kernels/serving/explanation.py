"""Splits a score among the user's items and friends.

A graph convolution makes a user's vector a sum over walks from that user. The walks are grouped by
the first other node that they reach, an item or a friend. A group's term is its vector times the
gradient of the score. Removing an edge removes its term, and raises the others, which are
normalised by the user's degree. The score's net decrease, to first order, is its contribution.
"""

import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyperrec_kernels.models import Model
from hyperrec_kernels.nn import LGConv
from hyperrec_kernels.ops.spmm.matmul import spmm
from hyperrec_kernels.reference.ranking import compute_scores
from hyperrec_kernels.serving.fold_in import compute_mean_row, normalize_anchors
from hyperrec_kernels.serving.host_matrix import HostMatrix
from hyperrec_kernels.serving.ranker import Ranker
from hyperrec_kernels.serving.reranking import compute_checked_affinities
from hyperrec_kernels.serving.social_users import blend_friends
from hyperrec_kernels.serving.tables import ServingTables
from hyperrec_kernels.sparse import Csr, to_csr

Contributions = dict[tuple[str, int], float]  # by the kind, "item" or "friend", and the row


class GraphTerms:
    """A model's forward pass, recorded from the output of its convolution to its tables."""

    def __init__(self, model: Model, conv: LGConv) -> None:
        self.conv, self.score, self.lock = conv, model.config.score, threading.Lock()
        self.averages_items = getattr(model.config, "mean_aggregation", False)
        self.outputs: list[Tensor] = []
        # suffix_sums[m] is the sum over the rest of all walks that have taken m + 1 hops.
        self.suffix_sums: list[Tensor] = []
        with conv.register_forward_hook(self._record_call), torch.enable_grad():
            self.tables = model.requires_grad_(False)()

    def _record_call(self, conv: Any, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        sums = [conv.hop_weights[-1] * arguments[0]]
        for weight in conv.hop_weights[1:-1].flip(0):
            sums.append(weight * arguments[0] + spmm(conv.adjacency, sums[-1]))
        self.suffix_sums = sums[::-1]
        self.outputs.append(output.detach().requires_grad_())
        return self.outputs[-1]

    def split_score(self, user: int, item: int) -> Contributions:
        user_count, item_count, *other_counts = self.conv.node_counts
        with self.lock, torch.enable_grad():
            score = compute_scores(self.tables[0][user], self.tables[1][item], self.score, 1.0)
            (gradient,) = torch.autograd.grad(score, self.outputs[0], retain_graph=True)
        # HMGCN has a second node for each user, their social influence.
        own_nodes = [user] + [user_count + item_count + user] * (other_counts == [user_count])
        nodes = gradient.new_tensor(own_nodes, dtype=torch.int64)
        links = to_csr(self.conv.adjacency).take(nodes)
        rows, columns, gradient = links.get_row_indices(), links.columns.long(), gradient[nodes]
        is_own = (columns == nodes[:, None]).to(gradient.dtype)
        terms = torch.zeros_like(links.values)
        for sums in self.suffix_sums:
            link_gradients = links.values[:, None] * gradient[rows]
            terms += (link_gradients * sums[columns]).sum(1)
            gradient = is_own @ link_gradients
        is_item = (columns >= user_count) & (columns < user_count + item_count)
        is_friend = (columns < user_count) & (columns != user)
        item_terms, friend_terms, weights = terms[is_item], terms[is_friend], links.values[is_item]
        if self.averages_items:
            item_growth = _compute_growth(weights, 1.0)
        else:
            item_growth = _compute_growth(torch.ones_like(weights), 0.5)
        item_falls = item_terms - item_growth * (item_terms.sum() - item_terms)
        # HMGCN also divides a friend's weight by the root of the user's number of items.
        item_falls -= _compute_growth(torch.ones_like(weights), 0.5) * friend_terms.sum()
        friend_growth = _compute_growth(torch.ones_like(friend_terms), 0.5)
        friend_falls = friend_terms - friend_growth * (friend_terms.sum() - friend_terms)
        keys = [("item", node - user_count) for node in columns[is_item].tolist()]
        keys += [("friend", node) for node in columns[is_friend].tolist()]
        return dict(zip(keys, torch.cat([item_falls, friend_falls]).tolist(), strict=True))


def _compute_growth(weights: Tensor, power: float) -> Tensor:
    """Without each of `weights`, the relative growth of a factor `weights.sum() ** -power`."""
    remaining = weights.sum() - weights
    return ((weights.sum() / remaining) ** power - 1).where(remaining > 0, 0)


def record_graph_terms(model: Model) -> GraphTerms | None:
    """None unless the tables of `model`, which this consumes, come from one call of an `LGConv`."""
    convs = [
        module
        for module in model.modules()
        if isinstance(module, LGConv)
        and module.node_counts[:2] == [model.num_users, model.num_items]
        and len(module.hop_weights) > 1
    ]
    if len(convs) != 1:
        return None
    terms = GraphTerms(model, convs[0])
    return terms if len(terms.outputs) == 1 and terms.tables[0].requires_grad else None


def split_mean_score(run: ServingTables, user: int, item: int, source: str) -> Contributions:
    """For a user at the mean of their items and friends, the score's decrease without each one."""
    is_trained_user, is_trained_item = (x.numpy(force=True) for x in run.trained_masks)
    history = run._take_history(np.array([user]))
    history = history.select(is_trained_item[history.columns])
    items, friends = history.columns, history.columns[:0]
    social_only = run._social_only if source == "folded" else None
    is_social_only = social_only is not None and bool(social_only.mask[user])
    if social_only is not None and is_social_only:
        friends = social_only.friends.take(run._to_indices([user])).columns.numpy(force=True)
    elif source == "folded" and run.data.social is not None:
        friends = HostMatrix.from_torch(run.data.social).take_rows(np.array([user])).columns
        friends = friends[is_trained_user[friends]]
    anchors = torch.cat([run.items[run._to_indices(items)], run.users[run._to_indices(friends)]])
    weights = torch.ones_like(anchors[:, 0], dtype=torch.float64)
    if history.weights is not None:
        weights[: len(items)] = weights.new_tensor(history.weights)
    anchors = normalize_anchors(anchors.double(), run.score)
    if is_social_only:
        sums, counts = map(_sum_omitting_rows, (anchors * weights[:, None], weights))
        mean_user = compute_mean_row(run.users.double(), run.trained_masks[0], run.score)
        means = blend_friends(sums, counts, mean_user)
    else:
        means = _compute_reduced_means(anchors, weights)
    scores = compute_scores(means, run.items[item].double().expand_as(means), run.score, 1.0)
    keys = [("item", x) for x in items.tolist()] + [("friend", x) for x in friends.tolist()]
    return dict(zip(keys, (scores[0] - scores[1:]).tolist(), strict=True))


def split_recency_shift(run: ServingTables, user: int, item: int) -> Contributions:
    """The score's decrease when a trained user's shift omits each item. Ages are unchanged."""
    if run.recency is None or not run.recency.shift_weight:
        return {}
    rows = np.array([user])
    history = run._take_history(rows)
    anchors = normalize_anchors(run.items[run._to_indices(history.columns)].double(), run.score)
    means, recent_means = (
        _compute_reduced_means(anchors, x.to_csr((1, len(run.items)), anchors.device).values)
        for x in (history, run._apply_recency(rows, history))
    )
    shifts = run.recency.shift_weight * (recent_means - means)
    vectors = run.users[user].double() + shifts - shifts[0]
    scores = compute_scores(vectors, run.items[item].double().expand_as(vectors), run.score, 1.0)
    keys = (("item", x) for x in history.columns.tolist())
    return dict(zip(keys, (scores[0] - scores[1:]).tolist(), strict=True))


def _sum_omitting_rows(terms: Tensor) -> Tensor:
    """The sum of the rows of `terms`, followed by that sum without each row."""
    return terms.sum(0) - torch.cat([terms.new_zeros(1, *terms.shape[1:]), terms])


def _compute_reduced_means(anchors: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean of `anchors`, followed by that mean without each one. Of none, it is 0."""
    totals = _sum_omitting_rows(weights.double())
    return _sum_omitting_rows(anchors * weights[:, None]) / totals.where(totals > 0, 1)[:, None]


def split_reranking_terms(ranker: Ranker, user: int, item: int) -> Contributions:
    """The decrease of the re-ranking's terms without each item and friend, on the same list."""
    run, rows = ranker.run, np.array([user])
    if not ranker.depth:
        return {}
    candidates = ranker.find_items(rows, run._take_users(rows)[0], ranker.depth)[1][0]
    candidates = candidates[candidates >= 0]
    if not (is_item := candidates == item).any():
        return {}
    history, friends = run._apply_recency(rows, run._take_history(rows)), run._take_friends(rows)
    contributions: Contributions = {}
    for kind, sources, targets, scale in run._list_terms(1, history, friends):
        count = len(sources.columns)
        offsets = torch.arange(count + 1, device=candidates.device)
        singles = Csr(offsets, sources.columns, sources.values, (count, sources.shape[1]))
        parts = compute_checked_affinities(singles, targets, candidates.repeat(count, 1)).double()
        affinities = torch.cat([parts.sum(0, keepdim=True), parts.sum(0) - parts]).clamp(min=0)
        ratios = (affinities[:, is_item][:, 0] / affinities.mean(1)).nan_to_num()
        gains = scale * ratios.log1p()
        entries = friends if friends and kind == "friend" else history
        keys = ((kind, row) for row in entries.columns.tolist())
        contributions |= zip(keys, (gains[0] - gains[1:]).tolist(), strict=True)
    return contributions
