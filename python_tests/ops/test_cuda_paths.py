"""Each tile shape and path of the CUDA kernels, on the emulator and on a GPU."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F
from cases import CASES
from conftest import BACKENDS
from support import (
    assert_matches,
    assert_near,
    draw_points,
    draw_skewed_mask,
    draw_tangents,
    with_gradients,
)

import hyperrec_kernels as hk
from hyperrec_kernels._core import native
from hyperrec_kernels.ops.hyperedge.dense import project, sum_products
from hyperrec_kernels.ops.topk.search import UnrankableError, rank_or_raise

CUDA_BACKENDS = [name for name in BACKENDS if name in ("emulated", "gpu")]
pytestmark = pytest.mark.parametrize("backend", CUDA_BACKENDS, indirect=True)
every_table_dtype = pytest.mark.parametrize(
    "table_dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str
)
FLOAT64_LOOPS = native.ENUMS["LoopArithmetic"]["float64"]
COMPENSATED_LOOPS = native.ENUMS["LoopArithmetic"]["compensated"]


@pytest.fixture
def configure(backend, monkeypatch):
    """Replace fields of the backend under test."""
    device = "cuda" if backend == "gpu" else "cpu"

    def replace_fields(**fields):
        replaced = dataclasses.replace(native.backends[device], **fields)
        monkeypatch.setitem(native.backends, device, replaced)

    return replace_fields


def assert_case_matches(name, row_count, width):
    call, inputs = CASES[name](row_count, width)
    functions = (functools.partial(call, library) for library in (hk, hk.reference))
    assert_matches(*functions, [x.float() for x in inputs])


@every_table_dtype
@pytest.mark.parametrize(
    ("heads", "left_width", "right_width"),
    [(1, 64, 64), (1, 68, 36), (2, 32, 32), (5, 8, 12), (3, 5, 3), (2, 70, 7), (1, 0, 40)],
)
def test_sum_products_with_a_bias_row(configure, table_dtype, heads, left_width, right_width):
    configure(threshold_divisor=1)
    left, right = (
        1 + torch.randn(300, heads, w).to(table_dtype) for w in (left_width, right_width)
    )
    expected = torch.einsum("nhp,nhr->hpr", F.pad(left, (0, 1), value=1).double(), right.double())
    assert_near(sum_products(left, right, biased=True), expected, 1e-6)


@every_table_dtype
@pytest.mark.parametrize("width", [8, 32, 33, 64, 100, 136])
def test_gram_of_every_tile_shape(backend, table_dtype, width):
    x = torch.randn(50, width).to(table_dtype)
    products = hk.gram(x)
    assert_near(products, hk.reference.gram(x), 1e-6)
    assert torch.equal(products, products.T)


@pytest.mark.parametrize("table_dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_keys_that_cancel_a_large_mean(configure, table_dtype):
    configure(threshold_divisor=1)
    x, w_key = 100 + torch.randn(4000, 16), torch.eye(16) - torch.eye(16).roll(1, 1)
    inputs = [t.to(table_dtype) for t in (x, torch.randn(8, 16) / 100, w_key, torch.eye(16))]
    expected = hk.reference.hyperedge_aggregate(*(t.double() for t in inputs), 2)
    assert_near(hk.hyperedge_aggregate(*inputs, 2), expected, 2 * torch.finfo(table_dtype).eps)


@every_table_dtype
@pytest.mark.parametrize(
    ("heads", "depth", "width"), [(1, 64, 64), (2, 32, 24), (1, 128, 56), (3, 5, 70), (1, 300, 8)]
)
def test_project_adds_a_second_term(backend, table_dtype, heads, depth, width):
    tables = torch.randn(2, 70, heads, depth).to(table_dtype)
    weights = torch.randn(2, heads, width, depth).mT
    expected = torch.einsum("tnhp,thpr->nhr", tables.double(), weights.double())
    actual = project(tables[0], weights[0], second_term=(tables[1], weights[1]))
    assert_near(actual, expected, max(1e-6, torch.finfo(table_dtype).eps / 2))


@pytest.mark.parametrize(("table_scale", "weight_scale"), [(1e-3, 1e6), (1e4, 1e-7)])
def test_float16_tables_take_weights_outside_their_range(backend, table_scale, weight_scale):
    x, weights = (table_scale * torch.randn(20, 32)).half(), weight_scale * torch.randn(32, 32)
    assert_near(project(x, weights), x.double() @ weights.double(), torch.finfo(x.dtype).eps / 2)


def test_nan_stays_within_its_head(backend):
    q, k, v = torch.randn(3, 20, 4, 4)
    k[7, 1, 2] = torch.nan
    is_nan = hk.kv_aggregate(q, k, v).isnan()
    assert is_nan.any(2).any(0).tolist() == [False, True, False, False]


@pytest.mark.parametrize("arithmetic", [FLOAT64_LOOPS, COMPENSATED_LOOPS])
@pytest.mark.parametrize(("lane_bytes", "width"), [(0, 64), (0, 32), (64, 50), (16, 200)])
@pytest.mark.parametrize("name", ["expmap0", "dist", "transp", "tangent_dist"])
def test_lorentz_lane_layouts_and_segments(configure, name, lane_bytes, width, arithmetic):
    configure(overrides={"lorentz": {"lane_bytes": lane_bytes, "arithmetic": arithmetic}})
    assert_case_matches(name, 37, width)


@pytest.mark.parametrize("radius", [1e-20, 1e-3, 1, 6, 30])
@pytest.mark.parametrize("gap", [1e-6, 1e-2, 1])
def test_compensated_loops_match_float64_ones(configure, radius, gap):
    x = draw_points(40, 16, radius=radius)
    inputs = [t.float() for t in (x, x * (1 + gap * torch.randn_like(x)), draw_tangents(x))]
    for name, count in {"logmap0": 1, "dist": 2, "logmap": 2, "transp": 3}.items():
        results = []
        for arithmetic in (COMPENSATED_LOOPS, FLOAT64_LOOPS):
            configure(overrides={"lorentz": {"arithmetic": arithmetic}})
            results.append(with_gradients(getattr(hk.lorentz, name), inputs[:count]))
        for actual, expected in zip(*results, strict=True):
            assert_near(actual, expected, 2e-7)


@pytest.mark.parametrize("lanes_per_row", [1, 8, 32])
@pytest.mark.parametrize("width", [4, 16, 7])
@pytest.mark.parametrize("name", ["propagate_to_some_rows", "propagate_channels"])
def test_sparse_products_with_any_lanes_per_row(configure, name, width, lanes_per_row):
    configure(overrides={"spmm": {"lanes_per_row": lanes_per_row}})
    assert_case_matches(name, 45, width)


def test_copurchases_counted_in_global_memory(configure):
    configure(overrides={"copurchases": {"uses_scratch": True}})
    graphs = draw_skewed_mask(70, 70).to_sparse_csr(), draw_skewed_mask(70, 30).to_sparse_csr()
    actual, expected = (
        library.motif_adjacency(*graphs, motifs=["M10"], min_shared=2, max_neighbors=5)["M10"]
        for library in (hk, hk.reference)
    )
    assert torch.equal(actual.to_dense(), expected.to_dense())


def test_heaps_too_large_for_shared_memory(backend):
    users, items = torch.randn(3, 8), torch.randn(400, 8)
    assert torch.equal(hk.topk(users, items, 300)[1], hk.reference.topk(users, items, 300)[1])


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("score", ["dot", "lorentz"])
def test_an_unrankable_row_marks_the_users_that_it_affects(backend, score, value):
    users, items = torch.randn(20, 4), torch.randn(300, 4)
    expected = hk.topk(users, items, 3, score=score)[1]
    invalid_users, invalid_items = users.clone(), items.clone()
    invalid_users[5, 1] = invalid_items[250, 2] = value

    scores, indices = hk.topk(invalid_users, items, 3, score=score)
    expected[5] = -1
    assert torch.equal(indices, expected)
    assert torch.equal(scores.isnan(), expected < 0)
    scores, indices = hk.topk(users, invalid_items, 3, score=score)
    assert scores.isnan().all()
    assert (indices == -1).all()
    with pytest.raises(UnrankableError, match="items must have finite rows"):
        rank_or_raise(users, invalid_items, 3, score=score)
