"""One attempt to compute a molecule, as executed on a worker."""

import errno
import pkgutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from qcflow.cluster.processes.watchdog import set_alarm
from qcflow.errors import CalculationError, QcflowError
from qcflow.recipe import Recipe
from qcflow.record import Record
from qcflow.resources import Resources
from qcflow.store.records import MergingRecordStore, RecordStore
from qcflow.utils.files import FileSignature, get_file_signature
from qcflow.utils.plugins import import_plugin_modules, list_plugin_modules

_OUT_OF_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM)
# TD-DFT reports any RuntimeError as "spectrum", including a kernel launch that failed for lack of memory.
_GPU_MEMORY_CAUSES = ("memory", "spectrum")


@dataclass(frozen=True)
class TaskResult:
    record: Record
    elapsed_seconds: float
    record_signature: FileSignature = None  # of the record's file


@dataclass(frozen=True)
class TaskAttempt:
    entry_point: str  # as "module:function"
    record_store: RecordStore
    recipe: Recipe
    resources: Resources
    timeout_seconds: float
    # A checkpoint modified after this Unix time belongs to a concurrent run: the attempt returns None.
    skip_if_checkpoint_after: float | None = None
    plugin_modules: tuple[str, ...] = field(default_factory=list_plugin_modules)
    atom_count: int = 0

    def __call__(self) -> TaskResult | None:
        if self._has_concurrent_checkpoint():
            return None
        import_plugin_modules(self.plugin_modules)
        compute_molecule = pkgutil.resolve_name(self.entry_point)
        record_store = MonitoredRecordStore(
            self.record_store.project_directory,
            self.record_store.recipe_key,
            self.record_store.smiles,
            self.timeout_seconds,
            is_staging=self.record_store.is_staging,
            is_gpu_shared=self.resources.device_memory_mb is not None,
        )
        start_time = time.monotonic()
        set_alarm(self.timeout_seconds)
        try:
            compute_molecule(record_store, self.recipe, self.resources)
        except QcflowError:
            raise  # a corrupt project or a missing GPU is not specific to this molecule, and stops the run
        except (Exception, SystemExit) as error:
            if error in record_store.disk_errors:
                raise  # an I/O error in the project directory also stops the run
            # Scratch files substitute for memory, so a full scratch disk also has the cause "memory".
            is_out_of_space = isinstance(error, OSError) and error.errno in _OUT_OF_SPACE_ERRNOS
            # Sent as text, since unpickling the original exception could import its library in the
            # controller.
            message = f"{type(error).__name__}: {error}"
            raise CalculationError(
                "memory" if is_out_of_space or isinstance(error, MemoryError) else "crash", message
            ) from None
        finally:
            set_alarm(0)
        # Return the record on disk, which a concurrent run may have extended.
        record_signature = get_file_signature(record_store.record_path)
        if (record := record_store.load_record()) is None:
            raise CalculationError("crash", "the record file was deleted during the calculation")
        return TaskResult(record, time.monotonic() - start_time, record_signature)

    def _has_concurrent_checkpoint(self) -> bool:
        checkpoint_signature = get_file_signature(self.record_store.checkpoint_path)
        if not (checkpoint_signature and self.skip_if_checkpoint_after):
            return False
        _, mtime_ns, _ = checkpoint_signature
        return mtime_ns / 1e9 > self.skip_if_checkpoint_after


@dataclass(frozen=True)
class MonitoredRecordStore(MergingRecordStore):
    """Resets the watchdog on each write, and collects the project's I/O errors in `disk_errors`.

    If `is_gpu_shared`, a new failure that lack of device memory can explain is raised instead of saved,
    since a retry on a whole GPU follows.
    """

    timeout_seconds: float
    disk_errors: list[OSError] = field(default_factory=list)
    is_gpu_shared: bool = False

    def load_record(self) -> Record | None:
        with self._track_disk_errors():
            return super().load_record()

    def save_record(self, record: Record) -> None:
        if self.is_gpu_shared:
            self._raise_new_memory_failure(record)
        with self._track_disk_errors():
            super().save_record(record)
        set_alarm(self.timeout_seconds)

    def save_checkpoint(self, arrays: dict[str, np.ndarray]) -> None:
        with self._track_disk_errors():
            super().save_checkpoint(arrays)
        set_alarm(self.timeout_seconds)

    def _raise_new_memory_failure(self, record: Record) -> None:
        for part, failure in record.failures.items():
            if failure.cause in _GPU_MEMORY_CAUSES:
                with self._track_disk_errors():
                    stored_record = self._load_current_record()
                if stored_record is None or part not in stored_record.failures:
                    raise CalculationError(failure.cause, failure.message)

    @contextmanager
    def _track_disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.disk_errors.append(error)
            raise
