"""The order, names and types of the columns of a results table."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from qcflow.properties.columns import build_result_columns
from qcflow.store.recipe_settings import SETTINGS_COLUMN, is_identified_by_name
from qcflow.store.tables import ResultTable
from qcflow.utils.csv_io import CellValue

if TYPE_CHECKING:
    import pandas

_LEADING_COLUMNS = ("id", "smiles")
_TRAILING_COLUMNS = ("canonical_smiles", "level_of_theory", "recipe")
# The columns that a geometry export adds to each row.
GEOMETRY_COLUMNS = ("state", "total_charge", "multiplicity", "energy_ev")
# The leading columns of a molecule list that `suggest` or `loop` writes.
BATCH_COLUMNS = ("id", "smiles", "estimated_core_hours")
# A value with leading zeros, or with more digits than a float represents, is a label.
_PLAIN_NUMBER_PATTERN = re.compile(
    r"[+-]?(?:(?:0|[1-9][0-9]{0,14})(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?"
)


class ColumnSchema:
    def __init__(self, table: ResultTable, reserved_names: Sequence[str] = ()) -> None:
        self.empty_cells = build_result_columns(None, table.combined_recipe)
        self.result_column_names = list(
            dict.fromkeys([*_LEADING_COLUMNS, *self.empty_cells, *_TRAILING_COLUMNS])
        )
        if not all(map(is_identified_by_name, (table.combined_recipe, *table.recipes))):
            self.result_column_names.append(SETTINGS_COLUMN)
        # Maps each column name of the user's list to its name in the table.
        requested_names = {name: name for row in table.rows for name in row.extra}
        self.input_column_names = assign_unique_names(
            requested_names, [*self.result_column_names, *reserved_names]
        )
        self.names = [*self.result_column_names, *self.input_column_names.values()]

    def build_dataframe(self, rows: Sequence[Sequence[CellValue]]) -> "pandas.DataFrame":
        import pandas

        columns = {}
        for index, name in enumerate(self.names):
            cells = [row[index] for row in rows]
            if self._is_numeric(name, cells):
                numbers = [float("nan" if cell is None or cell == "" else cell) for cell in cells]
                columns[name] = pandas.Series(numbers, dtype=float)
            else:
                columns[name] = pandas.Series(["" if cell is None else cell for cell in cells], dtype=str)
        return pandas.DataFrame(columns)

    def _is_numeric(self, name: str, cells: Sequence[CellValue]) -> bool:
        if name in self.result_column_names:
            return not any(isinstance(cell, str) for cell in (self.empty_cells.get(name, ""), *cells))
        return any(cells) and all(_PLAIN_NUMBER_PATTERN.fullmatch(str(cell)) for cell in cells if cell)


def assign_unique_names(requested_names: Mapping[str, str], reserved_names: Iterable[str]) -> dict[str, str]:
    """Map each key to its requested name, prefixed with `input_` until it is unreserved and unique."""
    lowercase_reserved_names = {name.lower() for name in reserved_names}
    assigned_names: dict[str, str] = {}
    for key, name in requested_names.items():
        while (
            name.lower() in lowercase_reserved_names
            or name in assigned_names.values()
            or (name != key and name in requested_names)
        ):
            name = f"input_{name}"
        assigned_names[key] = name
    return assigned_names
