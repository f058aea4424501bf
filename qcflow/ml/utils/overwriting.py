"""Replacing and removing output files without losing content that qcflow did not write."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qcflow.ml.utils.cache_root import get_cache_root
from qcflow.store.backup import back_up_file
from qcflow.store.checksums import ChecksumRegistry, compute_checksum
from qcflow.utils.files import replace_atomically
from qcflow.utils.progress import print_warning


@contextmanager
def replace_output(path: Path, keep_backup: bool = True) -> Iterator[Path]:
    """Replace `path` atomically, first copying a file that the user created or edited to `backup/`."""
    with replace_atomically(path) as temporary_path:
        yield temporary_path
        checksum = compute_checksum(temporary_path)
        previous_checksum = compute_checksum(path)
        if keep_backup and previous_checksum != checksum:
            _back_up_if_unregistered(path, previous_checksum)
        if checksum:
            _get_registry(path).add_checksum(checksum)
    if previous_checksum and previous_checksum != checksum:
        with suppress(OSError):
            _get_registry(path).discard_checksum(previous_checksum)


def remove_output(path: Path) -> None:
    _back_up_if_unregistered(path, compute_checksum(path))
    path.unlink(missing_ok=True)


def _back_up_if_unregistered(path: Path, checksum: str | None) -> None:
    if checksum and checksum not in _get_registry(path):
        backup_path = back_up_file(path.parent, path)
        print_warning(f"{path} may hold your own data or edits, so it was copied to {backup_path}")


def _get_registry(path: Path) -> ChecksumRegistry:
    """Return the registry of the checksums that qcflow has written to `path`.

    It is in the user's cache, to keep the output directory clean. Losing it only causes a needless backup.
    """
    return ChecksumRegistry(get_cache_root(), hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32])
