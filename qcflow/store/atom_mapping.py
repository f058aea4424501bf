"""Conversion of a record to another SMILES of the same molecule, which reorders its atoms."""

from collections.abc import Iterator

import numpy as np
from rdkit import Chem
from rdkit.Chem import Crippen

from qcflow.errors import InputError
from qcflow.geometry.connectivity import METALS
from qcflow.molecules.bonds import describe_structure_change, parse_smiles_with_hydrogens
from qcflow.molecules.identity import canonicalize_smiles
from qcflow.record import Record

_MAX_MAPPINGS = 1000
_ACCEPTOR_ATOMIC_NUMBERS = METALS | {5, 14, 32}
_DONOR_ATOMIC_NUMBERS = {7, 8, 15, 16, 34}


def convert_record_smiles(record: Record, smiles: str) -> Record:
    """Return `record` in the atom order of `smiles`. Raise `InputError` if the atoms cannot be mapped.

    The results of plugin parts are copied unchanged, so they must not depend on the atom order.
    """
    if record.smiles == smiles:
        return record
    record = record.model_copy(deep=True)
    computed_smiles = (
        smiles if record.computed_smiles == record.smiles else canonicalize_smiles(record.computed_smiles)
    )
    if record.neutral:
        atom_order = _find_atom_order(
            record.computed_smiles, computed_smiles, np.array(record.neutral.positions_angstrom)
        )
        record.neutral.lumo_weights = [record.neutral.lumo_weights[index] for index in atom_order]
        for minimum in record.get_geometries().values():
            minimum.positions_angstrom = [minimum.positions_angstrom[index] for index in atom_order]
    record.symbols = [atom.GetSymbol() for atom in parse_smiles_with_hydrogens(computed_smiles).GetAtoms()]
    if record.logp is not None:
        # Crippen's logP depends on the Lewis structure.
        record.logp = Crippen.MolLogP(parse_smiles_with_hydrogens(smiles))
    record.smiles = smiles
    record.computed_smiles = computed_smiles
    return record


def _find_atom_order(old_smiles: str, new_smiles: str, positions: np.ndarray) -> list[int]:
    """Return the index in `old_smiles` of each atom of `new_smiles`, hydrogens included."""
    old_mol = parse_smiles_with_hydrogens(old_smiles)
    new_mol = parse_smiles_with_hydrogens(new_smiles)
    if old_mol.GetNumAtoms() == new_mol.GetNumAtoms():
        if order := old_mol.GetSubstructMatch(new_mol, useChirality=True):
            return list(order)
        # The Lewis structures differ. Skeletons have no stereochemistry, so `positions` selects the mapping.
        for old_graph, new_graph in (
            (old_mol, new_mol),
            (_remove_metal_bonds(old_mol), _remove_metal_bonds(new_mol)),
        ):
            if orders := list(_enumerate_skeleton_orders(old_graph, new_graph)):
                return next(
                    (order for order in orders if not describe_structure_change(new_mol, positions[order])),
                    orders[0],
                )
    raise InputError(f"the atoms of {old_smiles} cannot be mapped to those of {new_smiles}")


def _remove_metal_bonds(mol: Chem.Mol) -> Chem.Mol:
    """Remove bonds from donor atoms to a metal, B, Si or Ge, in which two SMILES of a chelate may differ."""
    editable_mol = Chem.RWMol(mol)
    for bond in mol.GetBonds():
        atomic_numbers = {bond.GetBeginAtom().GetAtomicNum(), bond.GetEndAtom().GetAtomicNum()}
        if atomic_numbers & _ACCEPTOR_ATOMIC_NUMBERS and atomic_numbers & _DONOR_ATOMIC_NUMBERS:
            editable_mol.RemoveBond(bond.GetBeginAtomIdx(), bond.GetEndAtomIdx())
    return editable_mol.GetMol()


def _enumerate_skeleton_orders(old_mol: Chem.Mol, new_mol: Chem.Mol) -> Iterator[list[int]]:
    """Yield the atom mappings between two skeletons. Either may lack bonds, such as omitted dative bonds."""
    if old_mol.GetNumBonds() < new_mol.GetNumBonds():
        yield from (np.argsort(order).tolist() for order in _enumerate_skeleton_orders(new_mol, old_mol))
        return
    matches = _build_skeleton(old_mol).GetSubstructMatches(
        _build_skeleton(new_mol), uniquify=False, maxMatches=_MAX_MAPPINGS
    )
    old_hydrogens = _list_hydrogens(old_mol)
    new_hydrogens = _list_hydrogens(new_mol)
    for match in matches:
        order = dict(enumerate(match))
        for new_index, old_index in enumerate(match):
            order.update(zip(new_hydrogens[new_index], old_hydrogens[old_index], strict=True))
        yield [order[index] for index in range(len(order))]


def _list_hydrogens(mol: Chem.Mol) -> list[list[int]]:
    """Return, for each explicit atom of the SMILES, the indices of the hydrogens that `AddHs` added."""
    atom_count = Chem.RemoveHs(mol, sanitize=False).GetNumAtoms()
    neighbours = (mol.GetAtomWithIdx(index).GetNeighbors() for index in range(atom_count))
    return [[atom.GetIdx() for atom in atoms if atom.GetIdx() >= atom_count] for atoms in neighbours]


def _build_skeleton(mol: Chem.Mol) -> Chem.Mol:
    """Build the graph without bond orders, charges or hydrogens. Isotopes encode the hydrogen counts."""
    skeleton = Chem.RWMol()
    for index, hydrogen_indices in enumerate(_list_hydrogens(mol)):
        atom = Chem.Atom(mol.GetAtomWithIdx(index).GetAtomicNum())
        atom.SetIsotope(1 + len(hydrogen_indices))
        skeleton.AddAtom(atom)
    for bond in mol.GetBonds():
        atom_indices = bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()
        if max(atom_indices) < skeleton.GetNumAtoms():
            skeleton.AddBond(*atom_indices, Chem.BondType.SINGLE)
    return skeleton.GetMol()
