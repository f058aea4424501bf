"""The contract of every engine. The reference is PySCF without density fitting."""

import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from dft import create_test_engine
from pyscf import dft, gto

from qcflow.errors import CalculationError
from qcflow.recipe import Spectrum
from qcflow.resources import Resources
from qcflow.units import HARTREE_EV


@cache
def has_gpu():
    script = "import pyscf.dft, gpu4pyscf.dft, cupy; cupy.zeros(1)"
    return subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


@pytest.fixture(params=["tuned", "pyscf", pytest.param("gpu", marks=pytest.mark.gpu)])
def engine_factory(request):
    is_gpu = request.param == "gpu"
    if is_gpu and not has_gpu():
        pytest.skip("no GPU")

    def create_engine(smiles, method=None, **settings):
        method = (method or {}) | {"engine": "tuned" if is_gpu else request.param}
        return create_test_engine(
            smiles, Resources(device="gpu" if is_gpu else "cpu"), method=method, **settings
        )

    return create_engine


def run_reference_scf(engine, positions, charge=0, xc="b3lypg", basis="3-21g*", ecp=None):
    atoms = list(zip(engine.atomic_numbers.tolist(), positions, strict=True))
    mol = gto.M(atom=atoms, unit="bohr", basis=basis, ecp=ecp, charge=charge, spin=abs(charge), verbose=0)
    return dft.KS(mol, xc=xc).run(conv_tol=1e-10)


def test_energies_orbitals_and_dipole_match_reference(engine_factory):
    engine, positions, _ = engine_factory("C=S")
    neutral = engine.run_scf(positions)
    reference = run_reference_scf(engine, positions)
    assert neutral.energy == pytest.approx(reference.e_tot, abs=1e-3)
    frontier_slice = slice(neutral.homo_index, neutral.homo_index + 2)
    assert neutral.mo_energy[0, frontier_slice] == pytest.approx(
        reference.mo_energy[frontier_slice], abs=0.005 / HARTREE_EV
    )
    assert engine.compute_dipole(neutral) == pytest.approx(
        reference.dip_moment(unit="AU", verbose=0), abs=3e-3
    )
    assert engine.compute_atom_weights(neutral, neutral.homo_index + 1).sum() == pytest.approx(1)
    for charge, orbital_index in ((1, neutral.homo_index), (-1, neutral.homo_index + 1)):
        ion = engine.run_scf(positions, charge, guess=neutral.make_ion_guess(charge, orbital_index))
        reference_ion = run_reference_scf(engine, positions, charge)
        assert ion.energy - neutral.energy == pytest.approx(
            reference_ion.e_tot - reference.e_tot, abs=0.003 / HARTREE_EV
        )
        assert ion.s_squared == pytest.approx(reference_ion.spin_square()[0], abs=1e-3)


@pytest.mark.parametrize(
    ("smiles", "charge", "method"),
    [
        ("S", 0, {"dispersion": "d3bj"}),
        ("O", 1, {"functional": "pbe0", "basis": "6-31g*", "dispersion": "d4"}),
        ("I", 0, {"functional": "pbe", "basis": "def2-svp"}),
    ],
)
def test_gradient_matches_finite_difference_of_energy(engine_factory, smiles, charge, method):
    engine, positions, _ = engine_factory(smiles, method)
    positions += np.random.default_rng(0).normal(scale=0.1, size=positions.shape)
    central_result = engine.run_scf(positions, charge, tolerance=1e-5)
    gradient = engine.compute_gradient(central_result)
    step = 0.02 * gradient / np.linalg.norm(gradient)
    forward_result, backward_result = (
        engine.run_scf(positions + sign * step, charge, guess=central_result) for sign in (1, -1)
    )
    forward_gradient = engine.compute_gradient(forward_result)
    backward_gradient = engine.compute_gradient(backward_result)
    mean_gradient = (backward_gradient + 4 * gradient + forward_gradient) / 6  # Simpson's rule
    assert np.vdot(mean_gradient, step) == pytest.approx(
        (forward_result.energy - backward_result.energy) / 2, abs=2e-6
    )
    assert gradient.sum(axis=0) == pytest.approx(0, abs=1e-6)


def test_mirror_plane_preserves_energy_and_gradient(engine_factory):
    engine, positions, mirror = engine_factory("CO")
    assert mirror.permutation != tuple(range(len(positions)))
    expected, actual = (engine.run_scf(positions, mirror=plane, tolerance=2e-5) for plane in (None, mirror))
    assert actual.energy == pytest.approx(expected.energy, abs=3e-6)
    assert engine.compute_gradient(actual) == pytest.approx(engine.compute_gradient(expected), abs=2e-5)


@pytest.mark.parametrize(
    ("basis", "ecp", "electron_count"), [("3-21g*", None, 54), ("def2-svp", {"I": "def2-svp"}, 26)]
)
def test_iodine_matches_reference_with_and_without_ecp(engine_factory, basis, ecp, electron_count):
    engine, positions, _ = engine_factory("I", {"basis": basis})
    neutral = engine.run_scf(positions)
    reference = run_reference_scf(engine, positions, basis=basis, ecp=ecp)
    assert neutral.mo_occ.sum() == electron_count
    frontier_slice = slice(neutral.homo_index, neutral.homo_index + 2)
    assert neutral.mo_energy[0, frontier_slice] == pytest.approx(
        reference.mo_energy[frontier_slice], abs=0.01 / HARTREE_EV
    )
    assert engine.compute_gradient(neutral) == pytest.approx(reference.nuc_grad_method().kernel(), abs=2e-4)


def test_unconverged_scf_raises_calculation_error(engine_factory):
    engine, positions, _ = engine_factory("C=O", limits={"scf_cycles": 2})
    with pytest.raises(CalculationError, match="did not converge in 2 cycles") as error_info:
        engine.run_scf(positions)
    assert error_info.value.cause == "scf"


def test_mom_scf_preserves_excited_cation_state(engine_factory):
    engine, positions, _ = engine_factory("C=O")
    neutral = engine.run_scf(positions)
    ground_state, excited_state = (
        engine.run_mom_scf(neutral.make_ion_guess(1, neutral.homo_index - offset), 1e-3, 20)
        for offset in (0, 1)
    )
    assert (excited_state.energy - ground_state.energy) * HARTREE_EV > 2


@pytest.mark.parametrize("tda", [False, True])
def test_excitations_extend_beyond_cutoff_and_match_reference(engine_factory, tda):
    engine, positions, mirror = engine_factory("O")
    actual = engine.compute_excitations(
        engine.run_scf(positions, mirror=mirror), Spectrum(tda=tda, cutoff_ev=11.0)
    )
    mf = run_reference_scf(engine, positions)
    reference = (mf.TDA() if tda else mf.TDDFT()).run(nstates=len(actual.energies_ev))
    assert actual.energies_ev[-1] > 11.0 > actual.energies_ev[1]
    assert actual.energies_ev == pytest.approx(reference.e * HARTREE_EV, abs=0.01)
    assert actual.oscillator_strengths == pytest.approx(reference.oscillator_strength(), abs=0.002)
