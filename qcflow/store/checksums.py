"""Checksums of the files that qcflow wrote, to distinguish them from user files and edited files."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_CHECKSUM_DIRECTORY = ".checksums"


@dataclass(frozen=True)
class ChecksumRegistry:
    """A set of checksums, stored as one empty file each so that concurrent runs need no lock."""

    project_directory: Path
    name: str

    def __contains__(self, checksum: str) -> bool:
        return self._get_path(checksum).exists()

    def add_checksum(self, checksum: str) -> None:
        # A read-only project can still be exported; its export then counts as a user's file.
        with suppress(OSError):
            if checksum not in self:
                self._get_path(checksum).parent.mkdir(parents=True, exist_ok=True)
                self._get_path(checksum).touch()

    def discard_checksum(self, checksum: str) -> None:
        self._get_path(checksum).unlink(missing_ok=True)

    def _get_path(self, checksum: str) -> Path:
        return self.project_directory / _CHECKSUM_DIRECTORY / self.name / checksum


def compute_checksum(path: Path) -> str | None:
    """Return the SHA-256 of a file, or None if it is missing or empty and thus safe to replace."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() if file.peek(1) else None
    except FileNotFoundError:
        return None
