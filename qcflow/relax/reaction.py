"""Detection of relaxations that change the molecule's bonds or stereochemistry."""

from collections.abc import Callable
from typing import Self

import numpy as np

from qcflow.errors import CalculationError

StepCallback = Callable[[np.ndarray], None]  # raises CalculationError if the geometry has reacted

# An overshoot is reversed within two or three steps, whereas dissociating fragments never converge.
MAX_REACTED_STEPS = 10


class ReactionMonitor:
    """Context manager that raises the error of `step_callback` for the last observed geometry, if any.

    That error takes precedence over convergence and over any other CalculationError.
    """

    def __init__(self, step_callback: StepCallback) -> None:
        self._step_callback = step_callback
        self._reaction_error: CalculationError | None = None
        self._reacted_step_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if self._reaction_error and (error is None or isinstance(error, CalculationError)):
            raise self._reaction_error from None

    def observe_step(self, positions: np.ndarray) -> None:
        """Call `step_callback`, and re-raise its error at `MAX_REACTED_STEPS` consecutive failures."""
        try:
            self._step_callback(positions)
        except CalculationError as error:
            self._reaction_error = error
            self._reacted_step_count += 1
            if self._reacted_step_count >= MAX_REACTED_STEPS:
                raise
        else:
            self._reaction_error = None
            self._reacted_step_count = 0
