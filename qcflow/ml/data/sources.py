"""Reading a project, file or DataFrame of computed values, together with each row's protocol."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import pandas

from qcflow.errors import STALE_FLAG, InputError
from qcflow.ml.data.protocols import LabelProtocol, parse_protocol
from qcflow.ml.features.compute import try_canonicalize_smiles
from qcflow.ml.utils.headings import match_heading
from qcflow.molecules.reading import ParsedRow, read_rows
from qcflow.recipe import Recipe, load_recipe
from qcflow.store.project import Project, find_results_file
from qcflow.store.recipe_settings import SETTINGS_COLUMN
from qcflow.store.results import ProjectResults, read_results

TableSource: TypeAlias = str | Path | pandas.DataFrame
RecipeChoice: TypeAlias = Recipe | str | Path | None

OTHER_RECIPE_CAUSE = "of another recipe"

_MISSING_LABEL_TOKENS = {"", "na", "n/a", "#n/a", "nan", "none", "null", "-"}
_UNFINISHED_STATUSES = {"failed", "rejected", "pending"}
_NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_DECIMAL_COMMA_PATTERN = re.compile(r"[+-]?[\d.]*,\d+([eE][+-]?\d+)?")


@dataclass(frozen=True)
class SourceTable:
    """The rows of one table. `recipe` is set if they come from a project, which stores its settings."""

    name: str
    table: TableSource = field(repr=False)
    rows: list[ParsedRow] = field(repr=False)
    recipe: Recipe | None = None
    is_project: bool = False

    @cached_property
    def headings(self) -> list[str]:
        return list(dict.fromkeys(heading for row in self.rows for heading in row.extra))

    def find_column(self, name: str) -> str | None:
        """Return the heading of the column `name`, in any spelling. Raise InputError if it is repeated."""
        heading = match_heading(name, self.headings, self.name)
        # The reader renames a second `y` to `y_2`, and reports it only when asked to select that column.
        if heading is not None and f"{heading}_2" in self.headings and not self.is_project:
            try:
                read_rows(_to_reader_input(self.table), smiles_column=heading, id_column=heading)
            except InputError as error:
                raise InputError(f"{str(error).rpartition(';')[0]}; rename or remove all but one") from None
        return heading

    @cached_property
    def protocols(self) -> list[LabelProtocol]:
        level_column, recipe_column, settings_column = (
            self.find_column(heading) or "" for heading in ("level_of_theory", "recipe", SETTINGS_COLUMN)
        )
        cells = [
            (
                row.extra.get(level_column, ""),
                row.extra.get(recipe_column, ""),
                row.extra.get(settings_column, ""),
            )
            for row in self.rows
        ]
        protocol_by_cells = {
            row_cells: parse_protocol(self.name, *row_cells, self.recipe) for row_cells in set(cells)
        }
        return [protocol_by_cells[row_cells] for row_cells in cells]

    def select_rows(self, recipe: RecipeChoice) -> list[bool]:
        """Return a mask of the rows that belong to `recipe`. A row that states no recipe is selected."""
        if recipe is None or self.is_project:
            return [True] * len(self.rows)
        if isinstance(recipe, str) and not Path(recipe).is_file():
            # The name of a built-in recipe, or of one that occurs only in the table.
            requested_protocol = parse_protocol(self.name, "", recipe, "", None)
        else:
            requested_protocol = LabelProtocol.from_recipe(self.name, load_recipe(recipe))
        is_match = (
            requested_protocol.matches_protocol
            if requested_protocol.settings
            else requested_protocol.matches_recipe
        )
        return [not protocol.recipe_name or is_match(protocol) for protocol in self.protocols]

    def identify_rows(self, is_selected: list[bool]) -> Iterator[tuple[str, str]]:
        """Yield (canonical SMILES, '') for each usable row, and ('', cause) for each dropped row."""
        status_column = self.find_column("status") or ""
        for row, is_row_selected in zip(self.rows, is_selected, strict=True):
            if not is_row_selected:
                yield "", OTHER_RECIPE_CAUSE
            elif (status := row.extra.get(status_column, "").lower()) in _UNFINISHED_STATUSES:
                yield "", status
            elif row.problem:
                yield "", "unreadable"
            else:
                smiles, error_message = try_canonicalize_smiles(row.smiles)
                yield (
                    smiles,
                    "not a neutral closed-shell molecule, or not a valid SMILES" if error_message else "",
                )


def read_source(
    table: TableSource,
    name: str,
    recipe: RecipeChoice = None,
    smiles_column: str | None = None,
    id_column: str | None = None,
    all_tables: bool = False,
) -> list[SourceTable]:
    """Read one table, or every results table of a project if `all_tables` is set and `recipe` is None."""
    if isinstance(table, pandas.DataFrame) or not Path(table).is_dir():
        rows = list(read_table_rows(table, None, smiles_column, id_column))
        if isinstance(table, pandas.DataFrame) or not (results_file := find_results_file(Path(table))):
            return [SourceTable(name, table, rows)]
        owning_project, result_table = results_file
        results = ProjectResults(owning_project, result_table.combined_recipe)
        rows = [_flag_stale_row(row, results) for row in rows]
        return [SourceTable(name, table, rows, result_table.combined_recipe)]
    project = Project(Path(table))
    if recipe is None and not all_tables:
        require_one_table(project, name)
    tables = project.tables if recipe is None and project.tables else [project.get_table(recipe)]
    return [
        SourceTable(
            name,
            table,
            list(read_table_rows(table, result_table.combined_recipe, None, None)),
            result_table.combined_recipe,
            is_project=True,
        )
        for result_table in tables
    ]


def require_one_table(project: Project, name: str) -> None:
    if len(project.tables) > 1:
        tables_text = " and ".join(
            f"'{table.recipes[-1].name}' in {table.file_name}" for table in project.tables
        )
        raise InputError(f"{name} has results of the recipes {tables_text}; choose one with --recipe NAME")


def read_table_rows(
    table: TableSource, recipe: RecipeChoice, smiles_column: str | None, id_column: str | None
) -> Iterator[ParsedRow]:
    if not isinstance(table, pandas.DataFrame) and Path(table).is_dir():
        return read_rows(read_results(Path(table), recipe), smiles_column="smiles", id_column="id")
    return read_rows(_to_reader_input(table), smiles_column=smiles_column, id_column=id_column)


def parse_number(row: ParsedRow, column: str, source: str) -> float:
    text = row.extra.get(column, "").replace("−", "-")
    if text.lower() in _MISSING_LABEL_TOKENS:
        return math.nan
    if _NUMBER_PATTERN.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    advice = (
        "write decimals with a point, not a comma"
        if _DECIMAL_COMMA_PATTERN.fullmatch(text)
        else "correct or blank it"
    )
    raise InputError(f"{source}, line {row.line}: {column} is '{text}', which is not a number; {advice}")


def _to_reader_input(table: TableSource) -> Path | pandas.DataFrame:
    return table if isinstance(table, pandas.DataFrame) else Path(table)


def _flag_stale_row(row: ParsedRow, results: ProjectResults) -> ParsedRow:
    """Add `STALE_FLAG` to a stale row. A file from an earlier version lacks it until it is rewritten."""
    molecule = row.extra.get("canonical_smiles", "")
    if molecule not in results.table.requested_recipes or not results.get_summary(molecule).is_stale:
        return row
    return replace(row, extra=row.extra | {"flags": f"{STALE_FLAG};{row.extra.get('flags', '')}"})
