"""A worker job: `python -m qcflow.cluster.slurm.worker SUBMISSION POOL`.

It is one Dask worker, whose calculations run in child processes. If the controller is requeued, the job keeps
its allocation and joins the next controller.
"""

import asyncio
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from distributed.comm import get_address_host
from distributed.utils import get_ip

from qcflow.cluster.dask_runtime.config import PrivateWorker, apply_dask_settings, silence_dask_logs
from qcflow.cluster.dask_runtime.tls import Credentials
from qcflow.cluster.gpus import NoGpuError, find_usable_gpus
from qcflow.cluster.isolated_execution import shutdown_subprocesses
from qcflow.cluster.slurm.commands import SlurmError, list_queued_jobs
from qcflow.cluster.slurm.submission import Submission
from qcflow.errors import QcflowError
from qcflow.utils.scratch import create_scratch_directory

_CONTROLLER_TIMEOUT_MINUTES = 15
_CONNECT_TIMEOUT_SECONDS = 20


class _JobWorker(PrivateWorker):
    async def close(self, *args: Any, **kwargs: Any) -> Any:
        shutdown_subprocesses()  # the next scheduler will resubmit these molecules
        return await super().close(*args, **kwargs)


def main(submission_directory: Path, pool_name: str) -> None:
    submission = Submission.from_directory(submission_directory)
    request = submission.profile.get_all_pools()[pool_name]
    if request.device == "gpu" and len(find_usable_gpus()) < request.workers_per_job:
        raise NoGpuError(
            f"only {len(find_usable_gpus())} of {request.workers_per_job} requested GPUs are visible"
        )
    scratch_directory = create_scratch_directory()

    def exit_job(message: str, exit_code: int = 0) -> NoReturn:
        shutdown_subprocesses()
        shutil.rmtree(scratch_directory, ignore_errors=True)
        print(message, flush=True)
        os._exit(exit_code)  # skips Dask's graceful shutdown, for which Slurm may leave no time

    async def serve_controllers() -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, exit_job, "Terminated by Slurm.")
        while (
            error_message := await _serve_next_controller(submission, pool_name, request.workers_per_job)
        ) is None:
            shutdown_subprocesses()
        exit_job(error_message, 1)

    with apply_dask_settings(scratch_directory), silence_dask_logs():
        asyncio.run(serve_controllers())


async def _serve_next_controller(submission: Submission, pool_name: str, workers_per_job: int) -> str | None:
    """Work for the next controller until it disconnects, and return None.

    If no controller can be joined, return a message that gives the reason.
    """
    error_message = f"No controller started within {_CONTROLLER_TIMEOUT_MINUTES} minutes."
    start_time = time.monotonic()
    next_poll_time = start_time + submission.profile.poll_seconds
    while time.monotonic() < start_time + 60 * _CONTROLLER_TIMEOUT_MINUTES:
        if connection_info := submission.read_connection_file(pool_name):
            address = connection_info.pop("address")
            workers_per_gpu = int(connection_info.pop("workers_per_gpu", 1))
            worker = _JobWorker(
                address,
                name=os.environ["SLURM_JOB_ID"],
                security=Credentials(**connection_info).to_security(),
                protocol="tls",
                # Listen only on the interface that routes to the controller; Dask's default is all.
                host=get_ip(get_address_host(address)),
                nthreads=workers_per_job * workers_per_gpu,
                memory_limit=0,
                death_timeout=_CONNECT_TIMEOUT_SECONDS,
            )
            try:
                await worker
            except (OSError, RuntimeError):
                error_message = f"Cannot reach the controller at {address}: set `interface` in the profile."
            else:
                print(f"Joined the controller at {address}.", flush=True)
                await worker.finished()
                return None
        if time.monotonic() >= next_poll_time:
            next_poll_time = time.monotonic() + submission.profile.poll_seconds
            with suppress(SlurmError):
                jobs = await asyncio.to_thread(list_queued_jobs, submission.controller_name)
                if all(job.pool_name for job in jobs):
                    return "The controller has left the queue."
        await asyncio.sleep(1)
    return error_message


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), sys.argv[2])
    except (QcflowError, OSError) as error:
        sys.exit(str(error))
