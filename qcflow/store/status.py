"""The summary counts of a table. A run caches them in a file, so that `status` reads no record."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from qcflow.errors import STALE_FLAG
from qcflow.store.cache import compute_formulas_key
from qcflow.store.input_log import InputLog
from qcflow.store.layout import CACHE_DIRECTORY, INPUT_LOG_DIRECTORY, RECORDS_DIRECTORY
from qcflow.utils.files import collect_record_signatures, hash_file_signatures, write_if_changed
from qcflow.utils.progress import ProgressSnapshot

HEARTBEAT_INTERVAL_SECONDS = 60


@dataclass(frozen=True)
class ProjectStatus:
    file_name: str
    level_of_theory: str
    recipe_names: list[str]
    status_counts: list[tuple[str, str, int]]  # status, cause and row count
    first_errors: list[tuple[str, str, str]]  # id, status and error
    error_count: int
    recipe_name_by_file: dict[str, str]  # for every table of the project, in order of creation
    # The state from which this status was computed.
    input_log_entry_names: list[str]
    recipe_key: str
    records_digest: str | None = None  # None while workers are still writing
    progress: ProgressSnapshot | None = None  # None unless a run is active

    @property
    def row_count(self) -> int:
        return sum(count for _, _, count in self.status_counts)

    @property
    def stale_row_count(self) -> int:
        return sum(count for _, cause, count in self.status_counts if cause.endswith(STALE_FLAG))

    def write_cache(self, project_directory: Path) -> None:
        content = {
            "formulas": compute_formulas_key(),
            "status": asdict(replace(self, progress=None)),
            "progress": asdict(self.progress) if self.progress else None,
        }
        write_if_changed(_get_cache_path(project_directory, self.file_name), json.dumps(content).encode())

    def matches_input_log(self, project_directory: Path) -> bool:
        return (
            self.input_log_entry_names == InputLog(project_directory / INPUT_LOG_DIRECTORY).list_entry_names()
        )

    def matches_records(self, project_directory: Path) -> bool:
        return self.records_digest == hash_file_signatures(
            collect_record_signatures(project_directory / RECORDS_DIRECTORY / self.recipe_key)
        )


def read_cached_status(project_directory: Path, table_file_name: str) -> ProjectStatus | None:
    """Return the cached status, or None on a cache miss. Omit `progress` if its heartbeat has expired."""
    try:
        content = json.loads(_get_cache_path(project_directory, table_file_name).read_bytes())
        if content["formulas"] != compute_formulas_key():
            return None
        # Field names of another version raise TypeError, which is a cache miss.
        status = ProjectStatus(**content["status"])
        snapshot = ProgressSnapshot(**content["progress"]) if content["progress"] else None
        if snapshot and snapshot.age_seconds < 3 * HEARTBEAT_INTERVAL_SECONDS:
            return replace(status, progress=snapshot)
        return status
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _get_cache_path(project_directory: Path, table_file_name: str) -> Path:
    return project_directory / CACHE_DIRECTORY / f"{table_file_name}.overview.json"
