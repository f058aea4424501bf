"""Storage of one molecule's record and checkpoint, with lock-free merging of concurrent saves."""

from __future__ import annotations

import hashlib
import json
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from qcflow.errors import InputError
from qcflow.properties.registry import clear_part_results, collect_part_results, set_part_result
from qcflow.properties.revisions import is_stale
from qcflow.recipe import Recipe
from qcflow.record import FORMAT_VERSION, Record
from qcflow.store.backup import move_to_backup
from qcflow.store.layout import RECORDS_DIRECTORY
from qcflow.utils.files import refresh_directory_cache, replace_atomically, write_atomically
from qcflow.utils.progress import print_warning

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class RecordStore:
    project_directory: Path
    recipe_key: str
    smiles: str  # canonical
    # A staging store contains the unfinished replacement of a stale record.
    is_staging: bool = field(default=False, kw_only=True)

    @property
    def record_path(self) -> Path:
        digest = hashlib.sha256(self.smiles.encode()).hexdigest()[:24]
        suffix = ".staging.json" if self.is_staging else ".json"
        return self.project_directory / RECORDS_DIRECTORY / self.recipe_key / digest[:2] / f"{digest}{suffix}"

    @property
    def checkpoint_path(self) -> Path:
        return self.record_path.with_suffix(".npz")

    def load_record(self) -> Record | None:
        """Return the record, or None if its file is missing or corrupt."""
        try:
            content = json.loads(self.record_path.read_bytes())
            if content["format_version"] <= FORMAT_VERSION:
                return Record.model_validate(content)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            self._handle_corrupt_record()
            return None
        raise InputError(f"{self.record_path} was written by a newer qcflow: upgrade to open it")

    def _handle_corrupt_record(self) -> None:
        print_warning(f"{self.record_path} is corrupt, so {self.smiles} is pending: `run` computes it again")

    def save_record(self, record: Record) -> None:
        write_atomically(self.record_path, record.model_dump_json())

    def load_checkpoint(self) -> dict[str, np.ndarray]:
        """Return the arrays of the last checkpoint; empty if its file is missing or corrupt."""
        import numpy as np  # deferred: `status` reads no checkpoint

        try:
            with np.load(self.checkpoint_path) as arrays:
                return dict(arrays)
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
            return {}

    def save_checkpoint(self, arrays: dict[str, np.ndarray]) -> None:
        import numpy as np

        with replace_atomically(self.checkpoint_path) as temporary_path:
            np.savez(temporary_path, allow_pickle=False, **arrays)

    def clear_checkpoint(self) -> None:
        self.checkpoint_path.unlink(missing_ok=True)


@dataclass(frozen=True)
class MergingRecordStore(RecordStore):
    """A store whose `save_record` keeps the parts that other processes have saved since `load_record`."""

    # The version that this process last read or wrote, in a list because the dataclass is frozen.
    _base_json: list[str] = field(default_factory=list, compare=False, kw_only=True)

    @staticmethod
    def from_store(record_store: RecordStore) -> MergingRecordStore:
        return MergingRecordStore(
            record_store.project_directory,
            record_store.recipe_key,
            record_store.smiles,
            is_staging=record_store.is_staging,
        )

    def load_record(self) -> Record | None:
        record = self._load_current_record()
        self._base_json[:] = [record.model_dump_json()] if record else []
        return record

    def save_record(self, record: Record) -> None:
        stored_record = self._load_current_record()
        if stored_record is None or stored_record.model_dump_json() in self._base_json:
            super().save_record(record)
            self._base_json[:] = [record.model_dump_json()]
        else:
            super().save_record(merge_records(record, stored_record))

    def _load_current_record(self) -> Record | None:
        refresh_directory_cache(self.record_path.parent)
        return super().load_record()

    def _handle_corrupt_record(self) -> None:
        with suppress(FileNotFoundError):
            backup_path = move_to_backup(self.project_directory, self.record_path)
            print_warning(f"the corrupt record of {self.smiles} was moved to {backup_path}")


def rank_record(record: Record, recipe: Recipe) -> tuple[bool, bool, int, int]:
    """Return a sort key for the records of one molecule: a higher key needs less further computation."""
    part_count = len(collect_part_results(record))
    return record.neutral is not None, not is_stale(record, recipe), part_count, record.protocol_revision


def merge_records(new_record: Record, stored_record: Record) -> Record:
    """Merge the parts of two records with the same neutral geometry; `stored_record` has priority.

    If the geometries differ, return `stored_record`, or `new_record` if `stored_record` has no neutral.
    """
    if stored_record.neutral is None:
        return new_record
    if (
        new_record.neutral is None
        or new_record.neutral.positions_angstrom != stored_record.neutral.positions_angstrom
    ):
        return stored_record
    provenance_by_run = {
        (provenance.started, provenance.device, provenance.threads): provenance
        for provenance in (*stored_record.provenance, *new_record.provenance)
    }
    merged_record = stored_record.model_copy()
    clear_part_results(merged_record)
    merged_record.protocol_revision = max(new_record.protocol_revision, stored_record.protocol_revision)
    merged_record.provenance = list(provenance_by_run.values())
    part_results = collect_part_results(new_record) | collect_part_results(stored_record)
    for part, result in part_results.items():
        set_part_result(merged_record, part, result)
    failures = stored_record.failures | new_record.failures
    merged_record.failures = {part: failure for part, failure in failures.items() if part not in part_results}
    return merged_record
