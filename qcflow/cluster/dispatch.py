"""Dispatch molecules to worker pools, and confine each crash to the part that caused it."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field

from qcflow.cluster.base import WorkerLostError, WorkerPool
from qcflow.cluster.processes.watchdog import get_timeout_seconds
from qcflow.cluster.retry_policy import RetryCounters, clear_failures, record_failed_attempt
from qcflow.cluster.task import TaskAttempt, TaskResult
from qcflow.errors import CalculationError
from qcflow.properties.registry import list_missing_parts
from qcflow.recipe import Recipe
from qcflow.store.records import RecordStore
from qcflow.store.staging import prepare_record_store, promote_record

# A name rather than an import, since the module loads PySCF, which only workers need.
COMPUTE_MOLECULE = "qcflow.workflow.molecule:compute_molecule"

# One running task and one queued task.
_MAX_TASKS_PER_WORKER = 2
_POLL_SECONDS = 0.5


@dataclass(eq=False)
class MoleculeTask:
    record_store: RecordStore
    recipe: Recipe
    atom_count: int = 0
    estimated_core_seconds: float = 0.0
    # Cleared only when the task is submitted, so that an interrupted retry can be repeated.
    failures_to_clear: Sequence[str] = ()
    was_attempted: bool = False
    retry_counters: dict[str, RetryCounters] = field(default_factory=dict)


class Dispatcher:
    def __init__(
        self, pools: Sequence[WorkerPool], tasks: Iterable[MoleculeTask], entry_point: str = COMPUTE_MOLECULE
    ) -> None:
        self._entry_point = entry_point
        self._start_time = time.time()
        self._queued_tasks: dict[WorkerPool, deque[MoleculeTask]] = {pool: deque() for pool in pools}
        self._submitted_tasks: dict[WorkerPool, dict[Future[TaskResult | None], MoleculeTask]] = {
            pool: {} for pool in pools
        }
        pools_by_min_atoms = {pool.min_atoms: pool for pool in pools if pool.min_atoms is not None}
        # Longest first, so that the run does not end with one long calculation and idle workers.
        for task in sorted(tasks, key=lambda task: -task.estimated_core_seconds):
            pool = pools_by_min_atoms[
                max(min_atoms for min_atoms in pools_by_min_atoms if min_atoms <= task.atom_count)
            ]
            self._queued_tasks[pool].append(task)
            _update_remaining_work(pool, task, +1)

    def iter_completed(self) -> Iterator[list[TaskResult]]:
        """Run all tasks, with a bounded number submitted at once.

        Yield a list of the newly completed tasks' results, possibly empty, after each poll.
        """
        while futures := self._submit_queued_tasks():
            results = []
            for future in wait(futures, _POLL_SECONDS, FIRST_COMPLETED).done:
                pool = futures[future]
                task = self._submitted_tasks[pool].pop(future)
                if result := self._handle_completed_attempt(pool, task, future):
                    _update_remaining_work(pool, task, -1)
                    results.append(result)
            yield results

    def _submit_queued_tasks(self) -> dict[Future[TaskResult | None], WorkerPool]:
        for pool, queue in self._queued_tasks.items():
            while queue and len(self._submitted_tasks[pool]) < _MAX_TASKS_PER_WORKER * pool.max_workers:
                task = queue.popleft()
                task.record_store = prepare_record_store(task.record_store, task.recipe)
                if task.failures_to_clear:
                    clear_failures(task.record_store, task.failures_to_clear)
                timeout_seconds = get_timeout_seconds(task.estimated_core_seconds)
                skip_if_checkpoint_after = None if task.was_attempted else self._start_time
                attempt = TaskAttempt(
                    self._entry_point,
                    task.record_store,
                    task.recipe,
                    pool.resources,
                    timeout_seconds,
                    skip_if_checkpoint_after,
                    atom_count=task.atom_count,
                )
                task.failures_to_clear = ()
                task.was_attempted = True
                self._submitted_tasks[pool][pool.executor.submit(attempt)] = task
        return {future: pool for pool, tasks in self._submitted_tasks.items() for future in tasks}

    def _handle_completed_attempt(
        self, pool: WorkerPool, task: MoleculeTask, future: Future[TaskResult | None]
    ) -> TaskResult | None:
        """Return the final result of `task`, or requeue it and return None."""
        has_crashed = False
        try:
            result = future.result()
        except (CalculationError, WorkerLostError) as error:
            record = record_failed_attempt(task.record_store, task.recipe, task.retry_counters, error)
            result = TaskResult(record, 0.0)
            has_crashed = isinstance(error, CalculationError)
        if result is None:
            # A concurrent run is computing the molecule, and will probably have finished before it is
            # dequeued again. This run never blocks on the other.
            self._queued_tasks[pool].append(task)
            return None
        out_of_memory_parts = [
            part for part, failure in result.record.failures.items() if failure.cause == "memory"
        ]
        missing_parts = list_missing_parts(result.record, task.recipe)
        if pool.retry_pool and (out_of_memory_parts or (has_crashed and missing_parts)):
            task.failures_to_clear = out_of_memory_parts
            _update_remaining_work(pool, task, -1)
            _update_remaining_work(pool.retry_pool, task, +1)
            self._queued_tasks[pool.retry_pool].append(task)
        elif missing_parts:
            self._queued_tasks[pool].appendleft(task)
        elif task.record_store.is_staging:
            return TaskResult(promote_record(task.record_store, result.record), result.elapsed_seconds)
        else:
            return result
        return None


def _update_remaining_work(pool: WorkerPool, task: MoleculeTask, sign: int) -> None:
    pool.remaining_molecule_count += sign
    pool.remaining_core_seconds += sign * task.estimated_core_seconds
