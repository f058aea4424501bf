"""The disk cache of finished fits, from which an interrupted evaluation resumes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import joblib

from qcflow.ml.training.model import get_library_versions
from qcflow.utils.files import write_if_changed

_CACHE_DIRECTORY_NAME = "cells"


def compute_cache_key(inputs: object) -> str:
    """Hash the library versions with `inputs`, which must hold all else that determines a fit's result."""
    return joblib.hash((inputs, get_library_versions()))


@dataclass(frozen=True)
class FitCache:
    """One JSON file for each fit. Writes are atomic, so workers may share the cache."""

    output_directory: Path

    def load_result(self, key: str) -> Any:
        """Return the cached result, or None if its file is missing or corrupt."""
        try:
            return json.loads(self._get_path(key).read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def save_result(self, key: str, result: object) -> None:
        write_if_changed(self._get_path(key), json.dumps(result).encode())

    def _get_path(self, key: str) -> Path:
        return self.output_directory / _CACHE_DIRECTORY_NAME / f"{key}.json"
