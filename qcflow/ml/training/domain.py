"""A model's applicability domain: the sizes, elements and chemistry of its training molecules."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from rdkit import Chem
from scipy.sparse import csr_array

from qcflow.ml.models.serialization import serializable
from qcflow.ml.utils.similarity import MinMaxSimilarity

OUT_OF_DOMAIN = "out_of_domain"

# A size is covered if a training molecule is within this fraction of it, so that one large molecule
# does not extend the domain over all the sizes below it.
_SIZE_TOLERANCE = 0.2
# The fraction of training molecules whose nearest neighbour is less similar than the threshold.
_SIMILARITY_QUANTILE = 0.02
_MAX_SIMILARITY_SAMPLE_COUNT = 1000
_MAX_NAMED_RING_SIZE = 8
_BOND_SYMBOLS = {"SINGLE": "-", "DOUBLE": "=", "TRIPLE": "#", "AROMATIC": ":", "DATIVE": "->"}


class StructureProfile(NamedTuple):
    """The size and composition of a molecule. `motifs` maps each bond type and ring size to its elements."""

    heavy_atom_count: int
    conjugated_atom_count: int
    elements: set[str]
    motifs: dict[str, set[str]]


def compute_structure_profile(smiles: str) -> StructureProfile:
    molecule = Chem.MolFromSmiles(smiles)
    atoms = list(map(molecule.GetAtomWithIdx, range(molecule.GetNumAtoms())))
    elements = [atom.GetSymbol() for atom in atoms]
    symbols = [
        element.lower() if atom.GetIsAromatic() else element
        for element, atom in zip(elements, atoms, strict=True)
    ]
    motifs: dict[str, set[str]] = {}
    conjugated_systems = [{index} for index in range(len(atoms))]
    for bond in map(molecule.GetBondWithIdx, range(molecule.GetNumBonds())):
        begin_index = bond.GetBeginAtomIdx()
        end_index = bond.GetEndAtomIdx()
        bond_symbol = _BOND_SYMBOLS.get(bond.GetBondType().name, "~")
        end_symbols = [symbols[begin_index], symbols[end_index]]
        name = bond_symbol.join(end_symbols if bond_symbol == "->" else sorted(end_symbols, key=str.swapcase))
        motifs[f"{name} bond"] = {elements[begin_index], elements[end_index]}
        if bond.GetIsConjugated() and conjugated_systems[begin_index] is not conjugated_systems[end_index]:
            conjugated_systems[begin_index] |= (merged_system := conjugated_systems[end_index])
            for index in merged_system:
                conjugated_systems[index] = conjugated_systems[begin_index]
    for ring_size in map(len, molecule.GetRingInfo().AtomRings()):
        motifs["macrocycle" if ring_size > _MAX_NAMED_RING_SIZE else f"{ring_size}-membered ring"] = set()
    conjugated_atom_count = max((len(system) for system in conjugated_systems if len(system) > 1), default=0)
    return StructureProfile(molecule.GetNumHeavyAtoms(), conjugated_atom_count, set(elements), motifs)


@serializable(
    "Domain",
    fields={
        "heavy_atom_counts": "heavy_atom_counts",
        "conjugated_atom_counts": "conjugated_atom_counts",
        "elements": "elements",
        "motifs": "motifs",
        "min_similarity": "min_similarity",
    },
)
@dataclass(frozen=True)
class ApplicabilityDomain:
    """The sizes, elements and motifs of the training molecules, and a similarity threshold.

    The lists are sorted and unique. They are empty if the training data had only fingerprints.
    """

    heavy_atom_counts: list[int]
    conjugated_atom_counts: list[int]
    elements: list[str]
    motifs: list[str]
    min_similarity: float

    @classmethod
    def from_profiles(
        cls, profiles: Sequence[StructureProfile], min_similarity: float
    ) -> "ApplicabilityDomain":
        return cls(
            sorted({profile.heavy_atom_count for profile in profiles}),
            sorted({profile.conjugated_atom_count for profile in profiles}),
            sorted({element for profile in profiles for element in profile.elements}),
            sorted({motif for profile in profiles for motif in profile.motifs}),
            min_similarity,
        )

    def find_violations(self, profile: StructureProfile, similarity: float) -> list[str]:
        """List why a molecule is out of domain; `similarity` is to its nearest training molecule."""
        violations = self._find_structural_violations(profile) if self.elements else []
        if similarity < self.min_similarity:
            violations.append(f"chemistry: similarity {similarity:.2f} is below {self.min_similarity:.2f}")
        return violations

    def _find_structural_violations(self, profile: StructureProfile) -> list[str]:
        violations = []
        heavy_atom_violation = _describe_size(profile.heavy_atom_count, self.heavy_atom_counts, "heavy atoms")
        conjugation_violation = _describe_size(
            profile.conjugated_atom_count, self.conjugated_atom_counts, "conjugated atoms"
        )
        if size_violation := heavy_atom_violation or conjugation_violation:
            violations.append(f"size: {size_violation}")
        if new_elements := profile.elements.difference(self.elements):
            violations.append(f"elements: {', '.join(sorted(new_elements))} not in training data")
        new_motifs = sorted(profile.motifs.keys() - self.motifs)
        if new_motifs := [name for name in new_motifs if profile.motifs[name].isdisjoint(new_elements)]:
            violations.append(f"chemistry: {', '.join(new_motifs)} not in training data")
        return violations


def compute_min_similarity(morgan: csr_array) -> float:
    """Compute a low quantile of the nearest-neighbour similarity among the distinct rows of `morgan`."""
    row_count = morgan.shape[0]
    indices = np.unique(np.linspace(0, row_count - 1, _MAX_SIMILARITY_SAMPLE_COUNT).astype(int))
    similarities = MinMaxSimilarity(morgan).compute_similarity(morgan[indices])
    similarities[np.arange(len(indices)), indices] = 0
    return float(np.quantile(similarities.max(axis=1), _SIMILARITY_QUANTILE)) if row_count > 1 else 1.0


def format_violations(violations_by_name: dict[str, list[str]]) -> str:
    """Join violations into one table cell. One that applies to only some names is prefixed with each."""
    parts = (
        violation
        if all(violation in other_violations for other_violations in violations_by_name.values())
        else f"{name} {violation}"
        for name, violations in violations_by_name.items()
        for violation in violations
    )
    return "; ".join(dict.fromkeys(parts))


def _describe_size(atom_count: int, training_counts: list[int], unit: str) -> str:
    """Describe a size violation, or return '' if `training_counts` covers `atom_count`."""
    min_count = training_counts[0]
    max_count = training_counts[-1]
    if not min_count <= atom_count <= max_count:
        return f"{atom_count} {unit}, training data {min_count} to {max_count}"
    nearest_count = min(training_counts, key=lambda training_count: abs(training_count - atom_count))
    is_covered = abs(nearest_count - atom_count) <= max(1, _SIZE_TOLERANCE * atom_count)
    return "" if is_covered else f"{atom_count} {unit}, nearest in training data {nearest_count}"
