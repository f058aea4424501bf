from types import SimpleNamespace

import numpy as np
import pytest

from qcflow.engines.tddft import solve_excitations
from qcflow.errors import CalculationError
from qcflow.units import HARTREE_EV


class FakeTddftSolver:
    """Returns states at intervals of 0.3 eV from 1 eV, far below the orbital gaps."""

    def __init__(self, unconverged_index=None):
        self._scf = SimpleNamespace(mo_energy=np.arange(20.0), mo_occ=np.repeat([2, 0], 10))
        self.unconverged_index = unconverged_index

    def get_init_guess(self, mf, guess_count):
        return None

    def kernel(self, x0, nstates):
        self.e = (1 + 0.3 * np.arange(nstates)) / HARTREE_EV
        self.converged = np.arange(nstates) != self.unconverged_index

    def oscillator_strength(self):
        return np.ones_like(self.e)


def test_roots_are_added_until_cutoff_is_exceeded():
    assert solve_excitations(FakeTddftSolver(), 3.54).energies_ev[-1] > 3.54


@pytest.mark.parametrize("root_index", [0, 9])
def test_unconverged_required_root_raises_calculation_error(root_index):
    with pytest.raises(CalculationError, match="did not converge"):
        solve_excitations(FakeTddftSolver(unconverged_index=root_index), 3.54)


def test_unconverged_extra_root_is_omitted():
    assert len(solve_excitations(FakeTddftSolver(unconverged_index=10), 3.54).energies_ev) == 10
