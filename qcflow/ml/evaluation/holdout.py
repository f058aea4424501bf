"""Comparison of models, feature sets and training set sizes on one fixed test set."""

import json
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from qcflow.errors import InputError
from qcflow.ml.data.dataset import Dataset, load_data, require_comparable_labels, require_labels
from qcflow.ml.data.sources import TableSource
from qcflow.ml.data.splits import compute_split_keys, make_holdout_split, sample_rows_by_key
from qcflow.ml.evaluation.fit_cache import FitCache
from qcflow.ml.evaluation.fit_task import FitTask, run_fit_task
from qcflow.ml.features.blocks import NUMBERED_FEATURE_SETS
from qcflow.ml.model_selection.optuna_search import Search
from qcflow.ml.models.config import MODEL_NAMES, ModelConfig
from qcflow.ml.models.registry import GRAPH_NETWORK_NAMES
from qcflow.ml.training.trainer import MEAN_BASELINE, MIN_MOLECULE_COUNT, resolve_dataset_and_split
from qcflow.ml.utils.extras import is_extra_installed
from qcflow.ml.utils.metrics import score_targets
from qcflow.ml.utils.outputs import check_output_directory, write_table, write_text
from qcflow.ml.utils.overwriting import remove_output
from qcflow.ml.utils.parallel import map_ordered
from qcflow.ml.utils.similarity import compute_mean_tversky
from qcflow.utils.progress import ProgressDisplay
from qcflow.utils.text import format_count

_MARKER_FILE_NAME = "evaluation.json"
_AUGMENTATION_SIZES = (500, 1000, 2000, 4000, 8000)
_SCORE_COLUMNS = (
    *("target", "model", "features", "train_rows", "test_rows", "mae", "rmse", "r2"),
    *("feature_length", "features_kept", "hyperparameters", "cpu_seconds", "error"),
)


@dataclass(frozen=True)
class Evaluation:
    """The tables of `evaluate`. With an output directory, each is also written to NAME.csv.

    Attributes
    ----------
    grid
        Test MAE and RMSE, in the unit of the target, and R² for each target, model and feature set, and for
        the mean baseline.
    diversity
        The mean Tversky similarity of each molecule to the others, on MACCS keys.
    learning_curve
        The columns of `grid` for each training set size; None without `curve`.
    augmentation_curve
        The columns of `grid` for each number of `added_rows`; None without `augment`.
    """

    grid: pandas.DataFrame
    diversity: pandas.DataFrame
    learning_curve: pandas.DataFrame | None = None
    augmentation_curve: pandas.DataFrame | None = None


def evaluate(
    data: Dataset | TableSource | Sequence[TableSource],
    targets: str | Sequence[str] = (),
    output: str | Path | None = None,
    *,
    models: str | Sequence[str] = ("default", "linear"),
    features: str | Sequence[str] = (),
    search: Search = Search(trials=0),  # noqa: B008 (frozen)
    split: str | None = None,
    test_fraction: float = 0.2,
    subsample: int | None = None,
    curve: bool = False,
    augment: Dataset | TableSource | Sequence[TableSource] | None = None,
    sizes: Sequence[int] = (),
    mix_levels: bool = False,
    tversky: tuple[float, float] = (0.5, 0.5),
    seed: int = 0,
    executor: Executor | None = None,
    quiet: bool = False,
) -> Evaluation:
    """Score each model with each feature set on one held-out test set.

    Parameters
    ----------
    data
        A `Dataset` without families, or projects, files or DataFrames.
    targets
        Names of the target columns. Optional with a `Dataset`.
    output
        Directory for the tables and plots. Finished fits are cached there, so an interrupted call resumes.
    models
        Model names, or `all`.
    features
        Feature set names, or `all` for every numbered set. The default is that of each model.
    search
        Budget of the hyperparameter search of each fit. The default disables tuning.
    split
        `random`, `scaffold` or `group`. The default is `group` if `data` has groups, and otherwise `random`.
    test_fraction
        Approximate fraction of rows to hold out.
    subsample
        Number of molecules to sample from `data` first; None uses all.
    curve
        Whether to train also on nested samples of the training rows.
    augment
        Extra data, of which nested samples are added to the training rows. Rows that repeat a molecule of
        `data`, or share a scaffold or group with the test rows under those splits, are excluded.
    sizes
        Sample sizes of the curves, in molecules. The default is successive halves of the training set for
        `curve`, and 500 to 8,000 for `augment`.
    mix_levels
        Whether `augment` may have another level of theory or recipe than `data`.
    tversky
        The weights (α, β) of the Tversky similarity in `diversity`.
    seed
        Seed of the split, the samples, the searches and the models.
    executor
        Executor for the features and the fits; None runs them in this process.
    quiet
        Whether to suppress progress output.

    Returns
    -------
    Evaluation
        The result tables.

    Raises
    ------
    InputError
        If an argument is invalid, `data` has families or fewer than 30 labelled molecules, or `output` holds
        unrelated files.
    """
    print_message = ProgressDisplay(quiet).print_message
    model_configs = build_model_configs(models, features, seed, quiet)
    output_directory = None if output is None else Path(output)
    if output_directory:
        check_output_directory(output_directory, _MARKER_FILE_NAME, "targets")
    if min([*sizes, subsample or 1]) < 1 or min(tversky) < 0:
        raise InputError(
            "sizes and subsample must be at least 1, and the tversky weights at least 0, "
            f"not sizes={list(sizes)}, subsample={subsample} and tversky={tversky}"
        )
    data, split = resolve_dataset_and_split(data, targets, split)
    if "family" in data.rows:
        raise InputError("data was loaded with families; use `extrapolate`, which holds them out")
    if augment is not None:
        augment = (
            augment
            if isinstance(augment, Dataset)
            else load_data(augment, data.targets, mix_levels=mix_levels)
        )
        if (augment.targets, augment.has_groups) != (data.targets, data.has_groups):
            raise InputError("augment must be loaded with the same targets and group column as data")
        require_comparable_labels([data, augment], mix_levels)
    blocks = {block for model_config in model_configs for block in model_config.required_blocks}
    data = data[sample_rows_by_key(data.smiles, subsample, seed + 1)] if subsample else data
    data, feature_table = data.featurize_rows(sorted({*blocks, "maccs"}), executor, quiet)
    require_labels(data, MIN_MOLECULE_COUNT)
    print_message(data.format_summary())

    split_keys = compute_split_keys(list(data.smiles), split, data.groups)
    train_indices, test_indices = make_holdout_split(split_keys, test_fraction, seed)
    train_dataset = data[train_indices]
    test_dataset = data[test_indices]
    training_sets_by_table = {"grid": [train_dataset]}
    if curve:
        molecule_count = len(set(train_dataset.smiles))
        halved_sizes = [molecule_count // 2**n for n in range(1, 6) if molecule_count // 2**n >= 10]
        training_sets_by_table["learning_curve"] = [
            train_dataset[sample_rows_by_key(train_dataset.smiles, size, seed)]
            for size in _select_curve_sizes(sizes or halved_sizes, molecule_count)
        ] + [train_dataset]
    if augment is not None:
        augmentation_dataset = _select_augmentation_rows(augment, data, split_keys[test_indices], split)
        print_message(
            f"Augmentation data: {format_count(len(augmentation_dataset), 'row')} disjoint from the test set."
        )
        augmentation_dataset = augmentation_dataset[
            sample_rows_by_key(augmentation_dataset.smiles, max(sizes or _AUGMENTATION_SIZES), seed)
        ]
        augmentation_dataset, _ = augmentation_dataset.featurize_rows(sorted(blocks), executor, quiet)
        molecule_count = len(set(augmentation_dataset.smiles))
        augmentation_sizes = [
            *_select_curve_sizes(sizes or _AUGMENTATION_SIZES, molecule_count),
            molecule_count,
        ]
        training_sets_by_table["augmentation_curve"] = [
            train_dataset,
            *(
                _concatenate_datasets(
                    train_dataset,
                    augmentation_dataset[sample_rows_by_key(augmentation_dataset.smiles, size, seed)],
                )
                for size in augmentation_sizes
            ),
        ]

    if output_directory:
        metadata = {"data_sha256": data.sha256, "targets": data.targets, "split": split, "seed": seed}
        write_text(
            json.dumps(
                metadata | {"train_rows": len(train_dataset), "test_rows": len(test_dataset)}, indent=1
            ),
            output_directory / _MARKER_FILE_NAME,
        )
    tasks_by_table = {
        name: [
            FitTask(model_config, search, training_set, training_keys, test_dataset)
            for training_set in training_sets
            for training_keys in [compute_split_keys(list(training_set.smiles), split, training_set.groups)]
            for model_config in model_configs
        ]
        for name, training_sets in training_sets_by_table.items()
    }
    tables = _run_fit_tasks(
        tasks_by_table, FitCache(output_directory) if output_directory else None, executor, quiet
    )
    mean_baseline = pandas.DataFrame(
        score_targets(data.targets, test_dataset.y, np.nanmean(train_dataset.y, axis=0))
    )
    mean_baseline = mean_baseline.assign(
        model=MEAN_BASELINE, features="", train_rows=len(train_dataset), error=""
    )
    tables["grid"] = pandas.concat([tables["grid"], mean_baseline], ignore_index=True)
    if augment is not None:
        tables["augmentation_curve"].insert(
            4, "added_rows", tables["augmentation_curve"]["train_rows"] - len(train_dataset)
        )
    diversity = data.rows[["id", "smiles", "source"]].assign(
        mean_tversky=compute_mean_tversky(feature_table.blocks["maccs"], *tversky)
    )
    evaluation = Evaluation(diversity=diversity.reset_index(drop=True), **tables)
    if output_directory:
        save_tables(evaluation, output_directory)
    return evaluation


def expand_names(names: str | Sequence[str], all_names: Sequence[str]) -> list[str]:
    names = [names] if isinstance(names, str) else names
    return list(
        dict.fromkeys(
            expanded_name for name in names for expanded_name in (all_names if name == "all" else [name])
        )
    )


def build_model_configs(
    models: str | Sequence[str], features: str | Sequence[str], seed: int, quiet: bool
) -> list[ModelConfig]:
    available_models = [
        model for model in MODEL_NAMES if model not in GRAPH_NETWORK_NAMES or is_extra_installed("gnn")
    ]
    if "all" in models and len(available_models) < len(MODEL_NAMES):
        ProgressDisplay(quiet).print_message(
            f"Skipping {' and '.join(GRAPH_NETWORK_NAMES)}, which need the 'gnn' extra."
        )
    if not models:
        raise InputError("models is empty; name at least one model")
    feature_sets: Sequence[str | None] = expand_names(features, list(NUMBERED_FEATURE_SETS))
    return [
        ModelConfig(model, feature_set, seed=seed)
        for model in expand_names(models, available_models)
        for feature_set in (feature_sets if feature_sets and model not in GRAPH_NETWORK_NAMES else [None])
    ]


def _select_curve_sizes(sizes: Sequence[int], molecule_count: int) -> list[int]:
    return sorted({size for size in sizes if size < molecule_count})


def _select_augmentation_rows(
    augmentation_dataset: Dataset, dataset: Dataset, test_keys: np.ndarray, split: str
) -> Dataset:
    """Return the augmentation rows that have a new molecule and a split key outside the test set."""
    # Compute the keys on the combined rows, because a shared molecule can merge two groups.
    combined_dataset = _concatenate_datasets(dataset, augmentation_dataset)
    keys = pandas.Series(compute_split_keys(list(combined_dataset.smiles), split, combined_dataset.groups))
    combined_test_keys = keys[: len(dataset)][
        np.isin(compute_split_keys(list(dataset.smiles), split, dataset.groups), test_keys)
    ]
    is_excluded = (
        keys[len(dataset) :].isin(combined_test_keys).to_numpy()
        | augmentation_dataset.rows["smiles"].isin(dataset.smiles).to_numpy()
    )
    if is_excluded.all():
        raise InputError("every row of augment repeats a molecule of data, or overlaps the test set")
    return augmentation_dataset[np.flatnonzero(~is_excluded)]


def _concatenate_datasets(first: Dataset, second: Dataset) -> Dataset:
    return replace(first, rows=pandas.concat([first.rows, second.rows]), y=np.vstack([first.y, second.y]))


def _run_fit_tasks(
    tasks_by_table: dict[str, list[FitTask]], cache: FitCache | None, executor: Executor | None, quiet: bool
) -> dict[str, pandas.DataFrame]:
    tasks_by_key = {task.cache_key: task for tasks in tasks_by_table.values() for task in tasks}
    scores_by_key = {
        key: cached_scores for key in tasks_by_key if cache and (cached_scores := cache.load_result(key))
    }
    pending_tasks = {key: task for key, task in tasks_by_key.items() if key not in scores_by_key}
    ProgressDisplay(quiet).print_message(
        f"{format_count(len(pending_tasks), 'fit')} to run; {len(scores_by_key):,} cached."
    )
    with ProgressDisplay(quiet).track_count("Fits", len(pending_tasks)) as advance_progress:
        results = map_ordered(
            partial(run_fit_task, cache), pending_tasks.values(), executor if len(pending_tasks) > 1 else None
        )
        for key, result in zip(pending_tasks, results, strict=True):
            scores_by_key[key] = result
            advance_progress(1)
    return {
        table_name: pandas.DataFrame(
            [{"error": ""} | row for task in tasks for row in scores_by_key[task.cache_key]],
            columns=_SCORE_COLUMNS,
        )
        for table_name, tasks in tasks_by_table.items()
    }


def save_tables(evaluation: Any, output_directory: Path) -> None:
    """Write each table of the dataclass `evaluation` as CSV, and its plot if it has one."""
    from qcflow.ml.evaluation import plots

    for name in (field.name for field in fields(evaluation)):
        if (table := getattr(evaluation, name)) is not None:
            write_table(table, output_directory / f"{name}.csv")
            plots.plot_table(name, table, output_directory)
        else:
            # Remove a stale curve, which could be mistaken for this run's. Its fits stay in the cache.
            for suffix in ("csv", "png"):
                remove_output(output_directory / f"{name}.{suffix}")
