"""Distance restraints for structures that ETKDG seldom samples: chelates, planar macrocycles and chairs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice, product

import numpy as np
from ase.data import covalent_radii
from rdkit import Chem, DistanceGeometry, rdBase
from rdkit.Chem import rdDistGeom

from qcflow.errors import CalculationError
from qcflow.molecules.bonds import get_atomic_numbers
from qcflow.molecules.coordination import (
    MIN_MACROCYCLE_SIZE,
    enumerate_trans_pairs,
    find_coordination_centres,
    find_macrocycles,
    remove_bonds,
)
from qcflow.molecules.kekule import AtomPair, get_neighbours

FLEXIBLE_RING_ATOM = Chem.MolFromSmarts("[R&!a&!r3&!$(*=*)]")
_MIN_CHAIR_FLEXIBLE_ATOMS = 5
_MAX_ISOMERS = 8
# Ranges of the ligand-centre-ligand angle.
_TRANS_ANGLES_DEG = (150, 180)
_CIS_ANGLES_DEG = (70, 105)
_TETRAHEDRAL_ANGLES_DEG = (80, 130)
_DEFAULT_ANGLES_DEG = (65, 180)
# Ranges of the angle at a ligand atom, by its hybridisation.
_LIGAND_ANGLES_DEG = {Chem.HybridizationType.SP: (165, 180), Chem.HybridizationType.SP3: (95, 125)}
_TRIGONAL_ANGLES_DEG = (105, 135)
_CHAIR_TORSIONS_DEG = (55, 65)
_ANTI_TORSIONS_DEG = (160, 180)
_CONTACT_SCALE = 0.75  # factor on the van der Waals distances between the atoms around a centre
_CAVITY_MARGIN_ANGSTROM = 1.75  # added to the covalent radii of two adjacent inner atoms


@dataclass(frozen=True)
class DistanceRestraints:
    """A molecule to embed and its distance bounds matrix.

    `bounds` is in Å, in RDKit's layout: upper bounds above the diagonal and lower bounds below it.
    """

    mol: Chem.Mol
    bounds: np.ndarray


def build_coordination_restraints(mol: Chem.Mol) -> Iterator[DistanceRestraints]:
    """Yield the restraints of each coordination isomer, such as fac and mer."""
    if not (centres := find_coordination_centres(mol)):
        return
    # RDKit's bounds across a centre assume that it is tetrahedral, so the ligands are detached.
    skeleton = remove_bonds(mol, [(centre, atom) for centre, ligands in centres.items() for atom in ligands])
    isomers = [enumerate_trans_pairs(mol, centre, ligands) for centre, ligands in centres.items()]
    for trans_pairs_by_centre in islice(product(*isomers), _MAX_ISOMERS):
        bounds = _build_loose_bounds(skeleton, set(centres).union(*centres.values()))
        for (centre, ligands), trans_pairs in zip(centres.items(), trans_pairs_by_centre, strict=True):
            _restrain_centre(skeleton, bounds, centre, ligands, trans_pairs)
        if DistanceGeometry.DoTriangleSmoothing(bounds, 0.05):
            yield DistanceRestraints(skeleton, bounds)


def build_macrocycle_restraints(mol: Chem.Mol) -> Iterator[DistanceRestraints]:
    """Yield restraints that orient every small ring of a macrocycle inwards, as in a porphyrin."""
    rings = [set(ring) for ring in mol.GetRingInfo().AtomRings()]
    pairs = set()
    for macrocycle in find_macrocycles(mol):
        shared_atom_sets = [ring & macrocycle for ring in rings if len(ring) < MIN_MACROCYCLE_SIZE]
        cavity_atoms = {
            atom
            for atoms in shared_atom_sets
            if len(atoms) == 3
            for atom in atoms
            if len(atoms & {*get_neighbours(mol, atom)}) == 2
        }
        pairs |= {
            (i, j)
            for i, j in combinations(sorted(cavity_atoms), 2)
            if len(Chem.GetShortestPath(mol, i, j)) in (4, 5)
        }
    if pairs:
        radii = covalent_radii[get_atomic_numbers(mol)]
        restrained_atoms = {atom for pair in pairs for atom in pair}
        hydrogens = {
            neighbour
            for atom in restrained_atoms
            for neighbour in get_neighbours(mol, atom)
            if mol.GetAtomWithIdx(neighbour).GetAtomicNum() == 1
        }
        bounds = _build_loose_bounds(mol, restrained_atoms | hydrogens)
        for i, j in pairs:
            upper_bound = radii[i] + radii[j] + _CAVITY_MARGIN_ANGSTROM
            _set_bounds(bounds, i, j, upper_bound - 0.7, upper_bound)
        if DistanceGeometry.DoTriangleSmoothing(bounds, 0.05):
            yield DistanceRestraints(mol, bounds)


def build_chair_restraints(mol: Chem.Mol) -> Iterator[DistanceRestraints]:
    """Yield restraints that make every saturated six-membered ring a chair with equatorial substituents.

    Unrestrained sampling finds the chair of one ring, but seldom those of several rings simultaneously.
    """
    if not (chairs := find_chair_rings(mol)):
        return
    bounds = _build_loose_bounds(mol, set())
    flexible_atoms = _find_flexible_atoms(mol)
    for ring in chairs:
        atoms = [mol.GetAtomWithIdx(index) for index in ring]
        for start in range(3):
            _restrain_torsion(bounds, ring[start : start + 4], _CHAIR_TORSIONS_DEG)
        if any(atom.GetChiralTag() for atom in atoms):
            continue  # the stereochemistry may require an axial substituent
        for ring_index, atom in enumerate(atoms):
            substituents = [
                neighbour
                for neighbour in atom.GetNeighbors()
                if neighbour.GetIdx() not in ring and neighbour.GetAtomicNum() > 1
            ]
            if len(substituents) == 1 and atom.GetIdx() in flexible_atoms:
                for direction in (1, -1):
                    path = [ring[(ring_index + direction * offset) % 6] for offset in range(3)]
                    _restrain_torsion(bounds, [substituents[0].GetIdx(), *path], _ANTI_TORSIONS_DEG)
    if DistanceGeometry.DoTriangleSmoothing(bounds, 0.05):
        yield DistanceRestraints(mol, bounds)


def find_chair_rings(mol: Chem.Mol) -> list[tuple[int, ...]]:
    """Return the unbridged six-membered rings that are saturated enough to have chair and boat forms."""
    flexible_atoms = _find_flexible_atoms(mol)
    rings = mol.GetRingInfo().AtomRings()
    return [
        ring
        for ring in rings
        if len(ring) == 6
        and len(flexible_atoms.intersection(ring)) >= _MIN_CHAIR_FLEXIBLE_ATOMS
        and not any(2 < len(set(ring).intersection(other_ring)) < 6 for other_ring in rings)
    ]


def _find_flexible_atoms(mol: Chem.Mol) -> set[int]:
    return {index for (index,) in mol.GetSubstructMatches(FLEXIBLE_RING_ATOM)}


def _restrain_torsion(bounds: np.ndarray, path: Sequence[int], torsion_range_deg: tuple[int, int]) -> None:
    """Set the 1-4 distance bounds of the four atoms in `path` to correspond to `torsion_range_deg`."""
    distances = (bounds + bounds.T)[np.ix_(path, path)] / 2
    bond_length = distances[1, 2]
    # Axial and radial coordinates of each end atom about the central bond, with the origin at path[1].
    axial_offsets = [
        (distances[end, 1] ** 2 + bond_length**2 - distances[end, 2] ** 2) / (2 * bond_length)
        for end in (0, 3)
    ]
    radial_offsets = [
        np.sqrt(distances[end, 1] ** 2 - offset**2) for end, offset in zip((0, 3), axial_offsets, strict=True)
    ]
    distance_range = np.hypot(
        axial_offsets[1] - axial_offsets[0],
        _compute_distances(radial_offsets[0], radial_offsets[1], torsion_range_deg),
    )
    _set_bounds(bounds, path[0], path[3], *distance_range)


def _build_loose_bounds(mol: Chem.Mol, atoms: set[int]) -> np.ndarray:
    """Return RDKit's bounds matrix, with reduced lower bounds from `atoms` to atoms over 3 bonds away."""
    try:
        with rdBase.BlockLogs():
            bounds = rdDistGeom.GetMoleculeBoundsMatrix(mol, doTriangleSmoothing=False)
    except RuntimeError:
        raise CalculationError(
            "embedding", "RDKit cannot build a distance bounds matrix for these bonds"
        ) from None
    is_selected = np.isin(np.arange(len(bounds)), list(atoms))
    is_contact = (Chem.GetDistanceMatrix(mol, force=True) > 3) & (is_selected[:, None] | is_selected)
    bounds[np.tril(is_contact)] *= _CONTACT_SCALE
    return bounds


def _restrain_centre(
    skeleton: Chem.Mol, bounds: np.ndarray, centre: int, ligands: list[int], trans_pairs: list[AtomPair]
) -> None:
    radii = covalent_radii[get_atomic_numbers(skeleton)]
    bond_lengths = radii[centre] + radii
    for ligand in ligands:
        _set_bounds(bounds, centre, ligand, bond_lengths[ligand] - 0.05, bond_lengths[ligand] + 0.1)
        angles_deg = _LIGAND_ANGLES_DEG.get(
            skeleton.GetAtomWithIdx(ligand).GetHybridization(), _TRIGONAL_ANGLES_DEG
        )
        for neighbour in set(get_neighbours(skeleton, ligand)).difference(ligands):
            neighbour_distance = bounds[min(ligand, neighbour), max(ligand, neighbour)]
            _set_bounds(
                bounds,
                centre,
                neighbour,
                *_compute_distances(bond_lengths[ligand], neighbour_distance, angles_deg),
            )
    trans_atoms = {ligand for pair in trans_pairs for ligand in pair}
    topological_distances = Chem.GetDistanceMatrix(skeleton, force=True)
    for i, j in combinations(sorted(ligands), 2):
        if topological_distances[i, j] <= 2:
            continue  # the ligand fixes this distance, as in a carboxylate or a cyclopentadienyl
        if (i, j) in trans_pairs:
            angles_deg = _TRANS_ANGLES_DEG
        elif trans_atoms & {i, j}:
            angles_deg = _CIS_ANGLES_DEG
        else:
            angles_deg = _TETRAHEDRAL_ANGLES_DEG if trans_atoms or len(ligands) == 4 else _DEFAULT_ANGLES_DEG
        _set_bounds(
            bounds, i, j, *_compute_distances(bond_lengths[i] + 0.05, bond_lengths[j] + 0.05, angles_deg)
        )


def _compute_distances(first_length: float, second_length: float, angles_deg: tuple[int, int]) -> np.ndarray:
    """Return the distance between the ends of two bonds from one atom, for each angle in `angles_deg`."""
    return np.sqrt(
        first_length**2 + second_length**2 - 2 * first_length * second_length * np.cos(np.radians(angles_deg))
    )


def _set_bounds(
    bounds: np.ndarray, first_atom: int, second_atom: int, lower_bound: float, upper_bound: float
) -> None:
    bounds[max(first_atom, second_atom), min(first_atom, second_atom)] = lower_bound
    bounds[min(first_atom, second_atom), max(first_atom, second_atom)] = upper_bound
