"""Batch acquisition: one pass over the pool makes a shortlist, from which selection is greedy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import blas

from qcflow.ml.active_learning.posterior import GpPosterior, GpPrior
from qcflow.ml.features.table import FeatureTable

# These three limits bound the matrix sizes for any pool size and batch size.
_MAX_SHORTLIST_SIZE = 3000
_MAX_REFERENCE_COUNT = 1000
_SELECTION_BATCH_SIZE = 500
# The lower confidence bound is the prediction minus this many standard deviations.
LCB_KAPPA = 1.0

FeatureLoader = Callable[[np.ndarray], FeatureTable]  # maps pool indices to their features


@dataclass(frozen=True)
class BatchSelector:
    """Greedy batch selection. `pending_features` are of molecules whose labels are still being computed."""

    load_features: FeatureLoader
    pending_features: Sequence[FeatureTable] = ()

    def select_most_informative(
        self, priors: Sequence[GpPrior], costs: np.ndarray, batch_size: int, seed: int
    ) -> np.ndarray:
        """Return the pool indices that most reduce the pool's total posterior variance per unit cost."""
        rng = np.random.default_rng(seed)
        shuffled_indices = rng.permutation(len(costs))
        # A uniform sample represents the pool. The other candidates are sampled with weight 1 / cost.
        other_indices = shuffled_indices[_MAX_REFERENCE_COUNT:]
        other_indices = other_indices[
            np.argsort(rng.exponential(size=len(other_indices)) * costs[other_indices])
        ]

        def select_indices(
            indices: np.ndarray, posteriors: list[GpPosterior], selection_count: int
        ) -> list[int]:
            return _select_by_variance_reduction(posteriors, costs[indices], len(costs), selection_count)

        return self._select_batch(
            priors,
            np.concatenate([shuffled_indices[:_MAX_REFERENCE_COUNT], other_indices]),
            batch_size,
            select_indices,
        )

    def select_lowest(self, prior: GpPrior, predictions: np.ndarray, batch_size: int) -> np.ndarray:
        """Return the pool indices with the smallest lower confidence bound. NaN predictions are skipped."""
        predicted_means = prior.target_transform.transform(predictions)
        ranked_indices = np.argsort(predicted_means, kind="stable")[: np.isfinite(predicted_means).sum()]

        def select_indices(
            indices: np.ndarray, posteriors: list[GpPosterior], selection_count: int
        ) -> list[int]:
            return _select_by_lower_confidence_bound(posteriors[0], predicted_means[indices], selection_count)

        return self._select_batch([prior], ranked_indices, batch_size, select_indices)

    def _select_batch(
        self,
        priors: Sequence[GpPrior],
        ranked_indices: np.ndarray,
        batch_size: int,
        select_indices: Callable[[np.ndarray, list[GpPosterior], int], list[int]],
    ) -> np.ndarray:
        batch_indices = ranked_indices[:0]
        pending_features = list(self.pending_features)
        while len(batch_indices) < batch_size and len(ranked_indices):
            features = self.load_features(ranked_indices[:_MAX_SHORTLIST_SIZE])
            has_features = features.errors == ""
            shortlist = ranked_indices[:_MAX_SHORTLIST_SIZE][has_features]
            features = features[has_features]
            selected_indices: list[int] = []
            if selection_count := min(batch_size - len(batch_indices), len(shortlist), _SELECTION_BATCH_SIZE):
                selected_indices = select_indices(
                    shortlist,
                    [GpPosterior(prior, pending_features, features, selection_count) for prior in priors],
                    selection_count,
                )
                batch_indices = np.concatenate([batch_indices, shortlist[selected_indices]])
                pending_features.append(features[np.array(selected_indices)])
            ranked_indices = np.concatenate(
                [np.delete(shortlist, selected_indices), ranked_indices[_MAX_SHORTLIST_SIZE:]]
            )
        return batch_indices


def _select_by_variance_reduction(
    posteriors: list[GpPosterior], costs: np.ndarray, pool_size: int, selection_count: int
) -> list[int]:
    """Select greedily. The first candidates are the reference sample, weighted to represent the pool."""
    reference_count = min(_MAX_REFERENCE_COUNT, len(costs))
    is_reference = np.arange(len(costs)) < reference_count
    weight = (pool_size - 1) / np.maximum(reference_count - is_reference, 1)
    covariances = [posterior.compute_covariance(slice(0, reference_count)) for posterior in posteriors]
    selected_indices: list[int] = []
    for _ in range(selection_count):
        variance_reduction = np.zeros(len(costs))
        for posterior, covariance in zip(posteriors, covariances, strict=True):
            # A candidate's reduction of its own variance has weight 1, even if it is a reference.
            self_term = posterior.variance**2
            reference_term = np.maximum(
                np.einsum("ij,ij->j", covariance, covariance) - self_term * is_reference, 0
            )
            prior = posterior.prior
            variance_reduction += (
                prior.variance * (self_term + weight * reference_term) / (posterior.variance + prior.noise)
            )
        variance_reduction[selected_indices] = -np.inf
        selected_indices.append(int(np.argmax(variance_reduction / costs)))
        for posterior, covariance in zip(posteriors, covariances, strict=True):
            factor = posterior.add_observation(selected_indices[-1])
            blas.sger(-1.0, factor, factor[:reference_count], a=covariance.T, overwrite_a=True)
    return selected_indices


def _select_by_lower_confidence_bound(
    posterior: GpPosterior, predicted_means: np.ndarray, selection_count: int
) -> list[int]:
    selected_indices: list[int] = []
    for _ in range(selection_count):
        lower_bounds = predicted_means - LCB_KAPPA * np.sqrt(posterior.prior.variance * posterior.variance)
        lower_bounds[selected_indices] = np.inf
        selected_indices.append(int(np.argmin(lower_bounds)))
        posterior.add_observation(selected_indices[-1])
    return selected_indices
