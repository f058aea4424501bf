"""Atomic file writes, and file signatures that detect a change without reading the content."""

import hashlib
import os
import stat
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# The inode, the modification time in ns and the size in bytes; None if the file does not exist.
FileSignature = tuple[int, int, int] | None

_TEMPORARY_PREFIX = ".tmp-"
# Far longer than any write, and than the clock skew between nodes.
_MAX_TEMPORARY_FILE_AGE_SECONDS = 3600


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, then sync that file to disk and rename it to `path`.

    A symbolic link is followed, and an existing file's mode and group are kept. An `OSError` names `path`.
    """
    target_path = Path(os.path.realpath(path)) if path.is_symlink() else path
    target_path.parent.mkdir(parents=True, exist_ok=True)
    # Keep the suffix, from which some writers infer the file format.
    temporary_path = target_path.with_name(f"{_TEMPORARY_PREFIX}{uuid.uuid4().hex}{path.suffix}")
    try:
        previous_stat = None
        with suppress(FileNotFoundError):
            previous_stat = target_path.stat()
        # Created here, so that a read-only directory raises OSError whichever library writes the file.
        temporary_path.touch(mode=0o600 if previous_stat else 0o666)
        yield temporary_path
        with temporary_path.open("rb") as file:
            if previous_stat:
                _copy_permissions(previous_stat, file.fileno())
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    except OSError as error:
        if error.errno and (error.filename is None or str(error.filename) == str(temporary_path)):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_atomically(path: Path, content: bytes | memoryview | str) -> None:
    """Replace `path` with `content` atomically. Text is written as UTF-8."""
    with replace_atomically(path) as temporary_path:
        if isinstance(content, str):
            temporary_path.write_text(content, "utf-8")
        else:
            temporary_path.write_bytes(content)


def write_if_changed(path: Path, content: bytes) -> bool:
    if path.is_file() and path.read_bytes() == content:
        return False
    write_atomically(path, content)
    return True


def remove_stale_temporary_files(directory: Path, *, may_contain_user_files: bool = False) -> None:
    """Remove old temporary files. With `may_contain_user_files`, a name must also contain a UUID."""
    pattern = _TEMPORARY_PREFIX + "[0-9a-f]" * (32 if may_contain_user_files else 0) + "*"
    for temporary_path in directory.glob(pattern):
        with suppress(FileNotFoundError):
            if time.time() - temporary_path.stat().st_mtime > _MAX_TEMPORARY_FILE_AGE_SECONDS:
                temporary_path.unlink()


def _copy_permissions(source_stat: os.stat_result, file_descriptor: int) -> None:
    with suppress(OSError):  # the user is not in the group, or the file system has no groups
        os.fchown(file_descriptor, -1, source_stat.st_gid)
    with suppress(PermissionError):  # FAT and some SMB mounts have no modes
        os.fchmod(file_descriptor, stat.S_IMODE(source_stat.st_mode))


def get_file_signature(path: Path | os.DirEntry[str]) -> FileSignature:
    try:
        file_stat = path.stat()
    except FileNotFoundError:
        return None
    return file_stat.st_ino, file_stat.st_mtime_ns, file_stat.st_size


def refresh_directory_cache(directory: Path) -> None:
    """Open `directory`; until then, an NFS client may not see a file that another node has just created."""
    with suppress(FileNotFoundError):
        os.close(os.open(directory, os.O_RDONLY))


def collect_record_signatures(records_directory: Path) -> set[FileSignature]:
    """Return the signature of each record file. A directory's mtime would not reveal a truncated file."""
    signatures: set[FileSignature] = set()
    for shard_directory in records_directory.glob("[0-9a-f][0-9a-f]"):
        refresh_directory_cache(shard_directory)
        with os.scandir(shard_directory) as entries:
            signatures.update(
                get_file_signature(entry)
                for entry in entries
                if entry.name.endswith(".json") and entry.name[0] != "."
            )
    return signatures - {None}


def hash_file_signatures(signatures: set[FileSignature]) -> str:
    return hashlib.sha256(repr(sorted(filter(None, signatures))).encode()).hexdigest()[:16]
