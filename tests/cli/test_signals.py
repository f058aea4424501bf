import json
import os
import signal
import subprocess
import sys

import fake_workflow
import psutil
import pytest

import qcflow

MAIN_SCRIPT = f"""
from qcflow.cluster import dispatch
dispatch.COMPUTE_MOLECULE = {fake_workflow.ENTRY_POINT!r}
from qcflow.cli import main
main()
"""


@pytest.mark.parametrize(
    "stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda stop_signal: stop_signal.name
)
def test_signal_leaves_no_process_scratch_file_or_failure(tmp_path, stop_signal):
    project_directory = tmp_path / "project"
    scratch_directory = tmp_path / "scratch"
    scratch_directory.mkdir()
    environment = os.environ | {
        "FAKE_WORKFLOW_FAULTS": json.dumps({"O electron": "hang"}),
        "TMPDIR": str(scratch_directory),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-c", MAIN_SCRIPT, "run", "CC", "O", "-o", project_directory, "--workers", "1"]
    with subprocess.Popen(
        command, env=environment, stderr=subprocess.PIPE, text=True, process_group=0
    ) as process:
        try:
            fake_workflow.wait_until(
                lambda: (
                    "O electron" in fake_workflow.list_calls(project_directory) or process.poll() is not None
                )
            )
            children = psutil.Process(process.pid).children(recursive=True)
            os.killpg(process.pid, stop_signal)  # to the process group, as a terminal does
            stderr = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert children
    if stop_signal == signal.SIGKILL:
        fake_workflow.wait_until(lambda: all(map(fake_workflow.has_exited, children)))
    else:
        assert (process.returncode, stderr.splitlines()[-1]) == (130, "Interrupted.")
        assert "Traceback" not in stderr
        assert all(map(fake_workflow.has_exited, children))
        assert (project_directory / "results.csv").read_bytes() == qcflow.export(
            project_directory, tmp_path / "now.csv"
        ).read_bytes()
    assert list(scratch_directory.iterdir()) == []
    table = qcflow.results(project_directory)
    assert list(table.status) == ["done", "pending"]
    assert table.lambda_h_ev.notna().all()
