"""Backups of the project files that qcflow replaces but cannot regenerate."""

import hashlib
import shutil
from pathlib import Path

from qcflow.utils.files import replace_atomically

BACKUP_DIRECTORY = "backup"


def back_up_file(project_directory: Path, path: Path) -> Path:
    """Copy `path` to the same relative path under `backup/`, and return the copy's path.

    The name includes a hash of the content, so neither a later copy nor a concurrent run overwrites another.
    """
    content = path.read_bytes()
    file_name = f"{path.stem}.{hashlib.sha256(content).hexdigest()[:12]}{path.suffix}"
    backup_path = (project_directory / BACKUP_DIRECTORY / path.relative_to(project_directory)).with_name(
        file_name
    )
    with replace_atomically(backup_path) as temporary_path:
        temporary_path.write_bytes(content)
        shutil.copymode(path, temporary_path)
    return backup_path


def move_to_backup(project_directory: Path, path: Path) -> Path:
    backup_path = back_up_file(project_directory, path)
    path.unlink(missing_ok=True)
    return backup_path
