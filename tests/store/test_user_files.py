"""Commands preserve user files, edits, modes and symbolic links, and disk errors name the path."""

import errno
import os
import resource
import shutil
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

import qcflow
from qcflow.utils import scratch

EXPORT_NAMES = [
    f"out.{suffix}" for suffix in ("csv", "parquet", "extxyz", "xyz", "sdf", "db", "jsonl", "jsonl.gz")
]
COMMANDS = {name: f"export p {name}" for name in EXPORT_NAMES} | {"out.html": "report p -o out.html"}
RESULTS_PATH = Path("p/results.csv")


@pytest.fixture(autouse=True)
def project(invoke_cli):
    invoke_cli("run O -o p")


@contextmanager
def limit_file_size(size_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", COMMANDS)
def test_only_unedited_output_is_replaced(invoke_cli, name):
    path = Path(name)
    command = COMMANDS[name]
    path.write_text("id,smiles,measured\nA,O,1.5\n")
    assert "--overwrite" in invoke_cli(command, 2)
    assert path.read_text() == "id,smiles,measured\nA,O,1.5\n"

    invoke_cli(f"{command} --overwrite")
    first_content = path.read_bytes()
    invoke_cli("run N -o p")
    invoke_cli(command)
    assert path.read_bytes() != first_content

    path.write_bytes(edited_content := path.read_bytes() + b"note")
    invoke_cli(command, 2)
    assert path.read_bytes() == edited_content
    assert not list(Path().glob(".tmp-*"))


@pytest.mark.parametrize("command", ["run O -o p", "run N -o p", "retry p", "import d.jsonl -o p"])
def test_edited_results_file_is_backed_up(invoke_cli, command):
    invoke_cli("export p d.jsonl")
    header, row = RESULTS_PATH.read_text().splitlines()
    RESULTS_PATH.write_text(edited_content := f"{header},verdict\n{row},promising\n")
    output = invoke_cli(command)
    invoke_cli("run C -o p")
    [backup_path] = Path("p/backup").iterdir()
    assert backup_path.read_text() == edited_content
    assert backup_path.name in output


def test_unedited_results_file_is_not_backed_up(invoke_cli):
    shutil.copytree("p", "copy")
    for smiles in ("N", "C"):
        invoke_cli(f"run {smiles} -o copy")
    assert not Path("copy/backup").exists()
    assert len(list(Path("copy/.checksums/results.csv").iterdir())) == 1


@pytest.mark.parametrize("name", ["p/results.csv", "out.csv", "out.db", "out.html"])
def test_mode_and_symbolic_link_are_kept(invoke_cli, name):
    command = COMMANDS.get(name, "status p")
    invoke_cli(command)
    target_path = Path(name).rename("target")
    target_path.chmod(0o640)
    Path(name).symlink_to(target_path.absolute())
    first_content = target_path.read_bytes()
    invoke_cli("run N -o p")
    invoke_cli(command)
    assert Path(name).is_symlink()
    assert stat.S_IMODE(target_path.stat().st_mode) == 0o640
    assert target_path.read_bytes() != first_content


def test_hidden_user_file_is_not_removed_as_temporary(invoke_cli):
    Path("p/.tmp-notes").touch()
    os.utime("p/.tmp-notes", (0, 0))
    invoke_cli("run N -o p")
    assert Path("p/.tmp-notes").exists()


@pytest.mark.parametrize("name", COMMANDS)
def test_failed_write_names_output_and_leaves_no_file(name):
    write_output = qcflow.write_report if name.endswith(".html") else qcflow.export
    write_output("p", f"first-{name}")  # imports modules, whose bytecode the limit would truncate
    with pytest.raises(OSError, match=f": '{name}'"), limit_file_size(100):
        write_output("p", name)
    assert not [*Path().glob(".tmp-*"), *Path().glob(name)]


def test_read_only_disk_error_names_output_path(invoke_cli, monkeypatch):
    def raise_read_only_error(path, *args, **kwargs):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    monkeypatch.setattr(Path, "touch", raise_read_only_error)
    monkeypatch.setattr(Path, "unlink", raise_read_only_error)
    assert invoke_cli("export p out.db", 1) == "Error: Read-only file system: out.db\n"


def test_full_or_unusable_scratch_directories_are_skipped_and_named(tmp_path, monkeypatch, capsys):
    free_bytes = {tmp_path / "full": 10**6, tmp_path / "available": 10**8}
    for directory in free_bytes:
        directory.mkdir()
    for variable in ("TEMP", "TMP", "SLURM_TMPDIR"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "full"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(scratch, "_FALLBACK_DIRECTORIES", (tmp_path / "absent", tmp_path / "available"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free_bytes[path]))
    assert scratch.create_scratch_directory().parent == tmp_path / "available"
    assert f"{tmp_path / 'full'} is nearly full" in capsys.readouterr().err
    with pytest.raises(OSError, match=r"full \(1 MB free\).*absent \(No such.*available \(100 MB free\)"):
        scratch.find_scratch_directory(10**9)


def test_report_without_checksum_is_backed_up(invoke_cli):
    invoke_cli("run CCO -o reported")
    content = "<title>reported · qcflow report</title><p>My notes</p>".encode()
    Path("page.html").write_bytes(content)
    invoke_cli("report reported -o page.html")
    invoke_cli("report reported -o page.html")
    assert [path.read_bytes() for path in Path("backup").iterdir()] == [content]
