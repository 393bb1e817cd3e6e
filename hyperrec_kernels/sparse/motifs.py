"""The names of the motif matrices and of their channels, shared by the op and its reference."""

from collections.abc import Sequence
from typing import NamedTuple

from hyperrec_kernels.sparse.matrix import SparseMatrix

MOTIFS = tuple(f"M{number}" for number in range(1, 11))


class MotifChannels(NamedTuple):
    social: SparseMatrix  # M1–M7
    joint: SparseMatrix  # M8–M9
    purchase: SparseMatrix  # M10


def resolve_motifs(motifs: Sequence[str] | None, has_interactions: bool) -> list[str]:
    if motifs is None:
        return list(MOTIFS if has_interactions else MOTIFS[:7])
    names = [motifs] if isinstance(motifs, str) else list(motifs)
    for name in names:
        if name not in MOTIFS:
            raise ValueError(f"motifs must be among M1 to M10, got {name!r}")
        if name in MOTIFS[7:] and not has_interactions:
            raise ValueError(f"{name} needs interactions, got None")
    return names
