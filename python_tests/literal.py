"""The papers' equations transcribed with dense float64 tensors and none of the library's code."""

import itertools

import torch
import torch.nn.functional as F

# The arcs of each motif among nodes a, b and c.
TRIADS = {
    "M1": "ab bc ca",
    "M2": "ab ba bc ca",
    "M3": "ab ba bc cb ac",
    "M4": "ab ba bc cb ac ca",
    "M5": "ab bc ac",
    "M6": "ab ba ca cb",
    "M7": "ab ba ac bc",
}


def motif_census(social, interactions=None, min_shared=1):
    """Counts by trying every motif on every triple of users, in every order."""
    link, users = social.bool().tolist(), range(len(social))
    names = [*TRIADS, *([] if interactions is None else ["M8", "M9", "M10"])]
    counts = {name: [[0 for _ in users] for _ in users] for name in names}
    for triple in itertools.combinations(users, 3):
        present = {(i, j) for i, j in itertools.permutations(triple, 2) if link[i][j]}
        roles = [dict(zip("abc", order, strict=True)) for order in itertools.permutations(triple)]
        for name, arcs in TRIADS.items():
            if any(present == {(role[s], role[t]) for s, t in arcs.split()} for role in roles):
                for i, j in itertools.permutations(triple, 2):
                    counts[name][i][j] += 1
    if interactions is not None:
        items = [set(row.nonzero()[:, 0].tolist()) for row in interactions]
        for i, j in itertools.permutations(users, 2):
            name, shared = ["M10", "M9", "M8"][link[i][j] + link[j][i]], len(items[i] & items[j])
            counts[name][i][j] = 0 if name == "M10" and shared < min_shared else shared
    return {
        name: torch.tensor(rows, dtype=torch.int64).view(social.shape)
        for name, rows in counts.items()
    }


def divide(top, bottom):
    return torch.where(bottom > 0, top / bottom, 0)


def motif_channels(social, interactions, min_shared):
    m = [matrix.double() for matrix in motif_census(social, interactions, min_shared).values()]
    return [divide(a, a.sum(1, keepdim=True)) for a in (sum(m[:7]), m[7] + m[8], m[9])]


def sigma(x):
    return F.leaky_relu(x, 0.5)


def attend(queries, keys, values, heads):
    slices = zip(*(x.chunk(heads, 1) for x in (queries, keys, values)), strict=True)
    return torch.cat([(q @ k.T) @ v for q, k, v in slices], 1)


def hypergraph_transformer(
    x, z, w_key, w_value, relations, *, heads, layers, printed, normalize=False
):
    """SHT's Eq. 3–8, as printed or as its authors' code has them."""
    tables, size = [x], x.square().sum() if normalize else 1
    for layer in range(layers):
        keys = tables[-1 if printed else 0] @ w_key.T
        features = attend(z, keys, tables[-1] @ w_value.T, heads) / size
        for use in range(2):
            if printed:
                features = sigma(relations[0] @ features + features)
            else:
                features = sigma(relations[2 * layer + use] @ features) + features
        tables.append(attend(keys, z, features @ w_value.T, heads))
    return sum(tables[1:] if printed else tables)


def compute_local_embeddings(e_u, e_v, a):
    """SHT's Eq. 1–2."""
    a_bar = divide(a, a.sum(1, keepdim=True).sqrt() * a.sum(0, keepdim=True).sqrt())
    return (
        e_u + a_bar @ a_bar.T @ e_u + a_bar @ e_v,
        e_v + a_bar.T @ a_bar @ e_v + a_bar.T @ e_u,
    )


def compute_simplified_sht(w, a, batch, pairs, *, temperature, lambda2):
    """The loss and the score matrix of the model in the PyTorch release of SHT's authors."""
    local_u, local_v = compute_local_embeddings(*w["embeddings"].split(list(a.shape)), a)
    z_u, z_v = w["user_side.hyperedges"], w["item_side.hyperedges"]
    views = (
        local_u @ local_v.T,
        (local_u.detach() @ z_u.T @ z_u) @ (local_v.detach() @ z_v.T @ z_v).T,
    )
    (u, i, j), (pair_users, pair_items) = batch, pairs
    loss = sum(-(p[u, i] - p[u, j]).sigmoid().log().mean() for p in views)
    preferences = [(torch.sub(*p[pair_users, pair_items]) / temperature).sigmoid() for p in views]
    for q, target in itertools.permutations(preferences):
        loss = loss - (target.detach() * q.log() + (1 - target.detach()) * (1 - q).log()).mean()
    return loss + lambda2 * sum(x.square().sum() for x in (w["embeddings"], z_u, z_v)), views[1]


def sht_loss(w, a, batch, edges, *, ranking, lambda1, lambda2, scale, outer=False, **shape):
    """SHT's Eq. 1–13. `w` holds the weights by name, and `a` is the 0/1 matrix.

    With `outer`, Eq. 11 adds its two Γ outside the activation, as the authors' code does.
    """
    printed = shape["printed"]
    e_u, e_v = w["embeddings"].split(list(a.shape))
    local_u, local_v = compute_local_embeddings(e_u, e_v, a)
    key, value = w["user_side.w_key"], w["user_side.w_value"]
    z_u, z_v = w["user_side.hyperedges"], w["item_side.hyperedges"]
    final_u = hypergraph_transformer(local_u, z_u, key, value, w["user_side.relations"], **shape)
    final_v = hypergraph_transformer(local_v, z_v, key, value, w["item_side.relations"], **shape)

    def gamma(x, z):  # Eq. 9–10
        d = len(x)
        weight = (
            w["labeller.weight_generator"].view(d, d, d) @ z.mean(0) + w["labeller.weight_base"]
        )
        bias = w["labeller.shift_generator"] @ z.mean(0) + w["labeller.shift_bias"]
        return sigma(weight @ (key @ x) + bias)

    def label(i, j):  # Eq. 11
        g_i, g_j = gamma(local_u[i], z_u), gamma(local_v[j], z_v)
        mixed = w["labeller.mixer"] @ torch.cat([g_i, g_j]) + w["labeller.mixer_bias"]
        hidden = sigma(mixed) + g_i + g_j if outer else sigma(mixed + g_i + g_j)
        bias = 0 if printed else w["labeller.output_bias"]
        return torch.sigmoid(w["labeller.output"][0] @ hidden + bias)

    guess = e_u @ e_v.T if printed else local_u @ local_v.T
    solidity = sum(  # Eq. 12
        F.relu(1 - scale * (guess[i, j] - guess[m, n]) * (label(i, j) - label(m, n)))
        for (i, j), (m, n) in zip(*edges.view(2, -1, 2).tolist(), strict=True)
    )
    free = (
        () if printed else ("relations", "weight_base", "shift_bias", "mixer_bias", "output_bias")
    )
    norm = sum(x.square().sum() for name, x in w.items() if name.split(".")[-1] not in free)
    return ranking(final_u, final_v, *batch) + lambda1 * solidity + lambda2 * norm  # Eq. 13


def exp_origin(e):
    """HMGCN's Eq. 4 at the origin, of the tangent (0, e)."""
    norm = e.norm(dim=1, keepdim=True)
    return torch.cat([norm.cosh(), norm.sinh() * e / norm], 1)


def log_origin(x):
    space = x[:, 1:]
    return x[:, :1].acosh() * space / space.norm(dim=1, keepdim=True)


def hmgcn_distances(w, r, s, *, min_shared, layers, mean):
    """HMGCN's Eq. 6–20, then Eq. 3 between every user and item. The tables in `w` are points."""
    e_users, e_items, e_social = (log_origin(w[name]) for name in ("users", "items", "influence"))
    combined = 0
    for beta, channel in zip(w["channel_weights"], motif_channels(s, r, min_shared), strict=True):
        for layer, alpha in enumerate(w["layer_weights"]):
            combined = combined + beta * alpha * channel.matrix_power(layer) @ e_users  # Eq. 6
    u, i, influence = (log_origin(exp_origin(e)) for e in (combined, e_items, e_social))  # Eq. 7–15
    n_u, n_i, n_s = r.sum(1, keepdim=True), r.sum(0, keepdim=True), s.sum(1, keepdim=True)
    to_user = divide(r, n_u if mean else (n_u * n_i).sqrt())
    to_item = divide(r, n_i if mean else (n_u * n_i).sqrt()).T
    sum_u = sum_i = 0
    for _ in range(layers):
        u, i, influence = (
            u + influence + to_user @ i,  # Eq. 16
            i + to_item @ u,  # Eq. 17
            influence + divide(s, (n_u * n_s).sqrt()) @ u,  # Eq. 18
        )
        sum_u, sum_i = sum_u + u, sum_i + i
    x, y = (exp_origin(total / (layers if mean else 1)) for total in (sum_u, sum_i))  # Eq. 19–20
    return (x[:, :1] @ y[:, :1].T - x[:, 1:] @ y[:, 1:].T).acosh()
