"""MHCN's sparse-product formulas, in SciPy and with GraphBLAS's masked products."""

import functools
import operator

import scipy.sparse


def to_scipy(a):
    arrays = (
        x.cpu().numpy().copy() for x in (a.values(), a.col_indices().int(), a.crow_indices().int())
    )
    return scipy.sparse.csr_array(tuple(arrays), shape=a.shape)


def _count_triangles(b, u, t, paths, total, symmetrize):
    """b is the mutual links, u the one-way links and t their transpose."""
    return {
        "M1": symmetrize(paths(u, u, t)),
        "M2": symmetrize(total(paths(b, u, t), paths(u, b, t), paths(u, u, b))),
        "M3": symmetrize(total(paths(b, b, u), paths(b, u, b), paths(u, b, b))),
        "M4": paths(b, b, b),
        "M5": symmetrize(total(paths(u, u, u), paths(u, t, u), paths(t, u, u))),
        "M6": total(symmetrize(paths(u, b, u)), paths(t, u, b)),
        "M7": total(symmetrize(paths(b, u, u)), paths(u, t, b)),
    }


def count_with_scipy(s, y=None, min_shared=1):
    b = s.multiply(s.T).tocsr()
    u = s - b
    if y is None:
        return _count_triangles(
            b,
            u,
            u.T.tocsr(),
            lambda p, q, m: (p @ q).multiply(m),
            lambda *a: sum(a),
            lambda a: a + a.T,
        )
    shared = y @ y.T
    m8, m9 = shared.multiply(b), shared.multiply(u + u.T)
    m10 = shared - m8 - m9 - scipy.sparse.diags_array(shared.diagonal())
    m10.data[m10.data < min_shared] = 0
    m10.eliminate_zeros()
    return {"M8": m8, "M9": m9, "M10": m10}


def to_graphblas(a):
    from bench.baselines.graphblas import Matrix

    return Matrix.from_scipy(to_scipy(a))


def count_with_graphblas(s, y=None, min_shared=1):
    def total(*matrices):
        return functools.reduce(operator.add, matrices)

    b = s.intersect_transpose()
    u = s.copy(without=b)
    t = u.transpose()
    if y is None:
        matrices = _count_triangles(
            b, u, t, lambda p, q, m: p.count_paths(q, m), total, lambda a: a.add_transpose()
        )
    else:
        shared = y.count_common_columns()
        strong = shared.select_at_least(min_shared).drop_diagonal(without=s + t)
        matrices = {"M8": shared.copy(within=b), "M9": shared.copy(within=u + t), "M10": strong}
    return {name: matrix.wait() for name, matrix in matrices.items()}
