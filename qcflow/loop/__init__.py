"""Active learning: a model selects the next calculations, once or in rounds."""

from qcflow.loop.driver import run_loop
from qcflow.loop.selection import suggest

__all__ = ["run_loop", "suggest"]
