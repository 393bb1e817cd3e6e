"""`torch.ops.hyperrec` rejects invalid arguments with a Python error, and never crashes."""

import re

import pytest
import torch
from cases import CASES
from support import OpRecorder, draw_skewed_mask, skip_on_gpu, with_gradients

import hyperrec_kernels as hk

# The modifications that an op may accept, as "op.argument: label".
UNCONSTRAINED = [
    r"gather(_backward)?\.name: .*",  # only quoted in error messages
    r"sample_negatives\.key: (too large|negative|valid only .*)",
    r"lorentz_(arcosh|dist0|expmap0|logmap0|normalize|projx)\.[xu]: two more dimensions",  # leading
    r"lorentz_(\w+_poincare\.[xp]|project_\.points): two more dimensions",
    r"(own|many)_loss_backward\.(pos|neg)_idx: (too large|negative|valid only .*)",  # not read
    # Only the backward pass reads the transpose. That of the edge loss reads nothing else.
    r"(propagate(_channels)?|sddmm|spmm_values|edge_loss_forward)\.transposed\w*: .*",
    r"spmm_transposed\.(offsets|columns): .*",  # and this op reads only the transpose
    r"edge_loss_backward\.(offsets|columns): (too large|negative|valid only .*)",
    r"lorentz_centroid_(forward\.transposed\w*|backward\.transposed_values): .*",
    r"lorentz_centroid_backward\.(offsets|columns): (too large|negative|valid only .*)",
]


def mutate_tensor(x):
    """Yields (label, a modified x, whether every op must reject it)."""
    is_index = x.dtype in (torch.int32, torch.int64)
    yield "two more dimensions", x[None, None], True
    yield "wrong kind of dtype", x.double() if is_index else x.int(), True
    if is_index and x.numel():
        yield "too large", x + 1000, True
        yield "negative", x - 1000, True
        yield "valid only modulo 2^32", x.long() + 2**32, True
    others = [x[None], x.flatten()[:0], x.double(), x.half(), x.int()]
    for dim in range(x.dim()):
        others += [torch.cat([x, x], dim), x.narrow(dim, 0, x.shape[dim] // 2).clone()]
    others += [x.sum().to(x.dtype), x.flip(0)] if x.dim() else []
    others += [x + 1] if is_index else []
    for other in others:
        yield f"{other.dtype} {tuple(other.shape)}", other, False


def mutate_argument(argument):
    if isinstance(argument, torch.Tensor):
        yield from mutate_tensor(argument.detach())
    elif isinstance(argument, list):
        for other in ([], argument[:-1], argument * 2):
            yield f"{len(other)} elements", other, False
        for label, other, is_invalid in mutate_argument(argument[0]):
            yield label, [other, *argument[1:]], is_invalid
    elif isinstance(argument, str):
        yield "unknown name", "other", True
    elif type(argument) is int:
        yield from ((str(value), value, value < 0) for value in (-1, 0, 3, 2**40))
    elif type(argument) is float:
        yield from ((str(value), value, False) for value in (-1.0, 0.0, torch.nan))


def call_other_ops():
    seen, table = draw_skewed_mask(9, 12)[1:].to_sparse_csr(), torch.randn(12, 3)
    hk.topk(table[:8], hk.prepare_items(table), 2, exclude=seen, item_mask=table[:, 0] > 0)
    hk.sample_negatives(seen, torch.arange(8), 2)
    hk.motif_adjacency(draw_skewed_mask(8, 8).to_sparse_csr(), seen)
    with_gradients(lambda x: hk.spmm(seen.float(), x), [table])
    with_gradients(lambda x: hk.sddmm(seen, x[:8], x), [table])
    with_gradients(hk.nn.HypergraphTransformer(3, 1, 2, 1), [table])
    points = hk.lorentz.expmap0(table)
    points.grad = table
    hk.optim.RiemannianAdam([points], manifold="lorentz").step()
    hk.optim.RiemannianSGD([hk.nn.LorentzParameter(points, hk.nn.LearnedCurvature())]).step()


@pytest.mark.usefixtures("low_shared_negatives_threshold")
@pytest.mark.parametrize("name", [*CASES, "others"])
def test_each_invalid_argument_is_rejected(name):
    with OpRecorder() as recorder:
        if name == "others":
            call_other_ops()
        else:
            call, inputs = CASES[name](6, 4)
            with_gradients(lambda *xs: call(hk, *xs), [x.float() for x in inputs])
    assert recorder.calls
    accepted = []
    for op, arguments in dict(recorder.calls).items():
        for index, argument in enumerate(arguments):
            qualified_name = f"{op.name().partition('::')[2]}.{op._schema.arguments[index].name}"
            for label, other, is_invalid in mutate_argument(argument):
                try:
                    with torch.no_grad():
                        op(*arguments[:index], other, *arguments[index + 1 :])
                except (ValueError, TypeError, IndexError):
                    continue
                if is_invalid:
                    accepted.append(f"{qualified_name}: {label}")
    assert [x for x in accepted if not re.fullmatch("|".join(UNCONSTRAINED), x)] == []


@pytest.mark.parametrize("columns", [[2, 0, 1], [1, 1, 2], [0, 1, 5], [-1, 0, 1]])
def test_sets_must_ascend_within_range(backend, columns):
    skip_on_gpu(backend)
    offsets, columns, table = torch.tensor([0, 3]), torch.tensor(columns).int(), torch.ones(5, 2)
    with pytest.raises(IndexError, match="increase strictly"):
        torch.ops.hyperrec.topk(table[:1], table, 1, offsets, columns, *[None] * 3, "dot", 1.0)
    with pytest.raises(IndexError, match="increase strictly"):
        torch.ops.hyperrec.sample_negatives(offsets, columns, 5, offsets[:1], 1, torch.tensor(0))
