"""A private Dask scheduler on a thread of this process, behind the standard `Executor` interface."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Executor, Future
from concurrent.futures import wait as wait_for_all
from dataclasses import asdict
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from distributed import Client, KilledWorker, Scheduler, SchedulerPlugin

from qcflow.cluster.dask_runtime.config import QueueingScheduler, apply_dask_settings, silence_dask_logs
from qcflow.cluster.dask_runtime.tls import generate_credentials

T = TypeVar("T")

POLL_SECONDS = 0.2


class WorkerJoinPlugin(SchedulerPlugin):
    def __init__(self, on_join: Callable[[Any], None]) -> None:
        self._on_join = on_join

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._on_join(scheduler.workers[worker])


class SchedulerExecutor(Executor, ABC):
    """Runs tasks in submission order. Subclasses provide the workers."""

    def __init__(self, scratch_directory: Path, host: str, worker_ttl_seconds: float | None = None) -> None:
        self._scratch_directory = scratch_directory
        self._host = host
        self._worker_ttl_seconds = worker_ttl_seconds  # None: a worker without heartbeats is never removed
        self._task_counter = count()
        self._pending_futures: set[Future[Any]] = set()
        self._asyncio_tasks: set[asyncio.Task[Any] | None] = set()
        self._fatal_error: Exception | None = None
        self._accepts_tasks = True
        self._stop_event = asyncio.Event()
        startup_future: Future[tuple[asyncio.AbstractEventLoop, Client]] = Future()
        # A separate event loop, since in a notebook the main thread already runs one.
        self._thread = threading.Thread(target=self._run_event_loop, args=(startup_future,), daemon=True)
        self._thread.start()
        try:
            self._loop, self._client = startup_future.result()
        except KeyboardInterrupt:  # a notebook's process continues, and must not leak the scheduler
            self._loop, self._client = startup_future.result()
            self.close()
            raise

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if not self._accepts_tasks:
            raise RuntimeError("cannot schedule new futures after shutdown")
        # Bind the arguments here, since Dask would interpret some of them as options, keys or tasks.
        coroutine = self._run_task(partial(fn, *args, **kwargs), next(self._task_counter))
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        self._pending_futures.add(future)
        future.add_done_callback(self._pending_futures.discard)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._accepts_tasks = False
        if cancel_futures:
            for future in self._pending_futures.copy():
                future.cancel()
        if wait:
            wait_for_all(self._pending_futures.copy())

    def close(self) -> None:
        """Cancel all tasks and stop the scheduler immediately."""
        self.shutdown(wait=False, cancel_futures=True)
        self._loop.call_soon_threadsafe(self._stop_event.set)
        self._thread.join(timeout=5)

    @abstractmethod
    def _scale_up(self, scheduler: Scheduler, connection_info: dict[str, str]) -> None:
        """Pass `connection_info` (address and credentials) to new workers, starting them if necessary.

        Called every `POLL_SECONDS`. An exception fails every task.
        """

    @abstractmethod
    def _handle_worker_join(self, worker: Any) -> None:
        """Register a new worker, given the scheduler's `WorkerState` for it."""

    @abstractmethod
    async def _handle_worker_loss(self, worker: Any, previous_loss_count: int) -> None:
        """Handle the loss of a task's worker: raise to fail the task, or return to resubmit it."""

    @abstractmethod
    def _release_workers(self) -> None:
        """Release the workers. Called before the scheduler closes."""

    def _run_event_loop(self, startup_future: Future[tuple[asyncio.AbstractEventLoop, Client]]) -> None:
        try:
            with apply_dask_settings(self._scratch_directory), silence_dask_logs():
                asyncio.run(self._run_scheduler(startup_future))
        except Exception as error:
            if startup_future.done():
                raise
            startup_future.set_exception(error)

    async def _run_scheduler(self, startup_future: Future[tuple[asyncio.AbstractEventLoop, Client]]) -> None:
        credentials = generate_credentials()
        security = credentials.to_security()
        async with (
            QueueingScheduler(
                host=self._host,
                port=0,
                protocol="tls",
                security=security,
                dashboard=False,
                worker_ttl=self._worker_ttl_seconds,
                plugins=[WorkerJoinPlugin(self._handle_worker_join)],
            ) as scheduler,
            Client(scheduler.address, security=security, asynchronous=True, set_as_default=False) as client,
        ):
            startup_future.set_result((asyncio.get_running_loop(), client))
            connection_info = {"address": scheduler.address} | asdict(credentials)
            supervisor_task = asyncio.create_task(self._supervise_workers(scheduler, connection_info))
            await self._stop_event.wait()
            supervisor_task.cancel()
            await asyncio.to_thread(self._release_workers)

    async def _supervise_workers(self, scheduler: Scheduler, connection_info: dict[str, str]) -> None:
        try:
            while True:
                self._scale_up(scheduler, connection_info)
                await asyncio.sleep(POLL_SECONDS)
        except Exception as error:
            self._fatal_error = error
            for asyncio_task in filter(None, self._asyncio_tasks):
                asyncio_task.cancel()

    async def _run_task(self, task: Callable[[], T], task_index: int) -> T:
        self._asyncio_tasks.add(asyncio.current_task())
        try:
            loss_count = 0
            while self._fatal_error is None:
                try:
                    return await self._client.submit(
                        task, key=f"task-{task_index}-{loss_count}", priority=-task_index
                    )
                except KilledWorker as error:
                    await self._handle_worker_loss(error.last_worker, loss_count)
                loss_count += 1
        except asyncio.CancelledError:
            if self._fatal_error is None:
                raise
        finally:
            self._asyncio_tasks.discard(asyncio.current_task())
        raise self._fatal_error
