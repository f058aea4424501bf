import os
import tempfile

import fake_workflow
import psutil
import pytest
from distributed import Client, LocalCluster

import qcflow
from qcflow.cluster.isolated_execution import run_in_subprocess
from qcflow.errors import InputError, QcflowError
from qcflow.resources import Resources


@pytest.fixture(scope="module")
def client():
    settings = {
        "host": "127.0.0.1",
        "protocol": "tcp",
        "dashboard_address": "127.0.0.1:0",
        "memory_limit": "6GB",
    }
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **settings) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.parametrize("scheduler_kind", ["client", "address"])
def test_run_survives_crashes_and_leaves_cluster_unchanged(client, scheduler_kind, tmp_path, monkeypatch):
    fake_workflow.patch_runner_in_process(monkeypatch)
    faults = (
        {"O hole": "kill", "N hole": "terminate once"} if scheduler_kind == "client" else {"O hole": "scf"}
    )
    fake_workflow.set_faults(monkeypatch, faults)
    (scratch_directory := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch_directory))
    expected_workers = client.nthreads()
    expected_children = psutil.Process().children()
    scheduler = client if scheduler_kind == "client" else client.scheduler.address
    table = qcflow.run(["O", "N"], tmp_path / "p", scheduler=scheduler, quiet=True)
    assert list(table.status) == ["partial", "done"]
    assert ("was killed" in table.error[0]) == (scheduler_kind == "client")
    assert {placement["memory_mb"] for placement in fake_workflow.list_placements(tmp_path / "p")} == {5100}
    assert (client.nthreads(), psutil.Process().children()) == (expected_workers, expected_children)
    assert list(scratch_directory.iterdir()) == []
    assert client.submit(abs, -1).result() == 1


def test_inaccessible_project_raises_error(tmp_path):
    with pytest.raises(QcflowError, match="shared file system"):
        run_in_subprocess(tmp_path, Resources(), os.getpid)


def test_invalid_scheduler_address_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="cannot use the Dask scheduler at nonsense://"):
        qcflow.run("O", tmp_path / "p", scheduler="nonsense://127.0.0.1:1", quiet=True)
