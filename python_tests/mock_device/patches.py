"""Makes torch's Python interface and the package's launcher report and accept the mock device."""

import functools
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import emulator
import torch
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_map_only

from hyperrec_kernels._core import native
from hyperrec_kernels.runs import devices
from mock_device.dispatch import DEVICE, HOST, check_one_device, list_tensors, set_tag

BASE = torch._C.TensorBase
LIKE_FACTORIES = [f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn")]
NEW_METHODS = [f"new_{name}" for name in ("empty", "zeros", "ones", "full", "tensor")]
FROM_HOST_DATA = {"tensor", "new_tensor", "as_tensor", "asarray"}
# They compare `Tensor.device` with the devices by which C++ grouped the same tensors.
UNPATCHED_CALLERS = {"torch.optim.adam", "torch.optim.sgd"}


def normalize_device(device):
    return DEVICE if torch.device(device).type == "cuda" else HOST


def patch_tensors(monkeypatch, mode):
    parse_to = torch._C._nn._parse_to

    class Transfer(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, device):
            ctx.source = mode.get_device(x)
            mode.counts.synchronizations["copy between devices"] += 1
            with mode.create_on(device):
                return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return Transfer.apply(grad, ctx.source), None

    def transfer(x, device):
        return x if device == mode.get_device(x) else Transfer.apply(x, device)

    def parse_arguments_of_to(*args, **kwargs):
        device, *rest = parse_to(*args, **kwargs)
        return args[0].device if args and isinstance(args[0], torch.Tensor) else device, *rest

    def to(x, *args, copy=False, **kwargs):
        device, dtype, _, memory_format = parse_arguments_of_to(*args, **kwargs)
        x = x if device is None else transfer(x, normalize_device(device))
        return BASE.to(x, dtype or x.dtype, copy=copy, memory_format=memory_format)

    def wrap_factory(factory, reads_data):
        """`reads_data` is false where a tensor argument gives only the defaults."""

        @functools.wraps(factory)
        def create(*args, device=None, **kwargs):
            inputs = list_tensors((args, kwargs))
            if device is None and not inputs:
                with mode.create_on(HOST):
                    return factory(*args, **kwargs)
            device = normalize_device(device or inputs[0].device)
            if reads_data:
                args = tree_map_only(torch.Tensor, lambda x: transfer(x, device), args)
            if (
                factory.__name__ in FROM_HOST_DATA
                and device == DEVICE
                and not (reads_data and inputs)
            ):
                mode.counts.synchronizations["copy between devices"] += 1
            with mode.create_on(device):
                result = factory(*args, device="cpu", **kwargs)
            set_tag(result, device)
            return result

        return create

    def get_device(x):
        is_unpatched = sys._getframe(1).f_globals.get("__name__") in UNPATCHED_CALLERS
        return BASE.device.__get__(x) if is_unpatched else mode.get_device(x)

    def to_numpy(x, *, force=False):
        if x.is_cuda and not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return BASE.numpy(x.cpu(), force=force)

    def deepcopy(x, memo, original=torch.Tensor.__deepcopy__):
        with mode.create_on(mode.get_device(x)):
            return original(x, memo)

    attributes = {
        "device": property(get_device),
        "is_cuda": property(lambda x: mode.get_device(x) == DEVICE),
        "is_cpu": property(lambda x: mode.get_device(x) == HOST),
        "get_device": lambda x: 0 if x.is_cuda else -1,
        "to": to,
        "cpu": lambda x: transfer(x, HOST),
        "cuda": lambda x, *_: transfer(x, DEVICE),
        "numpy": to_numpy,
        "tolist": lambda x: BASE.tolist(x.cpu()),
        "__deepcopy__": deepcopy,
        **{name: wrap_factory(getattr(BASE, name), False) for name in NEW_METHODS},
    }
    for name, attribute in attributes.items():
        monkeypatch.setattr(torch.Tensor, name, attribute)
    for factory in _device_constructors():
        if factory.__module__ == "torch":
            monkeypatch.setattr(torch, factory.__name__, wrap_factory(factory, True))
    for name in LIKE_FACTORIES:
        monkeypatch.setattr(torch, name, wrap_factory(getattr(torch, name), False))
    monkeypatch.setattr(torch._C._nn, "_parse_to", parse_arguments_of_to)


def patch_runtime(monkeypatch, mode):
    properties = SimpleNamespace(name="mock", total_memory=1 << 33, multi_processor_count=3)
    functions = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "device": lambda _: nullcontext(),
        "is_current_stream_capturing": lambda: False,
        "get_device_name": lambda *_: properties.name,
        "get_device_properties": lambda *_: properties,
        "mem_get_info": lambda *_: (properties.total_memory,) * 2,
        "synchronize": lambda *_: mode.counts.synchronizations.update(["synchronize"]),
        "manual_seed_all": mode.generator.manual_seed,
        "get_rng_state": lambda *_: mode.generator.get_state(),
        "set_rng_state": lambda state, *_: mode.generator.set_state(state),
    }
    for name, function in functions.items():
        monkeypatch.setattr(torch.cuda, name, function)
    for name in ("_cuda_getDevice", "_cuda_getCurrentRawStream"):
        monkeypatch.setattr(torch._C, name, lambda *_: 0, raising=False)


def patch_native(monkeypatch, mode):
    launch = native.launch_kernel

    def checked_launch(kernel, like, /, **arguments):
        tensors = [like, *(x for x in list_tensors(arguments) if x.numel())]
        check_one_device(f"the kernel {kernel}", tensors)
        previous_count = emulator.get_launch_count()
        launch(kernel, like, **arguments)
        mode.counts.launches[f"hyperrec::{kernel}"] += emulator.get_launch_count() - previous_count

    monkeypatch.setattr(native, "launch_kernel", checked_launch)
    monkeypatch.setitem(native.backends, "cuda", native.Backend(emulator.load(), "cuda"))
    monkeypatch.setattr(
        devices, "_probe_cuda", devices._probe_cuda.__wrapped__
    )  # without its cache
