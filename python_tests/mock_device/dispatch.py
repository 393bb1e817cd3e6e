"""Tracks the device of every tensor through the dispatcher, and counts what a GPU would do."""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HOST, DEVICE = torch.device("cpu"), torch.device("cuda", 0)
# What torch's C++ code creates with the options of another tensor. Those always name the CPU, so
# the tensor takes the device of the first one that it is combined with.
UNDECIDED = None

COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
NO_LAUNCH = {"_unsafe_view", "set_", "resize_", "_local_scalar_dense", "_coalesced_"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
NO_HOST_SCALARS = {"cat", "stack"}
SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def list_tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def list_storages(x):
    """The storage of `x`, or those of a sparse tensor's arrays."""
    with no_dispatch(), torch._C.DisableTorchFunction():
        if x.layout == torch.strided:
            return [x.untyped_storage()] if torch._C._has_storage(x) else []
        with torch._C._AutoDispatchBelowAutograd():
            if x.layout == torch.sparse_coo:
                arrays = x._values(), x._indices()
            elif x.layout == torch.sparse_csr:
                arrays = x.values(), x.crow_indices(), x.col_indices()
            else:
                arrays = x.values(), x.ccol_indices(), x.row_indices()
        return [array.untyped_storage() for array in arrays]


def get_tag(x):
    return next((getattr(storage, "mock_device", HOST) for storage in list_storages(x)), UNDECIDED)


def set_tag(tree, device):
    for x in list_tensors(tree):
        for storage in list_storages(x):
            storage.mock_device = device


def check_one_device(name, tensors):
    """The device of `tensors`, which must not be on both."""
    devices = {get_tag(x) for x in tensors} - {UNDECIDED}
    if len(devices) > 1:
        found = ", ".join(f"{tuple(x.shape)} on {get_tag(x)}" for x in tensors)
        raise RuntimeError(f"Expected all tensors to be on the same device in {name}, got {found}")
    return next(iter(devices), UNDECIDED)


class DeviceMode(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(torch.initial_seed())  # the device's
        self.last_device = HOST  # stands in when Python asks for the device of an undecided tensor
        self.target_device = None
        self.counts = SimpleNamespace(launches=Counter(), synchronizations=Counter())

    @contextmanager
    def count_operations(self):
        """Yields the block's `launches` and `synchronizations`, each by name."""
        self.counts = counts = SimpleNamespace(launches=Counter(), synchronizations=Counter())
        yield counts
        self.counts = SimpleNamespace(launches=Counter(), synchronizations=Counter())

    @contextmanager
    def create_on(self, device):
        """The outputs of the block's operations are on `device`, whatever their inputs."""
        previous, self.target_device = self.target_device, device
        try:
            yield
        finally:
            self.target_device = previous

    def get_device(self, x):
        return get_tag(x) or self.last_device

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op.namespace == "hyperrec":
            with self:  # so that the op's body is tracked too
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        if op.has_kernel_for_dispatch_key(COMPOSITE):  # these arrive whole from an op's body
            with self:
                return op._op_dk(COMPOSITE, *args, **kwargs)
        device = self.target_device or self.resolve_device(op, name, args, kwargs)
        is_random = torch.Tag.nondeterministic_seeded in op.tags and not kwargs.get("generator")
        with self.use_device_generator(is_random and device == DEVICE):
            result = op(*args, **kwargs)
        outputs = list_tensors(result)
        # The view of a sparse tensor may have new arrays.
        if not op.is_view or self.target_device or args[0].layout != torch.strided:
            set_tag(outputs, device)
        self.last_device = device or self.last_device
        if device == DEVICE:
            does_work = any(x.numel() for x in outputs) or name.endswith("_")
            if does_work and not (op.is_view or name in NO_LAUNCH or "empty" in name):
                self.counts.launches[name] += 1
            if name not in INDEXING and SYNCHRONIZING_TAGS & set(op.tags):
                self.counts.synchronizations[name] += kwargs.get("output_size") is None
        return result

    def resolve_device(self, op, name, args, kwargs):
        """The device on which `op` runs. Raises where CUDA does."""
        tensors = list_tensors((args, kwargs))
        if name == "lift_fresh":  # a Python number or list that torch made into a tensor
            return get_tag(tensors[0])
        if name in ("copy_", "_foreach_copy_"):
            if {get_tag(x) for x in tensors} >= {HOST, DEVICE}:
                self.counts.synchronizations["copy between devices"] += 1
            return get_tag(tensors[0]) or get_tag(tensors[-1])
        if name in INDEXING and get_tag(args[0]) == DEVICE:
            indices = list_tensors(args[1])
            is_scalar_fill = name != "index" and args[2].numel() == 1
            if any(
                get_tag(x) == HOST or (x.dtype == torch.bool and not is_scalar_fill)
                for x in indices
            ):
                self.counts.synchronizations[f"{name} by a mask or a host index"] += 1
            tensors = [args[0], *list_tensors(args[2:])]
        if name not in NO_HOST_SCALARS and DEVICE in map(get_tag, tensors):
            written = args[:1] if name.endswith("_") else ()
            tensors = [x for x in tensors if x.dim() or get_tag(x) != HOST] + list_tensors(written)
        return check_one_device(name, tensors)

    @contextmanager
    def use_device_generator(self, is_enabled):
        if not is_enabled:
            yield
            return
        host_state = torch.default_generator.get_state()
        torch.default_generator.set_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(host_state)
