"""Count failed attempts at a part, and write a failure to the record once a retry limit is reached."""

from collections.abc import Iterable
from dataclasses import dataclass

from qcflow.cluster.base import WorkerLostError
from qcflow.errors import CalculationError
from qcflow.properties.registry import list_missing_parts
from qcflow.recipe import Recipe
from qcflow.record import Failure, Record
from qcflow.store.records import MergingRecordStore, RecordStore
from qcflow.utils.files import FileSignature, get_file_signature

_MAX_CRASHES_PER_STEP = 2
_MAX_CRASHES_PER_PART = 10
# A step that exceeds the workers' time limit would otherwise be restarted indefinitely.
_MAX_WORKER_LOSSES_PER_STEP = 20


@dataclass
class RetryCounters:
    """The failed attempts at one part of a molecule. A new checkpoint resets the per-step counts."""

    checkpoint_signature: FileSignature = None  # at the last failed attempt
    step_crash_count: int = 0
    step_worker_loss_count: int = 0
    total_crash_count: int = 0


def record_failed_attempt(
    record_store: RecordStore,
    recipe: Recipe,
    counters_by_part: dict[str, RetryCounters],
    error: CalculationError | WorkerLostError,
) -> Record:
    """Count `error` against the first missing part, which was the one running, and return the record."""
    merging_store = MergingRecordStore.from_store(record_store)
    smiles = merging_store.smiles
    record = merging_store.load_record() or Record(
        smiles=smiles, computed_smiles=smiles, recipe_key=merging_store.recipe_key
    )
    for part in list_missing_parts(record, recipe)[:1]:
        counters = counters_by_part.setdefault(part, RetryCounters())
        if failure := _check_retry_limit(counters, get_file_signature(merging_store.checkpoint_path), error):
            record.failures[part] = failure
            merging_store.save_record(record)
            merging_store.clear_checkpoint()
    return record


def clear_failures(record_store: RecordStore, parts: Iterable[str]) -> None:
    """Remove the failures of `parts` from the stored record, so that they are computed again."""
    record = MergingRecordStore.from_store(record_store).load_record()
    if record is None:
        return
    if record.neutral is None and not record.provenance:
        # A placeholder from `record_failed_attempt`. The workflow must create the record, since it may
        # trim the molecule.
        record_store.record_path.unlink(missing_ok=True)
        return
    for part in parts:
        record.failures.pop(part, None)
    record_store.save_record(record)


def _check_retry_limit(
    counters: RetryCounters, checkpoint_signature: FileSignature, error: CalculationError | WorkerLostError
) -> Failure | None:
    """Add `error` to `counters`, and return the failure to store if a limit is reached."""
    if checkpoint_signature != counters.checkpoint_signature:
        counters.checkpoint_signature = checkpoint_signature
        counters.step_crash_count = 0
        counters.step_worker_loss_count = 0
    if isinstance(error, WorkerLostError):
        counters.step_worker_loss_count += 1
        if counters.step_worker_loss_count < _MAX_WORKER_LOSSES_PER_STEP:
            return None
        advice = "give workers a longer time limit, more threads or more memory"
        return Failure(
            cause="crash", message=f"{_MAX_WORKER_LOSSES_PER_STEP} workers were lost in one step: {advice}"
        )
    counters.total_crash_count += 1
    counters.step_crash_count += 1
    if (
        counters.step_crash_count < _MAX_CRASHES_PER_STEP
        and counters.total_crash_count < _MAX_CRASHES_PER_PART
    ):
        return None
    return Failure(cause=error.cause, message=error.message)
