"""Detection of text rows in which a stray delimiter has shifted cells into other columns."""

import re
from collections import Counter
from itertools import pairwise

from qcflow.molecules.readers.cell_types import is_measurement, is_number
from qcflow.molecules.readers.tables import RawRow

_INTEGER = re.compile(r"[-+−]?\d+")
# The part of a number after a decimal comma or a thousands separator.
_NUMBER_SUFFIX = re.compile(r"(\d+|\d{3}\.\d+)([eE][-+]?\d+)?")


class ColumnShiftDetector:
    """Detects shifted cells by comparing a row with the header and the first data rows."""

    def __init__(self, header: list[str], rows: list[RawRow], smiles_index: int, delimiter: str) -> None:
        self._smiles_index = smiles_index
        self._is_comma_delimited = delimiter == ","
        self._modal_cell_count = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
        # The number of columns; None without a header. Columns may lack headings only directly after the
        # SMILES, since elsewhere they could be the second half of `0,25`.
        self.column_count = len(header) or None
        if header and smiles_index >= len(header) - 1:
            self.column_count = max(len(header), self._modal_cell_count)
        self._has_trailing_delimiters = all(len(row.cells) > len(header) for row in rows)
        self._decimal_columns = _find_decimal_columns(rows) if self._is_comma_delimited else {}

    def find_problem(self, raw_row: RawRow) -> str | None:
        if (
            self.column_count is not None
            and len(raw_row.cells) > self.column_count
            and self._may_have_shifted_cells(raw_row)
        ):
            return (
                f"the row has {len(raw_row.cells)} cells but the header has {self.column_count}; "
                "remove the extra cells, or put quotation marks around a cell that contains the delimiter"
            )
        for column, is_next_column_numeric in self._decimal_columns.items():
            left_cell = raw_row.get_cell(column)
            right_cell = raw_row.get_cell(column + 1)
            is_number_unexpected = not is_next_column_numeric or len(raw_row.cells) > self._modal_cell_count
            if is_number_unexpected and _is_split_number(left_cell, right_cell):
                return (
                    f"'{left_cell},{right_cell}' in column {column + 1} "
                    "could be one number with a comma in it; "
                    f"write it with a decimal point only, or write {left_cell}.0,{right_cell} for two cells"
                )
        return None

    def _may_have_shifted_cells(self, raw_row: RawRow) -> bool:
        if any(raw_row.cells[self.column_count :]):
            return True
        # The extra cells are empty: either trailing delimiters, or an empty last cell that was shifted right.
        cell_pairs = pairwise(raw_row.cells[self._smiles_index + 1 :])
        if self._has_trailing_delimiters and len(raw_row.cells) <= self._modal_cell_count:
            return self._is_comma_delimited and any(_is_split_number(*pair) for pair in cell_pairs)
        return any(
            _is_split_number(*pair) or (all(pair) and not any(map(_is_decimal, pair))) for pair in cell_pairs
        )


def _find_decimal_columns(rows: list[RawRow]) -> dict[int, bool]:
    """Map each decimal column to whether a number follows any of its decimal numbers in the next column.

    In a decimal column, at least a third of the numbers have a decimal point.
    """
    decimal_columns = {}
    for column in range(max(len(row.cells) for row in rows)):
        numeric_rows = [row for row in rows if is_number(row.get_cell(column))]
        decimal_rows = [row for row in numeric_rows if "." in row.get_cell(column)]
        if decimal_rows and 3 * len(decimal_rows) >= len(numeric_rows):
            decimal_columns[column] = any(is_number(row.get_cell(column + 1)) for row in decimal_rows)
    return decimal_columns


def _is_split_number(left_cell: str, right_cell: str) -> bool:
    return bool(_INTEGER.fullmatch(left_cell) and _NUMBER_SUFFIX.fullmatch(right_cell))


def _is_decimal(cell: str) -> bool:
    return is_measurement(cell) and re.search("[.,]", cell) is not None
