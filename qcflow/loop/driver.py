"""Rounds of batch selection, DFT and training."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas

from qcflow import ml
from qcflow.errors import InputError
from qcflow.loop.rounds import RoundHistory, limit_to_budget, read_batch, resolve_targets
from qcflow.loop.selection import (
    Paths,
    choose_recipe,
    collect_excluded_molecules,
    list_candidates,
    require_positive,
    select_next_batch,
    to_name_list,
    to_path_list,
)
from qcflow.ml.active_learning.batch import AcquisitionConfig, Goal
from qcflow.ml.data.sources import require_one_table
from qcflow.ml.models.config import ModelConfig
from qcflow.ml.training.trainer import MIN_MOLECULE_COUNT
from qcflow.molecules.reading import MoleculeSource
from qcflow.recipe import Recipe
from qcflow.runners import runner
from qcflow.runners.cluster_factory import create_cluster_provider
from qcflow.runners.molecule_input import MoleculeList
from qcflow.store.key_migration import rekey_project
from qcflow.store.layout import is_project
from qcflow.store.project import Project
from qcflow.store.results import ProjectResults
from qcflow.utils.progress import ProgressDisplay
from qcflow.utils.text import format_count

if TYPE_CHECKING:
    from distributed import Client


def run_loop(
    pool: MoleculeSource,
    project: str | Path,
    n: int,
    *,
    rounds: int | None = None,
    core_hours: float | None = None,
    goal: Goal = "learn",
    targets: str | Sequence[str] = (),
    recipe: Recipe | str | Path | None = None,
    data: Paths = (),
    features: str | None = None,
    weigh_cost: bool = True,
    seed: int = 0,
    workers: int | None = None,
    threads: int | None = None,
    device: Literal["auto", "cpu", "gpu"] = "auto",
    scheduler: "str | Client | None" = None,
    smiles_column: str | None = None,
    id_column: str | None = None,
    open_executor: Callable[[], AbstractContextManager[Executor | None]] = nullcontext,
    quiet: bool = False,
    workers_per_gpu: int | None = None,
) -> pandas.DataFrame:
    """Repeat batch selection, DFT and training until `rounds` or `core_hours` is reached.

    The loop also ends when the pool is exhausted. Until each target has 30 labels there is no model, and
    batches are selected for structural coverage. The same call resumes after an interruption.

    Parameters
    ----------
    pool : MoleculeSource
        The candidate molecules, in any form that `qcflow.run` accepts.
    project : str or Path
        The project directory, new or existing. The batches and the model are saved in its `loop/`.
    n : int
        The batch size of each round.
    rounds : int, optional
        The total number of rounds, including those of earlier calls.
    core_hours : float, optional
        The DFT budget of all rounds, in core-hours. At least one of `rounds` and `core_hours` is required.
    goal : {"learn", "low"}
        "learn" reduces the model's uncertainty over the pool; "low" searches for low values of one target.
    targets : str or sequence of str
        The result columns to train on; by default each λ that the recipe computes.
    recipe : Recipe, str or Path, optional
        By default that of the earlier rounds, or of the project's only table, or "lambda".
    data : str, Path or sequence of these
        Additional projects or tables to train on, at the recipe's level of theory.
    features : str, optional
        The feature set, as for `qcflow.ml.train`.
    weigh_cost : bool
        Whether "learn" maximises the gain per estimated core-hour rather than per molecule.
    seed : int
        The seed for training and selection.
    workers, threads : int, optional
        The number of DFT workers and the threads of each, as for `qcflow.run`.
    device : {"auto", "cpu", "gpu"}
        The device for DFT.
    scheduler : str or distributed.Client, optional
        An existing Dask cluster for DFT, as for `qcflow.run`.
    smiles_column, id_column : str, optional
        The columns of `pool` with the SMILES and the IDs; detected by default.
    open_executor : callable
        Returns a context manager that yields the executor for features and training, or None. It is
        exited before each round's DFT, to release the cores.
    quiet : bool
        Whether to suppress progress messages.
    workers_per_gpu : int, optional
        The number of DFT workers that share each GPU, as for `qcflow.run`.

    Returns
    -------
    pandas.DataFrame
        One row per round: `round`, `molecules`, `done`, `estimated_core_hours`, `core_hours`, and
        `TARGET_lowest` and `TARGET_mae` in the unit of each target.

    Raises
    ------
    InputError
        If an argument is invalid, or `recipe` differs from that of the earlier rounds.
    """
    if rounds is None and core_hours is None:
        raise InputError("the loop needs a stopping criterion: pass --rounds, --core-hours or both")
    require_positive("n", n)
    require_positive("rounds", rounds)
    require_positive("core_hours", core_hours)
    project_directory = Path(project).expanduser()
    progress = ProgressDisplay(quiet)
    history = RoundHistory(project_directory)
    existing_project = Project(project_directory) if is_project(project_directory) else None
    requested_recipe = None if recipe is None else choose_recipe(recipe, existing_project)
    if (resolved_recipe := history.resolve_recipe(requested_recipe)) is None:
        if existing_project:
            require_one_table(existing_project, str(project_directory))
        resolved_recipe = choose_recipe(None, existing_project)
    target_names = resolve_targets(to_name_list(targets), resolved_recipe)
    acquisition = AcquisitionConfig(goal, target_names, weigh_cost, seed)
    model_config = ModelConfig(features=features, seed=seed)
    acquisition.get_target_indices(target_names)
    _require_level_of_theory(to_path_list(data), target_names, resolved_recipe)
    dft_runner = runner.Runner(
        create_cluster_provider(workers, threads, device, scheduler, workers_per_gpu), quiet
    )
    molecule_list = MoleculeList(pool, smiles_column, id_column)
    candidates = list_candidates(molecule_list, resolved_recipe, progress)
    input_paths = [
        Path(source)
        for source in (molecule_list.file_path, recipe, *to_path_list(data))
        if isinstance(source, str | Path)
    ]
    rekey_project(Project.open_or_create(project_directory, input_paths))
    history.save_recipe(resolved_recipe)

    while True:
        # The last batch may be incomplete; running a complete one again is a no-op.
        for batch_file in history.batch_files[-1:]:
            dft_runner.run_molecules(
                MoleculeList(read_batch(batch_file), "smiles", "id", is_batch=True),
                project_directory,
                resolved_recipe,
            )
        results = history.load_results(resolved_recipe)
        summary = history.write_summary(results, target_names)
        with open_executor() as executor:
            model = _load_or_train_model(
                history,
                results,
                to_path_list(data),
                resolved_recipe,
                target_names,
                model_config,
                executor,
                quiet,
            )
            if rounds is not None and len(summary) >= rounds:
                return summary
            excluded_molecules = collect_excluded_molecules(results) if results else {}
            round_acquisition = replace(acquisition, seed=seed + len(summary))
            batch = select_next_batch(
                model, candidates, excluded_molecules, n, round_acquisition, executor, quiet
            )
        if batch.empty:
            progress.print_message("The pool is exhausted.")
            return summary
        if core_hours is not None and (batch := limit_to_budget(batch, summary, core_hours)).empty:
            progress.print_message(
                f"{summary['core_hours'].sum():.3g} core-hours are spent; "
                "no selected molecule fits the budget."
            )
            return summary
        criterion = (
            f"for the goal '{goal}'" if model else f"by structure: a model needs {MIN_MOLECULE_COUNT} labels"
        )
        progress.print_message(
            f"Round {len(summary) + 1}: {format_count(len(batch), 'molecule')}, selected {criterion}."
        )
        history.add_batch(batch)


def _load_or_train_model(
    history: RoundHistory,
    results: ProjectResults | None,
    data_paths: list[Path],
    recipe: Recipe,
    targets: list[str],
    model_config: ModelConfig,
    executor: Executor | None,
    quiet: bool,
) -> ml.Model | None:
    """Return the model of all current labels, training it unless it is saved; None with too few labels."""
    source_paths = [*data_paths, *([history.project_directory] if results else [])]
    if not source_paths:
        return None
    dataset = ml.load_data(source_paths, targets, recipe=recipe)
    dataset, _ = dataset.featurize_rows(model_config.required_blocks, executor, quiet)
    if (
        min(len(set(dataset.smiles[has_label])) for has_label in np.isfinite(dataset.y.T))
        < MIN_MOLECULE_COUNT
    ):
        return None
    # A model that is missing or corrupt is retrained.
    with suppress(InputError):
        saved_model = ml.load_model(history.model_directory)
        if (
            saved_model.about["data_sha256"] == dataset.sha256
            and saved_model.calibrated_model.model_config == model_config
        ):
            return saved_model
    return ml.train(
        dataset,
        output=history.model_directory,
        features=model_config.features,
        seed=model_config.seed,
        overwrite=True,
        executor=executor,
        quiet=quiet,
    )


def _require_level_of_theory(data_paths: list[Path], targets: list[str], recipe: Recipe) -> None:
    """Check the level of theory of `data_paths` before the first round's DFT starts."""
    for path in data_paths:
        dataset = ml.load_data(path, targets, recipe=recipe)
        if dataset.levels != [recipe.level_of_theory]:
            raise InputError(
                f"the loop computes at {recipe.level_of_theory}, but the level_of_theory of {path} is "
                f"{'; '.join(dataset.levels) or 'unknown, as it has no labels'}"
            )
