"""Reading of workbooks, SD files, Parquet files, DataFrames and command-line SMILES."""

import re

import openpyxl
import pandas
import pytest
from rdkit import Chem
from rdkit.Chem import AllChem

from qcflow.errors import InputError
from qcflow.molecules.identity import canonicalize_smiles
from qcflow.molecules.reading import ParsedRow, read_rows


def make_sdf_record(smiles, title, is_3d=False, /, **properties):
    mol = Chem.MolFromSmiles(smiles)
    if is_3d:
        mol = Chem.AddHs(mol)
        AllChem.EmbedMolecule(mol, randomSeed=1)
    mol.SetProp("_Name", title)
    property_block = "".join(
        f">  <{property_name}>  (1)\n{value}\n\n" for property_name, value in properties.items()
    )
    mol_block = Chem.MolToMolBlock(mol)
    if is_3d:  # remove the wedges, so that only the coordinates specify the stereo
        mol_block = re.sub(r"(?m)^([ \d]{9})  [16]$", r"\1  0", mol_block)
    return mol_block + property_block + "$$$$\n"


def test_workbook_rows_keep_row_numbers_and_number_formats(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on this study"])
    sheet = workbook.create_sheet("list")
    for row in [["Title"], [], ["ID", "SMILES", "y"], ["007", " CCO ", 0.25], [8, "CC", 2.0], [], [9, None]]:
        sheet.append(row)
    sheet["A5"].number_format = "000"
    sheet["A7"].number_format = '"M-"00'
    workbook.save(tmp_path / "list.XLSX")
    assert list(read_rows(tmp_path / "list.XLSX")) == [
        ParsedRow(4, "007", "CCO", {"y": "0.25"}),
        ParsedRow(5, "008", "CC", {"y": "2"}),
        ParsedRow(7, "M-09", "", {"y": ""}, "the SMILES is blank"),
    ]


def test_second_visible_molecule_sheet_raises_input_error(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["c1ccsc1"])
    workbook.create_sheet("more").append(["CCO"])
    workbook["more"].insert_rows(1)
    workbook["more"]["A1"] = "smiles"
    workbook.save(tmp_path / "list.xlsx")
    with pytest.raises(InputError, match=r"'Sheet' and .*'more'"):
        read_rows(tmp_path / "list.xlsx")
    workbook["more"].sheet_state = "hidden"
    workbook.save(tmp_path / "list.xlsx")
    assert [row.smiles for row in read_rows(tmp_path / "list.xlsx")] == ["c1ccsc1"]


@pytest.mark.parametrize("is_3d", [False, True])
@pytest.mark.parametrize("smiles", ["C/C=C/[C@H](N)O", "C/C=C\\[C@@H](N)O"])
def test_sdf_stereo_comes_from_wedges_or_coordinates(tmp_path, smiles, is_3d):
    (tmp_path / "one.sdf").write_text(make_sdf_record(smiles, "a", is_3d))
    (row,) = read_rows(tmp_path / "one.sdf")
    assert canonicalize_smiles(row.smiles) == canonicalize_smiles(smiles)


def test_sdf_reading_continues_after_malformed_records(tmp_path, capfd):
    records = [
        make_sdf_record("CCO", "007", smiles="OCC", y="0.1"),
        make_sdf_record("CC", "atom_count").replace("  2  1  0", "  9  1  0"),
        make_sdf_record("CC(C)(C)C", "valence").replace(" C ", " F "),
        "\n" + make_sdf_record("CN", "unterminated").removesuffix("$$$$\n"),
        make_sdf_record("CS", "", note="two\nlines"),
    ]
    text = "".join(records)
    (tmp_path / "list.SDF").write_text(text + "\n\n")
    rows = list(read_rows(tmp_path / "list.SDF"))
    assert [row.id for row in rows] == ["007", "atom_count", "valence", "unterminated", ""]
    assert [row.smiles for row in rows] == ["CCO", "", "", "CN", "CS"]
    assert [text.split("\n")[row.line - 1] for row in rows] == [row.id for row in rows]
    assert "malformed SDF record" in rows[1].problem
    assert "valence" in rows[2].problem
    assert rows[0].extra == {"smiles": "OCC", "y": "0.1", "note": ""}
    assert rows[4].extra["note"] == "two\nlines"
    assert capfd.readouterr().err == ""


def test_sdf_id_is_read_from_property(tmp_path):
    (tmp_path / "list.sdf").write_text(make_sdf_record("CCO", "", ID="007", batch="b"))
    assert list(read_rows(tmp_path / "list.sdf")) == [ParsedRow(1, "007", "CCO", {"batch": "b"})]
    assert next(read_rows(tmp_path / "list.sdf", id_column="Batch")).id == "b"


def test_dataframe_and_parquet_give_equal_rows(tmp_path):
    dataframe = pandas.DataFrame(
        {"id": ["007", "b"], "smiles": ["OCC", None], "canonical_smiles": ["CCO", None], "y": [0.1, None]},
        index=[5, 2],
    ).astype({"y": "float32"})
    dataframe.to_parquet(tmp_path / "list.parquet")
    expected = [
        ParsedRow(1, "007", "OCC", {"canonical_smiles": "CCO", "y": "0.1"}),
        ParsedRow(2, "b", "", {"canonical_smiles": "", "y": ""}, "the SMILES is blank"),
    ]
    for source in (dataframe, dataframe.set_index("id"), tmp_path / "list.parquet"):
        assert list(read_rows(source)) == expected


@pytest.mark.parametrize("smiles", ["CCO", "C/C=C/C", "CCN.Cl", "C/C=C/C(", "xyz", "C" * 5000, "CC.cc"])
def test_smiles_arguments_are_read_as_rows(smiles):
    assert list(read_rows(smiles)) == list(read_rows([smiles])) == [ParsedRow(1, "", smiles, {})]
    assert list(read_rows(["CO", f" {smiles} "]))[1] == ParsedRow(2, "", smiles, {})


@pytest.mark.parametrize(
    "file_name", ["molecule.csv", "C.CSV", "data/molecules", "mols.cvs", "CCCCCCCCCC.smi"]
)
def test_mistyped_file_name_is_not_parsed_as_smiles(file_name):
    with pytest.raises(InputError, match="no such file"):
        read_rows([file_name])


@pytest.mark.parametrize(
    ("file_name", "expected_message"),
    [("a.xlsx", "Excel workbook"), ("a.parquet", "Parquet file"), ("a.xls", "save the list as")],
)
def test_unreadable_file_raises_input_error(tmp_path, file_name, expected_message):
    (tmp_path / file_name).write_text("smiles\nCCO\n")
    with pytest.raises(InputError, match=expected_message):
        read_rows(str(tmp_path / file_name))


def test_invalid_source_raises_input_error(tmp_path):
    for source, expected_message in [
        ([], "no molecules"),
        (tmp_path, "is a directory"),
        (["a.csv", "CCO"], "one file"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            read_rows(source)


@pytest.mark.parametrize("file_name", ["set.jsonl", "Set.JSONL.gz"])
def test_dataset_file_error_suggests_import_command(tmp_path, file_name):
    (tmp_path / file_name).write_text("{}")
    with pytest.raises(InputError, match="qcflow import"):
        read_rows(tmp_path / file_name)
