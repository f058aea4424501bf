from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from ase.data import atomic_masses
from dft import build_oriented_molecule, create_test_engine
from pyscf import dft
from pyscf.hessian.thermo import harmonic_analysis

from qcflow.engines.scf_result import ScfResult
from qcflow.errors import CalculationError
from qcflow.relax.checkpoint import Checkpoint
from qcflow.relax.curvature import compute_frequencies, find_lowest_mode
from qcflow.relax.model_hessian import build_vibrational_bases
from qcflow.relax.optimizer import StationaryPoint, relax_geometry
from qcflow.relax.states import find_lowest_state
from qcflow.units import CURVATURE_CM


def relax_to_stationary_point(smiles, charge):
    engine, positions, mirror = create_test_engine(smiles)
    neutral_state = engine.run_scf(positions, mirror=mirror)
    initial_state = find_lowest_state(engine, neutral_state, charge) if charge else neutral_state
    return engine, relax_geometry(engine, initial_state, 50, Checkpoint())


def test_frequencies_match_analytic_hessian():
    engine, stationary_point = relax_to_stationary_point("C=O", 0)
    mf = dft.RKS(engine.build_mol(stationary_point.scf_result.positions), xc="b3lypg").run()
    expected = harmonic_analysis(mf.mol, mf.Hessian().kernel())["freq_wavenumber"]
    assert compute_frequencies(engine, stationary_point, Checkpoint()).frequencies_cm == pytest.approx(
        expected, rel=0.005
    )
    assert not find_lowest_mode(engine, stationary_point, Checkpoint()).is_unstable


def test_lowest_mode_search_matches_full_hessian():
    # The minimum is pyramidal, but the mirror plane is imposed.
    engine, stationary_point = relax_to_stationary_point("C=O", -1)
    search_result = find_lowest_mode(engine, stationary_point, Checkpoint())
    full_hessian_result = compute_frequencies(engine, stationary_point, Checkpoint())
    assert search_result.is_unstable
    assert search_result.lowest_wavenumber_cm == pytest.approx(
        full_hessian_result.lowest_wavenumber_cm, rel=0.1
    )
    assert (
        np.abs(search_result.lowest_mode[:, :2]).max() < 1e-6 * np.abs(search_result.lowest_mode[:, 2]).max()
    )


def test_lowest_mode_search_finds_instability_when_xtb_fails(monkeypatch):
    engine, stationary_point = relax_to_stationary_point("C=O", -1)

    def raise_xtb_error(*_):
        raise CalculationError("embedding", "GFN2-xTB failed")

    monkeypatch.setattr("qcflow.engines.xtb.XtbCalculator.compute_energy_and_gradient", raise_xtb_error)
    assert find_lowest_mode(engine, stationary_point, Checkpoint()).is_unstable


def test_coarse_numerics_do_not_overestimate_ring_buckling_curvature():
    engine, positions, mirror = create_test_engine("c1ccncc1")
    anion_state = find_lowest_state(engine, engine.run_scf(positions, mirror=mirror), -1)
    # Displace only the hydrogen atoms, which have the coarsest grid.
    step = np.outer(engine.atomic_numbers == 1, [0, 0, 0.05]) * np.sign(positions[:, :1] + 0.3)

    def compute_curvature():
        return np.vdot(step, engine.compute_gradient(engine.run_scf(positions + step, -1, guess=anion_state)))

    with engine.use_coarse_numerics():
        coarse_curvature = compute_curvature()
    assert 0.97 < coarse_curvature / compute_curvature() < 1.005


class HarmonicEngine:
    """A fake engine with a harmonic surface, whose Hessian differs under `use_coarse_numerics`."""

    def __init__(self, atomic_numbers, equilibrium_positions, hessian, coarse_hessian):
        self.atomic_numbers = atomic_numbers
        self._equilibrium_positions = equilibrium_positions
        self._hessian = hessian
        self._coarse_hessian = coarse_hessian

    @contextmanager
    def use_coarse_numerics(self):
        default_hessian = self._hessian
        self._hessian = self._coarse_hessian
        yield True
        self._hessian = default_hessian

    def run_scf(self, positions, charge, guess, **_):
        return replace(guess, positions=positions)

    def compute_gradient(self, scf_result):
        return (self._hessian @ (scf_result.positions - self._equilibrium_positions).ravel()).reshape(-1, 3)


@pytest.mark.parametrize(
    ("twist_cm", "coarse_twist_cm", "unstable_mode_cm", "expected_cm"),
    [(20, -60, None, 20), (-50, -60, None, -50), (20, -45, -300, -300), (20, -70, -300, -300)],
)
def test_weak_mode_is_recomputed_and_spurious_mode_masks_no_instability(
    monkeypatch, twist_cm, coarse_twist_cm, unstable_mode_cm, expected_cm
):
    atomic_numbers, positions, mirror = build_oriented_molecule("c1ccncc1")
    masses = atomic_masses[atomic_numbers]
    in_plane_basis, out_of_plane_basis = build_vibrational_bases(positions, masses, mirror)
    modes = np.hstack([out_of_plane_basis, in_plane_basis]) * np.sqrt(masses.repeat(3))[:, None]

    def build_hessian(lowest_cm, fourth_mode_cm=None):
        wavenumbers_cm = np.r_[
            lowest_cm,
            np.linspace(300, 900, out_of_plane_basis.shape[1] - 1),
            np.linspace(600, 3000, in_plane_basis.shape[1]),
        ]
        wavenumbers_cm[3] = fourth_mode_cm or wavenumbers_cm[3]
        return modes * (np.sign(wavenumbers_cm) * (wavenumbers_cm / CURVATURE_CM) ** 2) @ modes.T

    monkeypatch.setattr("qcflow.relax.hessian_probe.compute_model_hessian", lambda *_: build_hessian(20))
    monkeypatch.setattr(
        "qcflow.relax.hessian_probe.HessianProbe._estimate_even_gradient_change", lambda _, step: 0 * step
    )
    engine = HarmonicEngine(
        atomic_numbers,
        positions,
        build_hessian(twist_cm, unstable_mode_cm),
        build_hessian(coarse_twist_cm, unstable_mode_cm),
    )
    scf_result = ScfResult(
        positions=positions,
        charge=-1,
        mirror=mirror,
        energy=0.0,
        s_squared=0.75,
        residual=0.0,
        repairs=(),
        mo_coeff=np.eye(2)[None],
        mo_occ=np.array([[1.0, 0.0]]),
        mo_energy=np.array([[0.0, 1.0]]),
    )
    result = find_lowest_mode(
        engine, StationaryPoint(scf_result, 0 * positions, 0, "guided", ()), Checkpoint()
    )
    assert result.is_unstable == (expected_cm < 0)
    assert result.lowest_wavenumber_cm == pytest.approx(expected_cm, abs=15, rel=0.4)


def test_first_probe_provides_reference_gradient():
    engine, stationary_point = relax_to_stationary_point("C=O", 0)
    checkpoint = Checkpoint()
    find_lowest_mode(engine, stationary_point, checkpoint)
    with engine.use_coarse_numerics():
        expected_gradient = engine.compute_gradient(
            engine.run_scf(stationary_point.scf_result.positions, guess=stationary_point.scf_result)
        )
    assert checkpoint["reference.gradient"] == pytest.approx(
        expected_gradient, abs=np.abs(expected_gradient - stationary_point.gradient).max() / 3
    )


def test_lower_of_two_imaginary_modes_is_found_for_any_seed(monkeypatch):
    # The other mode, a twist at 292i cm⁻¹, leads to a minimum whose λe differs by 18 meV.
    engine, stationary_point = relax_to_stationary_point("c1ccsc1", -1)
    create_generator = np.random.default_rng
    for seed in (0, 4, 5):
        monkeypatch.setattr(np.random, "default_rng", lambda _, seed=seed: create_generator(seed))
        assert find_lowest_mode(engine, stationary_point, Checkpoint()).lowest_wavenumber_cm == pytest.approx(
            -365, abs=15
        )


@pytest.mark.slow
@pytest.mark.parametrize("smiles", ["O=Cc1ccsc1", "c1cc2ccsc2s1"])
def test_instability_from_nearby_electronic_state_is_found(smiles):
    engine, stationary_point = relax_to_stationary_point(smiles, 1)
    assert find_lowest_mode(engine, stationary_point, Checkpoint()).is_unstable
