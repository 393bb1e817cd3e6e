"""The flags of a model and its data, which `train` and `tune` share."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from hyperrec_kernels._core.settings import Settings, SettingSpec, list_settings
from hyperrec_kernels.cli.config_file import read_config_file
from hyperrec_kernels.cli.console import print_notes, print_status
from hyperrec_kernels.cli.parser import parse_flag_groups
from hyperrec_kernels.cli.source import DataFiles, read_source
from hyperrec_kernels.data import Dataset, ReadOptions
from hyperrec_kernels.models import MODELS
from hyperrec_kernels.models.config import ModelConfig
from hyperrec_kernels.models.registry import load_entry_points


@dataclass(frozen=True)
class ModelOptions[T: Settings]:
    """`source` and `settings` hold only the flags that were given. `command` has the rest."""

    command: T
    model_name: str | None = None
    recipe: str | None = None
    source: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)


def list_model_titles() -> dict[str, str]:
    """The registered models, including those of installed packages' entry points."""
    load_entry_points()
    return {name: model_class.title for name, model_class in MODELS.items()}


def _describe_defaults(recipes: Sequence[Settings]) -> list[SettingSpec]:
    """The settings, with each distinct value among `recipes` added to the description."""
    specs = []
    for spec in list_settings(type(recipes[0])):
        values = (getattr(recipe, spec.name) for recipe in recipes)
        text = ", ".join(dict.fromkeys(str(value) for value in values if value is not None))
        specs.append(spec._replace(description=spec.description + f" [{text}]" * bool(text)))
    return specs


def parse_model_options[T: Settings](
    command_class: type[T], program: str, model_name: str, arguments: Sequence[str]
) -> ModelOptions[T]:
    """The flags in `arguments`, over those of the `--config` file."""
    model_class = MODELS[model_name]
    recipes, recipe_names = list(model_class.recipes.values()), tuple(model_class.recipes)
    groups: dict[str, Sequence[SettingSpec]] = {
        "data": list_settings(DataFiles),
        "reading": list_settings(ReadOptions),
        "output": list_settings(command_class),
        "preset": [
            SettingSpec(
                "config", (str,), "a TOML file of flags, which these override", metavar="FILE"
            ),
            SettingSpec("recipe", (str,), "the settings to start from", recipe_names),
        ],
        "training": _describe_defaults([recipe.training for recipe in recipes]),
        "model": _describe_defaults(recipes),
    }
    name_counts = Counter(spec.name for spec in chain(*groups.values()))
    if repeated := [name for name, count in name_counts.items() if count > 1]:
        raise ValueError(
            f"settings of {model_name} have the names of other flags: {', '.join(repeated)}"
        )
    description = (
        f"{model_class.title}\n\nBrackets give a setting's values in the recipes: "
        f"{', '.join(recipe_names)}."
    )
    values = parse_flag_groups(groups, f"{program} {model_name}", arguments, description)
    if len(values.get("data", ())) == 1:  # one path is recorded and printed as text
        values["data"] = values["data"][0]
    if "config" in values:
        values = read_config_file(values["config"], chain(*groups.values())) | values

    def select_values(*keys: str) -> dict[str, Any]:
        names = (spec.name for key in keys for spec in groups[key])
        return {name: values[name] for name in names if name in values}

    return ModelOptions(
        command_class(**select_values("output")),
        model_name,
        values.get("recipe"),
        select_values("data", "reading"),
        select_values("model", "training"),
    )


def build_config(model_name: str, recipe: str | None, settings: dict[str, Any]) -> ModelConfig:
    """`settings` over `recipe`, with the default seed resolved."""
    config = MODELS[model_name].recipes[recipe or "default"].but(**settings)
    return config.but(seed=config.training.get_seed())


def read_data(
    model_name: str, source: dict[str, Any], seed: int, saved_data: Dataset | None = None
) -> Dataset:
    """The data of `source`. If that is empty, a resumed run's `saved_data`."""
    data = read_source(source, seed) if saved_data is None or source else saved_data
    needs_social = MODELS[model_name].needs_social
    if needs_social and data.social is None:
        raise ValueError(f"{model_name} needs --social, a file of links between users")
    print_status(repr(data))
    print_notes(data.notes)
    if "social" in source and not needs_social:
        print_notes([f"{model_name} does not use --social"])
    return data
