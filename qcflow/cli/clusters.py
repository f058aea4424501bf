"""The commands for Slurm clusters and node diagnostics."""

from pathlib import Path
from typing import Annotated

import typer

from qcflow import api
from qcflow.cli import options, output
from qcflow.utils.text import format_count


def register_commands(app: typer.Typer) -> None:
    app.command("submit")(submit_molecules)
    app.command("cancel")(cancel_jobs)
    app.command("doctor")(show_diagnostics)
    app.command("control", hidden=True)(run_controller)


def submit_molecules(
    molecules: options.Molecules,
    project: options.OutputProject,
    cluster: Annotated[
        str, typer.Option(metavar="PROFILE", help="A cluster profile: a TOML file, or cpu, gpu or mixed.")
    ],
    recipe: options.RunRecipe = "lambda",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the job scripts without submitting them.")
    ] = False,
    smiles_column: options.SmilesColumn = None,
    id_column: options.IdColumn = None,
) -> None:
    """Submit a molecule list to a Slurm cluster, and return immediately.

    A small controller job starts the worker jobs, and keeps PROJECT/results.csv up to date.
    """
    from qcflow.runners import slurm_runner
    from qcflow.runners.molecule_input import MoleculeList

    molecule_list = MoleculeList(molecules, smiles_column, id_column)
    if dry_run:
        for line in slurm_runner.render_job_scripts(molecule_list, project, cluster, recipe).split("\n"):
            output.print_line(line)
    else:
        output.print_submission(*slurm_runner.submit_molecules(molecule_list, project, cluster, recipe))


def cancel_jobs(project: options.ProjectDirectory) -> None:
    """Cancel a project's Slurm jobs. Saved progress is kept: submit again to resume."""
    output.print_line(f"Cancelled {format_count(api.cancel(project), 'job')}.")


def show_diagnostics() -> None:
    """Show what a run on this node would use: cores, memory, BLAS, scratch space and GPUs."""
    from qcflow.cluster.doctor import collect_diagnostics

    output.print_table(list(collect_diagnostics().items()))


def run_controller(submission: Path) -> None:
    """Run the controller job of a submission."""
    from qcflow.runners import slurm_runner

    slurm_runner.run_controller(submission)
