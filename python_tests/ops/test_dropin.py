"""What users do around the ops: edge indices, worker processes, other devices, mixed devices."""

import pytest
import torch
from support import assert_matches, assert_near, draw_skewed_mask

import hyperrec_kernels as hk
from hyperrec_kernels._core.fallbacks import wrap_cpu_fallback


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_an_edge_index_is_a_matrix_of_ones(backend, index_type):
    dense = draw_skewed_mask(30, 30).double()
    dense[-1] = dense[:, -1] = 0  # a last node that no edge names
    edges, x = dense.nonzero().T.to(index_type), torch.randn(30, 5)
    twice = torch.cat([edges, edges.flip(1)], 1)
    assert_matches(lambda x: hk.spmm(twice, x), lambda x: 2 * dense @ x, [x])
    assert_near(hk.propagate(edges, x, [1, 2]), x + 2 * dense @ x.double())
    matrix = dense.to_sparse_csr()
    assert torch.equal(*(hk.topk(x, x, 3, exclude=a)[1] for a in (twice, matrix)))
    actual, expected = (hk.motif_adjacency(a, matrix).values() for a in (twice, matrix))
    assert all(
        torch.equal(a.to_dense(), b.to_dense()) for a, b in zip(actual, expected, strict=True)
    )
    assert torch.equal(hk.SparseMatrix(edges, (30, 40)).to_dense()[:, :30], dense.float())


def test_an_edge_index_needs_a_shape_where_nothing_gives_one():
    edges = torch.tensor([[0, 1], [1, 5]])
    with pytest.raises(TypeError, match=r"pass SparseMatrix\(seen, shape\)"):
        hk.sample_negatives(edges, edges[0], 1)
    with pytest.raises(IndexError, match=r"column indices of a must lie in \[0, 3\), got 5"):
        hk.spmm(edges, torch.ones(3, 1))


def test_forked_workers_after_the_parent_has_used_its_threads():
    a, x = hk.SparseMatrix(draw_skewed_mask(900, 900).to_sparse_csr()), torch.randn(900, 64)

    def run_pipeline(_):
        return hk.gram(hk.lorentz.expmap0(hk.spmm(a, x) / 100))

    expected = run_pipeline(0)
    settings = {"num_workers": 2, "timeout": 60, "multiprocessing_context": "fork"}
    actual = list(torch.utils.data.DataLoader(range(2), collate_fn=run_pipeline, **settings))
    assert [torch.equal(gram, expected) for gram in actual] == [True, True]


@pytest.fixture(scope="module")
def lazy():
    """A device of torch's own, for which there are no kernels."""
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    return torch.device("lazy")


def test_another_device_runs_the_reference(lazy):
    a, x, rows = (
        draw_skewed_mask(20, 20).to_sparse_csr(),
        torch.randn(20, 4) / 4,
        torch.arange(1, 20),
    )

    def run_ops(x):
        matrix, idx = hk.SparseMatrix(a).to(x.device), rows.to(x.device)
        nodes = hk.propagate(matrix, x, [1.0, 0.1])
        loss = hk.ranking_loss(nodes, x, idx, idx, idx - 1, score="lorentz", loss="bpr")
        return (loss + hk.gram(hk.lorentz.expmap0(nodes)).sum()).float().cpu()

    assert_matches(lambda x: run_ops(x.to(lazy)), lambda x: run_ops(x.float()), [x])
    assert torch.equal(hk.topk(x.to(lazy), x.to(lazy), 3)[1].cpu(), hk.topk(x, x, 3)[1])


def test_ops_without_a_reference_run_on_the_cpu(lazy):
    edges = draw_skewed_mask(9, 9).nonzero().T
    settings = None, None, 9, 0, 0, 9, [8], 1, False, None, None
    actual, expected = (
        torch.ops.hyperrec.motif_counts(*x, *settings) for x in (edges.to(lazy), edges)
    )
    assert all(torch.equal(a.cpu(), b) for a, b in zip(actual, expected, strict=True))

    # The lazy device itself refuses every custom op that writes in place.
    step = wrap_cpu_fallback(torch.ops.hyperrec.lorentz_step.default)
    start = hk.lorentz.expmap0(torch.randn(5, 3))
    moved = start.clone(), start.to(lazy)
    for x in moved:
        step(x, x.flip(0), None, None, x.new_ones(()) / 9, None, 1.0, None, *[0.0] * 5, False)
    assert torch.equal(moved[0], moved[1].cpu())
    assert not torch.equal(moved[0], start)


def test_mixed_devices_are_named(lazy):
    x = torch.ones(3, 2)
    with pytest.raises(ValueError, match="y must be on cpu, like the other tensors, got lazy"):
        hk.lorentz.dist(x, x.to(lazy))
    with pytest.raises(ValueError, match="y must be on cpu, like the other tensors, got meta"):
        hk.lorentz.dist(x, x.to("meta"))
