import os
import time
from concurrent.futures import Future, ThreadPoolExecutor

import fake_workflow
import numpy as np
import pytest

from qcflow.cluster.base import WorkerLostError, WorkerPool
from qcflow.cluster.dispatch import Dispatcher, MoleculeTask
from qcflow.cluster.local import local_executor, start_local_cluster
from qcflow.cluster.retry_policy import clear_failures
from qcflow.cluster.worker_plan import WorkerPlan
from qcflow.properties.registry import list_missing_parts
from qcflow.recipe import Recipe
from qcflow.resources import Resources
from qcflow.store.records import RecordStore


def create_tasks(project_directory, molecules):
    return [
        MoleculeTask(
            RecordStore(project_directory, Recipe().key, smiles),
            Recipe(),
            len(smiles),
            estimated_core_seconds=len(smiles),
        )
        for smiles in molecules
    ]


def create_pool(executor, memory_mb=2000, min_atoms=0, retry_pool=None):
    return WorkerPool(executor, Resources(memory_mb=memory_mb), 1, 1, min_atoms, retry_pool)


def run_and_collect_failures(executor_or_pools, project_directory, molecules):
    pools = executor_or_pools if isinstance(executor_or_pools, list) else [create_pool(executor_or_pools)]
    batches = Dispatcher(
        pools, create_tasks(project_directory, molecules), fake_workflow.ENTRY_POINT
    ).iter_completed()
    records = [result.record for batch in batches for result in batch]
    assert sorted(record.smiles for record in records) == sorted(molecules)
    assert not any(list_missing_parts(record, Recipe()) for record in records)
    assert not any(pool.remaining_molecule_count for pool in pools)
    return {(record.smiles, part): failure for record in records for part, failure in record.failures.items()}


def test_repeated_worker_crash_fails_only_running_part(tmp_path, monkeypatch):
    project_directory = tmp_path / "project"
    fake_workflow.set_faults(monkeypatch, {"CC hole": "kill", "O neutral": "kill once"})
    with local_executor(workers=1) as executor:
        failures = run_and_collect_failures(executor, project_directory, ["CC", "C", "O", "N"])
    assert list(failures) == [("CC", "hole")]
    assert failures["CC", "hole"].cause == "crash"
    assert "was killed" in failures["CC", "hole"].message
    calls = fake_workflow.list_calls(project_directory)
    assert [calls.count(f"CC {part}") for part in ("neutral", "hole", "electron")] == [1, 2, 1]
    assert calls[0] == "CC neutral"


def test_task_is_resubmitted_after_sigterm(tmp_path, monkeypatch):
    fake_workflow.set_faults(monkeypatch, {"O hole": "terminate once"})
    with local_executor(workers=1) as executor:
        future = executor.submit(
            fake_workflow.compute_fake_record, RecordStore(tmp_path / "project", "key", "O"), Recipe(), None
        )
    assert list_missing_parts(future.result(), Recipe()) == []
    assert fake_workflow.list_calls(tmp_path / "project").count("O hole") == 2


def test_unexpected_exception_fails_only_running_part(tmp_path, monkeypatch):
    fake_workflow.set_faults(monkeypatch, {"C neutral": "bug", "O hole": "memory", "N hole": "full scratch"})
    with ThreadPoolExecutor(1) as executor:
        failures = run_and_collect_failures(executor, tmp_path / "project", ["C", "O", "N", "F"])
    assert {key: (failure.cause, failure.message) for key, failure in failures.items()} == {
        ("C", "neutral"): ("crash", "ZeroDivisionError: a bug"),
        ("O", "hole"): ("memory", "MemoryError: too large"),
        ("N", "hole"): ("memory", "OSError: [Errno 28] No space left on device"),
    }


def test_clear_failures_keeps_results_and_deletes_empty_record(tmp_path, monkeypatch):
    fake_workflow.set_faults(monkeypatch, {"C neutral": "bug", "O hole": "bug"})
    with ThreadPoolExecutor(1) as executor:
        failures = run_and_collect_failures(executor, tmp_path / "project", ["C", "O"])
    record_stores = {smiles: RecordStore(tmp_path / "project", Recipe().key, smiles) for smiles in "CO"}
    for smiles, part in failures:
        clear_failures(record_stores[smiles], [part])
    assert record_stores["C"].load_record() is None
    assert list_missing_parts(record_stores["O"].load_record(), Recipe()) == ["hole"]


def test_full_disk_stops_run_and_fails_no_molecule(tmp_path, monkeypatch):
    fake_workflow.set_faults(monkeypatch, {"C hole": "full disk"})
    with ThreadPoolExecutor(1) as executor, pytest.raises(OSError, match="No space"):
        run_and_collect_failures(executor, tmp_path / "project", ["C"])
    record_store = RecordStore(tmp_path / "project", Recipe().key, "C")
    record = record_store.load_record()
    assert record.failures == {}
    assert list_missing_parts(record, Recipe()) == ["hole", "electron"]
    assert list(record_store.record_path.parent.iterdir()) == [record_store.record_path]


class WorkerLosingExecutor(ThreadPoolExecutor):
    """Fails the first `loss_count` tasks with WorkerLostError, and counts all submissions."""

    def __init__(self, loss_count=0):
        super().__init__(1)
        self.loss_count = loss_count
        self.submitted_count = 0

    def submit(self, task):
        self.submitted_count += 1
        if self.submitted_count > self.loss_count:
            return super().submit(task)
        future = Future()
        future.set_exception(WorkerLostError())
        return future


def test_submitted_task_count_is_bounded(tmp_path):
    tasks = create_tasks(tmp_path / "project", ["C" * length for length in range(1, 11)])
    with WorkerLosingExecutor() as executor:
        next(Dispatcher([create_pool(executor)], tasks, fake_workflow.ENTRY_POINT).iter_completed())
    assert executor.submitted_count == 2


def test_worker_losses_fail_molecule_only_at_retry_limit(tmp_path):
    with WorkerLosingExecutor(loss_count=19) as executor:
        assert run_and_collect_failures(executor, tmp_path / "below-limit", ["C"]) == {}
    with WorkerLosingExecutor(loss_count=1000) as executor:
        assert (
            "longer time limit"
            in run_and_collect_failures(executor, tmp_path / "above-limit", ["C"])["C", "neutral"].message
        )


def test_new_checkpoint_resets_crash_count(tmp_path, monkeypatch):
    fake_workflow.set_faults(monkeypatch, {"C hole": "bug at each of 3 steps"})
    with ThreadPoolExecutor(1) as executor:
        assert run_and_collect_failures(executor, tmp_path / "project", ["C"]) == {}
    assert fake_workflow.list_calls(tmp_path / "project").count("C hole") == 4


def test_watchdog_stops_hang_but_not_slow_progress(tmp_path, monkeypatch):
    fake_workflow.set_faults(monkeypatch, {"C hole": "hang", "O hole": "slow"})
    monkeypatch.setenv("QCFLOW_HANG_HOURS", str(1.2 / 3600))
    with start_local_cluster(WorkerPlan(1, Resources()), preload=["rdkit.Chem"]) as executor:
        failures = run_and_collect_failures(executor, tmp_path / "project", ["C", "O"])
    assert list(failures) == [("C", "hole")]
    assert "hung" in failures["C", "hole"].message


def test_memory_failure_is_retried_once_in_retry_pool(tmp_path, monkeypatch):
    project_directory = tmp_path / "project"
    fake_workflow.set_faults(monkeypatch, {"C hole": "fails below 3 GB", "O neutral": "memory"})
    with ThreadPoolExecutor(1) as executor:
        retry_pool = create_pool(executor, 8000, min_atoms=None)
        failures = run_and_collect_failures(
            [create_pool(executor, retry_pool=retry_pool), retry_pool], project_directory, ["C", "O", "N"]
        )
    assert list(failures) == [("O", "neutral")]
    memory_mb_by_smiles = {
        smiles: [
            placement["memory_mb"]
            for placement in fake_workflow.list_placements(project_directory)
            if placement["smiles"] == smiles
        ]
        for smiles in "CON"
    }
    assert memory_mb_by_smiles == {"C": [2000, 2000, 2000, 8000], "O": [2000, 8000], "N": [2000] * 3}


def test_pools_receive_molecules_by_size_longest_first(tmp_path):
    with ThreadPoolExecutor(1) as small_executor, ThreadPoolExecutor(1) as large_executor:
        pools = [create_pool(small_executor, 1), create_pool(large_executor, 2, min_atoms=3)]
        run_and_collect_failures(pools, tmp_path / "project", ["C", "CCC", "CC", "CCCC"])
    start_order = list(
        dict.fromkeys(
            (placement["memory_mb"], placement["smiles"])
            for placement in fake_workflow.list_placements(tmp_path / "project")
        )
    )
    assert sorted(start_order, key=lambda entry: entry[0]) == [(1, "CC"), (1, "C"), (2, "CCCC"), (2, "CCC")]


@pytest.mark.parametrize(
    ("mtime_offset_seconds", "expected_first_smiles"),
    [(-60, "CC"), (60, "C")],
    ids=["earlier run", "concurrent run"],
)
def test_molecule_of_concurrent_run_is_computed_last(tmp_path, mtime_offset_seconds, expected_first_smiles):
    record_store = RecordStore(tmp_path / "project", Recipe().key, "CC")
    record_store.save_checkpoint({"step": np.array(1)})
    os.utime(record_store.checkpoint_path, (time.time() + mtime_offset_seconds,) * 2)
    with ThreadPoolExecutor(1) as executor:
        run_and_collect_failures(executor, record_store.project_directory, ["CC", "C"])
    assert fake_workflow.list_calls(record_store.project_directory)[0] == f"{expected_first_smiles} neutral"
