"""Removal of rows from a project's tables. Their records are kept, so no computed result is lost."""

from collections.abc import Sequence
from pathlib import Path

from qcflow.errors import InputError
from qcflow.recipe import Recipe
from qcflow.store.input_log import RemovalEntry
from qcflow.store.project import Project
from qcflow.store.results import ProjectResults
from qcflow.store.results_writer import write_results
from qcflow.store.rows import list_display_ids
from qcflow.utils.csv_io import unescape_formula


def remove_rows(
    project_directory: Path, row_ids: Sequence[str], recipe: Recipe | str | Path | None
) -> dict[str, int]:
    """Remove every row with one of `row_ids` from the table of `recipe`, or from all tables if it is None.

    Return the number of removed rows for each results file. If an id is unknown, remove nothing and raise
    `InputError`.
    """
    project = Project(project_directory)
    tables = project.tables if recipe is None else [project.get_table(recipe)]
    existing_ids = {row_id for table in tables for row_id in list_display_ids(table.rows)}
    if unknown_ids := [
        row_id for row_id in row_ids if existing_ids.isdisjoint([row_id, unescape_formula(row_id)])
    ]:
        unknown_ids_text = ", ".join(map(repr, unknown_ids))
        raise InputError(
            f"{project_directory} has no row with the id {unknown_ids_text}; nothing was removed"
        )
    # An id may be copied from results.csv, where it is escaped with an apostrophe.
    selected_ids = {row_id if row_id in existing_ids else unescape_formula(row_id) for row_id in row_ids}
    row_counts = {}
    for table in tables:
        if removed_ids := [row_id for row_id in list_display_ids(table.rows) if row_id in selected_ids]:
            project.append_entry(RemovalEntry(table.combined_recipe, removed_ids))
            write_results(ProjectResults(project, table.combined_recipe))
            row_counts[table.file_name] = len(removed_ids)
    return row_counts
