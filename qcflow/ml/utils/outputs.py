"""Validation of output paths, and writing of tables and text files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas

from qcflow.errors import InputError
from qcflow.ml.utils.overwriting import replace_output
from qcflow.molecules.reading import ParsedRow
from qcflow.store.columns import assign_unique_names
from qcflow.store.project import is_reserved_project_path
from qcflow.utils.csv_io import CellValue, encode_csv

# Below this magnitude, the six decimals of a results table would keep fewer than five significant digits.
_MIN_FIXED_POINT_MAGNITUDE = 0.01


def check_output_directory(output_directory: Path, marker_name: str, marker_key: str | None = None) -> None:
    """Raise InputError unless `output_directory` is new, empty, or contains the file `marker_name`.

    The JSON key `marker_key` distinguishes qcflow's marker from a user's file of the same name.
    """
    if is_reserved_project_path(output_directory):
        raise InputError(f"{output_directory} is reserved for a project's files; choose another name")
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"{output_directory} is a file; expected an output directory")
    marker_path = output_directory / marker_name
    has_marker = marker_path.is_file() and (
        marker_key is None or f'"{marker_key}":'.encode() in marker_path.read_bytes()
    )
    if any(output_directory.glob("[!.]*")) and not has_marker:
        raise InputError(f"{output_directory} already contains other files; choose a new or empty directory")


def check_table_output(
    output: Path,
    inputs: Sequence[str | Path],
    identifying_columns: Sequence[str],
    content_description: str,
    overwrite: bool,
) -> None:
    """Raise InputError unless the CSV file `output` may be written.

    It must not be one of `inputs`. Unless `overwrite` is set, the header of an existing file must contain
    `identifying_columns` consecutively.
    """
    if output.suffix.lower() != ".csv" or output.is_dir():
        raise InputError(f"{output}: {content_description} are written to a .csv file")
    if is_reserved_project_path(output):
        raise InputError(f"{output} is reserved for a project's files; choose another name")
    if not output.exists():
        return
    if any(Path(input_path).resolve() == output.resolve() for input_path in inputs):
        raise InputError(f"{output} is an input; write the {content_description} to another file")
    with output.open("rb") as file:
        header = file.readline(100_000)
    if header and ",".join(identifying_columns).encode() not in header and not overwrite:
        raise InputError(
            f"{output} exists and contains no {content_description}; choose another name, or pass --overwrite"
        )


def join_input_columns(frame: pandas.DataFrame, rows: Sequence[ParsedRow]) -> pandas.DataFrame:
    input_columns = pandas.DataFrame([row.extra for row in rows]).fillna("")
    return frame.join(
        input_columns.rename(
            columns=assign_unique_names({name: name for name in input_columns}, frame.columns)
        )
    )


def iter_row_cells(frame: pandas.DataFrame) -> Iterator[list[CellValue]]:
    """Yield each row's cells, with None for a missing value. A float32 column yields Python floats."""
    return ([None if pandas.isna(cell) else cell for cell in row] for row in frame.itertuples(index=False))


def encode_csv_rows(frame: pandas.DataFrame) -> bytes:
    """Encode the rows without a header. Small values keep five significant digits, as units vary."""
    return encode_csv(
        [
            f"{cell:.5g}" if isinstance(cell, float) and 0 < abs(cell) < _MIN_FIXED_POINT_MAGNITUDE else cell
            for cell in row
        ]
        for row in iter_row_cells(frame)
    )


def write_table(frame: pandas.DataFrame, path: Path, keep_backup: bool = True) -> None:
    with replace_output(path, keep_backup) as temporary_path:
        temporary_path.write_bytes(encode_csv([list(frame.columns)]) + encode_csv_rows(frame))


def write_text(text: str, path: Path) -> None:
    with replace_output(path) as temporary_path:
        temporary_path.write_text(text, "utf-8")
