"""Detection of stereo elements that a canonical SMILES cannot encode.

A molecule that specifies one is rejected, because its isomers would otherwise share a canonical SMILES.
"""

from collections.abc import Iterator

from rdkit import Chem

from qcflow.molecules.bonds import format_atom_labels
from qcflow.molecules.coordination import (
    MIN_MACROCYCLE_SIZE,
    enumerate_trans_pairs,
    infer_dative_bonds,
    remove_bonds,
)
from qcflow.molecules.kekule import get_neighbours

_CUMULENE_END = Chem.MolFromSmarts("[#6,#7;!$(*(=*)=*)]=[#6X2]=*")
_ATROPISOMER_STEREO = {Chem.BondStereo.STEREOATROPCW, Chem.BondStereo.STEREOATROPCCW}
_DIRECTIONAL_BOND_MARKS = {Chem.BondDir.ENDUPRIGHT, Chem.BondDir.ENDDOWNRIGHT}
# The name of each polyhedron, and its number of ligand pairs at 180°.
_POLYHEDRA = {
    Chem.ChiralType.CHI_SQUAREPLANAR: ("square-planar", 2),
    Chem.ChiralType.CHI_TRIGONALBIPYRAMIDAL: ("trigonal-bipyramidal", 1),
    Chem.ChiralType.CHI_OCTAHEDRAL: ("octahedral", 3),
}


def describe_unsupported_stereo(mol: Chem.Mol, unsanitized_mol: Chem.Mol) -> str | None:
    """Return the rejection reason if `mol` specifies an unsupported stereo element, otherwise None.

    `unsanitized_mol` is the same input, with the stereo marks that RDKit's sanitisation discards.
    """
    stereo_element = next(_find_unsupported_stereo(mol, unsanitized_mol), None)
    return stereo_element and (
        f"specifies {stereo_element}, which qcflow cannot distinguish from the other isomers; "
        "give a SMILES without that stereo element to compute the lowest isomer found"
    )


def has_cumulene(mol: Chem.Mol) -> bool:
    return mol.HasSubstructMatch(_CUMULENE_END)


def clear_polyhedral_stereo(mol: Chem.Mol) -> None:
    """Remove the polyhedral chiral tags of `mol`, whose centres must have only one isomer.

    RDKit assigns such a tag to a metal porphyrin from a 3D file, for example.
    """
    for atom in mol.GetAtoms():
        if atom.GetChiralTag() in _POLYHEDRA:
            atom.SetChiralTag(Chem.ChiralType.CHI_UNSPECIFIED)


def _find_unsupported_stereo(mol: Chem.Mol, unsanitized_mol: Chem.Mol) -> Iterator[str]:
    for bond in mol.GetBonds():
        axis = bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()
        if bond.GetStereo() in _ATROPISOMER_STEREO and _is_stereogenic_axis(mol, axis):
            yield f"an atropisomer about the bond {format_atom_labels(mol, *axis)}"
    for atom in mol.GetAtoms():
        if atom.GetChiralTag() in _POLYHEDRA and _has_polyhedral_isomers(mol, atom):
            polyhedron = _POLYHEDRA[atom.GetChiralTag()][0]
            yield f"the {polyhedron} stereo (cis/trans, fac/mer) of {format_atom_labels(mol, atom.GetIdx())}"
    if not has_cumulene(mol):
        return
    marked_mol = Chem.Mol(unsanitized_mol)
    marked_mol.UpdatePropertyCache(strict=False)
    Chem.GetSymmSSSR(marked_mol)
    Chem.SetAromaticity(marked_mol)
    for chain in _find_cumulenes(marked_mol):
        if _is_stereogenic_axis(marked_mol, chain) and _is_cumulene_specified(marked_mol, chain):
            description = "the axial chirality of the allene" if len(chain) % 2 else "E or Z at the cumulene"
            yield f"{description} {format_atom_labels(marked_mol, *chain)}"


def _find_cumulenes(mol: Chem.Mol) -> Iterator[tuple[int, ...]]:
    for chain in mol.GetSubstructMatches(_CUMULENE_END):
        while next_atoms := _find_double_bond_neighbours(mol, chain[-1]) - set(chain):
            chain = (*chain, next_atoms.pop())
        yield chain


def _find_double_bond_neighbours(mol: Chem.Mol, atom_index: int) -> set[int]:
    bonds = mol.GetAtomWithIdx(atom_index).GetBonds()
    return {bond.GetOtherAtomIdx(atom_index) for bond in bonds if bond.GetBondType() == Chem.BondType.DOUBLE}


def _is_stereogenic_axis(mol: Chem.Mol, axis: tuple[int, ...]) -> bool:
    """Return whether each end of `axis` has two different substituents, hydrogens and lone pairs included."""
    ranks = list(Chem.CanonicalRankAtoms(mol, breakTies=False))
    for end in (axis[0], axis[-1]):
        substituent_ranks = [ranks[atom] for atom in get_neighbours(mol, end) if atom not in axis]
        if not substituent_ranks or len(set(substituent_ranks)) < len(substituent_ranks):
            return False
    return len(axis) == 2 or not 0 < mol.GetRingInfo().MinAtomRingSize(axis[1]) < MIN_MACROCYCLE_SIZE


def _is_cumulene_specified(mol: Chem.Mol, chain: tuple[int, ...]) -> bool:
    ends = chain[0], chain[-1]
    is_allene = len(chain) % 2 == 1
    if mol.GetNumConformers():
        bonds = [bond for atom_index in chain for bond in mol.GetAtomWithIdx(atom_index).GetBonds()]
        if is_allene:
            return mol.GetConformer().Is3D() or any(map(_is_wedge_bond, bonds))
        return all(bond.GetStereo() != Chem.BondStereo.STEREOANY for bond in bonds)
    if is_allene:
        return bool(mol.GetAtomWithIdx(chain[len(chain) // 2]).GetChiralTag())
    substituents = [_find_directional_bond_neighbours(mol, end) for end in ends]
    # A directional bond between the cumulene and a double bond that has another directional bond specifies
    # that double bond, not the cumulene.
    return all(substituents) and any(
        not any(
            _find_directional_bond_neighbours(mol, partner)
            for partner in _find_double_bond_neighbours(mol, atom)
        )
        for atoms in substituents
        for atom in atoms
    )


def _is_wedge_bond(bond: Chem.Bond) -> bool:
    """Return whether the V2000 or V3000 stereo field of `bond` marks a wedge or a hash."""
    properties = bond.GetPropsAsDict(includePrivate=True)
    return properties.get("_MolFileBondStereo") in (1, 6) or properties.get("_MolFileBondCfg") in (1, 3)


def _find_directional_bond_neighbours(mol: Chem.Mol, atom_index: int) -> list[int]:
    bonds = mol.GetAtomWithIdx(atom_index).GetBonds()
    return [
        bond.GetOtherAtomIdx(atom_index) for bond in bonds if bond.GetBondDir() in _DIRECTIONAL_BOND_MARKS
    ]


def _has_polyhedral_isomers(mol: Chem.Mol, atom: Chem.Atom) -> bool:
    centre = atom.GetIdx()
    ligands = get_neighbours(mol, centre)
    if atom.GetTotalNumHs():
        mol_with_hydrogens = Chem.AddHs(mol)
        return _has_polyhedral_isomers(mol_with_hydrogens, mol_with_hydrogens.GetAtomWithIdx(centre))
    ligands += [donor for donor, acceptor in infer_dative_bonds(mol) if acceptor == centre]
    pair_count = _POLYHEDRA[atom.GetChiralTag()][1]
    isomers = [pairs for pairs in enumerate_trans_pairs(mol, centre, ligands) if len(pairs) == pair_count]
    # Two or three chelating ligands make an octahedron chiral.
    fragments = Chem.GetMolFrags(remove_bonds(mol, [(centre, ligand) for ligand in ligands]))
    chelate_count = sum(len(set(atoms).intersection(ligands)) == 2 for atoms in fragments)
    return len(isomers) > 1 or (pair_count == 3 and chelate_count > 1)
