"""Selection of the next batch from a pool, as a table that `qcflow run` accepts as input."""

from collections.abc import Collection, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import pandas
from scipy.sparse import csr_array

from qcflow.errors import InputError
from qcflow.ml.active_learning.acquisition import BatchSelector
from qcflow.ml.active_learning.posterior import MAX_OBSERVED_POINTS, GpPrior
from qcflow.ml.features.blocks import count_block_columns
from qcflow.ml.features.compute import compute_features
from qcflow.ml.features.table import FeatureTable
from qcflow.ml.models.ensemble import TreeGpEnsemble
from qcflow.ml.training.model import Model
from qcflow.ml.training.prediction import build_prediction_columns
from qcflow.ml.utils.outputs import join_input_columns
from qcflow.molecules.reading import ParsedRow
from qcflow.store.columns import BATCH_COLUMNS
from qcflow.utils.progress import ProgressDisplay

Goal = Literal["learn", "low"]

COST_COLUMN = BATCH_COLUMNS[-1]
_PREDICTION_BATCH_SIZE = 10_000
# A pool is searched repeatedly, so its features are cached up to this size (about 1 GB).
_MAX_CACHED_POOL_SIZE = 200_000
# The distance between the 5% and 95% quantiles of a normal distribution, in standard deviations.
_LABEL_RANGE_IN_STD = 3.29


@dataclass(frozen=True)
class PoolCandidate:
    row: ParsedRow
    molecule: str  # the canonical SMILES
    core_hours: float


@dataclass(frozen=True)
class AcquisitionConfig:
    """The acquisition settings. Empty `targets` means all targets of the model."""

    goal: Goal = "learn"
    targets: Sequence[str] = ()
    weigh_cost: bool = True
    seed: int = 0

    def get_target_indices(self, available_targets: Sequence[str]) -> list[int]:
        """Validate `goal` and `targets`, and return the indices of the targets in `available_targets`."""
        if self.goal not in get_args(Goal):
            raise InputError(f"unknown goal '{self.goal}'; choose from {', '.join(get_args(Goal))}")
        if unknown_targets := [name for name in self.targets if name not in available_targets]:
            raise InputError(
                f"the model has no target '{unknown_targets[0]}'; it has {', '.join(available_targets)}"
            )
        names = list(dict.fromkeys(self.targets or available_targets))
        if self.goal == "low" and len(names) != 1:
            raise InputError(f"the goal 'low' takes one target; give --target {' or '.join(names)}")
        return [available_targets.index(name) for name in names]


def select_batch(
    model: Model | None,
    candidates: Sequence[PoolCandidate],
    batch_size: int,
    acquisition: AcquisitionConfig,
    pending_molecules: Collection[str] = (),
    executor: Executor | None = None,
    quiet: bool = True,
) -> pandas.DataFrame:
    """Select up to `batch_size` candidates, best first.

    `pending_molecules` are the SMILES whose labels the model has not been trained on yet. If `model` is
    None, the batch maximises the structural coverage of the pool, whatever the goal.
    """
    blocks = model.blocks if model else ("morgan",)
    use_cache = "xtb" in blocks or len(candidates) <= _MAX_CACHED_POOL_SIZE

    def compute_block_features(molecules: list[str]) -> FeatureTable:
        return compute_features(molecules, blocks, executor=executor, use_cache=use_cache, quiet=quiet)

    def load_features(indices: np.ndarray) -> FeatureTable:
        return compute_block_features([candidates[index].molecule for index in indices])

    pending_features = compute_block_features(list(pending_molecules)[-MAX_OBSERVED_POINTS:])
    selector = BatchSelector(load_features, [pending_features[pending_features.errors == ""]])
    target_indices = acquisition.get_target_indices(model.targets) if model else [0]
    priors = [_build_prior(model, target_index) for target_index in target_indices]
    if model and acquisition.goal == "low":
        predictions = _predict_pool(model, target_indices[0], selector, len(candidates), quiet)
        indices = selector.select_lowest(priors[0], predictions, batch_size)
    else:
        costs = np.array(
            [candidate.core_hours if acquisition.weigh_cost else 1.0 for candidate in candidates]
        )
        indices = selector.select_most_informative(priors, costs, batch_size, acquisition.seed)
    return _build_batch_table([candidates[index] for index in indices], model, load_features(indices))


def _build_prior(model: Model | None, target_index: int) -> GpPrior:
    if model is None:
        return GpPrior.from_fingerprints(csr_array((0, count_block_columns("morgan")), dtype=np.float32))
    if isinstance(model.calibrated_model.fitted_model, TreeGpEnsemble):
        return GpPrior.from_ensemble(model.calibrated_model.fitted_model, target_index)
    label_span = float(np.ptp(model.calibrated_model.intervals[target_index].label_range))
    return GpPrior.from_fingerprints(model.calibrated_model.morgan, label_span / _LABEL_RANGE_IN_STD or 1.0)


def _predict_pool(
    model: Model, target_index: int, selector: BatchSelector, pool_size: int, quiet: bool
) -> np.ndarray:
    """Predict one target for the whole pool. The value is NaN where featurization fails."""
    predictions = np.full(pool_size, np.nan)
    with ProgressDisplay(quiet or pool_size <= _PREDICTION_BATCH_SIZE).track_count(
        "Predicting", pool_size
    ) as advance:
        for start in range(0, pool_size, _PREDICTION_BATCH_SIZE):
            indices = np.arange(start, min(start + _PREDICTION_BATCH_SIZE, pool_size))
            features = selector.load_features(indices)
            if (has_features := features.errors == "").any():
                fitted_model = model.calibrated_model.fitted_model
                batch_predictions, _ = fitted_model.predict_with_disagreement(features[has_features])
                predictions[indices[has_features]] = batch_predictions[:, target_index]
            advance(len(indices))
    return predictions


def _build_batch_table(
    selected_candidates: Sequence[PoolCandidate], model: Model | None, features: FeatureTable
) -> pandas.DataFrame:
    cells = [
        (candidate.row.id, candidate.row.smiles, candidate.core_hours) for candidate in selected_candidates
    ]
    frame = pandas.DataFrame(cells, columns=BATCH_COLUMNS)
    if model and selected_candidates:
        prediction_columns = build_prediction_columns(
            model.targets, model.calibrated_model.predict_intervals(features)
        )
        del prediction_columns["nearest_smiles"]  # an input table must have only one SMILES column
        frame = frame.assign(**prediction_columns)
    return join_input_columns(frame, [candidate.row for candidate in selected_candidates])
