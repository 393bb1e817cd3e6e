"""Records small-matrix equations and their gradient, so that each runs as one native call.

Dispatching a d × d product from Python costs far more than computing it. See `MatrixProgram` in
csrc/product/kernel.h.
"""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperrec_kernels._core import native
from hyperrec_kernels._core.dtypes import STORAGE_DTYPES

TensorSpec = tuple[Sequence[int], torch.dtype]
# (algebra, *matrices) → matrix, written with `multiply`, `activate` and `.mT`. An input with three
# dimensions arrives as a list of matrices. See algebra.py for the meaning of the calls.
Equations = Callable[..., Any]


@dataclass(eq=False)
class _Storage:
    """A row-major matrix, and its location once the program's buffers are assigned."""

    rows: int
    columns: int
    dtype: torch.dtype
    head_size: int = 0  # if not 0, the matrix and its gradient are block-diagonal
    buffer: int = -1
    offset: int = 0


class _Matrix(NamedTuple):
    storage: _Storage
    is_transposed: bool = False

    @property
    def mT(self) -> _Matrix:
        return _Matrix(self.storage, not self.is_transposed)

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.storage.rows, self.storage.columns
        return (columns, rows) if self.is_transposed else (rows, columns)

    def encode(self) -> tuple[int, ...]:
        steps = (1, self.storage.columns) if self.is_transposed else (self.storage.columns, 1)
        return self.storage.buffer, self.storage.offset, *steps


class _Step(NamedTuple):
    """The fields of `ProgramStep`."""

    out: _Matrix
    left: _Matrix | None = None
    right: _Matrix | None = None
    addend: _Matrix | None = None
    gate: _Matrix | None = None
    residual: _Matrix | None = None
    adds_identity: bool = False


class _Recorder:
    """The calls of algebra.Algebra, recorded as steps."""

    def __init__(self, dtype: torch.dtype, heads: int) -> None:
        self.dtype, self.heads = dtype, heads
        self.steps: list[_Step] = []

    def multiply(
        self,
        left: _Matrix,
        right: _Matrix,
        *,
        addend: _Matrix | None = None,
        adds_identity: bool = False,
        within_heads: bool = False,
        in_float64: bool = False,
    ) -> _Matrix:
        rows, dtype = left.shape[0], torch.float64 if in_float64 else self.dtype
        storage = _Storage(rows, right.shape[1], dtype, rows // self.heads if within_heads else 0)
        self.steps.append(_Step(_Matrix(storage), left, right, addend, adds_identity=adds_identity))
        return _Matrix(storage)

    def activate(self, x: _Matrix, residual: _Matrix | None = None) -> _Matrix:
        out = _Matrix(_Storage(*x.shape, self.dtype))
        self.steps.append(_Step(out, addend=x, gate=x, residual=residual))
        return out


def _differentiate_steps(
    steps: Sequence[_Step], gradients: dict[_Storage, _Matrix], dtype: torch.dtype
) -> list[_Step]:
    """Reverse mode. `gradients` holds the result's on entry, and every matrix's on return."""
    reverse: list[_Step] = []

    def accumulate(target: _Storage, **terms: Any) -> None:
        own_dtype = torch.promote_types(target.dtype, dtype)
        out = _Matrix(_Storage(target.rows, target.columns, own_dtype, target.head_size))
        reverse.append(_Step(out, **terms, residual=gradients.get(target)))
        gradients[target] = out

    for step in reversed(steps):
        if (grad := gradients.get(step.out.storage)) is None:
            continue
        if step.gate is not None:
            accumulate(step.gate.storage, addend=grad, gate=step.gate)
        if (summand := step.addend if step.gate is None else step.residual) is not None:
            if summand.storage in gradients or summand.storage.head_size:
                accumulate(summand.storage, addend=grad)
            else:
                gradients[summand.storage] = grad
        if step.left is not None and step.right is not None:
            for factor, left, right in (
                (step.left, grad, step.right.mT),
                (step.right, step.left.mT, grad),
            ):
                if factor.is_transposed:
                    left, right = right.mT, left.mT
                accumulate(factor.storage, left=left, right=right)
    return reverse


def _assign_offsets(storages: Sequence[_Storage], buffer: int, dtype: torch.dtype) -> TensorSpec:
    """Lay out `storages` consecutively in a buffer, and return its size and dtype."""
    size = 0
    for storage in storages:
        storage.buffer, storage.offset, storage.dtype = buffer, size, dtype
        size += storage.rows * storage.columns
    return (size,), dtype


def _assign_workspaces(steps: Sequence[_Step], first_buffer: int) -> list[TensorSpec]:
    """A float32 and a float64 workspace for the results of `steps` that have no buffer yet."""
    storages = [step.out.storage for step in steps if step.out.storage.buffer < 0]
    return [
        _assign_offsets([s for s in storages if s.dtype == dtype], first_buffer + index, dtype)
        for index, dtype in enumerate(STORAGE_DTYPES[:2])
    ]


def _encode_steps(steps: Sequence[_Step], buffers: Sequence[TensorSpec]) -> dict[str, Any]:
    """The kernel's arguments that are the same in every call."""
    levels: dict[_Storage, int] = {}
    records = []
    for step in steps:
        operands = (*step[1:6], step.out)
        storages = [x.storage for x in operands if x is not None]
        level = levels[step.out.storage] = 1 + max(levels.get(s, 0) for s in storages)
        (rows, width), depth = step.out.shape, 0 if step.left is None else step.left.shape[1]
        is_double = any(s.dtype == torch.float64 for s in storages)
        head_size = step.out.storage.head_size
        record = [level, rows, depth, width, is_double, head_size, step.adds_identity]
        for x in operands:
            record += (-1, 0, 0, 0) if x is None else x.encode()
        records.append(record)
    layouts = [(torch.Size(shape).numel(), native.DTYPE_CODES[dtype]) for shape, dtype in buffers]
    return {
        "steps": array("i", [n for record in sorted(records) for n in record]).tobytes(),
        "step_count": len(steps),
        "layouts": array("i", [n for layout in layouts for n in layout]).tobytes(),
        "buffer_count": len(buffers),
    }


class MatrixProgram:
    """`equations` for inputs of given shapes and dtypes, which may be symbolic until it is run.

    `dtype` is that of the intermediate matrices. The forward pass returns the result and two
    workspaces, as `outputs` describes them. With a `batch`, all tensors have that leading size.
    """

    def __init__(
        self,
        equations: Equations,
        inputs: Sequence[TensorSpec],
        heads: int,
        *,
        dtype: torch.dtype,
        result_dtype: torch.dtype,
        grad_dtype: torch.dtype,
    ) -> None:
        self._inputs, self._dtype, self._grad_dtype = inputs, dtype, grad_dtype
        self._input_storages, matrices = [], []
        for buffer, ((*stack, rows, columns), input_dtype) in enumerate(inputs):
            count = int(stack[0]) if stack else 1
            storages = [_Storage(rows, columns, input_dtype) for _ in range(count)]
            _assign_offsets(storages, buffer, input_dtype)
            self._input_storages.append(storages)
            matrices.append([_Matrix(s) for s in storages] if stack else _Matrix(storages[0]))
        recorder = _Recorder(dtype, heads)
        self._result: _Matrix = equations(recorder, *matrices)
        self._steps = recorder.steps
        _assign_offsets([self._result.storage], len(inputs), result_dtype)
        workspaces = _assign_workspaces(self._steps, len(inputs) + 1)
        self.outputs: list[TensorSpec] = [(self._result.shape, result_dtype), *workspaces]

    @functools.cached_property
    def _forward_arguments(self) -> dict[str, Any]:
        return _encode_steps(self._steps, [*self._inputs, *self.outputs])

    @functools.cached_property
    def _backward_plan(self) -> tuple[dict[str, Any], list[TensorSpec]]:
        """The result's gradient takes the result's buffer, and the new buffers follow the rest."""
        grad = _Matrix(_Storage(*self._result.shape, self._grad_dtype, buffer=len(self._inputs)))
        gradients = {self._result.storage: grad}
        steps = _differentiate_steps(self._steps, gradients, self._dtype)
        buffers = [*self._inputs, (grad.shape, self._grad_dtype), *self.outputs[1:]]
        for index, storages in enumerate(self._input_storages):
            finals = [gradients[storage].storage for storage in storages]
            _assign_offsets(finals, len(buffers) + index, self._inputs[index][1])
        created = [*self._inputs, *_assign_workspaces(steps, len(buffers) + len(self._inputs))]
        return _encode_steps(steps, buffers + created), created

    def run_forward(
        self, inputs: Sequence[Tensor], slope: float = 1.0, batch: Sequence[int] = ()
    ) -> list[Tensor]:
        return _launch_program(self._forward_arguments, inputs, self.outputs, slope, batch)

    def run_backward(
        self,
        inputs: Sequence[Tensor],
        grad: Tensor,
        workspaces: Sequence[Tensor],
        slope: float = 1.0,
        batch: Sequence[int] = (),
    ) -> list[Tensor]:
        """The gradient of each input, in its dtype."""
        arguments, created = self._backward_plan
        return _launch_program(arguments, [*inputs, grad, *workspaces], created, slope, batch)[:-2]


def cache_programs(record: Callable[..., MatrixProgram]) -> Callable[..., MatrixProgram]:
    """Cache `record` by its arguments, unless tracing has made some of them symbolic."""
    cached = functools.lru_cache(maxsize=256)(record)

    def get_program(*arguments: Any) -> MatrixProgram:
        is_symbolic = any(isinstance(a, torch.SymInt) for a in arguments)
        return (record if is_symbolic else cached)(*arguments)

    return get_program


def _launch_program(
    arguments: dict[str, Any],
    inputs: Sequence[Tensor],
    outputs: Sequence[TensorSpec],
    slope: float,
    batch: Sequence[int],
) -> list[Tensor]:
    first_input = inputs[0]
    created = [native.new_empty(first_input, (*batch, *shape), dtype) for shape, dtype in outputs]
    buffers = [x.contiguous() for x in inputs] + created
    count = batch[0] if batch else 1
    native.launch_kernel(
        "matrix_program", first_input, **arguments, buffers=buffers, batch=count, slope=slope
    )
    return created
