"""The results table, built from a project's rows and records. This module writes no file."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from qcflow.errors import STALE_FLAG
from qcflow.properties.column_types import Columns
from qcflow.properties.registry import list_parts
from qcflow.recipe import Recipe
from qcflow.record import Record
from qcflow.store.cache import RecordSummary, get_summaries_path, read_summaries, summarise_record
from qcflow.store.columns import ColumnSchema
from qcflow.store.layout import RECORDS_DIRECTORY, require_project
from qcflow.store.project import Project
from qcflow.store.recipe_settings import SETTINGS_COLUMN, format_settings
from qcflow.store.records import RecordStore
from qcflow.store.rows import InputRow, list_display_ids
from qcflow.store.status import ProjectStatus, read_cached_status
from qcflow.store.tables import DEFAULT_RESULTS_FILE_NAME
from qcflow.utils.csv_io import CellValue, encode_csv
from qcflow.utils.files import (
    FileSignature,
    collect_record_signatures,
    get_file_signature,
    hash_file_signatures,
)

if TYPE_CHECKING:
    import pandas

STATUSES = ("done", "partial", "failed", "rejected", "pending")
_MAX_REPORTED_ERRORS = 20
# Up to this row count, scanning the records is fast enough to prefer to the cached status of an active run.
_MAX_RESCANNED_ROWS = 500


class ProjectResults:
    def __init__(self, project: Project, recipe: Recipe | str | Path | None = None) -> None:
        self.project = project
        self.table = project.get_table(recipe)
        self._recipe_key = self.table.combined_recipe.key
        self.summaries: dict[str, RecordSummary] = {}
        self._unverified_summaries = read_summaries(get_summaries_path(project.path, self.table.file_name))
        self.records_digest: str | None = None  # as of the last `refresh_from_disk`
        self.update_count = 0  # lets a writer detect unsaved changes

    @property
    def path(self) -> Path:
        return self.project.path / self.table.file_name

    def get_record_store(self, smiles: str) -> RecordStore:
        return RecordStore(self.project.path, self._recipe_key, smiles)

    def get_summary(self, smiles: str) -> RecordSummary:
        if smiles not in self.summaries:
            record_store = self.get_record_store(smiles)
            # Take the signature before reading, so that a concurrent write is detected as a change later.
            signature = get_file_signature(record_store.record_path)
            cached_summary = self._unverified_summaries.pop(smiles, None)
            if (
                cached_summary
                and cached_summary.file_signature == signature
                and cached_summary.requested_parts == list_parts(self.table.requested_recipes[smiles])
            ):
                self.summaries[smiles] = cached_summary
            else:
                self.update_summary(smiles, record_store.load_record() if signature else None, signature)
        return self.summaries[smiles]

    def update_summary(
        self, smiles: str, record: Record | None, file_signature: FileSignature = None
    ) -> None:
        """Update the summary of `smiles` from a `record` that is already saved."""
        self.summaries[smiles] = summarise_record(
            record, self.table.requested_recipes[smiles], file_signature
        )
        self.update_count += 1

    def compute_status(self) -> ProjectStatus:
        table = self.table
        cells_by_row = [self._get_cells(row) for row in table.rows]
        causes = (self._format_causes(row.molecule) for row in table.rows)
        row_counts = Counter(zip((str(cells["status"]) for cells in cells_by_row), causes, strict=True))
        status_counts = [
            (status, cause, row_count) for (status, cause), row_count in row_counts.most_common()
        ]
        errors = [
            (row_id, str(cells["status"]), str(cells["error"]))
            for row_id, cells in zip(list_display_ids(table.rows), cells_by_row, strict=True)
            if cells["error"]
        ]
        return ProjectStatus(
            file_name=table.file_name,
            level_of_theory=table.combined_recipe.level_of_theory,
            recipe_names=list(dict.fromkeys(recipe.name for recipe in table.recipes)),
            status_counts=sorted(status_counts, key=lambda entry: STATUSES.index(entry[0])),
            first_errors=errors[:_MAX_REPORTED_ERRORS],
            error_count=len(errors),
            recipe_name_by_file={
                other_table.file_name: other_table.combined_recipe.name for other_table in self.project.tables
            },
            input_log_entry_names=self.project.replayed_entry_names,
            recipe_key=self._recipe_key,
        )

    def iter_rows(self, schema: ColumnSchema) -> Iterator[list[CellValue]]:
        table = self.table
        level_of_theory = table.combined_recipe.level_of_theory
        settings_text = format_settings(table.combined_recipe)
        for row_id, row in zip(list_display_ids(table.rows), table.rows, strict=True):
            cells = self._get_cells(row) | {
                "id": row_id,
                "smiles": row.smiles,
                "canonical_smiles": row.molecule or "",
                "level_of_theory": level_of_theory,
                "recipe": table.requested_recipes.get(row.molecule or "", table.combined_recipe).name,
                SETTINGS_COLUMN: settings_text,
            }
            yield [
                *map(cells.get, schema.result_column_names),
                *(row.extra.get(column, "") for column in schema.input_column_names),
            ]

    def to_dataframe(self) -> "pandas.DataFrame":
        schema = ColumnSchema(self.table)
        return schema.build_dataframe(list(self.iter_rows(schema)))

    def to_csv(self) -> bytes:
        schema = ColumnSchema(self.table)
        return encode_csv([schema.names, *self.iter_rows(schema)])

    def refresh_from_disk(self) -> bool:
        """Reload the table, discard outdated summaries, and return whether anything has changed on disk."""
        previous_table = self.table
        has_new_entries = self.project.replay_new_entries()
        self.table = self.project.get_table(previous_table.combined_recipe)
        signatures = collect_record_signatures(self.project.path / RECORDS_DIRECTORY / self._recipe_key)
        self.records_digest = hash_file_signatures(signatures)
        outdated_smiles = [
            smiles
            for smiles, summary in self.summaries.items()
            if (
                has_new_entries
                and self.table.requested_recipes.get(smiles) != previous_table.requested_recipes[smiles]
            )
            or (
                summary.file_signature not in signatures
                and get_file_signature(self.get_record_store(smiles).record_path) != summary.file_signature
            )
        ]
        for smiles in outdated_smiles:
            del self.summaries[smiles]
        return has_new_entries or bool(outdated_smiles)

    def _get_cells(self, row: InputRow) -> Columns:
        if row.molecule is None:
            return {"status": "rejected", "error": f"line {row.line}: {row.reason}"}
        return self.get_summary(row.molecule).cells

    def _format_causes(self, smiles: str | None) -> str:
        if smiles is None:
            return ""
        summary = self.get_summary(smiles)
        return ", ".join(sorted(set(summary.failure_causes.values())) + [STALE_FLAG] * summary.is_stale)


def read_results(project_directory: Path, recipe: str | Path | Recipe | None = None) -> "pandas.DataFrame":
    """Build the table of `recipe` from the current records, with numeric columns as floats."""
    return ProjectResults(Project(Path(project_directory)), recipe).to_dataframe()


def get_project_status(project_directory: Path, recipe: Recipe | str | Path | None = None) -> ProjectStatus:
    """Return the cached status if it is still valid, or else compute it from the records. Write no file."""
    require_project(project_directory)
    project_directory = project_directory.expanduser()
    project = None if recipe is None else Project(project_directory)
    cached_status = read_cached_status(
        project_directory, project.get_table(recipe).file_name if project else DEFAULT_RESULTS_FILE_NAME
    )
    if cached_status and cached_status.matches_input_log(project_directory):
        is_large_active_run = (
            cached_status.progress is not None and cached_status.row_count > _MAX_RESCANNED_ROWS
        )
        if is_large_active_run or cached_status.matches_records(project_directory):
            return cached_status
    return replace(
        ProjectResults(project or Project(project_directory), recipe).compute_status(),
        progress=cached_status.progress if cached_status else None,
    )
