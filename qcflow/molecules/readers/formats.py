"""Rejection of unsupported file formats, whose element symbols could otherwise parse as SMILES."""

import re
from collections.abc import Iterable
from pathlib import Path

from qcflow.errors import InputError
from qcflow.molecules.readers.cell_types import is_smiles, mentions_smiles

_FORMATS_BY_SUFFIX = {
    f".{suffix}": format_name
    for format_name, suffixes in {
        "XYZ": "xyz",
        "extended XYZ": "extxyz",
        "CIF": "cif mcif mmcif",
        "Gaussian input": "gjf com gau",
        "Gaussian checkpoint": "chk fchk fch",
        "Gaussian cube": "cube cub",
        "Tripos MOL2": "mol2 ml2",
        "PDB": "pdb ent pdbqt pqr",
        "VASP POSCAR": "vasp poscar",
        "Molden": "molden",
        "GROMACS": "gro",
        "Maestro": "mae maegz",
        "ASE trajectory": "traj",
        "ChemDraw": "cdx cdxml",
        "CML": "cml mrv",
        "MDL reaction": "rxn rdf",
        "JSON": "json cjson",
        "Excel 97-2003 or binary": "xls xlsb",
        "OpenDocument": "ods",
        "Numbers": "numbers",
        "compressed": "gz zip bz2 xz zst",
    }.items()
    for suffix in suffixes.split()
}

_FLOAT_PATTERN = r"[-+]?\d*\.\d*(?:[eEdD*^]+[-+]?\d+)?"
_VECTOR_PATTERN = rf"{_FLOAT_PATTERN}(?:[ \t]+{_FLOAT_PATTERN}){{2}}"
# Manually entered coordinates may be integers, and MOPAC puts a flag after each one.
_NUMBER_SEQUENCE_PATTERN = rf"(?:[ \t,;]+(?:{_FLOAT_PATTERN}|[-+]?\d+)){{3,}}"
_ATOM_LINE_PATTERN = (
    rf"(?:[A-Za-z]{{1,2}}\d*|\d{{1,3}})[ \t]+{_VECTOR_PATTERN}|[A-Z][a-z]?{_NUMBER_SEQUENCE_PATTERN}$"
)
# Searched in order in the first non-empty lines, which are stripped.
_SIGNATURES = {
    "MDL molfile or SD": r"^[ \d]{4,}V[23]000$",
    "extended XYZ": r"\A\d+\n.*\b(?:Properties|Lattice)=",
    "XYZ": rf"\A\d+\n(?:.*\n)?(?:{_ATOM_LINE_PATTERN})",
    "CIF": r"^data_\S*\n(?:#.*\n)*(?:loop_$|_[a-z]\w)",
    "Tripos MOL2": r"^@<TRIPOS>",
    "PDB": r"^(?:ATOM  |HETATM)[ \d]{5} .{18}[ \d-]{4}\.\d{3}|\AHEADER {4}|^REMARK [ \d]{2}\d .*\nREMARK ",
    "Gaussian output": r"^Entering Gaussian System|^Entering Link 1 |Gaussian, Inc\.",
    "Gaussian checkpoint": r"^Number of atoms +I +\d+$",
    "Gaussian input": (
        r"^%(?i:chk|mem|nproc\w*|cpu)=|^#.*\n(?:.*\n){1,6}?-?\d+[ ,]+\d+\n(?:[A-Z][a-z]?|\d+)\b[-+ \t,.\d]*$"
    ),
    "ORCA output": r"\* O   R   C   A \*",
    "ORCA input": r"^\* *(?i:xyz|xyzfile|int|gzmt) +-?\d+ +\d+",
    "VASP POSCAR": rf"\A(?:.*\n)?-?[\d.]+\n(?:{_VECTOR_PATTERN}\n){{3}}",
    "Turbomole": r"^\$coord\b",
    "Molden": r"^\[(?i:Molden Format)\]",
    "SHELX": r"\ATITL\b.*\n(?:.*\n)*?CELL ",
    "JSON": r'\A(?:\[\s*)*(?:\{\s*"|\{\s*\}|\[\s*")',
    "XML or HTML": r"\A<(?i:\?xml|!doctype|html|cml|molecule|cdxml)\b",
}
# Any other program's input or output: atom lines, with or without a leading index, or a Z-matrix.
_COORDINATES = re.compile(
    rf"^(?:(?:\d+[ \t]+)?[A-Z][A-Za-z]?\d*(?:[ \t]+[\d.]+)?[ \t]+{_VECTOR_PATTERN}.*\n){{2}}"
    rf"|^(?:(?:atom[ \t]+)?{_VECTOR_PATTERN}[ \t]+[A-Za-z]{{1,2}}\b.*\n){{2}}"
    rf"|^(?:(?:\d+[ \t,;]+)?[A-Z][a-z]?{_NUMBER_SEQUENCE_PATTERN}\n){{2}}"
    r"|^[A-Z][a-z]?\n[A-Z][a-z]?[ \t]+1[ \t]+\S+\n[A-Z][a-z]?[ \t]+[12][ \t]+\S+[ \t]+[12][ \t]",
    re.MULTILINE,
)
_CELL = re.compile(r'[^\s,;"]+')
_MAX_LINE_LENGTH = 500  # bounds the time of the searches


def check_suffix(path: Path) -> None:
    """Raise InputError if the suffix of `path` is that of an unsupported format."""
    if path.name.lower().endswith((".jsonl", ".jsonl.gz")):
        raise InputError(f"{path} is not a list of molecules; if it is a dataset, use `qcflow import`")
    if format_name := _FORMATS_BY_SUFFIX.get(path.suffix.lower()):
        raise _make_format_error(path, format_name)


def check_content(path: Path, lines: Iterable[str]) -> None:
    """Raise InputError if the first non-empty `lines` of `path` are those of an unsupported format."""
    text = "".join(line.strip()[:_MAX_LINE_LENGTH] + "\n" for line in lines)
    for format_name, signature in _SIGNATURES.items():
        if re.search(signature, text, re.MULTILINE):
            raise _make_format_error(path, format_name)
    # A molecule list with three numeric columns and SMILES such as C and N also matches `_COORDINATES`,
    # but it has a header or longer SMILES too.
    if _COORDINATES.search(text) and not _is_molecule_list(text):
        raise _make_format_error(path, "atomic coordinate")


def _is_molecule_list(text: str) -> bool:
    if any(map(mentions_smiles, _CELL.findall(text))):
        return True
    rows = (
        _CELL.findall(line) for line in text.splitlines() if re.search(_NUMBER_SEQUENCE_PATTERN, f" {line}")
    )
    # No element symbol or atom label has three letters.
    return any(is_smiles(word) and sum(map(str.isalpha, word)) > 2 for words in rows for word in words)


def _make_format_error(path: Path, format_name: str) -> InputError:
    if format_name == "MDL molfile or SD":
        return InputError(f"{path} is an {format_name} file; give it the suffix .sdf")
    return InputError(
        f"{path}: {format_name} files are not read; "
        "save the list as .csv, .smi or .xlsx with SMILES, or as .sdf"
    )
