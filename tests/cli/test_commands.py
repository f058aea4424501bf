import csv
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import fake_workflow
import pytest
from typer.testing import CliRunner

from qcflow.cli import app

MOLECULES_CSV = "id,smiles,note\n007,O,=1+1\nbad,C1CC,[bold]x[/]\nethanol,OCC,-5.2\nagain,CCO,\n"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fake_workflow.patch_runner_in_process(monkeypatch)
    Path("list.csv").write_text(MOLECULES_CSV)
    return tmp_path


def run_cli(command, expected_exit_code=0):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == expected_exit_code, result.output
    return result.output


def read_column(name, file_name="results.csv"):
    with Path("p", file_name).open(newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


def list_calls():
    return fake_workflow.list_calls(Path("p"))


def snapshot_project_files():
    return {
        path: (path.stat().st_mtime_ns, path.read_bytes()) for path in Path("p").rglob("*") if path.is_file()
    }


def test_check_reports_every_verdict_and_writes_nothing():
    output = run_cli("check list.csv", 1)
    assert "same molecule as line 4" in output
    assert "4 rows: 2 molecules to compute, 1 duplicate, 1 rejected." in output
    assert "core-hours" in output
    assert "c1cc[se]c1" in run_cli("check c1cc[se]c1 O")
    assert [path.name for path in Path().iterdir()] == ["list.csv"]


def test_run_writes_row_per_input_row_and_computes_largest_first():
    run_cli("run list.csv -o p", 1)
    assert read_column("id") == ["007", "bad", "ethanol", "again"]
    assert read_column("status") == ["done", "rejected", "done", "done"]
    assert read_column("note") == ["'=1+1", "[bold]x[/]", "-5.2", ""]
    assert read_column("error")[1].startswith("line 3: not a valid SMILES")
    assert list_calls() == [
        f"{smiles} {part}" for smiles in ("CCO", "O") for part in ("neutral", "hole", "electron")
    ]


@pytest.mark.parametrize("source", ["list.csv", "p/results.csv"])
def test_repeated_run_changes_nothing_and_starts_no_cluster(source, monkeypatch):
    Path("list.csv").write_text(MOLECULES_CSV + "=id,N,\n,CC,\n")
    run_cli("run list.csv -o p", 1)
    expected_files = snapshot_project_files()
    monkeypatch.setattr("qcflow.cluster.local.start_local_cluster", None)
    assert "Nothing to compute" in run_cli(f"run {source} -o p", 1)
    assert snapshot_project_files() == expected_files


def test_corrected_and_extended_list_computes_only_new_molecules():
    run_cli("run list.csv -o p", 1)
    Path("list.csv").write_text(MOLECULES_CSV.replace("bad,C1CC,", "new,N,\nbad,C1CC1,"))
    run_cli("run list.csv -o p")
    assert read_column("id") == ["007", "new", "bad", "ethanol", "again"]
    assert {call.split()[0] for call in list_calls()[6:]} == {"N", "C1CC1"}


def test_exit_code_depends_only_on_current_list():
    run_cli("run list.csv -o p", 1)
    run_cli("run N -o p")
    assert len(read_column("id")) == 5


def test_spectrum_columns_are_added_to_same_table_and_persist():
    run_cli("run O -o p")
    run_cli("run O -o p --recipe acceptor")
    assert [call[:10] for call in list_calls()[3:]] == ["O spectrum"]
    expected_csv = Path("p/results.csv").read_text()
    run_cli("run O -o p")
    assert Path("p/results.csv").read_text() == expected_csv
    assert read_column("recipe") == ["acceptor"]


def test_different_method_writes_separate_table():
    run_cli("run O N -o p")
    expected_csv = Path("p/results.csv").read_text()
    assert "results-lambda-stationary.csv" in run_cli("run O -o p --recipe lambda-stationary")
    assert Path("p/results.csv").read_text() == expected_csv
    assert read_column("status", "results-lambda-stationary.csv") == ["done"]
    assert "--recipe lambda-stationary" in run_cli("status p")
    assert "1 row," in run_cli("status p --recipe lambda-stationary")
    run_cli("export p out.csv --recipe lambda-stationary")
    assert Path("out.csv").read_text() == Path("p/results-lambda-stationary.csv").read_text()


def test_retry_filters_by_cause_and_applies_new_limits(monkeypatch):
    fake_workflow.set_faults(monkeypatch, {"O neutral": "scf once", "N electron": "needs 500 steps"})
    assert "qcflow retry p" in run_cli("run O N -o p", 1)
    assert "Nothing to compute" in run_cli("run O N -o p", 1)
    assert read_column("status") == ["failed", "partial"]
    assert "partial  1     optimisation" in run_cli("status p")
    run_cli("retry p --cause scf")
    assert read_column("status") == ["done", "partial"]
    run_cli("retry p", 1)
    Path("more-steps.toml").write_text("[limits]\nsteps = 500\n")
    run_cli("retry p --recipe more-steps.toml --workers 1")
    assert read_column("status") == ["done", "done"]
    assert list_calls().count("N hole") == 1


def test_moved_project_is_not_recomputed():
    run_cli("run O -o old")
    shutil.move("old", "p")
    assert "Nothing to compute" in run_cli("run O -o p")


def test_control_characters_in_output_are_escaped():
    Path("list.csv").write_text("id,smiles\n[red]a\x1b[2Jb,O\n")
    assert "[red]a\\x1b[2Jb" in run_cli("run list.csv -o p")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run absent.csv -o p", "no such file"),
        ("run list.csv -o list.csv", "is a file"),
        ("run list.csv -o p --recipe absent", "neither a file nor"),
        ("run list.csv -o p --workers 0", "--workers"),
        ("run list.csv -o p --smiles-column absent", "absent"),
        ("run list.csv -o p --device tpu", "not a device"),
        ("run list.csv -o p --scheduler list.csv --workers 2", "has its own workers"),
        ("submit list.csv -o p --cluster absent", "neither a file nor one of: cpu, gpu"),
        ("retry p --cluster cpu --workers 2", "takes the resources from the profile"),
        ("cancel p", "not a qcflow project"),
        ("status p", "not a qcflow project"),
        ("retry p --cause unknown", "not a cause"),
    ],
)
def test_invalid_input_prints_error_and_creates_no_project(command, message):
    assert message in run_cli(command, 2)
    assert not Path("p").exists()


def test_full_disk_prints_error_and_leaves_molecule_pending(monkeypatch):
    fake_workflow.set_faults(monkeypatch, {"O hole": "full disk"})
    assert "Error: No space left on device" in run_cli("run O -o p", 1)
    assert read_column("status") == ["pending"]


def test_dry_run_prints_every_script_and_writes_nothing():
    output = run_cli("submit list.csv -o p --cluster mixed --dry-run")
    assert output.count("#!/usr/bin/env bash") == 5
    assert "#SBATCH --gres=gpu:1" in output
    assert not Path("p").exists()


def test_doctor_reports_resources_and_missing_gpu_reason(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setattr("qcflow.cluster.gpus.find_spec", lambda name: None)
    output = run_cli("doctor")
    assert "1 worker, with 1 thread" in output
    assert "GPU4PySCF is not installed" in output


def test_list_validation_imports_no_heavy_library():
    script = "import sys, qcflow.runners.operations"
    script += "; from qcflow.recipe import Recipe; from qcflow.runners.molecule_input import MoleculeList"
    script += "; MoleculeList('list.csv').validate_rows(Recipe())"
    script += "; print({'pandas', 'pyscf', 'dask'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_version_matches_pyproject():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    output = subprocess.check_output([sys.executable, "-m", "qcflow", "--version"], text=True)
    assert output == f"qcflow {project['version']}\n"


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "qcflow", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "export" in result.stdout
    assert not imported_modules & {"numpy", "pandas", "rdkit", "pyscf", "dask", "pydantic"}
