"""Terminate a calculation that has stopped making progress.

The kernel delivers SIGALRM from a timer that each saved step resets. This needs no GIL, no second process and
no clock on the file server.
"""

import math
import os
import signal

from qcflow.errors import InputError

TIMEOUT_HOURS_VARIABLE = "QCFLOW_HANG_HOURS"
_MIN_TIMEOUT_SECONDS = 3600
# One step takes a fraction of the estimate, but TD-DFT saves no checkpoint, and a node or method may be slow.
_ESTIMATE_MULTIPLIER = 10
_MAX_ALARM_SECONDS = 1e8

_is_enabled = False


def enable_watchdog() -> None:
    """Enable `set_alarm` in this process. Only for workers, whose exit is detected and recovered from."""
    global _is_enabled
    # The default action needs no GIL, so it also terminates a worker that is running native code.
    for signal_number in (signal.SIGALRM, signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, signal.SIG_DFL)
    _is_enabled = True


def get_timeout_seconds(estimated_seconds: float) -> float:
    """Return the time allowed between two saves, for a molecule that takes `estimated_seconds` on one core.

    QCFLOW_HANG_HOURS overrides the estimate. An invalid value raises InputError.
    """
    if not (text := os.environ.get(TIMEOUT_HOURS_VARIABLE)):
        return _MIN_TIMEOUT_SECONDS + _ESTIMATE_MULTIPLIER * estimated_seconds
    try:
        hours = float(text)
    except ValueError:
        hours = math.nan
    if not hours > 0:
        raise InputError(f"{TIMEOUT_HOURS_VARIABLE} must be a positive number of hours, not '{text}'")
    return 3600 * hours


def set_alarm(seconds: float) -> None:
    """Terminate this process in `seconds`, if the watchdog is enabled. Zero cancels the timer."""
    if _is_enabled:
        signal.setitimer(signal.ITIMER_REAL, min(seconds, _MAX_ALARM_SECONDS))
