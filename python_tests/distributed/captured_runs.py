"""Trains on the GPU ranks that torchrun starts, with and without CUDA graphs."""

import math
import warnings
from unittest import mock

import torch

import hyperrec_kernels as hk
from hyperrec_kernels.data import synthetic
from hyperrec_kernels.training import steps

if __name__ == "__main__":
    warnings.filterwarnings("error", "using plain launches")
    data, replay = synthetic(), torch.cuda.CUDAGraph.replay
    with hk.across_ranks():
        for name in ("sht", "hmgcn", "lightgcn"):
            model_class = hk.models.MODELS[name]
            config = model_class.recipes["default"].but(epochs=2, temperature=0.2, device="cuda")
            with mock.patch.object(
                torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay
            ) as recorder:
                captured = hk.fit(model_class, data, config)
            assert recorder.called
            recorder.reset_mock()  # its calls hold the graphs, which would block NCCL's shutdown
            with mock.patch.object(steps, "_MIN_CAPTURED_STEPS", math.inf):
                plain = hk.fit(model_class, data, config)
            # On two ranks a sum has one order, so NCCL's choice of algorithm cannot change it.
            assert torch.equal(captured.users, plain.users)
            assert torch.equal(captured.items, plain.items)
