"""Predicates on cell text, used to detect delimiters, headers and columns."""

import re
from functools import lru_cache

from rdkit import Chem, rdBase

from qcflow.molecules.identity import MAX_SMILES_LENGTH

_SMILES_TOKEN = re.compile(r"\[[^\]]+\]|Cl|Br|[BCNOPSFIbcnops0-9()\[\]=#%@+\-/\\.*]")
_NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_MOLECULE_NOUN_PATTERN = "(molecule|mol|compound|cmpd|cpd|sample|chemical|structure|code|entry)"
# In order of preference. "label" is excluded because it usually names the ML target.
_ID_HEADINGS = [
    re.compile(pattern)
    for pattern in (
        "id|ids|identifier",
        f"{_MOLECULE_NOUN_PATTERN} ?(id|identifier)",
        f"({_MOLECULE_NOUN_PATTERN} ?)?names?",
        f"title|(csd )?ref ?code|{_MOLECULE_NOUN_PATTERN}( no| number| code)?",
        r".* id|cid|cas( no| number| rn)?|no|nr|number",
    )
]


def is_smiles(cell: str) -> bool:
    """Return whether `cell` has SMILES syntax. Valences are checked later, by `check_rows`."""
    return len(cell) <= MAX_SMILES_LENGTH and _has_smiles_syntax(cell)


@lru_cache(maxsize=4096)
def _has_smiles_syntax(cell: str) -> bool:
    if not re.fullmatch(r"[!-~]+( \|[^|]*\|)?", cell) or not re.search("[A-Za-z]", cell):
        return False
    # Aromatic atoms without a ring are words, such as "No".
    if cell.isalpha() and re.search("[bcnops]", cell):
        return False
    with rdBase.BlockLogs():
        return Chem.MolFromSmiles(cell, sanitize=False) is not None


def is_unambiguous_smiles(cell: str) -> bool:
    """Return whether `cell` is a SMILES that cannot also be an id or an abbreviation, such as CO or B."""
    return (not cell.strip("*").isalpha() or len(cell) > 6) and is_smiles(cell)


def resembles_smiles(cell: str) -> bool:
    """Return whether `cell` is a SMILES, possibly a mistyped one."""
    matched_length = sum(map(len, _SMILES_TOKEN.findall(cell)))
    return is_smiles(cell) or (matched_length >= 0.75 * len(cell) and re.search("[CcNO]", cell) is not None)


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_measurement(cell: str) -> bool:
    """Return whether `cell` is a number other than an unsigned integer, which could be a serial number."""
    return is_number(cell) and not cell.isdigit()


def is_missing(cell: str) -> bool:
    return cell.lower() in {"", "-", "–", "—", "?", "na", "n/a", "#n/a", "nan", "nd", "n.d.", "none", "null"}


def is_comment(cell: str) -> bool:
    """Return whether `cell` starts with `#` and is neither an id such as #12 nor a spreadsheet error."""
    return re.match(r"#(?!\d|N/A|[A-Z/0]+[!?])", cell) is not None


def is_smiles_heading(cell: str) -> bool:
    return _normalize_heading(cell) in {"smiles", "smile", "smi"}


def mentions_smiles(cell: str) -> bool:
    return is_smiles_heading(cell) or "smiles" in cell.lower()


def rank_id_heading(cell: str) -> int | None:
    """Return the rank of `cell` as the heading of an id column, 0 being best, or None if it is not one."""
    heading = _normalize_heading(cell)
    return next((rank for rank, pattern in enumerate(_ID_HEADINGS) if pattern.fullmatch(heading)), None)


def is_unambiguous_id_heading(cell: str) -> bool:
    """Return whether `cell` is an id heading such as `Name` that, unlike `sample`, cannot itself be an id."""
    return rank_id_heading(cell) in (0, 1, 2)


def is_structure_heading(cell: str) -> bool:
    return re.fullmatch(f"{_MOLECULE_NOUN_PATTERN}s?", _normalize_heading(cell)) is not None


def _normalize_heading(heading: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", heading.lower()))
