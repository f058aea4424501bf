import numpy as np
import pytest
from rdkit import Chem
from scipy.spatial.transform import Rotation

from qcflow.geometry.connectivity import has_stretched_bond
from qcflow.molecules.bonds import (
    assign_stereo_from_positions,
    describe_structure_change,
    get_atomic_numbers,
    parse_smiles_with_hydrogens,
)
from qcflow.molecules.embed import embed_molecule
from qcflow.molecules.identity import canonicalize_smiles


def build_molecule(smiles):
    return parse_smiles_with_hydrogens(canonicalize_smiles(smiles)), embed_molecule(smiles).positions


@pytest.mark.parametrize("smiles", ["C1C2CC1C2", "C1SCS1", "O=C/C=C\\O", "C[C@H](F)Cl", "FS(F)(F)(F)(F)F"])
def test_close_contacts_and_stereo_report_no_structure_change(smiles):
    assert describe_structure_change(*build_molecule(smiles)) is None


def test_broken_bond_is_reported():
    mol, positions = build_molecule("CCl")
    positions[1] += 0.6 * (positions[1] - positions[0])
    assert describe_structure_change(mol, positions) == "bond C1-Cl2 broke"


def test_formed_bond_is_reported():
    mol, positions = build_molecule("OCO")
    positions[[0, 2]] += 0.2 * (positions[[2, 0]] - positions[[0, 2]])
    assert describe_structure_change(mol, positions) == "bond O1-O3 formed"


def test_inversion_is_reported_only_for_specified_stereo():
    mol, positions = build_molecule("CC(F)Cl")
    assert describe_structure_change(mol, -positions) is None
    assert (
        describe_structure_change(assign_stereo_from_positions(mol, positions), -positions)
        == "stereocentre C2 inverted"
    )


def set_distance(positions, fixed_atom, moving_atoms, length):
    """Return `positions` with `moving_atoms` translated so that the first is `length` Å from `fixed_atom`."""
    vector = positions[moving_atoms[0]] - positions[fixed_atom]
    new_positions = positions.copy()
    new_positions[moving_atoms] += vector * (length / np.linalg.norm(vector) - 1)
    return new_positions


@pytest.mark.parametrize(("length", "expected"), [(1.88, None), (2.4, "bond C2-C3 broke")])
def test_long_bond_of_glyoxal_cation_is_stretched_not_broken(length, expected):
    mol, neutral_positions = build_molecule("O=CC=O")
    cation_positions = set_distance(neutral_positions, 1, [2, 3, 5], length)
    assert describe_structure_change(mol, cation_positions) == expected
    assert has_stretched_bond(get_atomic_numbers(mol), neutral_positions, cation_positions)


def test_three_centre_bond_may_shift_but_not_open():
    mol, positions = build_molecule("C1=CC2=S(S1)SC=C2")
    central_sulfur = 3
    terminal_sulfur = 4
    assert (
        describe_structure_change(mol, set_distance(positions, central_sulfur, [terminal_sulfur], 2.1))
        is None
    )
    # Rotating one ring's atoms about the ring-fusion carbon lengthens only the S-S bond.
    rotated_atoms = [0, 1, 4, 8, 9]
    pivot = positions[2]
    axis = np.cross(positions[central_sulfur] - pivot, positions[terminal_sulfur] - pivot)
    for angle_rad, expected in ((0.35, None), (0.9, "bond S4-S5 broke")):
        rotated_positions = positions.copy()
        rotated_positions[rotated_atoms] = pivot + Rotation.from_rotvec(
            angle_rad * axis / np.linalg.norm(axis)
        ).apply(positions[rotated_atoms] - pivot)
        assert np.linalg.norm(rotated_positions[terminal_sulfur] - rotated_positions[central_sulfur]) > 2.84
        assert describe_structure_change(mol, rotated_positions) == expected


def test_contact_opposite_sulfur_bond_is_not_ring_closure():
    closed_form, positions = build_molecule("C1=CC2=S(S1)SC=C2")
    open_form = Chem.RWMol(closed_form)
    open_form.RemoveBond(3, 4)
    assert describe_structure_change(open_form, set_distance(positions, 3, [4], 2.2)) is None


def test_disulfide_bond_between_thiones_is_ring_closure():
    dithiete, positions = build_molecule("C1=CSS1")
    dithione = Chem.RWMol(dithiete)
    dithione.RemoveBond(2, 3)
    assert describe_structure_change(dithione, positions) == "bond S3-S4 formed"


def test_dative_bond_between_fragments_is_reported_as_broken():
    mol, positions = build_molecule("[BH3-][NH3+]")
    assert describe_structure_change(mol, set_distance(positions, 0, [1, 5, 6, 7], 3.0)) == "bond B1-N2 broke"


def test_proton_transfer_along_hydrogen_bond_is_reported():
    mol, positions = build_molecule("O=C/C=C\\O")
    assert "broke" in describe_structure_change(mol, set_distance(positions, 0, [8], 1.0))
