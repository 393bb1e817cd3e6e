"""Models of a user's own: the guide, the registry, entry points, and runs without their class."""

import dataclasses
import importlib
import re
import shlex
import sys
import tomllib
import warnings
from pathlib import Path

import pytest
import torch
from small_runs import build_small_data, get_bits, interrupt_in
from support import assert_near

import hyperrec_kernels as hk
from hyperrec_kernels.cli import main
from hyperrec_kernels.models import MODELS, Model, ModelConfig, registry, setting

GUIDE = (Path(__file__).parents[2] / "docs" / "custom-models.md").read_text("utf-8")
CONFIG = ModelConfig(dim=4).but(epochs=3, min_steps=2, lr=0.05, device="cpu")


def get_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


def install_entry_points(directory, entry_points):
    """Write the metadata that pip would."""
    metadata = directory / "plugin-0.1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 0.1\n")
    lines = []
    for group, entries in entry_points.items():
        lines += [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines))
    importlib.invalidate_caches()


def unload_simgcl():
    sys.modules.pop("simgcl", None)
    MODELS.pop("simgcl", None)


@pytest.fixture(autouse=True)
def restored_registry():
    built_in = dict(MODELS)
    yield
    unload_simgcl()
    MODELS.clear()
    MODELS.update(built_in)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory on `sys.path` that holds the guide's simgcl.py."""
    (tmp_path / "simgcl.py").write_text(get_blocks("python")[0], "utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


class DropoutMF(Model):
    """It defines only its parameters and `forward`."""

    def __init__(self, interactions, config=None):
        super().__init__(interactions, config)
        self.users = torch.nn.Embedding(self.num_users, self.config.dim)
        self.items = torch.nn.Embedding(self.num_items, self.config.dim)
        self.dropout = torch.nn.Dropout(0.3)

    def forward(self):
        return self.dropout(self.users.weight), self.items.weight


def register_subclass(model_name, base=DropoutMF, **attributes):
    return hk.register_model(model_name)(type(model_name.title(), (base,), attributes))


def test_the_guides_python_example_trains_and_reloads(project):
    namespace = {}
    exec(get_blocks("python")[1], namespace)
    run, model, data = (namespace[name] for name in ("run", "model", "data"))
    assert all(map(torch.equal, model(), (run.users, run.items)))
    popular = hk.fit(hk.models.Popular(data.train), data)
    assert run.metrics["test"]["ndcg@20"] > popular.metrics["test"]["ndcg@20"]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "training on minibatches")
        exec(get_blocks("python")[2], namespace)
    assert namespace["run"].settings["training"]["whole_graph"]


def test_the_guides_commands_find_the_model_through_its_entry_point(project, capsys):
    (block,) = get_blocks("sh")
    install_command, *commands = (shlex.split(line)[1:] for line in block.splitlines())
    assert install_command[0] == "install"
    assert main(commands[0]) == 2
    install_entry_points(project, tomllib.loads(get_blocks("toml")[0])["project"]["entry-points"])
    for command in [*commands, ["train", "--resume", "runs/from-cli"]]:
        unload_simgcl()
        assert main(command) == 0, capsys.readouterr().err
        assert ("simgcl" in sys.modules) == (command[0] in ("train", "tune"))
    assert hk.load("runs/from-cli").settings["contrast_weight"] == 0.02


def test_a_run_serves_without_its_class_and_imports_nothing(project):
    install_entry_points(project, {registry.ENTRY_POINT_GROUP: {"simgcl": "simgcl"}})
    model_class, data = importlib.import_module("simgcl").SimGCL, build_small_data()
    config = model_class.recipes["default"].but(dim=4, epochs=1, device="cpu")
    expected = hk.fit(model_class(data.train, config), data, out="run")
    unload_simgcl()
    run = hk.load("run", device="cpu")
    assert run.recommend("1", 5) == expected.recommend("1", 5)
    assert run.evaluate() == expected.metrics
    with pytest.raises(ValueError, match=r"got 'simgcl'; import the module .* model="):
        _ = run.model
    assert "simgcl" not in sys.modules
    assert torch.equal(hk.load("run", device="cpu", model=model_class).model()[0], expected.users)
    with pytest.raises(ValueError, match="settings that MF lacks: contrast_weight, noise"):
        hk.load("run", model=hk.models.MF)
    with pytest.raises(TypeError, match=r"expected a subclass of hk\.models\.Model, got 'simgcl'"):
        hk.load("run", model="simgcl")


def test_a_broken_entry_point_leaves_the_other_models_usable(project):
    entries = {"missing": "no_such_module", "misnamed": "simgcl"}
    install_entry_points(project, {registry.ENTRY_POINT_GROUP: entries})
    with pytest.warns(UserWarning, match="the entry point") as caught:
        registry.load_entry_points()
    assert "failed: ModuleNotFoundError" in str(caught[0].message)
    assert "registers no model 'misnamed'" in str(caught[1].message)
    assert {"sht", "simgcl"} <= MODELS.keys()


def test_a_model_with_only_forward_resumes_exactly_and_is_saved_without_dropout(tmp_path):
    model_class, data = register_subclass("dropout"), build_small_data()

    def fit_model(**options):
        torch.manual_seed(0)
        return hk.fit(model_class(data.train, CONFIG), data, **options)

    expected = fit_model()
    assert expected.history[-1]["loss"] < expected.history[0]["loss"]
    assert torch.equal(expected.users, expected.weights["users.weight"])
    with pytest.raises(KeyboardInterrupt):
        fit_model(out=tmp_path, callback=interrupt_in(2))
    assert get_bits(fit_model(out=tmp_path, resume=True)) == get_bits(expected)
    assert torch.equal(hk.load(tmp_path, device="cpu").model()[0], expected.users)


def test_computing_the_tables_restores_each_modules_mode():
    model = DropoutMF(build_small_data().train)
    model.head.eval()
    assert torch.equal(model.compute_tables()[0], model.users.weight)
    assert (model.training, model.dropout.training, model.head.training) == (True, True, False)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("sht", {"solidity_weight": 0.0}), ("lightgcn", {}), ("hmgcn", {"curvature_k": 4.0})],
)
def test_overriding_the_forward_of_a_built_in_model_changes_its_loss(name, changes):
    class Flipped(MODELS[name]):
        is_flipped = False

        def forward(self):
            users, items = super().forward()
            return users.flip(0) if self.is_flipped else users, items

    data, config = build_small_data(), Flipped.recipes["default"].but(dim=4, **changes)
    graphs = data.train, *[data.social] * Flipped.needs_social
    parent, model = (cls(*graphs, config).eval() for cls in (MODELS[name], Flipped))
    model.load_state_dict(parent.state_dict())
    user_idx, *item_idx = torch.arange(8), torch.arange(8), torch.arange(8, 16)
    assert_near(model.loss(user_idx, *item_idx), parent.loss(user_idx, *item_idx))
    model.is_flipped = True
    flipped_idx = data.num_users - 1 - user_idx
    assert_near(model.loss(user_idx, *item_idx), parent.loss(flipped_idx, *item_idx))


def test_a_registered_subclass_of_sht_is_saved_as_itself(tmp_path):
    model_class, data = register_subclass("variant", hk.models.SHT), build_small_data()
    config = model_class.recipes["default"].but(dim=4, num_hyperedges=2, epochs=1, refit=False)
    hk.fit(model_class(data.train, config), data, out=tmp_path)
    run = hk.load(tmp_path)
    assert (run.model_name, type(run.model), hk.models.SHT.name) == ("variant", model_class, "sht")
    assert len(run.likeliest_noise(3)) == 3


def test_tables_of_the_wrong_shape_are_refused_before_training():
    class Swapped(DropoutMF):
        def forward(self):
            return super().forward()[::-1]

    data = build_small_data()
    with pytest.raises(ValueError, match=r"\(24, d\) and \(60, d\), got \(60, 4\) and \(24, 4\)"):
        hk.fit(Swapped(data.train, CONFIG), data)


@pytest.mark.parametrize("table_names", [("items",), ("users.weight", "items")])
def test_a_table_name_that_matches_no_tensor_is_refused(table_names):
    model_class = register_subclass("misnamed", table_names=table_names)
    data = build_small_data()
    with pytest.raises(ValueError, match=r"table_names must be one of .*weight, got 'items'"):
        hk.fit(model_class(data.train, CONFIG), data)


@dataclasses.dataclass(frozen=True)
class ShadowingConfig(ModelConfig):
    lr: float = setting(0.1, "also a training setting")


class UndecoratedConfig(ModelConfig):
    hops: int = setting(2, "not a field")


@pytest.mark.parametrize(
    ("name", "attributes", "message"),
    [
        ("sht", {}, r"already registered for hyperrec_kernels\.models\.sht\.SHT"),
        ("../up", {}, "name must be a lowercase letter"),
        ("new", {"name": "other"}, "already named 'other'"),
        ("new", {"__init__": lambda self, interactions, config, scale: None}, "config, scale"),
        ("new", {"needs_social": True}, r"New\(interactions, social, config\)"),
        ("new", {"recipes": {"paper": CONFIG}}, "must be a ModelConfig, got None"),
        ("new", {"recipes": {"default": CONFIG, "b": hk.models.SHTConfig()}}, "each of New"),
        ("new", {"recipes": {"default": ShadowingConfig()}}, "lr has the name of a TrainConfig"),
        ("new", {"recipes": {"default": UndecoratedConfig()}}, "must be decorated"),
    ],
)
def test_an_invalid_registration_is_refused(name, attributes, message):
    expected = dict(MODELS)
    with pytest.raises((TypeError, ValueError), match=message):
        register_subclass(name, **attributes)
    assert expected == MODELS


def test_a_class_that_is_defined_again_replaces_its_registration():
    first, second = register_subclass("cell"), register_subclass("cell")
    assert MODELS["cell"] is second is not first


def test_a_setting_with_the_name_of_another_flag_is_a_clear_error(capsys):
    @dataclasses.dataclass(frozen=True)
    class Config(ModelConfig):
        split: int = setting(2, "also a flag of the data")

    register_subclass("clashing", recipes={"default": Config()})
    assert main(["train", "clashing"]) == 1
    assert "clashing have the names of other flags: split" in capsys.readouterr().err


def test_a_setting_of_an_unsupported_type_is_refused():
    @dataclasses.dataclass(frozen=True)
    class Config(ModelConfig):
        widths: tuple = setting((1, 2), "a sequence")

    with pytest.raises(TypeError, match="widths must be annotated as bool, int, float or str"):
        Config()
