import pytest

from qcflow.properties.columns import build_result_columns, is_unreliable, list_flags
from qcflow.recipe import Recipe, Spectrum
from qcflow.record import Excitations, Failure, Ion, Neutral, Record, State
from qcflow.units import HARTREE_EV


def make_state(energy_ev, **fields):
    return State(energy_eh=energy_ev / HARTREE_EV, **fields)


def make_other_minimum(ion_ev, neutral_ev):
    return {"energy_eh": ion_ev / HARTREE_EV, "neutral_energy_eh": neutral_ev / HARTREE_EV}


def make_record(neutral=None, hole=None, electron=None, **fields):
    minimum_fields = {"positions_angstrom": [], "max_gradient_eh_bohr": 0, "steps": 1}
    orbital_fields = {
        "frontier_orbitals_eh": [energy_ev / HARTREE_EV for energy_ev in (-7, -6, -2, -1)],
        "lumo_weights": [0.25, 0.75],
    }
    ion_fields = minimum_fields | {"orbital_overlap": 1.0}
    ions = {
        "hole": ion_fields
        | {"vertical": make_state(7.0), "state": make_state(6.9), "neutral": make_state(0.2)}
        | (hole or {}),
        "electron": ion_fields
        | {"vertical": make_state(-1.0), "state": make_state(-1.3), "neutral": make_state(0.4)}
        | (electron or {}),
    }
    return Record(
        **{"smiles": "C=O", "computed_smiles": "C=O", "recipe_key": ""} | fields,
        neutral=Neutral(
            **minimum_fields | orbital_fields | {"state": make_state(0), "dipole_debye": 2} | (neutral or {})
        ),
        ions={carrier: Ion(**values) for carrier, values in ions.items()},
    )


def test_lambda_is_sum_of_relaxation_energies():
    expected = {
        **{"lambda_h_ev": 0.3, "lambda_h_ion_ev": 0.1, "lambda_h_neutral_ev": 0.2},
        **{"lambda_e_ev": 0.7, "lambda_e_ion_ev": 0.3, "lambda_e_neutral_ev": 0.4},
        **{"ip_vertical_ev": 7.0, "ip_adiabatic_ev": 6.9, "ea_vertical_ev": 1.0, "ea_adiabatic_ev": 1.3},
        **{"homo_minus_1_ev": -7, "homo_ev": -6, "lumo_ev": -2, "lumo_plus_1_ev": -1, "gap_ev": 4},
        **{"status": "done", "flags": "", "error": ""},
    }
    columns = build_result_columns(make_record(), Recipe())
    assert {name: columns[name] for name in expected} == pytest.approx(expected)
    assert list(columns) == list(build_result_columns(None, Recipe()))


def test_sum_f_excludes_states_above_cutoff():
    recipe = Recipe(spectrum=Spectrum())
    assert build_result_columns(make_record(), recipe)["status"] == "pending"
    excitations = Excitations(energies_ev=[2.0, 3.5, 3.6], oscillator_strengths=[0.5, 0.25, 1.0])
    columns = build_result_columns(make_record(spectra={recipe.spectrum.key: excitations}), recipe)
    assert (columns["s1_ev"], columns["sum_f"], columns["excitations_ev"]) == (
        2.0,
        0.75,
        "2.0000 3.5000 3.6000",
    )


@pytest.mark.parametrize(
    ("changes", "expected_flag"),
    [
        ({"hole": {"vertical": make_state(7.0, s_squared=0.9)}}, "spin_contamination_h"),
        ({"hole": {"vertical": make_state(6.8)}}, "negative_half_h"),
        ({"electron": {"neutral": make_state(-0.1)}}, "negative_half_e"),
        ({"electron": {"vertical": make_state(0.1)}}, "unbound_anion"),
        ({"hole": {"orbital_overlap": 0.1}}, "state_changed_h"),
        ({"electron": {"largest_twist_deg": 40}}, "large_twist_e"),
        ({"electron": {"rmsd_angstrom": 0.6}}, "large_rmsd_e"),
        ({"hole": {"neutral": make_state(0.2, scf_repairs=["level-shift"])}}, "scf_repaired_h"),
        ({"neutral": {"saddle_energies_eh": [0.1]}}, "saddle_followed"),
        ({"electron": {"on_saddle": True}}, "imaginary_mode_e"),
        ({"neutral": {"frontier_orbitals_eh": [-0.3, -0.2, -0.17, 0]}}, "small_gap"),
        ({"neutral": {"triplet_energy_eh": -0.01}}, "triplet_below_singlet"),
        ({"hole": {"lower_neutral_energy_eh": -0.01}}, "higher_conformer_h"),
        ({"hole": {"other_minima": [make_other_minimum(6.91, 0.25)]}}, "ambiguous_minimum_h"),
        ({"adoptions": 1}, "lower_neutral"),
        ({"computed_smiles": "C"}, "trimmed"),
        ({"failures": {"hole": Failure(cause="reacted", message="")}}, "reacted_h"),
    ],
)
def test_each_check_raises_exactly_one_flag(changes, expected_flag):
    assert list_flags(make_record(**changes)) == [expected_flag]


def test_higher_triplet_and_other_minimum_with_equal_lambda_raise_no_flag():
    assert (
        list_flags(
            make_record({"triplet_energy_eh": 0.01}, {"other_minima": [make_other_minimum(6.92, 0.221)]})
        )
        == []
    )


@pytest.mark.parametrize(("bond_length", "expected"), [(1.85, []), (2.25, ["bond_stretched_e"])])
def test_stretched_bond_is_flagged_but_longer_nonbonded_contact_is_not(bond_length, expected):
    def make_geometry(chlorine_distance, hydrogen_distance):
        return {"positions_angstrom": [[0, 0, 0], [chlorine_distance, 0, 0], [0, hydrogen_distance, 0]]}

    assert (
        list_flags(
            make_record(
                make_geometry(1.72, 2.0),
                make_geometry(1.7, 2.0),
                make_geometry(bond_length, 3.0),
                symbols=["C", "Cl", "H"],
            )
        )
        == expected
    )


@pytest.mark.parametrize(
    ("flags", "column", "expected"),
    [
        ("negative_half_e", "lambda_e_ev", True),
        ("negative_half_e", "lambda_h_ev", False),
        ("spin_contamination_h", "homo_ev", False),
        ("trimmed;spin_contamination_h", "ip_vertical_ev", True),
        ("bond_stretched_e", "lambda_e_ev", True),
        ("ambiguous_minimum_e", "lambda_e_ev", True),
        ("higher_conformer_h", "lambda_h_ev", True),
        ("triplet_below_singlet", "homo_ev", True),
        ("small_gap", "homo_ev", True),
        ("unbound_anion;saddle_followed_e;state_changed_e", "lambda_e_ev", False),
    ],
)
def test_unreliable_flags_apply_only_to_affected_columns(flags, column, expected):
    assert is_unreliable(flags, column) is expected
