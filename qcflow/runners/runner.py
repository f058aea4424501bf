"""A complete run: add a molecule list to a project, and compute the missing parts."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from qcflow.cluster.base import ClusterProvider, ClusterRequest
from qcflow.cluster.dispatch import COMPUTE_MOLECULE, Dispatcher, MoleculeTask
from qcflow.cluster.local import LocalProvider
from qcflow.engines.method import check_method
from qcflow.engines.registry import check_engine
from qcflow.errors import STALE_FLAG, Cause, InputError
from qcflow.molecules.checking import check_rows
from qcflow.molecules.reading import ParsedRow
from qcflow.properties.registry import list_parts
from qcflow.recipe import Limits, Recipe, load_recipe
from qcflow.store.cache import RecordSummary
from qcflow.store.corrections import find_corrections
from qcflow.store.key_migration import rekey_project
from qcflow.store.project import Project, resolve_project_recipe
from qcflow.store.results import ProjectResults
from qcflow.store.results_writer import ResultsWriter, write_results
from qcflow.store.rows import Correction, InputRow
from qcflow.store.tables import DEFAULT_RESULTS_FILE_NAME
from qcflow.utils.progress import ProgressDisplay, print_warning
from qcflow.utils.text import format_count
from qcflow.workflow.cost import estimate_core_seconds

if TYPE_CHECKING:
    from qcflow.runners.molecule_input import MoleculeList

PartsByMolecule = dict[str, list[str]]  # the parts to compute, by canonical SMILES


@dataclass(frozen=True)
class RunResult:
    results: ProjectResults
    is_complete: bool  # whether all of this run's rows were computed under this run's recipe


@dataclass(frozen=True)
class Runner:
    cluster_provider: ClusterProvider = field(default_factory=LocalProvider)
    quiet: bool = False
    entry_point: str = COMPUTE_MOLECULE

    def run_molecules(
        self, molecule_list: "MoleculeList", project_directory: Path, recipe: Recipe | str | Path
    ) -> RunResult:
        recipe = resolve_project_recipe(project_directory, recipe)
        loaded_recipe = load_recipe(recipe)
        results, rows = register_molecules(
            molecule_list, project_directory, recipe, ProgressDisplay(self.quiet)
        )
        requested_parts = list_parts(loaded_recipe)
        molecules = _list_unique_molecules(rows)
        parts_by_molecule = find_missing_parts(results, molecules, requested_parts)
        recipes = dict.fromkeys(parts_by_molecule, loaded_recipe)
        # A stale record is replaced entirely, so compute every part that the table has requested for it.
        for molecule, requested_recipe in _get_requested_recipes(results, loaded_recipe.limits).items():
            if molecule in parts_by_molecule and results.get_summary(molecule).is_stale:
                parts_by_molecule[molecule] = list_parts(requested_recipe)
                recipes[molecule] = requested_recipe
        self._run_tasks(results, _create_tasks(results, parts_by_molecule, recipes))
        summaries = map(results.get_summary, molecules)
        are_all_computed = all(
            set(requested_parts).isdisjoint([*summary.missing_parts, *summary.failure_causes])
            for summary in summaries
        )
        return RunResult(results, are_all_computed and all(row.molecule for row in rows))

    def retry_failures(
        self, project_directory: Path, cause: str | None, recipe: Recipe | str | Path | None
    ) -> RunResult:
        results, parts_by_molecule, limits = find_failures(project_directory, cause, recipe)
        tasks = _create_tasks(results, parts_by_molecule, _get_requested_recipes(results, limits))
        for task in tasks:
            task.failures_to_clear = parts_by_molecule[task.record_store.smiles]
        self._run_tasks(results, tasks)
        return RunResult(
            results,
            all(results.get_summary(molecule).cells["status"] == "done" for molecule in parts_by_molecule),
        )

    def compute_pending_parts(self, project_directory: Path, recipe: Recipe) -> ProjectResults:
        """Compute all pending parts in the table of `recipe`, under that recipe's limits."""
        results = ProjectResults(Project(project_directory), recipe)
        parts_by_molecule = find_pending_parts(results)
        recipes = _get_requested_recipes(results, recipe.limits)
        self._run_tasks(results, _create_tasks(results, parts_by_molecule, recipes))
        return results

    def _run_tasks(self, results: ProjectResults, tasks: list[MoleculeTask]) -> None:
        progress = ProgressDisplay(self.quiet)
        try:
            if tasks:
                results.project.write_index()  # upgrades the format version before any record changes
                self._run_on_cluster(results, tasks, progress)
                results.project.remove_temporary_files()
            else:
                progress.print_message("Nothing to compute.")
        finally:
            # The workers have exited, so even after an interrupt the file includes all saved results.
            write_results(results)

    def _run_on_cluster(
        self, results: ProjectResults, tasks: list[MoleculeTask], progress: ProgressDisplay
    ) -> None:
        row_ids = {row.molecule: row.id for row in results.table.rows}
        basis = results.table.combined_recipe.method.basis
        preload_module = self.entry_point.partition(":")[0]
        request = ClusterRequest(
            results.project.path,
            [task.atom_count for task in tasks],
            basis,
            preload_module,
            progress.print_message,
        )
        core_seconds_by_molecule = {task.record_store.smiles: task.estimated_core_seconds for task in tasks}
        writer = ResultsWriter(results)
        with (
            self.cluster_provider.open_cluster(request) as cluster,
            progress.track_molecules(core_seconds_by_molecule),
        ):
            for task_results in Dispatcher(cluster.pools, tasks, self.entry_point).iter_completed():
                cluster.poll_cluster()
                progress.set_worker_count(sum(pool.worker_count for pool in cluster.pools))
                for task_result in task_results:
                    molecule = task_result.record.smiles
                    results.update_summary(molecule, task_result.record, task_result.record_signature)
                    status = str(results.get_summary(molecule).cells["status"])
                    progress.record_completion(
                        molecule, row_ids[molecule] or molecule, status, task_result.elapsed_seconds
                    )
                progress.refresh_bar()
                writer.save_if_due(progress.take_snapshot())


def register_molecules(
    molecule_list: "MoleculeList",
    project_directory: Path,
    recipe: Recipe | str | Path,
    progress: ProgressDisplay,
    extra_input_paths: Iterable[Path] = (),
) -> tuple[ProjectResults, list[InputRow]]:
    """Add `molecule_list` to a new or existing project. Return the table's results and the list's rows.

    The directory of a new project may already contain the list, the recipe and `extra_input_paths`.
    """
    loaded_recipe = load_recipe(recipe)
    # Validate first, so that an invalid list does not create an empty project.
    rows = molecule_list.read_input_rows(loaded_recipe, project_directory)
    input_paths = [Path(file) for file in (molecule_list.file_path, recipe) if isinstance(file, str | Path)]
    project = Project.open_or_create(project_directory, [*input_paths, *extra_input_paths])
    rekey_project(project, _list_unique_molecules(rows))
    earlier_rows = project.select_table(loaded_recipe).rows
    corrections = find_corrections(earlier_rows, rows) if molecule_list.can_correct_rows else []
    table = project.add_rows(loaded_recipe, rows, corrections)
    _report_reused_ids(earlier_rows, table.rows, corrections, progress)
    if table.file_name != DEFAULT_RESULTS_FILE_NAME:
        progress.print_message(
            f"This recipe's settings differ from those of '{project.get_table().combined_recipe.name}', "
            f"which keeps {DEFAULT_RESULTS_FILE_NAME}. This run writes to {table.file_name}."
        )
    return ProjectResults(project, loaded_recipe), rows


def _report_reused_ids(
    earlier_rows: list[InputRow],
    rows: list[InputRow],
    corrections: list[Correction],
    progress: ProgressDisplay,
) -> None:
    if corrected_ids := [correction.id for correction in corrections if correction.id]:
        progress.print_message(
            f"Replaced the molecule of {format_count(len(corrected_ids), 'row')}, "
            f"such as '{corrected_ids[0]}'. The records of the earlier molecules stay in the project."
        )
    earlier_ids = Counter(row.id for row in earlier_rows if row.id)
    if reused_ids := [
        row_id for row_id in Counter(row.id for row in rows) - earlier_ids if row_id in earlier_ids
    ]:
        progress.print_message(
            f"Added further rows under {format_count(len(reused_ids), 'existing id')}, "
            f"such as '{reused_ids[0]}'. "
            "To replace the earlier rows instead, `qcflow remove` those ids and run the list again."
        )


def find_failures(
    project_directory: Path, cause: str | None, recipe: Recipe | str | Path | None
) -> tuple[ProjectResults, PartsByMolecule, Limits]:
    """Return the results, the parts that failed with `cause` (any if None), and the limits for the retry."""
    causes = (*get_args(Cause), STALE_FLAG)
    if cause is not None and cause not in causes:
        raise InputError(f"'{cause}' is not a cause; choose one of: {', '.join(causes)}")
    project = Project(project_directory)
    method = project.get_table(recipe).combined_recipe.method
    check_engine(method)
    check_method(method)
    rekey_project(project)
    results = ProjectResults(project, recipe)
    failed_parts = {
        molecule: _select_parts(results.get_summary(molecule), cause)
        for molecule in _list_unique_molecules(results.table.rows)
    }
    limits = (results.table.recipes[-1] if recipe is None else project.resolve_recipe(recipe)).limits
    parts_by_molecule = {molecule: parts for molecule, parts in failed_parts.items() if parts}
    rejections = _find_stale_rejections(results, parts_by_molecule)
    for molecule, reason in rejections.items():
        print_warning(f"{molecule} keeps its stale record, since this version rejects it: {reason}")
    retry_parts = {
        molecule: parts for molecule, parts in parts_by_molecule.items() if molecule not in rejections
    }
    return results, retry_parts, limits


def _find_stale_rejections(results: ProjectResults, molecules: Iterable[str]) -> dict[str, str]:
    """Return the rejection reason of each stale molecule that this version rejects.

    Recomputing such a molecule would replace its values with a failure.
    """
    rows = (
        ParsedRow(0, "", molecule, {}) for molecule in molecules if results.get_summary(molecule).is_stale
    )
    return {
        validation.row.smiles: validation.reason
        for validation in check_rows(rows, results.table.combined_recipe)
        if validation.reason
    }


def _select_parts(summary: RecordSummary, cause: str | None) -> list[str]:
    if cause == STALE_FLAG:
        return summary.requested_parts if summary.is_stale else []
    return [part for part, failure_cause in summary.failure_causes.items() if cause in (None, failure_cause)]


def find_pending_parts(results: ProjectResults) -> PartsByMolecule:
    molecules = _list_unique_molecules(results.table.rows)
    rejections = _find_stale_rejections(results, molecules)
    return find_missing_parts(
        results,
        (molecule for molecule in molecules if molecule not in rejections),
        list_parts(results.table.combined_recipe),
    )


def find_missing_parts(
    results: ProjectResults, molecules: Iterable[str], requested_parts: list[str]
) -> PartsByMolecule:
    missing_parts = {
        molecule: [part for part in results.get_summary(molecule).missing_parts if part in requested_parts]
        for molecule in molecules
    }
    return {molecule: parts for molecule, parts in missing_parts.items() if parts}


def _list_unique_molecules(rows: Iterable[InputRow]) -> list[str]:
    return list(dict.fromkeys(row.molecule for row in rows if row.molecule))


def _get_requested_recipes(results: ProjectResults, limits: Limits) -> dict[str, Recipe]:
    requested_recipes = results.table.requested_recipes
    recipes_with_limits = {
        recipe: recipe.model_copy(update={"limits": limits}) for recipe in set(requested_recipes.values())
    }
    return {molecule: recipes_with_limits[recipe] for molecule, recipe in requested_recipes.items()}


def _create_tasks(
    results: ProjectResults, parts_by_molecule: PartsByMolecule, recipes: Mapping[str, Recipe]
) -> list[MoleculeTask]:
    atom_counts = {row.molecule: row.atoms for row in results.table.rows}
    return [
        MoleculeTask(
            results.get_record_store(molecule),
            recipes[molecule],
            atom_counts[molecule],
            estimate_core_seconds(molecule, atom_counts[molecule], recipes[molecule], parts),
        )
        for molecule, parts in parts_by_molecule.items()
    ]
