"""End-to-end tests of the program with a real cluster and DFT, on very small molecules."""

import subprocess
import sys

import ase.io
import pandas
import pytest


def run_cli(working_directory, *arguments):
    command = [sys.executable, "-m", "qcflow", *arguments]
    result = subprocess.run(command, cwd=working_directory, capture_output=True, text=True, timeout=600)
    assert "Traceback" not in result.stderr
    return result


def test_list_is_computed_rerun_and_exported(tmp_path):
    (tmp_path / "list.csv").write_text("id,smiles\n007,O\nformaldehyde,C=O\nsalt,[Na+].[Cl-]\n")
    run_arguments = ["run", "list.csv", "-o", "p", "--recipe", "lambda-stationary", "--workers", "1"]
    assert run_cli(tmp_path, *run_arguments).returncode == 1
    table = pandas.read_csv(tmp_path / "p/results.csv", dtype={"id": str}).set_index("id")
    assert table.status["formaldehyde"] == "done"
    assert table.status["salt"] == "rejected"
    assert table.lambda_h_ev["007"] > 0
    assert table.homo_ev["formaldehyde"] == pytest.approx(-7.0, abs=0.5)

    assert "Nothing to compute" in run_cli(tmp_path, *run_arguments).stderr

    assert run_cli(tmp_path, "export", "p", "out.extxyz").returncode == 0
    water = ase.io.read(tmp_path / "out.extxyz", 0)
    assert (water.info["id"], water.info["state"]) == ("007", "neutral")
    assert water.get_distance(0, 1) == pytest.approx(0.997, abs=0.01)


def test_scf_limit_fails_molecule_until_retry_with_higher_limit(tmp_path):
    (tmp_path / "one-cycle.toml").write_text(
        'carriers = ["hole"]\n[relaxation]\ncurvature = "none"\n[limits]\nscf_cycles = 1\n'
    )
    assert run_cli(tmp_path, "run", "O", "-o", "p", "--recipe", "one-cycle.toml").returncode == 1
    (row,) = pandas.read_csv(tmp_path / "p/results.csv").itertuples()
    assert row.status == "failed"
    assert pandas.isna(row.lambda_h_ev)

    assert run_cli(tmp_path, "retry", "p", "--cause", "scf", "--recipe", "lambda-stationary").returncode == 0
    (row,) = pandas.read_csv(tmp_path / "p/results.csv").itertuples()
    assert row.lambda_h_ev > 0
    assert pandas.isna(row.lambda_e_ev)
