import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest

from qcflow import ml
from qcflow.errors import InputError
from qcflow.ml.models.scaling import FeatureScaler
from qcflow.ml.training.intervals import ConformalInterval

FAST_OPTIONS = {"model": "linear", "features": "1.1", "quiet": True}


def test_default_model_is_scored_with_two_baselines(model):
    errors = model.scores.pivot(index="target", columns="model", values="mae")
    assert list(errors.columns) == ["default", "linear baseline", "mean baseline"]
    assert (errors["default"] < 0.5 * errors["mean baseline"]).all()
    held_out = model.held_out
    assert len(held_out) == 20
    assert errors.loc["hole", "default"] == pytest.approx(
        (held_out["hole"] - held_out["hole_pred"]).abs().mean()
    )
    assert held_out["similarity"].max() < 1
    assert len(model.calibrated_model.smiles) == 100


def test_duplicate_rows_do_not_leak_shuffled_labels(library):
    shuffled_table = library.head(200).assign(
        hole=np.random.default_rng(0).permutation(library["hole"][:200])
    )
    # Splitting a molecule's two rows between training and test sets would leak its label.
    scores = ml.train(pandas.concat([shuffled_table, shuffled_table]), "hole", refit=False, quiet=True).scores
    model_scores, _, baseline_scores = scores.to_dict("records")
    assert model_scores["r2"] < 0.05
    assert model_scores["mae"] > 0.95 * baseline_scores["mae"]


@pytest.mark.parametrize("options", [{}, {"model": "svm-rbf", "features": "1.3", "search": ml.Search(3)}])
def test_fitting_excludes_test_rows(table, options, monkeypatch):
    fitted_smiles = set()
    original_from_features = FeatureScaler.from_features
    monkeypatch.setattr(
        FeatureScaler,
        "from_features",
        lambda features, *args: (
            fitted_smiles.update(features.smiles) or original_from_features(features, *args)
        ),
    )
    expected = ml.train(table, "hole", refit=False, quiet=True, **options).held_out
    assert fitted_smiles == set(table["smiles"]) - set(expected["smiles"])

    table.loc[table["smiles"].isin(expected["smiles"]), "hole"] *= -1
    actual = ml.train(table, "hole", refit=False, quiet=True, **options).held_out
    pandas.testing.assert_frame_equal(expected.drop(columns="hole"), actual.drop(columns="hole"))


def test_intervals_cover_90_percent_at_low_and_high_similarity():
    rng = np.random.default_rng(0)
    similarity = rng.uniform(0.1, 1, 22_000)
    y_pred = rng.normal(size=22_000)
    disagreement = np.zeros(22_000)
    y = y_pred + (rng.exponential(size=22_000) - 0.7) * np.exp(-2 * similarity)
    interval = ConformalInterval.from_predictions(
        y[:2000], y_pred[:2000], disagreement[:2000], similarity[:2000]
    )
    low, high = interval.compute_bounds(y_pred, disagreement, similarity)
    is_covered = ((low <= y) & (y <= high))[2000:]
    for is_in_band in (similarity[2000:] < 0.4, similarity[2000:] > 0.7):
        assert 0.87 < is_covered[is_in_band].mean() < 0.93


def test_intervals_cover_new_molecules_and_widen_for_dissimilar_molecules(library):
    model = ml.train(library.head(250), "hole", quiet=True)
    predictions = ml.predict(model, library[250:650])
    assert (
        0.85
        < predictions["hole"].astype(float).between(predictions["hole_low"], predictions["hole_high"]).mean()
        < 0.98
    )
    [dissimilar_row] = ml.predict(model, "O=S1(=O)CCC2(CC1)OP(Br)O2").itertuples()
    assert (
        dissimilar_row.hole_high - dissimilar_row.hole_low
        > 3 * (predictions["hole_high"] - predictions["hole_low"]).median()
    )


def test_training_requires_30_molecules_and_varying_labels(table):
    assert np.isfinite(ml.train(table.head(30), "hole", quiet=True).scores["mae"]).all()
    with pytest.raises(InputError, match="only 29 molecules, and at least 30"):
        ml.train(table.head(29), "hole")
    with pytest.raises(InputError, match="must not be constant"):
        ml.train(table.assign(hole=1.0), "hole")


def test_group_column_implies_group_split(table):
    model = ml.train(ml.load_data(table, "hole", group="core"), **FAST_OPTIONS)
    is_test_row = table["smiles"].isin(model.held_out["smiles"])
    assert not set(table["core"][is_test_row]) & set(table["core"][~is_test_row])
    with pytest.raises(InputError, match="requires a group column"):
        ml.train(table, "hole", split="group", **FAST_OPTIONS)


def test_saved_model_records_provenance_and_loads_without_pickle(model, table, monkeypatch):
    manifest = json.loads((model.model_directory / "model.json").read_text())
    assert manifest["about"]["data_sha256"] == ml.load_data(table, ["hole", "level"]).sha256
    assert {"rdkit", "lightgbm", "qcflow"} <= manifest["about"]["versions"].keys()
    assert {"pi", "morgan"} <= manifest["block_versions"].keys()
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(f"pickle.{name}")
    loaded_model = ml.load_model(model.model_directory)
    monkeypatch.undo()
    pandas.testing.assert_frame_equal(loaded_model.held_out, model.held_out)
    pandas.testing.assert_frame_equal(ml.predict(loaded_model, table[:5]), ml.predict(model, table[:5]))


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ('"format_version": 2', '"format_version": 3', "later qcflow"),
        ('"pi": 1', '"pi": 0', "pi features differently"),
        ('"class": "Warp"', '"class": "Popen"', "damaged"),
        ('"arrays_sha256": "', '"arrays_sha256": "0', "not the one that was saved"),
        ("{", "", "damaged"),
    ],
)
def test_corrupt_or_incompatible_model_is_rejected(model, tmp_path, old_text, new_text, message):
    manifest_path = shutil.copytree(model.model_directory, tmp_path / "m") / "model.json"
    manifest_path.write_text(manifest_path.read_text().replace(old_text, new_text))
    with pytest.raises(InputError, match=message):
        ml.load_model(manifest_path.parent)


def test_existing_model_and_unrelated_files_are_protected(table, tmp_path):
    ml.train(table, "hole", tmp_path / "m", **FAST_OPTIONS)
    with pytest.raises(InputError, match="--overwrite"):
        ml.train(table, "level", tmp_path / "m", **FAST_OPTIONS)
    ml.train(table, "level", tmp_path / "m", overwrite=True, **FAST_OPTIONS)
    assert ml.load_model(tmp_path / "m").targets == ["level"]
    with pytest.raises(InputError, match="contains other files"):
        ml.train(table, "hole", tmp_path, overwrite=True, **FAST_OPTIONS)


@pytest.mark.parametrize(
    ("interrupted_file_prefix", "expected_target"),
    [(".arrays-", "hole"), ("model.json", "hole"), ("arrays.npz", "level")],
)
def test_interrupted_save_leaves_loadable_model(
    table, tmp_path, monkeypatch, interrupted_file_prefix, expected_target
):
    ml.train(table, "hole", tmp_path, **FAST_OPTIONS)
    new_model = ml.train(table, "level", **FAST_OPTIONS)
    original_replace = Path.replace

    def replace_or_interrupt(source, target):
        if target.name.startswith(interrupted_file_prefix):
            raise KeyboardInterrupt
        return original_replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_or_interrupt)
        new_model.save(tmp_path, overwrite=True)
    assert ml.load_model(tmp_path).targets == [expected_target]
    ml.train(table, "hole", tmp_path, overwrite=True, **FAST_OPTIONS)
    assert not list(tmp_path.glob(".*"))


def test_predicting_loads_neither_pyscf_nor_dask_nor_torch(model):
    script = (
        "import sys; from qcflow import ml; "
        f"ml.predict({str(model.model_directory)!r}, 'CCO'); print(*sys.modules)"
    )
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert not {"pyscf", "dask", "distributed", "torch", "shap"} & set(modules.split())
