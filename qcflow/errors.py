"""Exception classes, grouped by the action that the user can take."""

from typing import Literal

Cause = Literal["embedding", "scf", "optimisation", "reacted", "spectrum", "memory", "crash"]
# The flag of a stale record, which `status` and `retry` also treat as a cause.
STALE_FLAG = "stale"


class QcflowError(Exception):
    """Base class of the errors that the command line prints as a message, without a traceback."""


class InputError(QcflowError, ValueError):
    """An input file, recipe or option is invalid.

    The message names the input to correct. The command line prints it and exits with code 2.
    """


class RejectedMoleculeError(InputError):
    """One molecule is unsupported. The other molecules of its list are still computed."""


class CalculationError(QcflowError):
    """A calculation produced no reliable result.

    Parameters
    ----------
    cause
        The failure category: "embedding", "scf", "optimisation", "reacted", "spectrum", "memory" or "crash".
    message
        The description of the failure, which `str(error)` returns.

    Attributes
    ----------
    cause, message
        The values of the parameters.
    """

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(cause, message)
        self.cause: Cause = cause
        self.message = message

    def __str__(self) -> str:
        return self.message
