"""Comparison of a geometry with the bonds and stereochemistry of its molecule. Positions are in Å."""

import numpy as np
from rdkit import Chem
from rdkit.Chem import rdMolTransforms
from scipy.sparse.csgraph import connected_components

from qcflow.geometry.connectivity import perceive_bonds
from qcflow.molecules.coordination import TRANS_STEREO, find_explicit_dative_bonds

_CIS_STEREO = {Chem.BondStereo.STEREOZ, Chem.BondStereo.STEREOCIS}
_TETRAHEDRAL_CHIRAL_TAGS = {Chem.ChiralType.CHI_TETRAHEDRAL_CW, Chem.ChiralType.CHI_TETRAHEDRAL_CCW}
# The central atom of a trithiapentalene is planar, so the chirality that RDKit perceives there is noise.
_T_SHAPED_ATOM = Chem.MolFromSmarts("[#16,#34,#52;X3;R2;$(*(~[!#6])~[!#6])]")


def parse_smiles_with_hydrogens(smiles: str) -> Chem.Mol:
    """Return the molecule with explicit hydrogens, in the atom order of every stored geometry."""
    return Chem.AddHs(Chem.MolFromSmiles(smiles))


def get_atomic_numbers(mol: Chem.Mol) -> np.ndarray:
    return np.array([atom.GetAtomicNum() for atom in mol.GetAtoms()])


def copy_with_positions(mol: Chem.Mol, positions: np.ndarray) -> Chem.Mol:
    """Return a copy of `mol` with `positions` as its only conformer."""
    mol_copy = Chem.Mol(mol)
    mol_copy.RemoveAllConformers()
    conformer = Chem.Conformer(mol.GetNumAtoms())
    conformer.SetPositions(np.ascontiguousarray(positions, dtype=float))
    mol_copy.AddConformer(conformer)
    return mol_copy


def assign_stereo_from_positions(mol: Chem.Mol, positions: np.ndarray) -> Chem.Mol:
    """Return a copy of `mol` with all stereocentres and double bonds assigned from `positions`."""
    mol_copy = copy_with_positions(mol, positions)
    Chem.AssignStereochemistryFrom3D(mol_copy)
    for (index,) in mol_copy.GetSubstructMatches(_T_SHAPED_ATOM):
        mol_copy.GetAtomWithIdx(index).SetChiralTag(Chem.ChiralType.CHI_UNSPECIFIED)
    return mol_copy


def format_atom_labels(mol: Chem.Mol, *indices: int) -> str:
    return "-".join(f"{mol.GetAtomWithIdx(int(index)).GetSymbol()}{index + 1}" for index in indices)


def describe_structure_change(mol: Chem.Mol, positions: np.ndarray) -> str | None:
    """Describe the first bond or specified stereo element in which `positions` differs from `mol`.

    Return None if the geometry matches the molecule.
    """
    expected_bonds = Chem.GetAdjacencyMatrix(mol).astype(bool)
    actual_bonds = perceive_bonds(get_atomic_numbers(mol), positions, expected_bonds)
    broken_bonds = expected_bonds & ~actual_bonds
    if broken_bonds.any():
        # A chelate ring may open at its dative bond, as it may when the SMILES omits that bond.
        fragment_labels = connected_components(actual_bonds, directed=False)[1]
        for donor, acceptor in find_explicit_dative_bonds(mol):
            if fragment_labels[donor] == fragment_labels[acceptor]:
                broken_bonds[donor, acceptor] = broken_bonds[acceptor, donor] = False
    for changed_bonds, verb in ((broken_bonds, "broke"), (actual_bonds & ~expected_bonds, "formed")):
        if len(pairs := np.argwhere(np.triu(changed_bonds, 1))):
            return f"bond {format_atom_labels(mol, *pairs[0])} {verb}"

    actual_mol = assign_stereo_from_positions(mol, positions)
    for atom, actual_atom in zip(mol.GetAtoms(), actual_mol.GetAtoms(), strict=True):
        if {atom.GetChiralTag(), actual_atom.GetChiralTag()} == _TETRAHEDRAL_CHIRAL_TAGS:
            return f"stereocentre {format_atom_labels(mol, atom.GetIdx())} inverted"
    for bond in mol.GetBonds():
        if bond.GetStereo() in _CIS_STEREO | TRANS_STEREO:
            begin_reference, end_reference = bond.GetStereoAtoms()
            axis = bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()
            dihedral_deg = rdMolTransforms.GetDihedralDeg(
                actual_mol.GetConformer(), begin_reference, *axis, end_reference
            )
            is_cis = abs(dihedral_deg) < 90
            if is_cis != (bond.GetStereo() in _CIS_STEREO):
                return f"double bond {format_atom_labels(mol, *axis)} changed between E and Z"
    return None
