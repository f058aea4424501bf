"""Planning, slot assignment and the retry on a whole GPU, with the fake workflow and no GPU library."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import fake_workflow
import pytest
from distributed import Client, LocalCluster
from typer.testing import CliRunner

import qcflow
from qcflow.cli.app import app
from qcflow.cluster import doctor, existing, gpu_pool, isolated_execution, local
from qcflow.cluster.base import WorkerLostError
from qcflow.cluster.gpu_plan import GpuSharing, plan_gpu_workers, split_hardware_for_gpus
from qcflow.cluster.gpus import Gpu
from qcflow.cluster.hardware import Hardware
from qcflow.cluster.task import TaskAttempt
from qcflow.errors import InputError
from qcflow.recipe import Recipe
from qcflow.resources import Resources

LARGE_GPU = Gpu("2", "FakeGPU", 80_000)
SMALL_GPU = Gpu("3", "FakeGPU", 16_000)
HOST = Hardware(16, 128_000)


@pytest.fixture(autouse=True)
def fake_node(monkeypatch):
    fake_workflow.patch_runner_in_process(monkeypatch)
    for module in (doctor, existing, isolated_execution, local):
        monkeypatch.setattr(module, "find_usable_gpus", lambda: [LARGE_GPU])
    for module in (doctor, existing, gpu_pool, local):
        monkeypatch.setattr(module, "detect_hardware", lambda: HOST)


@pytest.fixture
def in_process_workers(monkeypatch):
    subprocess_pool = SimpleNamespace(run_task=lambda attempt: attempt(), close=lambda: None)
    monkeypatch.setattr(gpu_pool, "SubprocessPool", lambda thread_count, gpu_id: subprocess_pool)


def list_budgets(project_directory, smiles):
    placements = fake_workflow.list_placements(project_directory)
    return [placement["device_memory_mb"] for placement in placements if placement["smiles"] == smiles]


@pytest.mark.parametrize(
    ("hardware", "gpus", "atom_counts", "options", "expected_workers_and_threads"),
    [
        (HOST, [LARGE_GPU], [40] * 100, {}, (16, 1)),
        (Hardware(64, 512_000), [LARGE_GPU], [30] * 100, {}, (16, 4)),
        (Hardware(4, 128_000), [LARGE_GPU], [40] * 100, {}, (4, 1)),
        (Hardware(16, 16_000), [LARGE_GPU], [40] * 100, {}, (4, 4)),
        (HOST, [SMALL_GPU], [40] * 100, {}, (3, 5)),
        (HOST, [LARGE_GPU], [70] * 100, {}, (8, 2)),
        (HOST, [LARGE_GPU], [150] * 100, {}, (1, 16)),
        (HOST, [LARGE_GPU], [40] * 2, {}, (2, 8)),
        (HOST, [LARGE_GPU, SMALL_GPU], [40] * 100, {}, (6, 2)),
        (HOST, [Gpu("0", "exclusive mode", 0)], [40] * 100, {"workers_per_gpu": 4}, (1, 16)),
        (HOST, [LARGE_GPU], [40] * 100, {"thread_count": 4}, (4, 4)),
        (HOST, [LARGE_GPU], [150] * 100, {"workers_per_gpu": 4}, (4, 4)),
        (HOST, [LARGE_GPU], [40] * 100, {"max_workers": 8}, (1, 16)),
        (HOST, [LARGE_GPU], [40] * 100, {"max_workers": 2, "workers_per_gpu": 8}, (2, 8)),
    ],
)
def test_plan_fits_host_and_gpu(hardware, gpus, atom_counts, options, expected_workers_and_threads):
    plan = plan_gpu_workers(hardware, gpus, atom_counts, "3-21g*", **options)
    assert (plan.worker_count, plan.resources.threads) == expected_workers_and_threads
    assert plan.worker_count * plan.resources.memory_mb <= hardware.memory_mb
    for gpu in gpus:
        budget_mb = plan.sharing.get_budget_mb(gpu, 1)
        assert budget_mb is None or 0 < budget_mb * plan.sharing.workers_per_gpu < gpu.shareable_memory_mb


@pytest.mark.parametrize(
    ("gpu_molecule_count", "cpu_molecule_count", "expected_core_counts"),
    [(100, 2, [14, 2]), (100, 100, [8, 8]), (1, 100, [4, 12])],
)
def test_cores_are_split_by_molecule_counts(gpu_molecule_count, cpu_molecule_count, expected_core_counts):
    gpu_and_cpu_hardware = split_hardware_for_gpus(HOST, 1, gpu_molecule_count, cpu_molecule_count)
    assert [hardware.core_count for hardware in gpu_and_cpu_hardware] == expected_core_counts


@pytest.mark.parametrize(
    ("atom_count", "basis", "slot_memory_mb", "expected_slot_count"),
    [
        (40, "3-21g*", 8000, 1),
        (40, "3-21g*", 1000, 3),
        (40, "def2-svp", 8000, 2),
        (70, "3-21g*", 8000, 2),
        (150, "3-21g*", 8000, 16),
    ],
)
def test_large_molecule_occupies_several_slots(atom_count, basis, slot_memory_mb, expected_slot_count):
    resources = Resources(memory_mb=slot_memory_mb)
    assert GpuSharing(16).count_required_slots(LARGE_GPU, resources, atom_count, basis) == expected_slot_count


def test_large_molecule_waits_for_whole_gpu_and_is_not_starved(monkeypatch):
    events = []
    finish_events = {atom_count: threading.Event() for atom_count in (30, 31, 150, 32)}

    def run_task(attempt):
        events.append(attempt.atom_count)
        assert finish_events[attempt.atom_count].wait(30)
        return attempt.resources

    subprocess_pool = SimpleNamespace(run_task=run_task, close=lambda: events.append("close"))
    monkeypatch.setattr(gpu_pool, "SubprocessPool", lambda thread_count, gpu_id: subprocess_pool)
    pool = gpu_pool.GpuWorkerPool([LARGE_GPU], Resources(1, 5000, "gpu"), GpuSharing(4))
    create_attempt = partial(TaskAttempt, "", None, Recipe(), Resources(), 60)
    futures = {}
    with ThreadPoolExecutor(4) as executor, closing(pool):
        for atom_count in finish_events:
            futures[atom_count] = executor.submit(pool.run_task, create_attempt(atom_count=atom_count))
            fake_workflow.wait_until(lambda: len(events) + len(pool._pending_requests) == len(futures))
        assert events == [30, 31]
        for finish_event in finish_events.values():
            finish_event.set()
        assert futures[32].result() == Resources(1, 5000, "gpu", 18_500)
        assert futures[150].result() == Resources(4, 20_000, "gpu", None)
        # Idle workers exit first, since they keep their device memory.
        assert events == [30, 31, "close", "close", 150, "close", 32]
    with pytest.raises(WorkerLostError):
        pool.run_task(create_attempt())


def test_failure_on_shared_gpu_is_retried_on_whole_gpu(tmp_path, monkeypatch, in_process_workers):
    faults = {
        "O hole": "memory failure if shared",
        "N hole": "bug if shared",
        "C hole": "memory failure",
        "F hole": "scf",
    }
    fake_workflow.set_faults(monkeypatch, faults)
    table = qcflow.run(["O", "N", "C", "F"], tmp_path / "p", device="gpu", quiet=True)
    assert list(table.status) == ["done", "done", "partial", "partial"]
    assert table.error[2] == "hole: too large"
    for smiles in "ONC":
        assert list_budgets(tmp_path / "p", smiles) == [18_500, 18_500, None, None]
    assert list_budgets(tmp_path / "p", "F") == [18_500] * 3


def test_workers_per_gpu_option_starts_concurrent_processes_on_one_gpu(tmp_path, monkeypatch):
    faults = dict.fromkeys(["O neutral", "N neutral"], "wait for another GPU") | {"O hole": "kill if shared"}
    fake_workflow.set_faults(monkeypatch, faults)
    arguments = ["run", "O", "N", "-o", str(tmp_path / "p"), "--device", "gpu", "--workers-per-gpu", "2"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0
    assert "2 workers share each GPU, with 38.5 GB" in " ".join(result.output.split())
    assert {placement["gpu"] for placement in fake_workflow.list_placements(tmp_path / "p")} == {"2"}
    assert list_budgets(tmp_path / "p", "O") == [38_500, 38_500, None, None]


def test_task_slots_of_existing_cluster_share_gpu(tmp_path, monkeypatch, in_process_workers):
    fake_workflow.set_faults(monkeypatch, {"O hole": "memory if shared"})
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
    with (
        LocalCluster(
            n_workers=1, threads_per_worker=4, processes=False, protocol="tcp", **settings
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        for workers_per_gpu, expected_budget_mb in ((None, 18_500), (2, 38_500)):
            project_directory = tmp_path / str(workers_per_gpu)
            table = qcflow.run(
                "O", project_directory, device="gpu", scheduler=client, workers_per_gpu=workers_per_gpu
            )
            assert list(table.status) == ["done"]
            assert list_budgets(project_directory, "O") == [expected_budget_mb] * 2 + [None] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers_per_gpu": 0}, "workers_per_gpu must be an integer"),
        ({"workers_per_gpu": 2, "device": "cpu"}, "needs device 'gpu'"),
        ({"workers_per_gpu": 2, "workers": 3, "device": "gpu"}, "one GPU per 2 workers"),
    ],
)
def test_invalid_workers_per_gpu_raises_input_error(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        qcflow.run("O", tmp_path / "p", **options)


def test_doctor_shows_gpu_plans():
    diagnostics = doctor.collect_diagnostics()
    assert "16 workers share each GPU, with 3.5 GB" in diagnostics["gpu, 40 atoms"]
    assert "its own GPU" in diagnostics["gpu, 150 atoms"]
