"""One `qcflow submit`: a directory in the project with its jobs' settings, logs and TLS keys."""

import json
import secrets
import sys
import time
from pathlib import Path

from pydantic import BaseModel, Field

from qcflow.cluster.slurm.commands import get_controller_name
from qcflow.cluster.slurm.profile import ClusterProfile
from qcflow.errors import InputError
from qcflow.recipe import Recipe
from qcflow.store.layout import SLURM_DIRECTORY
from qcflow.utils.files import refresh_directory_cache, replace_atomically, write_atomically

_SUBMISSION_FILE = "submission.json"


class Submission(BaseModel):
    directory: Path = Field(exclude=True)
    controller_name: str
    python: str
    profile: ClusterProfile
    recipe: Recipe
    task: str  # the entry point, as "module:function"; the name is a key of submission.json

    @classmethod
    def from_project(
        cls, project_directory: Path, profile: ClusterProfile, recipe: Recipe, entry_point: str
    ) -> "Submission":
        """Create a submission with a unique directory name, without writing any file."""
        project_directory = project_directory.expanduser().absolute()
        if "\\" in str(project_directory):
            raise InputError(
                f"Slurm cannot write logs to a path with a backslash: rename {project_directory}"
            )
        name = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}_{secrets.token_hex(2)}"
        return cls(
            directory=project_directory / SLURM_DIRECTORY / name,
            controller_name=get_controller_name(project_directory),
            python=sys.executable,
            profile=profile,
            recipe=recipe,
            task=entry_point,
        )

    @classmethod
    def from_directory(cls, submission_directory: Path) -> "Submission":
        try:
            return cls(
                directory=submission_directory,
                **json.loads((submission_directory / _SUBMISSION_FILE).read_bytes()),
            )
        except (ValueError, TypeError):
            raise InputError(
                f"{submission_directory / _SUBMISSION_FILE} is corrupt, or from another version: submit again"
            ) from None

    def write_json(self) -> None:
        write_atomically(self.directory / _SUBMISSION_FILE, self.model_dump_json(indent=2))

    @property
    def project_directory(self) -> Path:
        return self.directory.parents[1]

    def get_worker_job_name(self, pool_name: str) -> str:
        return f"{self.controller_name}-{self.directory.name[-4:]}-{pool_name}"

    def write_connection_file(self, pool_name: str, connection_info: dict[str, str]) -> None:
        """Write a scheduler's address, credentials and settings to a file that only its owner can read."""
        path = self._get_connection_file_path(pool_name)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with replace_atomically(path) as temporary_path:
            temporary_path.chmod(0o600)
            temporary_path.write_text(json.dumps(connection_info))

    def read_connection_file(self, pool_name: str) -> dict[str, str] | None:
        path = self._get_connection_file_path(pool_name)
        try:
            refresh_directory_cache(self.directory)
            refresh_directory_cache(path.parent)
            return json.loads(path.read_bytes())
        except OSError:  # on NFS, a file that is replaced during a read raises ESTALE rather than ENOENT
            return None

    def remove_connection_file(self, pool_name: str) -> None:
        self._get_connection_file_path(pool_name).unlink(missing_ok=True)

    def _get_connection_file_path(self, pool_name: str) -> Path:
        return self.directory / "keys" / f"{pool_name}.json"
