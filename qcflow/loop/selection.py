"""Selection of one batch from a pool, which `suggest` returns and each round of the loop computes."""

from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path

import numpy as np
import pandas

from qcflow import ml
from qcflow.errors import InputError
from qcflow.loop.rounds import is_round_file
from qcflow.ml.active_learning.batch import AcquisitionConfig, Goal, PoolCandidate, select_batch
from qcflow.ml.features.compute import try_canonicalize_smiles
from qcflow.ml.utils.outputs import check_table_output, write_table
from qcflow.molecules.reading import MoleculeSource
from qcflow.recipe import Recipe, load_recipe
from qcflow.runners.molecule_input import MoleculeList, describe_validation
from qcflow.store.columns import BATCH_COLUMNS
from qcflow.store.key_migration import find_renamed_molecules
from qcflow.store.project import Project
from qcflow.store.results import ProjectResults
from qcflow.utils.progress import ProgressDisplay
from qcflow.utils.text import format_count

Paths = str | Path | Sequence[str | Path]
# By canonical SMILES: whether the excluded molecule has, or is expected to get, a label.
ExcludedMolecules = dict[str, bool]


def suggest(
    model: ml.Model | str | Path,
    pool: MoleculeSource,
    n: int,
    output: str | Path | None = None,
    *,
    goal: Goal = "learn",
    targets: str | Sequence[str] = (),
    exclude: Paths = (),
    recipe: Recipe | str | Path | None = None,
    weigh_cost: bool = True,
    seed: int = 0,
    smiles_column: str | None = None,
    id_column: str | None = None,
    overwrite: bool = False,
    executor: Executor | None = None,
    quiet: bool = False,
) -> pandas.DataFrame:
    """Select the molecules of a pool to compute next.

    Rows that `run` would reject, duplicates and the model's training molecules are skipped.

    Parameters
    ----------
    model : Model, str or Path
        A trained model, or its directory.
    pool : MoleculeSource
        The candidate molecules, in any form that `qcflow.run` accepts.
    n : int
        The batch size.
    output : str or Path, optional
        The CSV file to write the batch to.
    goal : {"learn", "low"}
        "learn" reduces the model's uncertainty over the pool; "low" searches for low values of one target.
    targets : str or sequence of str
        The model's targets to select for; all of them by default.
    exclude : str, Path or sequence of these
        Projects or molecule lists whose molecules are skipped.
    recipe : Recipe, str or Path, optional
        The recipe for validation and cost estimates; by default that of the first project in `exclude`,
        or "lambda". If it is given, only its table of each project is excluded.
    weigh_cost : bool
        Whether "learn" maximises the gain per estimated core-hour rather than per molecule.
    seed : int
        The seed for subsampling a large pool.
    smiles_column, id_column : str, optional
        The columns of `pool` with the SMILES and the IDs; detected by default.
    overwrite : bool
        Whether to replace an `output` that is not an earlier batch.
    executor : concurrent.futures.Executor, optional
        Computes the features in parallel.
    quiet : bool
        Whether to suppress progress messages.

    Returns
    -------
    pandas.DataFrame
        Up to `n` rows, best first: `id`, `smiles`, `estimated_core_hours`, the predictions with their
        intervals, `out_of_domain`, `similarity`, and the other columns of `pool`.

    Raises
    ------
    InputError
        If an argument is invalid, `output` may not be replaced, or no candidate remains.
    """
    require_positive("n", n)
    molecule_list = MoleculeList(pool, smiles_column, id_column)
    excluded_paths = to_path_list(exclude)
    if output is not None:
        input_paths = [*excluded_paths, *filter(None, [molecule_list.file_path])]
        check_table_output(Path(output), input_paths, BATCH_COLUMNS, "suggestions", overwrite)
        if is_round_file(Path(output)):
            raise InputError(f"{output} is a round of a loop; choose another name")
    model = ml.load_model(model)
    acquisition = AcquisitionConfig(goal, to_name_list(targets), weigh_cost, seed)
    acquisition.get_target_indices(model.targets)
    projects = [Project(path) for path in excluded_paths if path.is_dir()]
    resolved_recipe = choose_recipe(recipe, projects[0] if projects else None)
    excluded_molecules: ExcludedMolecules = {}
    for path in excluded_paths:
        if not path.is_dir():
            excluded_molecules |= {
                candidate.molecule: True
                for candidate in list_candidates(
                    MoleculeList(path), resolved_recipe, ProgressDisplay(quiet=True)
                )
            }
    for project in projects:
        for table in project.tables if recipe is None else [project.get_table(resolved_recipe)]:
            excluded_molecules |= collect_excluded_molecules(ProjectResults(project, table.combined_recipe))
    candidates = list_candidates(molecule_list, resolved_recipe, ProgressDisplay(quiet))
    batch = select_next_batch(model, candidates, excluded_molecules, n, acquisition, executor, quiet)
    if batch.empty:
        raise InputError("no molecule of the pool is left: each is rejected, excluded or in the training set")
    if output is not None:
        write_table(batch, Path(output), keep_backup=not overwrite)
    return batch


def select_next_batch(
    model: ml.Model | None,
    candidates: list[PoolCandidate],
    excluded_molecules: ExcludedMolecules,
    batch_size: int,
    acquisition: AcquisitionConfig,
    executor: Executor | None,
    quiet: bool,
) -> pandas.DataFrame:
    # The canonical SMILES may have changed with qcflow or RDKit since the model was saved.
    training_molecules = (
        {try_canonicalize_smiles(smiles)[0] for smiles in model.calibrated_model.smiles} if model else set()
    )
    eligible_candidates = [
        candidate
        for candidate in candidates
        if candidate.molecule not in excluded_molecules and candidate.molecule not in training_molecules
    ]
    pending_molecules = [
        molecule
        for molecule, expects_label in excluded_molecules.items()
        if expects_label and molecule not in training_molecules
    ]
    skipped_count = len(candidates) - len(eligible_candidates)
    ProgressDisplay(quiet).print_message(
        f"Selecting from {format_count(len(eligible_candidates), 'molecule')}; "
        f"{skipped_count:,} are excluded or in the training set."
    )
    return select_batch(
        model, eligible_candidates, batch_size, acquisition, pending_molecules, executor, quiet
    )


def list_candidates(
    molecule_list: MoleculeList, recipe: Recipe, progress: ProgressDisplay
) -> list[PoolCandidate]:
    """Return each distinct molecule that `run` would accept."""
    validations = molecule_list.validate_rows(recipe)
    if rejections := [validation for validation in validations if validation.reason]:
        first_rejection = f"line {rejections[0].row.line}: {rejections[0].reason}"
        if len(rejections) == len(validations):
            raise InputError(
                f"every row of {molecule_list.file_path or 'the list'} is rejected, such as {first_rejection}"
            )
        progress.print_message(
            f"Skipping {format_count(len(rejections), 'row')} that `run` would reject, "
            f"such as {first_rejection}"
        )
    unique_validations = (validation for validation in validations if validation.duplicate_of is None)
    return [
        PoolCandidate(
            validation.row, validation.canonical, describe_validation(validation, recipe)["core_hours"]
        )
        for validation in unique_validations
        if validation.canonical
    ]


def collect_excluded_molecules(results: ProjectResults) -> ExcludedMolecules:
    renamed_molecules = find_renamed_molecules(results.project)
    return {
        renamed_molecules.get(molecule, molecule): results.get_summary(molecule).cells["status"] != "failed"
        for molecule in results.table.requested_recipes
    }


def choose_recipe(recipe: Recipe | str | Path | None, project: Project | None) -> Recipe:
    """Return `recipe`, or else the recipe of the project's first table, or else the default."""
    if recipe is not None:
        return project.resolve_recipe(recipe) if project else load_recipe(recipe)
    return project.tables[0].recipes[-1] if project and project.tables else load_recipe()


def require_positive(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < np.inf:
        raise InputError(f"{name} must be a number above 0, not {value}")


def to_path_list(paths: Paths) -> list[Path]:
    return [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | Path) else paths)]


def to_name_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))
