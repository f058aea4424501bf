import os
import subprocess
import sys

import fake_workflow
import pandas

import qcflow


def test_check_returns_verdict_per_row():
    table = qcflow.check(["CCO", "OCC", "[CH3]"])
    assert list(table.verdict) == ["accepted", "duplicate", "rejected"]
    assert (table.atoms[0], table.duplicate_of[1]) == (9, 1)
    assert "radical" in table.reason[2]


def test_run_status_and_retry_return_tables(tmp_path, monkeypatch, capsys):
    fake_workflow.patch_runner_in_process(monkeypatch)
    fake_workflow.set_faults(monkeypatch, {"N hole": "scf once"})
    project_directory = str(tmp_path / "project")
    molecules = pandas.DataFrame({"name": ["water", "ammonia"], "smiles": ["O", "N"], "pce": [1.5, None]})
    table = qcflow.run(molecules, project_directory, quiet=True)
    pandas.testing.assert_frame_equal(table, qcflow.results(project_directory))
    assert (list(table.id), table.pce[0]) == (["water", "ammonia"], 1.5)
    assert qcflow.status(project_directory).to_numpy().tolist() == [["done", "", 1], ["partial", "scf", 1]]
    assert list(qcflow.retry(project_directory, cause="scf", quiet=True).status) == ["done", "done"]
    assert capsys.readouterr() == ("", "")


# No `__main__` guard, and inside a running event loop, as in a notebook.
SCRIPT = f"""
import asyncio, sys
import qcflow
from qcflow.cluster import dispatch
dispatch.COMPUTE_MOLECULE = {fake_workflow.ENTRY_POINT!r}

async def run_cell():
    print(*qcflow.run("O", "project", quiet=True).status)

print("started")
asyncio.run(run_cell())
"""


def test_run_works_in_unguarded_script_inside_event_loop(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "script.py"]
    result = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
    )
    assert (result.stdout, result.stderr) == ("started\ndone\n", "")
