"""Selection of a scratch directory: the first candidate that is writable and has free space."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from qcflow.utils.progress import print_warning

_FALLBACK_DIRECTORIES = ("/tmp", "/var/tmp")
_PREFERRED_FREE_BYTES = 10**9  # enough for tensors
_MIN_FREE_BYTES = 10**7  # enough only for the workers' logs and keys


def find_scratch_directory(required_bytes: int = _MIN_FREE_BYTES) -> Path:
    """Return the first candidate with 1 GB and `required_bytes` free, or else the one with the most space.

    Raise `OSError` if no candidate has `required_bytes` free.
    """
    free_bytes = {}
    problems = []
    for directory in _list_candidates():
        try:
            tempfile.TemporaryFile(dir=directory).close()
            free_bytes[directory] = shutil.disk_usage(directory).free
        except OSError as error:
            problems.append(f"{directory} ({error.strerror})")
            continue
        if free_bytes[directory] >= max(required_bytes, _PREFERRED_FREE_BYTES):
            return directory
        problems.append(f"{directory} ({free_bytes[directory] / 1e6:,.0f} MB free)")
    if max(free_bytes.values(), default=0) < required_bytes:
        message = f"no scratch directory has {required_bytes / 1e6:,.0f} MB free: {', '.join(problems)}"
        raise OSError(errno.ENOSPC, f"{message}; set TMPDIR to a directory with enough space")
    return max(free_bytes, key=free_bytes.__getitem__)


def create_scratch_directory() -> Path:
    """Create a private directory, which the caller must remove."""
    parent_directory = find_scratch_directory()
    configured_directory = _list_candidates()[0]
    if parent_directory != configured_directory:
        print_warning(
            f"{configured_directory} is nearly full or not writable; using {parent_directory} instead"
        )
    return Path(tempfile.mkdtemp(prefix="qcflow-", dir=parent_directory))


@contextmanager
def open_scratch_file(size_bytes: int) -> Iterator[IO[bytes]]:
    """Open an unnamed file in a directory with `size_bytes` free. An `OSError` names that directory."""
    directory = find_scratch_directory(size_bytes)
    try:
        with tempfile.TemporaryFile(prefix="qcflow-", dir=directory) as file:
            yield file
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(directory)) from error


def _list_candidates() -> list[Path]:
    # gettempdir() is avoided: it skips an unusable TMPDIR silently and may return the working directory.
    environment_values = map(os.environ.get, ("TMPDIR", "TEMP", "TMP", "SLURM_TMPDIR"))
    directory_names = filter(None, (tempfile.tempdir, *environment_values, *_FALLBACK_DIRECTORIES))
    return list(dict.fromkeys(Path(name).absolute() for name in directory_names))
