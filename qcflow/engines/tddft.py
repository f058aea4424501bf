"""The TD-DFT solver loop that finds all excited states below an energy cut-off."""

from typing import Any

import numpy as np

from qcflow.errors import CalculationError
from qcflow.record import Excitations
from qcflow.units import HARTREE_EV

_RESIDUAL_TOLERANCE = 3e-4  # the resulting energy error is below 0.1 meV
# Upper bound on a state's orbital gap minus its excitation energy. It is largest for n→π* states.
_MAX_BINDING_ENERGY_EV = 1.5
_EXTRA_GUESS_COUNT = 8
_MAX_ROOTS = 400


def solve_excitations(solver: Any, cutoff_ev: float) -> Excitations:
    """Run `solver` with an increasing number of roots, until a converged root exceeds `cutoff_ev`."""
    mf = solver._scf
    gaps_ev = (mf.mo_energy[mf.mo_occ == 0] - mf.mo_energy[mf.mo_occ > 0, None]).ravel() * HARTREE_EV
    max_root_count = min(len(gaps_ev), _MAX_ROOTS)
    root_count = min(int((gaps_ev < cutoff_ev + 0.5).sum()) + 3, max_root_count)
    solver.conv_tol = _RESIDUAL_TOLERANCE
    solver.chkfile = None
    # By default PySCF discards the lowest roots, and would report a higher root as S1 of an unstable state.
    solver.positive_eig_threshold = -np.inf
    while True:
        # The solver finds only the symmetries of its initial guesses, so include every likely one.
        guess_count = max(
            root_count + _EXTRA_GUESS_COUNT, np.count_nonzero(gaps_ev < cutoff_ev + _MAX_BINDING_ENERGY_EV)
        )
        try:
            with np.errstate(invalid="ignore"):  # an imaginary root is NaN
                solver.kernel(x0=solver.get_init_guess(mf, guess_count), nstates=root_count)
        except (RuntimeError, np.linalg.LinAlgError) as error:
            raise CalculationError(
                "spectrum", f"TD-DFT failed, possibly because the ground state is unstable: {error}"
            ) from None
        energies_ev = np.asarray(solver.e) * HARTREE_EV
        if not energies_ev.min() > 0:
            lowest_root = "imaginary" if np.isnan(energies_ev).any() else f"{energies_ev.min():.3f} eV"
            raise CalculationError(
                "spectrum", f"the lowest root is {lowest_root}: the closed shell is not the ground state"
            )
        required_count = np.count_nonzero(energies_ev <= cutoff_ev) + 1
        if not np.all(solver.converged[:required_count]):
            raise CalculationError("spectrum", "a TD-DFT state at or below the cut-off did not converge")
        if required_count <= len(energies_ev) or root_count == len(gaps_ev):
            break
        if root_count == max_root_count:
            raise CalculationError(
                "spectrum", f"over {max_root_count} states lie below the cut-off of {cutoff_ev} eV"
            )
        root_count = min(2 * root_count, max_root_count)
    converged_count = int(np.cumprod(solver.converged).sum())
    return Excitations(
        energies_ev=energies_ev[:converged_count].tolist(),
        oscillator_strengths=solver.oscillator_strength()[:converged_count].tolist(),
    )
