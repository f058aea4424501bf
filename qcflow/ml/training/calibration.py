"""Calibration of prediction intervals, and the fitted model that carries them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from qcflow.errors import InputError
from qcflow.ml.data.splits import make_complement_split, make_kfold_splits
from qcflow.ml.features.table import FeatureTable
from qcflow.ml.model_selection.optuna_search import DEFAULT_FOLD_COUNT
from qcflow.ml.model_selection.schemes import make_test_sets
from qcflow.ml.models.config import FittedModel, ModelConfig
from qcflow.ml.models.serialization import serializable
from qcflow.ml.training.domain import ApplicabilityDomain, compute_min_similarity, compute_structure_profile
from qcflow.ml.training.intervals import ConformalInterval
from qcflow.ml.utils.similarity import MinMaxSimilarity
from qcflow.utils.progress import ProgressDisplay

# This many residuals determine the coverage to about 0.5%, so further folds are skipped.
_TARGET_RESIDUAL_COUNT = 2500
# The smallest sample whose minimum and maximum enclose 90% of new residuals.
MIN_RESIDUAL_COUNT = 19


@dataclass(frozen=True)
class IntervalPredictions:
    """Predictions with intervals and domain checks.

    `value`, `low` and `high` have shape (n_molecules, n_targets), and `violations` is indexed likewise.
    """

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    similarity: np.ndarray
    nearest_smiles: list[str]
    violations: list[list[list[str]]]


@serializable(
    "Calibrated",
    fields={
        "learner": "model_config",
        "fitted": "fitted_model",
        "intervals": "intervals",
        "smiles_lines": "smiles_lines",
        "morgan": "morgan",
        "domains": "domains",
    },
)
@dataclass(frozen=True)
class CalibratedModel:
    """A fitted model with the interval and applicability domain of each target.

    `smiles_lines` and `morgan` hold the distinct training molecules, one per line and per row.
    """

    model_config: ModelConfig
    fitted_model: FittedModel
    intervals: list[ConformalInterval]
    smiles_lines: str
    morgan: csr_array
    domains: list[ApplicabilityDomain] | None = None  # one for each target; None in a model of format 1

    @classmethod
    def from_training_data(
        cls,
        model_config: ModelConfig,
        intervals: list[ConformalInterval],
        features: FeatureTable,
        y: np.ndarray,
    ) -> "CalibratedModel":
        unique_features = features[np.unique(features.smiles, return_index=True)[1]]
        profiles = {smiles: compute_structure_profile(smiles) for smiles in unique_features.smiles}
        min_similarity = compute_min_similarity(unique_features.blocks["morgan"])
        domains = [
            ApplicabilityDomain.from_profiles(
                [profiles[smiles] for smiles in features.smiles[is_labelled]], min_similarity
            )
            for is_labelled in np.isfinite(y).T
        ]
        return cls(
            model_config,
            model_config.fit_model(features, y),
            intervals,
            "\n".join(unique_features.smiles),
            unique_features.blocks["morgan"],
            domains,
        )

    @cached_property
    def smiles(self) -> list[str]:
        """The SMILES of the distinct training molecules."""
        return self.smiles_lines.split("\n")

    @cached_property
    def _similarity_index(self) -> MinMaxSimilarity:
        return MinMaxSimilarity(self.morgan)

    @cached_property
    def _domains(self) -> list[ApplicabilityDomain]:
        if self.domains is not None:
            return self.domains
        # Format 1 does not record which molecules had a label for each target.
        profiles = list(map(compute_structure_profile, self.smiles))
        domain = ApplicabilityDomain.from_profiles(profiles, compute_min_similarity(self.morgan))
        return [domain] * len(self.intervals)

    def predict_intervals(self, features: FeatureTable) -> IntervalPredictions:
        value, disagreement = self.fitted_model.predict_with_disagreement(features)
        nearest_indices, similarity = self._similarity_index.find_nearest(features.blocks["morgan"])
        bounds = [
            interval.compute_bounds(value[:, target_index], disagreement[:, target_index], similarity)
            for target_index, interval in enumerate(self.intervals)
        ]
        low, high = np.transpose(bounds, (1, 2, 0))
        violations = [
            [domain.find_violations(profile, nearest_similarity) for domain in self._domains]
            for profile, nearest_similarity in zip(
                map(compute_structure_profile, features.smiles), similarity, strict=True
            )
        ]
        return IntervalPredictions(
            value, low, high, similarity, [self.smiles[index] for index in nearest_indices], violations
        )


def list_calibration_blocks(model_config: ModelConfig) -> tuple[str, ...]:
    """Return the model's feature blocks and `morgan`, on which similarity is measured."""
    return tuple(dict.fromkeys([*model_config.required_blocks, "morgan"]))


@dataclass(frozen=True)
class HeldOutPredictions:
    """Out-of-fold predictions for the rows of a dataset. `value` is NaN for rows never held out."""

    value: np.ndarray
    disagreement: np.ndarray
    similarity: np.ndarray

    @classmethod
    def create_empty(cls, shape: tuple[int, ...]) -> "HeldOutPredictions":
        return cls(np.full(shape, np.nan), np.zeros(shape), np.zeros(shape[0]))

    def add_split(
        self,
        fitted_model: FittedModel,
        features: FeatureTable,
        train_indices: np.ndarray,
        test_indices: np.ndarray,
    ) -> None:
        morgan = features.blocks["morgan"]
        self.value[test_indices], self.disagreement[test_indices] = fitted_model.predict_with_disagreement(
            features[test_indices]
        )
        self.similarity[test_indices] = MinMaxSimilarity(morgan[train_indices]).find_nearest(
            morgan[test_indices]
        )[1]

    def fit_intervals(self, y: np.ndarray, groups: np.ndarray | None) -> list[ConformalInterval]:
        """Fit one interval per target. Pass `groups` if families, scaffolds or groups were held out."""
        return [
            ConformalInterval.from_predictions(
                y[has_residual, target_index],
                self.value[has_residual, target_index],
                self.disagreement[has_residual, target_index],
                self.similarity[has_residual],
                None if groups is None else groups[has_residual],
            )
            for target_index, has_residual in enumerate(np.isfinite(y - self.value).T)
        ]


def predict_calibration_folds(
    model_config: ModelConfig,
    features: FeatureTable,
    y: np.ndarray,
    keys: np.ndarray,
    row_indices: np.ndarray,
    keys_are_families: bool = False,
    quiet: bool = True,
) -> HeldOutPredictions:
    """Cross-validate within `row_indices`, and return the out-of-fold predictions.

    Rows with equal `keys` are held out together. If `keys_are_families`, the key '' means no family.
    """
    is_labelled = np.isfinite(y[row_indices])
    keys = keys[row_indices]
    if (label_count := is_labelled.sum(axis=0).min()) < MIN_RESIDUAL_COUNT:
        raise InputError(
            f"only {label_count} training rows have a label; intervals need at least {MIN_RESIDUAL_COUNT}"
        )
    if not keys_are_families or all(keys):
        splits = make_kfold_splits(keys, DEFAULT_FOLD_COUNT, model_config.seed)
    elif is_labelled[keys != ""].sum(axis=0).min() >= MIN_RESIDUAL_COUNT:
        splits = [
            make_complement_split(test_indices, len(row_indices))
            for test_indices in make_test_sets(keys, DEFAULT_FOLD_COUNT, model_config.seed)
        ]
    else:
        # The families give too few residuals, so rows without a family are also held out, by molecule.
        splits = make_kfold_splits(
            np.where(keys == "", features.smiles[row_indices], keys), DEFAULT_FOLD_COUNT, model_config.seed
        )
    residual_counts = np.cumsum(
        [is_labelled[test_indices].sum(axis=0) for _, test_indices in splits], axis=0
    ).min(axis=1)
    splits = splits[: np.searchsorted(residual_counts, _TARGET_RESIDUAL_COUNT) + 1]
    predictions = HeldOutPredictions.create_empty(y.shape)
    with ProgressDisplay(quiet).track_count("Calibrating intervals", len(splits)) as advance_progress:
        for train_indices, test_indices in splits:
            fitted_model = model_config.fit_model(
                features[row_indices[train_indices]], y[row_indices[train_indices]]
            )
            predictions.add_split(
                fitted_model, features, row_indices[train_indices], row_indices[test_indices]
            )
            advance_progress(1)
    return predictions
