"""Records of an earlier protocol revision: flags, recomputation and import."""

import gzip
import json
import shutil
from pathlib import Path

import fake_workflow
import numpy as np
import pytest
from dft import DATA_DIRECTORY
from typer.testing import CliRunner

import qcflow
from qcflow.cli import app
from qcflow.properties.columns import is_unreliable
from qcflow.properties.revisions import REVISIONS
from qcflow.recipe import load_recipe
from qcflow.record import PROTOCOL_REVISION, Failure, Provenance, Record
from qcflow.store.records import RecordStore

LAMBDA = load_recipe("lambda")
DATASET_0_2 = DATA_DIRECTORY / "release_0.2.0/dataset.jsonl.gz"
DATASET_0_3 = DATA_DIRECTORY / "release_0.3.0/dataset.jsonl.gz"
THIENOPYRAZINE = "c1cnc2cscc2n1"
SELENOPHENE = "Cc1cc[se]c1"


@pytest.fixture
def project_directory(tmp_path, monkeypatch):
    fake_workflow.patch_runner_in_process(monkeypatch)
    return Path(shutil.copytree(DATA_DIRECTORY / "release_0.2.0/project", tmp_path / "project"))


def get_row(project_directory, smiles):
    return qcflow.results(project_directory).set_index("canonical_smiles").loc[smiles]


def read_records(dataset_path):
    with gzip.open(dataset_path, "rt") as file:
        records = [Record.model_validate(json.loads(line)["record"]) for line in list(file)[1:]]
    return {record.smiles: record for record in records}


@pytest.mark.parametrize(
    ("versions", "expected"),
    [(["0.1.0"], 1), (["0.2.0"], 2), (["0.3.0"], 3), (["0.1.0", "0.3.0"], 1), ([], 3)],
)
def test_missing_revision_is_inferred_from_oldest_provenance(versions, expected):
    provenance = [
        Provenance(started="", engine="tuned", device="cpu", threads=1, versions={"qcflow": version})
        for version in versions
    ]
    record = Record(smiles="C", computed_smiles="C", recipe_key=LAMBDA.key)
    record.provenance += provenance
    assert Record.model_validate(record.model_dump()).protocol_revision == PROTOCOL_REVISION
    assert (
        Record.model_validate(record.model_dump(exclude={"protocol_revision"})).protocol_revision == expected
    )


def test_revision_3_matches_affected_records():
    [revision] = [revision for revision in REVISIONS if revision.number == 3]
    is_affected_by_smiles = {
        smiles: revision.can_affect(record, LAMBDA) for smiles, record in read_records(DATASET_0_2).items()
    }
    assert [is_affected_by_smiles[smiles] for smiles in (THIENOPYRAZINE, "Cc1cscc1O", "c1ccccc1")] == [
        True,
        True,
        False,
    ]


def test_stale_record_keeps_values_and_is_excluded_from_training(project_directory):
    row = get_row(project_directory, THIENOPYRAZINE)
    assert (row.status, round(row.lambda_h_ev, 3)) == ("done", 0.294)
    assert is_unreliable(row["flags"], "lambda_h_ev")
    assert not is_unreliable(get_row(project_directory, "c1ccccc1")["flags"], "lambda_h_ev")


def test_status_prints_command_that_recomputes_only_stale_records(project_directory):
    stale_smiles = set(
        qcflow.results(project_directory).query("flags.str.contains('stale')").canonical_smiles
    )
    status_counts = qcflow.status(project_directory)
    assert status_counts.rows[status_counts.cause.str.contains("stale")].sum() == len(stale_smiles) > 0
    output = CliRunner().invoke(app, ["status", str(project_directory)]).output
    CliRunner().invoke(app, output.partition("them again: qcflow ")[2].splitlines()[0])
    assert {call.split()[0] for call in fake_workflow.list_calls(project_directory)} == stale_smiles
    assert "stale" not in CliRunner().invoke(app, ["status", str(project_directory)]).output


def test_stale_record_is_kept_until_replacement_is_complete(project_directory, monkeypatch):
    record_store = RecordStore(project_directory, LAMBDA.key, THIENOPYRAZINE)
    old_content = record_store.record_path.read_bytes()
    record_store.save_checkpoint({"step": np.array(3)})
    compute_record = fake_workflow.compute_fake_record

    def compute_hole_then_interrupt(record_store, recipe, resources):
        assert record_store.load_checkpoint() == {}
        compute_record(record_store, load_recipe("lambda-hole"), resources)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(fake_workflow, "compute_fake_record", compute_hole_then_interrupt)
        with pytest.raises(KeyboardInterrupt):
            qcflow.run(THIENOPYRAZINE, project_directory, quiet=True)
    assert record_store.record_path.read_bytes() == old_content

    qcflow.run(THIENOPYRAZINE, project_directory, "lambda-hole", quiet=True)
    assert fake_workflow.list_calls(project_directory) == [
        f"{THIENOPYRAZINE} {part}" for part in ("neutral", "hole", "electron")
    ]
    assert record_store.load_record().protocol_revision == PROTOCOL_REVISION
    assert list(record_store.record_path.parent.glob(f"{record_store.record_path.stem}*")) == [
        record_store.record_path
    ]
    assert [path.read_bytes() for path in project_directory.glob("backup/records/*/*/*")] == [old_content]


@pytest.mark.parametrize(("smiles", "expected_status"), [("[SeH2]", "done"), ("C", "failed")])
def test_old_failure_is_retried_only_if_predicate_matches(project_directory, smiles, expected_status):
    failures = {"neutral": Failure(cause="memory", message="too large")}
    record = Record(
        protocol_revision=3, smiles=smiles, computed_smiles=smiles, recipe_key=LAMBDA.key, failures=failures
    )
    RecordStore(project_directory, LAMBDA.key, smiles).save_record(record)
    qcflow.run(smiles, project_directory, quiet=True)
    assert get_row(project_directory, smiles).status == expected_status


def test_valid_old_record_is_extended_under_current_revision(project_directory):
    qcflow.run("c1ccccc1", project_directory, "acceptor", quiet=True)
    assert len(fake_workflow.list_calls(project_directory)) == 1
    assert (
        RecordStore(project_directory, LAMBDA.key, "c1ccccc1").load_record().protocol_revision
        == PROTOCOL_REVISION
    )


@pytest.mark.parametrize("dataset_paths", [(DATASET_0_2, DATASET_0_3), (DATASET_0_3, DATASET_0_2)])
def test_import_prefers_newer_revision_in_either_order(tmp_path, dataset_paths):
    for dataset_path in dataset_paths:
        qcflow.import_dataset(dataset_path, tmp_path)
    assert get_row(tmp_path, THIENOPYRAZINE).lambda_h_ev == pytest.approx(0.459, abs=1e-3)
    assert RecordStore(tmp_path, LAMBDA.key, SELENOPHENE).load_record().protocol_revision == 3
    assert "stale" in get_row(tmp_path, SELENOPHENE)["flags"]


def test_import_keeps_valid_old_record_with_more_parts(project_directory):
    record_store = RecordStore(project_directory, LAMBDA.key, "c1ccccc1")
    expected = fake_workflow.compute_fake_record(record_store, load_recipe("acceptor"), None)
    qcflow.import_dataset(DATASET_0_3, project_directory)
    assert record_store.load_record() == expected


def test_protocol_revision_is_last_listed_revision():
    assert REVISIONS[-1].number == PROTOCOL_REVISION
