"""Configure Dask's scheduler and worker for long native calculations on a shared machine."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dask.config
from distributed import Scheduler, Worker

_SETTINGS: dict[str, object] = {
    # Native code can hold the GIL, and so block the heartbeat, indefinitely.
    "distributed.scheduler.worker-ttl": None,
    "distributed.comm.timeouts.tcp": "10 minutes",
    "distributed.scheduler.idle-timeout": None,
    "distributed.scheduler.no-workers-timeout": None,
    "distributed.worker.lifetime.duration": None,
    # Report every worker loss: its cause determines whether it counts against the task.
    "distributed.scheduler.allowed-failures": 0,
    "distributed.scheduler.worker-saturation": 1.0,
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.active-memory-manager.start": False,
    # The engine enforces its own memory budget, and Dask would pause a worker permanently.
    "distributed.worker.memory.target": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.memory.pause": False,
    "distributed.worker.memory.terminate": False,
    # These diagnostics are unused, and each competes with the calculation for the GIL.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.system-monitor.disk": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.diagnostics.nvml": False,
    "distributed.diagnostics.computations.max-history": 1,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}
_LOGGER_NAMES = ("distributed", "distributed.client", "distributed.gc", "tornado.application")


@contextmanager
def apply_dask_settings(scratch_directory: Path) -> Iterator[None]:
    with dask.config.set(_SETTINGS | {"temporary-directory": str(scratch_directory)}):
        yield


@contextmanager
def silence_dask_logs() -> Iterator[None]:
    """Disable Dask's loggers, since every relevant error is also raised as an exception."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _LOGGER_NAMES)}
    for logger in levels:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


class _NoHttpServerMixin:
    def start_http_server(self, *args: object, **kwargs: object) -> None:
        """Do nothing: Dask would open an unauthenticated HTTP port, even with the dashboard disabled."""


class QueueingScheduler(_NoHttpServerMixin, Scheduler):
    def is_rootish(self, task: object) -> bool:
        """Queue every task until a worker is free, so that a crash affects only the running task."""
        return True


class PrivateWorker(_NoHttpServerMixin, Worker):
    """A worker that listens on its TLS port only."""
