"""Device selection, with a mocked GPU."""

import types

import pytest
import torch

from hyperrec_kernels._core import native
from hyperrec_kernels.distributed import process_group
from hyperrec_kernels.runs import devices


@pytest.fixture
def mock_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", lambda *shape, device=None: torch.zeros(shape))
    monkeypatch.setitem(native.backends, "cuda", native.backends["cpu"])
    monkeypatch.setattr(devices, "_probe_cuda", devices._probe_cuda.__wrapped__)


def test_auto_selects_a_gpu_that_runs_the_kernels(mock_gpu):
    assert devices.resolve_device("auto") == torch.device("cuda")


def test_auto_falls_back_without_cuda_kernels(mock_gpu, monkeypatch):
    monkeypatch.delitem(native.backends, "cuda")
    with pytest.warns(UserWarning, match="using the CPU, because .* built without CUDA"):
        assert devices.resolve_device("auto") == torch.device("cpu")


def test_auto_falls_back_when_a_launch_fails(mock_gpu, monkeypatch):
    def fail_launch(*_, **__):
        raise RuntimeError("CUDA driver version is insufficient")

    monkeypatch.setattr(native, "launch_kernel", fail_launch)
    with pytest.warns(UserWarning, match="using the CPU, because .* driver version"):
        assert devices.resolve_device("auto") == torch.device("cpu")
    assert devices.resolve_device("cuda") == torch.device("cuda")


def test_nccl_starts_only_for_a_cuda_tensor(mock_gpu, monkeypatch):
    backends = []

    def create_group(backend):
        backends.append(backend)
        return backend

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(process_group.dist, "init_process_group", create_group)
    monkeypatch.setattr(process_group.dist, "new_group", create_group)
    monkeypatch.setattr(process_group.dist, "destroy_process_group", lambda: None)
    cuda_tensor = types.SimpleNamespace(is_cuda=True)
    with process_group.across_ranks():
        assert process_group.get_torch_group(torch.zeros(1)) is None
        assert backends == ["gloo"]
        assert process_group.get_torch_group(cuda_tensor) == process_group.get_torch_group(
            cuda_tensor
        )
        assert backends == ["gloo", "nccl"]
    assert process_group.get_torch_group(cuda_tensor) is None
