"""Keeps a function that torch.compile cannot trace out of its graphs."""

import functools
import sys
from collections.abc import Callable

import torch


def run_eagerly[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, without importing the compiler in programs that never use it."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        # `is_compiling()` is false in a frame that the compiler skips, yet it traces the callees.
        is_loaded = "torch._dynamo" in sys.modules
        return (torch.compiler.disable(function) if is_loaded else function)(*arguments, **keywords)

    return call
