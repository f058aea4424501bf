"""The commands that validate a molecule list, and compute, inspect, edit, export and import a project."""

import shlex
from pathlib import Path
from typing import Annotated, get_args

import typer

from qcflow import api
from qcflow.cli import options, output
from qcflow.errors import Cause, InputError
from qcflow.utils.text import format_count


def register_commands(app: typer.Typer) -> None:
    app.command("check")(check_molecules)
    app.command("run")(run_molecules)
    app.command("status")(show_status)
    app.command("retry")(retry_failures)
    app.command("remove")(remove_rows)
    app.command("export")(export_project)
    app.command("import")(import_dataset)


def check_molecules(
    molecules: options.Molecules,
    recipe: options.RunRecipe = "lambda",
    smiles_column: options.SmilesColumn = None,
    id_column: options.IdColumn = None,
) -> None:
    """Validate every row and estimate the cost, without running any calculation."""
    from qcflow.runners import operations
    from qcflow.runners.molecule_input import MoleculeList

    rows = operations.check_molecules(MoleculeList(molecules, smiles_column, id_column), recipe)
    output.print_validations(rows)
    raise typer.Exit(1 if any(row["verdict"] == "rejected" for row in rows) else 0)


def run_molecules(
    molecules: options.Molecules,
    project: options.OutputProject,
    recipe: options.RunRecipe = "lambda",
    workers: options.Workers = None,
    threads: options.Threads = None,
    device: options.Device = "auto",
    workers_per_gpu: options.WorkersPerGpu = None,
    scheduler: options.Scheduler = None,
    smiles_column: options.SmilesColumn = None,
    id_column: options.IdColumn = None,
) -> None:
    """Compute a list of molecules into PROJECT/results.csv.

    Only missing parts are computed, so the same command resumes after any interruption.
    """
    from qcflow.runners import operations
    from qcflow.runners.molecule_input import MoleculeList

    molecule_list = MoleculeList(molecules, smiles_column, id_column)
    run_result = operations.run_molecules(
        molecule_list,
        project,
        recipe,
        worker_count=workers,
        thread_count=threads,
        device=device,
        scheduler=scheduler,
        workers_per_gpu=workers_per_gpu,
    )
    output.print_run_summary(run_result.results)
    raise typer.Exit(0 if run_result.is_complete else 1)


def show_status(project: options.ProjectDirectory, recipe: options.TableRecipe = None) -> None:
    """Count a project's rows by status and cause of failure, and show the run's progress and Slurm jobs."""
    from qcflow.cluster.slurm.job_status import describe_jobs
    from qcflow.store.results import get_project_status

    output.print_status(project, get_project_status(project, recipe))
    for line in describe_jobs(project):
        output.print_line(line)


def retry_failures(
    project: options.ProjectDirectory,
    cause: Annotated[
        str | None,
        typer.Option(
            metavar="C", help=f"Only failures of one cause: {', '.join(get_args(Cause))}; or stale."
        ),
    ] = None,
    recipe: Annotated[
        str | None,
        typer.Option(metavar="R", help="Use this recipe's table, and its [limits], instead of the first."),
    ] = None,
    workers: options.Workers = None,
    threads: options.Threads = None,
    device: options.Device = "auto",
    workers_per_gpu: options.WorkersPerGpu = None,
    scheduler: options.Scheduler = None,
    cluster: Annotated[
        str | None,
        typer.Option(metavar="PROFILE", help="Submit the retries to Slurm, as `qcflow submit` does."),
    ] = None,
) -> None:
    """Recompute the parts that failed."""
    from qcflow.runners import operations

    if cluster is not None:
        from qcflow.runners.slurm_runner import resubmit_failures

        if workers or threads or workers_per_gpu or scheduler or device != "auto":
            raise InputError(
                "--cluster takes the resources from the profile: "
                "omit --workers, --workers-per-gpu, --threads, --device and --scheduler"
            )
        output.print_submission(*resubmit_failures(project, cluster, cause, recipe))
        return
    run_result = operations.retry_failures(
        project,
        recipe,
        cause=cause,
        worker_count=workers,
        thread_count=threads,
        device=device,
        scheduler=scheduler,
        workers_per_gpu=workers_per_gpu,
    )
    output.print_run_summary(run_result.results)
    raise typer.Exit(0 if run_result.is_complete else 1)


def remove_rows(
    project: options.ProjectDirectory,
    ids: Annotated[list[str], typer.Argument(metavar="ID...", help="Ids as in the column `id`.")],
    recipe: Annotated[
        str | None, typer.Option(metavar="R", help="Only from this recipe's table. Default: from all.")
    ] = None,
) -> None:
    """Remove the rows with these ids from the project's tables.

    Their records are kept, so a molecule that is listed again is not computed again.
    """
    from qcflow.store import removal

    for file_name, row_count in removal.remove_rows(project, ids, recipe).items():
        output.print_line(f"Removed {format_count(row_count, 'row')} from {project / file_name}.")
    output.print_line("The computed records stay in the project: running a row's list again restores it.")


def export_project(
    project: options.ProjectDirectory,
    output_path: Annotated[
        Path, typer.Argument(metavar="OUT", help="The file to write; its suffix is the format.")
    ],
    recipe: options.TableRecipe = None,
    overwrite: options.OverwriteOutput = False,
) -> None:
    """Write the table, the geometries or the whole dataset to a file.

    The table goes to .csv or .parquet; the neutral, cation and anion to .extxyz, .sdf or .db (ASE).
    A .jsonl or .jsonl.gz file holds the rows with their records, for `qcflow import`.
    """
    output.print_line(f"Wrote {api.export(project, output_path, recipe, overwrite=overwrite)}")


def import_dataset(
    dataset: Annotated[
        Path, typer.Argument(metavar="DATASET", help="A .jsonl or .jsonl.gz file created by `qcflow export`.")
    ],
    project: options.OutputProject,
) -> None:
    """Start or extend a project from a dataset, without computing its molecules again.

    A result that the project has already is replaced only by one of a newer protocol revision.
    """
    from qcflow.store.exchange import importing

    import_result = importing.import_dataset(dataset, project)
    action_counts = import_result.action_counts
    summary = (
        f"{format_count(action_counts.total(), 'record')}: {action_counts['added']:,} added, "
        f"{action_counts['extended']:,} extended, {action_counts['kept']:,} unchanged"
    )
    if action_counts["replaced"]:
        summary += f", {action_counts['replaced']:,} replaced by a newer protocol revision"
    output.print_line(f"{summary}.")
    output.print_status(project, import_result.results.compute_status())
    command = ["qcflow", "run", "MOLECULES", "-o", str(project), "--recipe", import_result.recipe.name]
    output.print_line(f"To add molecules: {shlex.join(command)}")
