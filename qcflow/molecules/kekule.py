"""Bond editing of Kekulé structures, and reassignment of the double bonds in their ring systems."""

from collections.abc import Iterable, Sequence

from rdkit import Chem

AtomPair = tuple[int, int]

_RING_DOUBLE_BOND = Chem.MolFromSmarts("*=;@*")
_UNCUMULATED_RING_DOUBLE_BOND = Chem.MolFromSmarts("[!$(*(=*)=*)]=;@[!$(*(=*)=*)]")


def kekulize_molecule(mol: Chem.Mol) -> Chem.RWMol:
    """Return an editable Kekulé copy of `mol` with frozen hydrogen counts."""
    mol_copy = Chem.RWMol(mol)
    Chem.Kekulize(mol_copy, clearAromaticFlags=True)
    for atom in mol_copy.GetAtoms():
        freeze_hydrogen_count(atom)
    return mol_copy


def freeze_hydrogen_count(atom: Chem.Atom) -> None:
    """Prevent RDKit from adding or removing hydrogens when the bonds or the charge of `atom` change."""
    if not atom.GetNoImplicit():
        atom.SetNumExplicitHs(atom.GetTotalNumHs())
        atom.SetNoImplicit(True)


def get_neighbours(mol: Chem.Mol, atom_index: int) -> list[int]:
    return [atom.GetIdx() for atom in mol.GetAtomWithIdx(atom_index).GetNeighbors()]


def transfer_charge(mol: Chem.RWMol, source: int, target: int) -> None:
    """Move one positive formal charge from atom `source` to atom `target`."""
    for index, charge_change in ((source, -1), (target, 1)):
        atom = mol.GetAtomWithIdx(index)
        atom.SetFormalCharge(atom.GetFormalCharge() + charge_change)


def set_bond_type(mol: Chem.RWMol, begin: int, end: int, bond_type: Chem.BondType) -> None:
    """Add or change a bond. A dative bond points from `begin` to `end`, and chirality is preserved."""
    bond = mol.GetBondBetweenAtoms(begin, end)
    if bond and (bond_type != Chem.BondType.DATIVE or bond.GetBeginAtomIdx() == begin):
        if bond.GetBondType() != bond_type:
            bond.SetBondType(bond_type)
            bond.SetStereo(Chem.BondStereo.STEREONONE)
        return
    if bond:
        # A chiral tag refers to the order of the atom's bonds, and the re-added bond becomes the last.
        for index, neighbour in ((begin, end), (end, begin)):
            if get_neighbours(mol, index)[::-1].index(neighbour) % 2:
                mol.GetAtomWithIdx(index).InvertChirality()
        mol.RemoveBond(begin, end)
    mol.AddBond(begin, end, bond_type)


def update_properties(mol: Chem.Mol) -> None:
    """Recompute valences and rings after an edit, without RDKit's valence check."""
    mol.ClearComputedProps()
    mol.UpdatePropertyCache(strict=False)
    Chem.GetSymmSSSR(mol)


def find_ring_system(mol: Chem.Mol, seed_atoms: Iterable[int], linking_atoms: Iterable[int] = ()) -> set[int]:
    """Return `seed_atoms` and the atoms conjugated with them by ring bonds, also via `linking_atoms`."""
    matches = mol.GetSubstructMatches(_UNCUMULATED_RING_DOUBLE_BOND, maxMatches=mol.GetNumBonds())
    conjugated_atoms = {atom for pair in matches for atom in pair}.union(linking_atoms)
    system_atoms = set(seed_atoms)
    frontier = list(system_atoms)
    for atom in frontier:
        for neighbour in conjugated_atoms.intersection(get_neighbours(mol, atom)) - system_atoms:
            if mol.GetBondBetweenAtoms(atom, neighbour).IsInRing():
                system_atoms.add(neighbour)
                frontier.append(neighbour)
    return system_atoms


def rank_skeleton_atoms(mol: Chem.Mol) -> list[int]:
    """Return canonical atom ranks that ignore ring bond orders, and so are equal for all Kekulé forms."""
    skeleton = Chem.RWMol(mol)
    for pair in mol.GetSubstructMatches(_RING_DOUBLE_BOND, maxMatches=mol.GetNumBonds()):
        set_bond_type(skeleton, pair[0], pair[1], Chem.BondType.SINGLE)
    update_properties(skeleton)
    return list(Chem.CanonicalRankAtoms(skeleton))


def reassign_double_bonds(
    mol: Chem.Mol, system_atoms: set[int], saturated_atoms: set[int], ranks: Sequence[int]
) -> Chem.RWMol | None:
    """Return a copy with one double bond on each of `system_atoms` except `saturated_atoms`, or None."""
    adjacency = {
        atom: {
            neighbour
            for neighbour in get_neighbours(mol, atom)
            if neighbour in system_atoms and mol.GetBondBetweenAtoms(atom, neighbour).IsInRing()
        }
        for atom in system_atoms
    }
    double_bonds = _find_perfect_matching(system_atoms - saturated_atoms, adjacency, ranks)
    if double_bonds is None:
        return None
    mol_copy = Chem.RWMol(mol)
    for atom, neighbours in adjacency.items():
        for neighbour in neighbours:
            is_double = (atom, neighbour) in double_bonds or (neighbour, atom) in double_bonds
            set_bond_type(
                mol_copy, atom, neighbour, Chem.BondType.DOUBLE if is_double else Chem.BondType.SINGLE
            )
    return mol_copy


def _find_perfect_matching(
    atoms: set[int], adjacency: dict[int, set[int]], ranks: Sequence[int]
) -> set[AtomPair] | None:
    """Return a perfect matching of `atoms`, or None if there is none.

    Backtracking starts from the most constrained atom and follows `ranks`, so the result is canonical.
    """
    if len(atoms) % 2:
        return None
    if not atoms:
        return set()
    atom = min(atoms, key=lambda index: (len(adjacency[index] & atoms), ranks[index]))
    for neighbour in sorted(adjacency[atom] & atoms, key=ranks.__getitem__):
        if (pairs := _find_perfect_matching(atoms - {atom, neighbour}, adjacency, ranks)) is not None:
            return pairs | {(atom, neighbour)}
    return None


def write_smiles(mol: Chem.Mol) -> str:
    """Return the SMILES of an edited molecule, with E/Z marks regenerated for its current double bonds."""
    mol_copy = Chem.RWMol(mol)
    update_properties(mol_copy)
    for bond in mol_copy.GetBonds():
        bond.SetBondDir(Chem.BondDir.NONE)
    Chem.SetDoubleBondNeighborDirections(mol_copy)
    return str(Chem.MolToSmiles(mol_copy))


def count_aromatic_atoms(mol: Chem.Mol, omitted_bonds: Iterable[AtomPair] = ()) -> int:
    mol_copy = Chem.RWMol(mol)
    for pair in omitted_bonds:
        mol_copy.RemoveBond(*pair)
    update_properties(mol_copy)
    Chem.SetAromaticity(mol_copy)
    return len(mol_copy.GetAromaticAtoms())
