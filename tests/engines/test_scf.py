import pytest
from dft import create_test_engine

from qcflow.engines import scf


@pytest.mark.parametrize("charge", [0, 1])
@pytest.mark.parametrize("fallback_count", [1, 2, 3])
def test_scf_fallbacks_converge_to_same_energy_and_are_recorded(monkeypatch, fallback_count, charge):
    engine, positions, _ = create_test_engine("C=O")
    expected = engine.run_scf(positions, charge)
    solver_calls = []

    def inject_failures(solver):
        def run_solver(mf, guess, tolerance, max_cycles, **options):
            solver_calls.append(solver)
            cycle_limit = 2 if len(solver_calls) <= fallback_count else max_cycles
            return solver(mf, guess, tolerance, cycle_limit, **options)

        return run_solver

    monkeypatch.setattr(scf, "iterate_scf", inject_failures(scf.iterate_scf))
    monkeypatch.setattr(scf, "_run_second_order_scf", inject_failures(scf._run_second_order_scf))
    actual = engine.run_scf(positions, charge)
    assert expected.repairs == ()
    assert actual.repairs == scf.SCF_FALLBACKS[:fallback_count]
    assert actual.energy == pytest.approx(expected.energy, abs=3e-6)
    # The orbital energies must not include the level shift.
    assert actual.mo_energy == pytest.approx(expected.mo_energy, abs=3e-4)
