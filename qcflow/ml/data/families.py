"""Assignment of rows to chemical families: by a column, by fragments, by scaffold, or at random."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TypeAlias

import numpy as np
from rdkit import Chem, rdBase

from qcflow.errors import InputError
from qcflow.ml.data.splits import compute_split_keys, make_kfold_splits, merge_overlapping_groups
from qcflow.molecules.identity import count_atoms, standardize_molecule
from qcflow.molecules.readers.cell_types import is_missing
from qcflow.molecules.readers.headers import is_same_heading

# A column name, `scaffold`, `random:N`, `acceptors`, or fragments as NAME=SMARTS or as a mapping.
FamilySpec: TypeAlias = str | Sequence[str] | Mapping[str, str]

ACCEPTOR_SMARTS = {
    "PDI": "O=[#6]1[#7][#6](=O)c2ccc3c4ccc5[#6](=O)[#7][#6](=O)c6ccc(c7ccc1c2c37)c4c56",
    "DPP": "O=[#6]1[#7][#6]=,:[#6]2[#6](=O)[#7][#6]=,:[#6]12",
    "BT": "c1ccc2nsnc2c1",
    # These two patterns match any fused aromatic ring, since benzene and thiophene are both common.
    "IID-T": "O=C1NccC1=C1C(=O)Ncc1",
    "IC": "N#CC(C#N)=C1ccC(=O)C1=[#6]",
}
_FAMILY_CHOICES_TEXT = "a column, scaffold, random:N, acceptors, or NAME=SMARTS"


def parse_family_fragments(families: FamilySpec) -> dict[str, str]:
    """Return the SMARTS in `families` by family name; empty if `families` specifies no fragments."""
    fragments = dict(families) if isinstance(families, Mapping) else {}
    items = [] if isinstance(families, Mapping) else _list_family_items(families)
    for item in items:
        name, separator, smarts = item.partition("=")
        if item == "acceptors":
            fragments |= ACCEPTOR_SMARTS
        elif separator and re.fullmatch(r"\w[\w .-]*", name):
            # A repeated name defines one family with alternative fragments.
            fragments[name] = f"{fragments[name]} {smarts}" if name in fragments else smarts
        elif len(items) > 1:
            raise InputError(f"only fragments can be combined into families, and '{item}' is not NAME=SMARTS")
    _match_fragment_atoms(Chem.Mol(), fragments)  # raises on an invalid SMARTS, independent of the data
    return fragments


def assign_families(
    families: FamilySpec,
    row_cells: Sequence[Mapping[str, str]],
    smiles: Sequence[str],
    keys: Sequence[str],
    seed: int = 0,
) -> np.ndarray:
    """Return each row's family, or '' for none. Rows with equal `keys` get the same family."""
    [first_item, *other_items] = [""] if isinstance(families, Mapping) else _list_family_items(families)
    headings = dict.fromkeys(name for row in row_cells for name in row)
    column = (
        first_item
        if first_item in headings
        else next((name for name in headings if is_same_heading(name, first_item)), None)
    )
    if not other_items and column:
        names = _normalise_family_names([row.get(column, "") for row in row_cells])
    elif not other_items and (random_match := re.fullmatch(r"random:(\d+)", first_item)):
        names = list(assign_random_families(np.array(keys, object), int(random_match[1]), seed))
    elif not (fragments := parse_family_fragments(families)) and first_item != "scaffold":
        columns = ", ".join(headings)
        raise InputError(
            f"unknown families '{first_item}'; expected {_FAMILY_CHOICES_TEXT}. The columns are: {columns}"
        )
    elif not all(smiles):
        raise InputError("families by fragment or scaffold need every row's SMILES; name a column instead")
    elif fragments:
        names = [
            match_fragment_family(row_smiles, fragments, row)
            for row_smiles, row in zip(smiles, row_cells, strict=True)
        ]
    else:
        names = [scaffold or "acyclic" for scaffold in compute_split_keys(smiles, "scaffold")]
    if not any(names):
        raise InputError(
            f"no row is in any of the families ({', '.join(parse_family_fragments(families)) or first_item})"
        )
    return merge_overlapping_families(names, keys)


def match_fragment_family(
    smiles: str, fragments: Mapping[str, str], cells: Mapping[str, str] | None = None
) -> str:
    """Return the name of the fragment that `smiles` contains, or ''.

    If several match, return the one with the largest LUMO weight if `cells` has `lumo_weights`, and
    otherwise all names joined as A+B.
    """
    cells = cells or {}
    matched_fragments = _match_fragment_atoms(standardize_molecule(smiles), fragments)
    if len(matched_fragments) < 2 or not cells.get("lumo_weights"):
        return "+".join(matched_fragments)
    molecule = standardize_molecule(cells.get("computed_smiles") or smiles)
    try:
        weights = np.array(cells["lumo_weights"].split(), float).reshape(count_atoms(molecule))
    except ValueError:
        raise InputError(f"lumo_weights of {smiles} is not one number for each of its atoms") from None
    atoms_by_fragment = _match_fragment_atoms(molecule, fragments)
    return max(matched_fragments, key=lambda name: weights[atoms_by_fragment.get(name, [])].sum())


def assign_random_families(keys: np.ndarray, family_count: int, seed: int) -> np.ndarray:
    key_count = len(set(keys))
    if not 2 <= family_count <= key_count:
        raise InputError(f"expected 2 to {key_count:,} random groups, not {family_count:,}")
    names = np.empty(len(keys), object)
    for number, (_, indices) in enumerate(make_kfold_splits(keys, family_count, seed), start=1):
        names[indices] = f"random {number:0{len(str(family_count))}}"
    return names


def merge_overlapping_families(family_names: Sequence[str], keys: Sequence[str]) -> np.ndarray:
    """Merge families that share a key, and give rows without a family the family of their key."""
    assigned_indices = [index for index, name in enumerate(family_names) if name != ""]
    assigned_keys = [keys[index] for index in assigned_indices]
    merged_names = (
        merge_overlapping_groups([family_names[index] for index in assigned_indices], assigned_keys)
        if assigned_keys
        else ()
    )
    family_by_key = dict(zip(assigned_keys, merged_names, strict=True))
    return np.array([family_by_key.get(key, "") for key in keys], object)


def _normalise_family_names(names: Sequence[str]) -> list[str]:
    """Unify spellings such as PDI and pdi, or a held-out family would leak into the training set."""
    first_spellings: dict[str, str] = {}
    normalised_names = [unicodedata.normalize("NFKC", name).rstrip(".") for name in names]
    return [
        "" if is_missing(name) else first_spellings.setdefault(name.casefold(), name)
        for name in normalised_names
    ]


def _list_family_items(families: str | Sequence[str]) -> list[str]:
    if not families:
        raise InputError(f"families is empty; expected {_FAMILY_CHOICES_TEXT}")
    return [families] if isinstance(families, str) else list(families)


def _match_fragment_atoms(molecule: Chem.Mol, fragments: Mapping[str, str]) -> dict[str, list[int]]:
    atoms_by_fragment = {
        name: {
            atom
            for smarts in alternatives.split() or [""]
            for match in molecule.GetSubstructMatches(_compile_smarts(smarts))
            for atom in match
        }
        for name, alternatives in fragments.items()
    }
    return {name: sorted(atom_indices) for name, atom_indices in atoms_by_fragment.items() if atom_indices}


@cache
def _compile_smarts(smarts: str) -> Chem.Mol:
    with rdBase.BlockLogs():
        pattern = Chem.MolFromSmarts(smarts)
    if not smarts or pattern is None:
        raise InputError(f"'{smarts}' is not a valid SMARTS; give a fragment as NAME=SMARTS")
    return pattern
