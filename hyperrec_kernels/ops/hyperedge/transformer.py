"""SHT's hypergraph transformer, Eq. 3–8, as one d × d matrix that the nodes' Gram matrix gives."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.dtypes import get_compute_dtype, get_widest_dtype
from hyperrec_kernels._core.library import OutputSpecs, define_fused_op
from hyperrec_kernels.ops.hyperedge.attention import check_heads
from hyperrec_kernels.ops.hyperedge.dense import project, sum_products, symmetrize
from hyperrec_kernels.ops.product.algebra import Algebra
from hyperrec_kernels.ops.product.matrix_program import MatrixProgram, cache_programs
from hyperrec_kernels.reference import hyperedge as reference


class TransformerSettings(NamedTuple):
    """As in `nn.HypergraphTransformer`. The ops take them after the four weight tensors."""

    heads: int
    layers: int
    depth: int
    slope: float
    printed: bool
    normalize: bool


def apply_transformer(
    x: Tensor, weights: Sequence[Tensor], settings: TransformerSettings
) -> Tensor:
    """(N, d) → (N, d), where `weights` holds Z, K, V and the stacked H."""
    checks.check_dense_tensors(x=x)
    return _transformer_op(x, *weights, *settings)


def mix_hyperedges(
    algebra: Any, features: Any, relations: Sequence[Any], layer: int, settings: TransformerSettings
) -> Any:
    """Eq. 5."""
    for index in range(settings.depth * layer, settings.depth * (layer + 1)):
        if settings.printed:
            features = algebra.activate(algebra.multiply(relations[0], features, addend=features))
        else:
            features = algebra.activate(algebra.multiply(relations[index], features), features)
    return features


def _compute_matrix(algebra: Any, *matrices: Any, settings: TransformerSettings) -> Any:
    """The matrix W for which the layers' output is x @ W."""
    (gram, z, w_key, w_value, relations), multiply = matrices, algebra.multiply
    keys, total = w_key.mT, None  # the keys are x @ keys
    # Σ k xᵀ and Σ k kᵀ over the nodes. The keys can cancel a mean, so this product is in float64.
    keys_inputs = multiply(w_key, gram, in_float64=True)
    keys_keys = multiply(keys_inputs, w_key.mT)
    for layer in range(settings.layers):
        features = multiply(z, multiply(keys_inputs, w_value.mT, within_heads=True))  # Eq. 3–4
        features = mix_hyperedges(algebra, features, relations, layer, settings)
        # Eq. 6–7 give x @ keys @ mixing.
        mixing = multiply(multiply(z.mT, features), w_value.mT, within_heads=True)
        adds_input = layer == 0 and not settings.printed
        total = multiply(keys, mixing, addend=total, adds_identity=adds_input)  # Eq. 8
        if layer + 1 == settings.layers:
            break
        keys_inputs = multiply(keys_keys, mixing)
        if settings.printed:
            rekeying = multiply(mixing, w_key.mT)
            keys, keys_inputs = multiply(keys, rekeying), multiply(rekeying.mT, keys_inputs)
            keys_keys = multiply(keys_inputs, w_key.mT)
    return total


@cache_programs
def _record_program(
    size: int, dim: int, like: torch.dtype, is_fused: bool, settings: TransformerSettings
) -> MatrixProgram:
    dtype = torch.promote_types(like, torch.float32)
    shapes = _get_weight_shapes(size, dim, settings)
    return MatrixProgram(
        functools.partial(_compute_matrix, settings=settings),
        [((dim, dim), torch.float64), *((shape, like) for shape in shapes)],
        settings.heads,
        dtype=dtype,
        result_dtype=dtype,
        grad_dtype=torch.float64 if is_fused else dtype,
    )


def _get_weight_shapes(size: int, dim: int, settings: TransformerSettings) -> list[Sequence[int]]:
    relation_count = 1 if settings.printed else settings.depth * settings.layers
    return [(size, dim), (dim, dim), (dim, dim), (relation_count, size, size)]


class _Layers(NamedTuple):
    """The checked weights and settings of a call. Stacked weights have a `batch` size."""

    weights: Sequence[Tensor]
    settings: TransformerSettings
    batch: Sequence[int]

    @staticmethod
    def parse(arguments: Sequence[Any]) -> "_Layers":
        return _Layers(
            arguments[:4], TransformerSettings(*arguments[4:10]), arguments[0].shape[:-2]
        )

    def get_program(self) -> MatrixProgram:
        z = self.weights[0]
        return _record_program(*z.shape[-2:], z.dtype, not self.batch, self.settings)

    def get_layout(self) -> OutputSpecs:
        return [((*self.batch, *shape), dtype) for shape, dtype in self.get_program().outputs]

    def run_forward(self, gram: Tensor) -> list[Tensor]:
        inputs = [gram / _compute_trace(gram) if self.settings.normalize else gram, *self.weights]
        return self.get_program().run_forward(inputs, self.settings.slope, self.batch)

    def run_backward(self, gram: Tensor, grad: Tensor, saved: Sequence[Tensor]) -> list[Tensor]:
        trace = _compute_trace(gram) if self.settings.normalize else None
        gram = gram if trace is None else gram / trace
        gradients = self.get_program().run_backward(
            [gram, *self.weights], grad, saved, self.settings.slope, self.batch
        )
        if trace is not None:
            along_gram = (gradients[0] * gram).sum(-1).sum(-1, keepdim=True)
            gradients[0].diagonal(0, -2, -1).sub_(along_gram)
            gradients[0].div_(trace)
        return gradients

    def run_reference(self, gram: Tensor) -> Tensor:
        *weights, relations = self.weights
        algebra = Algebra(relations.dtype, self.settings.heads, self.settings.slope)
        gram = gram / _compute_trace(gram) if self.settings.normalize else gram
        return _compute_matrix(
            algebra, gram, *weights, relations.unbind(-3), settings=self.settings
        )


def _compute_trace(gram: Tensor) -> Tensor:
    return gram.diagonal(0, -2, -1).sum(-1)[..., None, None].clamp(min=1e-30)


def _check_layers(arguments: Sequence[Any], batch: Sequence[int], dim: int) -> None:
    (*weights,), settings = arguments[:4], TransformerSettings(*arguments[4:])
    named = dict(zip(("hyperedges", "w_key", "w_value", "relations"), weights, strict=True))
    checks.check_floating_dtype(**named)
    checks.check_count("layers", settings.layers, 1)
    checks.check_count("depth", settings.depth, 1)
    check_heads(dim, settings.heads)
    checks.check_shape("hyperedges", weights[0], *batch, "K", dim)
    shapes = _get_weight_shapes(weights[0].shape[-2], dim, settings)
    for (name, x), shape in zip(named.items(), shapes, strict=True):
        checks.check_shape(name, x, *batch, *shape)


def _check_matrices(grams: Tensor, *rest: Any) -> tuple[Any, ...]:
    checks.check_shape("grams", grams, "batch", "d", "d")
    batch, dim, _ = grams.shape
    checks.check_tensor_spec("grams", grams, (batch, dim, dim), get_widest_dtype(grams), rest[0])
    _check_layers(rest, (batch,), dim)
    return grams, *rest


def _check_transformer(x: Tensor, *rest: Any) -> tuple[Any, ...]:
    checks.check_floating_dtype(x=x, **{"the layer's weights": rest[1]})
    checks.check_shape("w_key", rest[1], "d", "d")
    checks.check_shape("x", x, "N", rest[1].shape[0])
    _check_layers(rest, (), x.shape[1])
    return x, *rest


def _run_transformer(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    gram = sum_products(x)
    matrix, *workspaces = _Layers.parse(rest).run_forward(gram)
    return project(x, matrix), gram, matrix, *workspaces


def _compute_gradients(grad: Tensor, x: Tensor, *rest: Any) -> list[Tensor]:
    """Both terms of the input's gradient, through W and through xᵀx, are written in one pass."""
    grad, (gram, matrix, *workspaces) = native.as_matrix(grad), rest[10:]
    grad_gram, *others = _Layers.parse(rest).run_backward(gram, sum_products(x, grad), workspaces)
    return [
        project(grad, matrix.mT, second_term=(x, symmetrize(grad_gram, get_compute_dtype(x)))),
        *others,
    ]


_SIGNATURE = (
    "Tensor hyperedges, Tensor w_key, Tensor w_value, Tensor relations, "
    "int heads, int layers, int depth, float slope, bool printed, bool normalize"
)
# (B, d, d) Gram matrices and B stacked sets of weights → the (B, d, d) matrices W.
compute_transformer_matrices = define_fused_op(
    "transformer_matrices",
    f"Tensor grams, {_SIGNATURE}",
    check=_check_matrices,
    output_specs=lambda grams, *rest: _Layers.parse(rest).get_layout(),
    forward=lambda grams, *rest: tuple(_Layers.parse(rest).run_forward(grams)),
    gradients=lambda grad, grams, *rest: _Layers.parse(rest).run_backward(grams, grad, rest[10:]),
    differentiable=range(5),
    reference=lambda grams, *rest: _Layers.parse(rest).run_reference(grams),
    saved_count=2,
)
_transformer_op = define_fused_op(
    "hypergraph_transformer",
    f"Tensor x, {_SIGNATURE}",
    check=_check_transformer,
    output_specs=lambda x, *rest: [
        (x.shape, x.dtype),
        (rest[1].shape, get_widest_dtype(x)),
        *_Layers.parse(rest).get_layout(),
    ],
    forward=_run_transformer,
    gradients=_compute_gradients,
    differentiable=range(5),
    reference=lambda x, *rest: x @ _Layers.parse(rest).run_reference(reference.gram(x)),
    saved_count=4,
)
