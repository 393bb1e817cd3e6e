"""EASE (Steck, WWW 2019), an external baseline, computed through the users × users matrix.

With K = (XXᵀ + λI)⁻¹ and P = (XᵀX + λI)⁻¹, an unseen item's score is -(XP)ᵤᵢ / Pᵢᵢ, where XP = KX
and Pᵢᵢ = (1 - xᵢᵀKxᵢ) / λ. So the items × items matrix is never needed.
"""

import torch

import hyperrec_kernels as hk


def compute_scores(interactions, penalty):
    """Items × users. The scores of a user's quadratic_forms items are undefined."""
    user_idx, item_idx = interactions.to_sparse_coo().indices()
    by_item = hk.SparseMatrix(torch.stack([item_idx, user_idx]), interactions.shape[::-1])
    gram = torch.sparse.mm(
        interactions.to_sparse_coo(), interactions.to_sparse_coo().t()
    ).to_dense()
    gram.diagonal().add_(penalty)
    products = hk.spmm(by_item, torch.cholesky_inverse(torch.linalg.cholesky(gram)))
    quadratic_forms = torch.zeros(len(products)).index_add(
        0, item_idx, products[item_idx, user_idx]
    )
    return products.mul_((penalty / (quadratic_forms - 1))[:, None])


def rank_items(table, evaluator, count):
    """The best items of each of the evaluator's users."""
    chunks = []
    for positions in torch.arange(len(evaluator.users)).split(512):
        rows, excluded = (
            table[:, evaluator.users[positions]].T.contiguous(),
            evaluator.excluded.take(positions),
        )
        rows[excluded.get_row_indices(), excluded.columns] = -torch.inf
        chunks.append(rows.topk(count).indices)
    return torch.cat(chunks)
