"""`hyperrec recommend`."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

from hyperrec_kernels.cli.options import (
    OptionalFile,
    RankingOptions,
    RepeatedId,
    RunOptions,
    ScoreOptions,
    join_ids,
    read_ids,
)
from hyperrec_kernels.cli.output import OutputOptions, check_output_options, print_rows
from hyperrec_kernels.cli.parser import Switch
from hyperrec_kernels.data.id_text import format_id
from hyperrec_kernels.serving import Recommendation, load

_BASKET_KEYS = "items", "friends"


@dataclass(kw_only=True)
class Options(OutputOptions, ScoreOptions, RankingOptions, RunOptions):
    """Print the best unseen items of some users, of all, or of new ones."""

    user: RepeatedId
    """a user; with no known or new user, all users"""
    users: OptionalFile = None
    """user ids, one on each line"""
    unknown: Literal["error", "popular"] = "error"
    """what an unknown user gets; popular adds the column `source`"""
    item: RepeatedId
    """an item that a new user has"""
    friend: RepeatedId
    """a user whom a new user follows"""
    new: Switch = False
    """a new user, who with no --item or --friend gets the popular items; adds `source`"""
    baskets: OptionalFile = None
    """new users as JSON lines with the keys user, items and friends; adds `source`"""
    verify: Switch = False
    """with --user, verify the checksums of large files too, and do not map them"""


def _read_baskets(path: str) -> list[dict[str, Any]]:
    """The items and the friends of each user in a file of JSON lines."""
    baskets: list[dict[str, Any]] = [{}, {}]
    for line in read_ids(path) or ():
        try:
            record = json.loads(line)
            if not isinstance(record, dict) or record.keys() - _BASKET_KEYS != {"user"}:
                raise ValueError("expected an object with the key user, and items or friends")
            if (user := format_id(record["user"])) in baskets[0]:
                raise ValueError(f"the user {user!r} is repeated")
            for key, ids_by_user in zip(_BASKET_KEYS, baskets, strict=True):
                ids_by_user[user] = record.get(key, [])
                if not isinstance(ids_by_user[user], list | dict):
                    raise ValueError(f"{key} must be a list of ids, or an object of weights by id")
        except ValueError as error:
            raise ValueError(f"{path}: {error}, in the line {line[:80]!r}") from None
    if not baskets[0]:
        raise ValueError(f"{path} holds no baskets")
    return baskets


def run_command(options: Options) -> None:
    check_output_options(options)
    user_ids, has_baskets = join_ids(options.user, options.users), options.baskets is not None
    is_new_user = bool(options.item or options.friend or options.new)
    if (is_new_user or has_baskets) and user_ids is not None:
        raise ValueError(
            "--item, --friend, --new and --baskets describe new users, "
            "so leave out --user and --users"
        )
    if is_new_user and has_baskets:
        raise ValueError("--baskets describes every new user, so leave out --item and --friend")
    items: Any = options.item
    friends: Any = options.friend
    if options.baskets is not None:
        items, friends = _read_baskets(options.baskets)
    request: dict[str, Any] = {
        "candidates": read_ids(options.candidates),
        "exclude": options.exclude,
        "include_seen": options.include_seen,
        "rerank": options.rerank,
    }
    mmap = bool(options.user) and options.users is None and not options.verify
    run = load(options.run_directory, device=options.device, mmap=mmap)
    has_source = options.unknown == "popular" or options.format != "csv"
    rows: Iterable[Recommendation]
    possible_ids = None
    if is_new_user or has_baskets:
        rows = run.recommend_new(items, options.k, friends=friends, **request)
        has_source |= options.new or has_baskets or any(row.source == "popular" for row in rows)
    else:
        rows = run.stream(user_ids, options.k, unknown=options.unknown, **request)
        if user_ids is None:
            possible_ids = chain(run.data.user_ids, run.data.item_ids)
    print_rows(Recommendation._fields[: 4 + has_source], rows, options, possible_ids)
