from pathlib import Path

import ase.io
import pandas

import qcflow

DATASET_DIRECTORY = Path(__file__).parents[1] / "datasets"


def test_bundled_dataset_is_consistent_and_needs_no_computation(tmp_path, monkeypatch):
    qcflow.import_dataset(DATASET_DIRECTORY / "records.jsonl.gz", tmp_path / "project")
    monkeypatch.delattr("qcflow.runners.runner.Runner._run_on_cluster")
    actual = qcflow.run(DATASET_DIRECTORY / "molecules.csv", tmp_path / "project", quiet=True)
    expected = pandas.read_csv(DATASET_DIRECTORY / "results.csv")
    column_names = ["id", "lambda_h_ev", "lambda_e_ev", "homo_ev", "lumo_ev"]
    pandas.testing.assert_frame_equal(
        actual[column_names], expected[column_names], atol=1e-6, check_dtype=False
    )
    assert list(actual["flags"]) == list(expected["flags"].fillna(""))
    assert len(expected[column_names].dropna()) >= 200
    expected_geometry_count = expected[["homo_ev", "lambda_h_ev", "lambda_e_ev"]].count().sum()
    assert len(ase.io.read(DATASET_DIRECTORY / "geometries.extxyz", ":")) == expected_geometry_count
