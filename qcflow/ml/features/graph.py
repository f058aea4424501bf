"""A molecule's heavy atoms and bonds as arrays."""

from functools import cached_property

import numpy as np
from rdkit import Chem

RADIUS_COUNT = 4


class MolecularGraph:
    """Per-atom and per-bond arrays, in RDKit's order. `ring_sizes` is 0 for an acyclic atom."""

    def __init__(self, mol: Chem.Mol) -> None:
        self.mol = mol
        ring_info = mol.GetRingInfo()
        atoms = [
            (
                atom.GetAtomicNum(),
                atom.GetFormalCharge(),
                atom.GetTotalNumHs(),
                atom.GetDegree(),
                atom.GetIsAromatic(),
                ring_info.MinAtomRingSize(atom.GetIdx()),
            )
            for atom in map(mol.GetAtomWithIdx, range(mol.GetNumAtoms()))
        ]
        (
            self.atomic_numbers,
            self.formal_charges,
            self.hydrogen_counts,
            self.degrees,
            self.is_aromatic,
            self.ring_sizes,
        ) = np.array(atoms).T
        kekule_mol = Chem.Mol(mol)
        Chem.Kekulize(kekule_mol)
        bonds = [
            (
                bond.GetBeginAtomIdx(),
                bond.GetEndAtomIdx(),
                int(bond.GetBondTypeAsDouble()),
                bond.GetIsAromatic(),
                bond.IsInRing(),
            )
            for bond in map(kekule_mol.GetBondWithIdx, range(mol.GetNumBonds()))
        ]
        self.begin_indices, self.end_indices, self.kekule_orders, aromatic_flags, ring_flags = (
            np.array(bonds, int).reshape(-1, 5).T
        )
        self.is_aromatic_bond = aromatic_flags > 0
        self.is_ring_bond = ring_flags > 0
        self.atom_count = len(atoms)

    def sum_over_bonds(self, bond_values: np.ndarray) -> np.ndarray:
        """Return, for each atom, the sum of `bond_values` over its bonds."""
        return np.bincount(self.begin_indices, bond_values, self.atom_count) + np.bincount(
            self.end_indices, bond_values, self.atom_count
        )

    @cached_property
    def distances(self) -> np.ndarray:
        """The topological distances in bonds, shape (atoms, atoms); `atom_count` between fragments."""
        return np.minimum(Chem.GetDistanceMatrix(self.mol), self.atom_count)

    @cached_property
    def is_unsaturated(self) -> np.ndarray:
        return self.sum_over_bonds(self.kekule_orders > 1) > 0

    @cached_property
    def bond_types(self) -> np.ndarray:
        """The bond order, or 4 for an aromatic bond."""
        return np.where(self.is_aromatic_bond, 4, self.kekule_orders)

    @cached_property
    def estimated_dihedrals(self) -> np.ndarray:
        """Each bond's dihedral angle in radians, estimated from the steric crowding at its two atoms."""
        branch_counts = np.maximum(self.degrees - 2, 0)
        # A five-membered ring has wider exocyclic angles, so it causes less steric hindrance.
        ring_factor = np.where(self.ring_sizes == 5, 0.6, 1.0)
        steric_size = (np.minimum(self.hydrogen_counts, 1) * 0.5 + branch_counts * 1.2) * ring_factor
        steric_size = np.where(self.degrees == 1, np.where(self.atomic_numbers > 10, 0.9, 0.45), steric_size)
        neighbour_size = (self.distances == 1) @ steric_size
        begin_hindrance = neighbour_size[self.begin_indices] - steric_size[self.end_indices]
        end_hindrance = neighbour_size[self.end_indices] - steric_size[self.begin_indices]
        bond_branch_counts = branch_counts[self.begin_indices] + branch_counts[self.end_indices]
        crowding = (
            begin_hindrance
            * end_hindrance
            * np.select([bond_branch_counts >= 2, bond_branch_counts == 1], [1.0, 0.35], 0.05)
        )
        is_rotatable = (self.kekule_orders == 1) & ~self.is_ring_bond
        return np.radians(75) * is_rotatable * crowding / (crowding + 1.0)

    @cached_property
    def environments(self) -> np.ndarray:
        """The hash of each atom's environment at each radius, shape (RADIUS_COUNT, atoms).

        The Morgan algorithm is implemented here so that saved models do not depend on RDKit's hash function.
        """
        hashes = np.zeros(self.atom_count, np.uint64)
        for invariant in (
            self.atomic_numbers,
            self.formal_charges + 8,
            self.hydrogen_counts,
            self.degrees,
            self.ring_sizes,
        ):
            hashes = hash_integers(hashes + invariant.astype(np.uint64))
        hashes_by_radius = [hashes]
        bond_types = self.bond_types.astype(np.uint64)
        for _ in range(RADIUS_COUNT - 1):
            hash_sums = hashes.copy()
            np.add.at(hash_sums, self.begin_indices, hash_integers(hashes[self.end_indices] + bond_types))
            np.add.at(hash_sums, self.end_indices, hash_integers(hashes[self.begin_indices] + bond_types))
            hashes_by_radius.append(hashes := hash_integers(hash_sums))
        return np.array(hashes_by_radius)

    @cached_property
    def bond_environments(self) -> np.ndarray:
        """The hash of each bond's environment at each radius, shape (RADIUS_COUNT, bonds)."""
        atom_hash_sums = hash_integers(self.environments[:, self.begin_indices]) + hash_integers(
            self.environments[:, self.end_indices]
        )
        return hash_integers(atom_hash_sums + self.bond_types.astype(np.uint64))


def hash_integers(values: np.ndarray) -> np.ndarray:
    """Hash uint64 values: multiply by an odd constant, then XOR the high bits into the low bits."""
    values = values * np.uint64(0x9E3779B97F4A7C15)
    return values ^ (values >> np.uint64(29))
