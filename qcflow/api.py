"""The Python API. Each function defers its imports, so that `import qcflow` is fast."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from collections.abc import Iterable

    import pandas
    from distributed import Client

    from qcflow.errors import Cause
    from qcflow.ml import Model
    from qcflow.molecules.reading import MoleculeSource
    from qcflow.recipe import Recipe


def check(
    molecules: MoleculeSource,
    recipe: Recipe | str | Path = "lambda",
    *,
    smiles_column: str | None = None,
    id_column: str | None = None,
) -> pandas.DataFrame:
    """Validate a molecule list and estimate its cost, without running DFT.

    Parameters
    ----------
    molecules : str, Path, sequence of str or pandas.DataFrame
        A molecule file, one or more SMILES, or a table with a SMILES column.
    recipe : Recipe, str or Path, default "lambda"
        A `Recipe`, the name of a built-in recipe, or a TOML file.
    smiles_column : str, optional
        Name or 1-based number of the SMILES column. Detected by default.
    id_column : str, optional
        Name or 1-based number of the id column. Detected by default.

    Returns
    -------
    pandas.DataFrame
        One row per input row, with the columns `line`, `id`, `smiles`, `verdict` ("accepted", "duplicate" or
        "rejected"), `reason`, `canonical_smiles`, `atoms` (including hydrogens), `duplicate_of` (a line
        number), `core_hours` and `memory_gb`. The two estimates are NaN unless the row is accepted.

    Raises
    ------
    InputError
        If the list is unreadable or empty, or `recipe` is invalid.
    """
    import pandas

    from qcflow.runners.molecule_input import MoleculeList
    from qcflow.runners.operations import check_molecules

    rows = check_molecules(MoleculeList(molecules, smiles_column, id_column), recipe)
    column_types = {"atoms": "Int64", "duplicate_of": "Int64", "core_hours": float, "memory_gb": float}
    return pandas.DataFrame(rows).astype(column_types)


def run(
    molecules: MoleculeSource,
    project: str | Path,
    recipe: Recipe | str | Path = "lambda",
    *,
    workers: int | None = None,
    threads: int | None = None,
    device: Literal["auto", "cpu", "gpu"] = "auto",
    scheduler: str | Client | None = None,
    smiles_column: str | None = None,
    id_column: str | None = None,
    quiet: bool = False,
    workers_per_gpu: int | None = None,
) -> pandas.DataFrame:
    """Add molecules to a project, and compute their missing parts.

    A molecule that is rejected or fails raises no exception: see the columns `status` and `error`.

    Parameters
    ----------
    molecules : str, Path, sequence of str or pandas.DataFrame
        A molecule file, one or more SMILES, or a table with a SMILES column.
    project : str or Path
        The project directory, which is created if it does not exist.
    recipe : Recipe, str or Path, default "lambda"
        A `Recipe`, the name of a built-in recipe or of one that the project uses, or a TOML file.
    workers : int, optional
        Number of molecules to compute concurrently. By default, as many as the cores and memory allow. Cannot
        be combined with `scheduler`.
    threads : int, optional
        Threads per worker. By default, the cores are divided among the workers; with `scheduler`, 1.
    device : {"auto", "cpu", "gpu"}, default "auto"
        "auto" assigns molecules of 30 atoms or more to usable local GPUs; with `scheduler`, it means "cpu".
    scheduler : str or distributed.Client, optional
        An existing Dask cluster: its address, its scheduler file or a synchronous client. By default, a
        temporary local cluster is started.
    smiles_column : str, optional
        Name or 1-based number of the SMILES column. Detected by default.
    id_column : str, optional
        Name or 1-based number of the id column. Detected by default.
    quiet : bool, default False
        Suppress progress output. Warnings are still written to standard error.
    workers_per_gpu : int, optional
        Number of workers that share each GPU. By default, as many as the cores, the host's memory and the
        GPU's memory allow; 1 if `workers` is given.

    Returns
    -------
    pandas.DataFrame
        The whole table of `recipe`, including earlier rows, as returned by `results`.

    Raises
    ------
    InputError
        If the list, the recipe or an option is invalid.
    """
    from qcflow.runners.molecule_input import MoleculeList
    from qcflow.runners.operations import run_molecules

    molecule_list = MoleculeList(molecules, smiles_column, id_column)
    run_result = run_molecules(
        molecule_list,
        Path(project),
        recipe,
        worker_count=workers,
        thread_count=threads,
        device=device,
        scheduler=scheduler,
        quiet=quiet,
        workers_per_gpu=workers_per_gpu,
    )
    return run_result.results.to_dataframe()


def retry(
    project: str | Path,
    recipe: Recipe | str | Path | None = None,
    *,
    cause: Cause | Literal["stale"] | None = None,
    workers: int | None = None,
    threads: int | None = None,
    device: Literal["auto", "cpu", "gpu"] = "auto",
    scheduler: str | Client | None = None,
    quiet: bool = False,
    workers_per_gpu: int | None = None,
) -> pandas.DataFrame:
    """Recompute the failed parts of a project's molecules.

    Parameters
    ----------
    project : str or Path
        The project directory.
    recipe : Recipe, str or Path, optional
        Selects the table and supplies the limits. By default, the first table and the limits of its last
        recipe.
    cause : str, optional
        Retry only failures with this cause, one of `qcflow.errors.Cause`. "stale" selects stale results
        instead. By default, all failures are retried.
    workers : int, optional
        Number of molecules to compute concurrently. By default, as many as the cores and memory allow. Cannot
        be combined with `scheduler`.
    threads : int, optional
        Threads per worker. By default, the cores are divided among the workers; with `scheduler`, 1.
    device : {"auto", "cpu", "gpu"}, default "auto"
        "auto" assigns molecules of 30 atoms or more to usable local GPUs; with `scheduler`, it means "cpu".
    scheduler : str or distributed.Client, optional
        An existing Dask cluster: its address, its scheduler file or a synchronous client. By default, a
        temporary local cluster is started.
    quiet : bool, default False
        Suppress progress output. Warnings are still written to standard error.
    workers_per_gpu : int, optional
        Number of workers that share each GPU. By default, as many as the cores, the host's memory and the
        GPU's memory allow; 1 if `workers` is given.

    Returns
    -------
    pandas.DataFrame
        The whole table, as returned by `results`.

    Raises
    ------
    InputError
        If `project` is not a project, or `recipe`, `cause` or an option is invalid.
    """
    from qcflow.runners.operations import retry_failures

    run_result = retry_failures(
        Path(project),
        recipe,
        cause=cause,
        worker_count=workers,
        thread_count=threads,
        device=device,
        scheduler=scheduler,
        quiet=quiet,
        workers_per_gpu=workers_per_gpu,
    )
    return run_result.results.to_dataframe()


def submit(
    molecules: MoleculeSource,
    project: str | Path,
    recipe: Recipe | str | Path = "lambda",
    *,
    cluster: str | Path,
    smiles_column: str | None = None,
    id_column: str | None = None,
    quiet: bool = False,
) -> str | None:
    """Add molecules to a project, and submit a Slurm job that computes all pending parts of the table.

    The controller job loads no plugin, so the call is refused if one is registered.

    Parameters
    ----------
    molecules : str, Path, sequence of str or pandas.DataFrame
        A molecule file, one or more SMILES, or a table with a SMILES column.
    project : str or Path
        The project directory, which is created if it does not exist.
    recipe : Recipe, str or Path, default "lambda"
        A `Recipe`, the name of a built-in recipe or of one that the project uses, or a TOML file.
    cluster : str or Path
        A cluster profile: a TOML file, or the name of a built-in profile.
    smiles_column : str, optional
        Name or 1-based number of the SMILES column. Detected by default.
    id_column : str, optional
        Name or 1-based number of the id column. Detected by default.
    quiet : bool, default False
        Suppress progress output. Warnings are still written to standard error.

    Returns
    -------
    str or None
        The id of the controller job, or None if nothing is pending.

    Raises
    ------
    InputError
        If the list, the recipe or the profile is invalid.
    QcflowError
        If Slurm is unavailable or rejects a job.
    """
    from qcflow.runners import slurm_runner
    from qcflow.runners.molecule_input import MoleculeList

    molecule_list = MoleculeList(molecules, smiles_column, id_column)
    return slurm_runner.submit_molecules(molecule_list, Path(project), cluster, recipe, quiet)[1]


def cancel(project: str | Path) -> int:
    """Cancel a project's Slurm jobs. Saved progress is kept, and `submit` resumes from it.

    Parameters
    ----------
    project : str or Path
        The project directory.

    Returns
    -------
    int
        The number of jobs cancelled.

    Raises
    ------
    InputError
        If `project` is not a project.
    QcflowError
        If Slurm is unavailable.
    """
    from qcflow.cluster.slurm import job_status

    return job_status.cancel_project_jobs(Path(project))


def results(project: str | Path, recipe: Recipe | str | Path | None = None) -> pandas.DataFrame:
    """Read a project's table from its records.

    Parameters
    ----------
    project : str or Path
        The project directory.
    recipe : Recipe, str or Path, optional
        Selects the project's table. By default, the first table.

    Returns
    -------
    pandas.DataFrame
        One row per input row, with the columns of `docs/columns.md`. Results are floats at full precision, in
        eV for the columns that end in `_ev`. A missing number is NaN, and missing text is "".

    Raises
    ------
    InputError
        If `project` is not a project, or has no table for `recipe`.
    """
    from qcflow.store.results import read_results

    return read_results(Path(project), recipe)


def status(project: str | Path, recipe: Recipe | str | Path | None = None) -> pandas.DataFrame:
    """Count the rows of a project's table by status and cause of failure.

    Parameters
    ----------
    project : str or Path
        The project directory.
    recipe : Recipe, str or Path, optional
        Selects the project's table. By default, the first table.

    Returns
    -------
    pandas.DataFrame
        The columns `status`, `cause` and `rows` (the row count), with one row per combination.

    Raises
    ------
    InputError
        If `project` is not a project, or has no table for `recipe`.
    """
    import pandas

    from qcflow.store.results import get_project_status

    return pandas.DataFrame(
        get_project_status(Path(project), recipe).status_counts, columns=["status", "cause", "rows"]
    )


def remove(project: str | Path, ids: str | Iterable[str], recipe: Recipe | str | Path | None = None) -> int:
    """Remove rows from a project's tables.

    Their records are kept, so a molecule that is added again is not recomputed.

    Parameters
    ----------
    project : str or Path
        The project directory.
    ids : str or iterable of str
        The ids of the rows to remove, as in the column `id`.
    recipe : Recipe, str or Path, optional
        Remove rows only from this recipe's table. By default, from every table.

    Returns
    -------
    int
        The number of rows removed, summed over the tables.

    Raises
    ------
    InputError
        If an id is unknown. No row is removed in that case.
    """
    from qcflow.store.removal import remove_rows

    id_list = [ids] if isinstance(ids, str) else list(map(str, ids))
    return sum(remove_rows(Path(project), id_list, recipe).values())


def export(
    project: str | Path,
    out: str | Path,
    recipe: Recipe | str | Path | None = None,
    *,
    overwrite: bool = False,
) -> Path:
    """Write a project's table, geometries or dataset to a file.

    Parameters
    ----------
    project : str or Path
        The project directory.
    out : str or Path
        The output file. Its suffix selects the content: the table (.csv, .parquet), the geometries (.extxyz,
        .sdf, .db) or a dataset for `import_dataset` (.jsonl, .jsonl.gz).
    recipe : Recipe, str or Path, optional
        Selects the project's table. By default, the first table.
    overwrite : bool, default False
        If False, `out` must be new or an unedited export of this project.

    Returns
    -------
    Path
        The path written.

    Raises
    ------
    InputError
        If the suffix is unsupported, `out` may not be replaced, or there is nothing to export.
    """
    from qcflow.store.exchange.export import export_results
    from qcflow.store.project import Project
    from qcflow.store.results import ProjectResults

    path = Path(out).expanduser()
    export_results(ProjectResults(Project(Path(project)), recipe), path, overwrite)
    return path


def import_dataset(dataset: str | Path, project: str | Path) -> pandas.DataFrame:
    """Add an exported dataset to a project, without recomputing its molecules.

    Parameters
    ----------
    dataset : str or Path
        A .jsonl or .jsonl.gz file written by `export`.
    project : str or Path
        The project directory, which is created if it does not exist.

    Returns
    -------
    pandas.DataFrame
        The whole table that contains the dataset's rows, as returned by `results`.

    Raises
    ------
    InputError
        If `dataset` is invalid, or mixes recipes that cannot share one table.
    """
    from qcflow.store.exchange import importing

    return importing.import_dataset(Path(dataset), Path(project)).results.to_dataframe()


def write_report(
    source: str | Path | Model,
    out: str | Path = "report.html",
    recipe: Recipe | str | Path | None = None,
    *,
    family: str | None = None,
    data: str | Path | pandas.DataFrame | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a self-contained HTML report on a project or a model.

    Parameters
    ----------
    source : str, Path or qcflow.ml.Model
        A project directory, a model directory or a trained model.
    out : str or Path, default "report.html"
        The output file, which must end in .html or .htm.
    recipe : Recipe, str or Path, optional
        Selects the table of the project, which for a model is `data`. By default, the first table.
    family : str, optional
        The column that groups the molecules. For a model, it is read from `data`.
    data : str, Path or pandas.DataFrame, optional
        For a model only: the project or table that has the `family` column.
    overwrite : bool, default False
        If False, `out` must be new or an unedited report.

    Returns
    -------
    Path
        The path written.

    Raises
    ------
    InputError
        If `out` has another suffix or may not be replaced, or `data` is given for a project.
    """
    from qcflow.report import page

    path = Path(out).expanduser()
    page.write_report(source, path, recipe, family, data, overwrite)
    return path
