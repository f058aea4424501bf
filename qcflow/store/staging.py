"""Recomputation of a stale record in a staging store, which preserves it until the new one is complete."""

from dataclasses import replace

from qcflow.properties.revisions import is_stale
from qcflow.recipe import Recipe
from qcflow.record import PROTOCOL_REVISION, Record
from qcflow.store.backup import back_up_file
from qcflow.store.records import MergingRecordStore, RecordStore


def prepare_record_store(record_store: RecordStore, recipe: Recipe) -> RecordStore:
    """Return the store to compute in: the staging store if the record is stale, or else the main store."""
    main_store = replace(record_store, is_staging=False)
    staging_store = replace(record_store, is_staging=True)
    if _upgrade_record(main_store, recipe):
        return main_store
    if not _upgrade_record(staging_store, recipe):  # from an interrupted run of an earlier revision
        _clear_record_store(staging_store)
    return staging_store


def promote_record(staging_store: RecordStore, record: Record) -> Record:
    """Replace the stale record with `record`, and return the resulting record of the main store."""
    main_store = replace(staging_store, is_staging=False)
    stored_record = MergingRecordStore.from_store(main_store).load_record()
    if stored_record is None or stored_record.protocol_revision < record.protocol_revision:
        supersede_record(main_store, record)
    else:  # a concurrent run or import has replaced it already
        MergingRecordStore.from_store(main_store).save_record(record)
    _clear_record_store(staging_store)
    return main_store.load_record() or record


def supersede_record(record_store: RecordStore, record: Record) -> None:
    """Save `record` without merging, and keep the record that it replaces as a backup."""
    if record_store.record_path.exists():
        back_up_file(record_store.project_directory, record_store.record_path)
    record_store.clear_checkpoint()
    record_store.save_record(record)


def _upgrade_record(record_store: RecordStore, recipe: Recipe) -> bool:
    """Set a record to the current revision before parts are added to it. Return False if it is stale."""
    merging_store = MergingRecordStore.from_store(record_store)
    record = merging_store.load_record()
    if record and record.protocol_revision < PROTOCOL_REVISION:
        if is_stale(record, recipe):
            return False
        # Otherwise a new part could match the predicate of the revision that computed it.
        record.protocol_revision = PROTOCOL_REVISION
        merging_store.save_record(record)
    return True


def _clear_record_store(record_store: RecordStore) -> None:
    record_store.clear_checkpoint()
    record_store.record_path.unlink(missing_ok=True)
