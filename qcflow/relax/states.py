"""Search for the lowest state of an ion, which the order of close frontier orbitals does not determine."""

import numpy as np

from qcflow.engines.base import Engine, compute_size_factor
from qcflow.engines.scf_result import ENERGY_RESOLUTION_EH, ScfResult
from qcflow.engines.xtb import XtbCalculator
from qcflow.errors import CalculationError
from qcflow.relax.ion_guesses import (
    generate_ion_guesses,
    get_frontier_orbitals,
    make_rotated_guess,
    needs_stability_analysis,
)
from qcflow.units import HARTREE_EV

# Sufficient without a gradient, since the energy error is second order in the SCF residual.
ENERGY_SCF_TOLERANCE = 3e-4

_SCREENING_SCF_TOLERANCE = 3e-2
_MAX_SCREENING_CYCLES = 6
_MAX_REFINEMENT_CYCLES = 20
_SCREENING_ERROR_EH = 3e-3  # per 16 atoms
_MAX_STABILITY_ROUNDS = 3
_MIN_COMPONENT_SPLITTING_EH = 0.004 / HARTREE_EV  # the components of benzene differ by under 2 meV
# The xTB gap is used, since the DFT gap depends on the functional's exact-exchange fraction.
_MAX_TRIPLET_XTB_GAP_EH = 1.0 / HARTREE_EV
# Compact orbitals have so large an exchange integral that the triplet can be lower despite a DFT gap of 2 eV.
_MAX_COMPACT_ATOM_COUNT = 8
_MAX_COMPACT_GAP_EH = 2.7 / HARTREE_EV
_TRIPLET_SCF_TOLERANCE = 5e-3


def find_lowest_state(
    engine: Engine, neutral_state: ScfResult, charge: int, current_state: ScfResult | None = None
) -> ScfResult:
    """Find the lowest state of the ion at the geometry of `neutral_state`.

    `current_state` is a converged ion state at that geometry, and is returned unless another is lower.
    """
    orbital_indices = get_frontier_orbitals(neutral_state, charge)
    frontier_coeff = engine.compute_lowdin_orbitals(neutral_state)[0][:, orbital_indices]
    best_state = current_state or _converge_guess(
        engine, neutral_state.make_ion_guess(charge, orbital_indices[0])
    )
    screening_margin_eh = _SCREENING_ERROR_EH * compute_size_factor(len(engine.atomic_numbers))
    for guess in generate_ion_guesses(
        engine, neutral_state, charge, frontier_coeff, compute_carrier_orbital(engine, best_state)
    ):
        candidate_state = engine.run_mom_scf(guess, _SCREENING_SCF_TOLERANCE, _MAX_SCREENING_CYCLES)
        if candidate_state.energy < best_state.energy + screening_margin_eh:
            best_state = _select_lower_state(engine, best_state, candidate_state)
    if not needs_stability_analysis(engine, neutral_state, charge, frontier_coeff):
        return best_state
    for _ in range(_MAX_STABILITY_ROUNDS):
        instability_guess = engine.find_instability(best_state)
        if (
            instability_guess is None
            or (lower_state := _select_lower_state(engine, best_state, instability_guess)) is best_state
        ):
            break
        best_state = lower_state
    return best_state


def _select_lower_state(engine: Engine, best_state: ScfResult, guess: ScfResult) -> ScfResult:
    """Return the state that `guess` converges to if it is lower than `best_state`, else `best_state`."""
    mom_state = engine.run_mom_scf(guess, ENERGY_SCF_TOLERANCE, _MAX_REFINEMENT_CYCLES)
    # Any determinant is an upper bound, so even an unconverged one proves that there is a lower state.
    if mom_state.energy < best_state.energy - ENERGY_RESOLUTION_EH:
        # Aufbau occupation can converge back to the higher state, so the MOM state is a candidate too.
        converged_mom_states = [mom_state] if mom_state.residual < ENERGY_SCF_TOLERANCE else []
        for candidate_state in (_converge_guess(engine, mom_state), *converged_mom_states):
            best_state = (
                candidate_state
                if candidate_state.energy < best_state.energy - ENERGY_RESOLUTION_EH
                else best_state
            )
    return best_state


def find_other_component(
    engine: Engine, neutral_state: ScfResult, vertical_state: ScfResult
) -> ScfResult | None:
    """Return the component of a degenerate ion that distorts along the other Jahn-Teller mode, or None.

    With a four-fold axis, the lower component at the neutral geometry need not relax to the lower minimum.
    """
    guess = make_rotated_guess(
        engine, neutral_state, vertical_state.charge, compute_carrier_orbital(engine, vertical_state)
    )
    if guess is None:
        return None
    component = engine.run_mom_scf(guess, ENERGY_SCF_TOLERANCE, _MAX_REFINEMENT_CYCLES)
    is_distinct = component.energy > vertical_state.energy + _MIN_COMPONENT_SPLITTING_EH
    return component if is_distinct and component.residual < ENERGY_SCF_TOLERANCE else None


def select_lower_projected_state(
    engine: Engine, current_state: ScfResult, state_to_project: ScfResult
) -> ScfResult:
    """Converge `state_to_project` at the geometry of `current_state`, and return the lower of the two."""
    try:
        candidate_state = engine.run_scf(
            current_state.positions,
            current_state.charge,
            guess=state_to_project,
            tolerance=ENERGY_SCF_TOLERANCE,
        )
    except CalculationError:
        return current_state
    return (
        candidate_state
        if candidate_state.energy < current_state.energy - ENERGY_RESOLUTION_EH
        else current_state
    )


def compute_triplet_energy(engine: Engine, neutral_state: ScfResult) -> float | None:
    """Compute the vertical triplet energy in Eh; None if the gap excludes a low triplet or the SCF fails."""
    frontier_energies = neutral_state.mo_energy[0, neutral_state.homo_index : neutral_state.homo_index + 2]
    if len(frontier_energies) < 2:
        return None
    is_compact = (
        len(engine.atomic_numbers) <= _MAX_COMPACT_ATOM_COUNT
        and np.ptp(frontier_energies) < _MAX_COMPACT_GAP_EH
    )
    try:
        if (
            not is_compact
            and XtbCalculator(engine.atomic_numbers).compute_gap(neutral_state.positions)
            > _MAX_TRIPLET_XTB_GAP_EH
        ):
            return None
        guess = neutral_state.make_triplet_guess()
        return engine.run_scf(
            guess.positions, guess=guess, mirror=guess.mirror, tolerance=_TRIPLET_SCF_TOLERANCE
        ).energy
    except CalculationError:
        return None


def compute_carrier_orbital(engine: Engine, ion_state: ScfResult) -> np.ndarray:
    """Compute the natural orbital of the unpaired electron, in the Löwdin basis."""
    lowdin_coeff = engine.compute_lowdin_orbitals(ion_state)
    dm_alpha, dm_beta = (lowdin_coeff * ion_state.mo_occ[:, None]) @ lowdin_coeff.transpose(0, 2, 1)
    return np.linalg.eigh(dm_alpha - dm_beta)[1][:, -1]


def _converge_guess(engine: Engine, guess: ScfResult) -> ScfResult:
    return engine.run_scf(
        guess.positions, guess.charge, guess=guess, mirror=guess.mirror, tolerance=ENERGY_SCF_TOLERANCE
    )
