from pathlib import Path

import fake_workflow
import pandas
import pytest
from typer.testing import CliRunner

import qcflow
from qcflow import ml
from qcflow.cli.app import app
from qcflow.errors import InputError
from qcflow.loop import run_loop, suggest
from qcflow.record import Provenance

PROJECT_DIRECTORY = Path("project")


@pytest.fixture(autouse=True)
def pool(library, tmp_path, monkeypatch):
    """A pool whose fake records have the library's label as λh, and a run time of 60 s on two threads."""
    monkeypatch.chdir(tmp_path)
    fake_workflow.patch_runner_in_process(monkeypatch)
    pool = library.head(70)
    pool[["smiles"]].to_csv("pool.csv", index=False)
    labels = dict(zip(pool["smiles"], pool["hole"], strict=True))
    add_fake_result = fake_workflow._add_fake_result

    def add_labelled_result(record, part):
        add_fake_result(record, part)
        if part == "hole":
            ion = record.ions[part]
            ion.vertical.energy_eh = ion.state.energy_eh + labels[record.smiles] / 27.2114
            ion.neutral.energy_eh = record.neutral.state.energy_eh
            provenance = Provenance(started="", engine="", device="cpu", threads=2, versions={}, seconds=60)
            record.provenance.append(provenance)

    monkeypatch.setattr(fake_workflow, "_add_fake_result", add_labelled_result)
    return pool


def run_test_loop(batch_size, **options):
    return run_loop(
        "pool.csv", PROJECT_DIRECTORY, batch_size, **{"recipe": "lambda-hole", "quiet": True} | options
    )


def invoke_cli(command_line, expected_exit_code=0):
    result = CliRunner().invoke(app, command_line.split(), catch_exceptions=False)
    assert result.exit_code == expected_exit_code, result.output
    return result.output


def test_loop_on_new_project_finds_lowest_lambda(pool, monkeypatch):
    base_command = "loop pool.csv -o project --workers 1"
    assert "selected by structure" in invoke_cli(f"{base_command} -n 32 --rounds 1 --recipe lambda-hole")
    assert "The model is in project/loop/model" in invoke_cli(f"{base_command} -n 5 --rounds 2 --goal low")
    table = qcflow.results(PROJECT_DIRECTORY)
    rounds = pandas.read_csv("project/loop/rounds.csv")
    assert list(rounds["done"]) == [32, 5] and set(table["recipe"]) == {"lambda-hole"}
    assert table["lambda_h_ev"].min() == pytest.approx(pool["hole"].min(), abs=1e-4)
    errors = (table["lambda_h_ev"] - table["lambda_h_ev_pred"]).abs().dropna()
    assert rounds["lambda_h_ev_mae"][1] == pytest.approx(errors.mean(), abs=1e-5)
    assert len(ml.load_model("project/loop/model").calibrated_model.smiles) == 37

    output = invoke_cli("suggest project/loop/model pool.csv -n 50 -o next.csv --exclude project --workers 1")
    assert "Selected 33 molecules, which exhausts the pool" in output

    with pytest.raises(InputError, match="is a round of a loop"):
        suggest("project/loop/model", "pool.csv", 1, "project/loop/round-001.csv")

    # A repeated call neither computes nor trains, but replaces a corrupt model.
    calls = fake_workflow.list_calls(PROJECT_DIRECTORY)
    with monkeypatch.context() as patch:
        patch.delattr(ml, "train")
        assert len(run_test_loop(5, rounds=2)) == 2
    Path("project/loop/model/arrays.npz").write_bytes(b"an earlier model's")
    run_test_loop(5, rounds=2)
    assert ml.load_model("project/loop/model").targets == ["lambda_h_ev"]
    assert fake_workflow.list_calls(PROJECT_DIRECTORY) == calls


@pytest.mark.parametrize("interrupt_point", ["before registration", "during DFT"])
def test_resumed_loop_matches_uninterrupted_loop(monkeypatch, interrupt_point):
    expected = run_loop("pool.csv", "uninterrupted", 3, rounds=3, recipe="lambda-hole", quiet=True)

    def make_interrupting_wrapper(function, call_count):
        calls = iter(range(call_count))

        def call_or_interrupt(*arguments):
            if next(calls, None) is None:
                raise KeyboardInterrupt
            return function(*arguments)

        return call_or_interrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if interrupt_point == "during DFT":
            patch.setattr(
                fake_workflow,
                "compute_fake_record",
                make_interrupting_wrapper(fake_workflow.compute_fake_record, 4),
            )
        else:
            patch.setattr(
                qcflow.runners.runner,
                "register_molecules",
                make_interrupting_wrapper(qcflow.runners.runner.register_molecules, 1),
            )
        run_test_loop(3, rounds=3)
    assert (qcflow.results(PROJECT_DIRECTORY)["status"] == "done").sum() < 6
    pandas.testing.assert_frame_equal(run_test_loop(3, rounds=3), expected)
    assert sorted(fake_workflow.list_calls(PROJECT_DIRECTORY)) == sorted(
        fake_workflow.list_calls(Path("uninterrupted"))
    )


def test_budget_counts_measured_time_across_calls():
    rounds = run_test_loop(3, core_hours=0.25)
    assert list(rounds["core_hours"]) == pytest.approx(list(rounds["molecules"] / 30))
    assert 0.15 < rounds["core_hours"].sum() <= 0.27
    pandas.testing.assert_frame_equal(run_test_loop(3, core_hours=0.25), rounds)
    assert run_loop("pool.csv", "tiny-budget", 3, core_hours=1e-6, quiet=True).empty


def test_failed_molecules_are_not_reselected_and_exhausted_pool_ends_loop(pool, monkeypatch):
    pool[["smiles"]].head(5).to_csv("pool.csv", index=False)
    fake_workflow.set_faults(monkeypatch, {f"{smiles} neutral": "scf" for smiles in pool["smiles"][:4]})
    output = invoke_cli(
        "loop pool.csv -o project -n 2 --rounds 9 --recipe lambda-hole --workers 1", expected_exit_code=1
    )
    assert "The pool is exhausted" in output and "too few labels" in output
    assert len(fake_workflow.list_calls(PROJECT_DIRECTORY)) == 4 + 2


def test_additional_data_trains_model_for_first_round(library):
    training_table = library[40:80].rename(columns={"hole": "lambda_h_ev"})
    training_table.to_csv("unstated.csv", index=False)
    with pytest.raises(InputError, match=r"level_of_theory of unstated\.csv is not stated"):
        run_test_loop(2, rounds=1, data="unstated.csv")
    training_table.assign(level_of_theory="B3LYP/3-21G(d)").to_csv("earlier.csv", index=False)
    assert run_test_loop(2, rounds=1, data="earlier.csv", goal="low")["lambda_h_ev_mae"][0] < 0.1
    assert not set(qcflow.results(PROJECT_DIRECTORY)["smiles"]) & set(training_table["smiles"])


def test_loop_preserves_input_cells_and_recipe():
    Path("pool.csv").write_text("id,smiles,=note\n=1+1,c1ccsc1,007\n")
    run_test_loop(1, rounds=1)
    assert qcflow.results(PROJECT_DIRECTORY)[["id", "=note"]].to_numpy().tolist() == [["=1+1", "007"]]
    with pytest.raises(InputError, match="began with the recipe 'lambda-hole'"):
        run_test_loop(1, rounds=2, recipe="lambda-stationary")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounds": None}, "pass --rounds, --core-hours or both"),
        ({"core_hours": float("nan")}, "core_hours must be a number above 0"),
        ({"targets": "lambda_e_ev"}, "'lambda-hole' does not compute 'lambda_e_ev'"),
        ({"goal": "low", "recipe": "lambda"}, "give --target lambda_h_ev or lambda_e_ev"),
        ({"features": "typo"}, "unknown features"),
    ],
)
def test_invalid_options_are_rejected_before_project_is_created(options, message):
    with pytest.raises(InputError, match=message):
        run_test_loop(2, **{"rounds": 1} | options)
    assert not PROJECT_DIRECTORY.exists()
