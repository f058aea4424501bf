"""Loading labelled molecules from projects and tables, with counts of the dropped rows."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas

from qcflow.errors import InputError
from qcflow.ml.data.families import FamilySpec, assign_families, merge_overlapping_families
from qcflow.ml.data.flags import FlagFilter, find_result_column
from qcflow.ml.data.outliers import require_no_outliers
from qcflow.ml.data.protocols import LabelProtocol, require_one_protocol
from qcflow.ml.data.sources import RecipeChoice, SourceTable, TableSource, parse_number, read_source
from qcflow.ml.data.splits import collapse_stereoisomers
from qcflow.ml.features.compute import compute_features
from qcflow.ml.features.table import FeatureTable
from qcflow.utils.text import format_count

_SPECTRUM_COLUMNS = {"s1_ev", "sum_f"}
_ROW_COLUMNS = ["id", "smiles", "source", "line", "level", "protocol", "from_project", "group"]


@dataclass(frozen=True)
class Dataset:
    """Labelled molecules, as returned by `load_data`.

    `len(dataset)` is the number of rows, and `dataset[indices]` selects rows by an index array or a mask.

    Attributes
    ----------
    rows : pandas.DataFrame
        The metadata of each row: `id`, `smiles` (canonical), `source`, `line`, `level`, `protocol`,
        `from_project`, `group` and, if `families` was passed to `load_data`, `family`.
    y : ndarray, shape (n_rows, n_targets)
        The labels, in the units of their source columns. A missing or flagged label is NaN.
    targets : list of str
        The names of the columns of `y`.
    has_groups : bool
        Whether a group column was read.
    dropped_counts : Counter of str
        The number of dropped rows, by cause.
    flagged_label_counts : Counter of str
        The number of flagged labels, by target, in rows that were kept for another target.
    missing_column_messages : tuple of str
        One message for each target column that a source table lacks.
    keep_outliers : bool
        Whether the outlier check is disabled for this dataset.
    """

    rows: pandas.DataFrame
    y: np.ndarray
    targets: list[str]
    has_groups: bool
    dropped_counts: Counter[str]
    flagged_label_counts: Counter[str]
    missing_column_messages: tuple[str, ...] = ()
    keep_outliers: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: np.ndarray) -> "Dataset":
        return replace(self, rows=self.rows.iloc[rows], y=self.y[rows])

    @property
    def smiles(self) -> np.ndarray:
        """The canonical SMILES: an object array of shape (n_rows,)."""
        return self.rows["smiles"].to_numpy(object)

    @property
    def groups(self) -> list[str] | None:
        """The group of each row, or None if no group column was read."""
        return list(self.rows["group"]) if self.has_groups else None

    @property
    def families(self) -> np.ndarray:
        """The family of each row, '' for none: an object array of shape (n_rows,).

        If `families` was not passed to `load_data`, the groups are used. Families that share a molecule
        are merged.
        """
        if "family" in self.rows:
            return self.rows["family"].to_numpy(object)
        return merge_overlapping_families(list(self.rows["group"]), list(self.smiles))

    @property
    def levels(self) -> list[str]:
        """The distinct levels of theory, in order of first occurrence."""
        return list(self.rows["level"].unique())

    @property
    def protocols(self) -> list[LabelProtocol]:
        """The distinct protocols (source, level of theory and recipe), in order of first occurrence."""
        return list(dict.fromkeys(self.rows["protocol"]))

    @property
    def recipe_names(self) -> list[str]:
        """The distinct recipe names that the rows state, in order of first occurrence."""
        return list(dict.fromkeys(filter(None, (protocol.recipe_name for protocol in self.protocols))))

    @property
    def sha256(self) -> str:
        """The SHA-256 hex digest of the targets, SMILES, groups and labels, independent of the source."""
        text = "\n".join([*self.targets, *self.smiles, *(self.groups or [])])
        return hashlib.sha256(text.encode() + self.y.astype("<f8").tobytes()).hexdigest()

    def format_summary(self) -> str:
        """Summarise the loaded and dropped rows.

        Returns
        -------
        str
            One sentence with the row and molecule counts, the dropped rows by cause, the flagged labels,
            and any missing target columns or pooled recipes.
        """
        causes = ", ".join(f"{count:,} {cause}" for cause, count in self.dropped_counts.most_common())
        text = f"{format_count(len(self), 'row')} of {format_count(len(set(self.smiles)), 'molecule')}; "
        text += f"dropped {self.dropped_counts.total():,}" + (f" ({causes})" if causes else "")
        for target, count in self.flagged_label_counts.items():
            text += f"; excluded {format_count(count, 'flagged value')} of {target}"
        notes = list(self.missing_column_messages)
        unstated_count = sum(not protocol.recipe_name for protocol in self.rows["protocol"])
        if len(self.recipe_names) > 1 or (self.recipe_names and unstated_count):
            names = [f"'{name}'" for name in self.recipe_names]
            names += [f"none stated ({format_count(unstated_count, 'row')})"] * bool(unstated_count)
            notes.append(f"pooled the recipes {', '.join(names)}")
        return "; ".join([text, *notes]) + "."

    def featurize_rows(
        self, blocks: Iterable[str], executor: Executor | None = None, quiet: bool = True
    ) -> tuple["Dataset", FeatureTable]:
        """Compute features, and drop the rows for which that fails.

        Parameters
        ----------
        blocks : iterable of str
            The names of the feature blocks.
        executor : concurrent.futures.Executor, optional
            Computes uncached features in parallel. By default they are computed in this process.
        quiet : bool, default True
            Whether to hide the progress display.

        Returns
        -------
        dataset : Dataset
            The rows that have features. The others are added to `dropped_counts`.
        features : FeatureTable
            The features of those rows, in the same order.
        """
        features = compute_features(list(self.smiles), blocks, executor=executor, quiet=quiet)
        valid_indices = np.flatnonzero(features.errors == "")
        failure_counts = Counter(f"with {error.partition(':')[0]}" for error in features.errors if error)
        valid_dataset = replace(self[valid_indices], dropped_counts=self.dropped_counts + failure_counts)
        return valid_dataset, features[valid_indices]


def load_data(
    data: TableSource | Sequence[TableSource],
    targets: str | Sequence[str],
    *,
    group: str | None = None,
    recipe: RecipeChoice = None,
    smiles_column: str | None = None,
    id_column: str | None = None,
    mix_levels: bool = False,
    keep_flagged: bool = False,
    keep_outliers: bool = False,
    families: FamilySpec | None = None,
    seed: int = 0,
) -> Dataset:
    """Load labelled molecules from projects, table files or DataFrames.

    A row is dropped, and counted in `Dataset.dropped_counts`, if it is unfinished, unreadable, of another
    recipe, not a valid neutral closed-shell molecule, or has no usable label.

    Parameters
    ----------
    data : str, Path or pandas.DataFrame, or a sequence of these
        The project directories, table files or DataFrames to pool.
    targets : str or sequence of str
        The label columns. Headings match regardless of letter case, separators and brackets.
    group : str, optional
        The column that contains each row's group, for a group split. It must not be blank.
    recipe : Recipe, str or Path, optional
        Selects the results table of a project, or the rows of a table that has a `recipe` column.
    smiles_column, id_column : str, optional
        The SMILES column and the id column of a file or DataFrame. By default they are detected.
    mix_levels : bool, default False
        Whether to pool labels from different levels of theory or recipes.
    keep_flagged : bool, default False
        Whether to keep labels that the row's flags mark as unreliable.
    keep_outliers : bool, default False
        Whether to accept labels that look like missing-value codes or values in another unit.
    families : str, sequence of str or mapping, optional
        How to assign each row a family for leave-one-family-out validation: a column name, `scaffold`,
        `random:N`, `acceptors`, or fragments as `NAME=SMARTS` strings or a mapping from name to SMARTS.
    seed : int, default 0
        The seed for `families="random:N"`.

    Returns
    -------
    Dataset
        The usable rows, with labels `y` of shape (n_rows, n_targets) in the units of the source columns.

    Raises
    ------
    InputError
        If a column is missing, a label is not a number, the protocols differ without `mix_levels`, or a
        label is an outlier without `keep_outliers`.
    """
    tables = [data] if isinstance(data, str | Path | pandas.DataFrame) else list(data)
    target_names = list(dict.fromkeys([targets] if isinstance(targets, str) else targets))
    if not tables or not target_names:
        raise InputError("expected at least one project or table, and at least one target column")
    sources = [
        source
        for number, table in enumerate(tables, start=1)
        for name in [f"DataFrame {number}" if isinstance(table, pandas.DataFrame) else str(table)]
        for source in read_source(table, name, recipe, smiles_column, id_column, all_tables=mix_levels)
    ]
    for source in sources:
        _require_any_column(source.name, target_names, [source])
        _require_any_column(source.name, [group] if group else [], [source])
    for name in target_names:
        _require_any_column("the data", [name], sources)
    missing_column_messages = tuple(
        f"{source.name} has no column {name}"
        for source in sources
        for name in target_names
        if source.find_column(name) is None
    )

    row_metadata = []
    labels = []
    row_cells = []
    dropped_counts = Counter[str]()
    flagged_label_counts = Counter[str]()
    is_spectral = [find_result_column(name) in _SPECTRUM_COLUMNS for name in target_names]
    for source in sources:
        columns = [source.find_column(name) or name for name in target_names]
        filters = [FlagFilter(column, source.headings) for column in columns]
        group_column = group and source.find_column(group)
        identities = source.identify_rows(_select_rows(source, recipe, mix_levels))
        for row, protocol, (smiles, cause) in zip(source.rows, source.protocols, identities, strict=True):
            if cause:
                dropped_counts[cause] += 1
                continue
            values = [parse_number(row, column, source.name) for column in columns]
            flagged_targets = []
            for index, flag_filter in enumerate(filters):
                if not (keep_flagged or math.isnan(values[index])) and flag_filter.excludes_value(row.extra):
                    values[index] = math.nan
                    flagged_targets.append(target_names[index])
            if all(map(math.isnan, values)):
                dropped_counts["flagged" if flagged_targets else "without a label"] += 1
                continue
            group_name = row.extra.get(group_column, "") if group_column else ""
            if group and not group_name:
                raise InputError(f"{source.name}, line {row.line}: the group column '{group}' is blank")
            flagged_label_counts.update(flagged_targets)
            if not np.isfinite(values)[is_spectral].any():
                protocol = replace(protocol, spectrum="")
            row_metadata.append(
                (
                    row.id,
                    smiles,
                    source.name,
                    row.line,
                    protocol.level,
                    protocol,
                    source.is_project,
                    group_name,
                )
            )
            labels.append(values)
            row_cells.append(row.extra)
    frame = pandas.DataFrame(row_metadata, columns=_ROW_COLUMNS)
    if families is not None and row_metadata:
        molecules = list(frame["smiles"])
        frame["family"] = assign_families(
            families, row_cells, molecules, collapse_stereoisomers(molecules), seed
        )
    y = np.array(labels).reshape(-1, len(target_names))
    dataset = Dataset(
        frame,
        y,
        target_names,
        bool(group),
        dropped_counts,
        flagged_label_counts,
        missing_column_messages,
        keep_outliers,
    )
    require_comparable_labels([dataset], mix_levels)
    return dataset


def require_comparable_labels(datasets: Sequence[Dataset], mix_levels: bool) -> None:
    """Raise InputError on differing protocols unless `mix_levels`, or on outliers unless `keep_outliers`."""
    if not mix_levels:
        first_dataset, *added_datasets = datasets
        # Each dataset numbers its DataFrames from 1, so equal names do not imply the same source.
        added_protocols = [
            replace(protocol, source=f"{protocol.source} (added)")
            for dataset in added_datasets
            for protocol in dataset.protocols
        ]
        require_one_protocol([*first_dataset.protocols, *added_protocols])
    if any(dataset.keep_outliers for dataset in datasets):
        return
    rows = pandas.concat([dataset.rows for dataset in datasets])
    locations = [
        f"{source}, id '{row_id}'" if from_project else f"{source}, line {line}"
        for source, line, row_id, from_project in rows[["source", "line", "id", "from_project"]].to_numpy()
    ]
    for target, values in zip(
        datasets[0].targets, np.vstack([dataset.y for dataset in datasets]).T, strict=True
    ):
        # A value that qcflow computed is neither a sentinel nor in another unit.
        is_computed = rows["from_project"].to_numpy(bool) & (find_result_column(target) == target)
        require_no_outliers(target, values, locations, is_computed)


def require_labels(dataset: Dataset, min_molecule_count: int) -> None:
    for target, y in zip(dataset.targets, dataset.y.T, strict=True):
        is_labelled = np.isfinite(y)
        if (molecule_count := len(set(dataset.smiles[is_labelled]))) < min_molecule_count:
            raise InputError(
                f"{target} has labels for only {format_count(molecule_count, 'molecule')}, "
                f"and at least {min_molecule_count} are needed. The data have {dataset.format_summary()}"
            )
        if np.ptp(y[is_labelled]) == 0:
            raise InputError(f"{target} is {y[is_labelled][0]:g} in every row; a target must not be constant")


def _select_rows(source: SourceTable, recipe: RecipeChoice, mix_levels: bool) -> list[bool]:
    if any(is_selected := source.select_rows(recipe)) or not source.rows:
        return is_selected
    if mix_levels:
        return source.select_rows(None)
    available_recipes = " and ".join(
        dict.fromkeys(f"'{protocol.recipe_name}'" for protocol in source.protocols)
    )
    requested_name = getattr(recipe, "name", recipe)
    raise InputError(
        f"{source.name} has no results for the recipe '{requested_name}', only for {available_recipes}"
    )


def _require_any_column(
    source_name: str, alternative_columns: Sequence[str], sources: Sequence[SourceTable]
) -> None:
    if alternative_columns and not any(
        source.find_column(column) for source in sources for column in alternative_columns
    ):
        columns = dict.fromkeys(heading for source in sources for heading in source.headings)
        columns_text = (
            f"besides ids and SMILES it has {', '.join(columns)}" if columns else "it has only ids and SMILES"
        )
        raise InputError(
            f"no column {' or '.join(map(repr, alternative_columns))} in {source_name}; {columns_text}"
        )
