"""Creates a test's own inputs on a device, without giving the package a default device.

`torch.set_default_device` would also apply inside the package, and hide a missing `device=`.
"""

import sys

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

RANDOM_FACTORIES = {torch.rand, torch.randn, torch.randint, torch.randperm}
RANDOM_LIKE_FACTORIES = {torch.rand_like, torch.randn_like}
WRAPPERS = {"torch", "mock_device"}


def is_called_by_package(frame):
    """Whether the innermost caller outside torch is a module of the package."""
    while frame is not None:
        if (package := frame.f_globals.get("__name__", "").partition(".")[0]) not in WRAPPERS:
            return package == "hyperrec_kernels"
        frame = frame.f_back
    return False


class InputDevice(TorchFunctionMode):
    """Makes `device` the default for factory calls outside the package.

    Random inputs come from the CPU generator, so a test gets the same values on every device.
    """

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_factory = function in _device_constructors() or function in RANDOM_LIKE_FACTORIES
        if not is_factory or kwargs.get("device") or is_called_by_package(sys._getframe(1)):
            return function(*args, **kwargs)
        if function not in RANDOM_FACTORIES | RANDOM_LIKE_FACTORIES:
            factory = getattr(torch, function.__name__, function)  # which the mock device replaces
            return factory(*args, **kwargs | {"device": self.device})
        values = function(*args, **kwargs | {"device": "cpu"})
        device = args[0].device if function in RANDOM_LIKE_FACTORIES else self.device
        return values.detach().to(device).requires_grad_(values.requires_grad)
