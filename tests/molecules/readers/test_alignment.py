"""Every cell is assigned to its intended column or its row is rejected, at any position in the file."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from qcflow.molecules.readers.tables import HEAD_ROW_COUNT
from qcflow.molecules.reading import ParsedRow, read_rows

CARBAZOLE = "c1ccc2c(c1)[nH]c1ccccc12"
SMILES = ["c1ccsc1", "c1ccoc1", "O=C1C=CC(=O)C=C1", "c1cc[se]c1", "C#Cc1cnsn1"]
hypothesis_settings = settings(
    derandomize=True, deadline=None, database=None, max_examples=150, suppress_health_check=list(HealthCheck)
)


@pytest.fixture
def line_reader(tmp_path):
    def write_and_read_lines(lines, file_name="list.txt"):
        (tmp_path / file_name).write_text("\n".join(lines) + "\n")
        return list(read_rows(tmp_path / file_name))

    return write_and_read_lines


def make_lines(template, row_count):
    return [template.format(n=n, smiles=SMILES[n % len(SMILES)], parity=n % 2) for n in range(row_count)]


@pytest.mark.parametrize("row_count", [3, HEAD_ROW_COUNT])
@pytest.mark.parametrize(
    "note", ["# added later", "#added", "in CO", "added by B", "# like c1ccsc1", "at 300"]
)
@pytest.mark.parametrize("name", ["carbazole", "compound 7"])
def test_trailing_note_is_not_parsed_as_smiles(line_reader, row_count, note, name):
    *other_rows, row = line_reader([*make_lines("t{n} {smiles}", row_count), f"{name} {CARBAZOLE} {note}"])
    assert (row.line, row.id, row.smiles, row.problem) == (row_count + 1, name, CARBAZOLE, None)
    assert [other_row.id for other_row in other_rows] == [f"t{n}" for n in range(row_count)]


@pytest.mark.parametrize("header", [[], ["name smiles"]])
@pytest.mark.parametrize(
    "line", ["x c1ccsc( in CO", "x unknown in CO", "ethanol CCO in CO", "all measured in CO", "x CO or CCO"]
)
def test_last_word_of_ambiguous_line_is_not_accepted_as_smiles(line_reader, header, line):
    row = line_reader([*header, *make_lines("t{n} {smiles}", HEAD_ROW_COUNT), line])[-1]
    assert row.problem or row.smiles == "c1ccsc("


def test_footnote_starting_with_element_symbol_is_rejected(line_reader):
    row = line_reader([*make_lines("{smiles} t{n}", 3), "I added these later"], "list.smi")[-1]
    assert "cannot determine whether 'I' is a SMILES" in row.problem


@pytest.mark.parametrize(
    ("template", "expected_id", "expected_values"),
    [
        ("{n} {smiles} -5.670 0.554 {parity}", "1", ["-5.670", "0.554", "1"]),
        ("{smiles} m{n} {parity} 0.554", "m1", ["1", "0.554"]),
        ("{smiles} m{n} {parity}", "m1", ["1"]),
        ("{smiles} compound {n} 0.554 {parity}", "compound 1", ["0.554", "1"]),
        ("{smiles} compound {n}", "compound 1", []),
        ("m{n} {smiles} 0.554 train {parity}", "m1", ["0.554", "train", "1"]),
        ("m{n} 0.554 {parity} {smiles}", "m1", ["0.554", "1"]),
        ("{smiles} 0.554 {parity}", "", ["0.554", "1"]),
    ],
)
def test_integer_columns_are_not_merged(line_reader, template, expected_id, expected_values):
    row = line_reader(make_lines(template, 6))[1]
    assert (row.id, row.smiles, list(row.extra.values())) == (expected_id, SMILES[1], expected_values)


@pytest.mark.parametrize(
    ("header", "template", "last_line"),
    [
        ([], "m{n} {smiles} -5.6 0.55", "x c1ccsc1 0.43"),
        ([], "{smiles} m{n} -5.6 0.55", "c1ccsc1 x 0.43"),
        (["id smiles homo y"], "m{n} {smiles} -5.6 0.55", "x c1ccsc1 0.43"),
        (["smiles name y"], "{smiles} m{n} 0.55", "c1ccsc1 x 0.43 at 300"),
        (["smiles name y"], "{smiles} m{n} 0.55", "c1ccsc1 x 2 at 300"),
        ([], "{smiles} m{n} 0.55", "c1ccsc1 x 2 at 300"),
        (["id\tsmiles\t\thomo\ty"], "m{n}\t{smiles}\t-5.6\t0.55", "x\tc1ccsc1\t\t0.43"),
    ],
)
def test_row_with_ambiguous_value_column_is_rejected(line_reader, header, template, last_line):
    *other_rows, row = line_reader([*header, *make_lines(template, HEAD_ROW_COUNT), last_line])
    assert row.problem
    assert not any(other_row.problem for other_row in other_rows)


@pytest.mark.parametrize(
    ("lines", "expected_message"),
    [
        (["id,smiles,lambda,note", "a,c1ccsc1,0,43,", "b,c1ccoc1,0.38,x"], "5 cells"),
        (["id,smiles,lambda,note", "a,c1ccsc1,0,43,"], "5 cells"),
        (["id,smiles,lambda,note", "a,c1ccsc1,0,43", "b,c1ccoc1,0.38,x"], "one number with a comma"),
        (["id,smiles,lambda,", "a,c1ccsc1,0,43", "b,c1ccoc1,0.38,"], "one number with a comma"),
        (["a,c1ccsc1,-5,6,0.4", "b,c1ccoc1,-5.1,0.3", "c,CCO,-6.1,0.2"], "one number with a comma"),
        (["id,smiles,y,note", "a,c1ccsc1,1,234.5,", "b,c1ccoc1,0.38,x"], "5 cells"),
        (["smiles;name;note", "c1ccsc1;a;b;", "c1ccoc1;c;"], "4 cells"),
    ],
)
def test_shifted_row_is_rejected(line_reader, lines, expected_message):
    first_row, *other_rows = line_reader(lines, "list.csv")
    assert expected_message in first_row.problem
    assert not any(row.problem for row in other_rows)


@pytest.mark.parametrize(
    "lines",
    [
        ["id,smiles,y,note", "a,c1ccsc1,0.43,x,", "b,c1ccoc1,0.38,x"],
        ["id,smiles,y,note", "a,c1ccsc1,0.43,x,,", "b,c1ccoc1,1,x,,"],
        ["id,smiles,y,count", "a,c1ccsc1,0.43,1", "b,c1ccoc1,0,43"],
    ],
)
def test_trailing_delimiter_or_integer_value_is_not_reported_as_shift(line_reader, lines):
    rows = line_reader(lines, "list.csv")
    assert [(row.extra["y"], row.problem) for row in rows] == [
        (line.split(",")[2], None) for line in lines[1:]
    ]


@hypothesis_settings
@given(
    data=st.data(),
    column_types=st.lists(st.sampled_from(["decimal", "integer"]), max_size=4),
    has_header=st.booleans(),
    is_name_first=st.booleans(),
    separator=st.sampled_from([" ", "   "]),
    note=st.sampled_from(["", " # in CO", "  # 0.5"]),
)
def test_whitespace_table_round_trips(
    line_reader, data, column_types, has_header, is_name_first, separator, note
):
    cell_strategies = {
        "decimal": st.sampled_from(["-5.670", "0.554", "1e-3"]),
        "integer": st.sampled_from(["0", "12"]),
    }
    column_step = 1 if is_name_first else -1
    lines = [
        separator.join(
            [*["name", "smiles"][::column_step], *(f"column_{n + 3}" for n in range(len(column_types)))]
        )
    ]
    lines = lines * has_header
    expected = []
    for n in range(data.draw(st.integers(2, 5))):
        name = data.draw(st.sampled_from([f"m{n}", f"red dye{n}", f"2,2'-x{n}"]))
        smiles = data.draw(st.sampled_from(SMILES))
        cells = [data.draw(cell_strategies[column_type]) for column_type in column_types]
        lines.append(separator.join([*[name, smiles][::column_step], *cells]) + note * (n == 1))
        extra_cells = {f"column_{index + 3}": cell for index, cell in enumerate(cells)}
        expected.append(ParsedRow(len(lines), name, smiles, extra_cells))
    assert line_reader(lines) == expected


@hypothesis_settings
@given(
    data=st.data(),
    column_count=st.integers(1, 3),
    has_header=st.booleans(),
    row_suffix=st.sampled_from(["", ",", ",x"]),
)
def test_decimal_comma_rejects_only_affected_row(line_reader, data, column_count, has_header, row_suffix):
    rows = [[f"m{n}", smiles, *["0.43"] * column_count] for n, smiles in enumerate(SMILES)]
    shifted_index = data.draw(st.integers(0, len(rows) - 1))
    rows[shifted_index][2 + data.draw(st.integers(0, column_count - 1))] = data.draw(
        st.sampled_from(["0,43", "-5,0"])
    )
    header = ["id,smiles," + ",".join("xyz"[:column_count]) + ",note" * bool(row_suffix)] * has_header
    actual_rows = line_reader([*header, *(",".join(row) + row_suffix for row in rows)], "list.csv")
    assert [n for n, row in enumerate(actual_rows) if row.problem] == [shifted_index]
