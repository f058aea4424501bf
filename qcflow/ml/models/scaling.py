"""Feature selection and standardisation, fitted on the training rows only."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qcflow.errors import InputError
from qcflow.ml.features.blocks import FEATURE_BLOCKS
from qcflow.ml.features.correlation import CorrelationFilter
from qcflow.ml.features.table import FeatureTable
from qcflow.ml.models.serialization import serializable

# Clipping keeps one extreme descriptor from dominating the output of a linear model or a network.
_MAX_Z_SCORE = 6.0
# More rows would cost memory without significantly changing the means or correlations.
_MAX_FIT_ROWS = 25_000


@serializable("Inputs", fields={"columns": "columns", "centre": "centre", "scale": "scale"})
@dataclass(frozen=True)
class FeatureScaler:
    """Converts descriptors to z-scores, with 0 where one is undefined. Fingerprint bits stay 0 or 1."""

    columns: list[str]
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def from_features(
        cls, features: FeatureTable, columns: Sequence[str], max_correlation: float = 1.0
    ) -> "FeatureScaler":
        x = features[:: 1 + len(features) // _MAX_FIT_ROWS].to_dense_matrix(columns)
        centre = np.zeros(len(columns), np.float32)
        scale = np.ones(len(columns), np.float32)
        is_descriptor = np.array(
            [not FEATURE_BLOCKS[column.partition(":")[0]].bit_count for column in columns]
        )
        descriptor_values = np.ma.masked_invalid(x[:, is_descriptor].astype(float))
        centre[is_descriptor] = descriptor_values.mean(axis=0).filled(0)
        scale[is_descriptor] = np.maximum(descriptor_values.std(axis=0).filled(1), 1e-6)
        support = (
            CorrelationFilter(max_correlation)
            .fit(cls(list(columns), centre, scale).scale_in_place(x))
            .get_support()
        )
        if not support.any():
            raise InputError("every feature is the same for every training molecule; choose other features")
        return cls(
            [column for column, is_selected in zip(columns, support, strict=True) if is_selected],
            centre[support],
            scale[support],
        )

    def transform(self, features: FeatureTable) -> np.ndarray:
        return self.scale_in_place(features.to_dense_matrix(self.columns))

    def scale_in_place(self, x: np.ndarray) -> np.ndarray:
        """Standardise `x`, of shape (rows, len(`columns`)), in place, and return it."""
        x -= self.centre
        x /= self.scale
        np.clip(x, -_MAX_Z_SCORE, _MAX_Z_SCORE, out=x)
        x[np.isnan(x)] = 0
        return x
