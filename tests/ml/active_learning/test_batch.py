from pathlib import Path

import fake_workflow
import numpy as np
import pandas
import pytest
from rdkit import Chem

import qcflow
from qcflow import ml
from qcflow.errors import InputError
from qcflow.loop import suggest
from qcflow.ml.active_learning import acquisition, posterior
from qcflow.ml.active_learning.acquisition import BatchSelector
from qcflow.ml.active_learning.posterior import GpPosterior, GpPrior
from qcflow.ml.features.compute import compute_features

COST_COLUMN = "estimated_core_hours"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def pool(library):
    """The model's 100 training molecules, and 150 others."""
    return library.head(250)


@pytest.fixture(scope="module")
def features(model, library):
    return compute_features(list(library.smiles[100:250]), model.blocks)


def test_estimated_noise_reproduces_gp_coefficients(model):
    ensemble = model.calibrated_model.fitted_model
    for target_index, target_gp in enumerate(ensemble.gp.target_gps):
        prior = GpPrior.from_ensemble(ensemble, target_index)
        matrix = prior.make_kernel_function(prior.observed_points)(
            prior.observed_points
        ) + prior.noise * np.eye(len(prior.observed_points))
        expected_coefficients = np.linalg.solve(matrix, target_gp.labels - target_gp.mean)
        np.testing.assert_allclose(
            expected_coefficients, target_gp.coefficients, atol=0.01 * np.abs(expected_coefficients).max()
        )


def test_incremental_update_equals_batch_conditioning(model, features):
    prior = GpPrior.from_ensemble(model.calibrated_model.fitted_model, 0)
    incremental_posterior = GpPosterior(prior, [], features, 3)
    for index in (5, 40, 7):
        incremental_posterior.add_observation(index)
    batch_posterior = GpPosterior(prior, [features[np.array([5, 40, 7])]], features, 0)
    np.testing.assert_allclose(
        incremental_posterior.compute_covariance(slice(None)),
        batch_posterior.compute_covariance(slice(None)),
        atol=1e-4,
    )
    np.testing.assert_allclose(
        incremental_posterior.variance, batch_posterior.compute_covariance(slice(None)).diagonal(), atol=1e-4
    )


def test_each_selection_maximises_variance_reduction_per_cost(model, features):
    prior = GpPrior.from_ensemble(model.calibrated_model.fitted_model, 0)
    features = features[:30]
    costs = np.linspace(1, 2, 30)
    selected_indices = BatchSelector(features.__getitem__).select_most_informative([prior], costs, 4, seed=0)
    for step, index in enumerate(selected_indices):
        covariance = GpPosterior(prior, [features[selected_indices[:step]]], features, 0).compute_covariance(
            slice(None)
        )
        reduction_per_cost = (covariance**2).sum(axis=0) / (covariance.diagonal() + prior.noise) / costs
        reduction_per_cost[selected_indices[:step]] = 0
        assert reduction_per_cost[index] == pytest.approx(reduction_per_cost.max(), rel=0.01)


@pytest.mark.parametrize("goal", ["learn", "low"])
def test_batch_exceeding_size_limits_selects_all_molecules_with_features(model, features, monkeypatch, goal):
    for name, size in {
        "_MAX_SHORTLIST_SIZE": 20,
        "_MAX_REFERENCE_COUNT": 8,
        "_SELECTION_BATCH_SIZE": 15,
    }.items():
        monkeypatch.setattr(acquisition, name, size)
    monkeypatch.setattr(posterior, "MAX_OBSERVED_POINTS", 30)
    features = features[:50]
    prior = GpPrior.from_ensemble(model.calibrated_model.fitted_model, 0)
    features.errors[:5] = "no features"
    selector = BatchSelector(features.__getitem__)
    if goal == "low":
        selected_indices = selector.select_lowest(prior, np.linspace(0.2, 0.6, 50), 60)
    else:
        selected_indices = selector.select_most_informative([prior], np.ones(50), 60, seed=0)
    assert sorted(selected_indices) == list(range(5, 50))


def test_goal_low_selects_low_labels(model, pool):
    batch = suggest(model, pool, 10, goal="low", targets="hole", quiet=True)
    assert batch["hole"].astype(float).mean() < pool["hole"].quantile(0.1)
    assert not set(batch["smiles"]) & set(model.calibrated_model.smiles)
    expected = ml.predict(model, list(batch["smiles"]))
    np.testing.assert_allclose(batch["hole_low"], expected["hole_low"], atol=1e-5)


def test_goal_learn_is_diverse_and_cost_weighted(model, pool):
    thiazines = [f"{alkyl}C1=CSC=CN1" for alkyl in ("C", "CC", "CCC", "CCCC", "CC(C)", "CCC(C)")]
    boranes = [f"{alkyl}B1C=CC=C1" for alkyl in ("C", "CC", "CCC", "CCCC", "CC(C)", "CCC(C)")]
    batch = suggest(model, [*thiazines, *boranes], 2, weigh_cost=False, quiet=True)
    assert len(set(batch["smiles"]) & set(thiazines)) == 1
    weighted_batch, unweighted_batch = (
        suggest(model, pool, 15, weigh_cost=weigh_cost, quiet=True) for weigh_cost in (True, False)
    )
    assert weighted_batch[COST_COLUMN].sum() < 0.8 * unweighted_batch[COST_COLUMN].sum()


def test_suggest_supports_standard_models(table, pool):
    linear_model = ml.train(table, "hole", model="linear", features="3.3", quiet=True)
    assert (
        suggest(linear_model, pool, 8, goal="low", quiet=True)["hole"].astype(float).max()
        < pool["hole"].median()
    )
    assert suggest(linear_model, pool, 8, quiet=True)["smiles"].nunique() == 8


def test_suggestions_are_valid_run_input_and_excluded_molecules_are_skipped(model, library, monkeypatch):
    fake_workflow.patch_runner_in_process(monkeypatch)
    pool = library[100:108].assign(id=[f"={n:03}" for n in range(8)], note="=1+1")
    fake_workflow.set_faults(monkeypatch, {f"{smiles} neutral": "scf" for smiles in pool["smiles"][:4]})
    first_batch = suggest(model, pool, 6, "next.csv", quiet=True)
    assert Path("next.csv").read_text().count(",'=1+1") == 6
    table = qcflow.run("next.csv", "project", quiet=True)
    assert list(table["id"]) == list(first_batch["id"])
    assert set(table["note"]) == {"=1+1"}
    assert set(table["status"]) == {"done", "failed"}

    noncanonical_smiles = [
        Chem.MolToSmiles(Chem.MolFromSmiles(smiles), rootedAtAtom=3) for smiles in pool["smiles"]
    ]
    pool_with_duplicates = pandas.concat(
        [pool.assign(smiles=noncanonical_smiles), pool, pool.head(1).assign(smiles="[CH3]")]
    )
    for exclude in ("project", "next.csv"):
        second_batch = suggest(model, pool_with_duplicates, 6, exclude=exclude, quiet=True)
        assert sorted([*first_batch["id"], *second_batch["id"]]) == list(pool["id"])


def test_batch_avoids_neighbours_of_pending_molecules(model):
    pool = ["CC1=CSC=CN1", "CCC1=CSC=CN1", "CB1C=CC=C1", "CCB1C=CC=C1"]
    for pending_smiles, expected in (("CCCC1=CSC=CN1", "B"), ("CCCB1C=CC=C1", "S")):
        Path("running.smi").write_text(pending_smiles)
        batch = suggest(model, pool, 1, exclude="running.smi", weigh_cost=False, quiet=True)
        assert expected in batch["smiles"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"goal": "low"}, "takes one target; give --target hole or level"),
        ({"goal": "best"}, "unknown goal 'best'"),
        ({"targets": "pce"}, "no target 'pce'; it has hole, level"),
        ({"n": 0}, "n must be a number above 0"),
        ({"pool": "[CH3]"}, "every row .* is rejected, such as line 1: a radical"),
        ({"exclude": "pool.csv"}, "no molecule of the pool is left"),
        ({"exclude": "typo"}, "no such file: typo"),
        ({"exclude": "."}, "not a qcflow project"),
        ({"output": "pool.csv", "overwrite": True}, "is an input"),
        ({"output": "notes.csv"}, "contains no suggestions"),
        ({"output": "next.xlsx"}, "written to a .csv"),
    ],
)
def test_invalid_arguments_raise_input_error(model, arguments, message):
    Path("pool.csv").write_text("smiles\nc1ccsc1\n")
    Path("notes.csv").write_text("mine\n")
    with pytest.raises(InputError, match=message):
        suggest(model, **{"pool": "pool.csv", "n": 1, "quiet": True} | arguments)
    assert Path("notes.csv").read_text() == "mine\n"
