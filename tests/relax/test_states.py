from dataclasses import replace

import pytest
from dft import create_test_engine

from qcflow.relax.checkpoint import Checkpoint
from qcflow.relax.optimizer import relax_geometry
from qcflow.relax.states import (
    compute_carrier_orbital,
    find_lowest_state,
    find_other_component,
    select_lower_projected_state,
)
from qcflow.units import HARTREE_EV


@pytest.fixture(scope="module")
def nitrogen_states():
    """N2 with its cation states by energy. The σ and π holes are close, and swap in a stretched bond."""
    engine, positions, _ = create_test_engine("N#N")
    neutral_state = engine.run_scf(1.17 * positions)
    cation_states = [
        engine.run_mom_scf(neutral_state.make_ion_guess(1, neutral_state.homo_index - offset), 1e-4, 30)
        for offset in range(3)
    ]
    return engine, neutral_state, sorted(cation_states, key=lambda state: state.energy)


def test_higher_state_is_replaced_by_lowest_state(nitrogen_states):
    engine, neutral_state, (lowest_state, *_, highest_state) = nitrogen_states
    assert 0.05 < (highest_state.energy - lowest_state.energy) * HARTREE_EV < 0.9
    actual_state = find_lowest_state(engine, neutral_state, 1, current_state=highest_state)
    assert actual_state.energy == pytest.approx(lowest_state.energy, abs=2e-5)
    assert (
        abs(compute_carrier_orbital(engine, actual_state) @ compute_carrier_orbital(engine, highest_state))
        < 0.1
    )
    assert find_lowest_state(engine, neutral_state, 1, current_state=lowest_state) is lowest_state


def test_lowest_state_is_independent_of_orbital_order(nitrogen_states):
    engine, neutral_state, (lowest_state, *_) = nitrogen_states
    swapped_coeff = neutral_state.mo_coeff.copy()
    swapped_indices = [neutral_state.homo_index - 2, neutral_state.homo_index]
    swapped_coeff[:, :, swapped_indices] = swapped_coeff[:, :, swapped_indices[::-1]]
    for state in (neutral_state, replace(neutral_state, mo_coeff=swapped_coeff)):
        assert find_lowest_state(engine, state, 1).energy == pytest.approx(lowest_state.energy, abs=2e-5)


@pytest.mark.parametrize(
    ("smiles", "expected_ev", "expected_s_squared"),
    [
        ("C=C[N+](=O)[O-]", 10.686, 0.760),  # the hole is on one oxygen
        ("C[N+](=O)[O-]", 10.874, 0.768),  # the hole is on one oxygen, breaking the mirror plane
        pytest.param("O=[N+]([O-])c1cccs1", 9.592, 0.952, marks=pytest.mark.slow),  # spin polarisation
    ],
)
def test_nitro_cation_state_matches_pyscf_stability_analysis(smiles, expected_ev, expected_s_squared):
    engine, positions, mirror = create_test_engine(smiles)
    neutral_state = relax_geometry(
        engine, engine.run_scf(positions, mirror=mirror), 50, Checkpoint()
    ).scf_result
    ion_state = find_lowest_state(engine, neutral_state, 1)
    assert (ion_state.energy - neutral_state.energy) * HARTREE_EV == pytest.approx(expected_ev, abs=0.003)
    assert ion_state.s_squared == pytest.approx(expected_s_squared, abs=0.005)


def test_excited_state_is_unstable_and_ground_state_is_stable():
    engine, positions, mirror = create_test_engine("O")
    neutral_state = engine.run_scf(positions, mirror=mirror)
    ground_state, excited_state = (
        engine.run_mom_scf(neutral_state.make_ion_guess(1, neutral_state.homo_index - offset), 1e-4, 30)
        for offset in range(2)
    )
    assert excited_state.energy > ground_state.energy + 0.05
    assert engine.find_instability(ground_state) is None
    assert engine.run_mom_scf(engine.find_instability(excited_state), 1e-4, 30).energy == pytest.approx(
        ground_state.energy, abs=2e-5
    )


def test_hole_delocalizes_over_perpendicular_degenerate_pi_systems():
    engine, positions, mirror = create_test_engine("C=C=C")
    neutral_state = engine.run_scf(positions, mirror=mirror)
    localized_state = engine.run_mom_scf(neutral_state.make_ion_guess(1, neutral_state.homo_index), 1e-4, 30)
    delocalized_state = find_lowest_state(engine, neutral_state, 1)
    assert (localized_state.energy - delocalized_state.energy) * HARTREE_EV > 0.03
    assert find_other_component(engine, neutral_state, delocalized_state).energy == pytest.approx(
        localized_state.energy, abs=2e-5
    )


def test_projected_state_is_selected_only_if_lower(nitrogen_states):
    engine, neutral_state, (lowest_state, *_, highest_state) = nitrogen_states
    compressed_state = engine.run_scf(0.98 * neutral_state.positions, 1, guess=lowest_state)
    assert select_lower_projected_state(engine, highest_state, compressed_state).energy == pytest.approx(
        lowest_state.energy, abs=2e-5
    )
    assert select_lower_projected_state(engine, lowest_state, highest_state) is lowest_state
