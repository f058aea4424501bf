"""Mapping fingerprint bits to substructures, using example molecules that set them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rdkit import Chem
from rdkit.Chem import MACCSkeys, rdFingerprintGenerator

from qcflow.ml.features.molecule import DAYLIGHT_GENERATOR, MORGAN_GENERATOR
from qcflow.ml.utils.overwriting import replace_output

FINGERPRINT_PREFIXES = ("morgan:", "daylight:", "maccs:")
_MAX_EXAMPLE_COUNT = 30


@dataclass(frozen=True)
class Substructure:
    pattern: str
    mol: Chem.Mol
    atom_indices: list[int]
    bond_indices: list[int]


def find_common_substructure(column: str, molecules: Sequence[str]) -> Substructure | None:
    """Return the most frequent substructure that sets the bit `column` in `molecules`.

    Every molecule must set the bit. Hash collisions map several substructures to one bit.
    """
    block, _, bit = column.partition(":")
    mols = sorted(map(Chem.MolFromSmiles, molecules[:_MAX_EXAMPLE_COUNT]), key=Chem.Mol.GetNumAtoms)
    matches = [match for mol in mols if (match := _find_bit_substructure(block, int(bit), mol))]
    pattern_counts = Counter(match.pattern for match in matches)
    return max(matches, key=lambda match: pattern_counts[match.pattern], default=None)


def _find_bit_substructure(block: str, bit: int, mol: Chem.Mol) -> Substructure | None:
    if block == "maccs":
        pattern = MACCSkeys.smartsPatts[bit][0]
        if pattern == "?":  # RDKit computes these keys without a SMARTS
            return Substructure("more than one aromatic ring" if bit == 125 else f"key {bit}", mol, [], [])
        atoms = list(mol.GetSubstructMatch(Chem.MolFromSmarts(pattern)))
        bonds = [
            bond.GetIdx()
            for bond in mol.GetBonds()
            if {bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()} <= {*atoms}
        ]
        return Substructure(pattern, mol, atoms, bonds)
    bit_info = rdFingerprintGenerator.AdditionalOutput()
    bit_info.AllocateBitInfoMap()
    bit_info.AllocateBitPaths()
    if block == "morgan":
        MORGAN_GENERATOR.GetFingerprint(mol, additionalOutput=bit_info)
        centre, radius = bit_info.GetBitInfoMap()[bit][0]
        atoms = [centre]
        bonds = list(Chem.FindAtomEnvironmentOfRadiusN(mol, radius, centre))
    else:
        DAYLIGHT_GENERATOR.GetFingerprint(mol, additionalOutput=bit_info)
        atoms = []
        bonds = list(min(bit_info.GetBitPaths()[bit], key=len))
    for bond in map(mol.GetBondWithIdx, bonds):
        atoms += [bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()]
    atoms = list(dict.fromkeys(atoms))
    pattern = Chem.MolFragmentToSmiles(
        mol, atoms, bonds or None, isomericSmiles=False, allHsExplicit=block == "morgan"
    )
    return Substructure(pattern, mol, atoms, bonds)


def draw_substructures(substructures: Sequence[Substructure], legends: Sequence[str], path: Path) -> None:
    """Save a PNG grid with each substructure highlighted in an example molecule."""
    # Deferred, since RDKit's drawing code needs system libraries that a cluster node may lack.
    from rdkit.Chem import Draw

    image = Draw.MolsToGridImage(
        [substructure.mol for substructure in substructures],
        molsPerRow=min(4, len(substructures)),
        subImgSize=(340, 260),
        legends=list(legends),
        highlightAtomLists=[substructure.atom_indices for substructure in substructures],
        highlightBondLists=[substructure.bond_indices for substructure in substructures],
        returnPNG=True,
    )
    with replace_output(path) as temporary_path:
        temporary_path.write_bytes(getattr(image, "data", image))  # in Jupyter, RDKit wraps the bytes
