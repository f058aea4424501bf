"""Truncation of solubilising side chains to methyl, which leaves the π system unchanged."""

from rdkit import Chem

from qcflow.molecules.identity import canonicalize_smiles

_SATURATED_CHAIN_CARBON = Chem.MolFromSmarts("[CX4;!R]")


def trim_side_chains(smiles: str) -> str:
    """Return the canonical SMILES with every pendant alkyl group replaced by methyl.

    An alkyl chain that links two groups is kept.
    """
    mol = Chem.RWMol(Chem.MolFromSmiles(smiles))
    chain_atoms = {
        index for (index,) in mol.GetSubstructMatches(_SATURATED_CHAIN_CARBON, maxMatches=mol.GetNumAtoms())
    }
    # An attachment atom is a chain carbon bonded to a heavy atom outside the chain.
    attachment_atoms = {
        index
        for index in chain_atoms
        if any(
            neighbour.GetIdx() not in chain_atoms for neighbour in mol.GetAtomWithIdx(index).GetNeighbors()
        )
    }
    if not attachment_atoms:
        return smiles
    removed_atoms: set[int] = set()
    while terminal_atoms := {
        index
        for index in chain_atoms - attachment_atoms - removed_atoms
        if sum(
            neighbour.GetIdx() not in removed_atoms for neighbour in mol.GetAtomWithIdx(index).GetNeighbors()
        )
        <= 1
    }:
        removed_atoms |= terminal_atoms
    # A carbon that links two groups is not part of an alkyl group, so each of its branches becomes a methyl.
    for index in chain_atoms - removed_atoms:
        neighbours = {neighbour.GetIdx() for neighbour in mol.GetAtomWithIdx(index).GetNeighbors()}
        if len(neighbours - removed_atoms) > 1:
            removed_atoms -= neighbours
    for index in removed_atoms:
        atom = mol.GetAtomWithIdx(index)
        if all(neighbour.GetIdx() in removed_atoms for neighbour in atom.GetNeighbors()):
            atom.SetAtomicNum(0)
        else:
            atom.SetAtomicNum(1)  # replacing the carbon preserves the configuration of a stereocentre
        atom.SetChiralTag(Chem.ChiralType.CHI_UNSPECIFIED)
        atom.SetNumExplicitHs(0)
    with mol:
        for index in removed_atoms:
            if mol.GetAtomWithIdx(index).GetAtomicNum() == 0:
                mol.RemoveAtom(index)
    Chem.SanitizeMol(mol)
    return canonicalize_smiles(Chem.MolToSmiles(mol))
