"""Detection of a lower neutral minimum that is reached from an ion's geometry."""

import numpy as np

from qcflow.engines.xtb import XtbCalculator
from qcflow.errors import CalculationError
from qcflow.geometry.symmetry import compute_distance_matrix, compute_rmsd
from qcflow.properties.reorganisation import get_neutral_energy_eh
from qcflow.record import Ion, Neutral
from qcflow.relax.checkpoint import Checkpoint
from qcflow.units import BOHR_ANGSTROM
from qcflow.workflow.steps import CalculationContext, relax_neutral

# Two geometries with a smaller RMSD are the same conformer.
_MAX_SAME_CONFORMER_RMSD_BOHR = 0.2
# In a large molecule, the RMSD alone would miss the rotation of a single OH or CH3 group.
_MAX_DISTANCE_CHANGE_BOHR = 0.4
# Exceeds the orientation dependence of the DFT grid, so that a mirror image is not a lower minimum.
_MIN_ENERGY_DECREASE_EH = 5e-5


class _KnownMinimumReached(Exception):
    """The relaxation has returned to the neutral minimum, so its remaining steps are unnecessary."""


def find_lower_neutral_energy(
    context: CalculationContext, neutral: Neutral, ion: Ion, checkpoint: Checkpoint
) -> float | None:
    """Return the energy in Eh of the neutral relaxed from the geometry of `ion`, if it is below `neutral`.

    The lower geometry never replaces `neutral`, which would otherwise depend on `recipe.carriers`.
    """
    neutral_positions, ion_positions = (
        np.array(minimum.positions_angstrom) / BOHR_ANGSTROM for minimum in (neutral, ion)
    )
    threshold_eh = get_neutral_energy_eh(neutral, ion) - _MIN_ENERGY_DECREASE_EH
    is_above_threshold = ion.neutral.energy_eh > threshold_eh
    # A relaxation can pass close to a saddle point and continue to a lower minimum.
    can_stop_early = is_above_threshold and (neutral.lowest_mode_cm or 0) > 0

    def stop_at_known_minimum(positions: np.ndarray) -> None:
        if can_stop_early and _is_same_geometry(positions, neutral_positions):
            raise _KnownMinimumReached

    try:
        if is_above_threshold and _is_same_basin(
            context.engine.atomic_numbers, neutral_positions, ion_positions
        ):
            return None
        energy_eh = relax_neutral(
            context, ion_positions, checkpoint, step_callback=stop_at_known_minimum
        ).scf_result.energy
    except (_KnownMinimumReached, CalculationError):
        return None  # no other minimum was reached; a negative relaxation energy is still flagged
    return energy_eh if energy_eh < threshold_eh else None


def _is_same_basin(
    atomic_numbers: np.ndarray, first_positions: np.ndarray, second_positions: np.ndarray
) -> bool:
    """Return whether both geometries relax to the same conformer with xTB, whose cost is negligible."""
    if compute_rmsd(first_positions, second_positions) < _MAX_SAME_CONFORMER_RMSD_BOHR:
        return True
    first_minimum, second_minimum = (
        XtbCalculator(atomic_numbers).optimize_geometry(positions, 1e-8)[0]
        for positions in (first_positions, second_positions)
    )
    return _is_same_conformer(first_minimum, second_minimum)


def _is_same_conformer(first_positions: np.ndarray, second_positions: np.ndarray) -> bool:
    """Return whether the geometries superpose, directly or as mirror images, which have equal energies."""
    return any(
        compute_rmsd(first_positions, sign * second_positions) < _MAX_SAME_CONFORMER_RMSD_BOHR
        for sign in (1, -1)
    )


def _is_same_geometry(first_positions: np.ndarray, second_positions: np.ndarray) -> bool:
    """Return whether the geometries are one conformer, with no local difference either."""
    distance_changes = compute_distance_matrix(first_positions) - compute_distance_matrix(second_positions)
    return bool(np.abs(distance_changes).max() < _MAX_DISTANCE_CHANGE_BOHR) and _is_same_conformer(
        first_positions, second_positions
    )
