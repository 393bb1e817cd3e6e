"""Writes docs/api.md from the package's docstrings: `python docs/build_api.py`."""

import dataclasses
import inspect
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import hyperrec_kernels as hk
from hyperrec_kernels import data
from hyperrec_kernels._core.settings import Settings, list_settings

PAGE = Path(__file__).with_name("api.md")
MODULES = {
    "hk": hk,
    "hk.lorentz": hk.lorentz,
    "hk.metrics": hk.metrics,
    "hk.nn": hk.nn,
    "hk.optim": hk.optim,
    "hk.models": hk.models,
    "hk.distributed": hk.distributed,
    "hk.data": data,
    "hk.datasets": hk.datasets,
}
INTRODUCTION = """# API reference

`hk` is `hyperrec_kernels`. `hk.reference` has each op in plain PyTorch, under the same name.
`python docs/build_api.py` generates this page from the docstrings."""


def format_signature(function: Any) -> str:
    """The parameters and their defaults. Annotations print differently in each Python version."""
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(plain))


def get_docstring(member: Any) -> str:
    """The member's own docstring, without the one that `dataclass` or `NamedTuple` generates."""
    text = inspect.cleandoc(member.__doc__ or "")
    return "" if text.startswith(f"{getattr(member, '__name__', '')}(") else text


def render_settings(settings_class: type[Settings]) -> str:
    """A table of the settings, including the inherited ones."""
    defaults = {item.name: item.default for item in dataclasses.fields(settings_class)}
    rows = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for spec in list_settings(settings_class):
        choices = f" ({', '.join(spec.choices)})" if spec.choices else ""
        rows.append(f"| `{spec.name}` | `{defaults[spec.name]!r}` | {spec.description}{choices} |")
    return "\n".join(rows)


def render_members(documented_class: type, public_classes: set[type]) -> Iterator[str]:
    """The public methods and properties, with those inherited from the package's private bases."""
    names: set[str] = set()
    for base in documented_class.__mro__:
        is_listed_elsewhere = base is not documented_class and base in public_classes
        if is_listed_elsewhere or not base.__module__.startswith(hk.__name__):
            break
        for name, member in vars(base).items():
            # torch copies a wrapped `step` into an optimiser's class at its first instance.
            owner = (
                member.__qualname__.split(".")[0] if inspect.isfunction(member) else base.__name__
            )
            if name.startswith("_") or name in names or owner != base.__name__:
                continue
            names.add(name)
            if isinstance(member, property | cached_property):
                signature = ""
            elif inspect.isfunction(member) or isinstance(member, classmethod):
                member = getattr(base, name)
                signature = format_signature(member)
            else:
                continue
            if docstring := get_docstring(member):
                yield f"**`.{name}{signature}`**\n{docstring}"


def render_object(name: str, value: Any, public_classes: set[type]) -> Iterator[str]:
    yield f"### `{name}`"
    is_settings = inspect.isclass(value) and issubclass(value, Settings)
    is_plain_error = inspect.isclass(value) and value.__init__ is ValueError.__init__
    if not (is_settings or is_plain_error):
        yield f"```\n{name}{format_signature(value)}\n```"
    yield get_docstring(value)
    if is_settings:
        yield render_settings(value)
    if inspect.isclass(value):
        yield from render_members(value, public_classes)


def list_public_objects(module: ModuleType) -> dict[str, Any]:
    """The functions and classes in `__all__`."""
    members = {name: getattr(module, name) for name in module.__all__}
    return {n: x for n, x in members.items() if inspect.isfunction(x) or inspect.isclass(x)}


def render_page() -> str:
    objects = {prefix: list_public_objects(module) for prefix, module in MODULES.items()}
    public_classes = {x for named in objects.values() for x in named.values() if inspect.isclass(x)}
    blocks, rendered = [INTRODUCTION], set()
    for prefix, module in MODULES.items():
        blocks += [f"## `{prefix}`", get_docstring(module)]
        for name, value in objects[prefix].items():
            if value not in rendered:
                rendered.add(value)
                blocks += render_object(f"{prefix}.{name}", value, public_classes)
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")
