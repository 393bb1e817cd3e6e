"""The registry in which `fit`, `load` and the command line look up models by name."""

import dataclasses
import inspect
import re
import warnings
from collections.abc import Callable
from importlib import metadata

from hyperrec_kernels.models.base import Model
from hyperrec_kernels.models.config import ModelConfig, TrainConfig

ENTRY_POINT_GROUP = "hyperrec_kernels.models"
MODELS: dict[str, type[Model]] = {}


def register_model[M: type[Model]](name: str) -> Callable[[M], M]:
    """A class decorator that registers a subclass of `Model` under `name`.

    Its runs can then be saved, and rebuilt by any process that has imported the class.
    """
    if not isinstance(name, str):
        raise TypeError(f'name must be a string, as in @register_model("name"), got {name!r}')
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise ValueError(
            f"name must be a lowercase letter, then letters, digits, _ or -, got {name!r}"
        )

    def register(model_class: M) -> M:
        check_model_class(model_class)
        # A notebook cell or a reloaded module may define the same class again.
        path = get_class_path(model_class)
        if (owner := get_class_path(MODELS.get(name, model_class))) != path:
            raise ValueError(f"the model name {name!r} is already registered for {owner}")
        if vars(model_class).get("name", name) != name:
            raise ValueError(f"{path} is already named {model_class.name!r}, got {name!r}")
        model_class.name = name
        if "title" not in vars(model_class):
            model_class.title = (model_class.__doc__ or name).strip().partition("\n")[0]
        MODELS[name] = model_class
        return model_class

    return register


def load_entry_points() -> None:
    """Import the modules that installed packages list in `ENTRY_POINT_GROUP`.

    One that fails gives a warning, so that the other models stay usable.
    """
    for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
        label = f"the entry point {entry_point.name} = {entry_point.value}"
        try:
            entry_point.load()
        except Exception as error:
            warnings.warn(f"{label} failed: {type(error).__name__}: {error}", stacklevel=2)
        else:
            if entry_point.name not in MODELS:
                warnings.warn(f"{label} registers no model {entry_point.name!r}", stacklevel=2)


def get_class_path(model_class: type) -> str:
    return f"{model_class.__module__}.{model_class.__qualname__}"


def check_model_class(model_class: type[Model]) -> None:
    """Raise unless a run's graphs and settings suffice to construct `model_class`."""
    if not (isinstance(model_class, type) and issubclass(model_class, Model)):
        raise TypeError(f"expected a subclass of hk.models.Model, got {model_class!r}")
    if mismatch := describe_constructor_mismatch(model_class):
        raise TypeError(f"a run is rebuilt as {mismatch}; move the others into the config")
    name, default = model_class.__name__, model_class.recipes.get("default")
    if not isinstance(default, ModelConfig):
        raise TypeError(f'{name}.recipes["default"] must be a ModelConfig, got {default!r}')
    config_class = type(default)
    if any(type(recipe) is not config_class for recipe in model_class.recipes.values()):
        raise TypeError(f"each of {name}.recipes must be a {config_class.__name__}")
    if "__dataclass_fields__" not in vars(config_class):
        raise TypeError(f"{config_class.__name__} must be decorated with @dataclass(frozen=True)")
    training_names = {item.name for item in dataclasses.fields(TrainConfig)}
    for item in dataclasses.fields(config_class):
        if item.name in training_names:
            raise ValueError(
                f"{config_class.__name__}.{item.name} has the name of a TrainConfig setting; "
                "rename it, or set it in `training`"
            )


def describe_constructor_mismatch(model_class: type[Model]) -> str | None:
    """None if the constructor takes exactly the graphs and the config, and else the difference."""
    parameters = inspect.signature(model_class).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    expected = ["interactions", *["social"] * model_class.needs_social, "config"]
    names_after_graphs = [p.name for p in named[len(expected) - 1 :]]
    is_variadic = len(named) < len(parameters)
    accepts_config = names_after_graphs == ["config"] or (not names_after_graphs and is_variadic)
    if accepts_config and all(p.kind != p.KEYWORD_ONLY for p in named):
        return None
    return (
        f"{model_class.__name__}({', '.join(expected)}), but its parameters are "
        f"({', '.join(p.name for p in parameters)})"
    )
