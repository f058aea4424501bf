"""Engine selection, and an engine that is registered from outside the package."""

import importlib
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pandas
import pytest

import qcflow
from qcflow.calculator import DftCalculator
from qcflow.engines import registry
from qcflow.engines.registry import get_engine_spec, make_engine, register_engine, resolve_engine
from qcflow.engines.xtb import XtbCalculator
from qcflow.errors import CalculationError, InputError
from qcflow.recipe import Method, Recipe
from qcflow.resources import Resources
from qcflow.store.records import MergingRecordStore, RecordStore
from qcflow.units import BOHR_ANGSTROM
from qcflow.utils import plugins
from qcflow.workflow.cost import estimate_core_seconds
from qcflow.workflow.molecule import compute_molecule

PLUGIN_RECIPE = Recipe(name="model", method=Method(engine="xtb-model"))
SMILES = ["C=O", "C=S"]
WATER_ATOMIC_NUMBERS = np.array([8, 1, 1])


@contextmanager
def load_plugin():
    """Import the plugin, and undo its registration on exit."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_engine_specs", dict(registry._engine_specs))
        patch.setattr(plugins, "_module_names", list(plugins._module_names))
        try:
            yield importlib.import_module("engine_plugin")
        finally:
            sys.modules.pop("engine_plugin", None)


@pytest.fixture
def plugin_module():
    with load_plugin() as module:
        yield module


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    """A project that worker processes computed with the plugin, which is unregistered afterwards."""
    directory = tmp_path_factory.mktemp("plugin") / "project"
    with load_plugin():
        qcflow.run(SMILES, directory, PLUGIN_RECIPE, workers=2, threads=1, device="cpu", quiet=True)
    return directory


def load_records(directory):
    return [RecordStore(directory, PLUGIN_RECIPE.key, smiles).load_record() for smiles in SMILES]


def test_workers_compute_with_plugin_engine(project_directory):
    assert list(qcflow.results(project_directory)["status"]) == ["done", "done"]
    assert PLUGIN_RECIPE.key != Recipe().key
    records = load_records(project_directory)
    assert [[entry.engine for entry in record.provenance] for record in records] == [["xtb-model"]] * 2
    cation = records[0].ions["hole"]
    positions = np.array(cation.positions_angstrom) / BOHR_ANGSTROM
    energy, gradient = XtbCalculator(np.array([6, 8, 1, 1]), charge=1).compute_energy_and_gradient(positions)
    assert cation.state.energy_eh == pytest.approx(energy, abs=1e-7)
    assert np.abs(gradient).max() < 1e-3


def test_concurrent_saves_preserve_both_parts(tmp_path, project_directory, plugin_module):
    neutral_record = load_records(project_directory)[0].model_copy(update={"ions": {}})
    RecordStore(tmp_path, PLUGIN_RECIPE.key, "C=O").save_record(neutral_record)

    def compute_carrier(carrier):
        recipe = PLUGIN_RECIPE.model_copy(update={"carriers": (carrier,)})
        compute_molecule(MergingRecordStore(tmp_path, recipe.key, "C=O"), recipe, Resources())

    compute_raw_gradient = plugin_module.ModelEngine.compute_raw_gradient

    def compute_electron_during_hole(engine, scf_result):
        plugin_module.ModelEngine.compute_raw_gradient = compute_raw_gradient
        compute_carrier("electron")
        return compute_raw_gradient(engine, scf_result)

    plugin_module.ModelEngine.compute_raw_gradient = compute_electron_during_hole
    compute_carrier("hole")
    record = load_records(tmp_path)[0]
    assert set(record.ions) == {"hole", "electron"}
    assert {entry.engine for entry in record.provenance} == {"xtb-model"}


def test_export_and_import_round_trip_without_plugin(tmp_path, project_directory, capsys):
    dataset_path = qcflow.export(project_directory, tmp_path / "dataset.jsonl.gz")
    table = qcflow.import_dataset(dataset_path, tmp_path / "copy")
    pandas.testing.assert_frame_equal(table, qcflow.results(project_directory))
    assert list(table["status"]) == ["done", "done"]
    assert load_records(tmp_path / "copy") == load_records(project_directory)
    assert "corrupt" not in capsys.readouterr().err


def test_run_without_plugin_is_rejected_and_modifies_no_file(project_directory):
    def read_files():
        return {path: path.read_bytes() for path in project_directory.rglob("*") if path.is_file()}

    expected = read_files()
    with pytest.raises(InputError, match="import the plugin"):
        qcflow.run(["CC"], project_directory, PLUGIN_RECIPE)
    with pytest.raises(InputError, match="import the plugin"):
        qcflow.retry(project_directory)
    assert read_files() == expected
    assert "engine_plugin" not in plugins.list_plugin_modules()


def test_unknown_engine_error_lists_valid_names(tmp_path):
    recipe_path = tmp_path / "recipe.toml"
    recipe_path.write_text("[method]\nengine = 'tunde'")
    message = "'tunde' is not one of: pyscf, tuned;"
    with pytest.raises(InputError, match=message):
        qcflow.check("C=O", recipe_path)
    with pytest.raises(InputError, match=message):
        qcflow.run("C=O", tmp_path / "project", recipe_path)
    with pytest.raises(InputError, match=message):
        DftCalculator(recipe_path)
    assert not (tmp_path / "project").exists()


def test_engine_spec_determines_devices_coverage_and_cost(plugin_module):
    method = PLUGIN_RECIPE.method
    assert resolve_engine(method, WATER_ATOMIC_NUMBERS, "cpu") is plugin_module.ModelEngine
    with pytest.raises(InputError, match="set device to cpu"):
        resolve_engine(method, WATER_ATOMIC_NUMBERS, "gpu")

    spec = replace(
        get_engine_spec("xtb-model"), supports_molecule=lambda _, atomic_numbers, __: 8 not in atomic_numbers
    )
    register_engine(replace(spec, name="no-oxygen"))
    register_engine(replace(spec, name="with-fallback", fallback="pyscf"))
    with pytest.raises(CalculationError, match="'no-oxygen' does not cover"):
        resolve_engine(Method(engine="no-oxygen"), WATER_ATOMIC_NUMBERS, "cpu")
    recipe = Recipe(method=Method(engine="with-fallback"))
    assert make_engine(WATER_ATOMIC_NUMBERS, recipe, Resources()).name == "pyscf"
    assert make_engine(np.array([1, 1]), recipe, Resources()).name == "xtb-model"

    tuned_seconds = estimate_core_seconds("O", 3, Recipe(), ["neutral"])
    assert estimate_core_seconds("O", 3, PLUGIN_RECIPE, ["neutral"]) == pytest.approx(0.01 * tuned_seconds)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "tuned"}, "already registered"),
        ({"name": "My Engine"}, "lower-case"),
        ({"name": "other", "fallback": "psi4"}, "fallback 'psi4'"),
        ({"name": "other", "factories": {}}, "no factories"),
    ],
)
def test_invalid_engine_spec_is_rejected(plugin_module, changes, message):
    with pytest.raises(ValueError, match=message):
        register_engine(replace(get_engine_spec("xtb-model"), **changes))


def test_pyscf_and_numba_imports_are_deferred():
    script = """
import sys
import qcflow.engines.base
qcflow.check("c1ccsc1")
assert not {"pyscf", "numba"} & set(sys.modules)
import qcflow.engines.tuned.auxbasis, qcflow.engines.tuned.coverage, qcflow.engines.tuned.grid_levels
import qcflow.engines.tuned.ks
assert "numba" not in sys.modules
import qcflow.workflow.molecule  # before it limits the thread pools of the loaded libraries
assert "qcflow.engines.tuned.engine" in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
