"""Projects and datasets that earlier releases saved. These files are never regenerated."""

import shutil

import pandas
import pytest
from dft import DATA_DIRECTORY

import qcflow

FORMAT_1_DIRECTORY = DATA_DIRECTORY / "format_1"


@pytest.mark.parametrize("source", ["project", "dataset"])
@pytest.mark.parametrize("release", ["format_1", "release_0.2.0", "release_0.3.0"])
def test_format_1_project_loads(tmp_path, release, source):
    release_directory = DATA_DIRECTORY / release
    if source == "project":
        actual = qcflow.results(shutil.copytree(release_directory / "project", tmp_path / "copy"))
    else:
        actual = qcflow.import_dataset(release_directory / "dataset.jsonl.gz", tmp_path / "copy")
    expected = pandas.read_csv(release_directory / "project/results.csv", dtype={"note": str})
    actual["flags"] = actual["flags"].str.replace("^stale;?", "", regex=True)
    for column_name, column in expected.items():
        if column.dtype.kind == "f":
            assert list(actual[column_name]) == pytest.approx(list(column), abs=1e-6, nan_ok=True), (
                column_name
            )
        else:
            assert list(actual[column_name].fillna("")) == list(column.fillna("")), column_name


def test_format_1_record_is_extended_on_current_energy_scale(tmp_path):
    project_directory = shutil.copytree(FORMAT_1_DIRECTORY / "project", tmp_path / "copy")
    extended_row = qcflow.run("C=S", project_directory, quiet=True).set_index("id").loc["thioformaldehyde"]
    recomputed_row = qcflow.run("C=S", tmp_path / "recomputed", quiet=True).iloc[0]
    assert extended_row.lambda_h_ev == pytest.approx(0.024056, abs=1e-6)
    assert extended_row.lambda_e_ev == pytest.approx(recomputed_row.lambda_e_ev, abs=1e-3)
