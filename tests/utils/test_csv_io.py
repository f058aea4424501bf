import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qcflow.utils.csv_io import encode_csv, escape_formula, unescape_formula


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-1+2", "@SUM(A1)", " =1", "\t1", "-5 eV", "=1\n"])
def test_formula_is_escaped(text):
    assert escape_formula(text) == f"'{text}"


@pytest.mark.parametrize(
    "text", ["-5.2", "+3", "-1e-3", "-5,2", "-3%", "-", "007", "C=C", "[C@H](F)Cl", "'tis"]
)
def test_numbers_and_smiles_are_not_escaped(text):
    assert escape_formula(text) == text


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.lists(st.text("=+-@'\",;\r\n\t 1aλ", max_size=5), min_size=2, max_size=2), max_size=3))
def test_arbitrary_text_round_trips(rows):
    reader = csv.reader(io.StringIO(encode_csv(rows).decode(), newline=""))
    assert [[unescape_formula(cell) for cell in row] for row in reader] == rows
