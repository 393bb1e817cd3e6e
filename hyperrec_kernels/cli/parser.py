"""Derives flags from dataclasses, with tyro. `--help` and usage errors raise SystemExit."""

__lazy_modules__ = ["hyperrec_kernels._core.settings"]

import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

import tyro

from hyperrec_kernels._core.settings import SettingSpec

# These forms are subscripted and called with values that are known only at run time.
_Annotated: Any = Annotated
_Literal: Any = Literal
_TypedDict: Any = typing.TypedDict
_MARKERS: Any = tyro.conf.DisallowNone, tyro.conf.OmitArgPrefixes

Switch = tyro.conf.FlagCreatePairsOff[bool]  # has no `--no-` form


def parse_flags[T](
    options_class: type[T], program: str, arguments: Sequence[str], description: str | None = None
) -> T:
    """`description` defaults to the docstring of `options_class`."""
    return tyro.cli(
        options_class, prog=program, description=description, args=arguments, config=_MARKERS
    )


def parse_known_flags(flag_group: Any, arguments: Sequence[str]) -> dict[str, Any]:
    """The given flags of `flag_group`, ignoring any others. Empty after a usage error."""
    try:
        return tyro.cli(
            flag_group,
            args=arguments,
            config=_MARKERS,
            return_unknown_args=True,
            console_outputs=False,
        )[0]
    except SystemExit:
        return {}


def select_subcommand(
    program: str, description: str, summaries: Mapping[str, str], arguments: Sequence[str]
) -> str:
    """The first of `arguments`, which must be a key of `summaries`. The others are not parsed."""
    if arguments and arguments[0] in summaries:  # building the parser would slow every command
        return arguments[0]

    def make_subcommand(name: str) -> Callable[[], str]:
        def get_name() -> str:
            return name

        get_name.__doc__ = summaries[name]
        return get_name

    subcommands = {name: make_subcommand(name) for name in summaries}
    return tyro.extras.subcommand_cli_from_dict(
        subcommands, prog=program, description=description, args=arguments[:1]
    )


def make_flag_group(specs: Iterable[SettingSpec]) -> Any:
    """A type with a flag for each of `specs`. It parses to a dict of only the given flags."""
    annotations = {}
    for spec in specs:
        value_type = _Literal[tuple(spec.choices)] if spec.choices else spec.types[0]
        value_type = list[str] if spec.is_variadic else value_type
        flag = tyro.conf.arg(help=spec.description, help_behavior_hint="", metavar=spec.metavar)
        annotations[spec.name] = _Annotated[value_type, flag]
    return _TypedDict("Flags", annotations, total=False)


def parse_flag_groups(
    groups: Mapping[str, Iterable[SettingSpec]],
    program: str,
    arguments: Sequence[str],
    description: str,
) -> dict[str, Any]:
    """The given flags by name. The keys of `groups` are the headings in `--help`."""
    schema = _TypedDict("Groups", {key: make_flag_group(specs) for key, specs in groups.items()})
    parsed = parse_flags(schema, program, arguments, description)
    return {name: value for group in parsed.values() for name, value in group.items()}
