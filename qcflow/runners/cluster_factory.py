"""Select the cluster provider from the user's options."""

from typing import TYPE_CHECKING

from qcflow.cluster.base import ClusterProvider
from qcflow.cluster.local import LocalProvider
from qcflow.cluster.processes.watchdog import get_timeout_seconds
from qcflow.cluster.worker_plan import validate_counts
from qcflow.errors import InputError

if TYPE_CHECKING:
    from distributed import Client

_DEVICES = ("auto", "cpu", "gpu")


def create_cluster_provider(
    worker_count: int | None = None,
    thread_count: int | None = None,
    device: str = "auto",
    scheduler: "str | Client | None" = None,
    workers_per_gpu: int | None = None,
) -> ClusterProvider:
    """Return the provider for these options. Invalid ones raise InputError before any file is written."""
    validate_counts(worker_count, thread_count, workers_per_gpu)
    get_timeout_seconds(0)  # validates QCFLOW_HANG_HOURS
    if device not in _DEVICES:
        raise InputError(f"'{device}' is not a device; choose one of: {', '.join(_DEVICES)}")
    if workers_per_gpu and (device == "cpu" or (device == "auto" and scheduler is not None)):
        raise InputError(
            f"workers_per_gpu={workers_per_gpu} needs device 'gpu', since this run would use no GPU"
        )
    if scheduler is None:
        return LocalProvider(worker_count, thread_count, device, workers_per_gpu)
    if worker_count is not None:
        raise InputError(
            f"workers={worker_count} cannot be combined with scheduler, which has its own workers"
        )
    from qcflow.cluster.existing import ExistingClusterProvider

    return ExistingClusterProvider(
        scheduler, thread_count or 1, "gpu" if device == "gpu" else "cpu", workers_per_gpu
    )
