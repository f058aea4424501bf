"""Splitting of whitespace-delimited lines whose names may also contain spaces.

Each line is split at its SMILES first, so that the words on one side cannot shift the cells on the other.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile

from qcflow.molecules.readers.cell_types import (
    is_comment,
    is_measurement,
    is_missing,
    is_number,
    is_smiles,
    is_smiles_heading,
    is_unambiguous_smiles,
    mentions_smiles,
    rank_id_heading,
    resembles_smiles,
)
from qcflow.molecules.readers.tables import RawRow, format_cell

# A quoted phrase, a two-word heading, or a word with any CXSMILES block.
_WORD = re.compile(r'"([^"]*)"(?!\S)|((?i:canonical |isomeric )?\S+(?: \|[^|]*\|)?)')
_QUOTE_OR_COMMENT = re.compile(r'((?<!\S)"[^"]*")|(?<=\S)\s+#+(?:\s+\S|[a-z]{2}).*')
_AMBIGUOUS_LINE_HINT = "put quotation marks around text that contains spaces, or separate the columns by tabs"


class _AmbiguousLineError(Exception):
    """The words of a line cannot be assigned to columns unambiguously."""


def split_words(text: str) -> list[str]:
    return [format_cell(quoted_text or unquoted_text) for quoted_text, unquoted_text in _WORD.findall(text)]


class WhitespaceSplitter:
    """Splits lines into cells, using the column layout inferred from `head_lines`."""

    def __init__(self, head_lines: list[str]) -> None:
        rows = [_split_without_comment(text) for text in head_lines]
        title_rows = list(takewhile(lambda words: not _is_data_row(words), rows))
        data_rows = [words for words in rows[len(title_rows) :] if _is_data_row(words)]
        self._header = _find_header(title_rows, data_rows)
        single_word_row_count = sum(len(words) == 1 for words in data_rows)
        self._is_smiles_only = len(self._header) < 2 and 2 * single_word_row_count >= max(len(data_rows), 1)
        self._modal_word_count = _compute_mode(map(len, data_rows), default=2)
        self._has_unambiguous_smiles = any(
            is_unambiguous_smiles(word) for words in data_rows for word in words
        )
        predicate = is_unambiguous_smiles if self._has_unambiguous_smiles else is_smiles
        smiles_indices = [
            [index for index, word in enumerate(words) if predicate(word)] for words in data_rows
        ]
        self._smiles_index = _compute_mode((indices[0] for indices in smiles_indices if indices), default=0)
        # Adjacent SMILES columns remain separate cells; `detect_layout` selects one of them.
        self._smiles_column_count = 1
        while 2 * sum(
            self._smiles_index + self._smiles_column_count in indices for indices in smiles_indices
        ) > sum(self._smiles_index in indices for indices in smiles_indices):
            self._smiles_column_count += 1
        rows_with_index = [
            (words, self._smiles_index if self._smiles_index in indices else indices[0])
            for words, indices in zip(data_rows, smiles_indices, strict=True)
            if indices
        ]
        self._leading_segment = _ColumnSegment.from_rows([words[:index] for words, index in rows_with_index])
        trailing_words = [words[index + self._smiles_column_count :] for words, index in rows_with_index]
        self._trailing_segment = _ColumnSegment.from_rows(
            trailing_words, is_name=not self._leading_segment.min_text_word_count
        )
        numeric_ending_count = sum(is_number(words[-1]) for words in data_rows)
        self._ends_in_number = 2 * numeric_ending_count > len(data_rows)

    def split_line(self, line_number: int, text: str) -> RawRow:
        words = _split_without_comment(text)
        if words[1:] == self._header and words[:1] == ["#"]:
            return RawRow(line_number, self._header)
        # In a list without names, `CC O` is an invalid SMILES, not ethane with the id O.
        if self._is_smiles_only and len(words) > 1 and (is_smiles("".join(words)) or not _is_data_row(words)):
            return RawRow(line_number, [format_cell(text)])
        if not words or is_comment(words[0]) or words == self._header:
            return RawRow(line_number, words)
        try:
            return RawRow(
                line_number, self._split_by_header(words) if self._header else self._split_by_content(words)
            )
        except _AmbiguousLineError as error:
            return RawRow(line_number, words, f"{error}; {_AMBIGUOUS_LINE_HINT}")

    def _split_by_header(self, words: list[str]) -> list[str]:
        column_count = len(self._header)
        smiles_column = next(column for column, word in enumerate(self._header) if mentions_smiles(word))
        id_columns = [column for column, word in enumerate(self._header) if rank_id_heading(word) is not None]
        name_column = id_columns[-1] if id_columns else column_count - 1
        extra_word_count = len(words) - column_count
        if (
            extra_word_count < 0
            and self._ends_in_number
            and len(words) > max([smiles_column, *id_columns]) + 1
        ):
            raise _AmbiguousLineError(_describe_missing_value(len(words), column_count))
        if extra_word_count <= 0:
            return words
        if name_column < smiles_column:
            extra_word_count = self._locate_smiles(words, smiles_column, smiles_column) - smiles_column
        name_words = words[name_column : name_column + extra_word_count + 1]
        if id_columns and name_column < column_count - 1 and _contains_value(name_words):
            return words  # the extra words are not part of the name, so the row is rejected later
        return [*words[:name_column], " ".join(name_words), *words[name_column + extra_word_count + 1 :]]

    def _split_by_content(self, words: list[str]) -> list[str]:
        leading_segment = self._leading_segment
        trailing_segment = self._trailing_segment
        column_count = (
            leading_segment.column_count + self._smiles_column_count + trailing_segment.column_count
        )
        if len(words) == column_count and not _is_data_row(words):
            return words  # a header, or a row with an invalid SMILES
        smiles_start = self._locate_smiles(words, self._smiles_index, leading_segment.column_count)
        smiles_end = smiles_start + self._smiles_column_count
        is_one_name = (
            leading_segment.column_count == 1
            and smiles_start > 1
            and not _contains_value(words[:smiles_start])
        )
        leading_cells = (
            [" ".join(words[:smiles_start])]
            if is_one_name
            else leading_segment.group_words(words[:smiles_start])
        )
        if len(leading_cells) != leading_segment.column_count and smiles_start < len(words):
            raise _AmbiguousLineError(
                f"{len(leading_cells)} cells precede the SMILES, not {leading_segment.column_count}"
            )
        return [
            *leading_cells,
            *words[smiles_start:smiles_end],
            *trailing_segment.group_words(words[smiles_end:]),
        ]

    def _locate_smiles(self, words: list[str], expected_index: int, min_index: int) -> int:
        """Return the index of the word in `words` that is intended as the SMILES, valid or not."""
        default_word = words[expected_index] if expected_index < len(words) else ""
        has_extra_words = len(words) > self._modal_word_count
        if (
            has_extra_words
            and self._has_unambiguous_smiles
            and default_word.isalpha()
            and len(default_word) <= 2
            and is_smiles(default_word)
        ):
            candidate_indices = [
                index for index in range(min_index, len(words)) if _is_smiles_candidate(words[index])
            ]
            if len(candidate_indices) == 1:
                raise _AmbiguousLineError(
                    f"cannot determine whether '{default_word}' is a SMILES or a word of a note"
                )
        if expected_index == 0 or is_unambiguous_smiles(default_word):
            return expected_index
        candidate_indices = [
            index for index in range(min_index, len(words)) if _is_smiles_candidate(words[index])
        ]
        if not candidate_indices or (candidate_indices[-1] == expected_index and not has_extra_words):
            return min(expected_index, max(len(words) - 1, min_index))
        first_candidate = words[candidate_indices[0]]
        # A first candidate that is too long for an abbreviation is the SMILES, even if it is mistyped.
        if len(first_candidate) > 6 or (
            len(candidate_indices) == 1
            and (candidate_indices[0] == expected_index or len(first_candidate) > 2)
        ):
            return candidate_indices[0]
        alternatives = " or ".join(
            f"'{words[index]}'" for index in sorted({*candidate_indices[:3], min_index})
        )
        raise _AmbiguousLineError(f"cannot determine whether the SMILES is {alternatives}")


@dataclass(frozen=True)
class _ColumnSegment:
    """The columns on one side of the SMILES: numbers, then text that may contain spaces, then numbers."""

    leading_value_count: int = 0
    min_text_word_count: int = 0  # 0 without a text column
    trailing_value_count: int = 0

    @property
    def column_count(self) -> int:
        return self.leading_value_count + bool(self.min_text_word_count) + self.trailing_value_count

    @classmethod
    def from_rows(cls, rows: list[list[str]], is_name: bool = True) -> "_ColumnSegment":
        """Infer the segment from `rows` of words. `is_name` is whether any text identifies its row."""
        leading_value_count = _compute_mode((_count_leading_values(words) for words in rows), default=0)
        text_rows = [words[leading_value_count:] for words in rows if len(words) > leading_value_count]
        if 2 * len(text_rows) < len(rows) or not text_rows:
            return cls(leading_value_count)
        value_spans = [_find_value_span(words) for words in text_rows]
        # Integers after a name are columns, unless they distinguish the names, as in `dye 1` and `dye 2`.
        stems = {tuple(words[:start]) for words, (start, _, _) in zip(text_rows, value_spans, strict=True)}
        names = {
            tuple(words[:decimal_index])
            for words, (_, decimal_index, _) in zip(text_rows, value_spans, strict=True)
        }
        integer_row_count = sum(start < decimal_index for start, decimal_index, _ in value_spans)
        is_name &= not any(map(is_measurement, rows[0][:leading_value_count]))
        names_need_integers = is_name and len(stems) <= max(0.8 * len(names), 1)
        has_integer_columns = integer_row_count > 0.8 * len(text_rows) and not names_need_integers
        column_spans = [
            (start if has_integer_columns else decimal_index, end)
            for start, decimal_index, end in value_spans
        ]
        trailing_value_count = _compute_mode((end - start for start, end in column_spans), default=0)
        min_text_word_count = min(start for start, end in column_spans if end - start == trailing_value_count)
        return cls(leading_value_count, min_text_word_count, trailing_value_count)

    def group_words(self, words: list[str]) -> list[str]:
        leading_cells = words[: self.leading_value_count]
        remaining_words = words[self.leading_value_count :]
        if leading_cells and len(leading_cells) < self.leading_value_count:
            raise _AmbiguousLineError(_describe_missing_value(len(leading_cells), self.leading_value_count))
        if not remaining_words or (not self.min_text_word_count and _count_leading_values(remaining_words)):
            return words
        if not self.trailing_value_count:
            return [*leading_cells, " ".join(remaining_words)]
        start, decimal_index, end = _find_value_span(remaining_words)
        text_word_count = min(
            decimal_index, max(start, end - self.trailing_value_count, self.min_text_word_count)
        )
        if 0 < end - text_word_count < self.trailing_value_count:
            raise _AmbiguousLineError(
                _describe_missing_value(end - text_word_count, self.trailing_value_count)
            )
        if end > text_word_count and _contains_value(remaining_words[:text_word_count]):
            raise _AmbiguousLineError(
                f"cannot distinguish the name from the values in '{' '.join(remaining_words)}'"
            )
        return [
            *leading_cells,
            " ".join(remaining_words[:text_word_count]),
            *remaining_words[text_word_count:],
        ]


def _find_value_span(words: list[str]) -> tuple[int, int, int]:
    """Return the start, first decimal number and end of the run of values after a name, as word indices.

    If the run has no decimal number, the second index equals the end.
    """
    value_indices = [index for index in range(1, len(words)) if _count_leading_values([words[index]])]
    last_end = value_indices[-1] + 1 if value_indices else len(words)
    decimal_index = next((index for index in value_indices if is_measurement(words[index])), last_end)
    start = decimal_index - _count_leading_values(reversed(words[1:decimal_index]))
    return start, decimal_index, decimal_index + _count_leading_values(words[decimal_index:])


def _contains_value(name_words: list[str]) -> bool:
    """Return whether `name_words` could instead be a shorter name, a value and a note."""
    return any(map(is_measurement, name_words[1:])) or any(map(is_number, name_words[1:-1]))


def _count_leading_values(words: Iterable[str]) -> int:
    return len(list(takewhile(lambda word: is_number(word) or is_missing(word), words)))


def _describe_missing_value(actual_count: int, expected_count: int) -> str:
    return (
        f"only {actual_count} of {expected_count} columns have a value, "
        "and no NA marks which value is missing"
    )


def _is_smiles_candidate(word: str) -> bool:
    """Return whether `word` is a SMILES, or can only be a mistyped one."""
    return is_smiles(word) or (len(word) > 4 and not word.isalpha() and resembles_smiles(word))


def _split_without_comment(text: str) -> list[str]:
    return split_words(_QUOTE_OR_COMMENT.sub(lambda match: match[1] or "", text))


def _is_data_row(words: list[str]) -> bool:
    return any(map(is_smiles, words)) and not is_comment(words[0]) and not any(map(is_smiles_heading, words))


def _find_header(title_rows: list[list[str]], data_rows: list[list[str]]) -> list[str]:
    """Return the last of `title_rows` that mentions SMILES and is no longer than the longest data row."""
    max_word_count = max(map(len, data_rows), default=None)
    for words in reversed(title_rows):
        if words[:1] == ["#"] and len(words) - 1 <= (max_word_count or len(words)) != len(words):
            words = words[1:]
        if any(map(mentions_smiles, words)) and len(words) <= (max_word_count or len(words)):
            return words
    return []


def _compute_mode(values: Iterable[int], default: int) -> int:
    """Return the most frequent of `values`, the smallest in a tie, or `default` if there are none."""
    counts = Counter(values)
    return min(counts, key=lambda value: (-counts[value], value), default=default)
