"""The training steps of SHT and HMGCN in stock PyTorch, starting from our model's weights.

Untuned, they are the papers' equations on COO matrices. Tuned, they use `embedding_bag` for sparse
products and the same algebra as the library.
"""

import functools

import torch
import torch.nn.functional as F

from bench.baselines import hyperedge, lorentz, sddmm
from bench.baselines.sparse import BagProduct, to_bag_arguments


class GraphLoss:
    """Our `GraphLoss` on fixed `blocks`. Untuned, it gathers both rows of every edge."""

    def __init__(self, ours, blocks, tuned):
        self.blocks, self.score, self.shift = blocks, ours.score, ours.shift
        self.temperature, csr = float(ours.temperature), ours.interactions.to_torch()
        self.edges, self.factors = tuple(csr.to_sparse_coo().indices()), ours.edge_weights
        self.compute_dots = functools.partial(sddmm.gather_dots, *self.edges)
        if tuned:
            sampled_dots = functools.partial(sddmm.SampledDots.apply, sddmm.StoredPattern(csr))
            self.compute_dots = torch.compiler.disable(lambda *tables: sampled_dots(*tables))

    def __call__(self, users, items):
        if self.score == "cosine":
            users, items = F.normalize(users), F.normalize(items)
            scores = self.multiply_blocks(users / self.temperature, items)
        else:
            products = self.multiply_blocks(lorentz.exp_origin(-users), lorentz.exp_origin(items))
            scores = products.clamp(min=1 + 1e-7).acosh() / -self.temperature
        offsets = scores.logsumexp(-1).flatten().index_select(0, self.blocks.slot_idx) + self.shift
        settings = "dot" if self.score == "cosine" else self.score, self.temperature
        total = sddmm.compute_edge_loss(
            self.compute_dots, *self.edges, *settings, users, items, offsets, self.factors
        )
        return total / len(self.edges[0])

    def multiply_blocks(self, users, items):
        queries, keys = (
            table.index_select(0, indices.flatten()).unflatten(0, indices.shape)
            for table, indices in ((users, self.blocks.user_idx), (items, self.blocks.neg_idx))
        )
        return queries @ keys.mT


class Baseline:
    """With `whole_graph`, our `GraphLoss` and its blocks, that replaces a batch's ranking loss."""

    def __init__(self, model, whole_graph, tuned, wrap=lambda function: function):
        self.graph_loss = whole_graph and GraphLoss(*whole_graph, tuned)
        self.config, self.tuned = model.config, tuned
        self.sizes = [model.num_users, model.num_items]
        self.weights = {n: p.detach().clone().requires_grad_() for n, p in model.named_parameters()}
        self.graph = self.convert_matrix(model.conv.adjacency.to_torch())
        self.compute_head_loss = wrap(self.compute_head_loss)
        c, groups = self.config.training, [{"params": []}, {"params": [], "weight_decay": 0}]
        for name, weight in self.weights.items():
            groups[name not in model.table_names]["params"].append(weight)
        groups[1]["lr"], betas = c.lr * c.dense_lr_scale, (c.adam_beta1, c.adam_beta2)
        self.optimizer = torch.optim.AdamW(
            groups, c.lr, betas, c.adam_eps, c.decoupled_decay, fused=tuned or None
        )

    def convert_matrix(self, a):
        return to_bag_arguments(a) if self.tuned else a.to_sparse_coo()

    def multiply(self, a, x):
        return BagProduct.apply(x, a) if self.tuned else torch.sparse.mm(a, x)

    def gather_rows(self, table, indices):
        if self.tuned:
            return table.index_select(0, indices.flatten()).unflatten(0, indices.shape)
        return table[indices]


class SHT(Baseline):
    def __init__(self, model, *arguments):
        super().__init__(model, *arguments)
        self.edges = model.labeller.get_endpoints()

    def loss(self, *batch, edges):
        e = self.weights["embeddings"]
        hops = self.multiply(self.graph, e + self.multiply(self.graph, e))
        return self.compute_head_loss(hops.add(e, alpha=self.config.self_weight), *batch, edges)

    def apply_transformers(self, users, items):
        """Both sides' outputs or, if tuned, the matrices that give them."""
        w, shared = (
            self.weights,
            (self.weights["user_side.w_key"], self.weights["user_side.w_value"]),
        )
        transformer = hyperedge.transformer_matrix if self.tuned else hyperedge.transformer
        options = self.config.heads, self.config.normalize
        return [
            transformer(x, w[f"{side}.hyperedges"], *shared, w[f"{side}.relations"], *options)
            for side, x in (("user_side", users), ("item_side", items))
        ]

    def transform_rows(self, users, items, user_idx, item_idx):
        """Rows whose scores are those of the transformer's outputs."""
        left, right = self.apply_transformers(users, items)
        if not self.tuned:
            return left[user_idx], right[item_idx]
        users, items = self.gather_rows(users, user_idx), self.gather_rows(items, item_idx)
        if self.config.scales_by_popularity:
            return users @ left, items @ right
        return users @ (left @ right.T), items

    def compute_ranking_loss(self, users, items, user_idx, pos_idx, neg_idx, weight):
        if self.graph_loss:
            left, right = self.apply_transformers(users, items)
            return self.graph_loss(
                *((users @ left, items @ right) if self.tuned else (left, right))
            )
        user_rows, rows = self.transform_rows(
            users, items, user_idx, torch.cat([pos_idx, neg_idx.flatten()])
        )
        if not self.config.scales_by_popularity:
            return (F.relu(1 - (user_rows * torch.sub(*rows.chunk(2))).sum(1)) * weight).sum()
        user_rows = F.normalize(user_rows) / self.config.temperature
        positives, negatives = F.normalize(rows).split([len(pos_idx), neg_idx.numel()])
        scores = (user_rows @ negatives.T).masked_fill_(neg_idx == pos_idx[:, None], -torch.inf)
        gaps = scores.logsumexp(1) - (user_rows * positives).sum(1)
        return (F.softplus(gaps) * weight).sum() / weight.sum()

    def compute_gamma(self, side, x):
        w, mean = self.weights, self.weights[f"{side}.hyperedges"].mean(0)
        weight = (w["labeller.weight_generator"] @ mean).view(len(mean), -1) + w[
            "labeller.weight_base"
        ]
        bias, key = (
            w["labeller.shift_generator"] @ mean + w["labeller.shift_bias"],
            w["user_side.w_key"],
        )
        hidden = (
            F.linear(x, weight @ key, bias) if self.tuned else F.linear(x @ key.T, weight, bias)
        )
        return F.leaky_relu(hidden, 0.5)

    def compute_head_loss(self, nodes, user_idx, pos_idx, neg_idx, weight, edges):
        c, w, (users, items) = self.config, self.weights, nodes.split(self.sizes)
        ranking = self.compute_ranking_loss(users, items, user_idx, pos_idx, neg_idx, weight)

        i, j = (ends.index_select(0, edges) for ends in self.edges)
        u, v, mixer = self.gather_rows(users, i), self.gather_rows(items, j), w["labeller.mixer"]
        direction, offsets = w["labeller.output"][0], w["labeller.output_bias"]
        if self.tuned and 2 * len(edges) > len(nodes):
            g_i, g_j = (
                self.compute_gamma("user_side", users),
                self.compute_gamma("item_side", items),
            )
            left, right = mixer.chunk(2, 1)
            if c.outer_residual:
                offsets = offsets + self.gather_rows(g_i @ direction, i)
                offsets = offsets + self.gather_rows(g_j @ direction, j)
            else:
                left, right = (half + torch.eye(c.dim, device=u.device) for half in (left, right))
            hidden = self.gather_rows(F.linear(g_i, left), i)
            hidden += self.gather_rows(F.linear(g_j, right, w["labeller.mixer_bias"]), j)
        else:
            g_i, g_j = self.compute_gamma("user_side", u), self.compute_gamma("item_side", v)
            hidden = F.linear(torch.cat([g_i, g_j], 1), mixer, w["labeller.mixer_bias"])
            if c.outer_residual:
                offsets = offsets + (g_i + g_j) @ direction
            else:
                hidden = hidden + g_i + g_j
        labels = (F.leaky_relu(hidden, 0.5) @ direction + offsets).sigmoid()
        gaps = torch.sub(*(u * v).sum(1).chunk(2)) * torch.sub(*labels.chunk(2))
        solidity = F.relu(1 - c.solidity_scale * gaps).sum()
        excluded = "relations", "bias", *["weight_base"] * c.meta_base_as_bias
        penalised = [p for n, p in w.items() if c.l2 and not n.endswith(excluded)]
        norm = sum(p.square().sum() for p in penalised)
        return c.ranking_weight * ranking + c.solidity_weight * solidity + c.l2 * norm


class HMGCN(Baseline):
    def __init__(self, model, *arguments):
        super().__init__(model, *arguments)
        self.channels = [
            self.convert_matrix(channel.to_torch()) for channel in model.motif_conv.channels
        ]
        self.hop_weights = model.conv.hop_weights.tolist()
        scored_rows = torch.arange(sum(self.sizes), device=model.conv.adjacency.device)
        self.last_hop = self.convert_matrix(
            model.conv.adjacency.to_torch()
            .to_sparse_coo()
            .index_select(0, scored_rows)
            .to_sparse_csr()
        )

    def loss(self, *batch):
        w, users = self.weights, 0
        noisy_count = self.sizes[0] if self.graph_loss else min(len(batch[0]), self.sizes[0])
        noise = w["users"].new_empty(noisy_count, self.config.dim).normal_()
        batch = self.config.noise / self.config.dim**0.5 * noise, *batch
        for channel, beta in zip(self.channels, w["channel_weights"], strict=True):
            layer = w["users"]
            for hop, weight in enumerate(beta * w["layer_weights"]):
                layer = self.multiply(channel, layer) if hop else layer
                users = users.addcmul(layer, weight) if torch.is_tensor(users) else weight * layer
        nodes, total = torch.cat([users, w["items"], w["influence"]]), 0
        if self.tuned:
            return self.compute_head_loss(self.evaluate_polynomial(nodes), *batch)
        for _ in range(self.config.layers):
            nodes = nodes + self.multiply(self.graph, nodes)
            total = total + nodes
        return self.compute_head_loss(total / self.config.layers, *batch)

    def evaluate_polynomial(self, nodes):
        """The layers' sum as a polynomial. Its last hop leaves out the influences."""
        lowest, *inner, highest = self.hop_weights
        total = nodes
        for weight in reversed(inner):
            total = self.multiply(self.graph, total).add_(nodes, alpha=weight / highest)
        return (
            self.multiply(self.last_hop, total)
            .mul_(highest)
            .add_(nodes[: sum(self.sizes)], alpha=lowest)
        )

    def compute_head_loss(self, nodes, noise, user_idx, pos_idx, neg_idx, weight):
        users, items = nodes[: self.sizes[0]], nodes[self.sizes[0] : sum(self.sizes)]
        if self.graph_loss:
            return self.graph_loss(users + noise, items)
        item_idx = torch.column_stack([pos_idx, neg_idx])
        if len(noise) < len(users):
            users, user_idx = (
                self.gather_rows(users, user_idx),
                torch.arange(len(noise), device=noise.device),
            )
        users = users + noise
        if self.tuned:
            d = lorentz.tangent_dist(users, items, user_idx, item_idx)
        else:
            import geoopt

            manifold = geoopt.Lorentz().to(nodes.device)
            users, items = (manifold.expmap0(F.pad(x, (1, 0))) for x in (users, items))
            d = manifold.dist(users[user_idx, None], items[item_idx])
        return (lorentz.softmax_loss(d, self.config.temperature) * weight).sum() / weight.sum()
