import functools
import math

import pytest
import torch
import torch.nn.functional as F
from support import OpRecorder, assert_matches, assert_near, skip_on_gpu, with_gradients

import hyperrec_kernels as hk
from hyperrec_kernels._core import native

LOSSES = ["margin", "bpr", "softmax"]
pytestmark = pytest.mark.usefixtures("low_shared_negatives_threshold")


def draw_batch(rows=20, negatives=(20, 5)):
    indices = torch.randint(8, (rows,)), torch.randint(30, (rows,)), torch.randint(30, negatives)
    return [torch.randn(8, 6), torch.randn(30, 6)], indices


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("margin", (0.5 + 2) / 2),
        ("bpr", (math.log1p(math.exp(-0.5)) + math.log1p(math.e)) / 2),
        ("softmax", math.log(1 + math.exp(-0.5) + math.e)),
    ],
)
def test_a_hand_computed_case(backend, loss, expected):
    users, items = torch.tensor([[1.0]]), torch.tensor([[2.0], [1.0], [4.0]])
    first, others = torch.tensor([0]), torch.tensor([[1, 2]])
    actual = hk.ranking_loss(users, items, first, first, others, loss=loss, temperature=2)
    assert actual.item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("score", ["dot", "cosine", "lorentz", "lorentz_sq"])
def test_shared_negatives_equal_the_same_negatives_repeated(backend, score):
    tables, (user_idx, pos_idx, shared) = draw_batch(negatives=(1, 70))

    def bind_library(neg_idx):
        settings = {"score": score, "loss": "softmax"}
        return lambda *t: hk.ranking_loss(*t, user_idx, pos_idx, neg_idx, **settings)

    assert_matches(bind_library(shared), bind_library(shared.expand(20, -1)), tables)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("score", ["dot", "lorentz"])
@pytest.mark.parametrize(
    ("row_count", "is_shared", "reduction"),
    [
        (5, True, "sum"),
        (40, True, "sum"),
        (40, True, "none"),
        (40, False, "sum"),
        (40, False, "none"),
    ],
    ids=["few shared", "shared", "shared, unreduced", "many", "own"],
)
def test_in_batch_negatives_exclude_the_positive(
    backend, loss, score, row_count, is_shared, reduction
):
    tables, (user_idx, pos_idx, _) = draw_batch(row_count)
    pos_idx[1] = pos_idx[0]
    neg_idx = pos_idx[None] if is_shared else pos_idx.repeat(row_count, 1)
    settings = {"score": score, "loss": loss, "reduction": reduction}

    def compute_row_by_row(users, items):
        losses = []
        for user, item in zip(user_idx, pos_idx, strict=True):
            scores = hk.reference.ranking.compute_scores(users[user], items, score, 1.0)
            gaps = scores[pos_idx[pos_idx != item]] - scores[item]
            if loss == "softmax":
                losses.append(gaps.exp().sum().log1p())
            else:
                losses.append((F.relu(gaps + 1) if loss == "margin" else gaps.exp().log1p()).mean())
        return torch.stack(losses) if reduction == "none" else sum(losses)

    for function in (hk.ranking_loss, hk.reference.ranking_loss):
        call = functools.partial(
            function, user_idx=user_idx, pos_idx=pos_idx, neg_idx=neg_idx, **settings
        )
        assert_matches(call, compute_row_by_row, tables)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("shape", [(20,), (20, 9), (1, 9)], ids=str)
def test_a_row_whose_negatives_are_all_its_positive_has_no_loss(backend, loss, shape):
    tables, (user_idx, _, _) = draw_batch()
    indices = user_idx, torch.full((20,), 3), torch.full(shape, 3)
    for function in (hk.ranking_loss, hk.reference.ranking_loss):
        results = with_gradients(
            lambda *t, function=function: function(*t, *indices, loss=loss, score="lorentz"), tables
        )
        assert not any(x.any() for x in results)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_rows_of_weight_zero_are_padding(backend, reduction):
    tables, indices = draw_batch()
    weight = (torch.arange(20) < 13).float()
    assert_matches(
        lambda *t: hk.ranking_loss(*t, *indices, weight=weight, reduction=reduction),
        lambda *t: hk.reference.ranking_loss(*t, *(i[:13] for i in indices), reduction=reduction),
        tables,
    )


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("gap", [-200.0, -30.0, 200.0])
def test_huge_gaps(backend, loss, gap):
    users, items = torch.ones(1, 1), torch.tensor([[0.0], [gap]])
    indices = torch.tensor([0]), torch.tensor([0]), torch.tensor([1])
    value, _, grad = with_gradients(
        lambda *t: hk.ranking_loss(*t, *indices, loss=loss), [users, items]
    )
    expected = max(gap + 1, 0) if loss == "margin" else math.log1p(math.exp(gap))
    assert value.item() == pytest.approx(expected, rel=1e-5, abs=1e-37)
    assert grad.isfinite().all()


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("score", ["dot", "cosine", "lorentz"])
def test_nan_reaches_the_loss(backend, loss, score):
    (users, items), (user_idx, pos_idx, neg_idx) = draw_batch()
    neg_idx[3, 2] = (pos_idx[3] + 1) % len(items)
    items[neg_idx[3, 2], 1] = torch.nan
    settings = {"loss": loss, "score": score, "reduction": "none"}
    assert hk.ranking_loss(users, items, user_idx, pos_idx, neg_idx, **settings)[3].isnan()


@pytest.mark.parametrize("score", ["cosine", "lorentz", "lorentz_sq"])
def test_zero_and_identical_rows(backend, score):
    table = F.pad(torch.randn(3, 4), (0, 0, 0, 1))
    rows = torch.arange(4)

    def bind_library(library):
        return lambda *t: library.ranking_loss(
            *t, rows, rows, rows.roll(1), score=score, loss="bpr"
        )

    assert_matches(bind_library(hk), bind_library(hk.reference), [table, table])


def test_int32_indices(backend):
    tables, indices = draw_batch()
    narrow = (index.int() for index in indices)
    assert_near(hk.ranking_loss(*tables, *narrow), hk.reference.ranking_loss(*tables, *indices))


@pytest.mark.parametrize("negatives", [(20, 5), (1, 5)])
@pytest.mark.parametrize(("which", "value"), [(0, 8), (0, -1), (1, 30), (2, -1), (2, 2**32)])
def test_an_index_out_of_range(backend, negatives, which, value):
    skip_on_gpu(backend)
    tables, indices = draw_batch(negatives=negatives)
    indices[which].view(-1)[-1] = value
    name = ["user_idx", "pos_idx", "neg_idx"][which]
    message = "out of range" if backend == "emulated" else f"{name}.* must lie in .*, got {value}"
    with pytest.raises(IndexError, match=message):
        hk.ranking_loss(*tables, *indices)


@pytest.mark.parametrize(
    "bad",
    [
        {"score": "l2"},
        {"loss": "hinge"},
        {"temperature": 0},
        {"reduction": "max"},
        {"weight": torch.ones(3)},
    ],
)
def test_bad_settings_are_named(bad):
    tables, indices = draw_batch()
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must"):
        hk.ranking_loss(*tables, *indices, **bad)


def test_the_margin_refuses_a_tensor():
    tables, indices = draw_batch()
    with pytest.raises(TypeError, match="margin must be a number, got Tensor"):
        hk.ranking_loss(*tables, *indices, margin=torch.tensor(0.5, requires_grad=True))


@pytest.mark.parametrize("negatives", [(20, 5), (1, 5)])
@pytest.mark.parametrize("radius", [1e-9, 1e-3, 12, 29, 60])
def test_lorentz_rows_on_both_sides_of_the_float32_formula(backend, negatives, radius):
    tables, indices = draw_batch(negatives=negatives)
    tables = [radius * F.normalize(x) * (1 + torch.rand(len(x), 1) / 10) for x in tables]

    def bind_library(library):
        return lambda *t: library.ranking_loss(*t, *indices, score="lorentz", margin=1e3)

    assert_matches(bind_library(hk), bind_library(hk.reference), tables)


def test_the_weights_may_be_learned(backend):
    tables, indices = draw_batch(negatives=(1, 5))

    def bind_library(library):
        return lambda *t: library.ranking_loss(*t[:2], *indices, loss="softmax", weight=t[2])

    assert_matches(bind_library(hk), bind_library(hk.reference), [*tables, torch.rand(20)])


def test_shared_negatives_over_several_blocks(backend, monkeypatch):
    monkeypatch.setattr(native.Backend, "get_threshold", lambda *_, **__: 40)
    tables, indices = draw_batch(negatives=(1, 5))

    def bind_library(library):
        return lambda *t: library.ranking_loss(*t, *indices, score="lorentz", loss="softmax")

    assert_matches(bind_library(hk), bind_library(hk.reference), tables)


@pytest.mark.parametrize("gap", [3e8, 1e10, 1e30])
def test_a_softmax_over_an_enormous_gap(backend, gap):
    users, items, first = torch.ones(1, 1), torch.tensor([[0.0], [gap]]), torch.tensor([0])

    def bind_library(library):
        return lambda *t: library.ranking_loss(
            *t, first, first, first + 1, loss="softmax", temperature=0.3
        )

    assert_matches(bind_library(hk), bind_library(hk.reference), [users, items])


def test_float16_weights_are_summed_in_float32():
    tables, indices = draw_batch(1024, (1024,))
    tables, weight = [x.half() for x in tables], torch.full((1024,), 100.0).half().requires_grad_()
    assert_near(*(hk.ranking_loss(*tables, *indices, weight=w) for w in (weight, None)), 2e-3)


def test_a_shared_loss_is_the_same_without_gradients(backend):
    (users, items), indices = draw_batch(negatives=(1, 5))
    assert_near(
        *(hk.ranking_loss(x, items, *indices) for x in (users, users.clone().requires_grad_()))
    )


def test_torch_func_keeps_the_checks_and_the_range():
    (users, items), (user_idx, pos_idx, neg_idx) = draw_batch()

    def gradient(pos_idx=pos_idx, neg_idx=neg_idx, **settings):
        return torch.func.grad(hk.ranking_loss)(
            30 * users, items, user_idx, pos_idx, neg_idx, **settings
        )

    assert gradient(score="lorentz").isfinite().all()
    with pytest.raises(ValueError, match="temperature must be positive"):
        gradient(temperature=-1)
    with pytest.raises(ValueError, match="pos_idx must have shape"):
        gradient(pos_idx=pos_idx[:1])
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        gradient(neg_idx=-1 - neg_idx)


@pytest.mark.parametrize("score", ["dot", "cosine", "lorentz", "lorentz_sq"])
def test_many_negatives_in_several_blocks(backend, score):
    tables, indices = draw_batch(400, (400, 100))

    def bind_library(library):
        return lambda *t: library.ranking_loss(*t, *indices, score=score, loss="softmax")

    with OpRecorder() as recorder:
        assert_matches(bind_library(hk), bind_library(hk.reference), [x / 3 for x in tables])
    is_cpu = backend not in ("emulated", "gpu")
    assert any("many_loss" in op.name() for op, _ in recorder.calls) == is_cpu
