"""Wrappers for Slurm's commands. The queue is the only record of a project's jobs, identified by name."""

import hashlib
import os
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from qcflow.errors import QcflowError

_COMMAND_TIMEOUT_SECONDS = 120


class SlurmError(QcflowError):
    """One of Slurm's commands is missing, or has failed."""


@dataclass(frozen=True)
class QueuedJob:
    id: str
    state: str
    reason: str
    name: str

    @property
    def pool_name(self) -> str | None:
        """The worker pool of this job, or None for a controller."""
        return self.name.split("-", 3)[3] if self.name.count("-") >= 3 else None

    @property
    def is_completing(self) -> bool:
        return self.state == "COMPLETING"


def get_controller_name(project_directory: Path) -> str:
    """Return the controller's job name, which is also the prefix of its workers' job names.

    The name depends on the resolved path, so a copy of the project has a different one.
    """
    return f"qcflow-{hashlib.sha256(os.fsencode(project_directory.expanduser().resolve())).hexdigest()[:10]}"


def list_queued_jobs(controller_name: str) -> list[QueuedJob]:
    squeue_output = run_slurm_command(
        "squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%i|%T|%r|%j"
    )
    jobs = (QueuedJob(*line.split("|", 3)) for line in squeue_output.splitlines() if line.count("|") >= 3)
    return [job for job in jobs if f"{job.name}-".startswith(f"{controller_name}-")]


def cancel_jobs(jobs: Iterable[QueuedJob]) -> None:
    if job_ids := [job.id for job in jobs]:
        run_slurm_command("scancel", "--quiet", *job_ids)


def run_slurm_command(*command: str, script: str = "") -> str:
    # A user's defaults, such as SQUEUE_STATES or SCANCEL_INTERACTIVE, would change what these commands do.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))
    }
    try:
        process = subprocess.run(
            command,
            input=os.fsencode(script),
            env=environment,
            capture_output=True,
            timeout=_COMMAND_TIMEOUT_SECONDS,
        )
    except FileNotFoundError:
        raise SlurmError(
            f"Slurm's {command[0]} is not on the PATH: use a login node of the cluster"
        ) from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} timed out after {_COMMAND_TIMEOUT_SECONDS} s") from None
    if process.returncode:
        raise SlurmError(f"{command[0]} failed: {' '.join(process.stderr.decode(errors='replace').split())}")
    return process.stdout.decode(errors="replace")
