"""Normalisation of dative bonds, whether the input has them as arrows, charge-separated or omitted.

In the normal form, a dative bond that `infer_dative_bonds` restores is omitted, except at boron, where the
conventional representation is charge-separated. Any other dative bond is an arrow at a metal with no fixed
valence, and charge-separated elsewhere.
"""

import re
from itertools import combinations, islice, product

from rdkit import Chem

from qcflow.geometry.connectivity import METALS
from qcflow.molecules.coordination import (
    COORDINATION_CENTRE,
    METAL_SMARTS,
    MIN_MACROCYCLE_SIZE,
    find_explicit_dative_bonds,
    infer_dative_bonds,
    remove_bonds,
)
from qcflow.molecules.kekule import (
    AtomPair,
    count_aromatic_atoms,
    find_ring_system,
    freeze_hydrogen_count,
    get_neighbours,
    kekulize_molecule,
    rank_skeleton_atoms,
    reassign_double_bonds,
    set_bond_type,
    transfer_charge,
    update_properties,
)

_SINGLE = Chem.BondType.SINGLE
_DATIVE = Chem.BondType.DATIVE
_MAX_RESONANCE_FORMS = 216  # 6**3, enough for three fused porphyrins
_ACCEPTOR_PATTERN = re.compile(r"\[(?![CNOScnos][H@+\]-])|[bPp]|B(?!r)")
# Excludes boronic acids and esters: their chelate is in equilibrium with the open form, so the conformer
# search selects between the two by energy.
_STRONG_BORON_ACCEPTOR = Chem.MolFromSmarts("[#5;r{8-},!$(*(-[#8])(-[#8])-[#6])]")
# In a Kekulé structure: a ligand atom whose bond can change between covalent and dative by resonance.
_RESONANT_LIGAND_ATOM = Chem.MolFromSmarts("[$([#7;X3]),$([#8,#16,#34;X2]);R;+0]")
# A dative bond written as a single bond without formal charges, which leaves boron tetravalent.
_UNCHARGED_BORON_DATIVE_BOND = Chem.MolFromSmarts("[#7&v4,#8&v3;+0]-[#5;v4;+0]")
_IONIC_BOND = Chem.MolFromSmarts(f"[-]->[{METAL_SMARTS};+,+2,+3,+4]")
# Sodium and the heavier alkali metals form salts.
_METAL_CATION = Chem.MolFromSmarts(f"[{METAL_SMARTS};+,+2,+3,+4;!#11;!#19;!#37;!#55]")
_ANION = Chem.MolFromSmarts("[-;!$(*~[+])]")


def sanitize_dative_bonds(unsanitized_mol: Chem.Mol) -> Chem.Mol | None:
    """Return a sanitised copy with charge-separated dative bonds to main-group atoms, or None if invalid.

    RDKit counts a dative bond in the valence of its acceptor, and so rejects N->BF3.
    """
    mol = Chem.RWMol(unsanitized_mol)
    mol.UpdatePropertyCache(strict=False)
    for pair in mol.GetSubstructMatches(_UNCHARGED_BORON_DATIVE_BOND):
        if mol.GetAtomWithIdx(pair[1]).GetFormalCharge() == 0:
            transfer_charge(mol, *pair[::-1])
    for donor, acceptor in find_explicit_dative_bonds(mol):
        if mol.GetBondBetweenAtoms(donor, acceptor).GetBondType() == _DATIVE and _has_fixed_valence(
            mol, acceptor
        ):
            _convert_to_single_bond(mol, donor, acceptor)
    if Chem.SanitizeMol(mol, catchErrors=True):
        return None
    Chem.AssignStereochemistry(mol, cleanIt=True, force=True)
    return Chem.RemoveHs(mol)


def join_metal_ion(mol: Chem.Mol) -> Chem.Mol:
    """Bond the metal cation to its anions if `mol` is a chelate written as ions; otherwise return `mol`."""
    cations = mol.GetSubstructMatches(_METAL_CATION)
    anions = mol.GetSubstructMatches(_ANION)
    if len(cations) != 1 or len(anions) != mol.GetAtomWithIdx(metal := cations[0][0]).GetFormalCharge():
        return mol
    complex_mol = kekulize_molecule(mol)
    for (anion,) in anions:
        _convert_to_single_bond(complex_mol, anion, metal)
    update_properties(complex_mol)
    donors = {donor for donor, _ in infer_dative_bonds(complex_mol)}
    ligands = [atoms for atoms in Chem.GetMolFrags(mol) if len(atoms) > 1 and metal not in atoms]
    is_chelate = donors and all(donors.intersection(atoms) for atoms in ligands)
    return complex_mol if is_chelate and len(Chem.GetMolFrags(complex_mol)) == 1 else mol


def has_dative_bond(mol: Chem.Mol, smiles: str) -> bool:
    """Return whether `normalize_dative_bonds` may change `mol`. `smiles`, its SMILES, is a fast prefilter."""
    if not (_ACCEPTOR_PATTERN.search(smiles) and mol.HasSubstructMatch(COORDINATION_CENTRE)):
        return False
    return bool(find_explicit_dative_bonds(mol) or infer_dative_bonds(mol))


def normalize_dative_bonds(mol: Chem.Mol) -> Chem.RWMol:
    """Return a Kekulé copy of `mol` with its dative bonds in normal form."""
    chelate = kekulize_molecule(mol)
    for pair in chelate.GetSubstructMatches(_IONIC_BOND):
        _convert_to_single_bond(chelate, *pair)
    update_properties(chelate)
    dative_bonds = set(find_explicit_dative_bonds(chelate))
    for donor, acceptor in dative_bonds:
        if chelate.GetBondBetweenAtoms(donor, acceptor).GetBondType() != _DATIVE:
            transfer_charge(chelate, donor, acceptor)
    # At a centre with an explicit bond that would not be inferred, only the explicit bonds apply.
    inferred_bonds = set(infer_dative_bonds(_omit_bonds(chelate, dative_bonds)))
    explicit_centres = {acceptor for _, acceptor in dative_bonds - inferred_bonds}
    dative_bonds |= {bond for bond in inferred_bonds if bond[1] not in explicit_centres}
    # RDKit's ring perception ignores dative bonds, so they are single bonds between neutral atoms until
    # `_apply_dative_bond_convention`.
    for pair in dative_bonds:
        set_bond_type(chelate, *pair, _SINGLE)
    update_properties(chelate)
    for bond in chelate.GetBonds():
        if 0 < chelate.GetRingInfo().MinBondRingSize(bond.GetIdx()) < MIN_MACROCYCLE_SIZE:
            bond.SetStereo(Chem.BondStereo.STEREONONE)
    return _apply_dative_bond_convention(*_choose_resonance_form(chelate, dative_bonds))


def _choose_resonance_form(mol: Chem.RWMol, dative_bonds: set[AtomPair]) -> tuple[Chem.RWMol, set[AtomPair]]:
    """Return the canonical resonance form of `mol` and its dative bonds.

    In the input, it is arbitrary which nitrogens of a porphyrin or a BODIPY have the covalent bonds.
    """
    ranks = rank_skeleton_atoms(mol)
    resonant_atoms = {index for (index,) in mol.GetSubstructMatches(_RESONANT_LIGAND_ATOM)}
    centres = {acceptor for _, acceptor in dative_bonds}
    # A donor without a double bond, such as an amine, keeps its dative bond.
    pending_bonds = {
        (atom, centre)
        for centre in centres
        for atom in resonant_atoms.intersection(get_neighbours(mol, centre))
        if len(centres.intersection(get_neighbours(mol, atom))) == 1
        and ((atom, centre) not in dative_bonds or _has_ring_double_bond(mol, atom))
    }
    while pending_bonds:
        system_atoms = find_ring_system(mol, [min(pending_bonds)[0]], [atom for atom, _ in pending_bonds])
        ligand_bonds = sorted(
            (bond for bond in pending_bonds if bond[0] in system_atoms), key=lambda bond: ranks[bond[0]]
        )
        pending_bonds.difference_update(ligand_bonds)
        if dative_bonds.intersection(ligand_bonds):
            mol, dative_bonds = _choose_dative_bonds(mol, dative_bonds, ligand_bonds, system_atoms, ranks)
    return mol, dative_bonds


def _choose_dative_bonds(
    mol: Chem.RWMol,
    dative_bonds: set[AtomPair],
    ligand_bonds: list[AtomPair],
    system_atoms: set[int],
    ranks: list[int],
) -> tuple[Chem.RWMol, set[AtomPair]]:
    """Return the most aromatic form of the conjugated `system_atoms`, and its dative bonds.

    A tie goes to the form whose donors have the lowest total nuclear charge.
    """
    centre_assignments = []
    for centre in dict.fromkeys(centre for _, centre in ligand_bonds):
        centre_bonds = [bond for bond in ligand_bonds if bond[1] == centre]
        centre_assignments.append(combinations(centre_bonds, len(dative_bonds.intersection(centre_bonds))))
    best_mol = mol
    best_dative_bonds = dative_bonds
    best_score = None
    for assignment in islice(product(*centre_assignments), _MAX_RESONANCE_FORMS):
        assigned_bonds = {bond for centre_bonds in assignment for bond in centre_bonds}
        covalent_atoms = {bond[0] for bond in ligand_bonds if bond not in assigned_bonds}
        if form := reassign_double_bonds(mol, system_atoms, covalent_atoms, ranks):
            nuclear_charge = sum(mol.GetAtomWithIdx(donor).GetAtomicNum() for donor, _ in assigned_bonds)
            form_dative_bonds = dative_bonds.difference(ligand_bonds) | assigned_bonds
            score = count_aromatic_atoms(form, form_dative_bonds), -nuclear_charge
            if best_score is None or score > best_score:
                best_mol = form
                best_dative_bonds = form_dative_bonds
                best_score = score
    update_properties(best_mol)
    return best_mol, best_dative_bonds


def _apply_dative_bond_convention(mol: Chem.RWMol, dative_bonds: set[AtomPair]) -> Chem.RWMol:
    open_form = _omit_bonds(mol, dative_bonds)
    inferred_bonds = set(infer_dative_bonds(open_form))
    boron_atoms = {index for (index,) in open_form.GetSubstructMatches(_STRONG_BORON_ACCEPTOR)}
    # If one dative bond of a centre must be explicit, all of its dative bonds are.
    chiral_bonds = {
        pair for pair in dative_bonds if any(mol.GetAtomWithIdx(atom).GetChiralTag() for atom in pair)
    }
    explicit_centres = boron_atoms | {
        acceptor for _, acceptor in (inferred_bonds ^ dative_bonds) | chiral_bonds
    }
    for donor, acceptor in dative_bonds:
        if acceptor not in explicit_centres:
            mol.RemoveBond(donor, acceptor)
        elif _has_fixed_valence(mol, acceptor):
            transfer_charge(mol, acceptor, donor)
        else:
            set_bond_type(mol, donor, acceptor, _DATIVE)
    return mol


def _omit_bonds(mol: Chem.Mol, bonds: set[AtomPair]) -> Chem.Mol:
    open_form = remove_bonds(mol, sorted(bonds))
    Chem.SetHybridization(open_form)
    return open_form


def _convert_to_single_bond(mol: Chem.RWMol, donor: int, acceptor: int) -> None:
    """Join `donor` to `acceptor` by a charge-separated single bond."""
    freeze_hydrogen_count(mol.GetAtomWithIdx(donor))
    transfer_charge(mol, acceptor, donor)
    set_bond_type(mol, donor, acceptor, _SINGLE)


def _has_fixed_valence(mol: Chem.Mol, atom_index: int) -> bool:
    atomic_number = mol.GetAtomWithIdx(atom_index).GetAtomicNum()
    return atomic_number not in METALS or -1 not in Chem.GetPeriodicTable().GetValenceList(atomic_number)


def _has_ring_double_bond(mol: Chem.Mol, atom_index: int) -> bool:
    bonds = mol.GetAtomWithIdx(atom_index).GetBonds()
    return any(bond.GetBondType() == Chem.BondType.DOUBLE and bond.IsInRing() for bond in bonds)
