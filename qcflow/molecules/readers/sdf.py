"""Reader for SD files. The columns are the title, the structure as a SMILES, and one for each property."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from rdkit import Chem, rdBase

from qcflow.molecules.chelates import sanitize_dative_bonds
from qcflow.molecules.identity import MAX_ATOMS, TOO_LARGE_MESSAGE, format_rdkit_error
from qcflow.molecules.readers.charge_spin import find_charge_spin_problem, parse_assignments
from qcflow.molecules.readers.delimited import NumberedLine, read_lines
from qcflow.molecules.readers.formats import check_content
from qcflow.molecules.readers.tables import HEAD_ROW_COUNT, RawRow, RawTable, format_cell
from qcflow.molecules.stereo import describe_unsupported_stereo

_PROPERTY = re.compile(r"^>[^<\n]*<(.+)>.*((?:\n(?!>.*<.+>).*\S.*)*)", re.MULTILINE)
_COUNTS_LINE = re.compile(r"[ \d]{6,}V[23]000\s*", re.IGNORECASE)
_HEADER_LINE_COUNT = 3


def read_sdf_table(path: Path) -> RawTable:
    head_lines = list(islice((text for _, text in read_lines(path) if text.strip()), HEAD_ROW_COUNT))
    if not any(map(_COUNTS_LINE.fullmatch, head_lines)):
        check_content(path, head_lines)
    # Records can have different properties, so a fast first pass collects the property names.
    property_names = list(
        dict.fromkeys(name for _, text in _iter_sdf_records(path) for name in _parse_properties(text))
    )
    raw_rows = (
        _parse_sdf_record(line_number, text, property_names) for line_number, text in _iter_sdf_records(path)
    )
    return RawTable(
        str(path),
        raw_rows,
        ["", "", *property_names],
        default_smiles_index=1,
        default_id_index=0,
        has_generated_smiles=True,
    )


def _iter_sdf_records(path: Path) -> Iterator[NumberedLine]:
    """Yield the first line number and the text of each record."""
    for block in _iter_line_blocks(path):
        counts_line_indices = [index for index, (_, text) in enumerate(block) if _COUNTS_LINE.fullmatch(text)]
        # Locating each record by its counts line tolerates stray blank lines and a missing `$$$$`.
        start_indices = [max(index - _HEADER_LINE_COUNT, 0) for index in counts_line_indices] or [0]
        if any(text.startswith("M  END") for _, text in block[: start_indices[0]]):
            start_indices.insert(0, 0)
        # Restore blank header lines, such as an empty title, that were stripped.
        padding = "\n" * max(_HEADER_LINE_COUNT - counts_line_indices[0], 0) if counts_line_indices else ""
        for start, end in zip(start_indices, [*start_indices[1:], len(block)], strict=True):
            text = "\n".join(text for _, text in block[start:end])
            if text.strip():
                yield block[start][0], (padding if start == 0 else "") + text + "\n"


def _iter_line_blocks(path: Path) -> Iterator[list[NumberedLine]]:
    block: list[NumberedLine] = []
    for line in read_lines(path):
        if line[1].strip() == "$$$$":
            yield block
            block = []
        else:
            block.append(line)
    yield block


def _parse_properties(text: str) -> dict[str, str]:
    return {
        format_cell(name): format_cell(value)
        for name, value in _PROPERTY.findall(text.partition("\nM  END")[2])
    }


def _parse_sdf_record(line_number: int, text: str, property_names: list[str]) -> RawRow:
    properties = _parse_properties(text)
    smiles, structure_problem = _convert_mol_block_to_smiles(text)
    # Programs also write the charge and spin, as in `charge=2`, into the header lines or a comment property.
    free_text = "\n".join([*text.split("\n")[:_HEADER_LINE_COUNT], *properties.values()])
    problem = find_charge_spin_problem([*properties.items(), *parse_assignments(free_text)])
    title = format_cell(text.partition("\n")[0])
    return RawRow(
        line_number,
        [title, smiles, *(properties.get(name, "") for name in property_names)],
        problem,
        structure_problem,
    )


def _convert_mol_block_to_smiles(mol_block: str) -> tuple[str, str | None]:
    """Return (SMILES, None), with stereo from the wedges or 3D coordinates, or ("", rejection reason)."""
    with rdBase.BlockLogs(), rdBase.CaptureErrorLog() as log:
        mol = Chem.MolFromMolBlock(mol_block, sanitize=False)
        if mol is None:
            return "", "a malformed SDF record: its atoms and bonds cannot be read"
        if not mol.GetNumAtoms():
            return "", "the SDF record has no atoms"
        if mol.GetNumAtoms() > MAX_ATOMS:
            return "", TOO_LARGE_MESSAGE
        unsanitized_mol = mol
        mol = Chem.MolFromMolBlock(mol_block) or sanitize_dative_bonds(unsanitized_mol)
        if mol is None:
            return "", f"a malformed SDF record: {format_rdkit_error(log.messages)}"
        if reason := describe_unsupported_stereo(mol, unsanitized_mol):
            return "", reason
        # Only the CXSMILES extension encodes repeat units, mixtures of stereoisomers and dative bonds.
        fields = Chem.CXSmilesFields
        cx_flags = (
            fields.CX_POLYMER | fields.CX_LINKNODES | fields.CX_ENHANCEDSTEREO | fields.CX_COORDINATE_BONDS
        )
        return Chem.MolToCXSmiles(mol, Chem.SmilesWriteParams(), cx_flags), None
