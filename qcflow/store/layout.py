"""The files of a project directory, and `project.json`, which marks a directory as a project."""

import json
from collections.abc import Collection, Sequence
from fnmatch import fnmatch
from pathlib import Path

from qcflow.errors import InputError
from qcflow.store.backup import back_up_file
from qcflow.store.input_log import InputLog
from qcflow.store.tables import DEFAULT_RESULTS_FILE_NAME, ResultTable
from qcflow.utils.files import write_if_changed
from qcflow.utils.progress import print_warning

FORMAT_VERSION = 2
INDEX_FILE = "project.json"
INPUT_LOG_DIRECTORY = "lists"
RECORDS_DIRECTORY = "records"
SLURM_DIRECTORY = "slurm"
CACHE_DIRECTORY = ".cache"

_FORMAT_NAME = "qcflow project"
_RESERVED_PATTERNS = (
    INDEX_FILE,
    INPUT_LOG_DIRECTORY,
    RECORDS_DIRECTORY,
    SLURM_DIRECTORY,
    DEFAULT_RESULTS_FILE_NAME,
    "results-*.csv",
)
# Files that the shell or Slurm may create in the directory before qcflow starts.
_IGNORED_PATTERNS = (".*", "*.log", "*.out", "*.err")


def initialise_directory(path: Path, input_paths: Collection[Path]) -> None:
    """Make `path` a project, unless it is one. It may contain only `input_paths` and ignored files."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file; a project must be a directory")
    path.mkdir(parents=True, exist_ok=True)
    # List before calling `is_project`: a concurrent run that creates the project writes the index first.
    entries = sorted(path.iterdir())
    if is_project(path):
        return
    allowed_paths = {input_path.resolve() for input_path in input_paths}
    for entry in entries:
        is_allowed = _matches_any_pattern(entry.name, _IGNORED_PATTERNS) or entry.resolve() in allowed_paths
        if _matches_any_pattern(entry.name, _RESERVED_PATTERNS) or not is_allowed:
            raise InputError(
                f"{path} is not a qcflow project, and already contains {entry.name}: choose a new directory"
            )
    write_index(path, [])


def require_project(path: Path) -> None:
    if not is_project(path):
        raise InputError(f"{path} is not a qcflow project: it has no readable {INDEX_FILE}")
    if (_read_format_version(path.expanduser()) or 0) > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer qcflow: upgrade to open it")


def is_project(directory: Path) -> bool:
    """Return whether `directory` has an index or an input log, from which the index can be rebuilt."""
    directory = directory.expanduser()
    return _read_format_version(directory) is not None or bool(
        InputLog(directory / INPUT_LOG_DIRECTORY).list_entry_names()
    )


def is_reserved_name(name: str) -> bool:
    return _matches_any_pattern(name, _RESERVED_PATTERNS)


def write_index(project_directory: Path, tables: Sequence[ResultTable]) -> None:
    """Write `project.json`. It lists `tables` for users and scripts; qcflow replays the input log instead."""
    path = project_directory / INDEX_FILE
    if path.exists() and _read_format_version(project_directory) is None:
        backup_path = back_up_file(project_directory, path)
        print_warning(f"{path} was corrupt, and is rebuilt; its content is in {backup_path}")
    table_entries = [
        {
            "file": table.file_name,
            "records": f"{RECORDS_DIRECTORY}/{table.combined_recipe.key}",
            "recipes": [recipe.model_dump(mode="json") for recipe in table.recipes],
        }
        for table in tables
    ]
    index = {"format": _FORMAT_NAME, "format_version": FORMAT_VERSION, "tables": table_entries}
    write_if_changed(path, json.dumps(index, indent=2).encode() + b"\n")


def _matches_any_pattern(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(name.lower(), pattern) for pattern in patterns)


def _read_format_version(project_directory: Path) -> int | None:
    try:
        index = json.loads((project_directory / INDEX_FILE).read_bytes())
        return int(index["format_version"]) if index["format"] == _FORMAT_NAME else None
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None
