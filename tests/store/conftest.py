import fake_workflow
import pytest
from typer.testing import CliRunner

from qcflow.cli import app
from qcflow.store.rows import InputRow


@pytest.fixture
def row_factory():
    def build_accepted_row(row_id, smiles, **extra):
        return InputRow("list.csv", 2, row_id, smiles, extra, None, smiles, 5, None)

    return build_accepted_row


@pytest.fixture
def invoke_cli(tmp_path, monkeypatch):
    """A function that runs a command line in `tmp_path` with the fake workflow, and returns its output."""
    monkeypatch.chdir(tmp_path)
    fake_workflow.patch_runner_in_process(monkeypatch)

    def invoke_command(command, expected_code=0):
        result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
        assert result.exit_code == expected_code, result.output
        return result.output

    return invoke_command
