"""The private scheduler with local workers, whose exit statuses it can inspect."""

import asyncio
from itertools import count
from typing import Any

from distributed import Scheduler

from qcflow.cluster.dask_runtime.executor import POLL_SECONDS, SchedulerExecutor
from qcflow.cluster.dask_runtime.worker_supervisor import WorkerSupervisor
from qcflow.cluster.processes.group import ExitStatus
from qcflow.errors import CalculationError

# Some out-of-memory daemons send SIGTERM, so requested stops also need a retry limit.
_MAX_REQUESTED_STOPS = 5
# A worker that has disconnected, but has not exited within this time, is killed.
_EXIT_TIMEOUT_SECONDS = 10


class LocalExecutor(SchedulerExecutor):
    def __init__(self, supervisor: WorkerSupervisor) -> None:
        self._supervisor = supervisor
        super().__init__(supervisor.scratch_directory, host="127.0.0.1")

    def _scale_up(self, scheduler: Scheduler, connection_info: dict[str, str]) -> None:
        self._supervisor.replenish_workers(connection_info)

    def _handle_worker_join(self, worker: Any) -> None:
        self._supervisor.joined_pids.add(worker.pid)

    async def _handle_worker_loss(self, worker: Any, previous_loss_count: int) -> None:
        exit_status = await self._wait_for_exit_status(worker.pid)
        if not exit_status.is_requested_stop or previous_loss_count == _MAX_REQUESTED_STOPS:
            raise CalculationError("crash", f"the worker {exit_status}") from None

    def _release_workers(self) -> None:
        # Dask would otherwise wait for the workers to shut down gracefully.
        self._supervisor.close()

    async def _wait_for_exit_status(self, pid: int) -> ExitStatus:
        for poll_count in count():
            if pid in self._supervisor.exit_statuses:
                break
            if poll_count * POLL_SECONDS > _EXIT_TIMEOUT_SECONDS:
                self._supervisor.kill_worker(pid)
            await asyncio.sleep(POLL_SECONDS)
        return self._supervisor.exit_statuses[pid]
