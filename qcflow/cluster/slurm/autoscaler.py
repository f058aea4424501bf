"""Scale the number of worker jobs to the remaining work.

Dask's adaptive scaling is not used: it assumes that every task takes 0.5 s, and cancels its own jobs.
"""

import math
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from qcflow.cluster.base import Cluster, ClusterRequest, WorkerPool
from qcflow.cluster.processes.group import read_last_line
from qcflow.cluster.slurm.commands import QueuedJob, SlurmError, cancel_jobs, list_queued_jobs
from qcflow.cluster.slurm.jobs import build_worker_job
from qcflow.cluster.slurm.profile import PoolRequest, get_retry_pool_name
from qcflow.cluster.slurm.scheduler import PoolExecutor
from qcflow.cluster.slurm.submission import Submission
from qcflow.errors import QcflowError
from qcflow.utils.scratch import find_scratch_directory
from qcflow.utils.text import format_count

# An additional job justifies its start-up cost only with this much work per core.
_MIN_WORK_SECONDS_PER_CORE = 300
_MAX_NEW_JOBS_PER_POLL = 25
_MAX_STARTUP_FAILURES = 3
_MAX_REJECTION_SECONDS = 3600


def compute_target_job_count(
    request: PoolRequest, molecule_count: int, core_seconds: float, workers_per_gpu: int = 1
) -> int:
    job_count_by_work = core_seconds / (
        request.workers_per_job * request.threads * _MIN_WORK_SECONDS_PER_CORE
    )
    return min(
        request.max_jobs,
        math.ceil(molecule_count / (request.workers_per_job * workers_per_gpu)),
        max(1, math.ceil(job_count_by_work)),
    )


@dataclass(frozen=True)
class SlurmProvider:
    """The cluster provider of a controller job. It reuses the worker jobs that are already queued."""

    submission: Submission

    @contextmanager
    def open_cluster(self, request: ClusterRequest) -> Iterator[Cluster]:
        submission = self.submission
        profile = submission.profile
        _require_commands()
        with ExitStack() as stack:
            scratch_directory = Path(
                stack.enter_context(
                    tempfile.TemporaryDirectory(prefix="qcflow-", dir=find_scratch_directory())
                )
            )
            autoscalers = {}
            for name in profile.get_all_pools():
                sharing = profile.plan_gpu_sharing(name, request.atom_counts, request.basis)
                executor = stack.enter_context(
                    closing(PoolExecutor(submission, name, scratch_directory, sharing))
                )
                autoscalers[name] = PoolAutoscaler(
                    submission, name, executor, request.print_message, sharing.workers_per_gpu
                )
                if sharing.workers_per_gpu > 1:
                    request.print_message(
                        f"Pool {name}: up to {sharing.workers_per_gpu} workers share each GPU."
                    )
            for name, pool_request in profile.pools.items():
                autoscalers[name].pool.min_atoms = pool_request.min_atoms
                autoscalers[name].pool.retry_pool = (
                    autoscalers[get_retry_pool_name(name)].pool if pool_request.retry_memory_gb else None
                )
            request.print_message(f"Computing {format_count(len(request.atom_counts), 'molecule')}.")
            next_poll_time = 0.0

            def poll_cluster() -> None:
                nonlocal next_poll_time
                for autoscaler in autoscalers.values():
                    autoscaler.update_worker_count()
                if time.monotonic() >= next_poll_time:
                    _poll_queue(submission, list(autoscalers.values()), request.print_message)
                    next_poll_time = time.monotonic() + profile.poll_seconds

            yield Cluster([autoscaler.pool for autoscaler in autoscalers.values()], poll_cluster)


def _require_commands() -> None:
    """Raise SlurmError if a command is missing, which polling would retry until the time limit."""
    if missing_commands := [
        command for command in ("sbatch", "squeue", "scancel") if not shutil.which(command)
    ]:
        raise SlurmError(
            f"the controller's node has no {missing_commands[0]} on its PATH: "
            "add it in the profile's `setup`, or use one-node.sbatch if jobs may not submit jobs"
        )


def _poll_queue(
    submission: Submission, autoscalers: Sequence["PoolAutoscaler"], print_message: Callable[[str], None]
) -> None:
    try:
        jobs = [
            job
            for job in list_queued_jobs(submission.controller_name)
            if job.pool_name and not job.is_completing
        ]
        # Worker jobs of an earlier submission would wait for a controller that no longer exists.
        cancel_jobs(
            job for job in jobs if job.name not in {autoscaler.job_name for autoscaler in autoscalers}
        )
        for autoscaler in autoscalers:
            autoscaler.adjust_job_count([job for job in jobs if job.name == autoscaler.job_name])
    except SlurmError as error:  # a busy Slurm times out occasionally; the workers are unaffected
        print_message(f"{error}; will try again.")


class PoolAutoscaler:
    """Submits and cancels the worker jobs of one pool."""

    def __init__(
        self,
        submission: Submission,
        pool_name: str,
        executor: PoolExecutor,
        print_message: Callable[[str], None],
        workers_per_gpu: int = 1,
    ) -> None:
        self._submission = submission
        self._pool_name = pool_name
        self._executor = executor
        self._print_message = print_message
        self._request = request = submission.profile.get_all_pools()[pool_name]
        self.job_name = submission.get_worker_job_name(pool_name)
        self._workers_per_gpu = workers_per_gpu
        self._task_slots_per_job = request.workers_per_job * workers_per_gpu
        self.pool = WorkerPool(
            executor,
            request.get_slot_resources(workers_per_gpu),
            0,
            request.max_jobs * self._task_slots_per_job,
            None,
        )
        self._unjoined_job_ids: set[str] = set()  # submitted, but not yet connected
        self._startup_failure_count = 0
        self._rejection_start_time: float | None = None

    def update_worker_count(self) -> None:
        self.pool.worker_count = len(self._executor.task_counts_by_job) * self._task_slots_per_job

    def adjust_job_count(self, jobs: Sequence[QueuedJob]) -> None:
        self._record_startup_failures(jobs)
        target_job_count = compute_target_job_count(
            self._request,
            self.pool.remaining_molecule_count,
            self.pool.remaining_core_seconds,
            self._workers_per_gpu,
        )
        missing_job_count = target_job_count - len(jobs)
        if missing_job_count < 0:
            self._scale_down(jobs, -missing_job_count)
        elif self._startup_failure_count:
            # Submit one job at a time until one starts, so that a broken node does not receive many.
            self._scale_up(min(missing_job_count, int(not self._unjoined_job_ids)), jobs)
        else:
            self._scale_up(min(missing_job_count, _MAX_NEW_JOBS_PER_POLL), jobs)

    def _scale_up(self, new_job_count: int, jobs: Sequence[QueuedJob]) -> None:
        for submitted_count in range(new_job_count):
            try:
                job_id = build_worker_job(self._submission, self._pool_name).submit_script()
            except SlurmError as error:
                # Sites limit the queued jobs per user. A rejection is harmless while the pool has jobs.
                if self._rejection_start_time is None:
                    self._print_message(f"Pool {self._pool_name}: {error}; will try again.")
                if self._rejection_start_time is None or jobs or submitted_count:
                    self._rejection_start_time = time.monotonic()
                if time.monotonic() - self._rejection_start_time > _MAX_REJECTION_SECONDS:
                    raise QcflowError(f"no job of pool {self._pool_name} can be submitted: {error}") from None
                return
            self._rejection_start_time = None
            self._unjoined_job_ids.add(job_id)
            self._print_message(f"Pool {self._pool_name}: submitted job {job_id}.")

    def _scale_down(self, jobs: Sequence[QueuedJob], surplus_count: int) -> None:
        """Cancel up to `surplus_count` jobs: unjoined ones (pending and newest first), then idle ones.

        A job that is computing is never cancelled.
        """
        task_counts = self._executor.task_counts_by_job
        unjoined_jobs = [job for job in jobs if job.id not in task_counts]
        unjoined_jobs.sort(key=lambda job: (job.state != "PENDING", -int(job.id)))
        idle_jobs = [job for job in jobs if task_counts.get(job.id) == 0]
        surplus_jobs = [*unjoined_jobs, *idle_jobs][:surplus_count]
        cancel_jobs(surplus_jobs)
        for job in surplus_jobs:
            self._unjoined_job_ids.discard(job.id)
            self._print_message(f"Pool {self._pool_name}: cancelled surplus job {job.id}.")

    def _record_startup_failures(self, jobs: Sequence[QueuedJob]) -> None:
        ended_ids = self._unjoined_job_ids - {job.id for job in jobs}
        joined_ids = self._unjoined_job_ids & self._executor.joined_job_ids
        self._unjoined_job_ids -= ended_ids | joined_ids
        for job_id in sorted(ended_ids - joined_ids):
            log_path = self._submission.directory / f"worker-{job_id}.log"
            last_line = read_last_line(log_path) or "its log is missing or empty"
            message = f"job {job_id} ended before it joined: {last_line}"
            self._print_message(f"Pool {self._pool_name}: {message}")
            # Jobs that end within one poll count as one failure.
            self._startup_failure_count += job_id == min(ended_ids - joined_ids)
            if self._startup_failure_count >= _MAX_STARTUP_FAILURES and not (
                joined_ids or self._executor.task_counts_by_job
            ):
                raise QcflowError(f"the workers of pool {self._pool_name} cannot start; {message}")
        if joined_ids:
            self._startup_failure_count = 0
