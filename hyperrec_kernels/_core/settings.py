"""Validated dataclass fields. Keywords, flags, TOML keys and saved settings derive from them."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from types import NoneType, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin, get_type_hints

import numpy as np


def setting[T](
    default: T,
    description: str,
    *,
    choices: Collection[str] = (),
    allow_zero: bool = False,
    allow_negative: bool = False,
    metavar: str | None = None,
    is_variadic: bool = False,
) -> T:
    """A config field that is validated and has a flag on the command line.

    Its type is bool, int, float or str, or a union of those and None. A number must be finite and
    positive, unless `allow_zero` or `allow_negative` widens that. `metavar` names it in `--help`.
    With `is_variadic`, the flag takes one or more strings.
    """
    metadata = {
        "description": description,
        "choices": choices,
        "allow_zero": allow_zero,
        "allow_negative": allow_negative,
        "metavar": metavar,
        "is_variadic": is_variadic,
    }
    return field(default=default, metadata=metadata)


class SettingSpec(NamedTuple):
    """The declaration of one setting. Text, as from a flag, is converted to `types[0]`."""

    name: str
    types: tuple[type, ...]
    description: str
    choices: Collection[str] = ()
    allow_zero: bool = False
    allow_negative: bool = False
    metavar: str | None = None
    is_variadic: bool = False

    def check_value(self, value: Any) -> None:
        name, accepted_types = self.name, (*self.types, *[int] * (float in self.types))
        if not isinstance(value, accepted_types):
            raise TypeError(f"{name} must be of type {self.types[0].__name__}, got {value!r}")
        if value is not None and self.choices and value not in self.choices:
            raise ValueError(f"{name} must be one of {', '.join(self.choices)}, got {value!r}")
        if bool in self.types or not isinstance(value, int | float):
            return
        if not -math.inf < value < math.inf:
            raise ValueError(f"{name} must be a finite number, got {value}")
        if not (value > 0 or self.allow_negative or (self.allow_zero and value == 0)):
            expected = "0 or more" if self.allow_zero else "positive"
            raise ValueError(f"{name} must be {expected}, got {value}")
        if int in self.types and value >= 2**63:
            raise ValueError(f"{name} must be below 2^63, got {value}")


def list_settings(settings_class: type["Settings"]) -> tuple[SettingSpec, ...]:
    """The fields of a dataclass that were declared with `setting`."""
    hints, specs = get_type_hints(settings_class), []
    for item in fields(settings_class):
        if item.metadata:
            hint = hints[item.name]
            types = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
            if not set(types) <= {bool, int, float, str, NoneType}:
                raise TypeError(
                    f"{item.name} must be annotated as bool, int, float or str, got {hint!r}"
                )
            types = tuple(sorted(types, key=lambda value_type: value_type is NoneType))
            specs.append(SettingSpec(item.name, types, **item.metadata))
    return tuple(specs)


@dataclass(frozen=True)
class Settings:
    """A dataclass that validates its `setting` fields, and converts NumPy scalars to Python's."""

    def __post_init__(self) -> None:
        for spec in list_settings(type(self)):
            value = getattr(self, spec.name)
            value = value.item() if isinstance(value, np.generic) else value
            spec.check_value(value)
            object.__setattr__(self, spec.name, value)
