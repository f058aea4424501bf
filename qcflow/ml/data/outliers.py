"""Detecting labels that are missing-value sentinels or in another unit than the rest of their column."""

import re
from collections.abc import Sequence

import numpy as np

from qcflow.errors import InputError
from qcflow.units import HARTREE_EV

# With fewer distinct values, the other labels do not establish a scale.
_MIN_DISTINCT_VALUES = 10
_SENTINEL_PATTERN = re.compile(r"-?0|-1|-9|-?9{2,}(\.9+)?")
# Thresholds on the gap between a large outlier and the nearest other label: as a multiple of those labels'
# range, as a ratio of magnitudes, and on a log scale as a multiple of their interquartile range.
_MIN_GAP_TO_RANGE = 4.0
_MIN_RATIO = 4.0
_MIN_LOG_GAP_TO_IQR = 2.0
# A small outlier is one that a unit conversion (hartree to eV, eV to meV) would bring into the range of the
# other labels. Those must be far from zero: each pair bounds their max / min and their Q3 / Q1.
_MAX_RATIOS_BY_CONVERSION = {HARTREE_EV: (3.0, 1.5), 1000.0: (30.0, 2.5)}


def require_no_outliers(
    column: str, values: np.ndarray, locations: Sequence[str], is_exempt: np.ndarray | bool = False
) -> None:
    """Raise InputError for the first outlier in `values`, ignoring NaN and values where `is_exempt`.

    `locations` has the source and line of each value.
    """
    indices = np.flatnonzero(np.isfinite(values))
    labels = values[indices]
    is_checked = ~np.broadcast_to(is_exempt, values.shape)[indices]
    if len(labels) <= _MIN_DISTINCT_VALUES:
        return
    for find_outliers in (_find_sentinels, _find_large_outliers, _find_small_outliers):
        is_outlier = find_outliers(labels)
        if (is_outlier & is_checked).any():
            first_index, *other_indices = indices[is_outlier & is_checked]
            inliers = labels[~is_outlier]
            next_outlier_text = ""
            if other_indices:
                next_location = locations[other_indices[0]]
                next_outlier_text = f" The next of {len(other_indices):,} more is at {next_location}."
            raise InputError(
                f"{locations[first_index]}: {column} is {values[first_index]:g}, but {len(inliers):,} other "
                f"labels lie between {inliers.min():.4g} and {inliers.max():.4g}, so it may be a "
                f"missing-value code or in another unit.{next_outlier_text} "
                "Correct or blank it, or pass --keep-outliers if it is valid"
            )


def _find_sentinels(labels: np.ndarray) -> np.ndarray:
    """Return a mask of codes such as -999 that are the only negative labels, or far outside the range."""
    is_sentinel = np.array(
        [_SENTINEL_PATTERN.fullmatch(f"{label:.15g}") is not None for label in labels], bool
    )
    other_labels = labels[~is_sentinel]
    if len(np.unique(other_labels)) < _MIN_DISTINCT_VALUES:
        return np.zeros(len(labels), bool)
    gaps = np.maximum(other_labels.min() - labels, labels - other_labels.max())
    return is_sentinel & ((gaps > np.ptp(other_labels)) | ((labels < 0) & (other_labels.min() >= 0)))


def _find_large_outliers(labels: np.ndarray) -> np.ndarray:
    """Return a mask of the labels that a wide gap separates from the majority. A heavy tail has no gap."""
    for signed_labels in (labels, -labels):
        sorted_labels = np.sort(signed_labels)
        is_wide = np.diff(sorted_labels) > _MIN_GAP_TO_RANGE * (
            sorted_labels[:-1] - sorted_labels[len(sorted_labels) // 10]
        )
        for majority_count in np.flatnonzero(is_wide) + 1:
            majority = sorted_labels[:majority_count]
            smallest_outlier = sorted_labels[majority_count]
            if smallest_outlier <= 0 or not _is_majority(majority, labels):
                continue
            log_iqr = np.ptp(np.quantile(np.log(np.abs(majority[majority != 0])), [0.25, 0.75]))
            if smallest_outlier > majority[-1] * max(_MIN_RATIO, np.exp(_MIN_LOG_GAP_TO_IQR * log_iqr)):
                return signed_labels >= smallest_outlier
    return np.zeros(len(labels), bool)


def _find_small_outliers(labels: np.ndarray) -> np.ndarray:
    magnitudes = labels * np.sign(np.median(labels))
    for factor, (max_span, max_quartile_ratio) in _MAX_RATIOS_BY_CONVERSION.items():
        is_small = magnitudes < np.median(magnitudes) / max_span
        if not is_small.any() or not _is_majority(majority := magnitudes[~is_small], labels):
            continue
        low, lower_quartile, upper_quartile, high = np.quantile(majority, [0, 0.25, 0.75, 1])
        is_narrow = high < max_span * low and upper_quartile < max_quartile_ratio * lower_quartile
        converted_labels = magnitudes[is_small] * factor
        if is_narrow and ((low / 2 < converted_labels) & (converted_labels < 2 * high)).all():
            return is_small
    return np.zeros(len(labels), bool)


def _is_majority(subset: np.ndarray, labels: np.ndarray) -> bool:
    return 2 * len(subset) >= len(labels) and len(np.unique(subset)) >= _MIN_DISTINCT_VALUES
