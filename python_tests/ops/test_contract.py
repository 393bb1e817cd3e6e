"""What every differentiable op must do, on every backend."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import CASES
from support import OpRecorder, assert_matches, assert_near, with_gradients
from torch.utils._pytree import tree_map_only

import hyperrec_kernels as hk
from hyperrec_kernels._core import native

pytestmark = [
    pytest.mark.parametrize("name", CASES),
    pytest.mark.usefixtures("low_shared_negatives_threshold"),
]


def build_case(name, rows, width, dtype=torch.float64):
    call, inputs = CASES[name](rows, width)
    ours, reference = functools.partial(call, hk), functools.partial(call, hk.reference)
    return ours, reference, [x.to(dtype) for x in inputs]


@pytest.mark.parametrize(("rows", "width"), [(3, 2), (301, 17), (150, 64), (37, 139)])
def test_result_and_gradients_match_the_reference(name, backend, dtype, rows, width):
    repeated_cases = ("transformer", torch.float32), ("transformer-printed", torch.float64)
    if backend == "emulated" and width > 128 and (name, dtype) in repeated_cases:
        pytest.skip("the other transformer runs the same slow d × d kernels in this dtype")
    ours, reference, inputs = build_case(name, rows, width, dtype)
    before = [x.clone() for x in inputs]
    assert_matches(ours, reference, inputs)
    assert all(map(torch.equal, inputs, before))


def test_gradcheck(name, backend):
    ours, _, inputs = build_case(name, 4, 3)
    leaves = [x.requires_grad_() for x in inputs]
    assert torch.autograd.gradcheck(ours, leaves, fast_mode=backend in ("emulated", "gpu"))


def test_no_rows(name, backend):
    ours, reference, inputs = build_case(name, 0, 4)
    assert_matches(ours, reference, inputs)


def make_misaligned(x):
    return torch.nn.functional.pad(x, (1, 2))[..., 1:-2]


def make_strided(x):
    return torch.stack([x, x + 1], -1)[..., 0]


def make_column_major(x):
    return x.transpose(0, -1).contiguous().transpose(0, -1)


def make_negative_view(x):
    return torch._neg_view(-x)


@pytest.mark.parametrize(
    "layout", [make_misaligned, make_strided, make_column_major, make_negative_view]
)
def test_any_memory_layout(name, backend, layout):
    ours, reference, inputs = build_case(name, 21, 8, torch.float32)
    assert_matches(ours, reference, [layout(x) for x in inputs])


def test_an_expanded_gradient(name, backend):
    ours, reference, inputs = build_case(name, 21, 8)
    assert_matches(lambda *xs: ours(*xs).sum(), lambda *xs: reference(*xs).sum(), inputs)


def test_autocast_changes_nothing(name):
    ours, _, inputs = build_case(name, 21, 8, torch.float32)
    with torch.autocast("cpu"):
        actual = with_gradients(ours, inputs)
    assert all(map(torch.equal, actual, with_gradients(ours, inputs)))


def test_autocast_takes_mixed_dtypes_to_float32(name):
    ours, _, (first, *rest) = build_case(name, 21, 8, torch.float32)
    first = first.bfloat16()
    actual = with_gradients(torch.autocast("cpu")(ours), [first, *rest])
    out, grad_first, *others = with_gradients(ours, [first.float(), *rest])
    assert all(map(torch.equal, actual, [out, grad_first.bfloat16(), *others]))


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("rows", "width"), [(9, 3), (70, 40)])
def test_sixteen_bits_are_summed_in_float32(name, backend, half, rows, width):
    """The error is that of rounding the results, however long the sums."""
    ours, reference, inputs = build_case(name, rows, width)
    inputs = [
        (x / 8 if name.startswith(("hyperedge", "propagate")) else x).to(half) for x in inputs
    ]
    actual = with_gradients(ours, inputs)
    assert [x.dtype for x in actual[1:]] == [half] * len(inputs)
    for actual_part, expected_part in zip(
        actual, with_gradients(reference, [x.double() for x in inputs]), strict=True
    ):
        assert_near(actual_part, expected_part, 2 * torch.finfo(half).eps)


def test_inference_mode(name):
    ours, reference, inputs = build_case(name, 21, 8)
    with torch.inference_mode():
        assert_near(ours(*(x.clone() for x in inputs)), reference(*inputs))


def test_calls_from_several_threads(name):
    ours, _, inputs = build_case(name, 700, 24, torch.float32)
    expected = with_gradients(ours, inputs)
    with ThreadPoolExecutor(3) as pool:
        for actual in pool.map(lambda _: with_gradients(ours, inputs), range(6)):
            assert all(map(torch.equal, actual, expected))


def test_a_device_without_kernels_runs_the_reference(name, monkeypatch):
    ours, reference, inputs = build_case(name, 21, 8, torch.float32)
    monkeypatch.setattr(native, "has_native_backend", lambda _: False)
    monkeypatch.delattr(native, "launch_kernel")
    assert_matches(ours, reference, inputs)


def test_same_bits_for_any_thread_count(name):
    ours, _, inputs = build_case(name, 3001, 24, torch.float32)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(with_gradients(ours, inputs))
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))


def test_second_derivatives_and_forward_mode(name):
    ours, _, inputs = build_case(name, 4, 3)
    leaves = [x.requires_grad_() for x in inputs]
    assert torch.autograd.gradgradcheck(ours, leaves, fast_mode=True)
    assert torch.autograd.gradcheck(ours, leaves, check_forward_ad=True, fast_mode=True)


def test_batched_gradients(name):
    ours, reference, inputs = build_case(name, 4, 3)
    actual = torch.autograd.functional.jacobian(ours, tuple(inputs), vectorize=True)
    for pair in zip(
        actual, torch.autograd.functional.jacobian(reference, tuple(inputs)), strict=True
    ):
        assert_near(*pair)


def test_a_gradient_penalty_under_saved_tensor_hooks(name):
    ours, reference, inputs = build_case(name, 4, 3)

    def build_penalty(function):
        def call(*xs):
            with torch.autograd.graph.save_on_cpu():
                return torch.autograd.grad(function(*xs).square().sum(), xs[0], create_graph=True)[
                    0
                ]

        return call

    assert_matches(build_penalty(ours), build_penalty(reference), inputs)


def test_vmap_of_grad(name):
    ours, _, (first, *rest) = build_case(name, 5, 3)
    batch = torch.stack([first, first * 1.1])

    def total(x):
        return ours(x, *rest).square().sum()

    expected = [torch.autograd.grad(total(x), x)[0] for x in batch.clone().requires_grad_()]
    assert_near(torch.func.vmap(torch.func.grad(total))(batch), torch.stack(expected), 1e-9)
    assert_near(torch.func.vmap(total)(batch), torch.stack([total(x) for x in batch]))


def test_compiles_as_one_graph_with_dynamic_shapes(name):
    ours, reference, inputs = build_case(name, 12, 6)
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_matches(compiled, reference, inputs)


def test_exports(name):
    ours, reference, inputs = build_case(name, 12, 6)
    module = type("Op", (torch.nn.Module,), {"forward": lambda _, *xs: ours(*xs)})()
    program = torch.export.export(module, tuple(inputs))
    assert "hyperrec" in program.graph_module.code
    assert_matches(program.module(), reference, [1.25 * x for x in inputs])


def test_opcheck(name):
    ours, _, inputs = build_case(name, 6, 4, torch.float32)
    with OpRecorder() as recorder:
        with_gradients(ours, inputs)
    assert recorder.calls
    for op, arguments in dict(recorder.calls).items():
        is_differentiable = "backward" not in op.name()

        def copy(x, is_differentiable=is_differentiable):
            return x.detach().requires_grad_(is_differentiable and x.requires_grad)

        torch.library.opcheck(op, tree_map_only(torch.Tensor, copy, arguments))


def test_bad_tensors_are_named(name):
    ours, _, (first, *rest) = build_case(name, 6, 4)
    with pytest.raises(
        TypeError, match=r"must be float32, float64, bfloat16 or float16, got torch\.int64"
    ):
        ours(first.long(), *rest)
    with pytest.raises(TypeError, match="must be a tensor, got list"):
        ours(first.tolist(), *rest)
    if rest:
        with pytest.raises(
            TypeError, match=r"must be torch\.float32, like \w+, got torch\.float64"
        ):
            ours(first.float(), *rest)
        with pytest.raises(ValueError, match=r"must .*, got \("):
            has_any_width = name.startswith(("centroid", "propagate", "spmm"))
            ours(torch.cat([first, first], 0 if has_any_width else -1), *rest)
