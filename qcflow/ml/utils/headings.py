"""Matching column headings regardless of their letter case, separators and brackets."""

import re
import unicodedata
from collections.abc import Iterable

from qcflow.errors import InputError

# A sign is significant only before a digit, as in HOMO-1 and HOMO+1.
_WORD_PATTERN = re.compile(r"[^\W_]+|[+-](?=\d)")


def split_heading(heading: str) -> list[str]:
    """Return the lower-case words of `heading`: `λe (eV)` gives lambda, e and ev."""
    return _WORD_PATTERN.findall(unicodedata.normalize("NFKC", heading).casefold().replace("λ", " lambda "))


def normalise_heading(heading: str) -> str:
    return "".join(split_heading(heading))


def match_heading(name: str, headings: Iterable[str], source: str) -> str | None:
    """Return the heading that equals `name`, else the only one that does after normalisation, else None."""
    key = normalise_heading(name) or name
    matches = [heading for heading in headings if (normalise_heading(heading) or heading) == key]
    if name in matches:
        return name
    if len(matches) > 1:
        matches_text = " and ".join(map(repr, matches))
        raise InputError(f"{source} has the columns {matches_text} for '{name}'; rename all but one")
    return matches[0] if matches else None
