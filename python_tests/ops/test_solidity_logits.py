"""The paths of `solidity_logits` for narrow tables, beyond the shared contract."""

import pytest
import torch
from conftest import CPU_BACKENDS
from support import assert_matches, with_gradients

import hyperrec_kernels as hk


def build_case(user_count, edge_count, width):
    """Half of the edges have item 0."""
    user_idx, item_idx = torch.randint(user_count, (edge_count,)), torch.randint(9, (edge_count,))
    item_idx[::2] = 0

    def bind(library):
        return lambda users, items, direction: library.solidity_logits(
            users, items, user_idx, item_idx, direction, 0.3
        )

    inputs = [torch.randn(user_count, width), torch.randn(9, width), torch.randn(width)]
    return bind(hk), bind(hk.reference), inputs


@pytest.mark.parametrize("backend", CPU_BACKENDS, indirect=True)
@pytest.mark.parametrize("width", [0, 1, 2, 3, 4, 7, 16])
def test_several_blocks_of_rows_and_a_row_with_many_edges(backend, width):
    assert_matches(*build_case(9000, 20_000, width))


@pytest.mark.parametrize("width", [2, 9, 20], ids=["scalar", "vector", "sorted"])
def test_row_ranges_give_the_same_bits_for_any_thread_count(width):
    ours, _, inputs = build_case(9000, 20_000, width)
    thread_count, results = torch.get_num_threads(), []
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            results.append(with_gradients(ours, inputs))
    finally:
        torch.set_num_threads(thread_count)
    assert all(map(torch.equal, *results))
