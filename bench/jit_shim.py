"""Supplies `torch.jit.script` to the tests and benchmarks, which geoopt and PyG call on import."""

import torch

if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function
