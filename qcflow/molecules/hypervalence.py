"""Normalisation of hypervalent groups: oxides, ylides, azides, thiadiazoles and trithiapentalenes."""

import re
from itertools import combinations, islice

from rdkit import Chem

from qcflow.molecules.coordination import can_close_ring
from qcflow.molecules.kekule import (
    find_ring_system,
    get_neighbours,
    kekulize_molecule,
    rank_skeleton_atoms,
    reassign_double_bonds,
    set_bond_type,
    transfer_charge,
    update_properties,
)

_SINGLE = Chem.BondType.SINGLE
_DOUBLE = Chem.BondType.DOUBLE
_YLIDE = Chem.MolFromSmarts("[#15,#16,#33,#34,#51,#52,#53;+,+2,+3]-,:[$([#8,#16,#34,#52;X1]),#6,#7;-]")
_POLAR_AZIDE = Chem.MolFromSmarts("[#6,#7;-]-[N+]#[N;X1]")
_HYPERVALENT_RING_ATOM = Chem.MolFromSmarts("[#16,#34,#52;X2;v4;R;+0](=*)=*")
_RING_CHALCOGEN = Chem.MolFromSmarts("[#16,#34,#52;X2;R;+0]")
_MAX_RESONANCE_FORMS = 200
# Both patterns start with a terminal heteroatom, the three ring atoms that link it to the central
# heteroatom, the central heteroatom and the other terminal heteroatom.
_OPEN_PENTALENE = Chem.MolFromSmarts(
    "[$([#8,#16,#34,#52;X1]),$([#7;X2]);+0]=[#6,#7;+0]-[#6,#7;+0]=[#6]1-[#16,#34,#52;X2]-[#7,#8,#16,#34,#52;+0]-*=*-1"
)
_CLOSED_PENTALENE = Chem.MolFromSmarts("[#7,#8;+0]1-*=*-[#6]2=[#16,#34,#52;X3]-1-[#16,#34,#52]-*=*-2")
# Ignores bond orders, which aromaticity hides, to match every molecule that the two patterns above may match.
_PENTALENE_SKELETON = Chem.MolFromSmarts(
    "[#16,#34,#52]1~[#7,#8,#16,#34,#52]~*~*~[#6]~1~*~*~[#7,#8,#16,#34,#52]"
)
# A regex search of the SMILES is far cheaper than a substructure search, which it avoids for most molecules.
_PREFILTERED_PATTERNS = [
    (re.compile(r"[+<>|]"), _YLIDE),
    (re.compile(r"#"), _POLAR_AZIDE),
    (re.compile(r"[ST+]|#\d|=s|s[\d(%]*="), _HYPERVALENT_RING_ATOM),
    (re.compile(r"[SsTt]|#\d"), _PENTALENE_SKELETON),
]


def has_hypervalent_group(mol: Chem.Mol, smiles: str) -> bool:
    """Return whether `normalize_hypervalent_groups` may change `mol`, whose SMILES is `smiles`."""
    return any(
        prefilter.search(smiles) and mol.HasSubstructMatch(pattern)
        for prefilter, pattern in _PREFILTERED_PATTERNS
    )


def normalize_hypervalent_groups(mol: Chem.Mol) -> Chem.RWMol:
    """Return a Kekulé copy of `mol` with its hypervalent groups in normal form."""
    form = kekulize_molecule(mol)
    while match := form.GetSubstructMatch(_YLIDE):
        _convert_to_double_bond(form, *match)
    while match := form.GetSubstructMatch(_POLAR_AZIDE):
        first_atom, central_atom, terminal_atom = match
        _convert_to_double_bond(form, central_atom, first_atom)
        _convert_to_double_bond(form, terminal_atom, central_atom)
    update_properties(form)
    visited_atoms: set[int] = set()
    for index, *_ in form.GetSubstructMatches(_HYPERVALENT_RING_ATOM):
        if index not in visited_atoms:
            form, system_atoms = _reduce_ring_valences(form, index)
            visited_atoms |= system_atoms
    _normalize_pentalenes(form)
    return form


def _convert_to_double_bond(mol: Chem.RWMol, source: int, target: int) -> None:
    """Make the bond between `source` and `target` double, and move one positive charge to `target`."""
    transfer_charge(mol, source, target)
    set_bond_type(mol, source, target, _DOUBLE)


def _reduce_ring_valences(mol: Chem.RWMol, seed_atom: int) -> tuple[Chem.RWMol, set[int]]:
    """Return the form with the fewest X=S=X units in the ring system of `seed_atom`, and the system's atoms.

    Benzothiadiazole needs no such unit, and benzobisthiadiazole needs one.
    """
    all_chalcogens = {index for (index,) in mol.GetSubstructMatches(_RING_CHALCOGEN)}
    hypervalent_matches = mol.GetSubstructMatches(_HYPERVALENT_RING_ATOM)
    cumulated_atoms = {atom for match in hypervalent_matches for atom in match}
    system_atoms = find_ring_system(mol, [seed_atom], cumulated_atoms)
    ranks = rank_skeleton_atoms(mol)
    chalcogens = [atom for atom in all_chalcogens if system_atoms.issuperset(get_neighbours(mol, atom))]
    chalcogens.sort(key=ranks.__getitem__)
    system_atoms.update(chalcogens)
    for unit_count in range(len(chalcogens) + 1):
        scored_forms = []
        for hypervalent_atoms in islice(combinations(chalcogens, unit_count), _MAX_RESONANCE_FORMS):
            pairs = [
                (atom, neighbour) for atom in hypervalent_atoms for neighbour in get_neighbours(mol, atom)
            ]
            end_atoms = {neighbour for _, neighbour in pairs}
            if len(end_atoms) == len(pairs) and (
                form := reassign_double_bonds(mol, system_atoms, {*chalcogens, *end_atoms}, ranks)
            ):
                for pair in pairs:
                    set_bond_type(form, *pair, _DOUBLE)
                # N=S=N is preferred to C=S=C.
                scored_forms.append(
                    (sum(mol.GetAtomWithIdx(end_atom).GetAtomicNum() for end_atom in end_atoms), form)
                )
        if scored_forms:
            mol = max(scored_forms, key=lambda scored_form: scored_form[0])[1]
            update_properties(mol)
            break
    return mol, system_atoms


def _normalize_pentalenes(mol: Chem.RWMol) -> None:
    """Write both bonds of a three-centre bond, but only the short one of an unequal pair, as in O···S-S."""
    while matches := [
        match for match in mol.GetSubstructMatches(_OPEN_PENTALENE) if _can_close_pentalene(mol, match)
    ]:
        ranks = list(Chem.CanonicalRankAtoms(mol))
        match = min(
            matches, key=lambda atoms: (-mol.GetAtomWithIdx(atoms[0]).GetAtomicNum(), ranks[atoms[0]])
        )
        _alternate_bonds(mol, match[:5], _SINGLE, _DOUBLE)
        set_bond_type(mol, match[0], match[4], _SINGLE)
        update_properties(mol)
    for terminal_atom, first_atom, second_atom, fusion_carbon, central_atom, *_ in mol.GetSubstructMatches(
        _CLOSED_PENTALENE
    ):
        mol.RemoveBond(terminal_atom, central_atom)
        _alternate_bonds(
            mol, (terminal_atom, first_atom, second_atom, fusion_carbon, central_atom), _DOUBLE, _SINGLE
        )
        bond = mol.GetBondBetweenAtoms(second_atom, fusion_carbon)
        bond.SetStereoAtoms(
            *(
                (first_atom, central_atom)
                if bond.GetBeginAtomIdx() == second_atom
                else (central_atom, first_atom)
            )
        )
        bond.SetStereo(Chem.BondStereo.STEREOCIS)


def _can_close_pentalene(mol: Chem.Mol, match: tuple[int, ...]) -> bool:
    terminal_atomic_number, other_terminal_atomic_number = (
        mol.GetAtomWithIdx(match[index]).GetAtomicNum() for index in (0, 5)
    )
    return (terminal_atomic_number > 8 or other_terminal_atomic_number <= 8) and can_close_ring(
        mol, match[:5]
    )


def _alternate_bonds(mol: Chem.RWMol, path: tuple[int, ...], *bond_types: Chem.BondType) -> None:
    for path_index in range(len(path) - 1):
        set_bond_type(mol, path[path_index], path[path_index + 1], bond_types[path_index % 2])
