"""`ranking_loss` chooses the documented algorithm at its shipped thresholds."""

import pytest
import torch
from support import OpRecorder, assert_matches

import hyperrec_kernels as hk


@pytest.mark.parametrize("score", ["dot", "lorentz"])
@pytest.mark.parametrize(
    ("row_count", "negative_shape", "item_count", "algorithm"),
    [
        (64, (1, 64), 2000, "own_loss"),
        (17, (1, 241), 2000, "shared_loss"),  # 4,097 pairs
        (64, (1, 64), 50, "many_loss"),
        (256, (256, 8), 512, "many_loss"),
        (256, (256, 8), 513, "own_loss"),
        (255, (255, 8), 100, "own_loss"),
        (400, (400, 7), 100, "own_loss"),
        (128, (128, 96), 3, "many_loss"),
        (129, (129, 96), 3, "own_loss"),
    ],
    ids=str,
)
def test_each_side_of_each_threshold(score, row_count, negative_shape, item_count, algorithm):
    tables = [torch.randn(size, 6) / 2 for size in (20, item_count)]
    user_idx, pos_idx = torch.randint(20, (row_count,)), torch.randint(item_count, (row_count,))
    indices = user_idx, pos_idx, torch.randint(item_count, negative_shape)

    def bind_library(library):
        return lambda *t: library.ranking_loss(*t, *indices, score=score, loss="softmax")

    with OpRecorder() as recorder:
        assert_matches(bind_library(hk), bind_library(hk.reference), tables)
    assert recorder.calls[0][0].name() == f"hyperrec::{algorithm}_forward"
