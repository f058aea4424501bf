"""Reading of text tables with varied delimiters, encodings, titles and headers."""

import csv
import io
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from qcflow.errors import InputError
from qcflow.molecules.reading import ParsedRow, read_rows

THIOPHENE = "c1ccsc1"
ROWS_WITH_IDS = [("007", THIOPHENE), ("b", "CCO")]
ROWS_WITHOUT_IDS = [("", THIOPHENE), ("", "CCO")]
hypothesis_settings = settings(
    derandomize=True, deadline=None, database=None, max_examples=200, suppress_health_check=list(HealthCheck)
)


@pytest.fixture
def text_reader(tmp_path):
    def write_and_read_text(text, file_name="list.csv", *, smiles_column=None, id_column=None):
        (tmp_path / file_name).write_bytes(text.encode())
        return list(read_rows(tmp_path / file_name, smiles_column=smiles_column, id_column=id_column))

    return write_and_read_text


def get_ids_and_smiles(rows):
    return [(row.id, row.smiles) for row in rows]


@pytest.mark.parametrize("file_name", ["list.csv", "list.TXT", "list.smi", "list.tsv"])
@pytest.mark.parametrize(
    "text",
    [
        "id,smiles\n007,c1ccsc1\nb,CCO\n",
        "\ufeffID;SMILES\r\n007;c1ccsc1\r\nb;CCO",
        "Name\tSmiles\r007\tc1ccsc1\rb\tCCO\r",
        "id|smiles\n007|c1ccsc1\nb|CCO\n",
        "sep=;\nid;smiles\n007;c1ccsc1\nb;CCO\n",
        ' id , smiles \n "007" , c1ccsc1\xa0\n b ,\u200bCCO \n',
        'id,smiles\n="007",c1ccsc1\nb,CCO\n',
        "SMILES of my acceptors,\n\nid,smiles\n,\n007,c1ccsc1\n\nb,CCO\n\n",
        "SMILES\nname,structure\n007,c1ccsc1\nb,CCO\n",
        "Series B, made in May, by C\nid,smiles\n007,c1ccsc1\nb,CCO\n",
        ",,\n,id,smiles,\n,007,c1ccsc1,\n,b,CCO,\n",
        "Compound ID,Isomeric SMILES\n007,c1ccsc1\nb,CCO\n",
        "name,S\n007,c1ccsc1\nb,CCO\n",
        "```csv\nid,smiles\n007,c1ccsc1\nb,CCO\n```\n",
        "# from Anna\nid,smiles\n007,c1ccsc1\n# the rest\nb,CCO\n",
        "007,c1ccsc1\nb,CCO\n",
        "c1ccsc1,007\nCCO,b\n",
        "My molecules\n007,c1ccsc1\nb,CCO\n",
        "0,1\n007,c1ccsc1\nb,CCO\n",
        "007 c1ccsc1\nb   CCO\n",
        "smiles name\nc1ccsc1 007\nCCO b\n",
        "smiles  name\nc1ccsc1\t007\nCCO\tb\n",
        "# smiles name\nc1ccsc1 007\n#CCC old\nCCO b\n",
        "A list of SMILES from Anna\n\nc1ccsc1 007\nCCO b\n",
    ],
)
def test_text_dialects_give_same_rows(text_reader, text, file_name):
    rows = text_reader(text, file_name)
    assert get_ids_and_smiles(rows) == ROWS_WITH_IDS
    assert [(row.extra, row.problem) for row in rows] == [({}, None)] * 2


@pytest.mark.parametrize("file_name", ["list.csv", "list.txt"])
@pytest.mark.parametrize(
    "preamble",
    ["", "SMILES\n", "molecule\n", "0\n", "Canonical SMILES\n", "My new list\nsmiles\n", "My new list\n\n"],
)
def test_single_column_is_read_as_smiles(text_reader, preamble, file_name):
    assert get_ids_and_smiles(text_reader(preamble + "c1ccsc1\nCCO\n", file_name)) == ROWS_WITHOUT_IDS


@pytest.mark.parametrize("file_name", ["list.csv", "list.txt", "list.smi"])
@pytest.mark.parametrize(
    "invalid_smiles", ["c1ccsc", "C(C", "xyz", "not_a_smiles", "???", "#N/A", "benzene", "N/A"]
)
@pytest.mark.parametrize(
    "template",
    [
        "{}\nc1ccsc1\nCCO\n",
        "smiles\n{}\nc1ccsc1\nCCO\n",
        "m1,{}\nm2,c1ccsc1\nm3,CCO\n",
        "{},0.1\nc1ccsc1,0.2\nCCO,0.3\n",
        "{},n/a\nc1ccsc1,0.2\nCCO,0.3\n",
        "{} first\nc1ccsc1 second\nCCO third\n",
        "first {}\nsecond c1ccsc1\nthird CCO\n",
    ],
)
def test_invalid_first_row_is_neither_header_nor_title(text_reader, template, invalid_smiles, file_name):
    assert [row.smiles for row in text_reader(template.format(invalid_smiles), file_name)] == [
        invalid_smiles,
        THIOPHENE,
        "CCO",
    ]


@pytest.mark.parametrize("file_name", ["list.csv", "list.txt", "list.smi"])
@pytest.mark.parametrize(
    "text", ["CC O\nc1ccsc1\nCCO\n", "smiles\nCC O\n", "CC O\ta\nCCO\tb\n", "id,smiles\na,CC O\n"]
)
def test_space_does_not_truncate_smiles(text_reader, text, file_name):
    assert text_reader(text, file_name)[0].smiles == "CC O"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("CO,c1ccsc1\nB,CCO\nN1,CC\n", [("CO", THIOPHENE), ("B", "CCO"), ("N1", "CC")]),
        ("B,C(C\nC,c1ccsc1\n", [("B", "C(C"), ("C", THIOPHENE)]),
        ("id,smiles\nCO,CC\nB,CCO\n", [("CO", "CC"), ("B", "CCO")]),
        ("smiles_1,c1ccsc1\nsmiles_2,CCO\n", [("smiles_1", THIOPHENE), ("smiles_2", "CCO")]),
        ("compound 1,\ncompound 2,CCO\n", [("compound 1", ""), ("compound 2", "CCO")]),
        ("sample,xyz\nother,CCO\nlast,CC=O\n", [("sample", "xyz"), ("other", "CCO"), ("last", "CC=O")]),
        ("#1,C(C\n#2,CCO\n", [("#1", "C(C"), ("#2", "CCO")]),
        ("id,smiles\n#a,C(C\n#b,CCO\n", [("#a", "C(C"), ("#b", "CCO")]),
        ("c1ccsc1 007\nCCO\tb\n", ROWS_WITH_IDS),
        ("c1ccsc1\t007\nCCO\t\tb\n", ROWS_WITH_IDS),
        ("a,C(C\n", [("a", "C(C")]),
        ("CCO ethanol, dry\nCC=O compound 2\n", [("ethanol, dry", "CCO"), ("compound 2", "CC=O")]),
        ("ethyl alcohol CCO\nthiophene c1ccsc1\n", [("ethyl alcohol", "CCO"), ("thiophene", THIOPHENE)]),
        ("name smiles\nethyl alcohol CCO\n", [("ethyl alcohol", "CCO")]),
        ("C1CC=CCC1 |c:2,3| a\nCCO b\n", [("a", "C1CC=CCC1 |c:2,3|"), ("b", "CCO")]),
        ('"id","smiles"\n"1","007","c1ccsc1"\n"2","b","CCO"\n', ROWS_WITH_IDS),
        ("c1ccsc1,1\nCCO,1\n", ROWS_WITHOUT_IDS),
        ("donor_id,acceptor_id,smiles\n1,2,c1ccsc1\n1,3,CCO\n", ROWS_WITHOUT_IDS),
        ("x,y\nc1ccsc1,0.1\nCCO,0.2\n", ROWS_WITHOUT_IDS),
    ],
)
def test_id_and_smiles_columns_are_distinguished(text_reader, text, expected):
    assert get_ids_and_smiles(text_reader(text, "list.txt")) == expected


def test_line_numbers_and_extra_columns_are_preserved(text_reader):
    text = 'Title\n\nid,x,smiles,x,\na,1,CCO,"two\nlines",\n\nb,2,,,late\n'
    assert text_reader(text) == [
        ParsedRow(4, "a", "CCO", {"x": "1", "x_2": "two\nlines", "column_5": ""}),
        ParsedRow(7, "b", "", {"x": "2", "x_2": "", "column_5": "late"}, "the SMILES is blank"),
    ]
    assert text_reader("CCO ethyl alcohol 0.5\n", "a.smi") == [
        ParsedRow(1, "ethyl alcohol", "CCO", {"column_3": "0.5"})
    ]
    assert text_reader("smiles;y\nCCO;0,5\n")[0].extra == {"y": "0,5"}


def test_column_starting_after_head_rows_is_preserved(text_reader):
    assert text_reader("CCO,a\n" * 300 + "CCO,a,late\n")[-1].extra == {"column_3": "late"}


def test_smiles_column_takes_precedence_over_canonical_smiles(text_reader):
    (row,) = text_reader("id,smiles,status,canonical_smiles\na,OCC,done,CCO\n")
    assert row == ParsedRow(2, "a", "OCC", {"status": "done", "canonical_smiles": "CCO"})


@pytest.mark.parametrize("other_lines", ["", "CCO,ethanol\nCC,ethane\n"])
def test_stray_delimiter_rejects_only_affected_row(text_reader, other_lines):
    first_row, *other_rows = text_reader("smiles,name\nc1csc(c1)-c1cccs1,2,2'-bithiophene\n" + other_lines)
    assert "3 cells" in first_row.problem
    assert not any(row.problem for row in other_rows)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("donor_smiles,acceptor_smiles\nCCO,CC\n", "columns 1 .*, 2 .*--smiles-column"),
        ("c1ccsc1,CC=O\n", "--smiles-column"),
        ("CO,CC\nB,CCO\n", "--smiles-column"),
        ("c1ccsc1 CC=O\nc1ccoc1 CC#N\n", "--smiles-column"),
        ("S,energy\nc1ccsc1,0.1\n", "line 1.*--smiles-column S .*--smiles-column 1"),
        ("name,mass\nwater,18\n", "no SMILES.*--smiles-column"),
        ('id,smiles\n"a,CCO\nb,CC\n', "line 2.*quotation mark"),
        ('id,smiles,note\na,CCO,"\nb,CC,"\nc,C,\n', "line 2.*quotation mark"),
        ("id,smiles\n", "no molecules"),
        ("\n \n", "empty"),
    ],
)
def test_ambiguous_or_empty_table_raises_descriptive_error(text_reader, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        text_reader(text)


def test_column_options_resolve_ambiguity(text_reader):
    text = "Tag,Donor,Acceptor\nt,CCO,CC\n"
    assert text_reader(text, smiles_column="ACCEPTOR", id_column="tag") == [
        ParsedRow(2, "t", "CC", {"Donor": "CCO"})
    ]
    assert get_ids_and_smiles(text_reader("CO,CC\nB,CCO\n", smiles_column="2")) == [
        ("CO", "CC"),
        ("B", "CCO"),
    ]
    assert len(text_reader("S,energy\nc1ccsc1,0.1\n", smiles_column="s")) == 1
    assert len(text_reader("S,energy\nc1ccsc1,0.1\n", smiles_column="1")) == 2
    for option in ("typo", "4", "0"):
        with pytest.raises(InputError, match=f"no column '{option}'.*--smiles-column"):
            text_reader(text, smiles_column=option)
    with pytest.raises(InputError, match=r"no column 'typo'.*--id-column.*'name'"):
        text_reader("name,smiles\na,CCO\n", id_column="typo")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_non_utf8_encodings_are_rejected(tmp_path, encoding):
    (tmp_path / "list.csv").write_text("id,smiles\néthanol,CCO\n", encoding)
    with pytest.raises(InputError, match="save it as UTF-8"):
        list(read_rows(tmp_path / "list.csv"))


def test_cell_over_csv_field_limit_is_read(text_reader):
    assert [len(row.smiles) for row in text_reader(f"id,smiles\na,{'C' * 200_000}\nb,CCO\n")] == [200_000, 3]


def test_rows_are_streamed(tmp_path):
    (tmp_path / "big.csv").write_text("id,smiles,note\n" + f"a,c1ccsc1,{'x' * 500}\n" * 10_000)
    tracemalloc.start()
    row_count = sum(1 for _ in read_rows(tmp_path / "big.csv"))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row_count == 10_000
    assert peak_bytes < 2_000_000


@pytest.mark.parametrize(
    ("file_name", "text", "row_count", "first_line", "first_id", "extra_headings"),
    [
        pytest.param(
            "list.txt",
            "1 c(s1)ccc1\n2 c(o1)cc(C)c1\n5 c(s1)cc(C(=O)O)c1\n",
            3,
            1,
            "1",
            [],
            id="id-before-smiles-without-header",
        ),
        pytest.param(
            "list.csv",
            "\ufeffcode_name,SMILES\nMeOH,CO\nEtOH,CCO\nPrOH,CCCO\n",
            3,
            2,
            "MeOH",
            [],
            id="byte-order-mark",
        ),
        pytest.param(
            "list.csv",
            "code_name,smiles\nMeOH,CO\n,\nunknown,\nEtOH,CCO\nunknown2,\n",
            4,
            2,
            "MeOH",
            [],
            id="empty-row-and-blank-smiles",
        ),
        pytest.param(
            "list.txt",
            "Reorganisation energies used for training\nSmiles  Labels\n"
            "c1ccsc1\t0.41\nc1ccoc1\t0.38\nO=C1C=CC(=O)N1\t0.52\n",
            3,
            3,
            "",
            ["Labels"],
            id="title-and-spaced-header-above-tabs",
        ),
        pytest.param(
            "list.csv",
            "0,1\r\nc1ccsc1,0.41\r\nc1ccoc1,0.38\r\nO=C1C=CC(=O)N1,0.52\r\n",
            3,
            2,
            "",
            ["1"],
            id="numbered-header-with-crlf",
        ),
        pytest.param(
            "list.csv",
            '"ID","SMILES","HOMO","f(S1)","ΔE","log\u00a0P","λ"\n'
            '"AAAAAA","c1ccsc1",-6.5,0.0,"","",""\n'
            '"BBBBBB","c1cc(c1",-6.25,0.125,"","",""\n'
            '"CCCCCC10","",-7.0,1.5,"","",""\n',
            3,
            2,
            "AAAAAA",
            ["HOMO", "f(S1)", "ΔE", "log\u00a0P", "λ"],
            id="quoted-cells-and-empty-greek-columns",
        ),
    ],
)
def test_read_rows_accepts_defects_of_published_lists(
    text_reader, file_name, text, row_count, first_line, first_id, extra_headings
):
    rows = text_reader(text, file_name)
    assert len(rows) == row_count
    assert (rows[0].line, rows[0].id, list(rows[0].extra)) == (first_line, first_id, extra_headings)


def test_padded_csv_header_above_smiles_with_spaces_is_split_at_commas(text_reader):
    rows = text_reader(" ID , Smiles \n007,CC O\n007,CC O\n")
    assert get_ids_and_smiles(rows) == [("007", "CC O")] * 2


@hypothesis_settings
@given(
    rows=st.lists(
        st.tuples(
            st.sampled_from(["007", "CO", "B", "N1", "a b", "2,2'-x", 'the "best"', "λ;1", "NA", "#3"]),
            st.sampled_from([THIOPHENE, "CCO", "C/C=C\\C", "C(C", "xyz", "CC O", "[Na+].[Cl-]", ""]),
        ),
        min_size=1,
        max_size=5,
    ),
    header=st.sampled_from([("id", "smiles"), ("Name", "SMILES"), (" ID ", " Smiles ")]),
    column_step=st.sampled_from([1, -1]),
    title=st.sampled_from(["", "\ufeff", "Acceptors, second batch\n\n"]),
    delimiter=st.sampled_from(",;\t"),
    line_ending=st.sampled_from(["\n", "\r\n", "\n\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_delimited_table_round_trips(
    text_reader, rows, header, column_step, title, delimiter, line_ending, quoting
):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator=line_ending, quoting=quoting)
    writer.writerows(row[::column_step] for row in [header, *rows])
    assert get_ids_and_smiles(text_reader(title + buffer.getvalue())) == rows


@hypothesis_settings
@given(
    tokens=st.lists(
        st.sampled_from([*',;\t| "#\n\n\n', "smiles", "id", "CCO", THIOPHENE, "0.5", "1", "sep="])
    ),
    file_name=st.sampled_from(["list.csv", "list.smi", "list.txt", "list.sdf"]),
)
def test_random_text_gives_ordered_rows_or_input_error(text_reader, tokens, file_name):
    try:
        line_numbers = [row.line for row in text_reader("".join(tokens), file_name)]
    except InputError as error:
        assert file_name in str(error)
    else:
        assert line_numbers == sorted(set(line_numbers))
