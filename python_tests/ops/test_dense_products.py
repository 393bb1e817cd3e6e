"""The CPU's dense products at every tile height, panel width and operand layout."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from conftest import CPU_BACKENDS
from support import assert_near

from hyperrec_kernels._core import native
from hyperrec_kernels.ops.hyperedge.dense import project, sum_products
from hyperrec_kernels.ops.product.matmul import multiply_matrices

pytestmark = pytest.mark.parametrize("backend", CPU_BACKENDS, indirect=True)
WIDTHS = 1, 3, 7, 8, 12, 16, 23, 32, 48, 65, 80
LAYOUTS = torch.clone, lambda x: x.mT.contiguous().mT, lambda x: torch.stack([x, x], -1)[..., 0]


def test_products_of_any_size_and_layout(backend, dtype):
    for row_count, width in zip([*range(1, 20), 97, 200], itertools.cycle(WIDTHS), strict=False):
        left, right = (
            torch.randn(2, row_count, 19, dtype=dtype),
            torch.randn(2, 19, width).to(dtype),
        )
        for left_layout, right_layout in itertools.product(LAYOUTS, repeat=2):
            actual = multiply_matrices(left_layout(left), right_layout(right))
            assert_near(actual, left.double() @ right.double())


@pytest.mark.parametrize("width", WIDTHS)
def test_project_with_two_terms_and_with_a_bias(backend, dtype, width):
    tables = torch.randn(2, 59, 2, 13, dtype=dtype)
    weights = torch.randn(2, 2, 14, width, dtype=dtype)
    terms = torch.einsum("tnhp,thpr->tnhr", tables.double(), weights[..., :-1, :].double())
    first, second = zip(tables, weights[..., :-1, :], strict=True)
    assert_near(project(*first, second_term=second), terms.sum(0))
    activated = F.leaky_relu(terms[0] + weights[0, :, -1], 0.5)
    assert_near(project(tables[0], weights[0], slope=0.5), activated)


@pytest.mark.parametrize("width", WIDTHS)
def test_sums_of_shifted_and_unshifted_tables(backend, monkeypatch, width):
    """One slab of 1,100 rows goes to float64 more than once."""
    monkeypatch.setattr(native.Backend, "get_threshold", lambda *_, **__: 10**6)
    for left_mean, right_mean in itertools.product((0, 5), repeat=2):
        left, right = left_mean + torch.randn(1100, 10), right_mean + torch.randn(1100, width)
        expected = F.pad(left, (0, 1), value=1).double().T @ right.double()
        assert_near(sum_products(left, right, biased=True), expected, 1e-6)
        assert_near(sum_products(left, right), expected[:-1], 1e-6)
        assert_near(sum_products(right), right.double().T @ right.double(), 1e-6)


@pytest.mark.parametrize("shape", [(5, 3), (16, 16), (300, 33), (20, 70), (0, 4)], ids=str)
def test_a_column_major_table_is_copied_exactly(backend, dtype, shape):
    x = torch.randn(shape[1], shape[0] + 2, dtype=dtype)[:, 1:-1].T
    actual = native.as_matrix(x)
    assert actual.stride(1) == 1
    assert torch.equal(actual, x)


@pytest.mark.parametrize("width", [1, 2, 3, 7, 15])
def test_narrow_rows_stay_within_their_output(backend, dtype, width):
    x, weights = torch.randn(101, 4, dtype=dtype), torch.randn(4, width, dtype=dtype)
    padded = torch.zeros(120, width, dtype=dtype)
    assert_near(project(x, weights, out=padded[:101]), x.double() @ weights.double())
    assert not padded[101:].any()


def test_a_product_of_depth_zero_is_zero(backend):
    left, right = torch.ones(5, 0), torch.ones(0, 20)
    assert torch.equal(multiply_matrices(left, right), torch.zeros(5, 20))
    assert torch.equal(project(left, right), torch.zeros(5, 20))
