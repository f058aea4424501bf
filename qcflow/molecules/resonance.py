"""Normalisation of the resonance forms that RDKit treats as distinct: zwitterionic and quinoid forms."""

from itertools import product

import numpy as np
from rdkit import Chem

from qcflow.molecules.kekule import AtomPair, kekulize_molecule, set_bond_type, transfer_charge

# Excludes adjacent charges, which are the conventional representation of a nitro group or an N-oxide.
_CATION = Chem.MolFromSmarts("[$([#7,#8,#16,#34;a,$(*=*)]),#6X3;+;!$(*~[-,-2,-3,-4])]")
_ANION = Chem.MolFromSmarts("[#6X3,#7X2,#8X1,#16X1,#34X1;-;!$(*~[+,+2,+3])]")
_QUINOID_BOND = Chem.MolFromSmarts("a=;@*")
_UNCUMULATED_DOUBLE_BOND = Chem.MolFromSmarts("[!$(*(=*)=*)]=[!$(*(=*)=*)]")


def find_preferred_resonance_form(mol: Chem.Mol, smiles: str) -> Chem.RWMol | None:
    """Return a form with one charge pair fewer or more double bonds in six-membered rings, or None.

    `smiles`, the SMILES of `mol`, is a fast prefilter. A double bond with specified stereo is never moved.
    """
    charge_pairs = []
    if "+" in smiles:
        charge_pairs = list(product(mol.GetSubstructMatches(_CATION), mol.GetSubstructMatches(_ANION)))
    is_quinoid = "=" in smiles and mol.HasSubstructMatch(_QUINOID_BOND)
    if not (charge_pairs or is_quinoid):
        return None
    form = kekulize_molecule(mol)
    ranks = list(Chem.CanonicalRankAtoms(mol))
    source_bonds = [
        pair
        for pair in form.GetSubstructMatches(_UNCUMULATED_DOUBLE_BOND)
        if form.GetBondBetweenAtoms(*pair).GetStereo() <= Chem.BondStereo.STEREOANY
    ]
    unsaturated_atoms = {atom for pair in source_bonds for atom in pair}
    for (cation,), (anion,) in sorted(charge_pairs, key=lambda pair: [ranks[atom] for (atom,) in pair]):
        # A carbocation gains a double bond, and an iminium or oxonium atom loses one.
        is_carbocation = mol.GetAtomWithIdx(cation).GetAtomicNum() == 6
        if is_carbocation != (cation in unsaturated_atoms):
            target_bonds = _assign_double_bonds(mol, (unsaturated_atoms | {anion}) ^ {cation}, ranks)
            if target_bonds is not None:
                transfer_charge(form, cation, anion)
                return _move_double_bonds(form, source_bonds, target_bonds)
    target_bonds = _assign_double_bonds(mol, unsaturated_atoms, ranks) if is_quinoid else None
    if (
        target_bonds
        and _mark_six_ring_bonds(mol, target_bonds).sum() > _mark_six_ring_bonds(mol, source_bonds).sum()
    ):
        return _move_double_bonds(form, source_bonds, target_bonds)
    return None


def _assign_double_bonds(mol: Chem.Mol, atoms: set[int], ranks: list[int]) -> list[AtomPair] | None:
    """Return the perfect matching of `atoms` with the most bonds in six-membered rings, or None."""
    # Deferred import: few molecules need scipy.optimize.
    from scipy.optimize import Bounds, LinearConstraint, milp

    # Canonical order makes tie-breaking independent of the input atom order.
    sorted_atoms = np.array(sorted(atoms, key=ranks.__getitem__), dtype=int)
    edges = np.argwhere(np.triu(Chem.GetAdjacencyMatrix(mol)[np.ix_(sorted_atoms, sorted_atoms)]))
    if not len(edges):
        return None
    pairs = [(begin, end) for begin, end in sorted_atoms[edges].tolist()]
    incidence = (edges == np.arange(len(sorted_atoms))[:, None, None]).any(axis=2)
    result = milp(
        -_mark_six_ring_bonds(mol, pairs),
        integrality=1,
        bounds=Bounds(0, 1),
        constraints=LinearConstraint(incidence, 1, 1),
    )
    return [pairs[index] for index in np.flatnonzero(result.x > 0.5)] if result.success else None


def _mark_six_ring_bonds(mol: Chem.Mol, pairs: list[AtomPair]) -> np.ndarray:
    return np.array([mol.GetBondBetweenAtoms(*pair).IsInRingSize(6) for pair in pairs], dtype=float)


def _move_double_bonds(
    mol: Chem.RWMol, source_bonds: list[AtomPair], target_bonds: list[AtomPair]
) -> Chem.RWMol:
    for pairs, bond_type in ((source_bonds, Chem.BondType.SINGLE), (target_bonds, Chem.BondType.DOUBLE)):
        for pair in pairs:
            set_bond_type(mol, *pair, bond_type)
    return mol
