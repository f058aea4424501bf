"""Detection of input rows that correct a table's rows, as opposed to reusing ids for other molecules."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from qcflow.store.rows import Correction, InputRow, pair_rows


def find_corrections(old_rows: Sequence[InputRow], new_rows: Sequence[InputRow]) -> list[Correction]:
    """Return a `Correction` for each of `new_rows` that replaces an old row with a different molecule."""
    old_index_by_new_index = pair_rows(old_rows, new_rows)
    paired_indices = set(old_index_by_new_index.values())
    unpaired_by_id: defaultdict[str, list[InputRow]] = defaultdict(list)
    unpaired_by_smiles: defaultdict[tuple[str, str], list[InputRow]] = defaultdict(list)
    for index, row in enumerate(old_rows):
        if index not in paired_indices:
            unpaired_by_id[row.id].append(row)
            unpaired_by_smiles[row.id, row.smiles].append(row)

    sources = _find_sources_with_same_ids(old_rows, new_rows)
    id_counts = Counter(row.id for index, row in enumerate(new_rows) if index not in old_index_by_new_index)
    corrections = []
    for index, row in enumerate(new_rows):
        if index in old_index_by_new_index:
            continue
        # The same SMILES has another validation result: an upgrade changed what is accepted or distinguished.
        if same_smiles_rows := unpaired_by_smiles[row.id, row.smiles]:
            corrections.append(Correction(index, row.id, same_smiles_rows.pop(0).content))
        elif row.id and id_counts[row.id] == 1:
            candidates = [old_row for old_row in unpaired_by_id[row.id] if old_row.source in sources]
            candidates = [old_row for old_row in candidates if old_row.source == row.source] or candidates
            if len(candidates) == 1:
                corrections.append(Correction(index, row.id, candidates[0].content))
    return corrections


def _find_sources_with_same_ids(old_rows: Sequence[InputRow], new_rows: Sequence[InputRow]) -> set[str]:
    """Return the earlier source files that share the id scheme of `new_rows`.

    Two lists that are each numbered from 1 to n do not share an id scheme.
    """
    new_ids = {row.id for row in new_rows if row.id}
    new_row_keys = {(row.id, row.content) for row in new_rows if row.id}
    match_counts: Counter[str] = Counter()
    conflicting_ids_by_source: defaultdict[str, list[str]] = defaultdict(list)
    for row in old_rows:
        if (row.id, row.content) in new_row_keys:
            match_counts[row.source] += 1
        elif row.id in new_ids:
            conflicting_ids_by_source[row.source].append(row.id)
    sources = set()
    for source, ids in conflicting_ids_by_source.items():
        is_same_file = source == new_rows[0].source
        are_ids_non_numeric = not any(row_id[-1].isdigit() for row_id in ids)
        if 2 * match_counts[source] >= len(ids) or is_same_file + are_ids_non_numeric + (len(ids) == 1) >= 2:
            sources.add(source)
    return sources
