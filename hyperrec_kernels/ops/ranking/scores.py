"""Scores of chosen user-item pairs and of all pairs, with their derivatives; see csrc/ranking/."""

from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.dtypes import Curvature, get_compute_dtype
from hyperrec_kernels._core.library import define_op
from hyperrec_kernels.ops.hyperedge.dense import project, sum_products
from hyperrec_kernels.ops.product.matmul import multiply_without_autograd

SCORES = ("dot", "cosine", "lorentz", "lorentz_sq")
# The scores of points, each with the score that it equals on their tangents at the origin.
POINT_SCORES = {"lorentz_points": "lorentz", "lorentz_points_sq": "lorentz_sq"}
ALL_SCORES = (*SCORES, *POINT_SCORES)
_SAMPLED_ROWS = 8  # of each table, in `check_tangent_rows`


def check_tables(users: Tensor, items: Tensor) -> None:
    checks.check_floating_dtype(users=users, items=items)
    checks.check_shape("users", users, "users", "d")
    checks.check_shape("items", items, "items", users.shape[1])
    checks.check_count("the rows of users and of items", max(users.shape[0], items.shape[0]))


def check_tangent_rows(users: Tensor, items: Tensor, score: str, k: Curvature) -> None:
    """Reject points on the hyperboloid, which a Lorentz `score` would misread as tangents."""
    if score in POINT_SCORES.values():
        native.launch_kernel(
            "check_tangents",
            users,
            users=native.as_matrix(users[:_SAMPLED_ROWS]),
            items=native.as_matrix(items[:_SAMPLED_ROWS]),
            user_count=min(users.shape[0], _SAMPLED_ROWS),
            item_count=min(items.shape[0], _SAMPLED_ROWS),
            width=users.shape[1],
            k=k,
        )


def check_edges(
    users: Tensor, items: Tensor, user_idx: Tensor, item_idx: Tensor
) -> tuple[Tensor, Tensor]:
    """Check the edges' user and item indices, and return them as contiguous int64."""
    check_tables(users, items)
    checks.check_index_dtype(users, user_idx=user_idx, item_idx=item_idx)
    checks.check_shape("user_idx", user_idx, "edges")
    checks.check_shape("item_idx", item_idx, user_idx.shape[0])
    return (
        checks.check_index_range("user_idx", user_idx, users.shape[0]).long(),
        checks.check_index_range("item_idx", item_idx, items.shape[0]).long(),
    )


def score_pairs(
    users: Tensor,
    items: Tensor,
    out: Tensor,
    score: str = "dot",
    k: Curvature = 1.0,
    derivatives: Tensor | None = None,
    **pairs: Tensor,
) -> None:
    """Fill `out`, (B, n) or (B,), with scores, and `derivatives`, (3, *out.shape), if given.

    `pairs` are the checked indices or, when `out` holds all dot products, the squared norms.
    """
    if "item_idx" in pairs:
        pairs["item_idx"] = pairs["item_idx"].int()
    native.launch_kernel(
        "pair_scores",
        users,
        score=native.ENUMS["Score"][score],
        k=k,
        users=native.as_matrix(users),
        items=native.as_matrix(items),
        rows=out.shape[0],
        columns=out.shape[1] if out.dim() > 1 else 1,
        width=users.shape[1],
        out=out,
        derivatives=derivatives,
        **pairs,
    )


def score_all_pairs(
    users: Tensor, items: Tensor, out: Tensor, score: str, k: Curvature, derivatives: Tensor | None
) -> None:
    """`score_pairs` for every user with every item."""
    # Unlike torch's products on the CPU, ours do not change with the thread count.
    project(users, items.T, out=out)
    if score != "dot":
        squares = {"user_squares": users.square().sum(1), "item_squares": items.square().sum(1)}
        score_pairs(users, items, out, score, k, derivatives, **squares)


def add_near_gradients(
    out: Tensor,
    own: Tensor,
    other: Tensor,
    derivatives: tuple[Tensor, Tensor],
    score: str,
    k: Curvature,
    /,
    **pattern: object,
) -> None:
    """Complete `out`, the gradient of `own`, with the pairs that `score_pairs` marked as near.

    `derivatives` are the scaled cross and own terms, and `pattern` is as in `NearGradients`.
    """
    if score in ("dot", "cosine") or own.itemsize == 2:
        return
    cross, own_terms = derivatives
    native.launch_kernel(
        "near_gradients",
        out,
        score=native.ENUMS["Score"][score],
        k=k,
        own=native.as_matrix(own),
        other=native.as_matrix(other),
        cross=cross,
        own_terms=own_terms,
        rows=len(own if "offsets" in pattern else cross),
        entries=cross.numel(),
        own_count=len(own),
        width=own.shape[1],
        out=out,
        **pattern,
    )


def compute_table_gradients(
    users: Tensor, items: Tensor, derivatives: Tensor, score: str, k: Curvature
) -> tuple[Tensor, Tensor]:
    """The tables' gradients, from `score_all_pairs`' derivatives times the scores' gradient."""
    cross, *norm_terms = derivatives
    # A long reduction with few outputs is split to occupy the device, and summed in float64.
    is_long = len(users) > 4 * len(items)
    grad_items = (
        sum_products(users, cross).T if is_long else multiply_without_autograd(cross.T, users)
    )
    grad_users = multiply_without_autograd(cross, items)
    if norm_terms:
        grad_users.addcmul_(norm_terms[0].sum(1, keepdim=True), users)
        grad_items.addcmul_(sum_products(users[:, :0], norm_terms[1], biased=True).T, items)
        grad_items = grad_items.to(items.dtype).contiguous()
        add_near_gradients(grad_users, users, items, (cross, norm_terms[0]), score, k)
        add_near_gradients(
            grad_items, items, users, (cross, norm_terms[1]), score, k, transposed=True
        )
    return grad_users, grad_items


def _compute_pair_products(
    users: Tensor, items: Tensor, user_idx: Tensor, item_idx: Tensor
) -> Tensor:
    user_idx, item_idx = check_edges(users, items, user_idx, item_idx)
    out = native.new_empty(users, user_idx.shape, get_compute_dtype(users))
    score_pairs(users, items, out, user_idx=user_idx, item_idx=item_idx)
    return out


# users[user_idx] · items[item_idx], for backward passes: it has no gradient of its own.
pair_products = define_op(
    "pair_products(Tensor users, Tensor items, Tensor user_idx, Tensor item_idx) -> Tensor",
    _compute_pair_products,
    lambda users, items, user_idx, _: users.new_empty(
        user_idx.shape, dtype=get_compute_dtype(users)
    ),
    autocast=False,
)
