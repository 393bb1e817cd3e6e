"""Hypergraph convolution and attention (Bai, Zhang and Torr, 2021), with the interface of PyG."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperrec_kernels._core import checks
from hyperrec_kernels._core.dtypes import upcast_half
from hyperrec_kernels.nn.incidence_cache import get_incidence
from hyperrec_kernels.ops.edge_softmax.softmax import edge_softmax
from hyperrec_kernels.ops.sddmm.products import multiply_transposed, sddmm
from hyperrec_kernels.ops.spmm.matmul import spmm
from hyperrec_kernels.sparse import SparseMatrix, is_edge_index, to_csr


class HypergraphConv(nn.Module):
    """`D⁻¹ H B⁻¹ Hᵀ x Θ + bias`, with the arguments, state dict and results of PyG's layer.

    H is the nodes × hyperedges incidence matrix, B holds the hyperedges' sizes, and D each node's
    sum of `hyperedge_weight`. With `use_attention`, each head replaces the entries of H by a
    softmax over each hyperedge's nodes (`attention_mode="node"`) or over each node's hyperedges
    ("edge"). `heads`, `concat`, `negative_slope` and `dropout` apply only then. An `in_channels`
    of -1 is inferred in the first call.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        use_attention: bool = False,
        attention_mode: str = "node",
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0,
        bias: bool = True,
        *,
        aggr: str = "add",
    ) -> None:
        super().__init__()
        checks.check_choice("attention_mode", attention_mode, ("node", "edge"))
        checks.check_choice("aggr", aggr, ("add", "sum"))
        checks.check_count("heads", heads, 1)
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be between 0 and 1, got {dropout}")
        self.in_channels = checks.check_count("in_channels", in_channels, -1)
        self.out_channels = checks.check_count("out_channels", out_channels, 1)
        self.use_attention, self.attention_mode = use_attention, attention_mode
        self.heads, self.concat = (heads, concat) if use_attention else (1, True)
        self.negative_slope, self.dropout = negative_slope, dropout
        width = self.heads * out_channels
        self.lin = (
            _Projection(in_channels, width, bias=False)
            if in_channels > 0
            else _LazyProjection(width, bias=False)
        )
        if use_attention:
            self.att = nn.Parameter(torch.empty(1, heads, 2 * out_channels))
        self.bias = nn.Parameter(torch.empty(width if concat else out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Glorot's uniform distribution, and a zero bias."""
        self.lin.reset_parameters()
        if self.use_attention:
            nn.init.xavier_uniform_(self.att.detach()[0])
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(
        self,
        x: Tensor,
        hyperedge_index: checks.Indices | SparseMatrix,
        hyperedge_weight: Tensor | None = None,
        hyperedge_attr: Tensor | None = None,
        num_edges: int | None = None,
    ) -> Tensor:
        """(N, in_channels) → (N, heads · out_channels), or (N, out_channels) without `concat`.

        `hyperedge_index` is (2, E), nodes and then hyperedges, or a `SparseMatrix` of N × M whose
        values count repeats. `hyperedge_weight` is (M,). Attention needs `hyperedge_attr`, which is
        (M, in_channels). M is `num_edges`, by default the largest hyperedge index plus 1.
        """
        checks.check_floating_dtype(x=x)
        checks.check_shape("x", x, "N", self.in_channels if self.in_channels > 0 else "in_channels")
        # The sums precede their normalisation, so they could overflow float16.
        nodes = upcast_half(self.lin(x))
        by_hyperedge = _read_incidence(hyperedge_index, nodes, num_edges)
        by_node, hyperedge_count = by_hyperedge.T, by_hyperedge.shape[0]
        if hyperedge_weight is None:
            weights = nodes.new_ones(hyperedge_count)
        else:
            weights = _take_hyperedges("hyperedge_weight", hyperedge_weight, hyperedge_count)
        node_scales = _invert_degrees(spmm(by_node, weights.to(nodes.dtype)[:, None]))
        hyperedge_scales = _invert_degrees(spmm(by_hyperedge, nodes.new_ones(nodes.shape[0], 1)))
        if not self.use_attention:
            out = spmm(by_node, spmm(by_hyperedge, nodes) * hyperedge_scales)
        elif hyperedge_attr is None:
            raise ValueError("use_attention=True needs hyperedge_attr, got None")
        else:
            features = _take_hyperedges(
                "hyperedge_attr", hyperedge_attr, hyperedge_count, x.shape[1]
            )
            a = by_hyperedge if self.attention_mode == "node" else by_node
            out = self._attend(a, nodes, upcast_half(self.lin(features)), hyperedge_scales)
        out = out * node_scales
        return (out if self.bias is None else out + self.bias).to(x.dtype)

    def _attend(self, a: SparseMatrix, nodes: Tensor, features: Tensor, scales: Tensor) -> Tensor:
        """Both products, weighted by a softmax over each row of `a`, which is Hᵀ or H."""
        nodes, features = (x.unflatten(1, (self.heads, -1)) for x in (nodes, features))
        node_terms = (nodes * self.att[..., : self.out_channels]).sum(-1)
        hyperedge_terms = (features * self.att[..., self.out_channels :]).sum(-1)
        if self.attention_mode == "node":
            alpha = self._compute_attention(a, hyperedge_terms, node_terms)
            out = multiply_transposed(a, spmm(a, nodes, values=alpha) * scales[..., None], alpha)
        else:
            alpha = self._compute_attention(a, node_terms, hyperedge_terms)
            out = spmm(a, multiply_transposed(a, nodes, alpha) * scales[..., None], values=alpha)
        return out.flatten(1) if self.concat else out.mean(1)

    def _compute_attention(
        self, a: SparseMatrix, row_terms: Tensor, column_terms: Tensor
    ) -> Tensor:
        # (s, 1) · (1, t) is s + t, and the gradient of `sddmm` needs no atomic additions.
        left = F.pad(row_terms[..., None], (0, 1), value=1)
        right = F.pad(column_terms[..., None], (1, 0), value=1)
        scores = F.leaky_relu(sddmm(a, left, right), self.negative_slope)
        # An entry that is repeated n times has n times the weight in the softmax.
        alpha = edge_softmax(a, scores + to_csr(a).values.log()[:, None])
        return F.dropout(alpha, self.dropout, self.training)

    def extra_repr(self) -> str:
        attention = f", attention_mode={self.attention_mode!r}, heads={self.heads}"
        return f"{self.in_channels}, {self.out_channels}{attention if self.use_attention else ''}"


class _Projection(nn.Linear):
    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)


class _LazyProjection(nn.LazyLinear):
    cls_to_become = _Projection

    def reset_parameters(self) -> None:
        if not nn.parameter.is_lazy(self.weight) and self.weight.numel():
            nn.init.xavier_uniform_(self.weight)


def _read_incidence(
    incidence: checks.Indices | SparseMatrix, nodes: Tensor, hyperedge_count: int | None
) -> SparseMatrix:
    """Hᵀ, in the dtype of `nodes`."""
    if isinstance(incidence, SparseMatrix):
        expected = (
            nodes.shape[0],
            incidence.shape[1] if hyperedge_count is None else hyperedge_count,
        )
        if incidence.shape != expected:
            raise ValueError(f"hyperedge_index must have shape {expected}, got {incidence.shape}")
        matrix = incidence.T
    elif not is_edge_index(incidence):
        actual = [getattr(incidence, name, "") for name in ("dtype", "shape")]
        raise TypeError(
            "hyperedge_index must be a SparseMatrix or integers of shape (2, E), got "
            + " ".join(map(str, [type(incidence).__name__, *actual])).strip()
        )
    elif torch.compiler.is_dynamo_compiling():
        matrix = torch.compiler.disable(get_incidence)(incidence, nodes, hyperedge_count)
    else:
        matrix = get_incidence(incidence, nodes, hyperedge_count)
    return matrix if matrix.dtype == nodes.dtype else matrix.to(nodes.dtype)


def _take_hyperedges(name: str, table: Tensor, hyperedge_count: int, *row_shape: int) -> Tensor:
    """The first rows of `table`. Any others are empty hyperedges, beyond the largest index."""
    checks.check_dense_tensors(**{name: table})
    if table.dim() == 0 or table.shape[0] < hyperedge_count or table.shape[1:] != row_shape:
        checks.check_shape(name, table, hyperedge_count, *row_shape)
    return table[:hyperedge_count]


def _invert_degrees(degrees: Tensor) -> Tensor:
    """The reciprocals, with 0 and a zero gradient for a degree of 0."""
    return degrees.where(degrees != 0, torch.inf).reciprocal()
