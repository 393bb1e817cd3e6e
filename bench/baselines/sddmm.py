"""Products and a loss on the edges of a sparse matrix, in stock PyTorch."""

import torch
import torch.nn.functional as F


def gather_dots(rows, columns, left, right):
    return (left.index_select(0, rows) * right.index_select(0, columns)).sum(-1)


def scatter_messages(rows, columns, row_count, x, values):
    messages = values[..., None] * x.index_select(0, columns)
    return x.new_zeros(row_count, *x.shape[1:]).index_add(0, rows, messages)


class StoredPattern:
    """`sampled_addmm` and the faster sparse product of the device, with a stored transpose."""

    def __init__(self, csr):
        rows, columns = csr.to_sparse_coo().indices()
        self.order = columns.argsort(stable=True)
        starts = F.pad(columns.bincount(minlength=csr.shape[1]).cumsum(0), (1, 0))
        self.arrays = csr.crow_indices().int(), columns.int()
        self.transposed_arrays = starts.int(), rows[self.order].int()
        self.csr = _build_csr(*self.arrays, torch.zeros_like(csr.values()), csr.shape[1])

    def compute_dots(self, left, right):
        if left.dim() == 3:
            heads = zip(left.unbind(1), right.unbind(1), strict=True)
            return torch.stack([self.compute_dots(*head) for head in heads], 1)
        tables = left.detach().contiguous(), right.detach().contiguous().T
        return torch.sparse.sampled_addmm(self.csr, *tables, beta=0).values().data

    def multiply(self, x, values, *, transposed=False):
        if x.dim() == 3:
            heads = zip(x.unbind(1), values.unbind(1), strict=True)
            return torch.stack([self.multiply(*head, transposed=transposed) for head in heads], 1)
        offsets, columns = self.transposed_arrays if transposed else self.arrays
        x, values = x.detach().contiguous(), values.detach().contiguous()
        values = values.take(self.order) if transposed else values
        if x.is_cuda:
            return _build_csr(offsets, columns, values, len(x)) @ x
        settings = {"mode": "sum", "per_sample_weights": values, "include_last_offset": True}
        return F.embedding_bag(columns, x, offsets, **settings)


def _build_csr(offsets, columns, values, column_count):
    shape = len(offsets) - 1, column_count
    return torch.sparse_csr_tensor(offsets, columns, values, shape, check_invariants=False)


def compute_stock_dots(csr, left, right):
    """`sampled_addmm` with its own backward pass."""
    if left.dim() == 3:
        heads = zip(left.unbind(1), right.unbind(1), strict=True)
        return torch.stack([compute_stock_dots(csr, *head) for head in heads], 1)
    return torch.sparse.sampled_addmm(csr, left, right.T, beta=0).values()


class SampledDots(torch.autograd.Function):
    @staticmethod
    def forward(ctx, pattern, left, right):
        ctx.pattern = pattern
        ctx.save_for_backward(left, right)
        return pattern.compute_dots(left, right)

    @staticmethod
    def backward(ctx, grad):
        (left, right), multiply = ctx.saved_tensors, ctx.pattern.multiply
        return None, multiply(right, grad), multiply(left, grad, transposed=True)


class WeightedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, pattern, x, values):
        ctx.pattern = pattern
        ctx.save_for_backward(x, values)
        return pattern.multiply(x, values)

    @staticmethod
    def backward(ctx, grad):
        (x, values), pattern = ctx.saved_tensors, ctx.pattern
        return None, pattern.multiply(grad, values, transposed=True), pattern.compute_dots(grad, x)


def compute_edge_loss(
    compute_dots, rows, columns, score, temperature, users, items, user_offsets, factors=None
):
    """The Lorentz score maps each table to points once, and keeps their times apart."""
    if score == "dot":
        scores = compute_dots(users, items)
    else:
        (users, user_times), (items, item_times) = _map_to_points(users), _map_to_points(items)
        times = user_times.index_select(0, rows) * item_times.index_select(0, columns)
        scores = -(times - compute_dots(users, items)).clamp(min=1 + 1e-7).acosh()
    losses = F.softplus(user_offsets.index_select(0, rows) - scores / temperature)
    return (losses if factors is None else losses * factors).sum()


def _map_to_points(tangents):
    norms = tangents.norm(dim=1).clamp(min=1e-12)
    return tangents * (norms.sinh() / norms)[:, None], norms.cosh()


def scatter_softmax(rows, row_count, scores):
    """The softmax over each row's edges, from the row of each edge."""
    zeros = scores.new_zeros(row_count, *scores.shape[1:])
    index = (rows if scores.dim() == 1 else rows[:, None]).expand_as(scores)
    maxima = zeros.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
    weights = (scores - maxima.index_select(0, rows)).exp()
    return weights / zeros.scatter_add(0, index, weights).index_select(0, rows)
