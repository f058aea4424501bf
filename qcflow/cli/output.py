"""Output of the commands. It is plain text, so that user data is never parsed as markup."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from qcflow.errors import STALE_FLAG
from qcflow.utils.text import escape_unprintable, format_count, format_duration

if TYPE_CHECKING:
    from qcflow.store.results import ProjectResults
    from qcflow.store.status import ProjectStatus
    from qcflow.utils.progress import ProgressSnapshot

_MAX_PRINTED_ROWS = 20
_MAX_PADDED_WIDTH = 40
_ENERGY_COLUMNS = ("lambda_h_ev", "lambda_e_ev", "homo_ev", "lumo_ev", "gap_ev")


def print_line(text: str = "") -> None:
    typer.echo(escape_unprintable(text))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    formatted_rows = [[_format_cell(cell) for cell in row] for row in rows]
    widths = [min(_MAX_PADDED_WIDTH, max(map(len, column))) for column in zip(*formatted_rows, strict=True)]
    typer.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in formatted_rows))


def print_validations(rows: Sequence[dict[str, Any]]) -> None:
    for row in rows:
        if row["duplicate_of"] is not None:
            row["reason"] = f"same molecule as line {row['duplicate_of']}"
    columns = ("line", "id", "verdict", "atoms", "smiles", "reason")
    print_table([columns, *([row[name] for name in columns] for row in rows)])
    verdict_counts = Counter(row["verdict"] for row in rows)
    print_line()
    print_line(
        f"{format_count(len(rows), 'row')}: "
        f"{format_count(verdict_counts['accepted'], 'molecule')} to compute, "
        f"{format_count(verdict_counts['duplicate'], 'duplicate')}, {verdict_counts['rejected']:,} rejected."
    )
    if core_hours := [row["core_hours"] for row in rows if row["core_hours"]]:
        max_memory_gb = max(row["memory_gb"] or 0 for row in rows)
        print_line(
            f"Estimate: {float(f'{sum(core_hours):.2g}'):,.10g} core-hours. The longest molecule takes about "
            f"{format_duration(3600 * max(core_hours))} on one core, and the largest {max_memory_gb:.1f} GB."
        )


def print_run_summary(results: ProjectResults) -> None:
    """Print the status counts and the first errors, preceded by the table itself if it is short."""
    from qcflow.store.columns import ColumnSchema

    project_status = results.compute_status()
    if project_status.row_count <= _MAX_PRINTED_ROWS:
        schema = ColumnSchema(results.table)
        columns = ("id", "status", *_ENERGY_COLUMNS, "flags", "smiles")
        indices = [schema.result_column_names.index(name) for name in columns]
        print_table([columns, *([row[index] for index in indices] for row in results.iter_rows(schema))])
        print_line()
    _print_errors(project_status)
    row_counts: Counter[str] = Counter()
    for status, _, row_count in project_status.status_counts:
        row_counts[status] += row_count
    summary = ", ".join(f"{row_count:,} {status}" for status, row_count in row_counts.most_common())
    print_line(f"{get_display_path(results.path)}: {summary}.")
    _print_retry_hints(results.project.path, project_status)


def print_submission(results: ProjectResults, job_id: str | None) -> None:
    project_directory = results.project.path
    print_status(project_directory, results.compute_status())
    status_command = shlex.join(["qcflow", "status", str(get_display_path(project_directory))])
    print_line(
        f"Submitted job {job_id}. You can log out; follow it with: {status_command}"
        if job_id
        else "Nothing to compute."
    )


def print_status(project_directory: Path, project_status: ProjectStatus) -> None:
    method = f"{project_status.level_of_theory} ({', '.join(project_status.recipe_names)})"
    results_path = get_display_path(project_directory / project_status.file_name)
    print_line(f"{results_path}: {format_count(project_status.row_count, 'row')}, {method}")
    print_line()
    print_table(
        [
            ("status", "rows", "cause"),
            *((status, row_count, cause) for status, cause, row_count in project_status.status_counts),
        ]
    )
    print_line()
    if project_status.progress:
        _print_progress(project_status.progress)
    _print_errors(project_status)
    _print_retry_hints(project_directory, project_status)
    for file_name, recipe_name in project_status.recipe_name_by_file.items():
        if file_name != project_status.file_name:
            print_line(f"Also in this project: {file_name} (--recipe {shlex.quote(recipe_name)})")


def get_display_path(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _print_progress(snapshot: ProgressSnapshot) -> None:
    elapsed_time = format_duration(snapshot.elapsed_seconds)
    details = [f"{snapshot.finished_count:,} of {snapshot.total_count:,} in {elapsed_time}"]
    if snapshot.finished_count:
        details.append(f"{3600 * snapshot.finished_count / snapshot.elapsed_seconds:,.1f} an hour")
    if snapshot.remaining_seconds is not None:
        details.append(f"about {format_duration(snapshot.remaining_seconds)} left")
    worker_text = format_count(snapshot.worker_count, "worker")
    print_line(
        f"Running on {worker_text} as of {format_duration(snapshot.age_seconds)} ago: {', '.join(details)}."
    )
    print_line()


def _print_errors(project_status: ProjectStatus) -> None:
    for row_id, status, error in project_status.first_errors:
        print_line(f"{row_id} ({status}): {error}")
    if omitted_count := project_status.error_count - len(project_status.first_errors):
        print_line(f"... and {omitted_count:,} more: see the column `error`.")
    if project_status.error_count:
        print_line()


def _print_retry_hints(project_directory: Path, project_status: ProjectStatus) -> None:
    is_first_table = project_status.file_name == next(iter(project_status.recipe_name_by_file))
    recipe_arguments = (
        [] if is_first_table else ["--recipe", project_status.recipe_name_by_file[project_status.file_name]]
    )
    command = shlex.join(["qcflow", "retry", str(get_display_path(project_directory)), *recipe_arguments])
    if project_status.stale_row_count:
        print_line(
            f"Stale results in {format_count(project_status.stale_row_count, 'row')}: "
            "this version may compute different values, so training excludes them. "
            f"To compute them again: {command} --cause {STALE_FLAG}"
        )
    if any(cause not in ("", STALE_FLAG) for _, cause, _ in project_status.status_counts):
        print_line(f"To compute the failed parts again: {command}")


def _format_cell(cell: object) -> str:
    return "" if cell is None else f"{cell:.3f}" if isinstance(cell, float) else escape_unprintable(str(cell))
