"""Run a Dask worker's tasks in subprocesses, with one pool for each project and resource allocation."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from qcflow.cluster.gpu_plan import GpuSharing
from qcflow.cluster.gpu_pool import GpuWorkerPool
from qcflow.cluster.gpus import find_usable_gpus
from qcflow.cluster.processes.isolation import SubprocessPool
from qcflow.cluster.task import TaskAttempt, TaskResult
from qcflow.errors import QcflowError
from qcflow.resources import Resources
from qcflow.store.layout import is_project

T = TypeVar("T")

_subprocess_pools: dict[tuple[Path, Resources, GpuSharing | None], Any] = {}
_subprocess_pools_lock = threading.Lock()


def run_in_subprocess(project_directory: Path, resources: Resources, function: Callable[[], T]) -> T:
    return _get_or_create_pool(project_directory, resources, None).run_task(function)


def run_on_gpu(project_directory: Path, sharing: GpuSharing, attempt: TaskAttempt) -> TaskResult | None:
    """Run `attempt` on one of this node's GPUs. Its `resources` are those of one slot."""
    return _get_or_create_pool(project_directory, attempt.resources, sharing).run_task(attempt)


def _get_or_create_pool(project_directory: Path, resources: Resources, sharing: GpuSharing | None) -> Any:
    """Return a `GpuWorkerPool` if `sharing` is given, and a `SubprocessPool` otherwise."""
    key = (project_directory, resources, sharing)
    with _subprocess_pools_lock:
        if key not in _subprocess_pools:
            if not is_project(project_directory):
                raise QcflowError(
                    f"a worker cannot access {project_directory}: put the project on a shared file system"
                )
            _subprocess_pools[key] = (
                GpuWorkerPool(find_usable_gpus(), resources, sharing)
                if sharing
                else SubprocessPool(resources.threads)
            )
        return _subprocess_pools[key]


def shutdown_subprocesses(project_directory: Path | None = None) -> None:
    """Kill this process's calculations for one project, or for all if `project_directory` is None."""
    with _subprocess_pools_lock:
        for key in [key for key in _subprocess_pools if project_directory in (None, key[0])]:
            _subprocess_pools.pop(key).close()
