"""Methyl, hydroxyl and thiol groups on a planar atom, whose two orientations GFN2-xTB ranks poorly.

Positions are in bohr.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from rdkit import Chem

from qcflow.engines.scf_result import ENERGY_RESOLUTION_EH
from qcflow.engines.xtb import XtbCalculator
from qcflow.errors import CalculationError
from qcflow.molecules.bonds import get_atomic_numbers
from qcflow.molecules.embed import RANKING_TOLERANCE_EH
from qcflow.units import HARTREE_EV

_ROTOR = Chem.MolFromSmarts("[CH3,OX2H1,SX2H1]-[X3;a,$([#6]=*),$([#7]C=O)]")
# xTB can prefer the orientation that B3LYP does not, by up to 9 meV for CH3 and 42 meV for OH.
_METHYL_WINDOW_EH = 0.012 / HARTREE_EV
_HYDROXYL_WINDOW_EH = 0.06 / HARTREE_EV


class Rotor(NamedTuple):
    planar_atom: int  # the atom to which the group is attached
    central_atom: int  # the C, O or S of the group
    hydrogens: list[int]
    symmetry_rank: int  # equal for topologically equivalent rotors


def find_rotors(mol: Chem.Mol) -> list[Rotor]:
    """Return the rotors whose rotation by 180° gives a different conformer, not a symmetry-equivalent one."""
    ranks = list(Chem.CanonicalRankAtoms(mol, breakTies=False))

    def get_other_neighbours(index: int, excluded_index: int) -> list[int]:
        neighbours = mol.GetAtomWithIdx(index).GetNeighbors()
        return [atom.GetIdx() for atom in neighbours if atom.GetIdx() != excluded_index]

    return [
        Rotor(planar_atom, central_atom, get_other_neighbours(central_atom, planar_atom), ranks[central_atom])
        for central_atom, planar_atom in mol.GetSubstructMatches(_ROTOR)
        if len({ranks[index] for index in get_other_neighbours(planar_atom, central_atom)}) == 2
    ]


def flip_rotors(positions: np.ndarray, rotors: Iterable[Rotor]) -> np.ndarray:
    """Return a copy of `positions` with each of `rotors` rotated by 180°."""
    positions = positions.copy()
    for rotor in rotors:
        axis = positions[rotor.central_atom] - positions[rotor.planar_atom]
        offsets = positions[rotor.hydrogens] - positions[rotor.central_atom]
        positions[rotor.hydrogens] += 2 * (np.outer(offsets @ axis / (axis @ axis), axis) - offsets)
    return positions


def screen_rotors(mol: Chem.Mol, positions: np.ndarray) -> tuple[np.ndarray, list[list[Rotor]]]:
    """Return the xTB minimum with each rotor in its lower orientation, and the rotors that DFT must rank.

    Those rotors are grouped into topologically equivalent sets.
    """
    atomic_numbers = get_atomic_numbers(mol)
    ambiguous_rotors: dict[int, list[Rotor]] = {}
    for rotor in find_rotors(mol):
        try:
            energy = XtbCalculator(atomic_numbers).compute_energy_and_gradient(positions)[0]
            flipped_positions, flipped_energy = XtbCalculator(atomic_numbers).optimize_geometry(
                flip_rotors(positions, [rotor]), RANKING_TOLERANCE_EH
            )
        except CalculationError:
            continue
        if flipped_energy < energy - ENERGY_RESOLUTION_EH:
            positions = flipped_positions
        window_eh = _METHYL_WINDOW_EH if len(rotor.hydrogens) == 3 else _HYDROXYL_WINDOW_EH
        if ENERGY_RESOLUTION_EH < abs(flipped_energy - energy) < window_eh:
            ambiguous_rotors.setdefault(rotor.symmetry_rank, []).append(rotor)
    return positions, list(ambiguous_rotors.values())
