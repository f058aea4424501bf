"""Write molecules.csv, the input list of qcflow's dataset: `python datasets/make_list.py`.

Each family is a few conjugated cores, unsubstituted or with one or two small, rigid substituents.
"""

import csv
import hashlib
from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path

from rdkit import Chem

# By family: the molecule count, and the SMILES of the cores.
FAMILIES = {
    "thiophene": (47, "c1ccsc1 Cc1ccsc1 N#Cc1cccs1 c1csc(-c2cccs2)c1 c1csc(-c2ccccc2)c1"),
    "fused-thiophene": (
        40,
        "c1cc2sccc2s1 c1cc2ccsc2s1 c1cc2cscc2s1 c1ccc2sccc2c1 c1ccc2cscc2c1 c1cnc2cscc2n1 c1cc2scnc2s1 "
        "c1cc2sc3ccsc3c2s1 c1cc2cc3sccc3cc2s1",
    ),
    "azine": (28, "c1ccncc1 c1cnccn1 c1cncnc1 c1ccnnc1 c1ncncn1 c1nncnn1 c1ccc2ncccc2c1 c1ccc2nccnc2c1"),
    "thiadiazole": (22, "c1cnsn1 c1nncs1 c1ncsn1 c1ccc2nsnc2c1 c1cc2nsnc2cn1 c1cc2nsnc2s1"),
    "acene": (18, "c1ccccc1 c1ccc2ccccc2c1 c1ccc2cc3ccccc3cc2c1"),
    "furan": (20, "c1ccoc1 c1cc2occc2o1 c1ccc2occc2c1 c1coc(-c2ccco2)c1"),
    "quinone": (16, "O=C1C=CC(=O)C=C1 O=C1C=CC=CC1=O O=C1C=CC(=O)c2cscc21 O=C1C=CC(=O)c2ccccc21"),
    "selenophene": (15, "c1cc[se]c1 c1cc2[se]ccc2s1 c1cc2[se]ccc2[se]1 c1ccc2[se]ccc2c1"),
    "imide": (14, "O=C1C=CC(=O)N1 O=C1NC(=O)c2cscc21 O=C1NC(=O)c2ccccc21"),
}
SUBSTITUENTS = ("F", "Cl", "C", "C#N", "C#C", "C=O", "O", "N")
# Two rotors would multiply the conformers, so a second substituent has none.
SECOND_SUBSTITUENTS = ("F", "C#N")
MIN_HEAVY_ATOMS = 6
# The cost of DFT grows steeply with size. A core that exceeds this limit stays unsubstituted.
MAX_SUBSTITUTED_HEAVY_ATOMS = 11


def iter_substitutions(smiles: str, substituents: tuple[str, ...]) -> Iterator[str]:
    """Yield each derivative of `smiles` that has one of `substituents` on a ring CH."""
    core = Chem.MolFromSmiles(smiles)
    for (atom_index,) in core.GetSubstructMatches(Chem.MolFromSmarts("[#6;R;H1]")):
        for substituent in substituents:
            molecule = Chem.RWMol(Chem.CombineMols(core, Chem.MolFromSmiles(substituent)))
            molecule.AddBond(atom_index, core.GetNumAtoms(), Chem.BondType.SINGLE)
            Chem.SanitizeMol(molecule)
            if molecule.GetNumAtoms() <= MAX_SUBSTITUTED_HEAVY_ATOMS:
                yield Chem.MolToSmiles(molecule)


def interleave_lists(lists: list[list[str]]) -> list[str]:
    return list(dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*lists)))))


def sort_by_hash(molecules: set[str]) -> list[str]:
    # Unlike `random`, a hash gives the same order in every Python version.
    return sorted(molecules, key=lambda smiles: hashlib.sha256(smiles.encode()).digest())


def list_derivatives(core: str) -> list[str]:
    """Return the unsubstituted core, then alternating mono- and disubstituted derivatives."""
    monosubstituted_smiles = set(iter_substitutions(core, SUBSTITUENTS))
    disubstituted_smiles = {
        smiles
        for parent_smiles in monosubstituted_smiles
        for smiles in iter_substitutions(parent_smiles, SECOND_SUBSTITUENTS)
    }
    derivatives = [
        Chem.CanonSmiles(core),
        *interleave_lists([sort_by_hash(monosubstituted_smiles), sort_by_hash(disubstituted_smiles)]),
    ]
    return [smiles for smiles in derivatives if Chem.MolFromSmiles(smiles).GetNumAtoms() >= MIN_HEAVY_ATOMS]


def build_rows() -> list[tuple[str, str, str]]:
    """Return (id, SMILES, family) rows with the families interleaved, so that any prefix samples each."""
    keyed_rows = []
    for family, (molecule_count, cores) in FAMILIES.items():
        members = interleave_lists([list_derivatives(core) for core in cores.split()])[:molecule_count]
        keyed_rows += [
            (index / molecule_count, (f"{family}-{index + 1:02}", smiles, family))
            for index, smiles in enumerate(members)
        ]
    return [row for _, row in sorted(keyed_rows, key=lambda pair: pair[0])]


if __name__ == "__main__":
    with Path(__file__).with_name("molecules.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("id", "smiles", "family"), *build_rows()])
