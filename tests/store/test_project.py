import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import fake_workflow
import pytest

from qcflow.errors import InputError
from qcflow.recipe import Method, Recipe, Spectrum, load_recipe
from qcflow.store.project import Project
from qcflow.store.records import RecordStore
from qcflow.store.results import ProjectResults, read_results
from qcflow.store.results_writer import ResultsWriter, write_results

LAMBDA = load_recipe("lambda")
ACCEPTOR = load_recipe("acceptor")


@pytest.fixture
def project(tmp_path):
    return Project.open_or_create(tmp_path / "project")


def compute_record(project, smiles, recipe=LAMBDA):
    return fake_workflow.compute_fake_record(RecordStore(project.path, recipe.key, smiles), recipe, None)


@pytest.mark.parametrize("file_name", ["thesis.tex", "results.csv", "project.json"])
def test_non_empty_directory_is_rejected_and_unchanged(tmp_path, file_name):
    (tmp_path / file_name).write_text("{}")
    with pytest.raises(InputError, match="not a qcflow project"):
        Project.open_or_create(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(file_name, "{}")]
    with pytest.raises(InputError, match="is a file"):
        Project.open_or_create(tmp_path / file_name)


def test_new_project_may_contain_input_list_unless_name_is_reserved(tmp_path):
    (tmp_path / "results.csv").touch()
    with pytest.raises(InputError, match=r"results\.csv"):
        Project.open_or_create(tmp_path, [tmp_path / "results.csv"])
    list_path = (tmp_path / "results.csv").rename(tmp_path / "list.csv")
    assert Project.open_or_create(tmp_path, [list_path]).tables == []


def test_newer_format_and_corrupt_input_log_are_reported(project, row_factory):
    project.add_rows(LAMBDA, [row_factory("a", "C")])
    (entry_path,) = (project.path / "lists").iterdir()
    entry_path.write_text("{")
    with pytest.raises(InputError, match=f"{entry_path.name} is corrupt"):
        Project(project.path)
    index_path = project.path / "project.json"
    index_path.write_text(json.dumps(json.loads(index_path.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="newer qcflow"):
        Project(project.path)


def test_only_compatible_recipes_share_table(project, row_factory):
    tda_recipe = Recipe(name="acceptor", spectrum=Spectrum(tda=True))
    pbe0_recipe = Recipe(name="../Acceptor", method=Method(functional="pbe0"))
    file_names = [
        project.add_rows(recipe, [row_factory("a", "C")]).file_name
        for recipe in (LAMBDA, ACCEPTOR, tda_recipe, pbe0_recipe, LAMBDA)
    ]
    assert file_names == [
        "results.csv",
        "results.csv",
        "results-acceptor.csv",
        "results-acceptor-2.csv",
        "results.csv",
    ]
    assert project.get_table().combined_recipe == ACCEPTOR
    assert project.get_table("../Acceptor").combined_recipe == pbe0_recipe
    index = json.loads((project.path / "project.json").read_text())
    assert [table["file"] for table in index["tables"]] == list(dict.fromkeys(file_names))
    with pytest.raises(InputError, match="no results for"):
        project.get_table("lambda-stationary")


def test_new_table_does_not_overwrite_user_file(project, row_factory):
    project.add_rows(LAMBDA, [row_factory("a", "C")])
    (project.path / "results-lambda-stationary.csv").write_text("user data")
    with pytest.raises(InputError, match="would be overwritten"):
        project.add_rows(load_recipe("lambda-stationary"), [row_factory("a", "C")])


def test_spectrum_request_leaves_other_molecules_done(project, row_factory):
    project.add_rows(LAMBDA, [row_factory("a", "C"), row_factory("b", "O")])
    compute_record(project, "C")
    compute_record(project, "O")
    project.add_rows(ACCEPTOR, [row_factory("b", "O")])
    table = read_results(project.path)
    assert list(table.status) == ["done", "pending"]
    assert list(table.recipe) == ["lambda", "acceptor"]


def test_single_carrier_recipes_are_combined(project, row_factory):
    for carrier in ("electron", "hole"):
        project.add_rows(Recipe(name=carrier, carriers=[carrier]), [row_factory("a", "C")])
    assert project.get_table().requested_recipes["C"].carriers == ("hole", "electron")


def test_concurrent_runs_keep_all_rows(tmp_path, row_factory):
    def add_rows(run_number):
        Project.open_or_create(tmp_path).add_rows(
            LAMBDA, [row_factory("shared", "O"), row_factory(str(run_number), "C" * run_number)]
        )

    with ThreadPoolExecutor(8) as executor:
        list(executor.map(add_rows, range(1, 9)))
    assert sorted(read_results(tmp_path).id) == [*"12345678", "shared"]


def test_last_writer_includes_results_of_concurrent_run(project, row_factory):
    project.add_rows(LAMBDA, [row_factory("a", "C"), row_factory("b", "O")])
    first_results = ProjectResults(project)
    ResultsWriter(first_results).save_if_due()
    second_project = Project(project.path)
    second_project.add_rows(LAMBDA, [row_factory("c", "N")])
    compute_record(second_project, "O")
    compute_record(second_project, "N")
    write_results(ProjectResults(second_project))
    first_results.update_summary("C", compute_record(project, "C"))
    write_results(first_results)
    lines = first_results.path.read_text().splitlines()[1:]
    assert [line.split(",")[:3] for line in lines] == [
        ["a", "C", "done"],
        ["b", "O", "done"],
        ["c", "N", "done"],
    ]


def test_saving_results_does_not_reload_records(project, row_factory, monkeypatch):
    project.add_rows(LAMBDA, [row_factory("a", "C"), row_factory("b", "O")])
    compute_record(project, "C")
    results = ProjectResults(project)
    writer = ResultsWriter(results)
    assert b"b,O,pending" in results.to_csv()
    results.update_summary("O", compute_record(project, "O"))
    monkeypatch.setattr(RecordStore, "load_record", lambda store: pytest.fail("a record was reloaded"))
    writer.save_if_due()
    assert "b,O,done" in results.path.read_text()


def test_columns_are_ordered_typed_and_unique(project, row_factory):
    cells = {"Status": "new", "input_Status": "x", "homo_ev": "-5.2", "code": "007"}
    project.add_rows(LAMBDA, [row_factory("007", "C", **cells), row_factory("b", "O")])
    compute_record(project, "C")
    table = read_results(project.path)
    assert (
        ",".join(table.columns[:10])
        == "id,smiles,status,lambda_h_ev,lambda_e_ev,homo_ev,lumo_ev,gap_ev,flags,error"
    )
    assert table.iloc[0, -7:].to_dict() == {
        "canonical_smiles": "C",
        "level_of_theory": "b3lypg/3-21g*",
        "recipe": "lambda",
        "input_input_Status": "new",
        "input_Status": "x",
        "input_homo_ev": -5.2,
        "code": "007",
    }
    assert table.id[0] == "007"
    assert table.lambda_h_ev.tolist() == pytest.approx([0.272114, float("nan")], abs=1e-6, nan_ok=True)


def test_reading_results_loads_neither_pyscf_nor_dask(project, row_factory):
    project.add_rows(LAMBDA, [row_factory("a", "C")])
    script = "import sys, qcflow; qcflow.results(sys.argv[1]); print({'pyscf', 'dask'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script, project.path], text=True) == "set()\n"
