"""The text table that every reader returns, and the readers for DataFrames, Parquet files and workbooks."""

import datetime
import math
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qcflow.errors import InputError

if TYPE_CHECKING:
    import pandas

# The number of non-empty rows from which the layout of a table is detected.
HEAD_ROW_COUNT = 200
# Text from web pages and concatenated files contains invisible characters that str.strip() keeps.
_INVISIBLE_CHARACTERS = "\u200b\u200e\u200f\u2060\ufeff"


@dataclass(frozen=True)
class RawRow:
    line_number: int
    cells: list[str]
    problem: str | None = None
    # Applies only if the SMILES is generated from the mol block of an SDF record.
    structure_problem: str | None = None

    def get_cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class RawTable:
    """Rows in file order, and the column information that the file format provides."""

    name: str
    rows: Iterator[RawRow]
    header: list[str] | None = None
    # The format's default SMILES and id columns, which the content or an option can override.
    default_smiles_index: int | None = None
    default_id_index: int | None = None
    # Set only for text files, in which a stray delimiter shifts the following cells and `#` starts a comment.
    delimiter: str | None = None
    # The SMILES column is generated from mol blocks, and takes precedence over any SMILES property.
    has_generated_smiles: bool = False


def format_cell(value: object) -> str:
    """Return `value` as text without padding, without `.0` on a whole number, and empty for None or NaN."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, Real):
        return str(value).removesuffix(".0")
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    return str(value).strip().strip(_INVISIBLE_CHARACTERS).strip()


def read_dataframe_table(dataframe: "pandas.DataFrame") -> RawTable:
    import pandas

    if any(name is not None for name in dataframe.index.names):
        dataframe = dataframe.reset_index(allow_duplicates=True)
    # Unlike itertuples(), an array does not widen single precision.
    rows = zip(*(column.array for _, column in dataframe.items()), strict=True)
    values = ([None if pandas.isna(value) is True else value for value in row] for row in rows)
    return RawTable(
        "the DataFrame", _build_raw_rows(values), [format_cell(name) for name in dataframe.columns]
    )


def read_parquet_table(path: Path) -> RawTable:
    rows = _wrap_read_errors(_iter_parquet_rows(path), path, "a Parquet file")
    header = [format_cell(name) for name in next(rows)]
    return RawTable(str(path), _build_raw_rows(rows), header)


def read_workbook_tables(path: Path) -> list[RawTable]:
    """Return one table for each visible sheet."""
    format_name = "an Excel workbook"
    return [
        RawTable(
            f"{path}, sheet '{title}'",
            _build_raw_rows(_wrap_read_errors(_iter_sheet_rows(path, title), path, format_name)),
        )
        for title in _wrap_read_errors(_iter_sheet_titles(path), path, format_name)
    ]


def _build_raw_rows(rows: Iterable[Iterable[object]]) -> Iterator[RawRow]:
    for line_number, values in enumerate(rows, start=1):
        yield RawRow(line_number, [format_cell(value) for value in values])


def _wrap_read_errors(items: Iterator[Any], path: Path, format_name: str) -> Iterator[Any]:
    try:
        yield from items
    # A corrupt archive can raise nearly any exception type, from zlib to the XML parser.
    except Exception as error:
        raise InputError(
            f"{path} cannot be read as {format_name} ({error}); save it again, or as CSV"
        ) from error


def _iter_parquet_rows(path: Path) -> Iterator[Iterable[object]]:
    """Yield the column names, then the rows."""
    import pyarrow
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        # pandas stores the unnamed index of a filtered DataFrame as an `__index_level_` column.
        column_names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        yield column_names
        for batch in file.iter_batches(batch_size=4096, use_threads=False):
            columns = [
                # Widening single precision directly would turn 0.1 into 0.10000000149.
                column.cast("string").cast("float64") if column.type == pyarrow.float32() else column
                for name, column in zip(batch.schema.names, batch.columns, strict=True)
                if name in column_names
            ]
            yield from zip(*(column.to_pylist() for column in columns), strict=True)


def _open_workbook(path: Path) -> Any:
    import openpyxl

    with warnings.catch_warnings():
        # openpyxl warns about styles and extensions, which do not affect cells.
        warnings.simplefilter("ignore")
        return closing(openpyxl.load_workbook(path, read_only=True, data_only=True))


def _iter_sheet_titles(path: Path) -> Iterator[str]:
    with _open_workbook(path) as workbook:
        yield from (sheet.title for sheet in workbook.worksheets if sheet.sheet_state == "visible")


def _iter_sheet_rows(path: Path, title: str) -> Iterator[list[object]]:
    with _open_workbook(path) as workbook:
        sheet = workbook[title]
        # Some programs write wrong sheet dimensions, at which openpyxl would stop reading.
        sheet.reset_dimensions()
        for row in sheet.iter_rows():
            yield [_apply_number_format(cell) for cell in row]


def _apply_number_format(cell: Any) -> object:
    """Return the value of `cell`, with the zero padding and prefix of a format such as `000` or `"M-"000`."""
    value = cell.value
    if type(value) in (int, float) and value >= 0 and value % 1 == 0:
        format_match = re.fullmatch(r'((?:"[^"]*"|\\.)*)(0+)', cell.number_format or "")
        if format_match:
            return re.sub(r'["\\]', "", format_match[1]) + str(int(value)).zfill(len(format_match[2]))
    return value
