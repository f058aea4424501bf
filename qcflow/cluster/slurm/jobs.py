"""Controller and worker job scripts, and their submission. dask-jobqueue writes the #SBATCH header."""

import math
import re
import shlex
from collections.abc import Sequence

from dask_jobqueue.slurm import SLURMJob

from qcflow.cluster.slurm.commands import SlurmError, run_slurm_command
from qcflow.cluster.slurm.profile import WALLTIME_WARNING_SECONDS, JobRequest
from qcflow.cluster.slurm.submission import Submission


class BatchJob(SLURMJob):
    """A job script. Paths never appear in an #SBATCH line, which has no safe quoting."""

    def __init__(
        self,
        submission: Submission,
        request: JobRequest,
        job_name: str,
        *,
        core_count: int,
        memory_gb: float,
        directives: Sequence[str],
        module_arguments: Sequence[str],
        log_prefix: str,
    ) -> None:
        profile = submission.profile
        site_options = {"partition": request.partition, "account": profile.account}
        site_arguments = [f"--{option}={value}" for option, value in site_options.items() if value]
        super().__init__(
            job_name=job_name,
            cores=core_count,
            processes=1,
            memory=f"{memory_gb}GiB",
            job_mem=f"{math.ceil(1024 * memory_gb)}M",
            job_cpu=core_count,
            walltime=request.walltime,
            job_extra_directives=["--nodes=1", *site_arguments, *directives, *request.sbatch],
            # These directives would come from the user's dask-jobqueue configuration.
            job_directives_skip=[f"#SBATCH -{letter} " for letter in "pAeo"],
        )
        log_directory = str(submission.directory).replace("%", "%%")
        # Repeated as arguments, since variables such as SBATCH_PARTITION override a script's lines.
        self._sbatch_arguments = [
            "sbatch",
            f"--job-name={job_name}",
            f"--time={request.walltime}",
            *site_arguments,
        ]
        self._submit_arguments = [
            *self._sbatch_arguments,
            "--parsable",
            f"--output={log_directory}/{log_prefix}-%j.log",
        ]
        self.submit_command = shlex.join(self._submit_arguments)
        # With exec, Slurm's signals to the batch shell reach Python.
        self._script_body = [
            "set -e",
            *profile.setup,
            f"exec {shlex.join([submission.python, '-P', '-m', *module_arguments])}",
        ]

    def job_script(self) -> str:
        return "\n".join(["#!/usr/bin/env bash", str(self.job_header), "", *self._script_body, ""])

    def validate_script(self) -> None:
        """Raise SlurmError if Slurm would reject the job."""
        run_slurm_command(*self._sbatch_arguments, "--test-only", script=self.job_script())

    def submit_script(self) -> str:
        """Submit the job, and return its id."""
        sbatch_output = run_slurm_command(*self._submit_arguments, script=self.job_script())
        # With --parsable, the output is "ID" or "ID;CLUSTER".
        if not (match := re.search(self.job_id_regexp, sbatch_output)):
            raise SlurmError(f"sbatch failed: no job id in its output {sbatch_output.strip()!r}")
        return match["job_id"]


def build_controller_job(submission: Submission) -> BatchJob:
    request = submission.profile.controller
    directives = [
        "--open-mode=append",
        "--requeue",
        f"--signal=B:USR1@{WALLTIME_WARNING_SECONDS}",
        # A project's controllers share a name, so a second one waits for the first.
        "--dependency=singleton",
    ]
    return BatchJob(
        submission,
        request,
        submission.controller_name,
        core_count=1,
        memory_gb=request.memory_gb,
        directives=directives,
        module_arguments=["qcflow", "control", str(submission.directory)],
        log_prefix="controller",
    )


def build_worker_job(submission: Submission, pool_name: str) -> BatchJob:
    request = submission.profile.get_all_pools()[pool_name]
    worker_count = request.workers_per_job
    gres = ":".join(filter(None, ["gpu", request.gpu_type, str(worker_count)]))
    # The controller replaces a pre-empted job, if there is still work for it.
    directives = ["--no-requeue"]
    return BatchJob(
        submission,
        request,
        submission.get_worker_job_name(pool_name),
        core_count=worker_count * request.threads,
        memory_gb=worker_count * request.memory_gb,
        directives=[*directives, f"--gres={gres}"] if request.device == "gpu" else directives,
        module_arguments=["qcflow.cluster.slurm.worker", str(submission.directory), pool_name],
        log_prefix="worker",
    )


def build_all_jobs(submission: Submission) -> dict[str, BatchJob]:
    """Return the controller job and one job per pool, keyed by a title for messages."""
    worker_jobs = {
        f"pool {pool_name}": build_worker_job(submission, pool_name)
        for pool_name in submission.profile.get_all_pools()
    }
    return {"the controller": build_controller_job(submission)} | worker_jobs
