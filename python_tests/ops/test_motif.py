import itertools

import literal
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_near, draw_skewed_mask, get_input_device

import hyperrec_kernels as hk
from hyperrec_kernels.data import read_graph
from hyperrec_kernels.ops.motif import copurchases


def assert_equal(actual, expected):
    assert list(actual) == list(expected)
    for name, matrix in actual.items():
        assert matrix.layout == torch.sparse_csr
        assert matrix.dtype == torch.int64
        expected_part = expected[name].to_dense().to(matrix.device).to_sparse_csr()
        for part in ("crow_indices", "col_indices", "values"):
            assert torch.equal(getattr(matrix, part)(), getattr(expected_part, part)()), name


def to_coo(*matrices):
    return [matrix.to_sparse_coo() for matrix in matrices]


def test_all_64_three_node_digraphs(backend):
    instances = torch.zeros(7, dtype=torch.int64)
    for arcs in itertools.product([False, True], repeat=6):
        social = torch.zeros(3, 3, dtype=torch.bool)
        social[~torch.eye(3, dtype=torch.bool)] = torch.tensor(arcs)
        actual = hk.motif_adjacency(*to_coo(social))
        assert_equal(actual, literal.motif_census(social))
        instances += torch.stack([matrix.values().sum() // 6 for matrix in actual.values()])
    assert instances.tolist() == [2, 6, 6, 1, 6, 3, 3]


@given(st.integers(1, 14), st.floats(0, 1), st.integers(0, 999), st.integers(1, 3))
def test_random_graphs_equal_the_census(backend, users, density, seed, min_shared):
    torch.manual_seed(seed)
    social, interactions = torch.rand(users, users) < density, torch.rand(users, 9) < 0.4
    expected = literal.motif_census(social, interactions, min_shared)
    assert_equal(hk.motif_adjacency(*to_coo(social, interactions), min_shared=min_shared), expected)


def test_the_reference_equals_the_census():
    social, interactions = torch.rand(20, 20) < 0.4, torch.rand(20, 9) < 0.4
    actual = hk.reference.motif_adjacency(*to_coo(social, interactions), min_shared=2)
    assert_equal(actual, literal.motif_census(social, interactions, 2))


def test_hubs_with_more_instances_than_a_byte_counts(backend):
    social, interactions = draw_skewed_mask(400, 400), draw_skewed_mask(400, 300)
    social[:2] = social[:, :2] = interactions[:2] = True
    inputs = to_coo(social, interactions)
    names = [f"M{number}" for number in range(1, 10)]
    expected = hk.reference.motif_adjacency(*inputs, motifs=names)
    assert min(expected[name].values().max() for name in ("M4", "M8")) > 255
    assert_equal(hk.motif_adjacency(*inputs, motifs=names), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"min_shared": 2, "keep_diagonal": True},
        {"max_neighbors": 1},
        {"max_neighbors": 40, "keep_diagonal": True},
        {"max_neighbors": 7, "max_item_degree": 30, "min_shared": 2},
    ],
    ids=str,
)
def test_purchase_settings(backend, settings):
    # Many users with no items put the others in distant words of the kernels' bitmaps.
    # The emulator takes seconds for them, so it has them only with all of the limits.
    users = 300 if backend == "emulated" and "max_item_degree" not in settings else 9000
    user_indices = torch.randperm(users)[:70]
    social, interactions = (
        (torch.rand(70, 70) < 0.1).nonzero().T,
        draw_skewed_mask(70, 25).nonzero().T,
    )
    interactions[0] = user_indices[interactions[0]]
    inputs = [
        torch.sparse_coo_tensor(indices, torch.ones(indices.shape[1]), (users, width))
        for indices, width in ((user_indices[social], users), (interactions, 25))
    ]
    actual, expected = (
        lib.motif_adjacency(*inputs, motifs=["M10"], **settings)["M10"].to_sparse_coo()
        for lib in (hk, hk.reference)
    )
    assert len(expected.values()) > 30
    assert torch.equal(actual.indices(), expected.indices())
    assert torch.equal(actual.values(), expected.values())


def test_keep_diagonal_is_mhcns_formula():
    social, interactions = (torch.rand(15, 15) < 0.3).fill_diagonal_(False), torch.rand(15, 9) < 0.4
    actual = hk.motif_adjacency(*to_coo(social, interactions), keep_diagonal=True)
    total = sum(actual[name].to_dense() for name in ("M8", "M9", "M10"))
    assert torch.equal(total, interactions.long() @ interactions.long().T)


@pytest.mark.parametrize("weights", [[0.5, 0.5], [1, -1], [True, True], [5, 0]], ids=str)
def test_repeats_weights_self_links_and_stored_zeros_change_nothing(backend, weights):
    social, interactions = torch.rand(12, 12) < 0.4, torch.rand(12, 7) < 0.4

    def add_duplicates_and_zeros(mask):
        indices = torch.cat([mask.nonzero(), mask.nonzero(), (~mask).nonzero()]).T
        values = torch.tensor(weights).repeat_interleave(int(mask.sum()))
        values = torch.cat([values, values.new_zeros(int((~mask).sum()))])
        return torch.sparse_coo_tensor(indices, values, mask.shape)

    actual = hk.motif_adjacency(
        add_duplicates_and_zeros(social | torch.eye(12, dtype=torch.bool)),
        add_duplicates_and_zeros(interactions),
    )
    assert_equal(actual, literal.motif_census(social, interactions))


def test_channels_are_row_normalised_sums(backend):
    social, interactions = draw_skewed_mask(30, 30), torch.rand(30, 12) < 0.5
    social[:, 3] = False
    expected = literal.motif_channels(social, interactions, 3)
    for library in (hk, hk.reference):
        actual = library.motif_channels(*to_coo(social, interactions), min_shared=3)
        for channel, expected_part in zip(actual, expected, strict=True):
            assert_near(channel.to_dense(), expected_part.to(channel.device))
    assert not expected[0][3].any()


def test_no_users_and_no_links(backend):
    for users in (0, 4):
        social, interactions = torch.zeros(users, users), torch.zeros(users, 3)
        assert_equal(
            hk.motif_adjacency(*to_coo(social, interactions)),
            literal.motif_census(social, interactions),
        )


def test_everyone_has_the_same_item():
    users = 1_000_000
    ring = scipy.sparse.eye_array(users, k=1)
    interactions = scipy.sparse.coo_array(torch.ones(users, 1).numpy())
    assert hk.motif_adjacency(ring, interactions, motifs=["M9"])["M9"].values().sum() == 2 * (
        users - 1
    )
    assert hk.motif_channels(ring, interactions).purchase.nnz == 0
    with pytest.raises(ValueError, match=r"M10 would hold about 999,99.* GiB.*max_neighbors"):
        hk.motif_adjacency(ring, interactions, motifs=["M10"])


def test_bad_arguments_are_named():
    square, wide = to_coo(torch.eye(3), torch.eye(4, 3))
    for arguments, settings, message in [
        ([wide], {}, "social must be square"),
        ([square, wide], {}, "interactions must have 3 rows"),
        ([square], {"motifs": ["M8"]}, "M8 needs interactions"),
        ([square], {"motifs": ["M11"]}, "motifs must be among"),
        ([square, square], {"min_shared": 0}, "min_shared must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            hk.motif_adjacency(*arguments, **settings)
    with pytest.raises(IndexError, match=r"column indices of social must lie in \[0, 3\), got 3"):
        hk.motif_adjacency(torch.sparse_coo_tensor([[0], [3]], [1], (3, 3), check_invariants=False))


@pytest.mark.parametrize(
    ("file", "instances"),
    [
        ("graphs/Wiki-Vote.txt", [6795, 17667, 15275, 2119, 462715, 45559, 58259]),
        ("graphs/email-Eu-core.txt.gz", [419, 7455, 39656, 34185, 5639, 6984, 11123]),
        ("graphs/soc-Epinions1.mat", [7656, 84384, 328076, 160097, 531325, 281093, 231850]),
        ("ciao/trustnetwork.mat", [2270, 23699, 79338, 33420, 104957, 54657, 61526]),
        ("filmtrust/trust.txt", [1, 23, 262, 246, 58, 82, 77]),
        ("lastfm/user_friends.dat", [0, 0, 0, 19690, 0, 0, 0]),
        ("yelp-social/trust.csv.gz", [0, 0, 0, 4011047, 0, 0, 0]),
    ],
)
def test_known_triangle_counts(real_data, backend, file, instances):
    social = read_graph(real_data / file).social.to(get_input_device())
    actual = hk.motif_adjacency(social).values()
    assert [int(matrix.values().sum()) for matrix in actual] == [6 * n for n in instances]


@pytest.mark.parametrize(
    ("files", "sums"),
    [
        (["filmtrust/trust.txt", "filmtrust/ratings.txt"], [9514, 10608, 17988334]),
        (["lastfm/user_friends.dat", "lastfm/user_artists.dat"], [222456, 0, 7670144]),
    ],
)
def test_known_purchase_sums(real_data, backend, files, sums):
    graph = read_graph(*(real_data / file for file in files))
    inputs = (matrix.to(get_input_device()) for matrix in (graph.social, graph.interactions))
    actual = hk.motif_adjacency(*inputs, motifs=["M8", "M9", "M10"]).values()
    assert [int(matrix.values().sum()) for matrix in actual] == sums


@pytest.mark.parametrize("rows", [slice(0, 9), slice(9, 25), slice(25, 99), slice(30, 30)])
def test_channels_for_a_range_of_users(backend, rows):
    inputs = [(torch.rand(30, width) < 0.3).to_sparse_csr() for width in (30, 20)]
    whole = hk.motif_channels(*inputs, min_shared=2)
    for library in (hk, hk.reference):
        for part, full in zip(
            library.motif_channels(*inputs, min_shared=2, rows=rows), whole, strict=True
        ):
            assert torch.equal(part.to_dense(), full.to_dense()[rows])


@pytest.mark.parametrize("cached_entries", [0, 300])
def test_rows_of_m10_beyond_the_cache_are_computed_again(monkeypatch, cached_entries):
    monkeypatch.setattr(copurchases, "_CACHED_ENTRIES", cached_entries)
    inputs = to_coo(torch.rand(80, 80) < 0.1, torch.rand(80, 12) < 0.4)
    settings = {"motifs": ["M10"], "min_shared": 2, "max_neighbors": 20}
    actual = hk.motif_adjacency(*inputs, **settings)
    assert len(actual["M10"].values()) > 3 * cached_entries
    assert_equal(actual, hk.reference.motif_adjacency(*inputs, **settings))


@pytest.mark.parametrize("thread_count", [1, 3, 20])
def test_dense_graph_with_any_thread_count(monkeypatch, thread_count):
    """Forward lists take several rounds of blocks, and each thread's byte counters overflow."""
    mutual = (torch.rand(640, 640) < 0.98).triu(1)
    mutual = mutual | mutual.T
    social = mutual | (torch.rand(640, 640) < 0.3).triu(1)
    b, u = mutual.float(), (social & ~mutual).float()
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    actual = hk.motif_adjacency(social.to_sparse(), motifs=["M3", "M4"])
    m3 = (b @ b) * u + (b @ u + u @ b) * b
    assert_equal(actual, {"M3": (m3 + m3.T).long(), "M4": ((b @ b) * b).long()})


@pytest.mark.parametrize(
    "convert", [torch.Tensor.to_sparse_csr, lambda mask: mask.nonzero().T], ids=["csr", "edges"]
)
def test_inside_a_compiled_function(convert):
    def multiply_by_motifs(social, interactions, x):
        counts = hk.motif_adjacency(social, interactions)["M5"].to_dense()
        return hk.spmm(hk.motif_channels(social, interactions).social, counts.float() @ x.sin())

    social, interactions = torch.rand(12, 12) < 0.4, torch.rand(12, 5) < 0.5
    inputs = convert(social), interactions.to_sparse_csr(), torch.randn(12, 3)
    torch.compiler.reset()
    actual = torch.compile(multiply_by_motifs, backend="eager")(*inputs)
    assert torch.equal(actual, multiply_by_motifs(*inputs))
