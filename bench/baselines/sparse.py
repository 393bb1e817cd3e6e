"""The fastest sparse products in stock PyTorch."""

import torch
import torch.nn.functional as F


def to_bag_arguments(a):
    """A CSR tensor and its transpose as arguments of `embedding_bag`."""
    both = a, a.to_sparse_coo().t().to_sparse_csr()
    return [(m.col_indices().int(), m.crow_indices().int(), m.values()) for m in both]


def _bag(x, columns, offsets, values):
    settings = {"mode": "sum", "per_sample_weights": values, "include_last_offset": True}
    return F.embedding_bag(columns, x.contiguous(), offsets, **settings)


class BagProduct(torch.autograd.Function):
    """`embedding_bag` in both directions: its own backward pass is far slower."""

    @staticmethod
    def forward(ctx, x, matrix):
        ctx.transposed = matrix[1]
        return _bag(x.detach(), *matrix[0])

    @staticmethod
    def backward(ctx, grad):
        return _bag(grad, *ctx.transposed), None


def to_int32_csr(a):
    """A CSR tensor and its transpose with int32 indices, the fastest form for cuSPARSE."""
    return [
        torch.sparse_csr_tensor(offsets, columns, values, shape, check_invariants=False)
        for (columns, offsets, values), shape in zip(
            to_bag_arguments(a), (a.shape, a.shape[::-1]), strict=True
        )
    ]


class CsrProduct(torch.autograd.Function):
    """`a @ x` with a stored transpose, where autograd would transpose in every call."""

    @staticmethod
    def forward(ctx, x, matrices):
        ctx.transposed = matrices[1]
        return matrices[0] @ x

    @staticmethod
    def backward(ctx, grad):
        return ctx.transposed @ grad, None


class CsrPolynomial(torch.autograd.Function):
    """The mean of x, ax, a²x and so on by Horner's rule, each hop and its sum in one `addmm`."""

    @staticmethod
    def evaluate(a, x, hops):
        total, weight = x, 1 / (hops + 1)
        for hop in range(hops):
            total = torch.addmm(x, a, total, beta=weight, alpha=1 if hop else weight)
        return total

    @staticmethod
    def forward(ctx, x, matrices, hops):
        ctx.transposed, ctx.hops = matrices[1], hops
        return CsrPolynomial.evaluate(matrices[0], x, hops)

    @staticmethod
    def backward(ctx, grad):
        return CsrPolynomial.evaluate(ctx.transposed, grad, ctx.hops), None, None


class _PairProducts(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, table, indices):
        offsets = torch.arange(0, indices.numel() + 1, indices.shape[1], device=rows.device)
        arrays = offsets.int(), indices.flatten().int(), rows.new_zeros(indices.numel())
        ctx.save_for_backward(rows, table, *arrays[:2])
        pattern = torch.sparse_csr_tensor(*arrays, (len(rows), len(table)), check_invariants=False)
        return torch.sparse.sampled_addmm(pattern, rows, table.T).values().data.view_as(indices)

    @staticmethod
    def backward(ctx, grad):
        (rows, table, offsets, columns), values = ctx.saved_tensors, grad.flatten()
        ascending, order = columns.sort(stable=True)
        every = torch.arange(len(table) + 1, dtype=torch.int32, device=grad.device)
        starts = torch.searchsorted(ascending, every)
        sources = order.int() // grad.shape[1]
        grad_table = _bag(rows.detach(), sources, starts.int(), values.take(order))
        return _bag(table.detach(), columns, offsets, values), grad_table, None


@torch.compiler.disable
def pair_products(rows, table, indices):
    """`rows[b] · table[indices[b, n]]`, with no pairs × d temporary in either direction."""
    return _PairProducts.apply(rows, table, indices)
