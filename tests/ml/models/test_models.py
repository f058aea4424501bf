import json
import pickle

import numpy as np
import pytest
from sklearn import ensemble, neural_network, svm
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline

from qcflow import ml
from qcflow.errors import InputError
from qcflow.ml.features.compute import compute_features
from qcflow.ml.model_selection.optuna_search import tune_hyperparameters
from qcflow.ml.models import gaussian_process, registry
from qcflow.ml.models.config import MODEL_NAMES, ModelConfig
from qcflow.ml.models.predictors import ForestPredictor
from qcflow.ml.models.serialization import deserialize_value, serialize_value
from qcflow.ml.utils.extras import is_extra_installed
from qcflow.ml.utils.metrics import compute_metrics


@pytest.fixture(scope="module")
def training_data(library):
    head = library.head(200)
    features = compute_features(list(head["smiles"]), ["curated", "maccs", "morgan", "pi", "environments"])
    return features, head[["hole", "level"]].to_numpy()


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_every_model_fits_two_targets_and_round_trips_through_serialization(name, training_data):
    is_graph_network = name in registry.GRAPH_NETWORK_NAMES
    if is_graph_network and not is_extra_installed("gnn"):
        pytest.skip("needs the gnn extra")
    features, y = training_data
    y_with_nans = y[:150].copy()
    y_with_nans[:10, 0] = y_with_nans[10:20, 1] = np.nan
    fitted_model = ModelConfig(
        name, None if is_graph_network else "1.3", {"epochs": 40} if is_graph_network else {}
    ).fit_model(features[:150], y_with_nans)
    predictions, _ = fitted_model.predict_with_disagreement(features[150:])
    assert min(compute_metrics(y[150:, index], predictions[:, index])["r2"] for index in (0, 1)) > 0.4

    arrays = {}
    description = json.loads(json.dumps(serialize_value(fitted_model, arrays)))
    assert not any(array.dtype.hasobject for array in arrays.values())
    np.testing.assert_allclose(
        deserialize_value(description, arrays).predict_with_disagreement(features[150:])[0],
        predictions,
        rtol=1e-6,
    )


def test_predictors_match_scikit_learn_estimators(monkeypatch):
    x = np.random.default_rng(0).normal(size=(90, 5)).astype(np.float32)
    y = x[:60, 0] * x[:60, 1] + 1
    x_test = x[60:]
    x = x[:60]

    def fit_and_predict(name, params):
        return registry.fit_registered_model(name, x, y, params, 0).predict(x_test)

    for name, estimator_class in [
        ("gbt", ensemble.GradientBoostingRegressor),
        ("rf", ensemble.RandomForestRegressor),
    ]:
        expected = estimator_class(n_estimators=9, random_state=0).fit(x, y).predict(x_test)
        assert fit_and_predict(name, {"n_estimators": 9}) == pytest.approx(expected, abs=1e-6)
    adaboost = ensemble.AdaBoostRegressor(n_estimators=9, random_state=0).fit(x, y)
    forest = ForestPredictor.from_estimators(
        adaboost.estimators_, adaboost.estimator_weights_, uses_median=True
    )
    assert forest.predict(x_test) == pytest.approx(adaboost.predict(x_test))
    network = neural_network.MLPRegressor(
        hidden_layer_sizes=[8, 8], batch_size=30, tol=0.01, random_state=0
    ).fit(x, y)
    assert fit_and_predict("dnn", {"width": 8, "layers": 2, "tol": 0.01}) == pytest.approx(
        network.predict(x_test), abs=1e-5
    )
    for max_rows in (10, 1000):
        monkeypatch.setattr(registry, "_MAX_PRECOMPUTED_KERNEL_ROWS", max_rows)
        expected = svm.SVR(gamma=1 / x.var(axis=0).sum()).fit(x, y).predict(x_test)
        assert fit_and_predict("svm-rbf", {"relative_gamma": 1.0}) == pytest.approx(expected, abs=2e-3)


def test_correlation_filter_is_disabled_for_feature_set_1_1(training_data):
    assert "curated:heavy_atoms" in ModelConfig("knn", "1.1").fit_scaler(training_data[0]).columns
    assert "curated:heavy_atoms" not in ModelConfig("knn", "1.3").fit_scaler(training_data[0]).columns


def test_tuning_improves_poor_defaults_and_keeps_fixed_hyperparameters(training_data, monkeypatch):
    features, y = training_data
    monkeypatch.setitem(
        registry.MODEL_SPECS["svm-rbf"].search_space, "C", registry.HyperparameterRange(1e-3, 1e-3, 10.0)
    )
    default_config = ModelConfig("svm-rbf", "1.3", {"epsilon": 0.05})
    tuned_config = tune_hyperparameters(
        default_config, features[:150], y[:150], features.smiles[:150], ml.Search(trials=6)
    )
    assert tuned_config.hyperparameters["epsilon"] == 0.05
    default_mae, tuned_mae = (
        np.abs(
            config.fit_model(features[:150], y[:150]).predict_with_disagreement(features[150:])[0] - y[150:]
        ).mean()
        for config in (default_config, tuned_config)
    )
    assert tuned_mae < 0.7 * default_mae


def test_gp_row_limit_keeps_rows_of_sparse_target(training_data, monkeypatch):
    features, y = training_data
    monkeypatch.setattr("qcflow.ml.models.ensemble.MAX_GP_ROWS", 60)
    y_sparse = y[:150].copy()
    y_sparse[12:, 1] = np.nan
    fitted_model = ModelConfig().fit_model(features[:150], y_sparse)
    assert len(fitted_model.gp.points) == 60
    assert np.count_nonzero(fitted_model.gp.target_gps[1].coefficients) == 12
    assert (
        compute_metrics(y[150:, 0], fitted_model.predict_with_disagreement(features[150:])[0][:, 0])["r2"]
        > 0.6
    )


def test_leave_one_out_outputs_match_refit_without_row(training_data, monkeypatch):
    features, y = training_data
    monkeypatch.setattr(gaussian_process, "_optimize_kernel_parameters", lambda *_: (np.full(9, 0.1), 0.05))
    points = gaussian_process.KernelInputs(features.blocks["environments"], y.astype(np.float32))[:40]
    relevances = np.array([[0.0, 1.0]])
    labels = y[:40, 0].copy()
    labels[0] = labels[1:].mean()  # so that omitting row 0 does not change the mean
    _, loo_outputs = gaussian_process.fit_gaussian_process(points, labels, relevances, 0)
    labels[0] = np.nan
    refitted_gp, _ = gaussian_process.fit_gaussian_process(points, labels, relevances, 0)
    actual = gaussian_process.MultiTargetGp(points, [refitted_gp]).predict_targets(points[:1])[0, 0]
    assert actual == pytest.approx(loo_outputs[0], abs=1e-4)


def test_default_model_is_robust_to_outlier_label(training_data):
    features, y = training_data
    y_with_outlier = y[:150, :1].copy()
    y_with_outlier[7] = -500
    predictions, _ = (
        ModelConfig().fit_model(features[:150], y_with_outlier).predict_with_disagreement(features[150:])
    )
    assert compute_metrics(y[150:, 0], predictions[:, 0])["r2"] > 0.6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "svm"}, "unknown model 'svm'"),
        ({"model": "rf", "params": {"depth": 3}}, "no hyperparameter 'depth'; it has n_estimators"),
        ({"model": "knn", "params": {"n_neighbors": 2.5}}, "must be an integer"),
        ({"model": "knn", "correlation": 1.5}, "correlation"),
        ({"features": "ecfp"}, "unknown features"),
    ],
)
def test_invalid_model_config_raises_input_error(arguments, message):
    with pytest.raises(InputError, match=message):
        ModelConfig(**arguments)


def test_estimators_work_in_scikit_learn_pipelines_and_searches(table):
    x = table["smiles"]
    y = table["hole"]
    cv = ml.MoleculeKFold(3)
    pipeline = make_pipeline(ml.Featuriser("1.3"), ml.CorrelationFilter(), Ridge())
    assert cross_val_score(pipeline, x, y, cv=cv).mean() > 0.5
    search = GridSearchCV(ml.MoleculeRegressor("linear"), {"features": ["1.1", "1.4"]}, cv=cv).fit(x, y)
    assert search.best_params_ == {"features": "1.4"}
    assert search.predict(["CCO"]).shape == (1,)

    multi_target_regressor = clone(ml.MoleculeRegressor()).fit(table[["smiles"]], table[["hole", "level"]])
    predictions = multi_target_regressor.predict(x[:3])
    assert predictions.shape == (3, 2)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(multi_target_regressor)).predict(x[:3]), predictions
    )
    with pytest.raises(InputError, match=r"molecule 1 \('C1CC'\): not a valid SMILES"):
        multi_target_regressor.predict(["CC", "C1CC"])
