"""Writing a results table and its caches: throttled during a run, and in full at its end."""

import hashlib
import time
from dataclasses import replace

from qcflow.store.backup import back_up_file
from qcflow.store.cache import get_summaries_path, write_summaries
from qcflow.store.checksums import ChecksumRegistry, compute_checksum
from qcflow.store.results import ProjectResults
from qcflow.store.status import HEARTBEAT_INTERVAL_SECONDS, ProjectStatus
from qcflow.utils.files import FileSignature, get_file_signature, write_atomically
from qcflow.utils.progress import ProgressSnapshot, print_warning

_MIN_SAVE_INTERVAL_SECONDS = 2.0
_MAX_SAVE_TIME_FRACTION = 0.05
_SUMMARY_CACHE_INTERVAL_SECONDS = 1800
_MAX_FINAL_WRITE_ATTEMPTS = 3


class ResultsWriter:
    """Keeps the files of `results` current during a run, in a bounded fraction of the wall time."""

    def __init__(self, results: ProjectResults) -> None:
        self._results = results
        self._csv_signature: FileSignature = None
        self._saved_update_count: int | None = None
        self._status: ProjectStatus | None = None
        self._next_save_time = 0.0
        self._next_heartbeat_time = 0.0
        self._next_summary_cache_time = time.monotonic() + _SUMMARY_CACHE_INTERVAL_SECONDS

    def save_if_due(self, snapshot: ProgressSnapshot | None = None) -> None:
        """Write each file whose interval has elapsed. `snapshot` is saved in the status file."""
        now = time.monotonic()
        if self._results.update_count != self._saved_update_count and now >= self._next_save_time:
            self._save_table(now)
        if self._status and now >= self._next_heartbeat_time:
            replace(self._status, progress=snapshot).write_cache(self._results.project.path)
            self._next_heartbeat_time = now + HEARTBEAT_INTERVAL_SECONDS

    def _save_table(self, start_time: float) -> None:
        results = self._results
        if self._csv_signature and get_file_signature(results.path) != self._csv_signature:
            results.refresh_from_disk()  # a concurrent run has written the file
        _write_csv(results)
        self._status = results.compute_status()
        self._csv_signature = get_file_signature(results.path)
        self._saved_update_count = results.update_count
        if start_time >= self._next_summary_cache_time:
            _write_summary_cache(results)
            self._next_summary_cache_time = start_time + _SUMMARY_CACHE_INTERVAL_SECONDS
        interval_seconds = (time.monotonic() - start_time) / _MAX_SAVE_TIME_FRACTION
        self._next_save_time = start_time + max(interval_seconds, _MIN_SAVE_INTERVAL_SECONDS)
        self._next_heartbeat_time = start_time


def write_results(results: ProjectResults) -> None:
    """Write the CSV file and the caches from the state on disk, and repeat if that changed meanwhile.

    If the state keeps changing, a concurrent run is still active, and it writes the files when it ends.
    """
    project = results.project
    project.write_index()
    results.refresh_from_disk()
    for _ in range(_MAX_FINAL_WRITE_ATTEMPTS):
        _write_csv(results)
        replace(results.compute_status(), records_digest=results.records_digest).write_cache(project.path)
        project.write_index()
        if not results.refresh_from_disk():
            break
    _write_summary_cache(results)


def _write_csv(results: ProjectResults) -> None:
    """Write the results file. Back up an existing file first if its checksum is not registered."""
    content = results.to_csv()
    checksum = hashlib.sha256(content).hexdigest()
    previous_checksum = compute_checksum(results.path)
    registry = ChecksumRegistry(results.project.path, results.table.file_name)
    registry.add_checksum(checksum)
    if checksum == previous_checksum:
        return
    if previous_checksum and previous_checksum not in registry:
        backup_path = back_up_file(results.project.path, results.path)
        print_warning(f"{results.path} may have been edited; that version is kept as {backup_path}")
    write_atomically(results.path, content)
    if previous_checksum:
        registry.discard_checksum(previous_checksum)


def _write_summary_cache(results: ProjectResults) -> None:
    write_summaries(get_summaries_path(results.project.path, results.table.file_name), results.summaries)
