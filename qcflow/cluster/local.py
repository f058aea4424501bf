"""Workers on this machine: a temporary Dask cluster on the loopback interface, with TLS, and GPU workers."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

from qcflow.cluster.base import Cluster, ClusterRequest, WorkerPool
from qcflow.cluster.dask_runtime.worker_supervisor import WorkerSupervisor
from qcflow.cluster.gpu_plan import GpuPlan, plan_gpu_workers, split_hardware_for_gpus
from qcflow.cluster.gpu_pool import GpuWorkerPool
from qcflow.cluster.gpus import Gpu, NoGpuError, find_usable_gpus, is_gpu4pyscf_installed
from qcflow.cluster.hardware import detect_hardware
from qcflow.cluster.task import TaskAttempt
from qcflow.cluster.worker_plan import WorkerPlan, plan_workers
from qcflow.errors import InputError
from qcflow.utils.progress import describe_workers
from qcflow.utils.text import format_count

# Smaller molecules cannot keep a GPU busy.
MIN_GPU_ATOMS = 30


@dataclass(frozen=True)
class LocalProvider:
    worker_count: int | None = None
    thread_count: int | None = None
    device: str = "auto"
    workers_per_gpu: int | None = None

    def __post_init__(self) -> None:
        if self.device != "gpu":
            return
        gpu_count = len(find_usable_gpus())
        if gpu_count * (self.workers_per_gpu or 1) < (self.worker_count or 1):
            requirement = (
                f"one GPU per {self.workers_per_gpu} workers"
                if self.workers_per_gpu
                else "one GPU per worker"
            )
            raise InputError(
                f"workers={self.worker_count} needs {requirement}, "
                f"but found only {format_count(gpu_count, 'GPU')}; workers_per_gpu sets how many share one"
            )

    @contextmanager
    def open_cluster(self, request: ClusterRequest) -> Iterator[Cluster]:
        with ExitStack() as stack:
            pools = []
            for min_atoms, (plan, molecule_count) in self._plan_pools(request).items():
                worker_description = describe_workers(plan.worker_count, plan.resources)
                if isinstance(plan, GpuPlan):
                    worker_description += f"; {plan.describe_sharing()}"
                request.print_message(
                    f"Computing {format_count(molecule_count, 'molecule')} on {worker_description}."
                )
                executor = stack.enter_context(
                    closing(_LocalGpuExecutor(plan))
                    if isinstance(plan, GpuPlan)
                    else start_local_cluster(plan, preload=[request.preload_module])
                )
                pools.append(
                    WorkerPool(executor, plan.resources, plan.worker_count, plan.worker_count, min_atoms)
                )
            yield Cluster(pools)

    def _plan_pools(self, request: ClusterRequest) -> dict[int, tuple[WorkerPlan | GpuPlan, int]]:
        """Return each pool's plan and molecule count, keyed by the pool's `min_atoms`."""
        gpus = self._select_gpus(request)
        min_gpu_atoms = 0 if self.device == "gpu" else MIN_GPU_ATOMS
        gpu_atom_counts = [
            atom_count for atom_count in request.atom_counts if gpus and atom_count >= min_gpu_atoms
        ]
        cpu_atom_counts = [
            atom_count for atom_count in request.atom_counts if not gpus or atom_count < min_gpu_atoms
        ]
        gpu_hardware = cpu_hardware = detect_hardware()
        if gpu_atom_counts and cpu_atom_counts:
            gpu_hardware, cpu_hardware = split_hardware_for_gpus(
                cpu_hardware, len(gpus), len(gpu_atom_counts), len(cpu_atom_counts)
            )
        plans: dict[int, tuple[WorkerPlan | GpuPlan, int]] = {}
        if gpu_atom_counts:
            gpu_plan = plan_gpu_workers(
                gpu_hardware,
                gpus,
                gpu_atom_counts,
                request.basis,
                max_workers=self.worker_count,
                thread_count=self.thread_count,
                workers_per_gpu=self.workers_per_gpu,
            )
            plans[min_gpu_atoms] = gpu_plan, len(gpu_atom_counts)
        if cpu_atom_counts:
            cpu_plan = plan_workers(
                cpu_hardware, cpu_atom_counts, self.worker_count, self.thread_count, request.basis
            )
            plans[0] = cpu_plan, len(cpu_atom_counts)
        return plans

    def _select_gpus(self, request: ClusterRequest) -> list[Gpu]:
        prefers_gpu = self.device == "auto" and max(request.atom_counts) >= MIN_GPU_ATOMS
        if self.device != "gpu" and not (prefers_gpu and is_gpu4pyscf_installed()):
            return []
        try:
            return find_usable_gpus()[: self.worker_count]
        except NoGpuError as error:  # only for device "auto": `__post_init__` has checked "gpu"
            request.print_message(f"Using the CPU, since there is {error}")
            return []


class _LocalGpuExecutor(Executor):
    """Runs each `TaskAttempt` in a `GpuWorkerPool`, as a Dask worker does on a cluster's node."""

    def __init__(self, plan: GpuPlan) -> None:
        self._worker_pool = GpuWorkerPool(plan.gpus, plan.resources, plan.sharing)
        self._thread_pool = ThreadPoolExecutor(plan.worker_count)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        assert isinstance(fn, TaskAttempt)
        return self._thread_pool.submit(self._worker_pool.run_task, fn)

    def close(self) -> None:
        self._worker_pool.close()
        self._thread_pool.shutdown(cancel_futures=True)


def local_executor(
    workers: int | None = None, threads: int | None = None
) -> AbstractContextManager[Executor]:
    """Create a private Dask cluster on this machine, for use in a `with` statement.

    Parameters
    ----------
    workers : int, optional
        Number of worker processes, each of which runs one task at a time. By default, as many as the
        available cores and memory allow.
    threads : int, optional
        OpenMP, BLAS and Numba threads per worker. By default, the cores are divided among the workers.

    Returns
    -------
    context manager of concurrent.futures.Executor
        On exit it waits for all tasks, unless the block raised, and then stops the cluster. The future of a
        task whose worker crashes raises `qcflow.errors.CalculationError`.

    Raises
    ------
    InputError
        If `workers` or `threads` is not a positive integer.
    """
    return start_local_cluster(plan_workers(detect_hardware(), worker_count=workers, thread_count=threads))


@contextmanager
def start_local_cluster(plan: WorkerPlan, preload: Sequence[str] = ()) -> Iterator[Executor]:
    """Start the workers of `plan`, each of which imports the `preload` modules before its first task."""
    with closing(WorkerSupervisor(plan, preload)) as supervisor:
        supervisor.replenish_workers()
        # Imported here, so that the workers' imports run in parallel with this process's import of Dask.
        from qcflow.cluster.dask_runtime.local_executor import LocalExecutor

        with closing(LocalExecutor(supervisor)) as executor:
            yield executor
            executor.shutdown()
