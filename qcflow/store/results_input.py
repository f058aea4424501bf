"""Recovery of the original input rows from a results table that is passed as a molecule list."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from qcflow.molecules.reading import ParsedRow
from qcflow.properties.registry import list_plugin_specs
from qcflow.recipe import Recipe, Spectrum, Structure
from qcflow.store.columns import GEOMETRY_COLUMNS, ColumnSchema
from qcflow.store.rows import InputRow, list_display_ids
from qcflow.store.tables import ResultTable, create_table
from qcflow.utils.csv_io import escape_formula, unescape_formula

_SIGNATURE_COLUMNS = {"status", "canonical_smiles", "level_of_theory", "recipe"}


def is_results_table(column_names: Collection[str]) -> bool:
    return _SIGNATURE_COLUMNS.issubset(column_names)


def restore_rows(rows: Iterable[ParsedRow], tables: Sequence[ResultTable]) -> Iterator[ParsedRow]:
    """Yield `rows` without result columns or formula escapes. A row in `tables` regains its original text."""
    original_names: dict[str, str] = {}
    stored_rows_by_key: dict[tuple[str, str], deque[InputRow]] = {}
    for table in reversed(tables):  # the first table has priority
        original_names |= {
            _normalise_cell(display_name): name
            for name, display_name in ColumnSchema(table).input_column_names.items()
        }
        table_rows_by_key = defaultdict[tuple[str, str], deque[InputRow]](deque)
        for row_id, input_row in zip(list_display_ids(table.rows), table.rows, strict=True):
            table_rows_by_key[_normalise_cell(row_id), _normalise_cell(input_row.smiles)].append(input_row)
        stored_rows_by_key |= table_rows_by_key
    result_column_names: set[str] = set()
    for row in rows:
        result_column_names = result_column_names or _list_result_columns(row.extra)
        if "energy_ev" in result_column_names and row.extra.get("state") in ("cation", "anion"):
            continue  # a geometry export repeats each row for its ions
        cells = {
            original_names.get(_normalise_cell(name), unescape_formula(name)): cell
            for name, cell in row.extra.items()
            if name not in result_column_names
        }
        if candidates := stored_rows_by_key.get((_normalise_cell(row.id), _normalise_cell(row.smiles))):
            stored_row = candidates.popleft()
            extra_cells = {
                name: _restore_cell(cell, stored_row.extra.get(name, ""))
                for name, cell in cells.items()
                if cell or name in stored_row.extra
            }
            yield ParsedRow(
                stored_row.line, stored_row.id, stored_row.smiles, extra_cells, stored_row.problem
            )
        else:
            yield replace(
                row,
                id=unescape_formula(row.id),
                extra={name: unescape_formula(cell) for name, cell in cells.items()},
            )


def _list_result_columns(column_names: Collection[str]) -> set[str]:
    """Return the names of the generated columns. Without a spectrum, `s1_ev` may be a user's column."""
    spectrum = Spectrum() if "excitations_ev" in column_names else None
    recipe = Recipe(spectrum=spectrum, structure=Structure(trim_side_chains=True))
    has_geometries = set(GEOMETRY_COLUMNS).issubset(column_names)
    plugin_columns = (name for spec in list_plugin_specs() for name in spec.build_columns(None, recipe))
    return {
        *ColumnSchema(create_table(recipe, ())).result_column_names,
        *plugin_columns,
        *(GEOMETRY_COLUMNS if has_geometries else ()),
    }


def _normalise_cell(text: str) -> str:
    """Return a form of `text` that is invariant under export, in any format, followed by reading."""
    return unescape_formula(escape_formula(unescape_formula(text)).strip()).strip()


def _restore_cell(cell: str, stored_cell: str) -> str:
    if cell in (stored_cell.strip(), escape_formula(stored_cell).strip()):
        return stored_cell
    with suppress(ValueError):  # Parquet, pandas and spreadsheets reformat numbers
        if float(cell) == float(stored_cell):
            return stored_cell
    return unescape_formula(cell)
