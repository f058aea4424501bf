from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from qcflow.store.rows import InputRow, list_display_ids, merge_rows

HYPOTHESIS_SETTINGS = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def build_rows(*id_smiles_pairs, source="list.csv", **extra):
    """Build rows from (id, SMILES) pairs. A SMILES with a question mark gives a rejected row."""
    return [
        InputRow(
            source,
            line,
            row_id,
            smiles,
            extra,
            None,
            *((None, 0, "bad") if "?" in smiles else (smiles, 5, None)),
        )
        for line, (row_id, smiles) in enumerate(id_smiles_pairs, start=2)
    ]


def list_id_smiles_pairs(rows):
    return [(row.id, row.smiles) for row in rows]


ID_SMILES_STRATEGY = st.tuples(
    st.sampled_from(["", "", "a", "b", "c"]), st.sampled_from(["C", "CC", "O", "?", "??"])
)
ROWS_STRATEGY = st.lists(ID_SMILES_STRATEGY, max_size=7).map(lambda pairs: build_rows(*pairs))


@HYPOTHESIS_SETTINGS
@given(ROWS_STRATEGY, ROWS_STRATEGY)
def test_merge_is_idempotent(old_rows, new_rows):
    merged_rows = merge_rows(old_rows, new_rows)
    assert merge_rows(merged_rows, new_rows) == merged_rows


@HYPOTHESIS_SETTINGS
@given(ROWS_STRATEGY, ROWS_STRATEGY)
def test_merge_keeps_accepted_rows_and_ids(old_rows, new_rows):
    merged_rows = merge_rows(old_rows, new_rows)
    assert max(len(old_rows), len(new_rows)) <= len(merged_rows) <= len(old_rows) + len(new_rows)
    for rows in (old_rows, new_rows):
        accepted_rows = [row for row in rows if row.molecule]
        assert Counter(row.smiles for row in accepted_rows) <= Counter(row.smiles for row in merged_rows)
        assert Counter(list_id_smiles_pairs(row for row in accepted_rows if row.id)) <= Counter(
            list_id_smiles_pairs(merged_rows)
        )


@HYPOTHESIS_SETTINGS
@given(ROWS_STRATEGY, ROWS_STRATEGY)
def test_merge_keeps_order_of_new_rows(old_rows, new_rows):
    remaining_smiles = iter(row.smiles for row in merge_rows(old_rows, new_rows))
    assert all(row.smiles in remaining_smiles for row in new_rows)


@HYPOTHESIS_SETTINGS
@given(st.lists(ID_SMILES_STRATEGY, max_size=8, unique_by=lambda pair: pair[1]), st.data())
def test_merging_superset_yields_superset(all_pairs, data):
    subset_pairs = [pair for pair in all_pairs if data.draw(st.booleans())]
    assert merge_rows(build_rows(*subset_pairs), build_rows(*all_pairs)) == build_rows(*all_pairs)


def test_corrected_row_replaces_rejected_row():
    old_rows = build_rows(("a", "C"), ("b", "C?"), ("c", "O"))
    corrected_rows = merge_rows(old_rows, build_rows(("b", "CC"), source="fixes.csv"))
    assert list_id_smiles_pairs(corrected_rows) == [("a", "C"), ("b", "CC"), ("c", "O")]


def test_correction_without_id_matches_by_file_and_line():
    old_rows = build_rows(("", "C?"), ("", "O"))
    assert list_id_smiles_pairs(merge_rows(old_rows, build_rows(("", "CC"), ("", "O")))) == [
        ("", "CC"),
        ("", "O"),
    ]
    assert len(merge_rows(old_rows, build_rows(("", "CC"), source="other.csv"))) == 3


def test_independently_numbered_list_replaces_no_row():
    old_rows = build_rows(("1", "C"), ("2", "?"))
    new_rows = build_rows(("1", "O"), ("2", "CC"))
    assert merge_rows(old_rows, new_rows) == old_rows + new_rows


def test_added_id_is_kept_by_later_merges():
    rows_with_ids = merge_rows(build_rows(("", "C")), build_rows(("methane", "C")))
    assert (
        list_id_smiles_pairs(rows_with_ids)
        == list_id_smiles_pairs(merge_rows(rows_with_ids, build_rows(("", "C"))))
        == [("methane", "C")]
    )


def test_merge_overwrites_cells_and_keeps_absent_columns():
    (row,) = merge_rows(build_rows(("a", "C"), note="old", batch="1"), build_rows(("a", "C"), note="new"))
    assert row.extra == {"note": "new", "batch": "1"}


def test_generated_ids_are_unique_and_stable_under_insertion():
    initial_ids = list_display_ids(build_rows(("", "C"), ("", "O"), ("", "C")))
    assert len(set(initial_ids)) == 3
    assert list_display_ids(build_rows(("", "CC"), ("", "C"), ("", "O"), ("", "C")))[1:] == initial_ids
