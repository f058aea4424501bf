"""Reader for text tables: CSV, TSV, .smi and plain lists. The format is detected from the content."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, dropwhile, islice, starmap
from pathlib import Path

from qcflow.errors import InputError
from qcflow.molecules.readers.cell_types import (
    is_smiles,
    is_smiles_heading,
    is_unambiguous_smiles,
    mentions_smiles,
)
from qcflow.molecules.readers.formats import check_content
from qcflow.molecules.readers.tables import HEAD_ROW_COUNT, RawRow, RawTable, format_cell
from qcflow.molecules.readers.whitespace import WhitespaceSplitter, split_words

NumberedLine = tuple[int, str]

_DELIMITERS = "\t,;|"
_SPREADSHEET_DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_SMILES_SUFFIXES = {".smi", ".smiles", ".ism", ".cxsmiles"}


def read_lines(path: Path) -> Iterator[NumberedLine]:
    """Yield the one-based number and the text of each line of `path`, without the line ending."""
    encoding_message = f"{path} is not UTF-8 text; save it as UTF-8 (in Excel: 'CSV UTF-8') or as .xlsx"
    try:
        with path.open(encoding="utf-8-sig") as file:
            for line_number, text in enumerate(file, start=1):
                if "\0" in text:
                    raise InputError(encoding_message)
                yield line_number, text.rstrip("\n")
    except UnicodeDecodeError:
        raise InputError(encoding_message) from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None


def read_text_table(path: Path) -> RawTable:
    suffix = path.suffix.lower()
    # Skip the code fences of a list that was pasted from Markdown.
    lines = (line for line in read_lines(path) if not re.fullmatch(r"```\w*\s*", line[1]))
    head_lines = list(islice((line for line in lines if line[1].strip()), HEAD_ROW_COUNT))
    check_content(path, (text for _, text in head_lines))
    sep_directive = (
        re.fullmatch(r'"?sep=(.)"?[,;\s]*', head_lines[0][1], re.IGNORECASE) if head_lines else None
    )
    if sep_directive:
        del head_lines[0]
    head_texts = [text for _, text in head_lines]
    delimiter = (
        sep_directive[1]
        if sep_directive
        else _choose_delimiter(head_texts, _SPREADSHEET_DELIMITERS.get(suffix))
    )
    raw_rows: Iterator[RawRow]
    if delimiter is None:
        raw_rows = starmap(WhitespaceSplitter(head_texts).split_line, chain(head_lines, lines))
    else:
        raw_rows = _parse_delimited_rows(chain(head_lines, lines), delimiter, path)
        if delimiter == "\t":
            raw_rows = _repair_tab_delimited_rows(
                raw_rows, is_free_form=suffix not in _SPREADSHEET_DELIMITERS
            )
    default_smiles_index = 0 if suffix in _SMILES_SUFFIXES else None
    return RawTable(
        str(path), raw_rows, default_smiles_index=default_smiles_index, delimiter=delimiter or " "
    )


def _choose_delimiter(lines: list[str], default_delimiter: str | None) -> str | None:
    """Return the delimiter that isolates a SMILES in the most `lines`, or None for whitespace."""
    # The bars and commas of a CXSMILES block are not delimiters.
    lines = [re.sub(r" \|[^|\s]+\|(?!\w)", "", text) for text in lines if len(text) < csv.field_size_limit()]
    unsplit_score = sum(_contains_smiles([format_cell(text).strip('"')]) for text in lines)
    whitespace_score = sum(_contains_smiles(split_words(text)) for text in lines if len(text.split()) > 1)
    delimiter_scores = {
        delimiter: sum(_contains_smiles(_split_line(text, delimiter)) for text in lines if delimiter in text)
        for delimiter in sorted(_DELIMITERS, key=lambda delimiter: delimiter != default_delimiter)
    }
    best_delimiter = max(delimiter_scores, key=delimiter_scores.__getitem__)
    # Splitting at whitespace also isolates the first half of `CC O`, so it needs over twice the score.
    if delimiter_scores[best_delimiter] and (
        2 * delimiter_scores[best_delimiter] >= whitespace_score or _matches_header(lines, best_delimiter)
    ):
        return best_delimiter
    if not unsplit_score and not whitespace_score:
        most_common_delimiter = max(
            delimiter_scores, key=lambda delimiter: sum(delimiter in text for text in lines)
        )
        if lines and most_common_delimiter in lines[-1]:
            return most_common_delimiter
    return (
        None if default_delimiter is None or whitespace_score > max(unsplit_score, 1) else default_delimiter
    )


def _matches_header(lines: list[str], delimiter: str) -> bool:
    """Return whether `delimiter` isolates a SMILES heading, and gives every later line as many cells."""
    rows = [_split_line(text, delimiter) for text in lines]
    table_rows = list(dropwhile(lambda cells: not any(map(is_smiles_heading, cells)), rows))
    cell_counts = {len(cells) for cells in table_rows}
    return len(cell_counts) == 1 and cell_counts != {1}


def _contains_smiles(cells: list[str]) -> bool:
    return any(
        is_smiles(cell) or (mentions_smiles(cell) and not re.search(r"[\s,;|]", cell)) for cell in cells
    )


def _split_line(text: str, delimiter: str) -> list[str]:
    return [
        format_cell(cell) for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    ]


def _parse_delimited_rows(lines: Iterator[NumberedLine], delimiter: str, path: Path) -> Iterator[RawRow]:
    for line_number, text in lines:
        if '"' not in text:
            cells = text.split(delimiter)
        else:
            try:
                cells = _parse_quoted_cells(text, lines, delimiter)
            except csv.Error:
                raise InputError(
                    f"{path}, line {line_number}: a quotation mark opens a cell that extends over the "
                    "following rows; close or remove the quotation mark"
                ) from None
        yield RawRow(line_number, [_strip_text_formula(format_cell(cell)) for cell in cells])


def _parse_quoted_cells(text: str, lines: Iterator[NumberedLine], delimiter: str) -> list[str]:
    """Parse the CSV record that starts with `text`, consuming more `lines` while a quoted cell is open."""

    def iter_physical_lines() -> Iterator[str]:
        yield text + "\n"
        yield from (next_text + "\n" for _, next_text in lines)
        raise csv.Error

    cells = next(csv.reader(iter_physical_lines(), delimiter=delimiter, skipinitialspace=True))
    # Two stray quotation marks are valid CSV, and would hide every molecule between them.
    for cell in cells:
        for enclosed_line in cell.split("\n")[1:]:
            enclosed_cells = [enclosed_cell.strip(' "') for enclosed_cell in enclosed_line.split(delimiter)]
            if any(map(is_smiles if len(enclosed_cells) > 1 else is_unambiguous_smiles, enclosed_cells)):
                raise csv.Error
    return cells


def _strip_text_formula(cell: str) -> str:
    """Unwrap a cell such as `="007"`, which CSV files use to stop Excel from dropping leading zeros."""
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') and cell.count('"') == 2 else cell


def _repair_tab_delimited_rows(raw_rows: Iterator[RawRow], is_free_form: bool) -> Iterator[RawRow]:
    """Yield `raw_rows`, correcting for spaces used as tabs and for repeated tabs that align columns."""
    head_rows = list(islice(raw_rows, HEAD_ROW_COUNT))
    cell_lists = [raw_row.cells for raw_row in head_rows if len(raw_row.cells) > 1 and any(raw_row.cells)]
    column_count = Counter(map(len, cell_lists)).most_common(1)[0][0] if cell_lists else 1
    non_empty_counts = {sum(map(bool, cells)) for cells in cell_lists}
    is_tab_aligned = len(set(map(len, cell_lists))) > 1 and len(non_empty_counts) == 1
    for raw_row in chain(head_rows, raw_rows):
        cells = raw_row.cells
        problem = None
        if len(cells) == 1:
            words = cells[0].split()
            if len(words) == column_count and any(map(is_smiles_heading, words)):
                cells = words
            elif is_free_form and column_count == 2 and _contains_smiles(words):
                raw_row = WhitespaceSplitter(cells).split_line(raw_row.line_number, cells[0])
                cells = raw_row.cells
                problem = raw_row.problem
        elif is_free_form and is_tab_aligned:
            non_empty_cells = [cell for cell in cells if cell]
            if (
                len(non_empty_cells) < min(non_empty_counts)
                and cells[: len(non_empty_cells)] != non_empty_cells
            ):
                problem = (
                    "cannot determine which cell is empty, since repeated tabs align the columns; "
                    "write NA in it"
                )
            cells = non_empty_cells
        yield RawRow(raw_row.line_number, cells, problem)
