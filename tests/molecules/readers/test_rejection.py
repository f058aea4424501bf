"""Rejection of structure file formats, and of rows that state a charge or a spin."""

import ase.io
import pytest
from ase.build import molecule
from rdkit import Chem

from qcflow.errors import InputError
from qcflow.molecules.reading import read_rows

ATOM_LINES = "O 0.000 0.000 0.119\nH 0.000 0.763 -0.477\nH 0.000 -0.763 -0.477\n"


@pytest.mark.parametrize(
    ("ase_format", "suffix", "format_name"),
    [
        ("xyz", ".xyz", "XYZ"),
        ("extxyz", ".EXTXYZ", "extended XYZ"),
        ("cif", ".cif", "CIF"),
        ("gaussian-in", ".gjf", "Gaussian input"),
        ("proteindatabank", ".pdb", "PDB"),
        ("vasp", "", "VASP POSCAR"),
        ("json", ".json", "JSON"),
        ("turbomole", "", "Turbomole"),
        ("nwchem-in", ".nw", "atomic coordinate"),
        ("gamess-us-in", ".inp", "atomic coordinate"),
    ],
)
def test_structure_file_is_rejected_by_suffix_and_by_content(tmp_path, ase_format, suffix, format_name):
    ase.io.write(tmp_path / "source", molecule("C4H4S", vacuum=4), format=ase_format)
    for other_suffix in (suffix, ".txt", ".csv", ".smi", ".sdf"):
        path = tmp_path / f"thiophene{other_suffix}"
        path.write_bytes((tmp_path / "source").read_bytes())
        with pytest.raises(InputError, match=f": {format_name} files are not read"):
            read_rows(path)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (f"3\nc1ccsc1\n{ATOM_LINES}", "XYZ"),
        (f"#p b3lyp/6-31g* opt\n\nwater\n\n0 1\n{ATOM_LINES}\n", "Gaussian input"),
        ("# hf/sto-3g\n\nwater\n\n0,1\nO\nH 1 0.96\nH 1 0.96 2 104.5\n", "Gaussian input"),
        (" Entering Gaussian System, Link 0=g16\n Input=a.com\n C\n", "Gaussian output"),
        (f"! B3LYP def2-SVP\n* xyz 0 1\n{ATOM_LINES}*\n", "ORCA input"),
        ("# comment\n@<TRIPOS>MOLECULE\nCO\n 2 1\n", "MOL2"),
        ('[\n  {\n    "smiles": "CCO"\n  }\n]\n', "JSON"),
        ('["CCO", "c1ccsc1"]', "JSON"),
        ('<?xml version="1.0"?>\n<molecule/>\n', "XML"),
        ("atom 0.0 0.0 0.1 O\natom 0.0 0.7 -0.4 H\n", "atomic coordinate"),
        (ATOM_LINES, "atomic coordinate"),
        ("3\nwater\nO 0 0 0\nH 0 0 0.96\nH 0 0.96 0\n", "XYZ"),
        ("$molecule\n0 1\nO 0 0 0\nH 0 0 1\nH 0 1 0\n$end\n", "atomic coordinate"),
        ("PM7\ntitle\n\nC 0.0 1 0.0 1 0.0 1\nO 1.2 1 0.0 1 0.0 1\n", "atomic coordinate"),
        ("element,x,y,z\nC,0.0,0.0,0.0\nO,0.0,0.0,1.2\n", "atomic coordinate"),
        ("O\nH 1 0.96\nH 1 0.96 2 104.5\n", "atomic coordinate"),
        (Chem.MolToMolBlock(Chem.MolFromSmiles("CCO")), "give it the suffix .sdf"),
    ],
)
def test_other_structure_formats_are_rejected_by_content(tmp_path, text, expected_message):
    (tmp_path / "input.log").write_text(text)
    with pytest.raises(InputError, match=expected_message):
        read_rows(tmp_path / "input.log")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("C -1.0 0.1 0.2\nN -2.0 0.1 0.2\nc1ccsc1 -3.0 0.1 0.2\n", ["C", "N", "c1ccsc1"]),
        ("smiles homo lumo gap\nCO -7.1 1.2 8.3\nCS -6.1 1.2 7.3\nCCO -7.1 1.2 8.3\n", ["CO", "CS", "CCO"]),
        ("A1 -1.0 0.1 0.2 c1ccsc1\nA2 -2.0 0.1 0.2 c1ccoc1\n", ["c1ccsc1", "c1ccoc1"]),
        ("SMILES_1,a,b,c\nC,1,2,3\nN,1,2,3\n", ["C", "N"]),
        ("C;1;2;3\nN;1;2;3\nc1ccsc1;1;2;3\n", ["C", "N", "c1ccsc1"]),
        ("structure,a,b,c\nC,1,2,3\nN,1,2,3\nCCO,1,2,3\n", ["C", "N", "CCO"]),
        ("data_set,smiles\na,CCO\n", ["CCO"]),
        ("[Se]1C=CC=C1\n", ["[Se]1C=CC=C1"]),
    ],
)
def test_molecule_list_is_not_detected_as_structure_file(tmp_path, text, expected):
    (tmp_path / "list.txt").write_text(text)
    assert [row.smiles for row in read_rows(tmp_path / "list.txt")] == expected


def read_problems(tmp_path, heading, value):
    """Return `problem` of one row read from an SDF structure, an SDF SMILES property and a TSV file."""
    mol_block = Chem.MolToMolBlock(Chem.MolFromSmiles("c1ccsc1"))
    (tmp_path / "a.sdf").write_text(f"{mol_block}> <{heading}>\n{value}\n\n> <smiles>\nc1ccsc1\n\n$$$$\n")
    (tmp_path / "a.tsv").write_text(f"smiles\t{heading}\nc1ccsc1\t{value}\n")
    sources = [("a.sdf", None), ("a.sdf", "smiles"), ("a.tsv", None)]
    return [
        next(read_rows(tmp_path / file_name, smiles_column=column)).problem for file_name, column in sources
    ]


@pytest.mark.parametrize(
    ("heading", "value"),
    [
        *((heading, "2") for heading in ("charge", "CHARGE", "Net Charge", "PUBCHEM_TOTAL_CHARGE", "chrg")),
        *(("Formal charge (e)", value) for value in ("-1", "−1", "+1", "2+", "1.0", "anion")),
        *((heading, "3") for heading in ("multiplicity", "Mult", "spin_multiplicity", "2S+1", "SpinMult")),
        *(("spin", value) for value in ("triplet", "1", "1/2", "0.5")),
        ("multiplicity", "Triplet"),
        ("Electronic state", "T1"),
        ("uhf", "2"),
        ("unpaired electrons", "2"),
        ("charge_multiplicity", "0 3"),
    ],
)
def test_row_with_stated_charge_or_spin_is_rejected(tmp_path, heading, value):
    for problem in read_problems(tmp_path, heading, value):
        assert f"neutral singlet: {heading} = {value}" in problem


@pytest.mark.parametrize(
    ("heading", "value"),
    [
        *(("charge", value) for value in ("0", "0.0", "-0.000", "neutral", "n/a")),
        *(("multiplicity", value) for value in ("1", "singlet")),
        ("spin", "0"),
        ("charge/multiplicity", "0 1"),
        ("state", "solid"),
        ("max_partial_charge", "1"),
        ("charge transfer integral", "2"),
        ("cation_multiplicity", "2"),
        ("excited state", "T1"),
        ("triplet energy", "2"),
        ("spin", "3000"),
    ],
)
def test_neutral_singlet_or_unrelated_quantity_is_accepted(tmp_path, heading, value):
    assert read_problems(tmp_path, heading, value) == [None] * 3


def test_sdf_record_with_charge_in_header_line_is_rejected(tmp_path):
    mol_block = Chem.MolToMolBlock(Chem.MolFromSmiles("c1ccsc1"))
    (tmp_path / "a.sdf").write_text(f"a charge=1 mult=2{mol_block}$$$$\nb charge=0 mult=1{mol_block}$$$$\n")
    charged_row, neutral_row = read_rows(tmp_path / "a.sdf")
    assert "charge = 1, mult = 2" in charged_row.problem
    assert neutral_row.problem is None
