"""Run a node's GPU calculations in child processes, several on each GPU."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from qcflow.cluster.base import WorkerLostError
from qcflow.cluster.gpu_plan import GpuSharing
from qcflow.cluster.gpus import Gpu
from qcflow.cluster.hardware import detect_hardware
from qcflow.cluster.processes.isolation import SubprocessPool
from qcflow.cluster.task import TaskAttempt, TaskResult
from qcflow.errors import CalculationError
from qcflow.resources import Resources


@dataclass(eq=False)
class _SlotRequest:
    slot_counts: dict[Gpu, int]  # the slots that the molecule requires on each GPU


@dataclass(eq=False)
class _GpuWorker:
    """One child process. While idle it keeps its device memory, so it occupies its slots until closed."""

    gpu: Gpu
    slot_count: int
    resources: Resources
    subprocess_pool: SubprocessPool
    is_busy: bool = False


class GpuWorkerPool:
    """Assigns the slots of `gpus` to tasks in order of arrival. Thread-safe."""

    def __init__(self, gpus: Sequence[Gpu], slot_resources: Resources, sharing: GpuSharing) -> None:
        self._gpus = gpus
        self._slot_resources = slot_resources
        self._sharing = sharing
        self._max_thread_count = max(slot_resources.threads, detect_hardware().core_count // len(gpus))
        self._workers: list[_GpuWorker] = []
        self._pending_requests: list[_SlotRequest] = []
        self._is_closed = False
        self._condition = threading.Condition()

    def run_task(self, attempt: TaskAttempt) -> TaskResult | None:
        """Run `attempt`. If it crashes or runs out of memory on a shared GPU, resume it on a whole GPU."""
        slot_counts = {
            gpu: self._sharing.count_required_slots(
                gpu, self._slot_resources, attempt.atom_count, attempt.recipe.method.basis
            )
            for gpu in self._gpus
        }
        worker = self._acquire_worker(_SlotRequest(slot_counts))
        if worker.resources.device_memory_mb is not None:
            # Any crash is retried, since a kernel launch or an assertion can also fail for lack of memory.
            with suppress(CalculationError):
                return self._run_and_release(worker, attempt)
            # The latest checkpoint is this attempt's own, not that of a concurrent run.
            attempt = replace(attempt, skip_if_checkpoint_after=None)
            worker = self._acquire_worker(
                _SlotRequest(dict.fromkeys(self._gpus, self._sharing.workers_per_gpu))
            )
        return self._run_and_release(worker, attempt)

    def close(self) -> None:
        """Kill all calculations. Running and waiting tasks raise WorkerLostError."""
        with self._condition:
            self._is_closed = True
            for worker in self._workers:
                worker.subprocess_pool.close()
            self._condition.notify_all()

    def _run_and_release(self, worker: _GpuWorker, attempt: TaskAttempt) -> TaskResult | None:
        try:
            return worker.subprocess_pool.run_task(replace(attempt, resources=worker.resources))
        finally:
            with self._condition:
                worker.is_busy = False
                self._condition.notify_all()

    def _acquire_worker(self, request: _SlotRequest) -> _GpuWorker:
        with self._condition:
            self._pending_requests.append(request)
            try:
                while not self._is_closed:
                    if gpu := self._find_available_gpu(request):
                        worker = self._get_or_create_worker(gpu, request.slot_counts[gpu])
                        worker.is_busy = True
                        return worker
                    self._condition.wait()
            finally:
                self._pending_requests.remove(request)
                self._condition.notify_all()
        raise WorkerLostError("the worker was shut down")

    def _find_available_gpu(self, request: _SlotRequest) -> Gpu | None:
        """Return the least loaded GPU, if `request` fits on it.

        Earlier requests reserve their slots first, so that small molecules cannot starve a large one.
        """
        free_slot_counts = dict.fromkeys(self._gpus, self._sharing.workers_per_gpu)
        for worker in self._workers:
            if worker.is_busy:
                free_slot_counts[worker.gpu] -= worker.slot_count
        for pending_request in self._pending_requests[: self._pending_requests.index(request) + 1]:
            gpu = max(self._gpus, key=free_slot_counts.__getitem__)
            free_slot_counts[gpu] -= pending_request.slot_counts[gpu]
        return gpu if free_slot_counts[gpu] >= 0 else None

    def _get_or_create_worker(self, gpu: Gpu, slot_count: int) -> _GpuWorker:
        idle_workers = [worker for worker in self._workers if worker.gpu == gpu and not worker.is_busy]
        for worker in idle_workers:
            if worker.slot_count == slot_count:
                return worker
        while self._count_occupied_slots(gpu) + slot_count > self._sharing.workers_per_gpu:
            idle_worker = idle_workers.pop()
            self._workers.remove(idle_worker)
            idle_worker.subprocess_pool.close()
        resources = replace(
            self._slot_resources,
            threads=min(self._slot_resources.threads * slot_count, self._max_thread_count),
            memory_mb=self._slot_resources.memory_mb * slot_count,
            device_memory_mb=self._sharing.get_budget_mb(gpu, slot_count),
        )
        self._workers.append(
            _GpuWorker(gpu, slot_count, resources, SubprocessPool(resources.threads, gpu.id))
        )
        return self._workers[-1]

    def _count_occupied_slots(self, gpu: Gpu) -> int:
        return sum(worker.slot_count for worker in self._workers if worker.gpu == gpu)
