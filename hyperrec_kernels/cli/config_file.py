"""Reads the flags of `--config` from a TOML file."""

import difflib
import json
import tomllib
from collections.abc import Iterable, Iterator
from datetime import date
from pathlib import Path
from typing import Any

from hyperrec_kernels._core.settings import SettingSpec

_COMMAND_LINE_ONLY = ("config", "resume", "overwrite")


def read_config_file(path: str, specs: Iterable[SettingSpec]) -> dict[str, Any]:
    """The validated value of each key, which must be the name of one of `specs`."""
    specs_by_name = {spec.name: spec for spec in specs if spec.name not in _COMMAND_LINE_ONLY}
    values: dict[str, Any] = {}
    try:
        for key, value in _flatten_tables(tomllib.loads(Path(path).read_text("utf-8-sig"))):
            name = key.replace("-", "_")
            if name in values:
                raise ValueError(f"{key} is set twice")
            if name not in specs_by_name:
                matches = difflib.get_close_matches(name, specs_by_name, 1)
                suggestion = f"; did you mean {matches[0]}?" if matches else ""
                raise ValueError(f"unknown setting {name}{suggestion}")
            values[name] = _convert_value(specs_by_name[name], value)
        if not values:  # a failed `tune > FILE` leaves an empty file
            raise ValueError("the file has no settings")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return values


def _flatten_tables(table: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if not isinstance(value, dict):
            yield key, value
        elif key.replace("-", "_") == "event_weights":
            yield key, json.dumps(value, default=str)
        else:
            yield from _flatten_tables(value)


def _convert_value(spec: SettingSpec, value: object) -> Any:
    """`value` as its text would be parsed after the flag."""
    if spec.is_variadic and isinstance(value, list) and value:
        return [_convert_value(spec._replace(is_variadic=False), member) for member in value]
    value_type: Any = spec.types[0]
    is_switch = value_type is bool
    if is_switch != isinstance(value, bool) or not isinstance(value, str | int | float | date):
        expected = "true or false" if is_switch else "a number or a string"
        raise ValueError(f"{spec.name} must be {expected}, got {value!r}")
    try:
        converted = value if is_switch else value_type(str(value))
    except ValueError:
        raise ValueError(f"{spec.name}: invalid {value_type.__name__} value {value!r}") from None
    spec.check_value(converted)
    return converted
