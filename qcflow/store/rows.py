"""The input rows of a table, and the merging of a new list into them."""

import hashlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple


@dataclass(frozen=True)
class InputRow:
    """A validated input row, with either a canonical SMILES in `molecule` or a rejection `reason`.

    The field names are stored in the input log.
    """

    source: str = field(compare=False)  # the input file name; empty for an in-memory list
    line: int
    id: str  # empty if the list has no id for the row
    smiles: str
    extra: dict[str, str]
    problem: str | None  # the reader's parse error
    molecule: str | None
    atoms: int  # the atom count
    reason: str | None

    @property
    def content(self) -> str:
        """The canonical SMILES, or the input SMILES of a rejected row."""
        return self.molecule or self.smiles


class Correction(NamedTuple):
    """Row `row_index` of a new list replaces the table's row with this `id` and `content`."""

    row_index: int
    id: str
    content: str


def list_display_ids(rows: Sequence[InputRow]) -> list[str]:
    """Return each row's id. A missing id is generated from `content`, so edits of the list preserve it."""
    id_counts: Counter[str] = Counter()

    def generate_id(row: InputRow) -> str:
        base_id = "mol-" + hashlib.sha256(row.content.encode(errors="replace")).hexdigest()[:12]
        id_counts[base_id] += 1
        return base_id if id_counts[base_id] == 1 else f"{base_id}-{id_counts[base_id]}"

    return [row.id or generate_id(row) for row in rows]


def merge_rows(
    old_rows: Sequence[InputRow], new_rows: Sequence[InputRow], corrections: Sequence[Correction] = ()
) -> list[InputRow]:
    """Return `old_rows`, updated by the matching `new_rows` and extended by the others.

    The shared rows are permuted among their positions into the order of `new_rows`. An unmatched new row is
    inserted before the next shared row, or appended.
    """
    old_index_by_new_index = pair_rows(old_rows, new_rows, corrections)
    blocks: list[list[InputRow]] = [[]]
    for index, row in enumerate(new_rows):
        if index in old_index_by_new_index:
            old_row = old_rows[old_index_by_new_index[index]]
            blocks[-1].append(replace(row, id=row.id or old_row.id, extra=old_row.extra | row.extra))
            blocks.append([])
        else:
            blocks[-1].append(row)
    shared_indices = set(old_index_by_new_index.values())
    remaining_blocks = iter(blocks)
    merged_rows: list[InputRow] = []
    for index, row in enumerate(old_rows):
        merged_rows += next(remaining_blocks) if index in shared_indices else [row]
    return merged_rows + next(remaining_blocks)


def pair_rows(
    old_rows: Sequence[InputRow], new_rows: Sequence[InputRow], corrections: Sequence[Correction] = ()
) -> dict[int, int]:
    """Map the index of each new row that repeats or corrects an old row to the index of that old row."""
    old_index_by_new_index: dict[int, int] = {}

    def pair_by_key(
        get_old_key: Callable[[InputRow], Hashable], get_new_key: Callable[[InputRow], Hashable]
    ) -> None:
        """Pair the unpaired rows whose keys are equal and not None, in order of appearance."""
        paired_indices = set(old_index_by_new_index.values())
        unpaired_indices_by_key: defaultdict[Hashable, deque[int]] = defaultdict(deque)
        for index, row in enumerate(old_rows):
            if index not in paired_indices and (key := get_old_key(row)) is not None:
                unpaired_indices_by_key[key].append(index)
        for index, row in enumerate(new_rows):
            if index not in old_index_by_new_index and (
                candidates := unpaired_indices_by_key.get(get_new_key(row))
            ):
                old_index_by_new_index[index] = candidates.popleft()

    # Among duplicates, prefer the row on the same line, so that merging the same list again changes nothing.
    pair_by_key(
        lambda row: (row.line, _get_identity_key(row)) if row.id else None,
        lambda row: (row.line, _get_identity_key(row)),
    )
    pair_by_key(_get_identity_key, _get_identity_key)
    # A list that shares no row but reuses the ids of accepted rows is numbered independently.
    accepted_ids = {row.id for row in old_rows if row.id and row.molecule}
    is_renumbered = not old_index_by_new_index and any(row.id in accepted_ids for row in new_rows)
    # If either row has no id, match by content.
    pair_by_key(lambda row: (row.line, row.content), lambda row: None if row.id else (row.line, row.content))
    pair_by_key(lambda row: None if row.id else row.content, lambda row: row.content)
    pair_by_key(lambda row: row.content, lambda row: None if row.id else row.content)
    if not is_renumbered:
        pair_by_key(lambda row: None if row.molecule else _get_rejected_row_key(row), _get_rejected_row_key)
    # Keyed by object identity, since equal rows may be corrected differently.
    corrected_keys = {
        id(new_rows[correction.row_index]): (correction.id, correction.content) for correction in corrections
    }
    if corrected_keys:
        pair_by_key(lambda row: (row.id, row.content), lambda row: corrected_keys.get(id(row)))
    return old_index_by_new_index


def _get_identity_key(row: InputRow) -> Hashable:
    return (row.id, row.content) if row.id else None


def _get_rejected_row_key(row: InputRow) -> Hashable:
    """Return a key that is unchanged when the SMILES of a rejected row is corrected."""
    return row.id or ((row.source, row.line) if row.source else None)
