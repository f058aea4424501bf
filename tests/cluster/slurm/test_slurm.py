"""Integration tests on a real one-node Slurm."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import fake_workflow
import one_node_slurm
import pandas
import psutil
import pytest
from fake_workflow import wait_until
from one_node_slurm import run_command
from typer.testing import CliRunner

import qcflow
from qcflow.cli import app
from qcflow.cluster.slurm.commands import get_controller_name, list_queued_jobs
from qcflow.cluster.slurm.profile import find_builtin_profiles
from qcflow.utils.files import get_file_signature

LOCAL_PROFILE = find_builtin_profiles()["local"]
GPU_POOL_TOML = '[pools.gpu]\ndevice = "gpu"\nmin_atoms = 10\nworkers_per_job = 2\n'
DFT_TIMEOUT_SECONDS = 600  # on a loaded machine, and with Numba's kernels still to compile


@pytest.fixture(scope="module")
def slurm():
    if reason := one_node_slurm.get_unavailable_reason():
        pytest.skip(reason)
    with one_node_slurm.start_slurm():
        yield


@pytest.fixture(autouse=True)
def scratch_directory(slurm, tmp_path, monkeypatch):
    (directory := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(directory))
    monkeypatch.chdir(tmp_path)  # the jobs' working directory, where an injected `touch` would write
    yield directory
    one_node_slurm.cancel_all_jobs()
    for log_path in tmp_path.rglob("*.log"):
        print(f"---- {log_path.name}\n{log_path.read_text()}")


@pytest.fixture
def fake_dft(monkeypatch):
    monkeypatch.setattr("qcflow.cluster.dispatch.COMPUTE_MOLECULE", fake_workflow.ENTRY_POINT)
    module_paths = [fake_workflow.FAKE_GPU_PATH, str(Path(fake_workflow.__file__).parent)]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(module_paths), prepend=os.pathsep)


def run_cli(*arguments, expected_exit_code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == expected_exit_code, result.output
    return result.output


def list_project_jobs(project_directory):
    return list_queued_jobs(get_controller_name(project_directory))


def wait_for_new_checkpoint(project_directory):
    def get_checkpoint_signatures():
        return {get_file_signature(path) for path in project_directory.glob("records/*/*/[!.]*.npz")} - {None}

    initial_signatures = get_checkpoint_signatures()
    wait_until(
        lambda: get_checkpoint_signatures() - initial_signatures or not list_project_jobs(project_directory),
        DFT_TIMEOUT_SECONDS,
    )


def get_listening_addresses(job_id):
    addresses = set()
    for line in run_command("scontrol", "listpids", job_id).splitlines()[1:]:
        with suppress(psutil.NoSuchProcess):  # such as the controller's squeue
            connections = psutil.Process(int(line.split()[0])).net_connections()
            addresses |= {connection.laddr for connection in connections if connection.status == "LISTEN"}
    return addresses


def release_requeued_job(job_id):
    """Start a requeued job in 3 s instead of two minutes. Within the same second, launch can fail."""
    wait_until(lambda: run_command("squeue", "--noheader", "--format=%T", f"--jobs={job_id}") == "PENDING")
    run_command("scontrol", "update", f"JobId={job_id}", "StartTime=now+3")


def test_cancelled_worker_and_requeued_controller_change_no_result(tmp_path, scratch_directory):
    project_directory = tmp_path / 'it\'s 100%j $(touch owned) "λ"'
    molecules = ["c1ccsc1", "c1ccoc1"]
    # Kernels that have just been compiled round differently from those that come from Numba's cache.
    qcflow.run("O", tmp_path / "warm-up", "lambda-stationary")
    controller_id = qcflow.submit(molecules, project_directory, "lambda-stationary", cluster="local")
    wait_for_new_checkpoint(project_directory)  # the starting geometry
    wait_for_new_checkpoint(project_directory)
    (first_worker_id,) = (job.id for job in list_project_jobs(project_directory) if job.pool_name)
    run_command("scancel", first_worker_id)
    wait_until(lambda: first_worker_id not in [job.id for job in list_project_jobs(project_directory)])
    assert "done" not in list(qcflow.results(project_directory).status)

    wait_for_new_checkpoint(project_directory)
    (second_worker_id,) = (job.id for job in list_project_jobs(project_directory) if job.pool_name)
    run_command("scancel", "--batch", "--signal=USR1", controller_id)  # as Slurm does near the time limit
    release_requeued_job(controller_id)
    assert "pending" in list(qcflow.results(project_directory).status)
    wait_until(lambda: not list_project_jobs(project_directory), DFT_TIMEOUT_SECONDS)

    (log_path,) = project_directory.glob(f"slurm/*/worker-{second_worker_id}.log")
    assert log_path.read_text().count("Joined") == 2
    assert "Finished: 2 done." in run_cli("status", project_directory)
    expected = qcflow.run(molecules, tmp_path / "local", "lambda-stationary", workers=1, threads=1)
    pandas.testing.assert_frame_equal(qcflow.results(project_directory), expected, rtol=0, atol=1e-8)
    assert list(project_directory.glob("slurm/*/keys/*")) == list(scratch_directory.glob("qcflow-*")) == []
    assert list(tmp_path.rglob("owned")) == []


def test_pools_receive_expected_molecules_gpus_and_memory(tmp_path, monkeypatch, fake_dft):
    project_directory = tmp_path / "project"
    profile = tmp_path / "mixed.toml"
    profile.write_text(LOCAL_PROFILE.read_text() + GPU_POOL_TOML)
    barrier_faults = dict.fromkeys(["CCC neutral", "CCCC neutral"], "wait for another GPU")
    fake_workflow.set_faults(
        monkeypatch, barrier_faults | {"O hole": "crashes below 3 GB", "N hole": "scf once"}
    )
    assert "Submitted job" in run_cli(
        "submit", "O", "N", "CCC", "CCCC", "-o", project_directory, "--cluster", profile
    )
    wait_until(lambda: not list_project_jobs(project_directory))
    assert list(qcflow.results(project_directory).status) == ["done", "partial", "done", "done"]
    placements = fake_workflow.list_placements(project_directory)
    assert sorted(
        {(placement["gpu"], len(placement["smiles"]) > 1) for placement in placements if placement["gpu"]}
    ) == [
        ("0", True),
        ("1", True),
    ]
    assert [placement["memory_mb"] > 3000 for placement in placements if placement["smiles"] == "O"] == [
        False,
        False,
        True,
        True,
    ]

    run_cli("retry", project_directory, "--cluster", "local")
    wait_until(lambda: not list_project_jobs(project_directory))
    assert set(pandas.read_csv(project_directory / "results.csv").status) == {"done"}


def test_running_submission_is_private_visible_and_cancellable(
    tmp_path, monkeypatch, scratch_directory, fake_dft
):
    project_directory = tmp_path / "project"
    fake_workflow.set_faults(monkeypatch, {"O hole": "hang"})
    # Defaults from the user's shell, which the profile must override.
    for name, value in {"JOB_NAME": "mine", "PARTITION": "absent", "TIMELIMIT": "10"}.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    controller_id = qcflow.submit("O", project_directory, cluster="local")
    wait_until(lambda: "O hole" in fake_workflow.list_calls(project_directory))
    pending_controller_id = qcflow.submit("N", project_directory, cluster="local")
    status = run_cli("status", project_directory)
    assert f"job {controller_id}, running" in status
    assert f"job {pending_controller_id}, pending" in status
    assert "Pool cpu: 1 job running" in status
    assert run_command("squeue", "--noheader", "--format=%l").split() == ["30:00"] * 3

    key_paths = list(project_directory.glob("slurm/*/keys/*"))
    assert [key_path.stat().st_mode & 0o777 for key_path in key_paths] == [0o600, 0o600]
    (worker_id,) = (job.id for job in list_project_jobs(project_directory) if job.pool_name)
    assert [address.ip for address in get_listening_addresses(worker_id)] == ["127.0.0.1"]
    assert len(get_listening_addresses(controller_id)) == len(key_paths)
    assert all(
        any(f"tls://{ip}:{port}" in key_path.read_text() for key_path in key_paths)
        for ip, port in get_listening_addresses(controller_id)
    )

    calculation_process = psutil.Process(fake_workflow.list_placements(project_directory)[0]["pid"])
    assert run_cli("cancel", project_directory) == "Cancelled 3 jobs.\n"
    wait_until(lambda: not list_project_jobs(project_directory))
    assert fake_workflow.has_exited(calculation_process)
    assert list(scratch_directory.glob("qcflow-*")) == []
    assert list(qcflow.results(project_directory).error) == ["", ""]


def test_job_rejected_by_slurm_fails_at_submission(tmp_path):
    (profile := tmp_path / "typo.toml").write_text('[pools.cpu]\npartition = "absent"\n')
    message = run_cli("submit", "O", "-o", tmp_path / "project", "--cluster", profile, expected_exit_code=1)
    assert "cannot submit pool cpu" in message
    assert "partition" in message
    assert not (tmp_path / "project").exists()


def test_workers_without_usable_gpu_end_run_and_report_reason(tmp_path, fake_dft):
    project_directory = tmp_path / "project"
    profile = tmp_path / "gpu.toml"
    profile.write_text(
        'setup = ["export CUDA_VISIBLE_DEVICES="]\n' + LOCAL_PROFILE.read_text() + GPU_POOL_TOML
    )
    qcflow.submit("CCCC", project_directory, cluster=profile)
    wait_until(lambda: not list_project_jobs(project_directory))
    status = run_cli("status", project_directory)
    assert "the workers of pool gpu cannot start" in status
    assert "no usable GPU: CUDA sees no device" in status
    assert list(qcflow.results(project_directory).status) == ["pending"]


def test_one_node_script_requeues_itself(tmp_path, monkeypatch):
    project_directory = tmp_path / "a project"
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    options = ["--parsable", "--cpus-per-task=1", f"--chdir={tmp_path}", "--output=plain.log"]
    run_arguments = ["c1ccoc1", "-o", project_directory, "--recipe", "lambda-stationary"]
    job_id = run_command("sbatch", *options, LOCAL_PROFILE.with_name("one-node.sbatch"), *run_arguments)
    wait_until(lambda: list(project_directory.glob("records/*/*/*.npz")), DFT_TIMEOUT_SECONDS)
    run_command("scancel", "--batch", "--signal=USR1", job_id)
    release_requeued_job(job_id)
    wait_until(lambda: not run_command("squeue", "--noheader"), DFT_TIMEOUT_SECONDS)
    assert "Interrupted." in (tmp_path / "plain.log").read_text()
    assert list(qcflow.results(project_directory).status) == ["done"]


@pytest.mark.slow
def test_workers_of_one_job_share_its_gpu(tmp_path, monkeypatch, fake_dft):
    project_directory = tmp_path / "project"
    profile = tmp_path / "shared.toml"
    gpu_pool_toml = '[pools.gpu]\ndevice = "gpu"\nmin_atoms = 10\nmax_jobs = 1\nworkers_per_gpu = 2\n'
    profile.write_text(LOCAL_PROFILE.read_text() + gpu_pool_toml)
    barrier_faults = dict.fromkeys(["CCC neutral", "CCCC neutral"], "wait for another GPU")
    fake_workflow.set_faults(monkeypatch, barrier_faults | {"CCC hole": "memory failure if shared"})
    run_cli("submit", "CCC", "CCCC", "-o", project_directory, "--cluster", profile)
    wait_until(lambda: not list_project_jobs(project_directory))
    assert list(qcflow.results(project_directory).status) == ["done", "done"]
    placements = fake_workflow.list_placements(project_directory)
    assert len({placement["gpu"] for placement in placements}) == 1
    assert [
        (placement["device_memory_mb"], placement["memory_mb"])
        for placement in placements
        if placement["smiles"] == "CCC"
    ] == [(18_500, 1740)] * 2 + [(None, 3480)] * 2
