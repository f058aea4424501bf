"""Canonical SMILES of supported molecules, and rejection reasons for unsupported ones."""

import re
from contextlib import suppress

from rdkit import Chem, rdBase
from rdkit.Chem import rdqueries

from qcflow.errors import RejectedMoleculeError
from qcflow.molecules.chelates import (
    has_dative_bond,
    join_metal_ion,
    normalize_dative_bonds,
    sanitize_dative_bonds,
)
from qcflow.molecules.hypervalence import has_hypervalent_group, normalize_hypervalent_groups
from qcflow.molecules.kekule import write_smiles
from qcflow.molecules.resonance import find_preferred_resonance_form
from qcflow.molecules.stereo import clear_polyhedral_stereo, describe_unsupported_stereo, has_cumulene

MAX_ATOMS = 400
# Allows for brackets, an atom map number and a bond symbol on every atom.
MAX_SMILES_LENGTH = 20 * MAX_ATOMS
BLANK_SMILES_MESSAGE = "the SMILES is blank"
TOO_LARGE_MESSAGE = f"too large: over the limit of {MAX_ATOMS} atoms, hydrogens included"

# CXSMILES fields for repeat units, link nodes, variable attachment points and R groups.
_GENERIC_STRUCTURE = re.compile(r"[|,](Sg|LN|m|RG):")
_CXSMILES = re.compile(r"\S+[ \t]+\|[^|]*\|")
# Isotopes, atom maps, CXSMILES and polyhedral stereo.
_LABEL_PATTERN = re.compile(r"\[\d|:\d+\]|\||@(SP|TB|OH)")
_DATIVE_BOND_PATTERN = re.compile(r"->|<-|[|,]C:")
_STEREO_PATTERN = re.compile(r"[/\\@]")
# RDKit counts the lone pair of these singlets as two radical electrons: Si(II) to Pb(II), Al(I) to Tl(I)
# and diaminocarbenes.
_LOW_VALENT_SINGLET = Chem.MolFromSmarts(
    "[$([#14,#32,#50,#82;v2]),$([#13,#31,#49,#81;v1]),$([#6;v2](~[#7])~[#7]);+0]"
)
_RADICAL_ATOM_QUERY = rdqueries.NumRadicalElectronsGreaterQueryAtom(0)
_LABELLED_ATOM_QUERY = rdqueries.IsotopeGreaterQueryAtom(0)
_LABELLED_ATOM_QUERY.ExpandQuery(
    rdqueries.HasPropQueryAtom("molAtomMapNumber"), Chem.CompositeQueryType.COMPOSITE_OR
)


def canonicalize_smiles(smiles: str) -> str:
    """Return the canonical isomeric SMILES, which is equal for all SMILES of one molecule."""
    return canonicalize_molecule(smiles)[0]


def standardize_molecule(smiles: str) -> Chem.Mol:
    """Return the molecule with implicit hydrogens, in canonical atom order."""
    return canonicalize_molecule(smiles)[1]


def canonicalize_molecule(smiles: str) -> tuple[str, Chem.Mol]:
    """Return the results of `canonicalize_smiles` and `standardize_molecule` from one canonicalisation.

    Raise RejectedMoleculeError if `smiles` is invalid or is not one supported neutral closed-shell molecule.
    """
    smiles = smiles.strip()
    with rdBase.BlockLogs():
        mol = _parse_smiles(smiles)
        if "." in smiles:
            mol = join_metal_ion(mol)
        _require_one_neutral_molecule(mol, smiles)
        smiles, mol = _normalize_representation(mol, smiles)
        _require_closed_shell(mol)
        # Aromaticity and stereo are perceived in input order, so one pass is not always a fixed point.
        mols_by_smiles = {smiles: mol}
        while (smiles := Chem.MolToSmiles(mol)) not in mols_by_smiles:
            mol = mols_by_smiles[smiles] = _parse_smiles(smiles)
    smiles_history = list(mols_by_smiles)
    canonical_smiles = min(smiles_history[smiles_history.index(smiles) :])
    return canonical_smiles, mols_by_smiles[canonical_smiles]


def count_atoms(mol: Chem.Mol) -> int:
    """Return the number of atoms, hydrogens included."""
    return int(mol.GetNumAtoms(onlyExplicit=False))


def format_rdkit_error(error_log: str) -> str:
    """Return the first line of RDKit's `error_log`, without the timestamp and the echoed input."""
    first_line = re.sub(
        r"^\[[\d:]+\] (SMILES Parse Error: |ERROR: )?", "", error_log.strip().partition("\n")[0]
    )
    cause = re.split(r" while parsing| for input|\.\s+Unkekulized", first_line)[0]
    position_match = re.search(r"around position (\d+)", error_log)
    return (cause or "no cause given") + (f" near character {position_match[1]}" if position_match else "")


def _parse_smiles(smiles: str) -> Chem.Mol:
    _require_one_smiles(smiles)
    mol = Chem.MolFromSmiles(smiles) if len(smiles) <= MAX_ATOMS else _parse_long_smiles(smiles)
    if mol is None or _DATIVE_BOND_PATTERN.search(smiles):
        mol = _parse_dative_smiles(smiles) or mol
    if mol is None:
        raise RejectedMoleculeError(f"not a valid SMILES: {_describe_parse_error(smiles)}")
    _check_atom_count(count_atoms(mol))
    return mol


def _parse_long_smiles(smiles: str) -> Chem.Mol | None:
    """Parse `smiles`, checking the atom count first: ring perception can take minutes on a huge graph."""
    unsanitized_mol = Chem.MolFromSmiles(smiles, sanitize=False)
    _check_atom_count(unsanitized_mol.GetNumAtoms() if unsanitized_mol else 0)
    return Chem.MolFromSmiles(smiles)


def _parse_dative_smiles(smiles: str) -> Chem.Mol | None:
    unsanitized_mol = Chem.MolFromSmiles(smiles, sanitize=False)
    return unsanitized_mol and sanitize_dative_bonds(unsanitized_mol)


def _describe_parse_error(smiles: str) -> str:
    with rdBase.CaptureErrorLog() as log:
        Chem.MolFromSmiles(smiles)
    return format_rdkit_error(log.messages)


def _check_atom_count(atom_count: int) -> None:
    if atom_count > MAX_ATOMS:
        raise RejectedMoleculeError(TOO_LARGE_MESSAGE)


def _require_one_smiles(text: str) -> None:
    """Reject `text` unless it is a single SMILES or CXSMILES.

    RDKit silently drops invalid characters at either end, and parses any text after a space as a name.
    """
    if not text:
        raise RejectedMoleculeError(BLANK_SMILES_MESSAGE)
    if len(text) > MAX_SMILES_LENGTH:
        raise RejectedMoleculeError(TOO_LARGE_MESSAGE)
    if invalid_character := re.search(r"[^!-~ \t\r\n]", text):
        raise RejectedMoleculeError(f"not a valid SMILES: it contains the character {invalid_character[0]!r}")
    if len(text.split()) > 1:
        if not _CXSMILES.fullmatch(text):
            raise RejectedMoleculeError(
                "not a valid SMILES: it contains a space or line break; put any name in a separate column"
            )
        if _GENERIC_STRUCTURE.search(text):
            raise RejectedMoleculeError("a polymer or generic structure (CXSMILES); specify one molecule")


def _require_one_neutral_molecule(mol: Chem.Mol, smiles: str) -> None:
    # The substring tests avoid a slow Python loop over the atoms for most molecules.
    if "~" in smiles or (
        ("*" in smiles or "[#" in smiles) and any(not atom.GetAtomicNum() for atom in mol.GetAtoms())
    ):
        raise RejectedMoleculeError("has a dummy atom or wildcard; specify the complete molecule")
    if "." in smiles and (fragment_count := len(Chem.GetMolFrags(mol))) > 1:
        raise RejectedMoleculeError(
            f"a salt or mixture of {fragment_count} fragments; give one neutral molecule"
        )
    if charge := Chem.GetFormalCharge(mol):
        raise RejectedMoleculeError(f"has a net charge of {charge:+d}; give the neutral molecule")


def _require_closed_shell(mol: Chem.Mol) -> None:
    radical_atoms = {(atom.GetIdx(),) for atom in mol.GetAtomsMatchingQuery(_RADICAL_ATOM_QUERY)}
    if radical_atoms and not radical_atoms.issubset(mol.GetSubstructMatches(_LOW_VALENT_SINGLET)):
        raise RejectedMoleculeError("a radical or carbene; only closed-shell molecules are computed")


def _normalize_representation(mol: Chem.Mol, smiles: str) -> tuple[str, Chem.Mol]:
    """Repeat `_apply_normalization_pass` up to a fixed point or a cycle; return the SMILES and molecule.

    Two centres that compete for a donor can need several passes.
    """
    mols_by_smiles = {smiles: mol}
    while next_smiles := _apply_normalization_pass(mols_by_smiles[smiles], smiles):
        if next_smiles in mols_by_smiles:
            smiles_history = list(mols_by_smiles)
            smiles = min(smiles_history[smiles_history.index(next_smiles) :])
            break
        mols_by_smiles[next_smiles] = _parse_smiles(next_smiles)
        smiles = next_smiles
    return smiles, mols_by_smiles[smiles]


def _apply_normalization_pass(mol: Chem.Mol, smiles: str) -> str | None:
    """Return the SMILES without labels and with normalised bonds, or None if no normalisation applies.

    Only labels and conventions that do not affect the electronic structure are changed.
    """
    input_mol = mol
    has_labels = _LABEL_PATTERN.search(smiles)
    if has_labels or (_STEREO_PATTERN.search(smiles) and has_cumulene(mol)):
        unsanitized_mol = Chem.MolFromSmiles(smiles.split()[0], sanitize=False)
        if reason := describe_unsupported_stereo(mol, unsanitized_mol):
            raise RejectedMoleculeError(reason)
    if has_labels or "." in smiles:
        mol = _parse_smiles(_write_smiles_without_labels(mol))
    # If RDKit rejects a normalised representation, the current one is kept.
    with suppress(RejectedMoleculeError, Chem.MolSanitizeException):
        if has_hypervalent_group(mol, smiles):
            mol = _parse_smiles(write_smiles(normalize_hypervalent_groups(mol)))
        if has_dative_bond(mol, smiles):
            mol = _parse_smiles(write_smiles(normalize_dative_bonds(mol)))
        elif form := find_preferred_resonance_form(mol, smiles):
            mol = _parse_smiles(write_smiles(form))
    return None if mol is input_mol else str(Chem.MolToSmiles(mol))


def _write_smiles_without_labels(mol: Chem.Mol) -> str:
    unlabelled_mol = Chem.RWMol(mol)
    _drop_relative_stereo(unlabelled_mol)
    clear_polyhedral_stereo(unlabelled_mol)
    for atom in unlabelled_mol.GetAtomsMatchingQuery(_LABELLED_ATOM_QUERY):
        atom.SetAtomMapNum(0)
        atom.SetIsotope(0)
    return str(Chem.MolToSmiles(unlabelled_mol))


def _drop_relative_stereo(mol: Chem.RWMol) -> None:
    """Remove the enhanced stereo groups of `mol`, rejecting a mixture of diastereomers.

    A racemate has the energies of the specified enantiomer, but diastereomers differ in energy.
    """
    for group in mol.GetStereoGroups():
        is_relative = group.GetGroupType() != Chem.StereoGroupType.STEREO_ABSOLUTE
        if is_relative and len(group.GetAtoms()) < len(Chem.FindMolChiralCenters(mol)):
            raise RejectedMoleculeError("a mixture of diastereomers; give one stereoisomer")
    mol.SetStereoGroups([])
