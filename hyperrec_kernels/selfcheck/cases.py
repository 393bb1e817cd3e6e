"""The calls that the self-check makes, with their inputs on the CPU."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad

import hyperrec_kernels as hk
from hyperrec_kernels._core.dtypes import STORAGE_DTYPES
from hyperrec_kernels.ops.ranking.scores import SCORES
from hyperrec_kernels.reference import lorentz, ranking

_ROW_COUNT = 777  # several CUDA blocks, and a partial tile
_CURVATURE = 1.7
_WIDE_DTYPES = torch.float32, torch.float64


class Case(NamedTuple):
    """`call(library, *arguments)`, where `library` is the package or its `reference`."""

    name: str
    call: Callable[..., Tensor]
    arguments: Sequence[Tensor]
    dtypes: Sequence[torch.dtype] = STORAGE_DTYPES


def _make_case(name: str, *arguments: Tensor, variant: str = "", **settings: Any) -> Case:
    """A case that calls the op `name` with these arguments."""

    def call(library: Any, *inputs: Tensor) -> Tensor:
        return attrgetter(name)(library)(*inputs, **settings)

    return Case(f"{name} {variant}".strip(), call, arguments)


def _draw_table(*shape: int) -> Tensor:
    """Rows of about unit norm."""
    return torch.randn(shape, dtype=torch.float64) / shape[-1] ** 0.5


def _draw_mask(row_count: int, column_count: int) -> Tensor:
    """A sparse bool matrix, stored dense, with one full row and one full column."""
    mask = torch.rand(row_count, column_count) < 8 / column_count
    mask[0] = mask[:, 0] = True
    return mask


def _make_module_case(
    name: str,
    module: nn.Module,
    forward: Callable[..., Tensor],
    arguments: Sequence[Tensor],
    dtypes: Sequence[torch.dtype],
) -> Case:
    """A case that calls `forward(module, *arguments)`, with the parameters as its first inputs."""
    parameters = {key: p.detach() for key, p in module.named_parameters()}

    def call(library: Any, *inputs: Tensor) -> Tensor:
        moved = copy.deepcopy(module).to(inputs[0])
        vars(moved)["forward"] = partial(forward, moved)
        weights = dict(zip(parameters, inputs, strict=False))
        # In forward mode every op runs its reference.
        with nullcontext() if library is hk else forward_ad.dual_level():
            return torch.func.functional_call(moved, weights, inputs[len(weights) :])

    return Case(name, call, [*parameters.values(), *arguments], dtypes)


def _build_hyperedge_cases(width: int) -> Iterator[Case]:
    x, heads = _draw_table(_ROW_COUNT, width), 1 if width % 2 else 2
    hyperedges, features = _draw_table(2, 16, width)
    weights = _draw_table(2, width, width)
    yield _make_case("gram", x)
    yield _make_case(
        "kv_aggregate", _draw_table(9, 2, width), *_draw_table(2, _ROW_COUNT, 2, width)
    )
    yield _make_case("hyperedge_aggregate", x, hyperedges, *weights, heads=heads)
    yield _make_case("hyperedge_broadcast", x, hyperedges, features, *weights, heads=heads)
    layer = hk.nn.HypergraphTransformer(width, heads, 8, normalize=True)
    yield _make_module_case(
        "nn.HypergraphTransformer", layer, type(layer).forward, [x], STORAGE_DTYPES
    )
    ends = torch.randint(16, (_ROW_COUNT,)), torch.randint(_ROW_COUNT, (_ROW_COUNT,))
    yield _make_case("solidity_logits", features, x, *ends, _draw_table(width), slope=0.5)


def _build_sparse_cases(width: int) -> Iterator[Case]:
    x, mask = _draw_table(_ROW_COUNT, width), _draw_mask(_ROW_COUNT, _ROW_COUNT)

    def multiply(library: Any, edges: Tensor, x: Tensor) -> Tensor:
        return library.spmm(edges, x)

    def propagate(library: Any, edges: Tensor, x: Tensor) -> Tensor:
        return library.propagate(hk.SparseMatrix(edges, (len(x), len(x))), x, [1, 0.5, 0.25])

    def multiply_heads(library: Any, edges: Tensor, x: Tensor, values: Tensor) -> Tensor:
        return library.spmm(edges, x, values=values)

    edges, (left, right) = mask.nonzero().T, _draw_table(2, _ROW_COUNT, 2, width)
    yield Case("spmm", multiply, [edges, x])
    yield Case("spmm with values", multiply_heads, [edges, left, _draw_table(edges.shape[1], 2)])
    yield _make_case("sddmm", edges, x, right[:, 0])
    yield _make_case("sddmm", edges, left, right, variant="with heads")
    yield _make_case("edge_softmax", edges, torch.randn(edges.shape[1], 3, dtype=torch.float64))
    yield Case("propagate", propagate, [edges, x])


def _build_lorentz_cases(width: int) -> Iterator[Case]:
    u, w = F.pad(_draw_table(2, _ROW_COUNT, width), (1, 0))
    x, y = lorentz.expmap0(u, k=_CURVATURE), lorentz.expmap0(w, k=_CURVATURE)
    vector = _draw_table(*x.shape)
    tangent = lorentz.proju(x, vector, k=_CURVATURE) / 2
    arguments = {
        "expmap0": [u],
        "logmap0": [x],
        "dist0": [x],
        "projx": [vector],
        "expmap": [x, tangent],
        "logmap": [x, y],
        "transp": [x, y, tangent],
        "transp0": [x, w],
        "to_poincare": [x],
        "from_poincare": [lorentz.to_poincare(x)],
        "centroid": [x, _draw_table(40, _ROW_COUNT).abs()],
        "linear": [x, _draw_table(9, width), _draw_table(9)],
        "proju": [x, vector],
        "egrad2rgrad": [x, vector],
        "dist": [x, y],
        "sqdist": [x, y],
        "cdist": [x, y[:7]],
        "inner": [x, vector],
        "tangent_dist": [u[:, 1:], w[:, 1:]],
    }
    for name, inputs in arguments.items():
        yield _make_case(f"lorentz.{name}", *inputs, k=_CURVATURE)
    edges = _draw_mask(_ROW_COUNT, _ROW_COUNT).nonzero().T
    yield _make_case("lorentz.centroid", x, edges, variant="sparse", k=_CURVATURE)
    yield _make_case("lorentz.arcosh", 1.1 + vector.square())
    for name in ("RiemannianSGD", "RiemannianAdam"):
        yield Case(f"optim.{name}", partial(_take_two_steps, name), [x, vector], _WIDE_DTYPES)


@torch.no_grad()
def _take_two_steps(name: str, library: Any, x: Tensor, grad: Tensor) -> Tensor:
    """The points after two steps with momentum. The reference composes the maps."""
    k, rate, beta1, beta2, is_adam = _CURVATURE, 0.1, 0.9, 0.999, name == "RiemannianAdam"
    x = x.clone()
    if library is hk:
        rule = {"betas": (beta1, beta2)} if is_adam else {"momentum": beta1, "dampening": beta1}
        optimizer = getattr(hk.optim, name)([x], rate, manifold="lorentz", k=k, **rule)
        x.grad = grad
        for _ in range(2):
            optimizer.step()
        return x
    momentum, square = torch.zeros_like(x), x.new_zeros(())
    for step in (1, 2):
        tangent = lorentz.egrad2rgrad(x, grad, k=k)
        direction = momentum = momentum.lerp(tangent, 1 - beta1)
        if is_adam:
            square = square.lerp(lorentz.inner(tangent, tangent, keepdim=True), 1 - beta2)
            direction = momentum / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + 1e-8)
        moved = lorentz.expmap(x, -rate * direction, k=k)
        x, momentum = moved, lorentz.transp(x, moved, momentum, k=k)
    return x


def _search(score: str, library: Any, users: Tensor, items: Tensor, mask: Tensor) -> Tensor:
    """The returned scores, and the exact scores of the returned items: a tie may go either way."""
    scores, indices = library.topk(users, items, 20, exclude=mask.to_sparse(), score=score)
    chosen = items.detach().double()[indices]
    exact = ranking.compute_scores(users.detach().double()[:, None], chosen, score, 1.0)
    return torch.stack([scores.double(), exact.masked_fill(mask.gather(1, indices), torch.nan)])


def _build_ranking_cases(width: int) -> Iterator[Case]:
    tables, row_count = (_draw_table(70, width), _draw_table(_ROW_COUNT, width)), 200
    batch = torch.randint(70, (row_count,)), torch.randint(_ROW_COUNT, (row_count,))
    for score, loss, shape in [
        ("dot", "bpr", (row_count, 16)),
        ("cosine", "softmax", (1, 24)),
        ("lorentz", "softmax", (row_count, 5)),
        ("lorentz", "bpr", (1, 24)),
        ("lorentz_sq", "margin", (row_count,)),
        ("lorentz_points", "bpr", (row_count, 2)),
    ]:
        inputs = *tables, *batch, torch.randint(_ROW_COUNT, shape)
        # A sum, since the gradients of a mean are subnormal in float16.
        settings = {"score": score, "loss": loss, "reduction": "sum"}
        yield _make_case("ranking_loss", *inputs, variant=f"{score} {loss}", **settings)
    exclude = _draw_mask(71, _ROW_COUNT)[1:]
    for score in SCORES[:3]:
        yield Case(f"topk {score}", partial(_search, score), [*tables, exclude])


def _build_logsumexp_cases(width: int) -> Iterator[Case]:
    queries, keys = _draw_table(70, width), _draw_table(_ROW_COUNT, width)
    for score in ("dot", "lorentz", "lorentz_sq"):
        settings = {"score": score, "temperature": 0.5, "curvature_k": _CURVATURE}
        yield _make_case("matmul_logsumexp", queries, keys, variant=score, **settings)
    yield _make_case("info_nce_loss", queries, keys[:70])


def build_table_cases(width: int) -> Iterator[Case]:
    """The ops on tables with `width` columns, or for Lorentz points one more."""
    yield from _build_hyperedge_cases(width)
    yield from _build_sparse_cases(width)
    yield from _build_lorentz_cases(width)
    yield from _build_ranking_cases(width)
    yield from _build_logsumexp_cases(width)


def _count_motifs(library: Any, social: Tensor, interactions: Tensor) -> Tensor:
    counts = library.motif_adjacency(social.to_sparse(), interactions.to_sparse())
    return torch.stack([matrix.to_dense() for matrix in counts.values()])


def _compute_channels(library: Any, social: Tensor, interactions: Tensor) -> Tensor:
    graphs = social.to_sparse(), interactions.to_sparse()
    channels = library.motif_channels(*graphs, min_shared=2, dtype=torch.float64)
    return torch.stack([channel.to_dense() for channel in channels])


def _mark_sampled_items(library: Any, seen: Tensor) -> Tensor:
    """Which items each user draws. The draws are so many that these are all the unseen ones."""
    user_idx = torch.arange(len(seen), device=seen.device)
    drawn = library.sample_negatives(seen.to_sparse(), user_idx, 100 * seen.shape[1])
    return torch.zeros_like(seen).scatter_(1, drawn, True)


def _compute_loss(model: Any, *batch: Tensor) -> Tensor:
    if isinstance(model, hk.models.SHT):  # which would otherwise sample its edges
        return model.loss(*batch, edges=torch.arange(200, device=batch[0].device))
    return model.loss(*batch)


def build_fixed_size_cases() -> Iterator[Case]:
    """The ops on graphs, and the models, which reach the ops that are not public."""
    social, interactions, dtypes = _draw_mask(150, 150), _draw_mask(150, 90), [torch.float64]
    yield Case("motif_adjacency", _count_motifs, [social, interactions], dtypes)
    yield Case("motif_channels", _compute_channels, [social, interactions], dtypes)
    yield Case("sample_negatives", _mark_sampled_items, [interactions[1:20]], dtypes)
    batch = torch.randint(150, (64,)), torch.randint(90, (64,)), torch.randint(90, (1, 16))
    graphs = interactions.to_sparse(), social.to_sparse()
    for model in (hk.models.SHT(graphs[0]), hk.models.HMGCN(*graphs)):
        name = f"models.{type(model).__name__}"
        yield _make_module_case(name, model.eval(), _compute_loss, batch, dtypes)
