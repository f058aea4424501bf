"""CSV output whose text cells a spreadsheet does not evaluate as formulas."""

import re
from collections.abc import Iterable, Sequence

CellValue = str | float | None

_FORMULA_PATTERN = re.compile(r"'*(?:[\t\r]|\s*[=+\-@](?!-*\Z))")
_SIGNED_NUMBER_PATTERN = re.compile(r"\s*[+-](?:\d+[.,]?\d*|[.,]\d+)(?:[eE][+-]?\d+)?%?\s*")
_SPECIAL_CHARACTER_PATTERN = re.compile(r'[",;\t\r\n]')


def escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text`. Signed numbers and dashes are exempt."""
    return (
        f"'{text}"
        if _FORMULA_PATTERN.match(text) and not _SIGNED_NUMBER_PATTERN.fullmatch(text.lstrip("'"))
        else text
    )


def unescape_formula(text: str) -> str:
    return text[1:] if text.startswith("'") and escape_formula(text[1:]) == text else text


def encode_csv(rows: Iterable[Sequence[CellValue]]) -> bytes:
    # The csv module is avoided: with Unix line endings, it does not quote a cell with a carriage return.
    return "".join(",".join(map(_format_field, row)) + "\n" for row in rows).encode(errors="replace")


def _format_field(cell: CellValue) -> str:
    if not isinstance(cell, str):
        return "" if cell is None else str(round(cell, 6))
    text = escape_formula(cell)
    return '"' + text.replace('"', '""') + '"' if _SPECIAL_CHARACTER_PATTERN.search(text) else text
