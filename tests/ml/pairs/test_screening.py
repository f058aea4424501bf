from pathlib import Path

import fake_workflow
import numpy as np
import pandas
import pytest
from devices import ACCEPTORS, DONORS, build_descriptor_table, build_device_table, compute_efficiency
from typer.testing import CliRunner

import qcflow
from qcflow import ml
from qcflow.cli import app
from qcflow.errors import InputError
from qcflow.recipe import Method, Recipe, Spectrum
from qcflow.store.records import RecordStore
from qcflow.units import HARTREE_EV

CANDIDATE_SMILES = ["O=C1C=CC(=O)O1", "N#CC#N", "O=CC=O", "O=C1C=CC(=O)C=C1", "N#CC=CC#N"]
ORBITAL_DESCRIPTORS = ["donor_homo_ev", "acceptor_lumo_ev"]
TRAIN_OPTIONS = {"params": {"gamma_descriptors": 1e-3, "alpha": 1e-5}, "quiet": True}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    devices = ml.load_devices(build_device_table(), "PCE", families="kind", descriptors=ORBITAL_DESCRIPTORS)
    output_directory = tmp_path_factory.mktemp("pair_model")
    ml.train_pairs(devices, output_directory, **TRAIN_OPTIONS)
    return output_directory


def build_table_at_other_level(smiles):
    table = build_descriptor_table(smiles).assign(level_of_theory="hf/sto-3g")
    return table.assign(lumo_ev=1.5 * table["lumo_ev"] + 4, homo_ev=table["homo_ev"] - 2)


def test_candidates_are_ranked_by_true_efficiency(model_directory):
    table = ml.screen(model_directory, build_descriptor_table(CANDIDATE_SMILES), "D2")
    expected_pce = compute_efficiency(build_descriptor_table(DONORS)["homo_ev"][1], table["lumo_ev"])
    assert list(table["rank"]) == [1, 2, 3, 4, 5] and expected_pce.is_monotonic_decreasing
    np.testing.assert_allclose(table["PCE_pred"], expected_pce, atol=0.05)
    assert expected_pce.between(table["PCE_low"], table["PCE_high"]).all()
    assert list(table["above_median"] == "yes") == list(expected_pce > build_device_table()["PCE"].median())
    assert set(table["calibration"]) == {"same level"}


def test_donor_is_resolved_by_id_smiles_line_or_computed_table(model_directory):
    candidates = build_descriptor_table(CANDIDATE_SMILES)
    expected = ml.screen(model_directory, candidates, "d2")["PCE_pred"]
    computed_donor = build_descriptor_table(["o1cccc1"]).assign(id="new_donor")
    for ranking in (
        ml.screen(model_directory, candidates, "o1cccc1"),
        ml.screen(model_directory, candidates, "line:13"),
        ml.screen(model_directory, candidates, "new_donor", donors=computed_donor),
        ml.screen(model_directory, pandas.concat([candidates, computed_donor]), "new_donor")[:-1],
    ):
        np.testing.assert_allclose(ranking["PCE_pred"], expected)


def test_fingerprint_model_needs_only_smiles():
    devices = ml.load_devices(build_device_table()[["donor_smiles", "acceptor_smiles", "PCE"]], "PCE")
    model = ml.train_pairs(
        devices, model="pair-knn", scheme=ml.Scheme("loo-interpolation", folds=2), trials=0
    )
    candidates = pandas.DataFrame({"smiles": ["N#CC=C", "C1CC"]})
    table = ml.screen(model, candidates, DONORS[0], max_lumo=np.inf, min_sum_f=0, keep_known=True)
    assert table["PCE_pred"][0] == pytest.approx(devices.y[0])  # the pair is training device 0
    assert "valid SMILES" in table["left_out"][1]


def test_every_row_has_rank_or_exclusion_reason(model_directory, tmp_path):
    candidates = build_descriptor_table(
        [*CANDIDATE_SMILES, "c1ccc2nsnc2c1", "C=CC#N", "C1=CC(=O)OC1=O", "C", "CC"]
    ).assign(note="=1+1", flags="")
    candidates.loc[0, "lumo_ev"] = -9
    candidates.loc[1, "lumo_ev"] = -2
    candidates.loc[2, "sum_f"] = 0.1
    candidates.loc[3, "lumo_ev"] = np.nan
    candidates.loc[4, "flags"] = "imaginary_mode"
    candidates.loc[8, "smiles"] = "C1CC"
    table = ml.screen(model_directory, candidates, "D1", tmp_path / "ranked.csv")
    assert list(table["left_out"]) == [
        *("", "", "LUMO above -2.85 eV", "sum_f below 0.8", "no lumo_ev", "lumo_ev is flagged as unreliable"),
        *("in a known family", "in the device table", "a repeat of an earlier row"),
        "not a neutral closed-shell molecule, or not a valid SMILES",
    ]
    assert table["PCE_pred"].notna().sum() == 2
    assert table.set_index("smiles")["outside_range"][CANDIDATE_SMILES[0]] == "acceptor_lumo_ev"
    assert set(pandas.read_csv(tmp_path / "ranked.csv")["note"]) == {"'=1+1"}
    unfiltered_ranking = ml.screen(
        model_directory, candidates, "D1", max_lumo=np.inf, min_sum_f=0, keep_known=True
    )
    assert unfiltered_ranking["rank"].max() == 6
    assert ml.screen(model_directory, candidates, "D1", max_lumo=-20)["rank"].isna().all()


def test_other_level_is_rejected_or_marked_uncalibrated(model_directory):
    candidates = build_table_at_other_level([*CANDIDATE_SMILES, *list(ACCEPTORS)[:4]])
    with pytest.raises(InputError, match=r"acceptor_lumo_ev, from 'hf/sto-3g'.*4 of the 5"):
        ml.screen(model_directory, candidates, "D1")
    table = ml.screen(model_directory, candidates, "D1", uncalibrated=True, max_lumo=0)
    assert set(table["calibration"]) == {"uncalibrated"}
    assert table["PCE_pred"].notna().sum() == 5 and table["PCE_low"].isna().all()


def test_unstated_levels_are_not_comparable():
    devices = ml.load_devices(build_device_table().drop(columns="level_of_theory"), "PCE", families="kind")
    with pytest.raises(InputError, match="not stated"):
        ml.screen(
            ml.train_pairs(devices, **TRAIN_OPTIONS),
            build_descriptor_table(CANDIDATE_SMILES).drop(columns="level_of_theory"),
            "D1",
        )


def test_reference_calibrates_only_correlated_levels(model_directory):
    reference = build_table_at_other_level(ACCEPTORS)
    table = ml.screen(
        model_directory, build_table_at_other_level(CANDIDATE_SMILES), "D1", reference=reference
    )
    np.testing.assert_allclose(
        table["PCE_pred"],
        ml.screen(model_directory, build_descriptor_table(CANDIDATE_SMILES), "D1")["PCE_pred"],
    )
    with pytest.raises(InputError, match="disagree on 12"):
        ml.screen(
            model_directory,
            build_table_at_other_level(CANDIDATE_SMILES),
            "D1",
            reference=reference.assign(lumo_ev=-reference["lumo_ev"]),
        )


def screen_at_two_levels(project_directory, recipes, donors, acceptors, candidates):
    """Train on the orbital energies of `recipes[0]`, and return the ranked `candidates` of each recipe."""
    for recipe in recipes:
        qcflow.run([*donors, *acceptors, *candidates], project_directory, recipe, workers=1, quiet=True)
    results = qcflow.results(project_directory, recipes[0]).set_index("smiles")
    table = pandas.MultiIndex.from_product(
        [donors, acceptors], names=["donor_smiles", "acceptor_smiles"]
    ).to_frame(index=False)
    table["PCE"] = compute_efficiency(
        table["donor_smiles"].map(results["homo_ev"]), table["acceptor_smiles"].map(results["lumo_ev"])
    )
    devices = ml.load_devices(
        table, "PCE", computed=project_directory, recipe=recipes[0].name, descriptors=ORBITAL_DESCRIPTORS
    )
    model = ml.train_pairs(devices, **TRAIN_OPTIONS)
    return [
        ml.screen(model, project_directory, donors[0], recipe=recipe.name, max_lumo=np.inf, min_sum_f=0)
        .dropna(subset="rank")
        .set_index("smiles")
        .loc[candidates]
        for recipe in recipes
    ]


def test_descriptors_are_calibrated_between_project_recipes(tmp_path, monkeypatch):
    def save_synthetic_record(record_store, record):
        descriptors = build_descriptor_table([record.smiles]).iloc[0]
        lumo = (
            descriptors["lumo_ev"]
            if record.recipe_key == recipes[0].key
            else 1.2 * descriptors["lumo_ev"] + 2
        )
        record.neutral.frontier_orbitals_eh[1:3] = [
            descriptors["homo_ev"] / HARTREE_EV - 0.1,
            lumo / HARTREE_EV,
        ]
        return original_save_record(record_store, record)

    recipes = [Recipe(name="a", spectrum=Spectrum()), Recipe(name="b", method=Method(basis="6-31g*"))]
    original_save_record = RecordStore.save_record
    fake_workflow.patch_runner_in_process(monkeypatch)
    monkeypatch.setattr(RecordStore, "save_record", save_synthetic_record)
    same_level_ranking, other_level_ranking = screen_at_two_levels(
        tmp_path / "p", recipes, DONORS[:2], list(ACCEPTORS)[:5], CANDIDATE_SMILES[:2]
    )
    assert set(same_level_ranking["calibration"]) == {"same level"}
    assert set(other_level_ranking["calibration"]) == {"calibrated"}
    assert (other_level_ranking["input_lumo_ev"].astype(float) - same_level_ranking["lumo_ev"]).min() > 1
    np.testing.assert_allclose(other_level_ranking["PCE_pred"], same_level_ranking["PCE_pred"], atol=1e-4)


@pytest.mark.slow
def test_calibration_reduces_lumo_error_between_basis_sets(tmp_path):
    recipe_options = {"carriers": ["hole"], "relaxation": {"curvature": "none"}}
    recipes = [Recipe(name=name, method=Method(basis=name), **recipe_options) for name in ("3-21g", "sto-3g")]
    acceptors = ["C=O", "C#N", "C=S", "N#CC#N", "O=CC=O"]
    same_level_ranking, other_level_ranking = screen_at_two_levels(
        tmp_path / "p", recipes, ["C=C", "C#C"], acceptors, ["C=CC#N", "C=CC=O"]
    )
    uncalibrated_errors = (
        other_level_ranking["input_lumo_ev"].astype(float) - same_level_ranking["lumo_ev"]
    ).abs()
    calibrated_errors = (other_level_ranking["lumo_ev"] - same_level_ranking["lumo_ev"]).abs()
    assert (calibrated_errors < uncalibrated_errors / 3).all()


def test_screen_cli_ranks_candidates(tmp_path, monkeypatch):
    def run_command(command_line, expected_exit_code=0):
        result = CliRunner().invoke(app, command_line.split(), catch_exceptions=False)
        assert result.exit_code == expected_exit_code, result.output
        return result.output

    monkeypatch.chdir(tmp_path)
    build_device_table().to_csv("devices.csv", index=False)
    build_descriptor_table([*CANDIDATE_SMILES, "c1ccc2nsnc2c1"]).to_csv("candidates.csv", index=False)
    run_command(
        "train devices.csv --target PCE --model pair-svr --features both "
        "--trials 5 --folds 2 -o m --workers 1"
    )
    assert "Ranked 5 of 6. Left out: 1 in a known family." in run_command(
        "screen m candidates.csv --donor D1 -o out.csv"
    )
    assert "Ranked 4 of 6" in run_command(
        "screen m candidates.csv --donor D1 -o out.csv --known-families CN=C#N"
    )
    assert pandas.read_csv("out.csv")["rank"].max() == 4
    Path("no_descriptors.smi").write_text("CCO\n")
    for command_line, message in [
        ("m candidates.csv --donor D9", "no donor 'D9'"),
        ("m no_descriptors.smi --donor D1", "has no column lumo_ev"),
        ("m candidates.csv --donor D1 -o candidates.csv", "is an input"),
        ("m candidates.csv --donor D1 -o devices.csv", "pass --overwrite"),
        ("m candidates.csv --donor D1 --known-families scaffold", "NAME=SMARTS"),
        (". candidates.csv --donor D1", "is not a model"),
    ]:
        assert message in run_command(f"screen {command_line}", 2)


def test_descriptors_of_other_recipe_require_calibration(tmp_path):
    devices = ml.load_devices(build_device_table().assign(recipe="acceptor"), "PCE")
    ml.train_pairs(devices, tmp_path, **TRAIN_OPTIONS)
    same_protocol_table = build_descriptor_table(CANDIDATE_SMILES).assign(recipe="lambda")
    other_protocol_table = build_descriptor_table(CANDIDATE_SMILES).assign(recipe="lambda-stationary")
    assert set(ml.screen(tmp_path, same_protocol_table, "D1")["calibration"]) == {"same level"}
    with pytest.raises(InputError, match=r"lambda-stationary.*recipe acceptor"):
        ml.screen(tmp_path, other_protocol_table, "D1")
    mixed_table = pandas.concat([same_protocol_table, other_protocol_table])
    with pytest.raises(InputError, match=r"'lambda'.*'lambda-stationary'.*--recipe"):
        ml.screen(tmp_path, mixed_table, "D1")
    ranking = ml.screen(tmp_path, mixed_table, "D1", recipe="lambda")
    assert (ranking["left_out"] == "of another recipe").sum() == len(CANDIDATE_SMILES)


def test_flags_and_outliers_apply_to_pair_tables(model_directory):
    ranking = ml.screen(
        model_directory, build_descriptor_table(CANDIDATE_SMILES).assign(Flags="Small_gap"), "D1"
    )
    assert set(ranking["left_out"]) == {"lumo_ev is flagged as unreliable"}
    table = build_device_table()
    table.loc[3, "PCE"] = -999
    with pytest.raises(InputError, match="line 4: PCE is -999"):
        ml.load_devices(table, "PCE")
