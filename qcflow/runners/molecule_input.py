"""Read and validate the user's molecule list, and convert it to rows that a project can store."""

import codecs
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from qcflow.engines.method import check_method
from qcflow.engines.registry import check_engine
from qcflow.errors import InputError
from qcflow.molecules.checking import RowValidation, check_rows
from qcflow.molecules.reading import MoleculeSource, ParsedRow, read_rows
from qcflow.properties.registry import list_parts
from qcflow.recipe import Recipe
from qcflow.store.columns import BATCH_COLUMNS
from qcflow.store.layout import is_project
from qcflow.store.project import Project, find_results_file
from qcflow.store.results_input import is_results_table, restore_rows
from qcflow.store.rows import InputRow
from qcflow.store.tables import ResultTable
from qcflow.utils.csv_io import unescape_formula
from qcflow.workflow.cost import estimate_core_seconds, estimate_memory_mb


@dataclass(frozen=True)
class MoleculeList:
    source: MoleculeSource
    smiles_column: str | None = None
    id_column: str | None = None
    is_batch: bool = False  # selected by `qcflow loop`

    @property
    def file_path(self) -> Path | None:
        source = self.source
        item = source[0] if isinstance(source, list | tuple) and len(source) == 1 else source
        # Unlike `Path.is_file`, this does not raise on a SMILES that is too long for a file name.
        return Path(item) if isinstance(item, str | Path) and os.path.isfile(item) else None  # noqa: PTH113

    @property
    def can_correct_rows(self) -> bool:
        """False for a batch: it is a sample of a pool, so a reused id does not correct an earlier row."""
        return not (self.is_batch or (self.file_path and _is_batch_file(self.file_path)))

    def validate_rows(self, recipe: Recipe, project_directory: Path | None = None) -> list[RowValidation]:
        check_engine(recipe.method)
        check_method(recipe.method)
        reader = read_rows(self.source, smiles_column=self.smiles_column, id_column=self.id_column)
        first_rows = list(islice(reader, 1))
        rows: Iterable[ParsedRow] = chain(first_rows, reader)
        if first_rows and is_results_table(first_rows[0].extra):
            rows = restore_rows(rows, self._find_source_tables(recipe, project_directory))
        elif self.file_path and _is_batch_file(self.file_path):
            rows = map(unescape_row, rows)
        validations = list(check_rows(rows, recipe))
        if not validations:
            raise InputError(f"{self.file_path or 'the list'} has no molecules")
        return validations

    def read_input_rows(self, recipe: Recipe, project_directory: Path | None = None) -> list[InputRow]:
        source = self.file_path.name if self.file_path else ""
        return [
            InputRow(
                source,
                **vars(validation.row),
                molecule=validation.canonical,
                atoms=validation.atom_count or 0,
                reason=validation.reason,
            )
            for validation in self.validate_rows(recipe, project_directory)
        ]

    def _find_source_tables(self, recipe: Recipe, project_directory: Path | None) -> list[ResultTable]:
        """Return the tables from which a results file may have been written, the most likely first."""
        if self.file_path and (file_match := find_results_file(self.file_path)):
            return [file_match[1]]
        if project_directory and is_project(project_directory):
            project = Project(project_directory, is_receiving_list=True)
            return sorted(project.tables, key=lambda table: not table.accepts_recipe(recipe))
        return []


def describe_validation(validation: RowValidation, recipe: Recipe) -> dict[str, Any]:
    """Return `validation` as a row of `qcflow check`, with the estimated cost if the row is accepted."""
    verdict = (
        "rejected" if validation.reason else "accepted" if validation.duplicate_of is None else "duplicate"
    )
    core_hours = None
    memory_gb = None
    if verdict == "accepted" and validation.canonical and validation.atom_count:
        core_hours = (
            estimate_core_seconds(validation.canonical, validation.atom_count, recipe, list_parts(recipe))
            / 3600
        )
        memory_gb = estimate_memory_mb(validation.atom_count, recipe.method.basis) / 1000
    return {
        "line": validation.row.line,
        "id": validation.row.id,
        "smiles": validation.row.smiles,
        "verdict": verdict,
        "reason": validation.reason or "",
        "canonical_smiles": validation.canonical or "",
        "atoms": validation.atom_count,
        "duplicate_of": validation.duplicate_of,
        "core_hours": core_hours,
        "memory_gb": memory_gb,
    }


def unescape_row(row: ParsedRow) -> ParsedRow:
    """Remove the apostrophes with which qcflow escapes spreadsheet formulas in the files that it writes."""
    extra = {unescape_formula(name): unescape_formula(cell) for name, cell in row.extra.items()}
    return replace(row, id=unescape_formula(row.id), extra=extra)


def _is_batch_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(100).removeprefix(codecs.BOM_UTF8).startswith(",".join(BATCH_COLUMNS).encode())
