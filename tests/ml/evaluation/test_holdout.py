import numpy as np
import pandas
import pytest

from qcflow import ml
from qcflow.errors import InputError
from qcflow.ml.data.splits import compute_split_keys
from qcflow.ml.evaluation import holdout

FAST_OPTIONS = {"models": "linear", "features": "1.3", "quiet": True}


@pytest.fixture
def executed_tasks(monkeypatch):
    """The list of every `FitTask` that is run."""
    tasks = []
    original_run_fit_task = holdout.run_fit_task
    monkeypatch.setattr(
        holdout, "run_fit_task", lambda cache, task: tasks.append(task) or original_run_fit_task(cache, task)
    )
    return tasks


def test_grid_is_written_and_resumed_from_cache(table, tmp_path, executed_tasks):
    def evaluate_grid(data, models):
        return ml.evaluate(data, "hole", tmp_path, models=models, features=["1.1", "3.2"], quiet=True).grid

    first_grid = evaluate_grid(table, ["knn"])
    second_grid = evaluate_grid(table, ["knn", "linear"])
    assert len(executed_tasks) == 4
    assert list(second_grid["model"]) == ["knn", "knn", "linear", "linear", "mean baseline"]
    pandas.testing.assert_frame_equal(first_grid[:2], second_grid[:2])
    assert list(second_grid["feature_length"][:2]) == [13, 167]
    np.testing.assert_allclose(pandas.read_csv(tmp_path / "grid.csv")["mae"], second_grid["mae"], atol=1e-6)
    assert {path.stem for path in tmp_path.glob("*.png")} == {"grid", "feature_length", "diversity"}

    evaluate_grid(table.assign(hole=table["hole"] * 2), ["knn"])
    assert len(executed_tasks) == 6


def test_directory_with_unrelated_evaluation_json_is_rejected(table, tmp_path):
    (tmp_path / "evaluation.json").write_text('{"accuracy": 0.9}')
    with pytest.raises(InputError, match="contains other files"):
        ml.evaluate(table, "hole", tmp_path, **FAST_OPTIONS)


def test_evaluate_rejects_data_with_families(table):
    with pytest.raises(InputError, match="extrapolate"):
        ml.evaluate(ml.load_data(table, "hole", families="core"), **FAST_OPTIONS)


def test_all_expands_to_every_model_and_15_feature_sets():
    model_configs = holdout.build_model_configs("all", "all", 0, quiet=True)
    assert len({(config.model, config.features) for config in model_configs if config.features}) == 12 * 15


def test_learning_curve_uses_nested_samples_and_one_test_set(table, executed_tasks):
    curve = ml.evaluate(table, "hole", curve=True, sizes=[3, 20, 40, 500], **FAST_OPTIONS).learning_curve
    assert list(curve["train_rows"]) == [3, 20, 40, 80]
    assert "only 3 labels" in curve["error"][0]
    assert curve["mae"][3] < curve["mae"][1]
    assert len({task.test_dataset.sha256 for task in executed_tasks}) == 1
    samples = sorted((set(task.train_dataset.smiles) for task in executed_tasks), key=len)
    assert samples[0] < samples[1] < samples[2] < samples[3]


@pytest.mark.parametrize("split", ["random", "scaffold"])
def test_augmentation_excludes_test_split_keys(library, table, executed_tasks, split):
    with pytest.raises(InputError, match="--mix-levels"):
        ml.evaluate(table, "hole", augment=library[:200], **FAST_OPTIONS)
    options = FAST_OPTIONS | {"augment": library[:200], "sizes": [20, 50], "mix_levels": True, "split": split}
    assert list(ml.evaluate(table, "hole", **options).augmentation_curve["added_rows"]) == [0, 20, 50]
    for task in executed_tasks:
        assert not set(task.split_keys) & set(compute_split_keys(list(task.test_dataset.smiles), split))
        assert len(set(task.train_dataset.smiles)) == len(task.train_dataset)


def test_single_family_has_higher_mean_tversky_similarity(library):
    single_core_table = library[library["core"] == "c1ccc(s1)"]
    family_diversity, mixed_diversity = (
        ml.evaluate(data, "hole", subsample=40, **FAST_OPTIONS).diversity
        for data in (single_core_table, library[:100])
    )
    assert len(family_diversity) == 40
    assert family_diversity["mean_tversky"].mean() > mixed_diversity["mean_tversky"].mean()
