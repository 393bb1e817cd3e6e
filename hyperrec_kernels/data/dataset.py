"""Interactions split for training, with their id maps and social links."""

from __future__ import annotations

# Serving a saved run needs no reader.
__lazy_modules__ = [
    "hyperrec_kernels.data.options",
    "hyperrec_kernels.data.preprocessing.assembly",
    "hyperrec_kernels.data.preprocessing.cutoff",
    "hyperrec_kernels.data.preprocessing.matrices",
    "hyperrec_kernels.data.preprocessing.times",
    "hyperrec_kernels.data.preprocessing.weights",
]

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from hyperrec_kernels.data.messages import DataError
from hyperrec_kernels.data.options import ReadOptions
from hyperrec_kernels.data.pairs import Pairs, Sources
from hyperrec_kernels.data.preprocessing.assembly import UnsplitData, assemble_matrices
from hyperrec_kernels.data.preprocessing.cutoff import NewUsers
from hyperrec_kernels.data.preprocessing.matrices import Matrix, to_torch
from hyperrec_kernels.data.preprocessing.times import gather_times, normalize_times
from hyperrec_kernels.data.preprocessing.weights import gather_weights
from hyperrec_kernels.data.readers.columns import Roles
from hyperrec_kernels.data.readers.files import FileSource, read_sources

if TYPE_CHECKING:  # `dataclass` would resolve a lazy import, and `hyperrec data` needs no torch
    from torch import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Three disjoint sets of interactions, and directed links, as CSR tensors of ones.

    Row u is `user_ids[u]` and column i is `item_ids[i]`. `train` and `valid` are
    (num_users, num_items) and `social` is (num_users, num_users). `test` has further rows and
    columns for the ids that only it holds, so that nothing else depends on it. A part that is
    not given is split from the main data, or with `split="none"` is empty. `notes` says what was
    dropped or merged.

    `low_rated` holds u · num_items + i for the pairs of the main and validation data that
    were dropped for their rating. The user has seen those items, so serving excludes them too.
    `filtered` has a row for each of `filtered_user_ids`, the users whom the filters removed, with
    the items of their rows. It is None if there are no such users.
    `source_paths` are the files that were read. A run or an export is no more readable than they.
    `seed` is that of the split. `fit` uses it too, unless its config has another.

    `train_weights` has the positive float32 weight of each entry of `train` in CSR order, summed
    over its rows, and is None without a weight option. `valid_weights` is the same for `valid`,
    and `test_weights` for `test` if `test_is_from_main`. A row's weight halves with each
    `half_life` before `reference_time`; for dates and Unix times, both are in seconds.
    `read_options` records how the data was read, so that `read_events` can read more.

    `train_times` has the earliest time of each entry of `train` in CSR order, as float64 on the
    scale of `reference_time`. It is None if the data has no times, or is split at random.
    `valid_times` and `test_times` are the same for the splits that are from the main data.

    With `test_start_time`, `test` has the later interactions of the earlier users. Each of
    `new_user_ids`, who first appear later, has a row of `new_user_baskets`, with the known items
    of the earlier half of their interactions, and of `new_user_targets`, with the later half.
    `new_user_basket_weights` is to the baskets as `train_weights` is to `train`.

    The `options` of each constructor are the fields of `ReadOptions`.
    """

    user_ids: list[str]
    item_ids: list[str]
    train: Tensor
    valid: Tensor
    test: Tensor
    social: Tensor | None
    notes: list[str]
    valid_is_from_main: bool
    test_is_from_main: bool
    low_rated: list[int] = field(default_factory=list)
    filtered_user_ids: list[str] = field(default_factory=list)
    filtered: Tensor | None = None
    source_paths: list[str] = field(default_factory=list)
    seed: int = 0
    train_weights: Tensor | None = None
    valid_weights: Tensor | None = None
    test_weights: Tensor | None = None
    reference_time: float | None = None
    half_life: float | None = None
    read_options: dict[str, Any] = field(default_factory=dict)
    new_user_ids: list[str] = field(default_factory=list)
    new_user_baskets: Tensor | None = None
    new_user_basket_weights: Tensor | None = None
    new_user_targets: Tensor | None = None
    train_times: Tensor | None = None
    valid_times: Tensor | None = None
    test_times: Tensor | None = None

    @property
    def num_users(self) -> int:
        """The number of rows of `train`."""
        return len(self.user_ids)

    @property
    def num_items(self) -> int:
        """The number of columns of `train`."""
        return len(self.item_ids)

    @property
    def has_validation(self) -> bool:
        """Whether `valid` holds any interaction."""
        return len(self.valid.values()) > 0

    def list_main_split_names(self) -> list[str]:
        """The names of `train` and of the splits that were held out of the main data."""
        return ["train", *["valid"] * self.valid_is_from_main, *["test"] * self.test_is_from_main]

    def list_main_splits(self) -> list[tuple[Tensor, Tensor | None]]:
        """`train` and the splits that were held out of the main data, each with its weights."""
        names = self.list_main_split_names()
        return [(getattr(self, name), getattr(self, f"{name}_weights")) for name in names]

    def __deepcopy__(self, memo: dict[int, Any]) -> Dataset:
        """Torch cannot deep-copy a CSR tensor, but can clone it."""
        parts = vars(self).values()
        copies: list[Any] = [
            part.clone() if hasattr(part, "clone") else copy(part) for part in parts
        ]
        return Dataset(*copies)

    def __repr__(self) -> str:
        parts = {"train": self.train, "valid": self.valid, "test": self.test, "links": self.social}
        sizes = [f"{name}={len(part.values())}" for name, part in parts.items() if part is not None]
        sizes += [f"new_users={len(self.new_user_ids)}"] * bool(self.new_user_ids)
        return f"Dataset(users={self.num_users}, items={self.num_items}, {', '.join(sizes)})"

    @classmethod
    def from_files(
        cls,
        path: FileSource,
        *,
        social: FileSource | None = None,
        valid: FileSource | None = None,
        test: FileSource | None = None,
        seed: int = 0,
        **options: Any,
    ) -> Dataset:
        """Read text, JSON, Parquet, MATLAB, NumPy or pickle files.

        Each argument is a file, or several that form one table: a list, a directory or a pattern.
        """
        read_options = ReadOptions(**options)
        sources = read_sources(read_options, path, social, valid, test)
        return build_dataset(assemble_matrices(sources, read_options), seed)

    @classmethod
    def from_frame(
        cls,
        frame: Any,
        *,
        social: Any = None,
        valid: Any = None,
        test: Any = None,
        seed: int = 0,
        **options: Any,
    ) -> Dataset:
        """Read pandas, polars or Arrow tables, whose columns are found like those of a file."""
        from hyperrec_kernels.data.readers.memory import read_frame

        read_options = ReadOptions(**options)
        sources = _read_all(read_frame, read_options, "frame", frame, social, valid, test)
        return build_dataset(assemble_matrices(sources, read_options), seed)

    @classmethod
    def from_sparse(
        cls,
        matrix: Any,
        *,
        social: Any = None,
        valid: Any = None,
        test: Any = None,
        seed: int = 0,
        **options: Any,
    ) -> Dataset:
        """Read SciPy or torch sparse matrices, whose values are the ratings, or 2×E indices.

        Row n gets the id `str(n)`, and stays row n unless a filter removes rows.
        """
        from hyperrec_kernels.data.readers.memory import is_sparse, read_sparse

        read_options = ReadOptions(**options)
        sources = _read_all(read_sparse, read_options, "matrix", matrix, social, valid, test)
        if is_sparse(social) and social.shape[0] != social.shape[1]:
            raise DataError(f"social: expected users x users, got shape {tuple(social.shape)}")
        return build_dataset(assemble_matrices(sources, read_options), seed)


def build_dataset(data: UnsplitData, seed: int) -> Dataset:
    """Split `data`, and convert it to tensors."""
    train, valid, test = data.split(seed)
    is_split = data.options.split != "none"
    test_is_from_main = is_split and data.test is None
    valid_weights = data.main_weights if data.valid is None else data.valid_weights
    dataset = Dataset(
        user_ids=list(data.users),
        item_ids=list(data.items),
        train=to_torch(train),
        valid=to_torch(valid),
        test=to_torch(test),
        social=None if data.social is None else to_torch(data.social),
        notes=data.report.notes,
        valid_is_from_main=is_split and data.valid is None,
        test_is_from_main=test_is_from_main,
        low_rated=data.low_rated,
        filtered_user_ids=list(data.filtered_users),
        filtered=to_torch(data.filtered) if data.filtered_users else None,
        source_paths=data.paths,
        seed=int(seed) % 2**63,
        train_weights=_to_weight_tensor(data.main_weights, train),
        valid_weights=_to_weight_tensor(valid_weights, valid),
        test_weights=_to_weight_tensor(data.main_weights, test) if test_is_from_main else None,
        reference_time=data.decay.reference_time if data.decay else None,
        half_life=data.decay.half_life if data.decay else None,
        read_options=data.options.get_given() | {"inferred": data.inferred},
        **({} if data.new_users is None else _convert_new_users(data.new_users)),
    )
    splits = {"train": train, "valid": valid, "test": test}
    main_splits = {name: splits[name] for name in dataset.list_main_split_names()}
    return replace(dataset, **_convert_times(data, main_splits))


def _convert_times(data: UnsplitData, splits: dict[str, Matrix]) -> dict[str, Any]:
    import torch

    if data.times is None:
        return {}
    times = normalize_times(data.times).values
    return {
        f"{name}_times": torch.from_numpy(gather_times(times, data.main, split))
        for name, split in splits.items()
    }


def _convert_new_users(new_users: NewUsers) -> dict[str, Any]:
    import torch

    weights = new_users.basket_weights
    return {
        "new_user_ids": new_users.ids,
        "new_user_baskets": to_torch(new_users.baskets),
        "new_user_basket_weights": None if weights is None else torch.from_numpy(weights),
        "new_user_targets": to_torch(new_users.targets),
    }


def _to_weight_tensor(weights: Matrix | None, part: Matrix) -> Tensor | None:
    import torch

    return None if weights is None else torch.from_numpy(gather_weights(weights, part))


def _read_all(
    read: Callable[[str, Any, Roles], Pairs],
    options: ReadOptions,
    name: str,
    main: Any,
    social: Any,
    valid: Any,
    test: Any,
) -> Sources:
    if options.layout is not None:
        raise DataError("layout applies only to files")
    to_split = valid is None or test is None
    roles = options.get_interaction_roles(is_main=True, to_split=to_split, keeps_times=True)
    return Sources(
        read(name, main, roles),
        None if social is None else read("social", social, options.get_link_roles()),
        None if valid is None else read("valid", valid, options.get_interaction_roles()),
        None if test is None else read("test", test, options.get_interaction_roles()),
    )
