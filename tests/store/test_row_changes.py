"""Correcting and removing rows, and using a project's export as its input."""

from pathlib import Path

import fake_workflow
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qcflow
from qcflow.store.corrections import find_corrections
from qcflow.store.rows import InputRow, merge_rows

MOLECULE_LIST_CSV = (
    "id,smiles,status,=note,count\n=A,O,new,=1+1,5\nbad,C1CC,,'=x,\n,N,old,-5.2,1.50\n007,OCC,,,7\n"
)


def build_rows(text, source="list.csv"):
    """Build rows from space-separated `id:SMILES` tokens, such as `A:CC`."""
    pairs = (token.split(":") for token in text.split())
    return [
        InputRow(source, line, row_id, smiles, {}, None, smiles, 5, None)
        for line, (row_id, smiles) in enumerate(pairs)
    ]


def merge_lists(*row_lists):
    rows = []
    for new_rows in row_lists:
        rows = merge_rows(rows, new_rows, find_corrections(rows, new_rows))
    return rows


def format_rows(rows):
    return " ".join(f"{row.id}:{row.smiles}" for row in rows)


def read_project_files():
    return {path: path.read_bytes() for path in Path("p").rglob("*") if path.is_file()}


def test_corrected_smiles_replaces_row(invoke_cli):
    for smiles, expected_code in (("CC", 0), ("C1CC", 1), ("CCC", 0)):
        Path("list.csv").write_text(f"id,smiles,measured\nA,{smiles},1.5\nB,O,2\n")
        invoke_cli("run list.csv -o p", expected_code)
    table = qcflow.results("p")
    assert table[["id", "smiles", "measured"]].to_numpy().tolist() == [["A", "CCC", 1.5], ["B", "O", 2]]
    assert "Nothing to compute" in invoke_cli("run CC -o p")


@pytest.mark.parametrize(
    ("old_text", "new_text", "source", "expected"),
    [
        ("1:C", "1:O", "list.csv", "1:O"),
        ("A:C B:N", "A:N B:C", "list.csv", "A:N B:C"),
        ("A:C B:N", "A:O", "fixes.csv", "A:O B:N"),
        ("1:C 2:N", "1:C 2:O", "renamed.csv", "1:C 2:O"),
        ("1:C 2:N", "1:O 2:S", "list.csv", "1:C 2:N 1:O 2:S"),
        ("1:C 2:N", "1:O", "other.csv", "1:C 2:N 1:O"),
        ("A:C B:N", "A:O B:S", "other.csv", "A:C B:N A:O B:S"),
        ("A:C B:N", "A:C A:O B:N", "list.csv", "A:C A:O B:N"),
    ],
)
def test_correction_is_distinguished_from_independent_numbering(old_text, new_text, source, expected):
    assert format_rows(merge_lists(build_rows(old_text), build_rows(new_text, source))) == expected


def test_independently_numbered_list_corrects_only_rows_of_same_source():
    first_rows = build_rows("1:C 2:N 3:F")
    merged_rows = merge_lists(first_rows, build_rows("1:O 2:S", "b.csv"), build_rows("1:O 2:P 3:Cl", "b.csv"))
    assert format_rows(merged_rows) == "1:C 2:N 3:F 1:O 2:P 3:Cl"


ROW_TEXT_STRATEGY = st.lists(st.from_regex(r"[AB1]?:[CNO]", fullmatch=True), min_size=1, max_size=6).map(
    " ".join
)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(ROW_TEXT_STRATEGY, ROW_TEXT_STRATEGY)
def test_corrections_keep_every_new_row_and_are_idempotent(old_text, new_text):
    old_rows = build_rows(old_text)
    new_rows = build_rows(new_text)
    merged_rows = merge_lists(old_rows, new_rows)
    assert len(merged_rows) >= max(len(old_rows), len(new_rows))
    remaining_smiles = iter(row.smiles for row in merged_rows)
    assert all(row.smiles in remaining_smiles for row in new_rows)
    assert merge_lists(old_rows, new_rows, new_rows) == merged_rows


def test_remove_drops_rows_from_every_table_and_keeps_records(invoke_cli):
    Path("list.csv").write_text(MOLECULE_LIST_CSV)
    for recipe in ("lambda", "lambda-stationary"):
        invoke_cli(f"run list.csv -o p --recipe {recipe}", 1)
    row_ids = list(qcflow.results("p").id)
    call_count = len(fake_workflow.list_calls(Path("p")))
    assert "'absent'; nothing was removed" in invoke_cli("remove p bad absent", 2)
    assert "records stay" in invoke_cli(f"remove p '=A {row_ids[2]}")
    assert qcflow.remove("p", "bad", "lambda-stationary") == 1
    assert list(pandas.read_csv("p/results.csv").id) == ["bad", "007"]
    assert list(qcflow.results("p", "lambda-stationary").id) == ["007"]
    invoke_cli("run list.csv -o p", 1)
    assert list(qcflow.results("p").id) == row_ids
    assert len(fake_workflow.list_calls(Path("p"))) == call_count


def test_empty_table_stays_usable(invoke_cli):
    invoke_cli("run O -o p")
    qcflow.remove("p", qcflow.results("p").id)
    assert "0 rows" in invoke_cli("status p")
    assert "no rows" in invoke_cli("export p out.jsonl", 2)
    invoke_cli("report p")
    assert "Nothing to compute" in invoke_cli("run O -o p")


@pytest.mark.parametrize("recipe", ["lambda", "acceptor"])
@pytest.mark.parametrize("export_name", ["out.csv", "out.parquet", "DataFrame"])
def test_running_export_of_same_project_changes_no_file(invoke_cli, export_name, recipe):
    Path("list.csv").write_text(MOLECULE_LIST_CSV)
    invoke_cli(f"run list.csv -o p --recipe {recipe}", 1)
    source = qcflow.results("p") if export_name == "DataFrame" else qcflow.export("p", export_name)
    expected_files = read_project_files()
    qcflow.run(source, "p", recipe, quiet=True)
    assert read_project_files() == expected_files


def test_export_used_as_input_omits_result_columns(invoke_cli):
    Path("list.csv").write_text(MOLECULE_LIST_CSV)
    invoke_cli("run list.csv -o p", 1)
    invoke_cli("export p out.csv")
    invoke_cli("run out.csv -o other", 1)
    pandas.testing.assert_frame_equal(qcflow.results("other"), qcflow.results("p"))
