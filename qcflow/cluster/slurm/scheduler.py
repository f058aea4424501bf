"""The private scheduler of one pool, which worker jobs join from other nodes."""

import ipaddress
import socket
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from distributed import Scheduler

from qcflow.cluster.base import WorkerLostError
from qcflow.cluster.dask_runtime.executor import SchedulerExecutor
from qcflow.cluster.gpu_plan import GpuSharing
from qcflow.cluster.isolated_execution import run_in_subprocess, run_on_gpu
from qcflow.cluster.slurm.submission import Submission
from qcflow.cluster.task import TaskAttempt
from qcflow.errors import InputError

# A job's main process only supervises its children, so missing heartbeats mean that the node is down.
_WORKER_TTL_SECONDS = 300


class PoolExecutor(SchedulerExecutor):
    def __init__(
        self, submission: Submission, pool_name: str, scratch_directory: Path, sharing: GpuSharing
    ) -> None:
        self._submission = submission
        self._pool_name = pool_name
        self._resources = submission.profile.get_all_pools()[pool_name].get_slot_resources(
            sharing.workers_per_gpu
        )
        self._sharing = sharing
        self._has_connection_file = False
        self.joined_job_ids: set[str] = set()  # including jobs that have since ended
        self.task_counts_by_job: dict[str, int] = {}  # of the currently connected jobs
        host = get_node_address(submission.profile.interface)
        super().__init__(scratch_directory, host, _WORKER_TTL_SECONDS)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if isinstance(fn, TaskAttempt) and self._resources.device == "gpu":
            return super().submit(run_on_gpu, self._submission.project_directory, self._sharing, fn)
        call = partial(fn, *args, **kwargs)
        return super().submit(run_in_subprocess, self._submission.project_directory, self._resources, call)

    def _scale_up(self, scheduler: Scheduler, connection_info: dict[str, str]) -> None:
        if not self._has_connection_file:
            if self._sharing.workers_per_gpu > 1:
                connection_info = connection_info | {"workers_per_gpu": str(self._sharing.workers_per_gpu)}
            self._submission.write_connection_file(self._pool_name, connection_info)
            self._has_connection_file = True
        self.task_counts_by_job = {
            str(worker.name): len(worker.processing) for worker in scheduler.workers.values()
        }

    def _handle_worker_join(self, worker: Any) -> None:
        self.joined_job_ids.add(str(worker.name))

    async def _handle_worker_loss(self, worker: Any, previous_loss_count: int) -> None:
        raise WorkerLostError(f"job {worker.name} has ended") from None

    def _release_workers(self) -> None:
        self._submission.remove_connection_file(self._pool_name)


def get_node_address(interface: str | None) -> str:
    """Return the IPv4 address of `interface`, or of this node's host name if `interface` is None."""
    addresses = {
        name: address.address
        for name, interface_addresses in psutil.net_if_addrs().items()
        for address in reversed(interface_addresses)
        if address.family == socket.AF_INET
    }
    if interface:
        if interface not in addresses:
            raise InputError(f"this node has no network interface '{interface}', only {', '.join(addresses)}")
        return addresses[interface]
    candidates = list(addresses.values())
    with suppress(OSError):
        candidates.insert(0, socket.gethostbyname(socket.gethostname()))
    # Many systems resolve their host name to a loopback address, which other nodes cannot reach.
    return next(
        (candidate for candidate in candidates if not ipaddress.ip_address(candidate).is_loopback),
        "127.0.0.1",
    )
