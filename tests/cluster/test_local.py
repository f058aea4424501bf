import asyncio
import os
import ssl
import tempfile
from pathlib import Path
from unittest import mock

import dask.config
import fake_workflow
import psutil
import pytest
from distributed import get_worker
from distributed.comm import connect

from qcflow.cluster.dask_runtime.tls import generate_credentials
from qcflow.cluster.local import local_executor, start_local_cluster
from qcflow.cluster.worker_plan import WorkerPlan
from qcflow.errors import QcflowError
from qcflow.resources import Resources


def get_listening_addresses(processes):
    sockets = (socket for process in processes for socket in process.net_connections())
    return {f"tls://{socket.laddr.ip}:{socket.laddr.port}" for socket in sockets if socket.status == "LISTEN"}


def list_process_tree():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


@pytest.fixture(scope="class")
def initial_addresses():
    return get_listening_addresses(list_process_tree())


@pytest.fixture(scope="class")
def executor(initial_addresses):
    # If these settings took effect, 0.5 s without a heartbeat would count as a lost worker.
    with (
        dask.config.set({"distributed.scheduler.worker-ttl": "200ms"}),
        mock.patch("distributed.scheduler.heartbeat_interval", return_value=0.05),
        local_executor(workers=1, threads=3) as executor,
    ):
        yield executor


class TestRunningCluster:
    @pytest.fixture
    def addresses(self, executor):
        return executor.submit(lambda: {get_worker().address, get_worker().scheduler.address}).result()

    def test_executor_supports_map_submit_and_exceptions(self, executor):
        assert list(executor.map(abs, iter([-2, -2, 1]))) == [2, 2, 1]
        assert executor.submit(dict, key=(len, "text"), workers=1).result() == {
            "key": (len, "text"),
            "workers": 1,
        }
        with pytest.raises(ZeroDivisionError):
            executor.submit(divmod, 1, 0).result()

    def test_thread_variables_are_set_and_scratch_is_private(self, executor):
        environment = executor.submit(lambda: dict(os.environ)).result()
        assert environment["OMP_NUM_THREADS"] == environment["OPENBLAS_NUM_THREADS"] == "3"
        assert Path(environment["PYSCF_TMPDIR"]).parent.stat().st_mode & 0o077 == 0
        assert not any("PRIVATE KEY" in value for value in environment.values())

    def test_only_two_tls_ports_listen_on_loopback(self, addresses, initial_addresses):
        assert get_listening_addresses(list_process_tree()) - initial_addresses == addresses
        assert all(address.startswith("tls://127.0.0.1:") for address in addresses)

    @pytest.mark.parametrize("credentials", ["none", "another cluster's"])
    def test_client_without_cluster_credentials_is_refused(self, addresses, credentials):
        context = ssl.create_default_context()
        if credentials != "none":
            context = generate_credentials().to_security().get_connection_args("client")["ssl_context"]
        # The client verifies nothing, so any refusal comes from the cluster.
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        for address in addresses:
            with pytest.raises(OSError):
                asyncio.run(connect(address, timeout=5, ssl_context=context))

    def test_worker_survives_native_code_holding_gil(self, executor):
        pid = executor.submit(os.getpid).result()
        assert executor.submit(fake_workflow.hold_gil, 1).result() == pid


def test_context_exit_waits_for_tasks_and_releases_resources(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    initial_processes = set(list_process_tree())
    expected_addresses = get_listening_addresses(list_process_tree())
    with local_executor(workers=1) as executor:
        future = executor.submit(lambda: tempfile.mkstemp()[1])
    assert Path(future.result()).is_relative_to(tmp_path)
    assert list(tmp_path.iterdir()) == []
    assert set(list_process_tree()) <= initial_processes
    assert get_listening_addresses(list_process_tree()) == expected_addresses
    assert capfd.readouterr() == ("", "")


def test_crash_does_not_fail_queued_task():
    with local_executor(workers=1) as executor:
        crashing_future = executor.submit(os._exit, 7)
        queued_future = executor.submit(abs, -1)
    assert str(crashing_future.exception()) == "the worker exited with code 7"
    assert queued_future.result() == 1


def test_worker_startup_failure_raises_error():
    cluster = start_local_cluster(WorkerPlan(1, Resources()), preload=["no_such_module"])
    with pytest.raises(QcflowError, match=r"cannot start.*no_such_module"), cluster as executor:
        executor.submit(abs, 1).result()
