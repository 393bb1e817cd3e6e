"""Resolves the models of a comparison, such as "sht:paper:dim=64", to classes and configs."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from hyperrec_kernels._core import checks
from hyperrec_kernels.models import MODELS, Model
from hyperrec_kernels.models.config import ModelConfig
from hyperrec_kernels.models.registry import check_model_class, load_entry_points
from hyperrec_kernels.runs.plans import flatten_settings

ModelSpec = str | type[Model] | tuple[str | type[Model], ModelConfig]
Candidate = tuple[type[Model], ModelConfig]


def resolve_model_specs(
    specs: Iterable[ModelSpec] | Mapping[str, ModelSpec], settings: Mapping[str, Any]
) -> dict[str, Candidate]:
    """The class and the config of each model, by its label. Repeated labels are numbered."""
    if isinstance(specs, str | type) or not isinstance(specs, Iterable):
        raise TypeError(f"models must be a list or a mapping of models, got {specs!r}")
    if isinstance(specs, Mapping):
        candidates = {str(label): _resolve_spec(spec, settings) for label, spec in specs.items()}
    else:
        candidates = {}
        for position, spec in enumerate(specs, 1):
            candidate, model = _resolve_spec(spec, settings), _split_spec(spec)[0]
            label = model if isinstance(model, str) else vars(model).get("name", model.__name__)
            candidates[f"{label} ({position})" if label in candidates else label] = candidate
    if not candidates:
        raise ValueError("models must hold at least one model, got none")
    return candidates


def _split_spec(spec: ModelSpec) -> tuple[str | type[Model], ModelConfig | None]:
    if not isinstance(spec, tuple):
        return spec, None
    if len(spec) != 2:
        raise ValueError(f"a tuple in models must be a model and its config, got {spec!r}")
    return spec


def _resolve_spec(spec: ModelSpec, settings: Mapping[str, Any]) -> Candidate:
    model, config = _split_spec(spec)
    name, *options = model.split(":") if isinstance(model, str) else [""]
    if isinstance(model, str):
        if name not in MODELS:
            load_entry_points()
        checks.check_choice("a model's name", name, MODELS)
        model = MODELS[name]
    check_model_class(model)
    recipe = options.pop(0) if options and "=" not in options[0] and config is None else "default"
    checks.check_choice(f"the recipe of {name}", recipe, model.recipes)
    if config is None:
        config = _apply_settings(model, model.recipes[recipe], settings)
    elif not isinstance(config, expected := type(model.recipes["default"])):
        actual = type(config).__name__
        raise TypeError(
            f"the config of {model.__name__} must be a {expected.__name__}, got {actual}"
        )
    return model, _apply_settings(model, config, dict(map(_parse_setting, options)))


def _parse_setting(text: str) -> tuple[str, Any]:
    """The value of NAME=VALUE is a number, a boolean or null if it reads as one, or else text."""
    name, separator, value = text.partition("=")
    if not separator:
        raise ValueError(f"a model's setting must have the form NAME=VALUE, got {text!r}")
    try:
        return name.replace("-", "_"), json.loads(value.lower())
    except ValueError:
        return name.replace("-", "_"), value


def _apply_settings(
    model_class: type[Model], config: ModelConfig, settings: Mapping[str, Any]
) -> ModelConfig:
    current = flatten_settings(dataclasses.asdict(config))
    if unknown := sorted(settings.keys() - current.keys()):
        raise ValueError(f"{model_class.__name__} has no setting {', '.join(unknown)}")
    return config.but(**settings)
