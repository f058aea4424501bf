"""Submit a run to Slurm, and run its controller job."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qcflow.cluster import dispatch
from qcflow.cluster.processes.watchdog import get_timeout_seconds
from qcflow.cluster.retry_policy import clear_failures
from qcflow.cluster.slurm.autoscaler import SlurmProvider
from qcflow.cluster.slurm.commands import SlurmError, cancel_jobs, list_queued_jobs, run_slurm_command
from qcflow.cluster.slurm.jobs import build_all_jobs, build_controller_job
from qcflow.cluster.slurm.profile import load_profile
from qcflow.cluster.slurm.submission import Submission
from qcflow.errors import InputError
from qcflow.recipe import Recipe, load_recipe
from qcflow.runners import runner
from qcflow.runners.molecule_input import MoleculeList
from qcflow.store.project import resolve_project_recipe
from qcflow.store.results import ProjectResults
from qcflow.store.results_writer import write_results
from qcflow.utils.plugins import list_plugin_modules
from qcflow.utils.progress import ProgressDisplay
from qcflow.utils.text import escape_unprintable


class WalltimeWarning(BaseException):
    """Raised in the controller when Slurm signals that its time limit is near."""


def render_job_scripts(
    molecule_list: MoleculeList, project_directory: Path, profile: str | Path, recipe: Recipe | str | Path
) -> str:
    """Return the job scripts that `submit_molecules` would use, without writing or submitting anything."""
    submission = _create_submission(
        project_directory, profile, load_recipe(resolve_project_recipe(project_directory, recipe))
    )
    molecule_list.validate_rows(submission.recipe)
    return "\n".join(
        f"# ---- {title}: {escape_unprintable(job.submit_command)}\n{job.job_script()}"
        for title, job in build_all_jobs(submission).items()
    )


def submit_molecules(
    molecule_list: MoleculeList,
    project_directory: Path,
    profile: str | Path,
    recipe: Recipe | str | Path,
    quiet: bool = False,
) -> tuple[ProjectResults, str | None]:
    """Return the table's results and the controller's job id, which is None if nothing is pending."""
    recipe = resolve_project_recipe(project_directory, recipe)
    submission = _create_submission(project_directory, profile, load_recipe(recipe))
    _validate_submission(submission)
    results, _ = runner.register_molecules(
        molecule_list, project_directory, recipe, ProgressDisplay(quiet), extra_input_paths=[Path(profile)]
    )
    return results, _submit_controller(submission, results)


def resubmit_failures(
    project_directory: Path, profile: str | Path, cause: str | None, recipe: Recipe | str | Path | None
) -> tuple[ProjectResults, str | None]:
    """Clear the failures with `cause` (all if None), and submit. Return as `submit_molecules` does."""
    results, failures, limits = runner.find_failures(project_directory, cause, recipe)
    submission = _create_submission(
        project_directory, profile, results.table.combined_recipe.model_copy(update={"limits": limits})
    )
    _validate_submission(submission)
    for molecule, parts in failures.items():
        clear_failures(results.get_record_store(molecule), parts)
    return results, _submit_controller(submission, results)


def run_controller(submission_directory: Path) -> None:
    """Compute the submission's pending parts, and requeue this job before its time limit."""
    submission = Submission.from_directory(submission_directory)
    try:
        with _raise_on_walltime_signal():
            controller = runner.Runner(SlurmProvider(submission), entry_point=submission.task)
            results = controller.compute_pending_parts(submission.project_directory, submission.recipe)
            status_counts = results.compute_status().status_counts
    except WalltimeWarning:
        _requeue_controller(submission)
    except Exception:
        with suppress(SlurmError):
            _cancel_worker_jobs(submission)
        raise
    else:
        # Not on KeyboardInterrupt: Slurm also sends SIGTERM to requeue a job, and the workers are reused.
        _cancel_worker_jobs(submission)
        summary = ", ".join(
            f"{row_count:,} {status}{cause and f' ({cause})'}" for status, cause, row_count in status_counts
        )
        print(f"Finished: {summary}.", flush=True)


def _create_submission(project_directory: Path, profile: str | Path, recipe: Recipe) -> Submission:
    return Submission.from_project(
        project_directory, load_profile(profile), recipe, dispatch.COMPUTE_MOLECULE
    )


def _validate_submission(submission: Submission) -> None:
    """Detect invalid settings at submission, rather than when the controller starts."""
    if plugin_modules := list_plugin_modules():
        raise InputError(
            f"the Slurm controller cannot load the registered plugins ({', '.join(plugin_modules)}); "
            "submit without importing them, or call run with scheduler=..."
        )
    get_timeout_seconds(0)  # validates QCFLOW_HANG_HOURS
    for title, job in build_all_jobs(submission).items():
        try:
            job.validate_script()
        except SlurmError as error:
            raise SlurmError(f"cannot submit {title}: {error}") from None


def _submit_controller(submission: Submission, results: ProjectResults) -> str | None:
    write_results(results)
    if not runner.find_pending_parts(results):
        return None
    submission.write_json()
    return build_controller_job(submission).submit_script()


@contextmanager
def _raise_on_walltime_signal() -> Iterator[None]:
    def raise_walltime_warning(signal_number: int, frame: object) -> None:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raise WalltimeWarning

    signal.signal(signal.SIGUSR1, raise_walltime_warning)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)


def _requeue_controller(submission: Submission) -> None:
    """Requeue this job or submit a successor, since Slurm does not requeue a job that times out."""
    print("The time limit is near: requeueing.", flush=True)
    try:
        run_slurm_command("scontrol", "requeue", os.environ["SLURM_JOB_ID"])
    except SlurmError as error:  # some sites forbid requeueing
        job_id = build_controller_job(submission).submit_script()
        print(f"{error}. Job {job_id} continues the run instead.", flush=True)


def _cancel_worker_jobs(submission: Submission) -> None:
    cancel_jobs(job for job in list_queued_jobs(submission.controller_name) if job.pool_name)
