"""Float32 errors of the Lorentz ops and of geoopt's: `python -m bench.lorentz_errors`.

The tests hold the ops to the same formulas on the same inputs. Rows here are space coordinates,
from which the time follows, and k = 1.
"""

import functools
import math

import mpmath
import torch
import torch.nn.functional as F

import hyperrec_kernels as hk
from hyperrec_kernels.reference import lorentz as reference

RADII = [1e-6, 1e-2, 0.3, 1, 5, 15, 40]
WIDTH = 8


def expmap0(u):
    norm = mpmath.norm(u)
    scale = mpmath.sinh(norm) / norm if norm else 1
    return [mpmath.cosh(norm), *(scale * c for c in u)]


def logmap0(x):
    norm = mpmath.norm(x)
    scale = mpmath.asinh(norm) / norm
    return [0, *(scale * c for c in x)]


def dist(x, y):
    times = mpmath.sqrt((1 + mpmath.fdot(x, x)) * (1 + mpmath.fdot(y, y)))
    return [mpmath.acosh(times - mpmath.fdot(x, y))]


def dist0(x):
    return dist(x, [0] * len(x))


def tangent_dist(u, v):
    return dist(expmap0(u)[1:], expmap0(v)[1:])


def build_cotangent(size):
    return [(-1) ** i * (1 + i / 4) for i in range(size)]


@functools.cache
def _compute_exact_row(formula, rows):
    with mpmath.workdps(150):
        step, rows = mpmath.mpf(10) ** -60, [[mpmath.mpf(c) for c in row] for row in rows]
        value = formula(*rows)

        def differentiate(row, i):
            perturbed = [*row[:i], row[i] + step, *row[i + 1 :]]
            moved = formula(*(perturbed if other is row else other for other in rows))
            differences = [after - before for after, before in zip(moved, value, strict=True)]
            return mpmath.fdot(differences, build_cotangent(len(value))) / step

        actual = [value, *([differentiate(row, i) for i in range(len(row))] for row in rows)]
    return [[float(number) for number in part] for part in actual]


def compute_exact(formula, inputs):
    """Each row's value, and its gradient in each input, from 150-digit arithmetic."""
    rows = zip(*(map(tuple, x.tolist()) for x in inputs), strict=True)
    parts = zip(*(_compute_exact_row(formula, row) for row in rows), strict=True)
    return [torch.tensor(part, dtype=torch.float64) for part in parts]


def evaluate_with_gradients(function, inputs):
    """The outputs of `compute_exact`, from a torch function."""
    leaves = [x.clone().requires_grad_() for x in inputs]
    out = function(*leaves).reshape(len(leaves[0]), -1)
    weights = out.new_tensor(build_cotangent(out.shape[1])).expand_as(out)
    return [out.detach(), *torch.autograd.grad(out, leaves, weights)]


def compute_errors(actual, expected):
    """Norm-wise relative errors, as (value and gradients, rows)."""
    draw_pairs = zip(actual, expected, strict=True)
    return torch.stack(
        [
            (actual_part - expected_part).norm(dim=1) / expected_part.norm(dim=1)
            for actual_part, expected_part in draw_pairs
        ]
    )


def draw_rows(radius, count, seed, *, tangents):
    """Float32 rows in random directions: tangents at the origin, or points."""
    generator = torch.Generator().manual_seed(seed)
    directions = F.normalize(torch.randn(count, WIDTH, generator=generator, device="cpu"))
    rows = directions * (radius if tangents else math.sinh(radius))
    return torch.empty(rows.shape).copy_(rows)  # on the caller's default device


def draw_pairs(radius, count, *, tangents):
    """`count` pairs of each sort, by kind, with one end of every pair at `radius`."""
    x, noise = (draw_rows(radius, count, seed, tangents=tangents) for seed in (0, 1))
    kinds = {
        "independent": [(x, draw_rows(other, count, 2, tangents=tangents)) for other in RADII],
        "with the origin": [(x, 0 * x), (0 * x, x)],
        "near": [(x, x + offset * noise) for offset in (1e-2, 1e-4, 1e-6)],
    }
    return {
        kind: [torch.cat(side) for side in zip(*actual, strict=True)]
        for kind, actual in kinds.items()
    }


def draw_starts_and_targets(count, radius=5):
    """Float32 points at `radius`, and a target one unit from each."""
    start = reference.expmap0(F.pad(draw_rows(radius, count, 0, tangents=True).double(), (1, 0)))
    away = F.pad(draw_rows(1, count, 1, tangents=True).double(), (1, 0))
    target = reference.expmap(start, reference.transp(0 * start, start, away))
    return start.float(), target.float()


def optimize_and_measure(x, target, optimizer, sqdist):
    """How far the parameter `x` is from its targets after 200 steps."""
    for _ in range(200):
        optimizer.zero_grad()
        sqdist(x, target).sum().backward()
        optimizer.step()
    return reference.dist(x.detach().double(), target.double())


def _build_functions(manifold):
    def point(x):
        return manifold.projx(F.pad(x, (1, 0)))

    def lift_tangent(u):
        return manifold.expmap0(F.pad(u, (1, 0)))

    return {
        expmap0: lift_tangent,
        logmap0: lambda x: manifold.logmap0(point(x)),
        dist: lambda x, y: manifold.dist(point(x), point(y)),
        tangent_dist: lambda u, v: manifold.dist(lift_tangent(u), lift_tangent(v)),
    }


def _generate_cases(radius, count=8):
    yield "`expmap0`", expmap0, [draw_rows(radius, count, 0, tangents=True)]
    yield "`logmap0`", logmap0, [draw_rows(radius, count, 0, tangents=False)]
    for kind, inputs in draw_pairs(radius, count, tangents=False).items():
        yield f"`dist`, {kind}", dist, inputs
    sides = zip(*draw_pairs(radius, count, tangents=True).values(), strict=True)
    yield "`tangent_dist`", tangent_dist, [torch.cat(side) for side in sides]


def _format_maximum(x):
    digit, _, exponent = f"{x.max():.0e}".replace("nan", "NaN").partition("e")
    return f"{digit}e{int(exponent)}" if exponent and int(exponent) else digit


def _print_table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(cells), "|")
    print()


def _print_errors(ours, theirs):
    libraries = [
        _build_functions(ours) | {tangent_dist: hk.lorentz.tangent_dist},
        _build_functions(theirs),
    ]

    def compute_self_distance(library, radius):
        x = draw_rows(radius, 1000, 0, tangents=False)
        return library[dist](x, x).abs()

    def measure_column(radius):
        for label, formula, inputs in _generate_cases(radius):
            expected = compute_exact(formula, inputs)
            actual = [
                compute_errors(evaluate_with_gradients(library[formula], inputs), expected)
                for library in libraries
            ]
            yield label, [e[0] for e in actual]
            yield "its gradient", [e[1:] for e in actual]
        yield (
            "`dist(x, x)`, absolute",
            [compute_self_distance(library, radius) for library in libraries],
        )

    radii = [1e-6, 1e-2, 1, 5, 15, 40]
    rows = [
        [cells[0][0], *(" / ".join(map(_format_maximum, both)) for _, both in cells)]
        for cells in zip(*map(measure_column, radii), strict=True)
    ]
    _print_table(["Ours / geoopt, at radius", *(f"{radius:g}" for radius in radii)], rows)
    failing = (
        r / 4 for r in range(160) if compute_self_distance(libraries[1], r / 4).isnan().any()
    )
    print(f"geoopt's dist(x, x) is first NaN at radius {next(failing, None)}\n")


def _print_losses(geoopt, ours, theirs):
    start, target = draw_starts_and_targets(256)

    def format_failure_rate(library, manifold, name, /, **rule):
        x = geoopt.ManifoldParameter(start.clone(), manifold)
        optimizer = getattr(library.optim, name)([x], 0.05, **rule)
        left = optimize_and_measure(x, target, optimizer, manifold.dist2)
        arrived, broken = (mask.double().mean() for mask in (left < 0.01, left.isnan()))
        return f"{1 - arrived:.0%}" + (f" ({broken:.0%} NaN)" if broken else "")

    rows = [
        [
            label,
            format_failure_rate(library, manifold, "RiemannianSGD", momentum=0.9, **rule),
            format_failure_rate(library, manifold, "RiemannianAdam", **rule),
        ]
        for label, library, manifold, rule in (
            ("`hk.optim`", hk, ours, {"manifold": "lorentz"}),
            ("`geoopt.optim` on our manifold", geoopt, ours, {}),
            ("`geoopt.optim` on its own", geoopt, theirs, {}),
        )
    ]
    _print_table(["Points lost", "SGD with momentum", "Adam"], rows)


def main():
    import geoopt

    from hyperrec_kernels.geoopt import Lorentz

    print(f"torch {torch.__version__}, geoopt {geoopt.__version__}\n")
    _print_errors(Lorentz(), geoopt.Lorentz())
    _print_losses(geoopt, Lorentz(), geoopt.Lorentz())


if __name__ == "__main__":
    main()
