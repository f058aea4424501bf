"""Streaming of molecule lists from files, command-line arguments or Python objects."""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from qcflow.errors import InputError
from qcflow.molecules.identity import BLANK_SMILES_MESSAGE
from qcflow.molecules.readers import cell_types
from qcflow.molecules.readers.charge_spin import find_charge_spin_problem
from qcflow.molecules.readers.column_detection import TableLayout, detect_layout, make_unique_heading
from qcflow.molecules.readers.delimited import read_text_table
from qcflow.molecules.readers.formats import check_suffix
from qcflow.molecules.readers.sdf import read_sdf_table
from qcflow.molecules.readers.tables import (
    HEAD_ROW_COUNT,
    RawRow,
    RawTable,
    format_cell,
    read_dataframe_table,
    read_parquet_table,
    read_workbook_tables,
)

if TYPE_CHECKING:
    import pandas

MoleculeSource: TypeAlias = "str | Path | Sequence[str] | pandas.DataFrame"


@dataclass(frozen=True)
class ParsedRow:
    """One input row, before its SMILES is validated.

    Attributes
    ----------
    line : int
        One-based location in the source: the line of a text file, the first line of an SDF record, the
        row of a sheet, Parquet file or DataFrame, or the position in a sequence of SMILES.
    id : str
        The value of the id column; empty if there is none.
    smiles : str
        The SMILES as written, without padding. For an SD file it is generated from the structure.
    extra : dict of str to str
        The cells of all other columns as text, by heading.
    problem : str or None
        The reason to reject the row that was detected while reading, such as a blank SMILES, shifted
        cells or a stated charge; None if there is none.
    """

    line: int
    id: str
    smiles: str
    extra: dict[str, str]
    problem: str | None = None


def read_rows(
    source: MoleculeSource, *, smiles_column: str | None = None, id_column: str | None = None
) -> Iterator[ParsedRow]:
    """Stream the rows of a file, a DataFrame, or one or more SMILES.

    The table layout is detected from the first 200 non-empty rows, and the rest is read lazily. A malformed
    row raises no error: it is yielded with `problem` set.

    Parameters
    ----------
    source : str, Path, sequence of str or pandas.DataFrame
        The path of one text, Excel, SD or Parquet file, a DataFrame, or one or more SMILES.
    smiles_column : str, optional
        The SMILES column, as a case-insensitive heading or a one-based number such as ``"2"``. By default
        it is detected from the headings and the cells. Ignored if `source` consists of SMILES.
    id_column : str, optional
        The id column, specified and detected in the same way.

    Returns
    -------
    Iterator[ParsedRow]
        The rows in input order, without titles, header, comments and empty rows.

    Raises
    ------
    InputError
        If `source` is empty, missing, unreadable or in an unsupported format, if a requested column does
        not exist, or if the layout is ambiguous. A file defect after the first 200 non-empty rows, such as
        invalid UTF-8, can raise during iteration.
    """
    # pandas is slow to import, and is already imported if `source` is a DataFrame.
    if "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame):
        tables = [read_dataframe_table(source)]
    else:
        arguments = [source] if isinstance(source, str | Path) else list(source)
        file_arguments = [argument for argument in arguments if _is_file_argument(argument)]
        if not arguments:
            raise InputError("no molecules were given; give a file or some SMILES")
        if not file_arguments:
            smiles_strings = map(format_cell, arguments)
            return (
                ParsedRow(line_number, "", smiles, {}, None if smiles else BLANK_SMILES_MESSAGE)
                for line_number, smiles in enumerate(smiles_strings, start=1)
            )
        if len(arguments) > 1:
            raise InputError(f"'{file_arguments[0]}' names a file; give either one file or a list of SMILES")
        tables = _open_tables(Path(file_arguments[0]))
    table, head_rows = _select_molecule_table(tables)
    layout = detect_layout(table, head_rows, smiles_column, id_column)
    return _parse_rows(table, chain(head_rows[layout.first_data_index :], table.rows), layout)


def _is_file_argument(argument: object) -> bool:
    """Return whether `argument` names a file, existing or not. SMILES also contain dots and slashes."""
    if not isinstance(argument, str):
        return isinstance(argument, Path)
    if cell_types.is_smiles(argument):
        return _is_existing_path(Path(argument)) and Path(argument).is_file()
    if (argument and _is_existing_path(Path(argument))) or re.search(
        r"\.(?i:csv|tsv|txt|smi|xlsx|sdf|parquet)$", argument
    ):
        return True
    return bool(re.search(r"[/\\]|\.[a-z]{2,}\d?$", argument)) and not cell_types.resembles_smiles(argument)


def _is_existing_path(path: Path) -> bool:
    try:
        return path.exists()
    except PermissionError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except OSError:
        return False  # a SMILES can exceed the maximum length of a file name


def _open_tables(path: Path) -> list[RawTable]:
    suffix = path.suffix.lower()
    if not _is_existing_path(path):
        raise InputError(f"no such file: {path}")
    if path.is_dir():
        raise InputError(f"{path} is a directory; give a file of molecules")
    check_suffix(path)
    if suffix in {".xlsx", ".xlsm"}:
        return read_workbook_tables(path)
    if suffix in {".sdf", ".sd", ".mol"}:
        return [read_sdf_table(path)]
    return [read_parquet_table(path) if suffix in {".parquet", ".pq"} else read_text_table(path)]


def _select_molecule_table(tables: list[RawTable]) -> tuple[RawTable, list[RawRow]]:
    """Return the only one of `tables` that contains molecules, and its first non-empty rows."""
    table_heads = [
        (table, list(islice(filter(_has_content, table.rows), HEAD_ROW_COUNT))) for table in tables
    ]
    non_empty_tables = [(table, head_rows) for table, head_rows in table_heads if head_rows]
    if not non_empty_tables:
        raise InputError(f"{tables[0].name if tables else 'the workbook'} is empty: it has no molecules")
    scores = [_score_molecule_evidence(head_rows) for _, head_rows in non_empty_tables]
    candidates = [
        candidate for candidate, score in zip(non_empty_tables, scores, strict=True) if score == max(scores)
    ]
    if len(candidates) > 1 and max(scores):
        raise InputError(
            f"{' and '.join(table.name for table, _ in candidates)} each contain molecules; "
            "hide the sheets to exclude, or save one of them as a separate file"
        )
    return candidates[0]


def _score_molecule_evidence(head_rows: list[RawRow]) -> int:
    """Return 2 for a molecule list, 1 for weak evidence such as the cell `CO`, and 0 for no evidence."""
    cells = [cell for raw_row in head_rows for cell in raw_row.cells]
    if any(map(cell_types.is_unambiguous_smiles, cells)):
        return 2
    return any(map(cell_types.is_smiles, cells)) + any(map(cell_types.mentions_smiles, cells))


def _has_content(raw_row: RawRow) -> bool:
    return any(raw_row.cells) or bool(raw_row.problem or raw_row.structure_problem)


def _parse_rows(table: RawTable, raw_rows: Iterator[RawRow], layout: TableLayout) -> Iterator[ParsedRow]:
    for raw_row in filter(_has_content, raw_rows):
        smiles = raw_row.get_cell(layout.smiles_index)
        if table.delimiter and _is_comment_row(raw_row.get_cell(0), smiles):
            continue
        row_id = "" if layout.id_index is None else raw_row.get_cell(layout.id_index)
        extra_cells = _collect_extra_cells(raw_row, layout)
        problem = (
            raw_row.problem
            or (raw_row.structure_problem if layout.smiles_index == table.default_smiles_index else None)
            or (layout.shift_detector.find_problem(raw_row) if layout.shift_detector else None)
            or (find_charge_spin_problem(extra_cells.items()) if smiles else BLANK_SMILES_MESSAGE)
        )
        yield ParsedRow(raw_row.line_number, row_id, smiles, extra_cells, problem)


def _is_comment_row(first_cell: str, smiles: str) -> bool:
    if not cell_types.is_comment(first_cell):
        return False
    could_be_id = first_cell not in ("#", smiles) and " " not in first_cell
    return not (cell_types.is_smiles(smiles) or (could_be_id and smiles))


def _collect_extra_cells(raw_row: RawRow, layout: TableLayout) -> dict[str, str]:
    extra_cells = {heading: raw_row.get_cell(column) for column, heading in layout.extra_headings.items()}
    # A column without a heading may have its first value after the head rows.
    for column, cell in enumerate(raw_row.cells[: layout.column_count]):
        if (
            cell
            and column not in layout.extra_headings
            and column not in (layout.smiles_index, layout.id_index)
        ):
            extra_cells[make_unique_heading("", column, list(extra_cells))] = cell
    return extra_cells
