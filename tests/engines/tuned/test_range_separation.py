import numpy as np
import pytest
from dft import create_test_engine
from pyscf import dft

from qcflow.engines import scf
from qcflow.engines.registry import get_engine_spec
from qcflow.engines.tuned.auxbasis import make_auxbasis
from qcflow.engines.tuned.grid_levels import get_atomic_grid_sizes
from qcflow.recipe import Method, Spectrum
from qcflow.units import HARTREE_EV


def create_distorted_water(functional):
    engine, positions, _ = create_test_engine("O", method={"functional": functional, "basis": "6-31g*"})
    assert engine.name == "tuned"
    return engine, positions + np.random.default_rng(1).normal(scale=0.1, size=positions.shape)


def run_reference_scf(engine, scf_result):
    """Run PySCF with the tuned grid and auxiliary basis, as the GPU engine does."""
    mol = engine.build_mol(scf_result.positions, scf_result.charge)
    mf = dft.KS(mol, xc=engine.method.functional).density_fit(auxbasis=make_auxbasis(mol))
    mf.grids.atom_grid = get_atomic_grid_sizes(mol)
    mf.kernel(mf.make_rdm1(scf_result.mo_coeff.squeeze(), scf_result.mo_occ.squeeze()))
    return mf


# Exact exchange at both ranges, only at long range, and only at short range.
@pytest.mark.parametrize(("functional", "charge"), [("cam-b3lyp", 1), ("lc-wpbe", 0), ("hse06", 0)])
def test_energy_and_gradient_match_pyscf(functional, charge):
    engine, positions = create_distorted_water(functional)
    actual = engine.run_scf(positions, charge, tolerance=1e-5)
    reference = run_reference_scf(engine, actual)
    assert actual.energy == pytest.approx(reference.e_tot, abs=1e-5)
    assert engine.compute_gradient(actual) == pytest.approx(
        reference.nuc_grad_method().set(grid_response=True).kernel(), abs=1e-5
    )


@pytest.mark.parametrize("tda", [False, True])
def test_excitations_match_pyscf(tda):
    engine, positions = create_distorted_water("wb97x")
    scf_result = engine.run_scf(positions)
    actual = engine.compute_excitations(scf_result, Spectrum(tda=tda))
    reference = run_reference_scf(engine, scf_result)
    solver = (reference.TDA() if tda else reference.TDDFT()).run(nstates=3, conv_tol=1e-3)
    assert actual.energies_ev == pytest.approx(solver.e * HARTREE_EV, abs=2e-3)
    assert actual.oscillator_strengths == pytest.approx(solver.oscillator_strength(), abs=1e-3)


def test_second_order_solver_has_range_separated_response():
    engine, positions = create_distorted_water("cam-b3lyp")
    expected = engine.run_scf(positions, charge=1)
    mf = engine._restore_mean_field(expected, None)
    dm = np.array(mf.make_rdm1())
    dm_change = 0.01 * (mf.get_init_guess() - dm)
    veff_change = (mf.get_veff(mf.mol, dm + dm_change) - mf.get_veff(mf.mol, dm - dm_change)) / 2
    assert mf.gen_response(hermi=1)(dm_change) == pytest.approx(np.asarray(veff_change), abs=2e-5)

    guess = scf.iterate_scf(mf, None, tolerance=1e-5, max_cycles=2)
    actual = scf._run_second_order_scf(mf, guess.orbitals, tolerance=1e-4, max_cycles=30)
    assert guess.energy - expected.energy > 1e-4
    assert actual.energy == pytest.approx(expected.energy, abs=3e-6)


def test_stability_analysis_descends_from_excited_cation():
    engine, positions = create_distorted_water("wb97x")
    neutral = engine.run_scf(positions)
    ground_state, excited_state = (
        engine.run_mom_scf(neutral.make_ion_guess(1, neutral.homo_index - offset), 1e-4, 30)
        for offset in (0, 1)
    )
    assert engine.find_instability(ground_state) is None
    actual = engine.run_mom_scf(engine.find_instability(excited_state), 1e-4, 30)
    assert actual.energy == pytest.approx(ground_state.energy, abs=1e-5)


def test_cost_estimate_depends_on_functional_coverage():
    global_cost, range_separated_cost, fallback_cost = (
        get_engine_spec("tuned").estimate_relative_cost(Method(functional=functional))
        for functional in ("pbe0", "ωB97X-D", "wb97x-v")
    )
    assert global_cost == 1 < range_separated_cost < 3
    assert fallback_cost == get_engine_spec("pyscf").estimate_relative_cost(Method())
