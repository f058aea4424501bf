"""The dataset format: a table with its records as JSON Lines, which another project can import.

The first line is a `DatasetHeader`, and each following line is a `DatasetEntry`.
"""

import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import Field, ValidationError

from qcflow.errors import InputError
from qcflow.recipe import Recipe
from qcflow.record import FORMAT_VERSION as RECORD_VERSION
from qcflow.record import Record, StoredModel
from qcflow.store.results import ProjectResults

FORMAT_VERSION = 1
SUFFIXES = (".jsonl", ".jsonl.gz")

_FORMAT_NAME = "qcflow dataset"
_EXPORT_HINT = "`qcflow export PROJECT OUT.jsonl.gz` writes one, and `qcflow run` takes a list of molecules"

DatasetLineT = TypeVar("DatasetLineT", bound=StoredModel)


class DatasetHeader(StoredModel):
    format: str = _FORMAT_NAME
    format_version: int = FORMAT_VERSION
    rows: int = Field(ge=1)  # the row count, to detect a file truncated at a line boundary
    recipes: list[Recipe] = Field(min_length=1)


class DatasetEntry(StoredModel):
    """An input row. Only the first row of each molecule includes its record."""

    id: str
    smiles: str
    columns: dict[str, str]
    line: int  # the line number in the original list
    problem: str | None = None
    recipe: int = Field(ge=0)  # an index into `DatasetHeader.recipes`
    record: Record | None = None


def write_dataset(path: Path, results: ProjectResults) -> None:
    """Write `results` deterministically, so that a dataset under version control has no spurious diffs."""
    with path.open("wb") as file:
        lines = map(_encode_line, _iter_dataset_lines(results))
        if path.suffix.lower() == ".gz":
            with gzip.GzipFile(filename="", fileobj=file, mode="wb", mtime=0) as gzip_file:
                gzip_file.writelines(lines)
        else:
            file.writelines(lines)


def read_dataset(path: Path) -> tuple[list[Recipe], Iterator[tuple[str, DatasetEntry]]]:
    """Return the recipes and an iterator of (location, entry); the location is for error messages."""
    if not path.is_file():
        raise InputError(
            f"{path} is a directory, not a dataset" if path.is_dir() else f"no such file: {path}"
        )
    if not path.name.lower().endswith(SUFFIXES):
        raise InputError(f"{path} is not a dataset, which ends in {' or '.join(SUFFIXES)}: {_EXPORT_HINT}")
    json_objects = _iter_json_objects(path)
    location, first_object = next(json_objects, ("", {}))
    if first_object.get("format") != _FORMAT_NAME:
        raise InputError(f"{path} is not a qcflow dataset: {_EXPORT_HINT}")
    _require_version(first_object, FORMAT_VERSION, path)
    header = _validate_line(DatasetHeader, first_object, location)
    return header.recipes, _iter_entries(json_objects, header, path)


def _iter_dataset_lines(results: ProjectResults) -> Iterator[StoredModel]:
    table = results.table
    recipes = list(dict.fromkeys(table.requested_recipes.values())) or [table.combined_recipe]
    yield DatasetHeader(rows=len(table.rows), recipes=recipes)
    written_smiles: set[str] = set()
    for row in table.rows:
        record = (
            results.get_record_store(row.molecule).load_record()
            if row.molecule and row.molecule not in written_smiles
            else None
        )
        written_smiles.add(row.molecule or "")
        yield DatasetEntry(
            id=row.id,
            smiles=row.smiles,
            columns=row.extra,
            line=row.line,
            problem=row.problem,
            recipe=recipes.index(table.requested_recipes[row.molecule]) if row.molecule else 0,
            record=record,
        )


def _encode_line(line: StoredModel) -> bytes:
    text = json.dumps(line.model_dump(), separators=(",", ":"), ensure_ascii=False)
    return text.encode(errors="replace") + b"\n"


def _iter_entries(
    json_objects: Iterator[tuple[str, dict[str, Any]]], header: DatasetHeader, path: Path
) -> Iterator[tuple[str, DatasetEntry]]:
    row_count = 0
    for location, content in json_objects:
        if isinstance(content.get("record"), dict):
            _require_version(content["record"], RECORD_VERSION, path)
        entry = _validate_line(DatasetEntry, content, location)
        if entry.recipe >= len(header.recipes):
            raise InputError(f"{location}: the header has no recipe with index {entry.recipe}")
        row_count += 1
        yield location, entry
    if row_count != header.rows:
        raise InputError(
            f"{path} has {row_count:,} rows, but its header declares {header.rows:,}: "
            "the file is truncated or edited"
        )


def _iter_json_objects(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    open_file: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_file(path, "rt", encoding="utf-8-sig") as file:
            for line_number, line in enumerate(file, start=1):
                if line.strip():
                    location = f"{path}, line {line_number}"
                    yield location, _parse_json_object(line, location)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; if it is compressed, name it .jsonl.gz") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be decompressed ({error}): copy or download it again") from None


def _parse_json_object(line: str, location: str) -> dict[str, Any]:
    try:
        content = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{location} is not valid JSON: {getattr(error, 'msg', error)}") from None
    if not isinstance(content, dict):
        raise InputError(f"{location} is not a JSON object")
    return content


def _require_version(content: dict[str, Any], max_version: int, path: Path) -> None:
    if isinstance(version := content.get("format_version"), int) and version > max_version:
        raise InputError(f"{path} was written by a newer qcflow: upgrade to import it")


def _validate_line(model_class: type[DatasetLineT], content: dict[str, Any], location: str) -> DatasetLineT:
    try:
        line = model_class.model_validate(content)
        json.dumps(line.model_dump(), allow_nan=False, ensure_ascii=False).encode()
    except ValidationError as error:
        details = error.errors()[0]
        is_unknown_key = details["type"] == "extra_forbidden"
        reason = "unknown key; a newer qcflow may support it" if is_unknown_key else details["msg"]
        raise InputError(f"{location}: {'.'.join(map(str, details['loc']))}: {reason}") from None
    except ValueError:
        raise InputError(f"{location} has a number that is not finite, or text that is not Unicode") from None
    return line
