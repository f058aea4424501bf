"""An interrupted run repeats at most the step in progress, and gives the same results."""

import subprocess
import sys
import time

import numpy as np
import pytest
from dft import compute_test_record

from qcflow.engines.base import Engine
from qcflow.recipe import load_recipe
from qcflow.store.records import RecordStore


def dump_results(record):
    return record.model_dump(exclude={"provenance"})


def test_interruption_after_every_gradient_changes_no_result(tmp_path, monkeypatch):
    expected_record, _ = compute_test_record("C=O", tmp_path / "reference")  # the anion passes a saddle point
    compute_gradient = Engine.compute_gradient
    gradient_charges = []

    def interrupt_second_gradient(engine, scf_result):
        if engine.gradient_count:
            raise KeyboardInterrupt
        gradient_charges.append(scf_result.charge)
        return compute_gradient(engine, scf_result)

    monkeypatch.setattr(Engine, "compute_gradient", interrupt_second_gradient)
    for _ in range(100):
        try:
            resumed_record, _ = compute_test_record("C=O", tmp_path / "interrupted")
            break
        except KeyboardInterrupt:
            pass
    assert expected_record.ions["electron"].saddle_energies_eh
    assert len(gradient_charges) == expected_record.provenance[0].gradients
    assert dump_results(resumed_record) == dump_results(expected_record)


def test_truncated_checkpoint_is_ignored(tmp_path):
    record_store = RecordStore(tmp_path, load_recipe("lambda-hole").key, "O")
    record_store.save_checkpoint({"initial_positions": np.zeros((3, 3))})
    record_store.checkpoint_path.write_bytes(record_store.checkpoint_path.read_bytes()[:100])
    assert compute_test_record("O", tmp_path, "lambda-hole")[1]["status"] == "done"


def test_run_resumes_from_checkpoint_after_sigkill(tmp_path):
    recipe = load_recipe("lambda-stationary")
    smiles = "C=CC=O"
    record_store = RecordStore(tmp_path / "killed", recipe.key, smiles)
    command_prefix = [
        sys.executable,
        "-m",
        "qcflow",
        "run",
        smiles,
        "--recipe",
        recipe.name,
        "--threads=1",
        "-o",
    ]
    subprocess.run([*command_prefix, tmp_path / "reference"], check=True, capture_output=True)
    expected_record, expected = compute_test_record(smiles, tmp_path / "reference", recipe)
    command = [*command_prefix, record_store.project_directory]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while record_store.load_checkpoint().get("hole.relax.step_count", 0) < 2:
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()

    subprocess.run(command, check=True, capture_output=True)
    resumed_record, columns = compute_test_record(smiles, record_store.project_directory, recipe)
    assert columns == pytest.approx(expected, abs=1e-6)
    assert (
        0
        < resumed_record.provenance[-1].gradients
        <= expected_record.provenance[0].gradients - expected_record.neutral.steps - 2
    )
