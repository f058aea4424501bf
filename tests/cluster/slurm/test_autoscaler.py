"""Profiles, scripts and scaling decisions, without Slurm."""

import json
import os
import shlex
from types import SimpleNamespace

import dask.config
import fake_workflow
import pytest

import qcflow
from qcflow.cluster.slurm import autoscaler
from qcflow.cluster.slurm.commands import QueuedJob, SlurmError
from qcflow.cluster.slurm.jobs import BatchJob, build_all_jobs, build_controller_job
from qcflow.cluster.slurm.profile import PoolRequest, find_builtin_profiles, load_profile
from qcflow.cluster.slurm.submission import Submission
from qcflow.errors import InputError
from qcflow.recipe import Recipe
from qcflow.runners import slurm_runner
from qcflow.runners.molecule_input import MoleculeList


def create_submission(project_directory, profile="cpu"):
    return Submission.from_project(project_directory, load_profile(profile), Recipe(), "task")


@pytest.mark.parametrize("profile", find_builtin_profiles())
def test_path_is_quoted_and_absent_from_directives(tmp_path, profile):
    submission = create_submission(tmp_path / 'a\'b "c" $d `e`\n#SBATCH --qos=injected', profile)
    with dask.config.set({"jobqueue.slurm.queue": "from-elsewhere"}):
        scripts = [job.job_script() for job in build_all_jobs(submission).values()]
    for script in scripts:
        header, _, body = script.partition("\nset -e\n")
        assert "injected" not in header
        assert "from-elsewhere" not in header
        assert str(submission.directory) in shlex.split(body)


def test_path_with_backslash_is_rejected(tmp_path):
    with pytest.raises(InputError, match="backslash"):
        create_submission(tmp_path / "a\\b")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[pools.cpu]\ncores = 4", "pools.cpu.cores: unknown key"),
        ('[pools.cpu]\nwalltime = "4:00"', "HH:MM:SS"),
        ('[pools.cpu]\nwalltime = "00:05:00"', "at least 15 minutes"),
        ('[pools.cpu]\npartition = "a\\n#SBATCH -x"', "without spaces"),
        ('[pools.cpu]\nsbatch = ["qos=long"]', "one option of sbatch"),
        ('[pools.cpu]\nsbatch = ["--job-name=mine"]', "cannot be renamed"),
        ('[pools.cpu]\nsbatch = ["--time-min=30", "-t 60"]', "toml: pools.cpu.sbatch.1: .* as walltime$"),
        ("[pools.cpu]\nmax_jobs = 0", "max_jobs"),
        ("[pools.cpu]\nretry_memory_gb = 2", "more than memory_gb"),
        ('[pools.cpu]\ngpu_type = "a100"', "needs device"),
        ("[pools.cpu]\nworkers_per_gpu = 2", "workers_per_gpu needs device"),
        ('[pools.gpu]\ndevice = "gpu"\nworkers_per_gpu = 9', "each at least 0.5 GB"),
        ("[pools.cpu]\nmin_atoms = 5", "without min_atoms"),
        ('[pools.cpu]\n[pools.gpu]\ndevice = "gpu"', "a distinct min_atoms"),
        ("", "pools"),
        ("[pools", "not valid TOML"),
    ],
)
def test_invalid_profile_error_names_cause(tmp_path, text, message):
    (tmp_path / "profile.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_profile(tmp_path / "profile.toml")


@pytest.mark.parametrize(
    ("atom_counts", "expected_count"),
    [
        ([60] * 100, 4),
        ([60] * 8 + [20] * 100, 2),
        ([60] * 4, 1),
        ([110] * 100, 3),
        ([150] * 100, 1),
        ([20], 1),
    ],
)
def test_gpu_pool_plans_workers_from_its_own_molecules(atom_counts, expected_count):
    profile = load_profile("mixed")
    assert profile.plan_gpu_sharing("gpu", atom_counts, "3-21g*").workers_per_gpu == expected_count
    for pool_name in ("cpu", "gpu.retry"):
        assert profile.plan_gpu_sharing(pool_name, atom_counts, "3-21g*").workers_per_gpu == 1


def test_workers_per_gpu_divides_job_request_without_changing_it(tmp_path):
    (tmp_path / "profile.toml").write_text(find_builtin_profiles()["gpu"].read_text() + "workers_per_gpu = 2")
    for profile in ("gpu", tmp_path / "profile.toml"):
        submission = create_submission(tmp_path, profile)
        script = build_all_jobs(submission)["pool gpu"].job_script()
        assert {"--cpus-per-task=4", "--mem=32768M", "--gres=gpu:1"} <= set(script.split())
    assert submission.profile.plan_gpu_sharing("gpu", [150], "3-21g*").workers_per_gpu == 2
    request = submission.profile.pools["gpu"]
    slot_resources = request.get_slot_resources(2)
    assert (slot_resources.threads, slot_resources.memory_mb) == (2, request.resources.memory_mb // 2)
    assert autoscaler.compute_target_job_count(request, 5, 1e9, workers_per_gpu=2) == 3


def test_submission_without_workers_per_gpu_loads(tmp_path):
    submission = create_submission(tmp_path, "gpu")
    content = json.loads(submission.model_dump_json())
    del content["profile"]["pools"]["gpu"]["workers_per_gpu"]
    (tmp_path / "submission.json").write_text(json.dumps(content))
    assert Submission.from_directory(tmp_path).profile == submission.profile


def install_fake_sbatch(directory, monkeypatch, shell_commands):
    sbatch_path = directory / "sbatch"
    sbatch_path.write_text(f'#!/bin/sh\ncat > "$0.stdin"\n{shell_commands}\n')
    sbatch_path.chmod(0o700)
    monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)


def test_submit_pipes_script_to_sbatch_and_returns_job_id(tmp_path, monkeypatch):
    install_fake_sbatch(tmp_path, monkeypatch, "echo '42;cluster2'")
    job = build_controller_job(create_submission(tmp_path))
    assert job.submit_script() == "42"
    assert (tmp_path / "sbatch.stdin").read_text() == job.job_script()


@pytest.mark.parametrize(
    ("shell_commands", "expected_message"),
    [("echo invalid account >&2; exit 1", "sbatch failed: invalid account"), ("echo queued", "no job id")],
)
def test_submit_raises_slurm_error_without_job_id(tmp_path, monkeypatch, shell_commands, expected_message):
    install_fake_sbatch(tmp_path, monkeypatch, shell_commands)
    with pytest.raises(SlurmError, match=expected_message):
        build_controller_job(create_submission(tmp_path)).submit_script()


@pytest.fixture
def fake_slurm(monkeypatch):
    monkeypatch.setattr(BatchJob, "validate_script", lambda job: None)
    monkeypatch.setattr(BatchJob, "submit_script", lambda job: "7")


def test_project_recipe_is_submitted_by_name(tmp_path, monkeypatch, fake_slurm):
    project_directory = tmp_path / "project"
    recipe = Recipe(name="mine", carriers=["hole"])
    fake_workflow.patch_runner_in_process(monkeypatch)
    qcflow.run("O", project_directory, recipe, quiet=True)
    assert "#SBATCH" in slurm_runner.render_job_scripts(MoleculeList("N"), project_directory, "cpu", "mine")
    assert qcflow.submit("N", project_directory, "mine", cluster="cpu") == "7"
    assert [
        Submission.from_directory(directory).recipe for directory in project_directory.glob("slurm/*")
    ] == [recipe]


def test_invalid_timeout_is_rejected_before_submission(tmp_path, monkeypatch, fake_slurm):
    monkeypatch.setenv("QCFLOW_HANG_HOURS", "2h")
    with pytest.raises(InputError, match="QCFLOW_HANG_HOURS"):
        qcflow.submit("O", tmp_path / "project", cluster="cpu")


def test_controller_without_slurm_commands_fails_immediately(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    request = SimpleNamespace(print_message=print, atom_counts=[3])
    with (
        pytest.raises(SlurmError, match="no sbatch"),
        autoscaler.SlurmProvider(create_submission(tmp_path, "local")).open_cluster(request),
    ):
        pass


@pytest.mark.parametrize(
    ("molecule_count", "core_hours", "expected"),
    [(0, 0, 0), (5000, 900, 20), (17, 900, 3), (100, 0.1, 1), (100, 2, 3)],
)
def test_target_job_count_scales_with_remaining_work(molecule_count, core_hours, expected):
    assert (
        autoscaler.compute_target_job_count(
            PoolRequest(max_jobs=20, workers_per_job=8), molecule_count, 3600 * core_hours
        )
        == expected
    )


@pytest.fixture
def cpu_autoscaler(tmp_path):
    executor = SimpleNamespace(task_counts_by_job={"1": 3, "2": 0, "3": 1}, joined_job_ids={"1", "2", "3"})
    pool_autoscaler = autoscaler.PoolAutoscaler(create_submission(tmp_path), "cpu", executor, print)
    pool_autoscaler.pool.remaining_core_seconds = 1e9
    return pool_autoscaler


@pytest.mark.parametrize(
    ("molecule_count", "expected_job_ids"), [(32, ["5"]), (24, ["5", "4"]), (4, ["5", "4", "2"])]
)
def test_scale_down_cancels_pending_then_idle_jobs_but_no_busy_job(
    cpu_autoscaler, monkeypatch, molecule_count, expected_job_ids
):
    cancelled_jobs = []
    monkeypatch.setattr(autoscaler, "cancel_jobs", cancelled_jobs.extend)
    cpu_autoscaler.pool.remaining_molecule_count = molecule_count
    cpu_autoscaler.adjust_job_count(
        [QueuedJob(job_id, "PENDING" if job_id > "3" else "RUNNING", "", "") for job_id in "12345"]
    )
    assert [job.id for job in cancelled_jobs] == expected_job_ids


def test_queue_limit_rejection_is_reported_once_and_retried(cpu_autoscaler, monkeypatch, capsys):
    def reject_job(job):
        raise SlurmError("QOSMaxSubmitJobPerUserLimit")

    monkeypatch.setattr("qcflow.cluster.slurm.jobs.BatchJob.submit_script", reject_job)
    cpu_autoscaler.pool.remaining_molecule_count = 1000
    for _ in range(5):
        cpu_autoscaler.adjust_job_count([QueuedJob("1", "RUNNING", "", "")])
    assert capsys.readouterr().out.count("QOSMaxSubmitJobPerUserLimit; will try again") == 1
