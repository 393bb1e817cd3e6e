"""A CUDA device for machines without one: CPU memory with a tag, and the emulated kernels.

Within `mock_cuda()`, `torch.cuda` reports one GPU. An operation that mixes its tensors with the
host's raises as it does on hardware, and launches and host synchronisations are counted.
"""

from contextlib import contextmanager

import pytest
from torch._dynamo import trace_rules

from mock_device.dispatch import DeviceMode
from mock_device.patches import patch_native, patch_runtime, patch_tensors


@contextmanager
def mock_cuda():
    mode = DeviceMode()
    try:
        with pytest.MonkeyPatch.context() as monkeypatch, mode:
            for patch in (patch_tensors, patch_runtime, patch_native):
                patch(monkeypatch, mode)
            yield mode
    finally:
        # Dynamo caches tables of torch's functions, which must not keep the patched ones. It builds
        # others at import, so it is imported above, before any patch.
        trace_rules.clear_lru_cache()
