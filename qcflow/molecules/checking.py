"""Validation of every row of a molecule list, before any geometry is built."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rdkit import Chem
from rdkit.Chem import rdMolDescriptors

from qcflow.engines.method import find_element_problem
from qcflow.errors import RejectedMoleculeError
from qcflow.molecules.identity import canonicalize_molecule, count_atoms
from qcflow.molecules.reading import ParsedRow
from qcflow.recipe import Method, Recipe


@dataclass(frozen=True)
class RowValidation:
    """The result of validating one row: either a canonical SMILES or a rejection reason.

    Attributes
    ----------
    row : ParsedRow
        The input row, with its `line` and `id`.
    canonical : str or None
        The canonical isomeric SMILES; None if the row is rejected.
    reason : str or None
        The rejection reason; None if the row is accepted.
    atom_count : int or None
        The number of atoms, hydrogens included; None if the row is rejected.
    duplicate_of : int or None
        The `line` of the first earlier row with the same canonical SMILES; None if there is none.
    """

    row: ParsedRow
    canonical: str | None
    reason: str | None
    atom_count: int | None
    duplicate_of: int | None


def check_rows(rows: Iterable[ParsedRow], recipe: Recipe) -> Iterator[RowValidation]:
    """Validate and canonicalise each row, without running a calculation.

    A row is accepted if it is one neutral closed-shell molecule of 2 to 400 atoms, hydrogens included,
    whose elements the method supports. A rejected row raises no error.

    Parameters
    ----------
    rows : iterable of ParsedRow
        The rows to validate, as from `qcflow.molecules.reading.read_rows`. They are consumed lazily.
    recipe : Recipe
        The recipe, whose `method` determines the supported elements.

    Returns
    -------
    Iterator[RowValidation]
        One result per row, in input order.

    Raises
    ------
    InputError
        During iteration, if the basis set of `recipe` is unknown.
    """
    first_line_by_smiles: dict[str, int] = {}
    for row in rows:
        try:
            canonical_smiles, atom_count = _validate_row(row, recipe.method)
        except RejectedMoleculeError as rejection:
            yield RowValidation(row, None, str(rejection), None, None)
        else:
            duplicate_of = first_line_by_smiles.get(canonical_smiles)
            first_line_by_smiles.setdefault(canonical_smiles, row.line)
            yield RowValidation(row, canonical_smiles, None, atom_count, duplicate_of)


def _validate_row(row: ParsedRow, method: Method) -> tuple[str, int]:
    if row.problem:
        raise RejectedMoleculeError(row.problem)
    canonical_smiles, mol = canonicalize_molecule(row.smiles)
    atom_count = count_atoms(mol)
    if atom_count < 2:
        raise RejectedMoleculeError("a single atom has no geometry to relax")
    element_counts = _count_elements(mol)
    if problem := find_element_problem(element_counts, method):
        raise RejectedMoleculeError(problem)
    # RDKit assigns no radical electrons to a bonded metal, so copper phthalocyanine passes the radical check.
    periodic_table = Chem.GetPeriodicTable()
    if sum(periodic_table.GetAtomicNumber(symbol) * count for symbol, count in element_counts.items()) % 2:
        raise RejectedMoleculeError(
            "has an odd number of electrons; only closed-shell molecules are computed"
        )
    return canonical_smiles, atom_count


def _count_elements(mol: Chem.Mol) -> dict[str, int]:
    """Return the atom count of each element. Parsing the formula is far faster than a loop over the atoms."""
    formula = rdMolDescriptors.CalcMolFormula(mol)
    return {symbol: int(count or 1) for symbol, count in re.findall(r"([A-Z][a-z]*)(\d*)", formula)}
