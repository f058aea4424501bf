"""Detection of a table's title rows, header row and first data row.

A row is skipped only on positive evidence. An ambiguous row is kept, so that its rejection is reported.
"""

import re
from itertools import pairwise

from qcflow.errors import InputError
from qcflow.molecules.readers import cell_types
from qcflow.molecules.readers.tables import RawRow


def find_named_header(head_rows: list[RawRow], requested_heading: str | None) -> int | None:
    """Return the index of the row that contains `requested_heading`, or None if there is none.

    If `requested_heading` is None, search for a heading that mentions SMILES.
    """
    candidates = []
    for index, raw_row in enumerate(head_rows):
        for column, cell in enumerate(raw_row.cells):
            if not (
                is_same_heading(cell, requested_heading)
                if requested_heading
                else cell_types.mentions_smiles(cell)
            ):
                continue
            # A heading after the first data row is a repeated header, as in concatenated files.
            if any(
                cell_types.is_smiles(preceding_row.get_cell(column)) for preceding_row in head_rows[:index]
            ):
                continue
            is_exact_match = bool(requested_heading) or cell_types.is_smiles_heading(cell)
            if _is_smiles_column_heading(head_rows, index, column, is_exact_match):
                # A title can also mention SMILES, but it has fewer cells or precedes the header.
                candidates.append(
                    (
                        is_exact_match and _count_non_empty_cells(raw_row) > 1,
                        _count_non_empty_cells(raw_row),
                        is_exact_match,
                        index,
                    )
                )
        if any(map(cell_types.is_unambiguous_smiles, raw_row.cells)):
            break
    return max(candidates)[-1] if candidates else None


def infer_header_and_data_start(
    head_rows: list[RawRow], column: int, table_name: str, is_column_specified: bool
) -> tuple[int | None, int]:
    """Return the indices of the header (or None) and the first data row, if no heading mentions SMILES.

    `column` is the index of the SMILES column. `is_column_specified` is true if the user gave it as a number,
    in which case a cell that could be a heading or a molecule is a molecule.
    """
    first_data_index = next(
        (index for index, row in enumerate(head_rows) if cell_types.resembles_smiles(row.get_cell(column))), 0
    )
    for index in range(first_data_index, -1, -1):
        raw_row = head_rows[index]
        following_rows = head_rows[max(index + 1, first_data_index) :]
        cell = raw_row.get_cell(column)
        if not cell or cell_types.is_unambiguous_smiles(cell):
            continue
        if is_default_numeric_header(raw_row.cells) or _has_common_heading(raw_row, following_rows, column):
            return index, index + 1
        if _is_header_of_numeric_columns(raw_row, following_rows, column):
            if not cell_types.resembles_smiles(cell):
                return index, index + 1
            if cell.isalpha() and not is_column_specified:
                raise InputError(
                    f"{table_name}, line {raw_row.line_number}: "
                    f"cannot determine whether '{cell}' is a heading or a molecule; "
                    f"give --smiles-column {cell} for a heading, "
                    f"or --smiles-column {column + 1} for a molecule"
                )
    title_row_count = 0
    while title_row_count < first_data_index and _is_title(
        head_rows, title_row_count, first_data_index, column
    ):
        title_row_count += 1
    return None, title_row_count


def is_default_numeric_header(header: list[str]) -> bool:
    """Return whether `header` is 0, 1, 2, ..., which pandas writes for unnamed columns."""
    headings = header[1:] if header[:1] == [""] else header
    return bool(headings) and headings == [str(number) for number in range(len(headings))]


def is_same_heading(heading: str, requested_heading: str) -> bool:
    return heading.casefold().split() == requested_heading.casefold().split()


def _is_smiles_column_heading(head_rows: list[RawRow], index: int, column: int, is_exact_match: bool) -> bool:
    """Return whether a cell that mentions SMILES is a heading, rather than a title, an id or invalid data."""
    raw_row = head_rows[index]
    following_rows = head_rows[index + 1 :]
    has_smiles_below = any(cell_types.is_smiles(row.get_cell(column)) for row in following_rows)
    if (
        _count_non_empty_cells(raw_row) == 1
        and following_rows
        and _count_non_empty_cells(following_rows[0]) > 1
    ):
        return is_exact_match and has_smiles_below
    if is_exact_match:
        return True
    if has_smiles_below:
        return not re.search(r"(?i)(not|bad|invalid|broken)[\W_]", raw_row.get_cell(column))
    return not any(cell_types.is_smiles(cell) for row in head_rows[index:] for cell in row.cells)


def _has_common_heading(raw_row: RawRow, following_rows: list[RawRow], column: int) -> bool:
    cell = raw_row.get_cell(column)
    if cell_types.is_structure_heading(cell):
        return True
    could_be_heading = cell.isalpha() or not cell_types.resembles_smiles(cell)
    return (
        could_be_heading
        and bool(following_rows)
        and any(map(cell_types.is_unambiguous_id_heading, raw_row.cells))
    )


def _is_header_of_numeric_columns(raw_row: RawRow, following_rows: list[RawRow], smiles_index: int) -> bool:
    """Return whether `raw_row` has text in the columns that are numeric in `following_rows`."""
    headings = []
    for column, heading in enumerate(raw_row.cells):
        values = [
            row.get_cell(column) for row in following_rows if not cell_types.is_missing(row.get_cell(column))
        ]
        if column == smiles_index or not values:
            continue
        if all(map(cell_types.is_number, values)):
            headings.append(heading)
        elif _mask_digits(heading) in map(_mask_digits, values) and re.search(r"\d", heading):
            return False
    headings = [heading for heading in headings if heading]
    return bool(headings) and not any(
        cell_types.is_number(heading) or cell_types.is_missing(heading) for heading in headings
    )


def _is_title(head_rows: list[RawRow], index: int, first_data_index: int, column: int) -> bool:
    raw_row = head_rows[index]
    data_rows = head_rows[first_data_index:]
    text = " ".join(raw_row.cells).strip()
    if cell_types.is_comment(text):
        return True
    if " " not in text or not re.search("[a-z]{3}", text, re.IGNORECASE):
        return False
    if _count_non_empty_cells(raw_row) == 1 and all(_count_non_empty_cells(row) > 1 for row in data_rows[:5]):
        text_column = raw_row.cells.index(text)
        # `compound 1` above `compound 2` is a row whose SMILES is missing.
        return text_column == column or _mask_digits(text) not in (
            _mask_digits(row.get_cell(text_column)) for row in data_rows
        )
    # Otherwise only a blank line distinguishes a title from an invalid first row.
    blank_line_flags = [
        next_row.line_number - row.line_number > 1
        for row, next_row in pairwise(head_rows[index : first_data_index + 2])
    ]
    is_separated = any(blank_line_flags[: first_data_index - index]) and not any(
        blank_line_flags[first_data_index - index :]
    )
    return is_separated and len(text.split()) > 2


def _count_non_empty_cells(raw_row: RawRow) -> int:
    return sum(map(bool, raw_row.cells))


def _mask_digits(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)
