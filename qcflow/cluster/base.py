"""The interface between a run and a cluster: pools of identical workers."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from qcflow.errors import QcflowError
from qcflow.resources import Resources


class WorkerLostError(QcflowError):
    """A worker was terminated for a reason unrelated to its task, such as a time limit."""


@dataclass(eq=False)
class WorkerPool:
    executor: Executor
    resources: Resources  # of each worker
    worker_count: int  # currently connected
    max_workers: int
    # A molecule goes to the pool with the highest `min_atoms` <= its atom count. None: retries only.
    min_atoms: int | None = 0
    retry_pool: "WorkerPool | None" = None  # for calculations that crashed or ran out of memory
    # Updated by the `Dispatcher`.
    remaining_molecule_count: int = 0
    remaining_core_seconds: float = 0.0


@dataclass(frozen=True)
class Cluster:
    pools: Sequence[WorkerPool]
    # Called at least twice a second, to scale the pools and update their worker counts.
    poll_cluster: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class ClusterRequest:
    """The workload for which a cluster is opened."""

    project_directory: Path
    atom_counts: Sequence[int]  # of each molecule
    basis: str
    preload_module: str  # imported by each worker at start-up
    print_message: Callable[[str], None]


class ClusterProvider(Protocol):
    """A source of workers: the local machine, an existing Dask cluster or Slurm."""

    def open_cluster(self, request: ClusterRequest) -> AbstractContextManager[Cluster]:
        """Provide worker pools for `request`, one with `min_atoms` <= its smallest atom count.

        On exit, the context manager stops every calculation that is still running.
        """
        ...
