import numpy as np
import pytest
from ase.build import molecule
from tblite.interface import Calculator
from threadpoolctl import threadpool_limits

from qcflow.engines.xtb import XtbCalculator, _compute_initial_result
from qcflow.units import BOHR_ANGSTROM

FORMALDEHYDE = molecule("H2CO")
POSITIONS = FORMALDEHYDE.positions / BOHR_ANGSTROM


@pytest.fixture
def scf_calls(monkeypatch):
    calls = []
    singlepoint = Calculator.singlepoint

    def record_singlepoint(calculator, restart_result):
        calls.append(calculator)
        return singlepoint(calculator, restart_result)

    monkeypatch.setattr(Calculator, "singlepoint", record_singlepoint)
    _compute_initial_result.cache_clear()
    return calls


@threadpool_limits.wrap(1)  # the order of an OpenMP reduction varies between calls
def test_cached_initial_scf_gives_identical_gradients_and_restarts(scf_calls):
    def compute_gradients():
        calculator = XtbCalculator(FORMALDEHYDE.numbers)
        return [calculator.compute_energy_and_gradient(scale * POSITIONS)[1] for scale in (1.0, 1.02)]

    expected = compute_gradients()
    assert len(scf_calls) == 2
    assert np.array_equal(compute_gradients(), expected)
    assert len(scf_calls) == 3


def test_initial_scf_is_cached_by_elements_charge_temperature_and_positions(scf_calls):
    cases = [
        (XtbCalculator(FORMALDEHYDE.numbers), POSITIONS),
        (XtbCalculator(FORMALDEHYDE.numbers), 1.02 * POSITIONS),
        (XtbCalculator(FORMALDEHYDE.numbers, temperature_k=5000.0), POSITIONS),
        (XtbCalculator(FORMALDEHYDE.numbers, charge=1), POSITIONS),
        (XtbCalculator(np.array([16, 6, 1, 1])), POSITIONS),
    ]
    energies = {calculator.compute_energy_and_gradient(positions)[0] for calculator, positions in cases}
    assert len(energies) == len(scf_calls) == len(cases)
