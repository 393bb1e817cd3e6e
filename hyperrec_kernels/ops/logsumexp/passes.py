"""The arguments of the log-sum-exp kernel, how its work is split, and its launch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.dtypes import get_compute_dtype, upcast_half
from hyperrec_kernels._core.library import OutputSpecs
from hyperrec_kernels._core.reductions import sum_reproducibly
from hyperrec_kernels._core.scalars import check_positive_scalar
from hyperrec_kernels.ops.ranking.scores import check_tangent_rows
from hyperrec_kernels.reference.logsumexp import matmul_logsumexp

SCORES = ("dot", "lorentz", "lorentz_sq")
SIGNATURE = (
    "Tensor queries, Tensor keys, float temperature, Tensor? temperature_tensor, str score, "
    "float k, bool keeps_terms"
)
_MAX_PARTIAL_ROWS = 8  # in the partial gradients of one table, for each row of the longer table
_CPU_TASK_COUNT, _CUDA_BLOCK_COUNT = 16, 512  # at which the splitting stops
_CUDA_BLOCK_ROWS = 64
_MAX_KEPT_RATIO = 4  # kept terms for each element of the two tables
_MAX_KEPT_KEYS = 2048  # kept terms prevent splitting the keys among threads
_MAX_KEPT_TERMS = 2**26


class Arguments(NamedTuple):
    """The tables are two matrices, or two batches of them."""

    queries: Tensor
    keys: Tensor
    temperature: float
    temperature_tensor: Tensor | None  # overrides the number
    score: str
    k: float
    keeps_terms: bool = False  # saves the softmax terms for the CPU's backward pass

    def get_temperature(self) -> float | Tensor:
        return self.temperature if self.temperature_tensor is None else self.temperature_tensor

    def get_saved_specs(self) -> OutputSpecs:
        """Each query's Normalizer, each query's and each key's RowTerms, and the kept terms."""
        query_shape, key_shape = self.queries.shape[:-1], self.keys.shape[:-1]
        term_count, dtype = 0 if self.score == "dot" else 4, get_compute_dtype(self.queries)
        shapes = (*query_shape, 2), (*query_shape, term_count), (*key_shape, term_count)
        kept_shape = *query_shape, key_shape[-1] + 1 if self.keeps_terms else 0
        return [(shape, dtype) for shape in (*shapes, kept_shape)]


def check_arguments(*arguments: Any) -> Arguments:
    args = Arguments(*arguments)
    queries, keys = args.queries, args.keys
    checks.check_floating_dtype(queries=queries, keys=keys)
    if queries.dim() != 2:
        checks.check_shape("queries", queries, "batch", "M", "d")
    checks.check_shape("keys", keys, *queries.shape[:-2], "N", queries.shape[-1])
    checks.check_count("the sizes of queries and keys", max(*queries.shape, keys.shape[-2]))
    check_positive_scalar("temperature", args.temperature, args.temperature_tensor, queries)
    checks.check_choice("score", args.score, SCORES)
    checks.check_positive("curvature_k", args.k)
    return args


def should_keep_terms(queries: Tensor, keys: Tensor) -> bool:
    """Whether the softmax terms are few enough to save for the CPU's backward pass.

    That pass then skips one of its three products, and all of its transcendental functions. A
    traced call never keeps them, because the choice would put guards on dynamic shapes.
    """
    if torch.compiler.is_compiling() or not queries.is_cpu or native.get_backend(queries).is_cuda:
        return False
    term_count = queries.shape[:-1].numel() * keys.shape[-2]
    return (
        torch.is_grad_enabled()
        and (queries.requires_grad or keys.requires_grad)
        and keys.shape[-2] <= _MAX_KEPT_KEYS
        and term_count <= min(_MAX_KEPT_RATIO * (queries.numel() + keys.numel()), _MAX_KEPT_TERMS)
    )


def run_reference(*arguments: Any) -> Tensor:
    args = Arguments(*arguments)
    temperature = args.get_temperature()
    return matmul_logsumexp(
        args.queries, args.keys, temperature=temperature, score=args.score, curvature_k=args.k
    )


def _choose_parts(
    backend: native.Backend, batch: int, counts: tuple[int, int], forward: bool, backward: bool
) -> list[int]:
    """Into how many parts to split the queries and the keys: powers of two.

    Parts give a small batch enough tasks. They depend on the shapes alone, so the order of every
    sum is the same for any thread count.
    """
    min_part_size, parts = backend.get_threshold(cpu=512, cuda=256), [1, 1]

    def can_split(side: int) -> bool:
        # Each part of one table has a partial gradient for every row of the other.
        partial_rows = 2 * parts[side] * counts[1 - side] * backward
        is_long = counts[side] >= 2 * parts[side] * min_part_size
        return is_long and partial_rows <= _MAX_PARTIAL_ROWS * max(counts)

    if backend.is_cuda:  # a block has some rows of one table and one part of the other
        for side in (0, 1) if backward else (1,):
            block_count = batch * math.ceil(counts[1 - side] / _CUDA_BLOCK_ROWS)
            while can_split(side) and block_count * parts[side] < _CUDA_BLOCK_COUNT:
                parts[side] *= 2
        return parts
    sides = (0,) if forward and backward else (0, 1)  # a task has one part of each table
    while batch * parts[0] * parts[1] < _CPU_TASK_COUNT and any(map(can_split, sides)):
        parts[max(filter(can_split, sides), key=lambda side: counts[side] / parts[side])] *= 2
    return parts


def _new_partials(like: Tensor, part_count: int) -> Tensor:
    """One uninitialised `like` for each part, with no leading dimension for a single part."""
    return native.new_empty(like, like.shape if part_count == 1 else (part_count, *like.shape))


def _sum_partials(partials: Tensor, part_count: int) -> Tensor:
    """The sum of `_new_partials`, in a fixed order. It overwrites them."""
    while part_count > 2:
        part_count //= 2
        partials = partials[:part_count].add_(partials[part_count:])
    return partials if part_count == 1 else partials[0] + partials[1]


def run_passes(
    args: Arguments, grad: Tensor | None = None, saved: Sequence[Tensor] = ()
) -> tuple[list[Tensor], list[Tensor]]:
    """Run the forward pass unless its `saved` tensors are given, and the backward pass with `grad`.

    Returns the result followed by the saved tensors, and the gradients of the tables and of a
    temperature tensor. All are in the compute dtype, and a pass that did not run has an empty list.
    """
    queries, keys = [x if x.stride(-1) == 1 else x.contiguous() for x in map(upcast_half, args[:2])]
    batch, counts = queries.shape[:-2].numel(), (queries.shape[-2], keys.shape[-2])
    forward, backward = not saved, grad is not None
    backend = native.get_backend(queries)
    keeps_terms = args.keeps_terms and not backend.is_cuda
    # Kept terms need the same parts in both passes.
    query_parts, key_parts = _choose_parts(
        backend, batch, counts, forward or keeps_terms, backward or keeps_terms
    )
    outputs, fields = [], {}
    if forward:
        if args.score != "dot" and batch:
            query_matrix, key_matrix = (x if x.dim() == 2 else x[0] for x in (queries, keys))
            check_tangent_rows(query_matrix, key_matrix, args.score, args.k)
        saved = [native.new_empty(queries, shape) for shape, _ in args.get_saved_specs()]
        outputs = [native.new_empty(queries, queries.shape[:-1]), *saved]
        fields["out"] = outputs[0]
        fields["partial_normalizers"] = _new_partials(saved[0], key_parts)
    if grad is not None:
        fields["grad"] = upcast_half(grad).contiguous()
        fields["grad_queries"] = _new_partials(queries, key_parts)
        fields["grad_keys"] = _new_partials(keys, query_parts)
        fields["temperature_terms"] = native.new_empty(queries, (key_parts * grad.numel(),))
        if counts[0] == 0:
            fields["grad_keys"].zero_()
    native.launch_kernel(
        "logsumexp",
        queries,
        forward=forward,
        backward=backward,
        score=native.ENUMS["Score"][args.score],
        k=args.k,
        temperature=args.get_temperature(),
        batch=batch,
        width=queries.shape[-1],
        queries=queries,
        keys=keys,
        query_count=counts[0],
        key_count=counts[1],
        query_parts=query_parts,
        key_parts=key_parts,
        normalizers=saved[0],
        query_terms=saved[1],
        key_terms=saved[2],
        kept_terms=saved[3] if keeps_terms else None,
        **fields,
    )
    if not backward:
        return outputs, []
    gradients = [
        _sum_partials(fields["grad_queries"], key_parts),
        _sum_partials(fields["grad_keys"], query_parts),
    ]
    if args.temperature_tensor is not None:
        gradients.append(sum_reproducibly(fields["temperature_terms"]))
    return outputs, gradients
