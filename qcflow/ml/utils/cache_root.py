"""The location of the per-user cache, which holds features and the checksums of output files."""

import os
from pathlib import Path


def get_cache_root() -> Path:
    """Return $QCFLOW_CACHE, or else `qcflow` in the XDG cache directory."""
    default_root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "qcflow"
    return Path(os.environ.get("QCFLOW_CACHE") or default_root).expanduser()
