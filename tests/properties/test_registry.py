"""Registration and end-to-end use of a property defined outside the package."""

import importlib
import json
import os
import shutil
import sys
from contextlib import contextmanager
from dataclasses import replace

import ase.io
import numpy as np
import pandas
import pytest
from scipy.spatial.distance import pdist

import qcflow
from qcflow.errors import InputError
from qcflow.properties import registry
from qcflow.properties.columns import build_result_columns, is_unreliable
from qcflow.properties.registry import get_part_spec, has_part, list_parts, register_part, set_part_result
from qcflow.recipe import Limits, Recipe
from qcflow.record import Failure
from qcflow.store.cache import compute_formulas_key
from qcflow.store.records import MergingRecordStore, RecordStore
from qcflow.utils import plugins
from qcflow.workflow import registry as workflow_registry
from qcflow.workflow.cost import estimate_core_seconds

SMILES = "O"
COLUMN = "gyration_radius_angstrom"
# The PySCF engine needs no compilation.
RECIPE = Recipe(
    name="gyration",
    carriers=("hole",),
    method={"engine": "pyscf", "basis": "sto-3g"},
    relaxation={"curvature": "none"},
)


@contextmanager
def load_plugin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_specs", dict(registry._specs))
        patch.setattr(workflow_registry, "_calculations", dict(workflow_registry._calculations))
        patch.setattr(plugins, "_module_names", list(plugins.list_plugin_modules()))
        try:
            yield importlib.import_module("gyration_plugin")
        finally:
            sys.modules.pop("gyration_plugin", None)


@pytest.fixture
def plugin():
    with load_plugin() as module:
        yield module


@pytest.fixture(scope="module")
def computed_project_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugin") / "project"
    with load_plugin():
        qcflow.run(SMILES, directory, RECIPE, workers=1, threads=1, device="cpu", quiet=True)
    return directory


@pytest.fixture
def project_directory(computed_project_directory, tmp_path):
    return shutil.copytree(computed_project_directory, tmp_path / "project")


def load_record(project_directory):
    return RecordStore(project_directory, RECIPE.key, SMILES).load_record()


def test_worker_computes_plugin_columns_and_flags(project_directory, plugin):
    record = load_record(project_directory)
    # For three atoms, the radius of gyration is a third of the norm of their distances.
    expected_radius = np.linalg.norm(pdist(record.neutral.positions_angstrom)) / 3
    assert record.plugin_results["gyration"]["pid"] != os.getpid()
    for table in (pandas.read_csv(project_directory / "results.csv"), qcflow.results(project_directory)):
        [row] = table.to_dict("records")
        assert row["status"] == "done"
        assert row[COLUMN] == pytest.approx(expected_radius, abs=1e-4)
        assert row["flags"].split(";")[-1] == "compact"


def test_exports_have_plugin_columns(project_directory, plugin, tmp_path):
    expected = pytest.approx(qcflow.results(project_directory)[COLUMN][0])
    assert (
        pandas.read_parquet(qcflow.export(project_directory, tmp_path / "t.parquet"))[COLUMN][0] == expected
    )
    assert ase.io.read(qcflow.export(project_directory, tmp_path / "t.extxyz")).info[COLUMN] == expected


def test_results_file_as_input_does_not_duplicate_plugin_columns(project_directory, plugin, tmp_path):
    input_path = qcflow.export(project_directory, tmp_path / "input.csv")
    expected_columns = list(qcflow.results(project_directory))
    assert list(qcflow.run(input_path, project_directory, RECIPE, quiet=True)) == expected_columns


def test_plugin_failure_is_reported_and_retried(project_directory, plugin):
    record = load_record(project_directory)
    expected_radius = record.plugin_results.pop("gyration")["radius_angstrom"]
    RecordStore(project_directory, RECIPE.key, SMILES).save_record(record)
    limited_recipe = RECIPE.model_copy(update={"limits": Limits(steps=plugin.MIN_STEP_LIMIT - 1)})
    table = qcflow.run(SMILES, project_directory, limited_recipe, workers=1, device="cpu", quiet=True)
    assert (table.status[0], table.error[0]) == ("partial", "gyration: step limit too low")
    assert np.isnan(table[COLUMN][0])

    table = qcflow.retry(project_directory, RECIPE, workers=1, device="cpu", quiet=True)
    assert (table.status[0], table.error[0], table[COLUMN][0]) == ("done", "", expected_radius)


@pytest.mark.parametrize("parts", [("gyration", "hole"), ("hole", "gyration")])
def test_concurrent_saves_merge_without_plugin(project_directory, parts):
    expected = load_record(project_directory)
    results = registry.collect_part_results(expected)
    failures = {"gyration": Failure(cause="crash", message="earlier attempt")}
    neutral_record = expected.model_copy(update={"ions": {}, "plugin_results": {}, "failures": failures})
    RecordStore(project_directory, RECIPE.key, SMILES).save_record(neutral_record)
    stores = [MergingRecordStore(project_directory, RECIPE.key, SMILES) for _ in parts]
    records = [store.load_record() for store in stores]
    for store, record, part in zip(stores, records, parts, strict=True):
        set_part_result(record, part, results[part])
        store.save_record(record)
    assert load_record(project_directory) == expected


def test_project_loads_without_plugin(project_directory):
    table = qcflow.results(project_directory)
    assert table.status[0] == "done"
    assert COLUMN not in table
    assert "compact" not in table["flags"][0]
    assert "gyration" in load_record(project_directory).plugin_results


def test_export_and_import_preserve_result_without_plugin(project_directory, tmp_path):
    output_directory = tmp_path / "imported"
    qcflow.import_dataset(qcflow.export(project_directory, tmp_path / "dataset.jsonl"), output_directory)
    assert load_record(output_directory) == load_record(project_directory)
    with load_plugin():
        table = qcflow.results(output_directory)
        assert table[COLUMN][0] > 0
        pandas.testing.assert_frame_equal(table, qcflow.results(project_directory))


def test_import_adds_plugin_result_to_existing_record(project_directory, plugin, tmp_path):
    dataset_path = qcflow.export(project_directory, tmp_path / "dataset.jsonl")
    expected = load_record(project_directory)
    RecordStore(project_directory, RECIPE.key, SMILES).save_record(
        expected.model_copy(update={"plugin_results": {}})
    )
    assert qcflow.results(project_directory).status[0] == "pending"
    assert qcflow.import_dataset(dataset_path, project_directory).status[0] == "done"
    assert load_record(project_directory) == expected


def test_empty_plugin_results_are_not_serialised(project_directory):
    record = load_record(project_directory)
    assert "plugin_results" in json.loads(record.model_dump_json())
    record.plugin_results.clear()
    assert "plugin_results" not in json.loads(record.model_dump_json())
    assert "plugin_results" not in record.model_dump()


def test_unknown_part_raises(project_directory):
    with pytest.raises(InputError, match="unknown part 'gyration'"):
        has_part(load_record(project_directory), "gyration")
    with pytest.raises(InputError, match="unknown part 'gyration'"):
        workflow_registry.compute_part("gyration", None, None, None, None)
    with pytest.raises(InputError, match="unknown part 'gyration'"):
        workflow_registry.register_calculation("gyration", load_record)


def test_registration_changes_parts_cost_flags_and_cache_key():
    original_key = compute_formulas_key()
    with load_plugin():
        assert list_parts(RECIPE) == ["neutral", "hole", "gyration"]
        assert list_parts(Recipe()) == ["neutral", "hole", "electron"]
        assert (
            0
            < estimate_core_seconds("O", 3, RECIPE, ["gyration"])
            < estimate_core_seconds("O", 3, RECIPE, ["neutral"])
        )
        assert is_unreliable("compact", COLUMN)
        assert not is_unreliable("compact", "homo_ev")
        assert compute_formulas_key() != original_key
    assert compute_formulas_key() == original_key
    assert "gyration_plugin" not in plugins.list_plugin_modules()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "already registered"),
        ({"name": "hole"}, "already registered"),
        ({"name": "t1-energy"}, "lower-case letters"),
        ({"name": "other", "record_field": "ions"}, "record_field"),
    ],
)
def test_invalid_spec_is_rejected(plugin, changes, message):
    with pytest.raises(ValueError, match=message):
        register_part(replace(get_part_spec("gyration"), **changes))


@pytest.mark.parametrize(
    ("name", "message"),
    [("neutral", "reserved"), ("gyration-key", "settings key"), ("gyration", "already has a calculation")],
)
def test_invalid_calculation_name_is_rejected(plugin, name, message):
    with pytest.raises(ValueError, match=message):
        workflow_registry.register_calculation(name, plugin.compute_gyration)


def test_duplicate_column_raises(plugin):
    register_part(replace(get_part_spec("gyration"), name="other"))
    with pytest.raises(InputError, match=f"redefines the column '{COLUMN}'"):
        build_result_columns(None, RECIPE)


def test_missing_calculation_and_non_finite_result_raise(plugin):
    register_part(replace(get_part_spec("gyration"), name="other"))
    with pytest.raises(InputError, match="has no calculation"):
        workflow_registry.compute_part("other", None, None, None, None)
    workflow_registry.register_calculation("other", lambda *arguments: float("nan"))
    with pytest.raises(ValueError, match="not finite JSON"):
        workflow_registry.compute_part("other", None, None, None, None)


def test_submit_rejects_registered_plugin_before_writing(plugin, tmp_path):
    with pytest.raises(InputError, match=r"cannot load the registered plugins \(.*gyration_plugin"):
        qcflow.submit(SMILES, tmp_path / "project", RECIPE, cluster="local")
    assert not (tmp_path / "project").exists()
