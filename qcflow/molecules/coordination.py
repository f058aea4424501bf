"""Explicit and inferred dative bonds of a molecule, and its coordination isomers."""

from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise

from rdkit import Chem

from qcflow.geometry.connectivity import METALS
from qcflow.molecules.kekule import AtomPair, freeze_hydrogen_count, get_neighbours

AtomPath = tuple[int, ...]

TRANSITION_METALS = frozenset([*range(21, 31), *range(39, 49), *range(57, 81)])
_BORON = 5
_MAX_COORDINATION_NUMBERS = {3: 4, 4: 4, _BORON: 4, 46: 4, 78: 4, 79: 4} | dict.fromkeys(
    [39, 40, *range(57, 73)], 8
)
MIN_MACROCYCLE_SIZE = 8
METAL_SMARTS = ",".join(f"#{atomic_number}" for atomic_number in sorted(METALS))
COORDINATION_CENTRE = Chem.MolFromSmarts(f"[{METAL_SMARTS},#5,#14,#15,#32,#33]")
# A phosphoryl, silyl or stannyl group accepts no lone pair.
_ACCEPTOR = Chem.MolFromSmarts(
    f"[{METAL_SMARTS},#5&X3&+0,$([#14,#15,#32,#33;!$(*=*)](~[#7,#8])~[#7,#8])"
    ";!$([#50,#82;X4]([#6])([#6])[#6])]"
)
# In order of preference: imine and azine N, carbonyl O and its analogues, amine N and phosphine P.
_DONORS = [
    Chem.MolFromSmarts(smarts)
    for smarts in (
        "[#7;X2;+0;!$(*=[#7+])]",
        "[#8,#16,#34;X1;+0;$(*=[#6,#15])]",
        "[$([NX3;+0;!$(N~[!#1;!$([CX4])])]),$([PX3;+0])]",
    )
]
_DATIVE_BOND = Chem.MolFromSmarts("*->*")
_CHARGE_SEPARATED_BOND = Chem.MolFromSmarts(
    f"[#7,#8,#15,#16,#33,#34;+]-[{METAL_SMARTS},#5,#14,#15,#32,#33;-,-2,-3,-4]"
)
TRANS_STEREO = {Chem.BondStereo.STEREOE, Chem.BondStereo.STEREOTRANS}


def find_explicit_dative_bonds(mol: Chem.Mol) -> list[AtomPair]:
    """Return (donor, acceptor) of each dative bond that is written as an arrow or with separated charges."""
    # A SMARTS arrow matches in either direction.
    bonds = [mol.GetBondBetweenAtoms(*pair) for pair in mol.GetSubstructMatches(_DATIVE_BOND)]
    arrow_bonds = [(bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()) for bond in bonds]
    return [*arrow_bonds, *mol.GetSubstructMatches(_CHARGE_SEPARATED_BOND)]


def infer_dative_bonds(mol: Chem.Mol) -> list[AtomPair]:
    """Return (donor, acceptor) of each omitted bond that closes a chelate ring of five or six atoms."""
    acceptors = [index for (index,) in mol.GetSubstructMatches(_ACCEPTOR)]
    if not acceptors:
        return []
    priorities = {
        index: priority
        for priority, pattern in enumerate(_DONORS)
        for (index,) in mol.GetSubstructMatches(pattern)
    }
    for donor, _ in find_explicit_dative_bonds(mol):
        priorities.pop(donor, None)
    ranks = list(Chem.CanonicalRankAtoms(mol))
    dative_bonds = []
    for acceptor in sorted(acceptors, key=ranks.__getitem__):
        atomic_number = mol.GetAtomWithIdx(acceptor).GetAtomicNum()
        ligands = get_neighbours(mol, acceptor)
        max_ligand_count = (
            _MAX_COORDINATION_NUMBERS.get(atomic_number, 6) - mol.GetAtomWithIdx(acceptor).GetTotalNumHs()
        )
        # Two chelate rings cannot start with the same bond: it points towards one donor only.
        used_bonds: set[AtomPath] = set()
        while len(ligands) < max_ligand_count:
            paths = [
                path
                for path in _find_chelate_paths(mol, acceptor, ligands)
                if path[-1] in priorities and path[:2] not in used_bonds
            ]
            if atomic_number not in METALS and atomic_number != _BORON:
                # Si, P, Ge and As accept a donor only inside a macrocycle, such as a phthalocyanine.
                macrocycles = find_macrocycles(mol)
                paths = [path for path in paths if any({path[0], path[-1]} <= ring for ring in macrocycles)]
            if not paths:
                break
            path = min(paths, key=lambda path: (priorities[path[-1]], len(path), [ranks[i] for i in path]))
            used_bonds |= {path[:2], path[:-3:-1]}
            ligands.append(path[-1])
            del priorities[path[-1]]
            dative_bonds.append((path[-1], acceptor))
    return dative_bonds


def find_coordination_centres(mol: Chem.Mol) -> dict[int, list[int]]:
    """Return the ligand atoms of each centre whose geometry ETKDG cannot derive from the SMILES."""
    inferred_bonds = infer_dative_bonds(mol)
    explicit_acceptors = {acceptor for _, acceptor in find_explicit_dative_bonds(mol)}
    centres = {}
    for (index,) in mol.GetSubstructMatches(COORDINATION_CENTRE):
        atomic_number = mol.GetAtomWithIdx(index).GetAtomicNum()
        donors = [donor for donor, acceptor in inferred_bonds if acceptor == index]
        ligands = get_neighbours(mol, index) + donors
        # ETKDG embeds tetrahedral centres correctly, but a four-coordinate transition metal may be planar.
        is_tetrahedral = len(ligands) <= (3 if atomic_number in TRANSITION_METALS else 4)
        if (
            donors
            or (atomic_number in METALS and not is_tetrahedral)
            or (atomic_number != _BORON and index in explicit_acceptors)
        ):
            centres[index] = ligands
    return centres


def find_macrocycles(mol: Chem.Mol) -> list[set[int]]:
    return [set(ring) for ring in mol.GetRingInfo().AtomRings() if len(ring) >= MIN_MACROCYCLE_SIZE]


def enumerate_trans_pairs(mol: Chem.Mol, centre: int, ligands: Sequence[int]) -> list[list[AtomPair]]:
    """Return the coordination isomers of `centre`, each as its pairs of `ligands` at 180°.

    Enantiomers count as one isomer.
    """
    atomic_number = mol.GetAtomWithIdx(centre).GetAtomicNum()
    skeleton = remove_bonds(mol, [(centre, ligand) for ligand in ligands])
    topological_distances = Chem.GetDistanceMatrix(skeleton, force=True)
    ranks = list(Chem.CanonicalRankAtoms(skeleton, breakTies=False))
    cis_ligands = {i: {j for j in ligands if 0 < topological_distances[i, j] <= 4} for i in ligands}
    allowed_pairs = [(i, j) for i, j in combinations(sorted(ligands), 2) if j not in cis_ligands[i]]
    # Ligand atoms on opposite sides of a macrocycle must be trans.
    required_pairs = {(i, j) for i, j in allowed_pairs if len(cis_ligands[i] & cis_ligands[j]) > 1}
    # Tetrahedral or square planar; trigonal bipyramidal or square pyramidal; octahedral.
    square_planar_counts = [2] if required_pairs or atomic_number in TRANSITION_METALS else []
    pair_counts = {4: [0, *square_planar_counts], 5: [1, 2], 6: [3]}.get(len(ligands), [])
    isomers: dict[tuple, list[AtomPair]] = {}
    for pair_count in pair_counts:
        for pairs in combinations(allowed_pairs, pair_count):
            are_pairs_disjoint = len({atom for pair in pairs for atom in pair}) == 2 * pair_count
            if are_pairs_disjoint and required_pairs <= set(pairs):
                signature = sorted(
                    (*sorted((ranks[i], ranks[j])), topological_distances[i, j]) for i, j in pairs
                )
                isomers.setdefault(tuple(signature), list(pairs))
    return list(isomers.values()) or [[]]


def remove_bonds(mol: Chem.Mol, pairs: Sequence[AtomPair]) -> Chem.Mol:
    """Return a copy of `mol` without the bonds `pairs`; hydrogens, hybridisation and aromaticity are kept."""
    mol_copy = Chem.RWMol(mol)
    for pair in pairs:
        for index in pair:
            freeze_hydrogen_count(mol_copy.GetAtomWithIdx(index))
            mol_copy.GetAtomWithIdx(index).SetChiralTag(Chem.ChiralType.CHI_UNSPECIFIED)
    for pair in pairs:
        mol_copy.RemoveBond(*pair)
    mol_copy.UpdatePropertyCache(strict=False)
    Chem.GetSymmSSSR(mol_copy)
    return mol_copy.GetMol()


def _find_chelate_paths(mol: Chem.Mol, acceptor: int, ligands: list[int]) -> Iterator[AtomPath]:
    """Yield the paths of four or five atoms from one of `ligands` whose last atom can bond to `acceptor`."""
    paths: list[AtomPath] = [(ligand,) for ligand in ligands]
    for atom_count in range(2, 6):
        paths = [
            (*path, atom)
            for path in paths
            for atom in get_neighbours(mol, path[-1])
            if atom not in (acceptor, *ligands, *path)
        ]
        if atom_count >= 4:
            yield from (path for path in paths if can_close_ring(mol, (acceptor, *path)))


def can_close_ring(mol: Chem.Mol, path: AtomPath) -> bool:
    """Return whether every torsion of the ring that joins the two ends of `path` can be near 0°."""
    # A small ring that shares two bonds with the new ring forces one of these torsions to 180°.
    for ring in mol.GetRingInfo().AtomRings():
        if len(ring) < MIN_MACROCYCLE_SIZE and len(set(ring).intersection(path)) > 2:
            return False
    for begin, end in pairwise(path[1:]):
        if mol.GetAtomWithIdx(begin).GetHybridization() == Chem.HybridizationType.SP:
            return False
        bond = mol.GetBondBetweenAtoms(begin, end)
        if bond.GetStereo() > Chem.BondStereo.STEREOANY and bond.GetBondType() == Chem.BondType.DOUBLE:
            stereo_atoms = set(bond.GetStereoAtoms())
            if (bond.GetStereo() in TRANS_STEREO) != (len(stereo_atoms - set(path)) == 1):
                return False
    return True
