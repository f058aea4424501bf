"""A persistent cache of record summaries, so that a run reads only the records that have changed."""

import hashlib
import inspect
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from qcflow.errors import STALE_FLAG
from qcflow.properties.column_types import Columns
from qcflow.properties.columns import build_result_columns
from qcflow.properties.registry import PartSpec, list_missing_parts, list_parts, list_plugin_specs
from qcflow.recipe import Recipe
from qcflow.record import Record
from qcflow.store.layout import CACHE_DIRECTORY
from qcflow.utils.files import FileSignature, write_if_changed


class RecordSummary(NamedTuple):
    """The data of a record that a table needs. It omits geometries, which would exhaust the memory."""

    cells: Columns
    missing_parts: list[str]  # the parts to compute: all, if the record is stale
    failure_causes: dict[str, str]  # keyed by part name
    requested_parts: list[str]  # the parts for which the fields above were computed
    is_stale: bool
    file_signature: FileSignature  # of the record file


def summarise_record(record: Record | None, recipe: Recipe, file_signature: FileSignature) -> RecordSummary:
    requested_parts = list_parts(recipe)
    failures = record.failures if record else {}
    cells = build_result_columns(record, recipe)
    is_stale = STALE_FLAG in str(cells["flags"]).split(";")  # cheaper than evaluating the revisions again
    return RecordSummary(
        cells=cells,
        missing_parts=list_missing_parts(record, recipe) if record and not is_stale else requested_parts,
        failure_causes={part: failures[part].cause for part in requested_parts if part in failures},
        requested_parts=requested_parts,
        is_stale=is_stale,
        file_signature=file_signature,
    )


def get_summaries_path(project_directory: Path, table_file_name: str) -> Path:
    return project_directory / CACHE_DIRECTORY / f"{table_file_name}.summaries.json"


def read_summaries(path: Path) -> dict[str, RecordSummary]:
    """Return the cached summaries, keyed by SMILES; empty if the file is missing, corrupt or out of date."""
    try:
        content = json.loads(path.read_bytes())
        if content["formulas"] != compute_formulas_key():
            return {}
        summaries = {}
        for smiles, (header_index, values, part_fields, signature) in content["molecules"].items():
            missing_parts, failure_causes, requested_parts, is_stale = part_fields
            cells = dict(zip(content["headers"][header_index], values, strict=True))
            summaries[smiles] = RecordSummary(
                cells, missing_parts, failure_causes, requested_parts, is_stale, tuple(signature)
            )
        return summaries
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def write_summaries(path: Path, summaries: Mapping[str, RecordSummary]) -> None:
    header_indices: dict[tuple[str, ...], int] = {}
    entries = {
        smiles: (
            header_indices.setdefault(tuple(cells), len(header_indices)),
            list(cells.values()),
            part_fields,
            signature,
        )
        for smiles, (cells, *part_fields, signature) in sorted(summaries.items())
        if signature
    }
    content = {"formulas": compute_formulas_key(), "headers": list(header_indices), "molecules": entries}
    write_if_changed(path, json.dumps(content).encode())


def compute_formulas_key() -> str:
    """Return a hash of the code that converts a record to cells, including the registered plugin parts."""
    return _hash_formulas(tuple(list_plugin_specs()))


@cache
def _hash_formulas(plugin_specs: tuple[PartSpec, ...]) -> str:
    paths = [*sorted(Path(inspect.getfile(PartSpec)).parent.rglob("*.py")), Path(inspect.getfile(Record))]
    for spec in plugin_specs:
        modules = map(inspect.getmodule, (spec.is_requested, spec.build_columns, spec.list_flags))
        paths += [Path(file) for module in modules if (file := getattr(module, "__file__", None))]
    digest = hashlib.sha256(" ".join(spec.name for spec in plugin_specs).encode())
    for path in dict.fromkeys(paths):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
