import subprocess
import sys

import pytest

from qcflow.engines.method import find_unsupported_elements
from qcflow.errors import InputError
from qcflow.molecules.checking import RowValidation, check_rows
from qcflow.molecules.reading import ParsedRow, read_rows
from qcflow.recipe import Method, Recipe


def check_smiles(smiles, basis="3-21g*"):
    return list(check_rows(read_rows(smiles), Recipe(method=Method(basis=basis))))


def test_duplicate_of_is_line_of_first_occurrence():
    validations = check_smiles(["C(C", "OCC", "c1ccsc1", "CCO", "C(C", "C(C)O"])
    assert [validation.duplicate_of for validation in validations] == [None, None, None, 2, None, 2]
    assert validations[1] == RowValidation(ParsedRow(2, "", "OCC", {}), "CCO", None, 9, None)


@pytest.mark.parametrize(
    ("smiles", "expected_reason"),
    [("[Ar]", "single atom"), ("Cl[Cu]Cl", "odd number"), ("C[Pb](C)(C)C", "has Pb"), ("C[O-]", "charge")],
)
def test_validation_continues_after_rejected_row(smiles, expected_reason):
    rejected_row, accepted_row = check_smiles([smiles, "[H][H]"])
    assert expected_reason in rejected_row.reason
    assert rejected_row.canonical is None
    assert (accepted_row.reason, accepted_row.atom_count) == (None, 2)


def test_row_with_read_problem_is_rejected():
    (validation,) = check_rows([ParsedRow(3, "a", "CCO", {}, "shifted cells")], Recipe())
    assert validation.reason == "shifted cells"


@pytest.mark.parametrize(
    ("basis", "expected_elements"),
    [("3-21g*", ["Pb", "U"]), ("6-31g*", ["I", "Pb", "Te", "U"]), ("def2-svp", ["U"]), ("dzp", ["U"])],
)
def test_elements_unsupported_by_basis_or_xtb_are_listed(basis, expected_elements):
    assert (
        find_unsupported_elements(["H", "S", "Se", "Br", "Te", "I", "I", "Pb", "U"], basis)
        == expected_elements
    )


@pytest.mark.parametrize("basis", ["def2-typo", "3-21g**", "6-31gx", ""])
def test_unknown_basis_raises_input_error(basis):
    with pytest.raises(InputError, match="does not know the basis"):
        check_smiles(["CCO"], basis)


def test_checking_imports_neither_pyscf_nor_dask():
    code = "import sys, qcflow.molecules.checking; print({'pyscf', 'dask'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
