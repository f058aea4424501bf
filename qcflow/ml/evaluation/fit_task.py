"""One fit and its scores on the test set: the unit of work of `evaluate`."""

import json
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from qcflow.errors import InputError
from qcflow.ml.data.dataset import Dataset
from qcflow.ml.evaluation.fit_cache import FitCache, compute_cache_key
from qcflow.ml.features.blocks import FEATURE_BLOCKS, count_block_columns
from qcflow.ml.features.compute import compute_features
from qcflow.ml.model_selection.optuna_search import Search, tune_hyperparameters
from qcflow.ml.models.config import ModelConfig, TabularModel
from qcflow.ml.models.ensemble import TreeGpEnsemble
from qcflow.ml.utils.metrics import score_targets

ScoreRows = list[dict[str, Any]]


@dataclass(frozen=True)
class FitTask:
    model_config: ModelConfig
    search: Search
    train_dataset: Dataset
    split_keys: np.ndarray
    test_dataset: Dataset

    @property
    def cache_key(self) -> str:
        """A hash of all inputs that affect the scores."""
        blocks = [(block, FEATURE_BLOCKS[block].version) for block in self.model_config.required_blocks]
        inputs = (
            self.model_config,
            self.search,
            self.train_dataset.sha256,
            list(self.split_keys),
            self.test_dataset.sha256,
        )
        return compute_cache_key(repr((inputs, blocks)))


def run_fit_task(cache: FitCache | None, task: FitTask) -> ScoreRows:
    """Return one score row per target. An `InputError` fills the `error` column instead of raising."""
    start_time = time.process_time()
    model_config = task.model_config
    row: dict[str, Any] = {
        "model": model_config.model,
        "features": model_config.feature_set,
        "train_rows": len(task.train_dataset),
    }
    # Reading the features from the disk cache is cheaper than sending them to the worker with each task.
    train_features = compute_features(list(task.train_dataset.smiles), model_config.required_blocks)
    test_features = compute_features(list(task.test_dataset.smiles), model_config.required_blocks)
    try:
        model_config = tune_hyperparameters(
            model_config, train_features, task.train_dataset.y, task.split_keys, task.search
        )
        fitted_model = model_config.fit_model(train_features, task.train_dataset.y)
    except InputError as error:
        return [row | {"target": target, "error": str(error)} for target in task.test_dataset.targets]
    details = {
        "feature_length": sum(map(count_block_columns, model_config.blocks)),
        "features_kept": len(fitted_model.scaler.columns)
        if isinstance(fitted_model, TabularModel | TreeGpEnsemble)
        else 0,
        "hyperparameters": json.dumps(model_config.hyperparameters),
        "cpu_seconds": round(time.process_time() - start_time, 2),
    }
    scores = [
        row | metrics | details
        for metrics in score_targets(
            task.test_dataset.targets,
            task.test_dataset.y,
            fitted_model.predict_with_disagreement(test_features)[0],
        )
    ]
    if cache:
        cache.save_result(task.cache_key, scores)
    return scores
