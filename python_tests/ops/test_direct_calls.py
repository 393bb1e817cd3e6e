"""Plain calls skip torch's dispatcher, and every call that depends on the dispatcher takes it."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from support import OpRecorder

import hyperrec_kernels as hk
from hyperrec_kernels._core.direct_calls import wrap_direct_call


class Subclass(torch.Tensor):
    pass


def is_called_directly(*arguments):
    op = torch.ops.hyperrec.lorentz_projx.default
    return wrap_direct_call(op, lambda *_: None)(*arguments) is None


@pytest.mark.parametrize("context", [nullcontext, torch.no_grad, torch.inference_mode])
def test_plain_arguments_skip_the_dispatcher(context):
    with context():
        assert is_called_directly(torch.ones(3, 2), 1.0, None)
        assert is_called_directly(torch.nn.Parameter(torch.ones(3, 2)), 1.0, torch.ones(()))


@pytest.mark.parametrize(
    "context",
    [OpRecorder, lambda: torch.autocast("cpu"), lambda: torch.device("cpu")],
    ids=["dispatch mode", "autocast", "function mode"],
)
def test_modes_take_the_dispatcher(context):
    x = torch.ones(3, 2)
    with context():
        assert not is_called_directly(x, 1.0, None)


def test_special_arguments_take_the_dispatcher():
    x = torch.ones(3, 2)
    for special in (x.as_subclass(Subclass), x.to("meta"), torch._neg_view(x)):
        assert not is_called_directly(special, 1.0, None)
    assert not is_called_directly(x, np.float32(1), None)


def test_the_profiler_names_both_passes():
    x = torch.ones(3, 2, requires_grad=True)
    with torch.autograd.profiler.profile() as profile:
        hk.lorentz.projx(x).sum().backward()
    names = {event.name for event in profile.function_events}
    assert {"hyperrec::lorentz_projx", "hyperrec::lorentz_projx_backward"} <= names
