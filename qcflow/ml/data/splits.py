"""Train/test splits that never separate rows of the same molecule, or optionally scaffold or group."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import pandas
from rdkit import Chem
from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.model_selection import BaseCrossValidator

from qcflow.errors import InputError
from qcflow.ml.features.compute import canonicalize_smiles_column

SPLIT_NAMES = ("random", "scaffold", "group")

Split = tuple[np.ndarray, np.ndarray]  # train indices and test indices


def compute_split_keys(
    canonical_smiles: Sequence[str], split: str, groups: Sequence[object] | None = None
) -> np.ndarray:
    """Return a key for each row. No split separates rows that share a key."""
    if split not in SPLIT_NAMES:
        raise InputError(f"unknown split '{split}'; choose from {', '.join(SPLIT_NAMES)}")
    if (split == "group") != (groups is not None):
        raise InputError("a group split requires a group column, and no other split accepts one")
    if split == "scaffold":
        return np.array([MurckoScaffoldSmiles(smiles) for smiles in canonical_smiles], object)
    molecules = collapse_stereoisomers(canonical_smiles)
    return np.array(molecules, object) if groups is None else merge_overlapping_groups(groups, molecules)


def collapse_stereoisomers(canonical_smiles: Sequence[str]) -> list[str]:
    """Replace each SMILES by the first of its stereoisomers in sort order, as their features are equal."""
    achiral_smiles = [
        Chem.CanonSmiles(smiles, useChiral=0) if set(smiles) & set("@/\\") else smiles
        for smiles in canonical_smiles
    ]
    representatives = dict(sorted(zip(achiral_smiles, canonical_smiles, strict=True), reverse=True))
    return [representatives[smiles] for smiles in achiral_smiles]


def merge_overlapping_groups(groups: Sequence[object], keys: Sequence[str]) -> np.ndarray:
    """Return each row's group name, after merging groups that share a key."""
    names, group_indices = np.unique(np.array(groups, str), return_inverse=True)
    first_group_indices = pandas.Series(group_indices).groupby(np.array(keys)).transform("first")
    adjacency = coo_array(
        (np.ones(len(group_indices)), (group_indices, first_group_indices)), (len(names), len(names))
    )
    _, component_labels = connected_components(adjacency, directed=False)
    _, representative_indices = np.unique(component_labels, return_index=True)
    merged_names = names[representative_indices][component_labels]
    return merged_names[group_indices].astype(object)


def shuffle_key_groups(keys: np.ndarray, seed: int) -> list[np.ndarray]:
    """Return the row indices of each key, in a pseudorandom order independent of row order and new rows."""
    indices_by_key = pandas.Series(keys).groupby(keys).indices
    return [
        indices_by_key[key]
        for key in sorted(indices_by_key, key=lambda key: hashlib.sha256(f"{seed}:{key}".encode()).digest())
    ]


def sample_rows_by_key(keys: np.ndarray, key_count: int, seed: int) -> np.ndarray:
    """Return the row indices of `key_count` keys.

    Samples of different sizes are nested. They are drawn from the end of the shuffled keys, whereas
    `make_holdout_split` draws the test set from the start.
    """
    return np.sort(np.concatenate([np.empty(0, int), *shuffle_key_groups(keys, seed)[::-1][:key_count]]))


def make_holdout_split(keys: np.ndarray, test_fraction: float, seed: int) -> Split:
    if not 0 < test_fraction < 1:
        raise InputError(f"test_fraction must be between 0 and 1, not {test_fraction}")
    key_groups = _require_key_groups(keys, seed)
    remaining_count = max(1, round(test_fraction * len(keys)))
    test_groups = []
    for indices in key_groups:
        if len(indices) <= remaining_count:
            test_groups.append(indices)
            remaining_count -= len(indices)
    return make_complement_split(np.concatenate(test_groups or [min(key_groups, key=len)]), len(keys))


def make_kfold_splits(keys: np.ndarray, fold_count: int, seed: int) -> list[Split]:
    """Return `fold_count` splits with test sets of about equal size, or fewer if there are fewer keys."""
    key_groups = _require_key_groups(keys, seed)
    row_folds = np.empty(len(keys), int)
    fold_sizes = np.zeros(min(fold_count, len(key_groups)), int)
    for indices in sorted(key_groups, key=len, reverse=True):
        row_folds[indices] = smallest_fold = fold_sizes.argmin()
        fold_sizes[smallest_fold] += len(indices)
    return [
        make_complement_split(np.flatnonzero(row_folds == fold), len(keys)) for fold in range(len(fold_sizes))
    ]


def _require_key_groups(keys: np.ndarray, seed: int) -> list[np.ndarray]:
    if len(key_groups := shuffle_key_groups(keys, seed)) < 2:
        raise InputError(
            "there are too few scaffolds or groups to split by (groups that share a molecule count as one); "
            "use a random split"
        )
    return key_groups


def make_complement_split(test_indices: np.ndarray, row_count: int) -> Split:
    return np.setdiff1d(np.arange(row_count), test_indices), np.sort(test_indices)


class MoleculeKFold(BaseCrossValidator):
    """K-fold cross-validator for SMILES that keeps all rows of a molecule in one fold.

    Stereoisomers count as one molecule. Folds are balanced by row count.

    Parameters
    ----------
    n_splits : int, default 5
        The number of folds.
    by : {"random", "scaffold", "group"}, default "random"
        What a fold keeps together: each molecule, each Bemis-Murcko scaffold, or each of the `groups`
        passed to `split`. Groups that share a molecule are merged.
    seed : int, default 0
        The seed for the assignment to folds.
    """

    def __init__(self, n_splits: int = 5, by: str = "random", seed: int = 0) -> None:
        self.n_splits = n_splits
        self.by = by
        self.seed = seed

    def get_n_splits(self, X: object = None, y: object = None, groups: object = None) -> int:
        """Return the number of folds.

        Parameters
        ----------
        X, y, groups : object, optional
            Ignored.

        Returns
        -------
        int
            `n_splits`.
        """
        return self.n_splits

    def split(
        self, X: Sequence[str], y: object = None, groups: Sequence[object] | None = None
    ) -> Iterator[Split]:
        """Generate the train and test indices of each fold.

        Parameters
        ----------
        X : array-like of str, shape (n_rows,) or (n_rows, 1)
            The SMILES, in any spelling.
        y : object, optional
            Ignored.
        groups : sequence, shape (n_rows,), optional
            The group of each row. Required if `by` is "group", and not allowed otherwise.

        Returns
        -------
        iterator of (ndarray of int, ndarray of int)
            The sorted train indices and test indices of each of the `n_splits` folds.

        Raises
        ------
        InputError
            If a SMILES or `by` is invalid, `groups` does not agree with `by`, or there are fewer
            molecules, scaffolds or groups than `n_splits`.
        """
        splits = make_kfold_splits(
            compute_split_keys(canonicalize_smiles_column(X), self.by, groups), self.n_splits, self.seed
        )
        if len(splits) < self.n_splits:
            raise InputError(f"n_splits is {self.n_splits}, but the data allow only {len(splits)} folds")
        return iter(splits)
