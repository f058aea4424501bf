"""Project files under concurrent runs, killed processes and outdated caches."""

import json
import os
import time
from dataclasses import replace

import fake_workflow
import numpy as np
import pytest

from qcflow.cli import output
from qcflow.properties.registry import list_missing_parts
from qcflow.recipe import load_recipe
from qcflow.record import Failure
from qcflow.store import results as results_module
from qcflow.store.project import Project
from qcflow.store.records import MergingRecordStore, RecordStore
from qcflow.store.results import ProjectResults, get_project_status
from qcflow.store.results_writer import ResultsWriter, write_results
from qcflow.store.status import read_cached_status
from qcflow.utils.progress import ProgressSnapshot

LAMBDA = load_recipe("lambda")
ACCEPTOR = load_recipe("acceptor")
HOLE = LAMBDA.model_copy(update={"carriers": ("hole",)})


@pytest.fixture
def project(tmp_path, row_factory):
    project = Project.open_or_create(tmp_path / "project")
    project.add_rows(LAMBDA, [row_factory("a", "C"), row_factory("b", "O")])
    return project


def create_record_store(project, smiles="C", store_class=RecordStore):
    return store_class(project.path, LAMBDA.key, smiles)


def get_status_counts(project):
    return {status: row_count for status, _, row_count in get_project_status(project.path).status_counts}


def test_concurrent_save_keeps_parts_of_other_run(project):
    fake_workflow.compute_fake_record(create_record_store(project), HOLE, None)
    merging_store = create_record_store(project, store_class=MergingRecordStore)
    record = merging_store.load_record()
    fake_workflow.compute_fake_record(create_record_store(project), ACCEPTOR, None)
    record.failures["electron"] = Failure(cause="scf", message="not converged")
    record.spectra["other_key"] = next(iter(create_record_store(project).load_record().spectra.values()))
    merging_store.save_record(record)
    merging_store.save_record(record)
    stored_record = create_record_store(project).load_record()
    assert (
        list_missing_parts(stored_record, ACCEPTOR),
        stored_record.failures,
        len(stored_record.spectra),
    ) == ([], {}, 2)


def test_parts_of_different_neutrals_are_not_merged(project):
    merging_store = create_record_store(project, store_class=MergingRecordStore)
    merging_store.load_record()
    record = fake_workflow.compute_fake_record(create_record_store(project), HOLE, None)
    record.neutral.positions_angstrom[0][0] += 0.5
    record.ions = {"electron": record.ions["hole"]}
    merging_store.save_record(record)
    assert list(create_record_store(project).load_record().ions) == ["hole"]


def test_truncated_checkpoint_loads_empty_or_intact(project):
    record_store = create_record_store(project)
    record_store.save_checkpoint({"positions": np.arange(30.0)})
    content = record_store.checkpoint_path.read_bytes()
    for length in range(0, len(content), 7):
        for padding in (b"", bytes(len(content) - length)):
            record_store.checkpoint_path.write_bytes(content[:length] + padding)
            arrays = record_store.load_checkpoint()
            assert arrays == {} or np.array_equal(arrays["positions"], np.arange(30.0))


def test_only_stale_temporary_files_are_removed(project):
    fake_workflow.compute_fake_record(create_record_store(project), LAMBDA, None)
    stale_path, recent_path = (
        create_record_store(project).record_path.with_name(f".tmp-{name}.npz") for name in ("stale", "recent")
    )
    stale_path.touch()
    recent_path.touch()
    for path in (stale_path, create_record_store(project).record_path):
        os.utime(path, (0, 0))
    project.remove_temporary_files()
    assert set(stale_path.parent.iterdir()) == {recent_path, create_record_store(project).record_path}


def test_summary_cache_reloads_only_changed_records(project, monkeypatch):
    fake_workflow.compute_fake_record(create_record_store(project, "C"), LAMBDA, None)
    fake_workflow.compute_fake_record(create_record_store(project, "O"), HOLE, None)
    write_results(ProjectResults(project))
    fake_workflow.compute_fake_record(create_record_store(project, "O"), LAMBDA, None)
    loaded_smiles = []
    load_record = RecordStore.load_record
    monkeypatch.setattr(
        RecordStore, "load_record", lambda store: loaded_smiles.append(store.smiles) or load_record(store)
    )
    csv_from_cache = ProjectResults(project).to_csv()
    assert loaded_smiles == ["O"]
    monkeypatch.setattr("qcflow.store.cache.compute_formulas_key", lambda: "upgraded")
    assert ProjectResults(project).to_csv() == csv_from_cache
    assert loaded_smiles == ["O", "C", "O"]


def test_status_cache_is_used_until_input_log_or_record_changes(project, monkeypatch, row_factory):
    fake_workflow.compute_fake_record(create_record_store(project), LAMBDA, None)
    # The mtime resolution is too coarse for this test.
    os.utime(create_record_store(project).record_path.parent, (0, 0))
    write_results(ProjectResults(project))
    with monkeypatch.context() as patch:
        patch.setattr(results_module, "Project", None)
        assert get_status_counts(project) == {"done": 1, "pending": 1}
    create_record_store(project).record_path.unlink()
    assert get_status_counts(project) == {"pending": 2}
    write_results(ProjectResults(project))
    project.add_rows(LAMBDA, [row_factory("c", "N")])
    assert get_status_counts(project) == {"pending": 3}


def test_truncated_cache_files_are_ignored(project):
    fake_workflow.compute_fake_record(create_record_store(project), LAMBDA, None)
    write_results(ProjectResults(project))
    for path in (project.path / ".cache").iterdir():
        path.write_bytes(path.read_bytes()[:50])
    assert get_status_counts(project) == {"done": 1, "pending": 1}


def test_status_shows_progress_only_until_heartbeat_expires(project, capsys, monkeypatch):
    monkeypatch.setattr(results_module, "_MAX_RESCANNED_ROWS", 0)
    snapshot = ProgressSnapshot(
        time.time(),
        finished_count=5,
        total_count=20,
        elapsed_seconds=1800,
        remaining_seconds=5400,
        worker_count=3,
    )
    ResultsWriter(ProjectResults(project)).save_if_due(snapshot)
    output.print_status(project.path, get_project_status(project.path))
    assert "5 of 20 in 30 min, 10.0 an hour, about 1 h 30 min left" in capsys.readouterr().out
    ResultsWriter(ProjectResults(project)).save_if_due(replace(snapshot, timestamp=time.time() - 600))
    fake_workflow.compute_fake_record(create_record_store(project), LAMBDA, None)
    assert get_project_status(project.path).progress is None
    assert get_status_counts(project) == {"done": 1, "pending": 1}


@pytest.mark.parametrize("section", ["status", "progress"])
def test_status_cache_with_other_field_names_is_ignored(project, section):
    ResultsWriter(ProjectResults(project)).save_if_due(ProgressSnapshot(time.time(), 0, 2, 1.0, None, 1))
    assert read_cached_status(project.path, "results.csv") is not None
    cache_path = project.path / ".cache" / "results.csv.overview.json"
    content = json.loads(cache_path.read_text())
    content[section]["renamed_field"] = content[section].pop(next(iter(content[section])))
    cache_path.write_text(json.dumps(content))
    assert read_cached_status(project.path, "results.csv") is None
    assert get_status_counts(project) == {"pending": 2}
