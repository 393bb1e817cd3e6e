"""The tests' own inputs: their device and their independence of the seed."""

import pytest
import torch
from cases import CASES
from input_device import InputDevice
from support import get_input_device

import hyperrec_kernels as hk


def test_the_input_device_applies_to_tests_and_not_to_the_package():
    with InputDevice("meta"):
        inputs = [torch.ones(2), torch.randn(2), torch.nn.Linear(2, 2).weight]
        inputs.append(torch.randn_like(inputs[0]))
        assert all(x.is_meta for x in inputs)
        assert get_input_device().type == "meta"
        assert torch.ones(2, device="cpu").is_cpu
        assert all(p.is_cpu for p in hk.nn.HypergraphTransformer(4, 2).parameters())


def test_random_inputs_come_from_the_cpu_generator():
    expected = torch.randn(2, 3)[1]
    torch.manual_seed(0)
    with InputDevice("meta"):
        torch.randn(3)
    assert torch.equal(torch.randn(3), expected)


@pytest.mark.parametrize("name", CASES)
def test_a_case_does_not_depend_on_the_seed(name):
    results = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        call, inputs = CASES[name](3, 2)
        results.append(call(hk.reference, *inputs))
    assert torch.equal(*results)
