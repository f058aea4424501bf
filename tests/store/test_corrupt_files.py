"""Recovery from a corrupt project file, which must not affect the other files."""

from pathlib import Path

import fake_workflow
import pytest

import qcflow
from qcflow.recipe import load_recipe
from qcflow.store.records import RecordStore

READ_ONLY_COMMANDS = ("status p", "export p out.csv", "export p out.jsonl", "export p out.sdf", "report p")


@pytest.fixture(autouse=True)
def project(invoke_cli):
    invoke_cli("run O N -o p")


def read_backups():
    return {path.read_bytes() for path in Path("p/backup").rglob("*") if path.is_file()}


@pytest.mark.parametrize("content", [b"", b'{"format_version":1,"smi', b"\0" * 50, b"[]", b"\xff\xfe\xfd"])
def test_corrupt_record_is_pending_then_backed_up_and_recomputed(invoke_cli, content):
    expected_results = Path("p/results.csv").read_bytes()
    RecordStore(Path("p"), load_recipe().key, "N").record_path.write_bytes(content)
    assert qcflow.status("p").set_index("status").rows.to_dict() == {"done": 1, "pending": 1}
    for command in READ_ONLY_COMMANDS:
        assert "is corrupt" in invoke_cli(command)
    invoke_cli("run O N -o p")
    assert fake_workflow.list_calls(Path("p"))[6:] == ["N neutral", "N hole", "N electron"]
    assert read_backups() == {content}
    assert Path("p/results.csv").read_bytes() == expected_results


@pytest.mark.parametrize("content", [None, b"", b'{"format": "qcfl'])
def test_missing_or_corrupt_index_is_rebuilt(invoke_cli, content):
    index_path = Path("p/project.json")
    expected_index = index_path.read_bytes()
    index_path.unlink()
    if content is not None:
        index_path.write_bytes(content)
    for command in READ_ONLY_COMMANDS:
        invoke_cli(command)
    assert "Nothing to compute" in invoke_cli("run O N -o p")
    assert index_path.read_bytes() == expected_index
    assert read_backups() == {content} - {None}


@pytest.mark.parametrize("has_other_list", [False, True])
def test_corrupt_input_log_entry_is_restored_by_rerunning_list(invoke_cli, has_other_list):
    [list_path] = Path("p/lists").iterdir()
    if has_other_list:
        invoke_cli("run C -o p")
    earlier_results = Path("p/results.csv").read_bytes()
    list_path.write_text("{")
    assert f"{list_path.name} is corrupt" in invoke_cli(
        "status p --recipe lambda", 0 if has_other_list else 2
    )
    assert "Nothing to compute" in invoke_cli("run O N -o p")
    assert list(qcflow.results("p").status) == ["done"] * (2 + has_other_list)
    assert read_backups() == {b"{", earlier_results}
