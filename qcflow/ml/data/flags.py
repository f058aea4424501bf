"""Matching a table's flags to the label columns that they invalidate, in any spelling of either."""

import re
from collections.abc import Collection, Mapping
from functools import cache

from qcflow.ml.utils.headings import normalise_heading, split_heading
from qcflow.properties.columns import build_result_columns, is_unreliable
from qcflow.recipe import Recipe, Spectrum

_LAMBDA_COLUMNS = {"lambda_h_ev": {"h", "hole", "holes"}, "lambda_e_ev": {"e", "electron", "electrons"}}
_UNITS = {"ev", "mev", "debye"}
# A project adds this prefix to an input column whose name collides with a result column.
_INPUT_PREFIX = "input"


class FlagFilter:
    """Decides for each row of one table whether its flags exclude the value in the column `heading`."""

    def __init__(self, heading: str, headings: Collection[str]) -> None:
        is_input = _has_input_prefix(heading)
        flag_headings = [name for name in headings if {"flag", "flags"} & set(split_heading(name))]
        self._flag_headings = [name for name in flag_headings if is_input or not _has_input_prefix(name)]
        if result_column := find_result_column(heading):
            self._result_columns = [result_column]
        else:
            # An unrecognised heading may be a renamed λ, unless the table has that λ in another column.
            present_columns = set(map(find_result_column, headings))
            self._result_columns = [
                heading,
                *(name for name in _LAMBDA_COLUMNS if name not in present_columns),
            ]

    def excludes_value(self, cells: Mapping[str, str]) -> bool:
        flags = _normalise_flags(";".join(cells.get(name, "") for name in self._flag_headings))
        return any(is_unreliable(flags, column) for column in self._result_columns)


@cache
def find_result_column(heading: str) -> str | None:
    """Return the numeric result column that `heading` denotes: `lambda_e_ev` for `λe (meV)`."""
    words = [word for word in split_heading(heading) if word not in (*_UNITS, _INPUT_PREFIX)]
    for name, empty_value in build_result_columns(None, Recipe(spectrum=Spectrum())).items():
        stem = "".join(word for word in split_heading(name) if word not in _UNITS)
        if empty_value is None and "".join(words) in (stem, normalise_heading(name)):
            return name
    if any(word.startswith(("lambda", "reor")) for word in words):
        columns = [name for name, carrier_words in _LAMBDA_COLUMNS.items() if carrier_words & set(words)]
        return columns[0] if len(columns) == 1 else None
    return None


def _has_input_prefix(heading: str) -> bool:
    return split_heading(heading)[:1] == [_INPUT_PREFIX]


def _normalise_flags(text: str) -> str:
    """Convert `text` to the format of a results table. Spaces may separate flags or words of one flag."""
    items = [split_heading(item) for item in re.split(r"[;,|/\n]", text)]
    return ";".join([*map("_".join, items), *re.findall(r"\w+", text.casefold())])
