"""Each user's best items, without the score matrix."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.dtypes import get_compute_dtype
from hyperrec_kernels._core.library import define_op
from hyperrec_kernels.ops.lorentz.rescaling import (
    convert_points,
    get_result_dtype,
    rescale_tangents,
)
from hyperrec_kernels.ops.ranking.scores import (
    ALL_SCORES,
    POINT_SCORES,
    check_tables,
    check_tangent_rows,
)
from hyperrec_kernels.ops.topk import tables
from hyperrec_kernels.ops.topk.tables import PreparedItems
from hyperrec_kernels.ops.topk.tables import UnrankableError as UnrankableError
from hyperrec_kernels.reference import ranking as reference
from hyperrec_kernels.sparse import Csr, Sparse, read_item_sets

# For fewer users or pairs, quantising the items costs more than it saves.
_MIN_QUANTIZED_USERS, _MIN_QUANTIZED_PAIRS = 12, 8192


def topk(
    users: Tensor,
    items: Tensor | PreparedItems,
    k: int,
    *,
    exclude: Sparse | None = None,
    item_mask: checks.Indices | None = None,
    score: str = "dot",
    curvature_k: float | Tensor = 1.0,
) -> tuple[Tensor, Tensor]:
    """The scores and indices, (users, k) each, of every user's best items, best first.

    `score` and `curvature_k` are as in `ranking_loss`. `exclude`, users × items, lists the pairs to
    skip, and every user skips the items at which the bool `item_mask`, (items,), is false. Ties go
    to the lower index, and a user with fewer than k candidates is padded with -inf and -1. The
    scores carry no gradient. For repeated calls with few users, pass the result of `prepare_items`
    as `items`.

    A row that holds NaN or would overflow raises `UnrankableError`. CUDA never waits for the
    device, so there the users that such a row affects get NaN and -1 instead.
    """
    codes = terms = None
    is_prepared = isinstance(items, PreparedItems)
    if isinstance(items, PreparedItems):
        if (items.score, items.curvature_k) != (score, curvature_k):
            raise ValueError(
                f"score and curvature_k must be {items.score!r} and {items.curvature_k}, as in "
                f"prepare_items, got {score!r} and {curvature_k}"
            )
        codes, terms, curvature_k, items = items.codes, items.terms, items.curvature_k, items.items
    checks.check_dense_tensors(users=users, items=items)
    if item_mask is not None:
        item_mask = checks.convert_indices(item_mask, users)
        checks.check_dense_tensors(item_mask=item_mask)
    offsets = columns = None
    if exclude is not None:
        checks.check_shape("users", users, "users", "d")
        checks.check_shape("items", items, "items", "d")
        expected_shape = users.shape[0], items.shape[0]
        offsets, columns, _, shape = read_item_sets("exclude", exclude, users, expected_shape)
        if shape != expected_shape:
            raise ValueError(f"exclude must have shape {expected_shape}, got {shape}")
    checks.check_choice("score", score, ALL_SCORES)
    settings = checks.check_count("k", k), offsets, columns, item_mask, codes, terms
    users, items = users.detach(), items.detach()
    if score not in POINT_SCORES and not isinstance(curvature_k, Tensor):
        checks.check_numbers(curvature_k=curvature_k)
        return _topk_op(users, items, *settings, score, curvature_k)
    dtype, factor = get_result_dtype(users), None
    with torch.no_grad():
        if score in POINT_SCORES and is_prepared:
            (users,) = convert_points(curvature_k, users=users)
        elif score in POINT_SCORES:
            users, items = convert_points(curvature_k, users=users, items=items)
        score = POINT_SCORES.get(score, score)
        if isinstance(curvature_k, Tensor):
            if score.startswith("lorentz"):
                factor, (users, items) = rescale_tangents(
                    score, curvature_k, users=users, items=items
                )
            curvature_k = 1.0
    scores, indices = _topk_op(users, items, *settings, score, curvature_k)
    return (scores if factor is None else scores * factor).to(dtype), indices


def rank_or_raise(
    users: Tensor,
    items: Tensor | PreparedItems,
    k: int,
    *,
    exclude: Sparse | None = None,
    item_mask: Tensor | None = None,
    score: str,
) -> tuple[Tensor, Tensor]:
    """`topk` that raises `UnrankableError` on every device, and so waits for a GPU."""
    result = topk(users, items, k, exclude=exclude, item_mask=item_mask, score=score)
    if native.has_native_backend(users) and native.get_backend(users).is_cuda:
        items = items.items if isinstance(items, PreparedItems) else items
        max_norm = tables.build_settings(users, score, 1.0)["max_norm"]
        tables.check_norms({"users": users, "items": items}, max_norm)
    return result


def _count_splits(backend: native.Backend, user_count: int, item_count: int, k: int) -> int:
    """The number of item ranges to search in parallel, so that few users still fill the device."""
    workers, users_per_task = (2048, 16) if backend.is_cuda else (torch.get_num_threads(), 48)
    min_items = max(backend.get_threshold(cpu=4096, cuda=1024), 8 * k)
    return max(1, min(workers // (user_count // users_per_task + 1), item_count // min_items))


def _search_items(
    users: Tensor,
    items: Tensor,
    k: int,
    offsets: Tensor | None,
    columns: Tensor | None,
    item_mask: Tensor | None,
    codes: Tensor | None,
    terms: Tensor | None,
    score: str,
    curvature_k: float,
) -> tuple[Tensor, Tensor]:
    check_tables(users, items)
    arguments = tables.build_settings(users, score, curvature_k)
    check_tangent_rows(users, items, score, curvature_k)
    user_count, item_count = users.shape[0], items.shape[0]
    if offsets is not None and columns is not None:
        checks.check_shape("offsets", offsets, user_count + 1)
        offsets, columns = checks.check_csr_indices(users, offsets, columns, item_count)
        checks.check_sorted_rows(offsets, columns, item_count)
    elif offsets is not None or columns is not None:
        raise ValueError("offsets and columns must be given together, got only one")
    if item_mask is not None:
        checks.check_tensor_spec("item_mask", item_mask, (item_count,), torch.bool, users)
    if codes is not None and tables.is_screen_stale(items, codes):
        codes = terms = None
    users, items = native.as_matrix(users), native.as_matrix(items)
    backend = native.get_backend(users)
    if backend.is_cuda:
        launch = partial(native.launch_kernel, "topk", users)
        screen = tables.compute_cuda_screen("user", users, arguments)
        screen |= tables.compute_cuda_screen("item", items, arguments)
        if item_mask is not None:  # an item with an infinite penalty never passes the screen
            screen["item_screen_terms"][:item_count, 1].masked_fill_(~item_mask, torch.inf)
    else:
        launch = partial(tables.launch_cpu_kernel, "topk", {"users": users, "items": items})
        screen = {} if item_mask is None else {"item_mask": item_mask.contiguous()}
        min_pairs = backend.get_threshold(cpu=_MIN_QUANTIZED_PAIRS, cuda=1)
        is_large = user_count >= _MIN_QUANTIZED_USERS and user_count * item_count >= min_pairs
        if codes is None and terms is None and is_large:
            codes, terms = tables.quantize_items(items, arguments)
        if codes is not None or terms is not None:
            screen["item_codes"], screen["item_statistics"] = tables.check_screen(
                items, codes, terms
            )
    splits = _count_splits(backend, user_count, item_count, checks.check_count("k", k))
    scores = native.new_empty(users, (user_count, splits * k), get_compute_dtype(users))
    indices = native.new_empty(users, scores.shape, torch.int64)
    if k > 0:
        launch(
            **arguments,
            **screen,
            users=users,
            items=items,
            user_count=user_count,
            item_count=item_count,
            width=users.shape[1],
            k=k,
            splits=splits,
            excluded_offsets=offsets,
            excluded=columns,
            scores=scores,
            indices=indices,
        )
    elif not backend.is_cuda:  # no kernel reads the rows, and callers use k = 0 to validate them
        tables.check_norms({"users": users, "items": items}, arguments["max_norm"])
    if splits > 1:
        scores, order = scores.sort(dim=1, descending=True, stable=True)
        scores, indices = scores[:, :k].contiguous(), indices.gather(1, order[:, :k])
    return scores.to(users.dtype), indices


def _run_reference(users: Tensor, items: Tensor, k: int, *rest: Any) -> tuple[Tensor, Tensor]:
    offsets, columns, item_mask, _, _, score, curvature_k = rest
    exclude = None if offsets is None else Csr(offsets, columns, columns, (len(users), len(items)))
    return reference.topk(
        users, items, k, exclude=exclude, item_mask=item_mask, score=score, curvature_k=curvature_k
    )


_topk_op = define_op(
    "topk(Tensor users, Tensor items, SymInt k, Tensor? offsets, Tensor? columns, "
    "Tensor? item_mask, Tensor? codes, Tensor? terms, str score, float curvature_k) "
    "-> (Tensor, Tensor)",
    _search_items,
    lambda users, items, k, *_: (
        users.new_empty(users.shape[0], k),
        users.new_empty(users.shape[0], k, dtype=torch.int64),
    ),
    reference=_run_reference,
)
