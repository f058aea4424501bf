"""Start the worker processes of a local cluster, and replace those that exit."""

import json
import threading
from collections.abc import Sequence
from contextlib import suppress

from qcflow.cluster.processes.group import ChildProcess, ExitStatus, ProcessGroup
from qcflow.cluster.worker_plan import WorkerPlan
from qcflow.errors import QcflowError


class WorkerSupervisor:
    def __init__(self, plan: WorkerPlan, preload: Sequence[str] = ()) -> None:
        self._process_group = ProcessGroup(plan.resources.threads)
        self.scratch_directory = self._process_group.scratch_directory
        self.joined_pids: set[int] = set()  # workers that have connected to the scheduler
        self.exit_statuses: dict[int, ExitStatus] = {}
        self._plan = plan
        self._preload = preload
        self._startup_failure_count = 0
        self._lock = threading.Lock()

    def replenish_workers(self, connection_info: dict[str, str] | None = None) -> None:
        """Start the missing workers, and send `connection_info` to those that have not received it."""
        process_group = self._process_group
        with self._lock:
            if process_group.is_closed:
                return
            for child in [child for child in process_group.children if child.process.poll() is not None]:
                self._reap_worker(child)
            while len(process_group.children) < self._plan.worker_count:
                process_group.start_child(["qcflow.cluster.dask_runtime.worker", *self._preload])
            for pipe in (child.process.stdin for child in process_group.children):
                if connection_info and pipe and not pipe.closed:
                    with suppress(BrokenPipeError), pipe:
                        pipe.write(json.dumps(connection_info).encode() + b"\n")

    def kill_worker(self, pid: int) -> None:
        with self._lock:
            for child in self._process_group.children:
                if child.process.pid == pid:
                    child.process.kill()

    def close(self) -> None:
        with self._lock:
            self._process_group.close()

    def _reap_worker(self, child: ChildProcess) -> None:
        pid = child.process.pid
        exit_status = self.exit_statuses[pid] = self._process_group.reap_child(child)
        self._startup_failure_count = 0 if pid in self.joined_pids else self._startup_failure_count + 1
        if self._startup_failure_count > self._plan.worker_count:
            raise QcflowError(f"workers cannot start; the last one {exit_status}")
