"""Detection of a table's SMILES column, its id column and the headings of its other columns."""

from dataclasses import dataclass

from qcflow.errors import InputError
from qcflow.molecules.readers import cell_types
from qcflow.molecules.readers.headers import (
    find_named_header,
    infer_header_and_data_start,
    is_default_numeric_header,
    is_same_heading,
)
from qcflow.molecules.readers.shifted_rows import ColumnShiftDetector
from qcflow.molecules.readers.tables import RawRow, RawTable


@dataclass(frozen=True)
class TableLayout:
    """Zero-based column indices of a table. `first_data_index` is the first data row among the head rows."""

    first_data_index: int
    smiles_index: int
    id_index: int | None
    extra_headings: dict[int, str]
    shift_detector: ColumnShiftDetector | None  # None except for text files

    @property
    def column_count(self) -> int | None:
        """The number of columns if a header limits it, otherwise None."""
        return self.shift_detector.column_count if self.shift_detector else None


def detect_layout(
    table: RawTable, head_rows: list[RawRow], smiles_column: str | None, id_column: str | None
) -> TableLayout:
    """Detect the layout of `table` from `head_rows`, its first non-empty rows."""
    header, first_data_index = _find_header(table, head_rows, smiles_column, id_column)
    data_rows = head_rows[first_data_index:]
    if not data_rows:
        raise InputError(f"{table.name} has a header but no molecules")
    header = _add_row_name_heading(header, data_rows)
    column_count = max(len(header), *(len(row.cells) for row in data_rows))
    headings = header + [""] * (column_count - len(header))

    if smiles_column:
        smiles_index = _resolve_column_option(smiles_column, "--smiles-column", headings, table.name)
    else:
        smiles_index = _find_smiles_column_by_heading(table, headings, data_rows)
    if id_column:
        id_index: int | None = _resolve_column_option(id_column, "--id-column", headings, table.name)
    elif table.default_id_index is not None and any(
        row.get_cell(table.default_id_index) for row in data_rows
    ):
        id_index = table.default_id_index
    elif header and not is_default_numeric_header(header):
        id_index = _find_id_column_by_heading(headings, smiles_index)
    else:
        id_index = _find_id_column_by_content(data_rows, smiles_index, column_count)

    shift_detector = (
        ColumnShiftDetector(header, data_rows, smiles_index, table.delimiter) if table.delimiter else None
    )
    column_limit = shift_detector.column_count if shift_detector else None
    extra_headings: dict[int, str] = {}
    for column, heading in enumerate(headings[:column_limit]):
        if column not in (smiles_index, id_index) and (
            heading or any(row.get_cell(column) for row in data_rows)
        ):
            extra_headings[column] = make_unique_heading(heading, column, list(extra_headings.values()))
    return TableLayout(first_data_index, smiles_index, id_index, extra_headings, shift_detector)


def make_unique_heading(heading: str, column: int, used_headings: list[str]) -> str:
    unique_heading = stem = heading or f"column_{column + 1}"
    suffix_number = 1
    while unique_heading in used_headings:
        suffix_number += 1
        unique_heading = f"{stem}_{suffix_number}"
    return unique_heading


def _find_header(
    table: RawTable, head_rows: list[RawRow], smiles_column: str | None, id_column: str | None
) -> tuple[list[str], int]:
    """Return the headings (empty if there is no header) and the index of the first data row."""
    if table.header is not None:
        return table.header, 0
    requested_headings = [
        option for option in (smiles_column, id_column) if option and not option.isdecimal()
    ]
    for requested_heading in (*requested_headings, None):
        if (header_index := find_named_header(head_rows, requested_heading)) is not None:
            return head_rows[header_index].cells, header_index + 1
    column_count = max(len(row.cells) for row in head_rows)
    if smiles_column:
        # Only a column number can match here; the first row's cells are passed for the error message.
        smiles_index = _resolve_column_option(
            smiles_column,
            "--smiles-column",
            [head_rows[0].get_cell(column) for column in range(column_count)],
            table.name,
        )
    else:
        smiles_index = _find_smiles_column_by_content(table, [""] * column_count, head_rows)
    header_index, first_data_index = infer_header_and_data_start(
        head_rows, smiles_index, table.name, is_column_specified=smiles_column is not None
    )
    return ([] if header_index is None else head_rows[header_index].cells), first_data_index


def _add_row_name_heading(header: list[str], data_rows: list[RawRow]) -> list[str]:
    """Prepend an empty heading to `header` if the table has R's row names, for which R writes none."""
    for column, heading in enumerate(header):
        if cell_types.is_smiles_heading(heading) and all(
            len(row.cells) == len(header) + 1 for row in data_rows
        ):
            smiles_count = sum(cell_types.is_smiles(row.get_cell(column)) for row in data_rows)
            next_column_smiles_count = sum(
                cell_types.is_smiles(row.get_cell(column + 1)) for row in data_rows
            )
            if next_column_smiles_count and not smiles_count:
                return ["", *header]
    return header


def _resolve_column_option(option_value: str, option_name: str, headings: list[str], table_name: str) -> int:
    if option_value.isdecimal() and 1 <= int(option_value) <= len(headings):
        return int(option_value) - 1
    matching_columns = [column for column, heading in enumerate(headings) if heading == option_value] or [
        column for column, heading in enumerate(headings) if is_same_heading(heading, option_value)
    ]
    if len(matching_columns) == 1:
        return matching_columns[0]
    if matching_columns:
        raise InputError(
            f"{table_name} has columns {_format_columns(matching_columns, headings)}; "
            f"give {option_name} as a number"
        )
    available_columns = _format_columns(list(range(len(headings))), headings)
    raise InputError(
        f"{table_name} has no column '{option_value}'; give {option_name} as one of {available_columns}"
    )


def _find_smiles_column_by_heading(table: RawTable, headings: list[str], data_rows: list[RawRow]) -> int:
    if table.has_generated_smiles and table.default_smiles_index is not None:
        return table.default_smiles_index
    exact_matches = [
        column for column, heading in enumerate(headings) if cell_types.is_smiles_heading(heading)
    ]
    heading_matches = exact_matches or [
        column for column, heading in enumerate(headings) if cell_types.mentions_smiles(heading)
    ]
    smiles_columns = [
        column
        for column in heading_matches
        if any(cell_types.is_smiles(row.get_cell(column)) for row in data_rows)
    ]
    if smiles_columns or exact_matches:
        return _require_single_column(smiles_columns or exact_matches, headings, table.name)
    if len(heading_matches) == 1 and not any(
        cell_types.is_smiles(cell) for row in data_rows for cell in row.cells
    ):
        return heading_matches[0]
    return _find_smiles_column_by_content(table, headings, data_rows)


def _find_smiles_column_by_content(table: RawTable, headings: list[str], data_rows: list[RawRow]) -> int:
    columns = [column for column in range(len(headings)) if any(row.get_cell(column) for row in data_rows)]
    if len(columns) == 1:
        return columns[0]
    # Use the strictest predicate that any cell satisfies, so that ids such as CO and B are not candidates.
    for predicate in (cell_types.is_unambiguous_smiles, cell_types.is_smiles, cell_types.resembles_smiles):
        match_counts = {
            column: sum(predicate(row.get_cell(column)) for row in data_rows) for column in columns
        }
        max_match_count = max(match_counts.values())
        if max_match_count:
            min_fraction = 0.2 if predicate is cell_types.is_unambiguous_smiles else 0.5
            candidate_columns = [
                column for column, count in match_counts.items() if count > min_fraction * max_match_count
            ]
            if table.default_smiles_index is not None and table.default_smiles_index in candidate_columns:
                return table.default_smiles_index
            return _require_single_column(candidate_columns, headings, table.name)
    raise InputError(
        f"{table.name} has no SMILES in columns {_format_columns(columns, headings)}; "
        "choose one with --smiles-column"
    )


def _require_single_column(columns: list[int], headings: list[str], table_name: str) -> int:
    if len(columns) > 1:
        raise InputError(
            f"{table_name} could have its SMILES in columns {_format_columns(columns, headings)}; "
            "choose one with --smiles-column"
        )
    return columns[0]


def _find_id_column_by_heading(headings: list[str], smiles_index: int) -> int | None:
    ranks = {
        column: rank
        for column, heading in enumerate(headings)
        if column != smiles_index and (rank := cell_types.rank_id_heading(heading)) is not None
    }
    best_columns = [column for column, rank in ranks.items() if rank == min(ranks.values())]
    # Different headings of equal rank, such as donor_id and acceptor_id, are extra columns and not the id.
    return best_columns[0] if len({headings[column].lower() for column in best_columns}) == 1 else None


def _find_id_column_by_content(data_rows: list[RawRow], smiles_index: int, column_count: int) -> int | None:
    """Return the index of the first text column, or else of the first column of serial numbers, or None."""
    serial_column = None
    for column in range(column_count):
        values = [
            row.get_cell(column) for row in data_rows if not cell_types.is_missing(row.get_cell(column))
        ]
        if (
            column == smiles_index
            or not values
            or 2 * sum(map(cell_types.is_measurement, values)) >= len(values)
        ):
            continue
        if not all(map(cell_types.is_number, values)):
            return (
                column
                if serial_column is None or serial_column > 0 or column < smiles_index
                else serial_column
            )
        # After the SMILES column, integers with duplicates are counts or class labels.
        could_be_serial = column < smiles_index or len(set(values)) == len(values)
        if serial_column is None and could_be_serial and all(map(str.isdigit, values)):
            serial_column = column
    return serial_column


def _format_columns(columns: list[int], headings: list[str]) -> str:
    return ", ".join(
        f"{column + 1} ('{headings[column]}')" if headings[column] else str(column + 1) for column in columns
    )
