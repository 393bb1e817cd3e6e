"""What `topk` computes from each table before it searches; see csrc/topk/kernel.h."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.dtypes import Curvature, get_compute_dtype
from hyperrec_kernels._core.graph_breaks import run_eagerly
from hyperrec_kernels._core.torch_internals import get_version
from hyperrec_kernels.ops.lorentz.rescaling import convert_points
from hyperrec_kernels.ops.ranking.scores import POINT_SCORES, SCORES

_MAX_RADIUS = 350  # sinh(r)² stays finite in float64
_ROW_MULTIPLE = 64
# For the `codes` of each `PreparedItems`, the version of the items that they quantise.
_item_versions = WeakIdKeyDictionary()


class UnrankableError(ValueError):
    """A row holds NaN, or has such a large norm that its scores would overflow."""


class PreparedItems(NamedTuple):
    """An item table with its 8-bit screen, which `topk` accepts in place of `items`.

    The tensors may be saved and memory-mapped, and do not depend on the instruction set. `codes`
    and `terms` are None on devices other than the CPU.
    """

    items: Tensor
    codes: Tensor | None
    terms: Tensor | None
    score: str
    curvature_k: float


@run_eagerly
def prepare_items(
    items: Tensor, *, score: str = "dot", curvature_k: Curvature = 1.0
) -> PreparedItems:
    """Quantise `items`, (I, d), once for many calls of `topk` with this `score`.

    The results are the same, but a call with few users reads under a third of the bytes. `items` is
    not copied. After an in-place write to it, `topk` runs at its unprepared speed.
    """
    checks.check_floating_dtype(items=items)
    checks.check_shape("items", items, "items", "d")
    if isinstance(curvature_k, Tensor):
        if curvature_k.numel() != 1:
            raise ValueError(
                f"curvature_k must be one number, got shape {tuple(curvature_k.shape)}"
            )
        curvature_k = curvature_k.item()
    checks.check_numbers(curvature_k=curvature_k)
    items = items.detach()
    if score in POINT_SCORES:
        (items,) = convert_points(curvature_k, items=items)
    settings = build_settings(items, POINT_SCORES.get(score, score), curvature_k)
    if not items.is_cpu or native.get_backend(items).is_cuda:
        return PreparedItems(items, None, None, score, curvature_k)
    items = native.as_matrix(items)
    codes, terms = quantize_items(items, settings)
    _item_versions[codes] = get_version(items)
    return PreparedItems(items, codes, terms, score, curvature_k)


def is_screen_stale(items: Tensor, codes: Tensor) -> bool:
    """Whether `items` was written since it was prepared or, if loaded, since its first use."""
    version = get_version(items)
    return _item_versions.setdefault(codes, version) != version


def build_settings(table: Tensor, score: str, curvature_k: float) -> dict[str, Any]:
    """Check `score` and `curvature_k`, and return the arguments that both kernels take."""
    checks.check_choice("score", score, SCORES)
    checks.check_positive("curvature_k", curvature_k)
    max_norm = torch.finfo(get_compute_dtype(table)).max ** 0.5 / 2
    if score.startswith("lorentz"):
        max_norm = min(max_norm, _MAX_RADIUS * math.sqrt(curvature_k))
    return {"score": native.ENUMS["Score"][score], "curvature_k": curvature_k, "max_norm": max_norm}


def quantize_items(items: Tensor, settings: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The `codes` and `terms` of the CPU's screen."""
    codes, terms = (native.new_empty(items, *spec) for spec in _get_screen_specs(items))
    launch_cpu_kernel(
        "row_statistics",
        {"items": items},
        **settings,
        table=items,
        rows=items.shape[0],
        width=items.shape[1],
        out=terms,
        codes=codes,
    )
    return codes, terms


def check_screen(
    items: Tensor, codes: Tensor | None, terms: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return `codes` and `terms`, contiguous, once their shapes and dtypes fit `items`."""
    if codes is None or terms is None:
        raise ValueError("codes and terms must be given together, got only one")
    for name, x, spec in zip(
        ("codes", "terms"), (codes, terms), _get_screen_specs(items), strict=True
    ):
        checks.check_tensor_spec(name, x, *spec, items)
    if codes.data_ptr() % 4:
        raise ValueError(f"codes must be aligned to 4 bytes, got address {codes.data_ptr():#x}")
    return codes.contiguous(), terms.contiguous()


def launch_cpu_kernel(kernel: str, tables: dict[str, Tensor], /, **arguments: Any) -> None:
    """Run a kernel that reads `tables`, and raise `UnrankableError` if it finds such a row."""
    like = tables["items"]
    has_unrankable = like.new_zeros((), dtype=torch.bool)
    native.launch_kernel(kernel, like, has_unrankable=has_unrankable, **arguments)
    if has_unrankable:
        check_norms(tables, arguments["max_norm"])


def check_norms(tables: dict[str, Tensor], max_norm: float) -> None:
    for name, table in tables.items():
        norms = torch.linalg.vector_norm(table.detach(), dim=1, dtype=torch.float64)
        if len(norms) and not (norm := float(norms.max())) <= max_norm:
            raise UnrankableError(
                f"{name} must have finite rows of norm at most {max_norm:.3g}, got {norm:.3g}"
            )


def compute_cuda_screen(side: str, table: Tensor, settings: dict[str, Any]) -> dict[str, Tensor]:
    """The arguments of `TopK` that describe the table of one `side`, "user" or "item"."""
    (rows, width), padded_rows = table.shape, _count_padded_rows(table)
    out = native.new_empty(table, (4, rows), get_compute_dtype(table))
    screen = {
        "directions": native.new_empty(out, (-(-width // 32), padded_rows, 32), torch.float16),
        "screen_terms": native.new_empty(out, (padded_rows, 2)),
    }
    sizes = {"rows": rows, "width": width, "of_users": side == "user"}
    native.launch_kernel(
        "row_statistics", table, **settings, **sizes, **screen, table=table, out=out
    )
    return {f"{side}_{name}": x for name, x in (screen | {"statistics": out}).items()}


def _count_padded_rows(table: Tensor) -> int:
    return -(-table.shape[0] // _ROW_MULTIPLE) * _ROW_MULTIPLE


def _get_screen_specs(items: Tensor) -> list[tuple[tuple[int, ...], torch.dtype]]:
    rows, words = _count_padded_rows(items), -(-items.shape[1] // 4)
    terms_shape = 4, rows + -(-words // 16) * 16  # the axis follows the items' terms
    return [((rows // 16, words, 16, 4), torch.uint8), (terms_shape, get_compute_dtype(items))]
