import copy

import pytest
import torch
from lorentz_oracle import accuracy
from support import assert_near, draw_points

import hyperrec_kernels as hk
from hyperrec_kernels import lorentz
from hyperrec_kernels.optim import RiemannianAdam, RiemannianSGD
from hyperrec_kernels.reference import lorentz as reference

K, LR, WEIGHT_DECAY = 1.7, 0.05, 0.01


def apply_gradients(optimizer, x, grads):
    for grad in grads:
        x.grad = grad.to(x.dtype)
        optimizer.step()
    return x


def apply_expmap(x, direction, momentum):
    moved = reference.expmap(x, -LR * direction, k=K)
    return moved, reference.transp(x, moved, momentum, k=K)


@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.9, "dampening": 0.2}, {"momentum": 0.8, "nesterov": True}]
)
def test_sgd_is_the_composition_of_the_maps(backend, dtype, options):
    start, grads = draw_points(45, 19, k=K), torch.randn(4, 45, 20).double() / 3
    x, momentum, beta = start, torch.zeros_like(start), options.get("momentum", 0)
    for grad in grads:
        grad = reference.egrad2rgrad(x, grad + WEIGHT_DECAY * x, k=K)
        momentum = beta * momentum + (1 - options.get("dampening", 0)) * grad
        x, momentum = apply_expmap(
            x, grad + beta * momentum if "nesterov" in options else momentum, momentum
        )
    actual = start.to(dtype, copy=True)
    optimizer = RiemannianSGD(
        [actual], LR, weight_decay=WEIGHT_DECAY, **options, manifold="lorentz", k=K
    )
    assert_near(apply_gradients(optimizer, actual, grads), x)


def test_adam_is_the_composition_of_the_maps(backend, dtype):
    start, grads = draw_points(5, 9, 6, k=K), torch.randn(4, 5, 9, 7).double()
    x, mean, square = start, torch.zeros_like(start), 0
    for step, grad in enumerate(grads, 1):
        grad = reference.egrad2rgrad(x, grad + WEIGHT_DECAY * x, k=K)
        mean = 0.9 * mean + 0.1 * grad
        square = 0.999 * square + 0.001 * reference.inner(grad, grad, keepdim=True)
        denominator = (square / (1 - 0.999**step)).sqrt() + 1e-8
        x, mean = apply_expmap(x, mean / (1 - 0.9**step) / denominator, mean)
    actual = start.to(dtype).transpose(0, 2).contiguous().transpose(0, 2)
    rate = torch.tensor(LR, dtype=torch.float64)
    optimizer = RiemannianAdam([actual], rate, weight_decay=WEIGHT_DECAY, manifold="lorentz", k=K)
    assert_near(apply_gradients(optimizer, actual, grads), x)


@pytest.mark.parametrize(
    ("optimizer_class", "torch_class", "options"),
    [
        (RiemannianSGD, torch.optim.SGD, {}),
        (RiemannianSGD, torch.optim.SGD, {"momentum": 0.9}),
        (RiemannianAdam, torch.optim.Adam, {}),
        (RiemannianAdam, torch.optim.Adam, {"amsgrad": True, "betas": (0.9, 0.5)}),
    ],
)
def test_other_parameters_move_as_in_torch(backend, optimizer_class, torch_class, options):
    x, y = torch.randn(6, 3).repeat(2, 1, 1)
    grads, settings = torch.randn(3, 6, 3), {"lr": LR, "weight_decay": WEIGHT_DECAY, **options}
    assert_near(
        apply_gradients(optimizer_class([x], **settings), x, grads),
        apply_gradients(torch_class([y], **settings), y, grads),
    )


@pytest.mark.parametrize(
    "create_optimizer",
    [
        lambda x: RiemannianSGD([x], 0.05, momentum=0.9, manifold="lorentz"),
        lambda x: RiemannianAdam([x], 0.05, manifold="lorentz"),
    ],
)
def test_float32_points_far_from_the_origin_reach_their_targets(backend, create_optimizer):
    x, target = accuracy.draw_starts_and_targets(16 if backend == "emulated" else 256)
    assert_near(lorentz.dist0(x), torch.full((len(x),), 5))
    assert_near(lorentz.dist(x, target), torch.ones(len(x)))
    distances = accuracy.optimize_and_measure(
        x.requires_grad_(), target, create_optimizer(x), lorentz.sqdist
    )
    assert (distances < 0.01).all()


def test_a_reloaded_optimiser_continues_with_the_same_bits():
    def create_optimizer(tensors):
        return RiemannianAdam(
            [{"params": [tensors[0]], "manifold": "lorentz"}, {"params": tensors[1:]}]
        )

    first = [draw_points(4, 3), torch.randn(4, 4).double()]
    for x in first:
        x.grad = torch.randn_like(x)
    optimizer = create_optimizer(first)
    optimizer.step()
    second = copy.deepcopy(first)
    reloaded = create_optimizer(second)
    reloaded.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.step(), reloaded.step()
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("manifold", ["euclidean", "lorentz"])
@pytest.mark.parametrize("optimizer_class", [RiemannianSGD, RiemannianAdam])
def test_strided_parameters_and_gradients(backend, optimizer_class, manifold):
    base, grads = torch.randn(5, 4), [torch.randn(3, 5).T, torch.ones(1).expand(5, 3)]
    base[:, 1:] = draw_points(5, 2)
    before, view, contiguous = base.clone(), base[:, 1:], base[:, 1:].clone()
    apply_gradients(optimizer_class([view], LR, manifold=manifold), view, grads)
    apply_gradients(
        optimizer_class([contiguous], LR, manifold=manifold),
        contiguous,
        [g.contiguous() for g in grads],
    )
    assert torch.equal(base, torch.cat([before[:, :1], contiguous], 1))


@pytest.mark.parametrize("manifold", ["euclidean", "lorentz"])
def test_autograd_detects_a_step_taken_before_backward(manifold):
    x = draw_points(3, 2).requires_grad_()
    loss = lorentz.dist0(x).sum()
    apply_gradients(RiemannianSGD([x], manifold=manifold), x, torch.ones(1, 3, 3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["maximize", "decoupled_weight_decay"])
def test_an_unsupported_setting_is_rejected_in_a_group_and_in_a_checkpoint(name):
    params = [torch.zeros(2)]
    with pytest.raises(ValueError, match=f"{name} is not supported"):
        RiemannianAdam([{"params": params, name: True}])
    with pytest.raises(ValueError, match=f"{name} is not supported"):
        RiemannianAdam(params).load_state_dict(
            torch.optim.Adam(params, **{name: True}).state_dict()
        )


@pytest.mark.parametrize("optimizer_class", [RiemannianSGD, RiemannianAdam])
def test_a_linear_weight_in_a_lorentz_group_is_rejected_before_any_update(optimizer_class):
    params = [draw_points(4, 3).float(), *torch.nn.Linear(4, 4).parameters()]
    expected = copy.deepcopy(params)
    for p in params:
        p.grad = torch.ones_like(p)
    with pytest.raises(ValueError, match=r"shape \(4, 4\) .* not on the hyperboloid with k=1"):
        optimizer_class(params, manifold="lorentz").step()
    assert all(map(torch.equal, params, expected))


def test_points_may_be_initialised_after_the_optimiser_is_built():
    p = torch.zeros(4, 3)
    optimizer = RiemannianSGD([p], LR, manifold="lorentz")
    start = p.copy_(draw_points(4, 2)).clone()
    apply_gradients(optimizer, p, torch.ones(1, 4, 3))
    assert_near(p, reference.expmap(start, -LR * reference.egrad2rgrad(start, p.grad)))


@pytest.mark.parametrize("options", [{"manifold": "poincare"}, {"lr": -1}, {"nesterov": True}])
def test_an_invalid_option_is_named_in_the_error(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        RiemannianSGD([torch.zeros(2)], **options)


@pytest.mark.parametrize("half_dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("optimizer_class", [hk.optim.RiemannianSGD, hk.optim.RiemannianAdam])
def test_every_element_of_a_16_bit_parameter_moves(optimizer_class, half_dtype):
    p = torch.ones(100, dtype=half_dtype)
    p.grad = torch.ones_like(p)
    optimizer_class([p], lr=0.5).step()
    assert p.tolist() == [0.5] * 100


def test_adam_refuses_float16_points():
    p = hk.lorentz.expmap0(torch.randn(2, 3)).half()
    p.grad = torch.ones_like(p)
    with pytest.raises(TypeError, match=r"got torch\.float16"):
        hk.optim.RiemannianAdam([p], manifold="lorentz").step()


def test_a_reloaded_optimiser_still_follows_a_learned_curvature():
    p, k = hk.lorentz.expmap0(torch.randn(2, 3)), torch.tensor(1.0)
    p.grad = torch.ones_like(p)
    optimizer = hk.optim.RiemannianSGD([p], manifold="lorentz", k=k)
    optimizer.load_state_dict(optimizer.state_dict())
    k.fill_(2.5)
    optimizer.step()
    assert_near(hk.lorentz.inner(p, p), torch.full((2,), -2.5))
