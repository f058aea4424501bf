"""Show and cancel a project's jobs. Imports no heavy library, since `qcflow status` uses it."""

from collections import Counter
from pathlib import Path

from qcflow.cluster.processes.group import read_last_line
from qcflow.cluster.slurm.commands import (
    QueuedJob,
    SlurmError,
    cancel_jobs,
    get_controller_name,
    list_queued_jobs,
)
from qcflow.store.layout import SLURM_DIRECTORY, require_project
from qcflow.utils.text import format_count


def cancel_project_jobs(project_directory: Path) -> int:
    """Cancel the project's controller and worker jobs, and return their number."""
    require_project(project_directory)
    controller_name = get_controller_name(project_directory)
    # Cancel the controllers first, since they would replace cancelled workers.
    controllers = [job for job in list_queued_jobs(controller_name) if not job.pool_name]
    cancel_jobs(controllers)
    workers = [job for job in list_queued_jobs(controller_name) if job.pool_name]
    cancel_jobs(workers)
    return len(controllers) + len(workers)


def describe_jobs(project_directory: Path) -> list[str]:
    """Return the job lines of `qcflow status`, or none if the project has never been submitted."""
    slurm_directory = project_directory.expanduser() / SLURM_DIRECTORY
    if not slurm_directory.is_dir():
        return []
    try:
        jobs = list_queued_jobs(get_controller_name(project_directory))
    except SlurmError as error:
        return [f"The queue cannot be shown: {error}"]
    lines = [f"Controller: job {job.id}, {_format_job_state(job)}" for job in jobs if not job.pool_name]
    job_counts = Counter((job.pool_name, _format_job_state(job)) for job in jobs if job.pool_name)
    lines += [
        f"Pool {pool_name}: {format_count(job_count, 'job')} {state}"
        for (pool_name, state), job_count in sorted(job_counts.items())
    ]
    if all(job.pool_name for job in jobs):
        lines.append("No controller is in the queue.")
        if log_path := max(
            slurm_directory.glob("*/controller-*.log"),
            key=lambda log_path: log_path.stat().st_mtime,
            default=None,
        ):
            lines.append(f"{log_path} ends: {read_last_line(log_path)}")
    return lines


def _format_job_state(job: QueuedJob) -> str:
    # The reason is "None" until Slurm's scheduler has evaluated the job.
    return f"pending ({job.reason})" if job.state == "PENDING" and job.reason != "None" else job.state.lower()
