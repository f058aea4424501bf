"""Compute on an externally managed Dask cluster, without changing its configuration."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import distributed
from distributed import Client, KilledWorker

from qcflow.cluster.base import Cluster, ClusterRequest, WorkerLostError, WorkerPool
from qcflow.cluster.gpu_plan import MAX_DEFAULT_WORKERS_PER_GPU, GpuSharing
from qcflow.cluster.gpus import find_usable_gpus
from qcflow.cluster.hardware import detect_hardware
from qcflow.cluster.isolated_execution import run_in_subprocess, run_on_gpu, shutdown_subprocesses
from qcflow.cluster.task import TaskAttempt, TaskResult
from qcflow.cluster.worker_plan import USABLE_MEMORY_FRACTION
from qcflow.errors import InputError, QcflowError
from qcflow.resources import Device, Resources
from qcflow.utils.progress import describe_workers
from qcflow.utils.text import format_count

T = TypeVar("T")

_CONNECT_TIMEOUT_SECONDS = 15
_WORKER_POLL_SECONDS = 10
# Tasks are submitted for this many additional workers, so that an adaptive cluster scales up.
_EXTRA_WORKER_COUNT = 8


@dataclass(frozen=True)
class ExistingClusterProvider:
    scheduler: "str | Client"  # an address, a scheduler file, or the caller's own client
    thread_count: int
    device: Device
    workers_per_gpu: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.scheduler, str | Client) or getattr(self.scheduler, "asynchronous", False):
            raise InputError(
                "scheduler must be an address, a scheduler file or a synchronous Dask Client, "
                f"not {self.scheduler!r}"
            )

    @contextmanager
    def open_cluster(self, request: ClusterRequest) -> Iterator[Cluster]:
        with self._connect_client() as client:
            resources = Resources(self.thread_count, _get_min_task_memory_mb(client), self.device)
            executor = _ClientExecutor(client, request.project_directory, resources, self.workers_per_gpu)
            pool = WorkerPool(executor, resources, 0, _EXTRA_WORKER_COUNT)
            next_poll_time = 0.0

            def update_worker_count() -> None:
                nonlocal next_poll_time
                if time.monotonic() >= next_poll_time:
                    with suppress(OSError):  # a lost scheduler is reported through the tasks' futures
                        pool.worker_count = sum(client.nthreads().values())
                    pool.max_workers = pool.worker_count + _EXTRA_WORKER_COUNT
                    next_poll_time = time.monotonic() + _WORKER_POLL_SECONDS

            update_worker_count()
            worker_description = (
                describe_workers(pool.worker_count, resources)
                if pool.worker_count
                else "a cluster with no connected workers"
            )
            request.print_message(
                f"Computing {format_count(len(request.atom_counts), 'molecule')} on {worker_description}."
            )
            try:
                yield Cluster([pool], update_worker_count)
            finally:
                executor.close()

    def _connect_client(self) -> AbstractContextManager[Client]:
        if not isinstance(self.scheduler, str):
            return nullcontext(self.scheduler)
        keyword = "scheduler_file" if Path(self.scheduler).is_file() else "address"
        try:
            return Client(**{keyword: self.scheduler}, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError, KeyError, RuntimeError) as error:
            raise InputError(f"cannot use the Dask scheduler at {self.scheduler}: {error}") from None


class _ClientExecutor(Executor):
    def __init__(
        self, client: Client, project_directory: Path, resources: Resources, workers_per_gpu: int | None
    ) -> None:
        self._client = client
        self._project_directory = project_directory
        self._resources = resources
        self._workers_per_gpu = workers_per_gpu
        self._task_counter = count()
        self._futures_by_dask_future: dict[distributed.Future, Future[Any]] = {}

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        call: Callable[[], object]
        if isinstance(fn, TaskAttempt) and self._resources.device == "gpu":
            call = partial(_run_on_worker_gpus, self._project_directory, self._workers_per_gpu, fn)
        else:
            call = partial(
                run_in_subprocess, self._project_directory, self._resources, partial(fn, *args, **kwargs)
            )
        dask_future = self._client.submit(call, pure=False, priority=-next(self._task_counter))
        future = self._futures_by_dask_future[dask_future] = Future()
        dask_future.add_done_callback(self._forward_result)
        return future

    def close(self) -> None:
        if self._client.status == "running":
            with suppress(OSError):
                self._client.cancel(list(self._futures_by_dask_future))
                self._client.run(shutdown_subprocesses, self._project_directory, on_error="ignore")

    def _forward_result(self, dask_future: distributed.Future) -> None:
        future = self._futures_by_dask_future.pop(dask_future)
        try:
            future.set_result(dask_future.result())
        except KilledWorker:
            future.set_exception(WorkerLostError("the worker left the cluster"))
        except BaseException as error:
            is_expected_error = isinstance(error, QcflowError | OSError)
            message = f"the Dask cluster could not run a task: {type(error).__name__}: {error}"
            future.set_exception(error if is_expected_error else QcflowError(message))


def _run_on_worker_gpus(
    project_directory: Path, workers_per_gpu: int | None, attempt: TaskAttempt
) -> TaskResult | None:
    """Run `attempt` on a Dask worker, whose task slots share the GPUs that it sees."""
    gpu_count = len(find_usable_gpus())
    task_slots_per_gpu = math.ceil(distributed.get_worker().state.nthreads / gpu_count)
    default_count = min(
        MAX_DEFAULT_WORKERS_PER_GPU, detect_hardware().core_count // attempt.resources.threads // gpu_count
    )
    slot_count = max(1, min(task_slots_per_gpu, workers_per_gpu or default_count))
    sharing = GpuSharing(slot_count, is_user_specified=workers_per_gpu is not None)
    return run_on_gpu(project_directory, sharing, attempt)


def _get_min_task_memory_mb(client: Client) -> int:
    """Return the smallest usable memory of any task slot, in MB."""
    worker_limits = client.run_on_scheduler(
        lambda dask_scheduler: [
            (worker.memory_limit, worker.nthreads) for worker in dask_scheduler.workers.values()
        ]
    )
    slot_memories_mb = [
        int(limit_bytes / slot_count / 1e6 * USABLE_MEMORY_FRACTION)
        for limit_bytes, slot_count in worker_limits
        if limit_bytes
    ]
    return min(slot_memories_mb, default=Resources().memory_mb)
