"""`check`, `run` and `retry`, for the Python API and the command line.

`submit` is in `slurm_runner`, since that module imports Dask.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from qcflow.recipe import Recipe, load_recipe
from qcflow.runners import runner
from qcflow.runners.cluster_factory import create_cluster_provider
from qcflow.runners.molecule_input import MoleculeList, describe_validation

if TYPE_CHECKING:
    from distributed import Client


def check_molecules(molecule_list: MoleculeList, recipe: Recipe | str | Path) -> list[dict[str, Any]]:
    """Return the validation result and estimated cost of each input row, keyed by column name."""
    loaded_recipe = load_recipe(recipe)
    return [
        describe_validation(validation, loaded_recipe)
        for validation in molecule_list.validate_rows(loaded_recipe)
    ]


def run_molecules(
    molecule_list: MoleculeList,
    project_directory: Path,
    recipe: Recipe | str | Path,
    *,
    worker_count: int | None,
    thread_count: int | None,
    device: str,
    scheduler: "str | Client | None",
    quiet: bool = False,
    workers_per_gpu: int | None = None,
) -> runner.RunResult:
    """Add `molecule_list` to a new or existing project, and compute its missing parts."""
    provider = create_cluster_provider(worker_count, thread_count, device, scheduler, workers_per_gpu)
    return runner.Runner(provider, quiet).run_molecules(molecule_list, project_directory, recipe)


def retry_failures(
    project_directory: Path,
    recipe: Recipe | str | Path | None,
    *,
    cause: str | None,
    worker_count: int | None,
    thread_count: int | None,
    device: str,
    scheduler: "str | Client | None",
    quiet: bool = False,
    workers_per_gpu: int | None = None,
) -> runner.RunResult:
    """Recompute the parts that failed with `cause`, or all failed parts if `cause` is None."""
    provider = create_cluster_provider(worker_count, thread_count, device, scheduler, workers_per_gpu)
    return runner.Runner(provider, quiet).retry_failures(project_directory, cause, recipe)
