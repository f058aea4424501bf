"""Cross-validation schemes: whether single rows or whole families are held out in tuning and scoring."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas
from sklearn.model_selection import BaseCrossValidator

from qcflow.errors import InputError
from qcflow.ml.data.splits import Split, make_complement_split, make_holdout_split, make_kfold_splits
from qcflow.molecules.readers.tables import format_cell

# The schemes of Zhao et al.: leave one out (LOO) and leave one group out (LOGO).
LOO_INTERPOLATION = "loo-interpolation"
LOO_EXTRAPOLATION = "loo-extrapolation"
LOGO_EXTRAPOLATION = "logo-extrapolation"
SCHEMES = (LOO_INTERPOLATION, LOO_EXTRAPOLATION, LOGO_EXTRAPOLATION)


@dataclass(frozen=True)
class Scheme:
    """A nested cross-validation scheme.

    Parameters
    ----------
    name
        One of `SCHEMES`, in any letter case. `logo-extrapolation` (or `logo`) holds out families both to tune
        and to score. `loo-extrapolation` holds out rows to tune and families to score. `loo-interpolation`
        holds out rows for both.
    balanced
        Whether tuning gives equal weight to each family, instead of each row.
    folds
        Maximum number of searches per score, and of fits per trial; at least 2. If there are more families or
        rows, several are held out together.

    Raises
    ------
    InputError
        If `name` is unknown or `folds` is below 2.
    """

    name: str = LOGO_EXTRAPOLATION
    balanced: bool = False
    folds: int = 10

    def __post_init__(self) -> None:
        name = self.name.lower()
        object.__setattr__(self, "name", LOGO_EXTRAPOLATION if name == "logo" else name)
        if self.name not in SCHEMES:
            raise InputError(f"unknown scheme '{self.name}'; choose from {', '.join(SCHEMES)}")
        if self.folds < 2:
            raise InputError(f"folds must be at least 2, not {self.folds}")

    @classmethod
    def from_name(cls, scheme: "Scheme | str") -> "Scheme":
        """Convert a scheme name to a `Scheme`.

        Parameters
        ----------
        scheme
            A name, or a `Scheme`, which is returned unchanged.

        Returns
        -------
        Scheme
            For a name, the scheme with the default `balanced` and `folds`.
        """
        return scheme if isinstance(scheme, Scheme) else cls(scheme)

    @classmethod
    def from_families(cls, families: np.ndarray, scheme: "Scheme | str | None" = None) -> "Scheme":
        """Select the scheme for a dataset, and check that it applies.

        Parameters
        ----------
        families
            Family of each row, shape (n_rows,); '' means no family.
        scheme
            A `Scheme` or its name. None selects LOGO if any row has a family, and otherwise
            LOO-interpolation.

        Returns
        -------
        Scheme
            The selected scheme.

        Raises
        ------
        InputError
            If the scheme holds out families and no row has one.
        """
        resolved_scheme = cls.from_name(
            scheme or (LOGO_EXTRAPOLATION if any(families) else LOO_INTERPOLATION)
        )
        if resolved_scheme.is_extrapolation and not any(families):
            raise InputError(f"{resolved_scheme.name} holds out families; define them with --families")
        return resolved_scheme

    @property
    def label(self) -> str:
        """The name as it appears in output tables, followed by ` (balanced)` if `balanced` is set."""
        return self.name + " (balanced)" * self.balanced

    @property
    def is_extrapolation(self) -> bool:
        """Whether scoring holds out whole families."""
        return self.name != LOO_INTERPOLATION


class OuterFold(NamedTuple):
    """One fold of the outer loop.

    Hyperparameters are tuned on `train_indices`. Each of `test_sets`, which are disjoint from
    `train_indices`, is then predicted by a fit on all rows outside that set.
    """

    train_indices: np.ndarray
    test_sets: list[np.ndarray]

    @property
    def test_indices(self) -> np.ndarray:
        return np.concatenate(self.test_sets)


@dataclass(frozen=True)
class ValidationPlan:
    """A scheme applied to the rows of a dataset.

    In `families`, '' means no family. Rows with equal `replicate_keys` are never separated.
    """

    scheme: Scheme
    families: np.ndarray
    replicate_keys: np.ndarray
    seed: int = 0

    def __getitem__(self, indices: np.ndarray) -> "ValidationPlan":
        return replace(self, families=self.families[indices], replicate_keys=self.replicate_keys[indices])

    @property
    def test_keys(self) -> np.ndarray:
        """The key of each row. Rows with equal keys are held out together; '' is never scored."""
        return self.families if self.scheme.is_extrapolation else self.replicate_keys

    @property
    def sample_weights(self) -> np.ndarray:
        """The weight of each row's squared error in tuning. Rows without a family count as one family."""
        _, family_indices, family_sizes = np.unique(self.families, return_inverse=True, return_counts=True)
        return 1 / family_sizes[family_indices] if self.scheme.balanced else np.ones(len(family_indices))

    def make_inner_test_sets(self, has_closed_form: bool = False) -> list[np.ndarray]:
        """Return the test sets for tuning: at most `scheme.folds`, unless `has_closed_form`."""
        keys = self.families if self.scheme.name == LOGO_EXTRAPOLATION else self.replicate_keys
        test_sets = make_test_sets(keys, None if has_closed_form else self.scheme.folds, self.seed)
        if not test_sets or len(test_sets[0]) == len(keys):
            raise InputError(
                "too few families are left to tune on: nested leave-one-group-out needs three, "
                "or two and some rows outside any family"
            )
        return test_sets

    def make_holdout_split(self, test_fraction: float) -> Split:
        """Return a split that holds out whole families, or whole replicate sets under LOO-interpolation."""
        self.make_outer_folds(self.scheme.folds)  # raises InputError if the rows cannot be split
        keys = self.test_keys
        scored_indices = np.flatnonzero(keys != "")
        test_indices = (
            scored_indices[make_holdout_split(keys[scored_indices], test_fraction, self.seed)[1]]
            if len(set(keys[scored_indices])) > 1
            else scored_indices
        )
        return make_complement_split(test_indices, len(keys))

    def make_outer_folds(self, max_fit_count: int | None) -> list[OuterFold]:
        """Partition the scored rows into at most `max_fit_count` test sets, grouped into outer folds."""
        keys = self.test_keys
        test_sets = make_test_sets(keys, max_fit_count, self.seed)
        if not test_sets or len(test_sets[0]) == len(keys):
            raise InputError("the rows are all in one family or none, so no family can be held out")
        test_set_ids = np.full(len(keys), "", object)
        for test_set_id, test_indices in enumerate(test_sets):
            test_set_ids[test_indices] = str(test_set_id)
        return [
            OuterFold(
                make_complement_split(fold_indices, len(keys))[0],
                [test_sets[int(set_id)] for set_id in sorted(set(test_set_ids[fold_indices]))],
            )
            for fold_indices in make_test_sets(test_set_ids, self.scheme.folds, self.seed)
        ]


def make_test_sets(keys: np.ndarray, max_set_count: int | None = None, seed: int = 0) -> list[np.ndarray]:
    """Return the row indices of each key except '', merging keys to give at most `max_set_count` sets."""
    keyed_indices = np.flatnonzero(keys != "")
    test_sets = list(pandas.Series(keyed_indices).groupby(keys[keyed_indices]).indices.values())
    if max_set_count and len(test_sets) > max_set_count:
        test_sets = [indices for _, indices in make_kfold_splits(keys[keyed_indices], max_set_count, seed)]
    return [keyed_indices[indices] for indices in test_sets]


def to_group_keys(groups: Sequence[Any] | None) -> np.ndarray:
    """Convert families or replicate keys to strings, with '' for None and NaN."""
    if groups is None:
        raise InputError("`groups` must give the family of each row, not None")
    return np.array(["" if pandas.isna(group) else format_cell(group) for group in groups], object)


class LeaveOneFamilyOut(BaseCrossValidator):
    """A splitter like `LeaveOneGroupOut`, in which a row without a group is always a training row.

    Parameters
    ----------
    max_splits
        Maximum number of splits; if there are more families, several are held out together. None means no
        limit.
    seed
        Seed for merging families into `max_splits` test sets.
    """

    __metadata_request__split = {"groups": True}  # noqa: RUF012 (scikit-learn's convention)

    def __init__(self, max_splits: int | None = None, seed: int = 0) -> None:
        self.max_splits = max_splits
        self.seed = seed

    def get_n_splits(self, X: object = None, y: object = None, groups: Sequence[Any] | None = None) -> int:
        """Count the splits.

        Parameters
        ----------
        X, y
            Ignored.
        groups
            Family of each row, as for `split`.

        Returns
        -------
        int
            The number of splits that `split` yields.
        """
        return len(list(self.split(X, y, groups)))

    def split(self, X: object, y: object = None, groups: Sequence[Any] | None = None) -> Iterator[Split]:
        """Generate one split for each family, or for each merged set of families.

        Parameters
        ----------
        X, y
            Ignored.
        groups
            Family of each row, shape (n_rows,); '', None or NaN means no family.

        Returns
        -------
        iterator of (numpy.ndarray, numpy.ndarray)
            The training and test row indices of each split.

        Raises
        ------
        InputError
            If `groups` is None.
        """
        families = to_group_keys(groups)
        test_sets = make_test_sets(families, self.max_splits, self.seed)
        return (make_complement_split(test_indices, len(families)) for test_indices in test_sets)
