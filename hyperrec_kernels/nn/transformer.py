"""SHT's hypergraph transformer, Eq. 3–8."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hyperrec_kernels._core import checks
from hyperrec_kernels._core.dtypes import upcast_half
from hyperrec_kernels.nn.initialization import create_xavier_parameter
from hyperrec_kernels.ops.hyperedge.attention import check_heads, gram, transform_rows
from hyperrec_kernels.ops.hyperedge.transformer import (
    TransformerSettings,
    apply_transformer,
    compute_transformer_matrices,
    mix_hyperedges,
)
from hyperrec_kernels.ops.product.algebra import Algebra
from hyperrec_kernels.ops.product.matmul import multiply_matrices


class HypergraphTransformer(nn.Module):
    """Layers of attention from nodes to learned hyperedges and back: (N, d) → (N, d).

    Every layer's output is the input times a d × d matrix that depends on the input only through
    its Gram matrix. So the stack reads the nodes twice, for any number of layers.

    By default it follows the authors' code: keys come from the input in every layer, Eq. 5 is
    σ(HX) + X with its own H each time, and the sum of Eq. 8 includes the input. `printed` follows
    the paper's text: keys come from the previous layer, Eq. 5 is σ(HX + X) with one H, and the sum
    starts at layer 1. `normalize` divides the Gram matrix by its trace, so that the output no
    longer grows with N and with the cube of the input's scale. `depth` is how often each layer
    applies Eq. 5.
    """

    def __init__(
        self,
        dim: int = 32,
        heads: int = 2,
        num_hyperedges: int = 128,
        layers: int = 2,
        *,
        depth: int = 2,
        slope: float = 0.5,
        printed: bool = False,
        normalize: bool = False,
    ) -> None:
        super().__init__()
        sizes = {"dim": dim, "heads": heads, "num_hyperedges": num_hyperedges, "layers": layers}
        for name, size in (sizes | {"depth": depth}).items():
            checks.check_count(name, size, 1)
        check_heads(dim, heads)
        self.heads, self.layers, self.depth, self.slope = heads, layers, depth, slope
        self.printed, self.normalize = printed, normalize
        self.hyperedges = create_xavier_parameter(num_hyperedges, dim)  # Z
        self.w_key = create_xavier_parameter(dim, dim)  # K
        self.w_value = create_xavier_parameter(dim, dim)  # V
        relations_shape = 1 if printed else depth * layers, num_hyperedges, num_hyperedges
        self.relations = create_xavier_parameter(*relations_shape)  # H

    def get_weights(self) -> tuple[Tensor, ...]:
        return self.hyperedges, self.w_key, self.w_value, self.relations

    def get_settings(self) -> TransformerSettings:
        return TransformerSettings(
            self.heads, self.layers, self.depth, self.slope, self.printed, self.normalize
        )

    def forward(self, x: Tensor) -> Tensor:
        return apply_transformer(x, self.get_weights(), self.get_settings())

    def deepen(self, features: Tensor, relations: Sequence[Tensor], layer: int) -> Tensor:
        """Eq. 5 on the hyperedges' `features`, with the `relations` H of layer number `layer`."""
        algebra = Algebra(features.dtype, self.heads, self.slope, multiply_matrices)
        return mix_hyperedges(algebra, features, relations, layer, self.get_settings())

    def apply_incidence(self, incidence: Tensor, x: Tensor) -> Tensor:
        """The layers with a nodes × hyperedges table, `incidence`, in place of attention."""
        total, relations = x, upcast_half(self.relations).unbind()
        for layer in range(self.layers):
            features = self._reduce_node_sums(
                multiply_matrices(upcast_half(incidence).T, upcast_half(x))
            )
            x = transform_rows(incidence, self.deepen(features, relations, layer))
            total = total + x
        return total

    def _reduce_node_sums(self, sums: Tensor) -> Tensor:
        """The identity. The sharded form all-reduces `sums`, which cover only its local nodes."""
        return sums


def matrices(sides: Sequence[HypergraphTransformer], tables: Sequence[Tensor]) -> Tensor:
    """The stack of d × d matrices W with `sides[i](tables[i]) = tables[i] @ W[i]`.

    All of `sides` must have the same settings.
    """
    first, device = sides[0], tables[0].device.type
    if torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):  # sums over all nodes would overflow
            return matrices(sides, [x.to(first.w_key.dtype) for x in tables])
    for x in tables:
        checks.check_floating_dtype(x=x, **{"the layer's weights": first.w_key})
        checks.check_shape("x", x, "N", len(first.w_key))
    grams = first._reduce_node_sums(torch.stack([gram(x) for x in tables]))
    weights = map(torch.stack, zip(*(side.get_weights() for side in sides), strict=True))
    return compute_transformer_matrices(grams, *weights, *first.get_settings())
